"""Normalisations of the residual stream. Their statistics are float32 at any compute dtype."""

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan.nn.parameters import Scope, rounded
from spmdplan.ops.names import ROWS, named


class RMSNorm(nnx.Module):
    def __init__(self, scope: Scope, hidden: int, eps: float) -> None:
        self.scale = scope.constant(1, embed=hidden)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _unit(x.astype(jnp.float32), self.eps) * rounded(self.scale, x.dtype)
        return named(y.astype(x.dtype), *ROWS, "embed")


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
