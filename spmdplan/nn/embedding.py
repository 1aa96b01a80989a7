"""Embedding lookup."""

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan.nn.parameters import table_of
from spmdplan.ops.lookup import Lookup
from spmdplan.ops.names import ROWS, named, noted


def embed(table: nnx.Param, ids: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """The table's entries for `[batch, length]` ids. One outside the table gives NaN, since a device cannot raise."""
    value, names = table_of(table)
    ids = noted(ids.astype(jnp.int32), *ROWS)
    found = Lookup(names, jnp.dtype(dtype))(value, ids)
    is_known = (ids >= 0) & (ids < len(value))
    found = named(found, *ROWS, names[1])
    return named(found + jnp.where(is_known, 0, jnp.nan).astype(dtype)[..., None], *ROWS, names[1])
