"""Causal attention."""

import math
from numbers import Integral, Real

import jax
import jax.numpy as jnp

from spmdplan.errors import InputError
from spmdplan.ops.attention import CausalAttention
from spmdplan.ops.attention_kernels.plain import Scoring
from spmdplan.ops.names import ROWS, noted


def causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: jax.Array | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> jax.Array:
    """Attention over `[batch, length, heads, head_dim]`. With fewer kv heads, each serves a run of heads.

    `positions` gives each token's place in its document, as `[batch, length]`. It then sees no other document.
    With a `window`, a token sees that many tokens, itself included. Scores are multiplied by `scale`, which is
    `head_dim ** -0.5` by default, then capped as `soft_cap * tanh(score / soft_cap)`, and then masked.
    The heads of `v` may have a size of their own, which is that of the result's.
    """
    _check_shapes(q, k, v)
    if window is not None and (isinstance(window, bool) or not isinstance(window, Integral) or window < 1):
        raise InputError(f"causal_attention: window = {window!r} must be a Python integer of at least 1, or None")
    scoring = Scoring(
        None if window is None else int(window), _positive("scale", scale), _positive("soft_cap", soft_cap)
    )
    documents = [] if positions is None else [noted(positions.astype(jnp.int32), *ROWS)]
    return CausalAttention(scoring)(q, k, v, *documents)


def _positive(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"causal_attention: {name} = {value!r} must be a finite Python number above 0, or None")
    return float(value)


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    is_alike = q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2] and k.shape[:3] == v.shape[:3]
    if not is_alike or q.shape[3] != k.shape[3] or q.shape[2] % k.shape[2]:
        raise InputError(
            f"causal_attention: q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}; give q as "
            "[batch, length, heads, head_dim], k as [batch, length, kv_heads, head_dim] and v as "
            "[batch, length, kv_heads, any size], where kv_heads divides heads"
        )
