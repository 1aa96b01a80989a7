"""What each part's backward pass starts from, and dynamic loss scaling."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.model.loss import Weighted, as_weighted
from spmdplan.model.objective import SideResults

GROWTH_INTERVAL = 1000  # steps without an overflow before the loss scale doubles
MAX_LOSS_SCALE = 2.0**40


def nominal_weight(batch: Any) -> float:
    """A power of two near the batch's token count, which is itself known only when the step is done."""
    return 2.0 ** round(math.log2(max(math.prod(leaf.shape[:2]) or 1 for leaf in jax.tree.leaves(batch))))


@dataclass(frozen=True)
class Cotangent:
    """Each part of the batch differentiates its sum. The true division comes once, at the end, so parts with unequal
    weights add up exactly.

    With a `scale`, the backward pass starts at about that times the size that the whole batch's mean would give it.
    With none it starts at 1, which spares a pass over the output table's gradient and a second copy of it.
    """

    scale: jax.Array | None
    nominal: float  # the whole batch's nominal weight
    parts: int

    def differentiate(self, loss: Callable[..., Any], *arguments: Any) -> tuple[Weighted, Any, SideResults]:
        def total(*arguments: Any) -> tuple[jax.Array, Any]:
            result, extras = loss(*arguments)
            value, weight = as_weighted(result, self.nominal / self.parts)
            return value, (weight, extras)

        value, pullback, (weight, extras) = jax.vjp(total, *arguments, has_aux=True)
        return Weighted(value, weight), pullback(self._start(weight)), extras

    def finish(self, loss: Weighted, sums: Any) -> tuple[jax.Array, Any]:
        """The mean loss and its gradients. A batch with no weight at all has neither."""
        weight = loss.weight.sum()
        share = jnp.where(weight == 0, 0, 1 / jnp.where(weight == 0, 1, weight))
        factor = share / self._start(weight)
        return loss.sum.sum() * share, jax.tree.map(lambda x: x * factor, sums)

    def _start(self, weight: jax.Array) -> jax.Array:
        if self.scale is None:
            return jnp.float32(1)
        return self.scale / (jnp.where(weight == 0, 1, weight) if self.parts == 1 else self.nominal)


def initial_loss_scale(nominal: float) -> float:
    """Low enough, in a small batch too, that the first steps do not overflow and get skipped."""
    return min(2.0**16, 64 * nominal)


def next_loss_scale(scale: jax.Array, steady_steps: jax.Array, finite: jax.Array) -> tuple[jax.Array, jax.Array]:
    grow = finite & (steady_steps + 1 >= GROWTH_INTERVAL)
    scale = jnp.clip(scale * jnp.where(finite, jnp.where(grow, 2, 1), 0.5), 1, MAX_LOSS_SCALE)
    return scale, jnp.where(finite & ~grow, steady_steps + 1, 0)
