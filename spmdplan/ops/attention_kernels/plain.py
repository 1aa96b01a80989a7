"""The plain formula, and what the kernels share with it."""

import jax
import jax.numpy as jnp

MASKED = -1e30

Starts = jax.Array | None


def plain(q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts = None) -> jax.Array:
    """The textbook formula, which holds all the scores: the reference for the others."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = float32_dot("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    visible = jnp.tri(q.shape[1], dtype=bool)
    if starts is not None:
        visible &= (starts[:, :, None] == starts[:, None, :])[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
    return float32_dot("bhqk,bkhd->bqhd", weights.astype(v.dtype), v).astype(q.dtype)


def lengthened(x: jax.Array, length: int) -> jax.Array:
    """Pads the row's end, which the causal mask hides from every real token."""
    return jnp.pad(x, [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]) if length > x.shape[1] else x


def float32_dot(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)
