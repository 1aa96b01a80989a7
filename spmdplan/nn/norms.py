"""Normalisations over the last dimension. Their statistics are float32 at any compute dtype."""

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan.nn.parameters import Scope, rounded
from spmdplan.ops.names import ROWS, named


class RMSNorm(nnx.Module):
    """`name` is that of the dimension. With `plus_one` it multiplies by 1 + its parameter, which starts at 0."""

    def __init__(self, scope: Scope, hidden: int, eps: float, *, name: str = "embed", plus_one: bool = False) -> None:
        self.scale = scope.constant(0 if plus_one else 1, **{name: hidden})
        self.eps, self.name, self.plus_one = eps, name, plus_one

    def __call__(self, x: jax.Array) -> jax.Array:
        y, scale = _unit(x.astype(jnp.float32), self.eps), rounded(self.scale, x.dtype)
        y = (y * (1 + scale if self.plus_one else scale)).astype(x.dtype)
        # Named, so that a gather comes after the norm, in the compute dtype. Attention names its own heads.
        return named(y, *ROWS, self.name) if y.ndim <= 3 else y


class LayerNorm(nnx.Module):
    def __init__(self, scope: Scope, hidden: int, eps: float) -> None:
        self.scale = scope.constant(1, embed=hidden)
        self.bias = scope.constant(0, embed=hidden)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y = _unit(y - y.mean(-1, keepdims=True), self.eps)
        y = y * rounded(self.scale, x.dtype) + rounded(self.bias, x.dtype)
        return named(y.astype(x.dtype), *ROWS, "embed")


def _unit(x: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
