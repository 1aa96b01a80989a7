"""The learning rate of a config's `[optimizer]` table."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from spmdplan.config.schema import Optimizer
from spmdplan.errors import InputError

_DECAY_SHARE = 10  # with no `decay_steps`, one step in so many decays


def schedule_of(table: Optimizer, steps: int, xp: Any = jnp) -> Callable[[Any], Any]:
    """The learning rate after `count` updates. With `xp=numpy` it runs on the host, and touches no device.

    Warm-up rises to `lr` at its last step, and so never wastes a step on a rate of zero. The decay starts from
    `lr` at the next step, or under "wsd" after the stable phase, and would reach `min_lr` one step after the last.
    """
    start = last_stable_step(table, steps) if table.decay == "wsd" else table.warmup_steps

    def rate(count: Any) -> Any:
        done = xp.clip((count - start) / max(steps - start, 1), 0, 1)
        left = {"cosine": (1 + xp.cos(np.pi * done)) / 2, "constant": 1.0}.get(table.decay, 1 - done)
        warming = table.lr * (count + 1.0) / max(table.warmup_steps, 1)
        return xp.where(count < table.warmup_steps, warming, table.lr * left + table.min_lr * (1 - left))

    return rate


def last_stable_step(table: Optimizer, steps: int) -> int:
    """Under "wsd" or "constant", the last step before the decay. Up to it, the two are one schedule."""
    if table.decay != "wsd":
        return steps
    decaying = math.ceil(steps / _DECAY_SHARE) if table.decay_steps is None else table.decay_steps
    return min(steps, max(steps - decaying, table.warmup_steps))


def require_room_to_decay(table: Optimizer, steps: int) -> None:
    room = max(steps - table.warmup_steps, 0)
    if table.decay_steps and table.decay_steps > room:
        raise InputError(
            f"optimizer.decay_steps = {table.decay_steps} is more than the {room} of train.steps that follow the "
            f"warm-up; use at most {room}, or train.steps of at least {table.warmup_steps + table.decay_steps}"
        )
