"""The plain formula, and what the kernels share with it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

MASKED = -1e30

Starts = jax.Array | None


class Scoring(NamedTuple):
    """How scores are made from the products of queries and keys: scaled, then capped, then masked."""

    window: int | None = None  # how many tokens one sees, itself included
    scale: float | None = None
    soft_cap: float | None = None

    def factor(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale

    def scores(self, products: jax.Array, head_dim: int) -> jax.Array:
        scaled = products * self.factor(head_dim)
        return scaled if self.soft_cap is None else self.soft_cap * jnp.tanh(scaled / self.soft_cap)


USUAL = Scoring()


def plain(q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts = None, scoring: Scoring = USUAL) -> jax.Array:
    """The textbook formula, which holds all the scores: the reference for the others."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = scoring.scores(float32_dot("bqhd,bkhd->bhqk", q, k), q.shape[-1])
    visible = jnp.tri(q.shape[1], dtype=bool)
    if scoring.window is not None:
        visible &= ~jnp.tri(q.shape[1], k=-min(scoring.window, q.shape[1]), dtype=bool)
    if starts is not None:
        visible &= (starts[:, :, None] == starts[:, None, :])[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
    return float32_dot("bhqk,bkhd->bqhd", weights.astype(v.dtype), v).astype(q.dtype)


def lengthened(x: jax.Array, length: int) -> jax.Array:
    """Pads the row's end, which the causal mask hides from every real token."""
    return jnp.pad(x, [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]) if length > x.shape[1] else x


def float32_dot(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)
