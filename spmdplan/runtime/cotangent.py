"""The gradient that each backward pass starts from, and the division that turns the sums into a mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.model.loss import Weighted, as_weighted
from spmdplan.model.objective import SideResults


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
    parts: int  # microbatches times replicas

    def weighted(self, loss: Any) -> Weighted:
        """One part's loss as a sum and a weight. Means all count the same."""
        return as_weighted(loss, self.nominal / self.parts)

    def differentiate(self, loss: Callable[..., Any], *arguments: Any) -> tuple[Weighted, Any, SideResults]:
        def total(*arguments: Any) -> tuple[jax.Array, Any]:
            result, side_results = loss(*arguments)
            value, weight = self.weighted(result)
            return value, (weight, side_results)

        value, pullback, (weight, side_results) = jax.vjp(total, *arguments, has_aux=True)
        return Weighted(value, weight), pullback(self._start(weight)), side_results

    def of_side_loss(self, weight: jax.Array) -> jax.Array:
        """A side loss is a mean in each part. `weight` is the whole batch's, by which `finish` will divide."""
        return self._start(weight) * weight / self.parts

    def finish(self, loss: Weighted, sums: Any) -> tuple[jax.Array, Any]:
        """The whole batch's mean loss and its gradients. Where the batch has no weight at all, both are zero."""
        weight = loss.weight
        share = jnp.where(weight == 0, 0, 1 / jnp.where(weight == 0, 1, weight))
        factor = share / self._start(weight)
        return loss.sum * share, jax.tree.map(lambda x: x * factor, sums)

    def _start(self, weight: jax.Array) -> jax.Array:
        if self.scale is None:
            return jnp.float32(1)
        return self.scale / (jnp.where(weight == 0, 1, weight) if self.parts == 1 else self.nominal)
