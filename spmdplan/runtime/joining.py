"""A loss's `aux`, put together again from the parts in which the batch was run."""

from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.layout import Layout


def whole_batch_aux(parts: Any, whole: Any, layout: Layout) -> Any:
    """`parts` has the microbatches first, and then any replicas. `whole` has the shapes that one batch gives.

    A leaf with an entry for each row gets its rows back in order, and one with no rows is averaged. Where the cut
    is shown to change nothing, an integer is the same in every part, and stays an integer.
    """

    def join(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        x = x if layout.replica_axes else x[:, None]
        count, own = x.shape[0] * x.shape[1], x.shape[2:]
        if count == 1 or (layout.is_exact and own == like.shape and not jnp.issubdtype(x.dtype, jnp.inexact)):
            return x[0, 0]
        if own == like.shape:
            return x.mean((0, 1))
        if (own[0] * count, *own[1:]) == like.shape:  # microbatch m of M took rows m, m + M and so on
            return x.reshape(len(x), -1, *own[1:]).swapaxes(0, 1).reshape(like.shape)
        return x.reshape(count, *own)

    return jax.tree.map(join, parts, whole)
