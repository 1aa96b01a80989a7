"""The experts' feed-forwards."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from spmdplan.ops.fused import FusedOp

NONE = -1


@dataclass(frozen=True)
class Mixture(FusedOp):
    experts: int
    activation: Callable[[jax.Array], jax.Array]
    capacity_factor: float | None

    def reference(self, x: jax.Array, choices: jax.Array, shares: jax.Array, *weights: jax.Array) -> jax.Array:
        gate, up, down = (weight.astype(x.dtype) for weight in weights)
        weighed = jnp.where(choices[..., None] == jnp.arange(self.experts), shares[..., None], 0).sum(-2)
        hidden = self.activation(jnp.einsum("ble,xem->blxm", x, gate)) * jnp.einsum("ble,xem->blxm", x, up)
        return jnp.einsum("blxm,xme->ble", (hidden * weighed[..., None]).astype(x.dtype), down)
