"""Causal attention."""

import jax
import jax.numpy as jnp

from spmdplan.ops.attention import CausalAttention
from spmdplan.ops.names import ROWS, noted


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    """Attention over `[batch, length, heads, head_dim]`. With fewer kv heads, each serves a run of heads.

    `positions` gives each token's place in its document, as `[batch, length]`. It then sees no other document.
    """
    documents = [] if positions is None else [noted(positions.astype(jnp.int32), *ROWS)]
    return CausalAttention()(q, k, v, *documents)
