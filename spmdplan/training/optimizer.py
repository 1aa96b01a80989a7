"""The optimizer and the schedule of a config's `[optimizer]` table."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from spmdplan.config.schema import Optimizer
from spmdplan.layout.axes import LAYERS


def schedule_of(table: Optimizer, steps: int, xp: Any = jnp) -> Callable[[Any], Any]:
    """The learning rate after `count` updates. With `xp=numpy` it runs on the host, and touches no device.

    Warm-up rises to `lr` at its last step, and so never wastes a step on a rate of zero. The decay starts from
    `lr` at the next step, and would reach `min_lr` one step after the last.
    """

    def rate(count: Any) -> Any:
        done = xp.clip((count - table.warmup_steps) / max(steps - table.warmup_steps, 1), 0, 1)
        left = {"cosine": (1 + xp.cos(np.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[table.decay]
        warming = table.lr * (count + 1.0) / max(table.warmup_steps, 1)
        return xp.where(count < table.warmup_steps, warming, table.lr * left + table.min_lr * (1 - left))

    return rate


def optimizer_of(table: Optimizer, steps: int) -> Any:
    """The optimizer as a chain of named parts. Checkpoints store those names, so they must not change."""
    parts = {"clip": optax.clip_by_global_norm(table.clip_norm)} if table.clip_norm else {}
    if table.name == "adamw":
        parts["adam"] = optax.scale_by_adam(table.b1, table.b2, table.eps)
    if table.weight_decay:
        parts["decay"] = optax.add_decayed_weights(table.weight_decay, _matrices)
    return optax.named_chain(*parts.items(), ("rate", optax.scale_by_learning_rate(schedule_of(table, steps))))


def _matrices(state: nnx.State) -> Any:
    """Which parameters decay. A stack of vectors is no matrix, and nor is a bias that is laid out by head.

    All of a model's stacks lie under `layers`.
    """

    def is_matrix(path: tuple[Any, ...], parameter: nnx.Param) -> Any:
        names = parameter.get_metadata().get("out_sharding") or (None,) * parameter.ndim
        is_stacked = path[0].key == LAYERS and len(names) == parameter.ndim
        in_layer = names[1:] if is_stacked else names
        sides = [name for name in in_layer if name != "head_dim"]
        return jax.tree.map(lambda _: len(sides) >= 2 and path[-1].key != "bias", parameter)

    return jax.tree.map_with_path(is_matrix, state, is_leaf=lambda node: isinstance(node, nnx.Variable))
