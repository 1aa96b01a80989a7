"""Embedding lookup in a table that may be split by entry, with its gradient summed in float32."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan.layout.rules import Names, Spec
from spmdplan.nn.parameters import table_of
from spmdplan.ops.declared import Kernel, Work, like
from spmdplan.ops.modes import ROWS, Planning, Sharded, current_mode, named, noted, shard_offset

_LOOKUP = Kernel("embedding", "ve,bl->ble", lambda sizes, cp: Work())
_SCATTER = Kernel("embedding", "ble,bl->ve", lambda sizes, cp: Work())


def embed(table: nnx.Param, ids: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """The table's entries for `[batch, length]` ids. One outside the table gives NaN, since a device cannot raise."""
    mode, (value, names), ids = current_mode(), table_of(table), noted(ids.astype(jnp.int32), *ROWS)
    found = value[ids].astype(dtype) if mode is None else _lookup(mode, names, jnp.dtype(dtype), value, ids)
    is_known = (ids >= 0) & (ids < len(value))
    return named(
        named(found, *ROWS, names[1]) + jnp.where(is_known, 0, jnp.nan).astype(dtype)[..., None], *ROWS, names[1]
    )


def _specs(mode: Sharded, names: Names) -> tuple[Spec, Spec]:
    spec = mode.rules.spec((*ROWS, *names))
    return spec[:2], spec[2:]


def _local_ids(ids: jax.Array, table_spec: Spec, entries: int) -> jax.Array:
    """Ids within this device's piece of the table. Those of other pieces point past its end."""
    ids = ids - shard_offset(table_spec[0], entries)
    return jnp.where(ids < 0, entries, ids)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _lookup(mode: Planning | Sharded, names: Names, dtype: jnp.dtype, table: jax.Array, ids: jax.Array) -> jax.Array:
    shape = (*ids.shape, table.shape[1])
    if isinstance(mode, Planning):
        return _LOOKUP([table.astype(dtype), ids], [jax.ShapeDtypeStruct(shape, dtype)])[0]
    rows, spec = _specs(mode, names)

    def local(table: jax.Array, ids: jax.Array) -> list[jax.Array]:
        return [table.at[_local_ids(ids, spec, len(table))].get(mode="fill", fill_value=0)[None]]

    [parts] = mode.per_device(local, [(table.astype(dtype), spec), (ids, rows)], [(spec[0], *rows, spec[1])])
    return mode.total_activation(parts, spec[0], shape, (*rows, spec[1]))


def _scatter(
    mode: Planning | Sharded, names: Names, dtype: jnp.dtype, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, None]:
    table, ids = saved
    if isinstance(mode, Planning):
        return _SCATTER([dy, ids], [like(table)])[0], None
    rows, spec = _specs(mode, names)
    entries = mode.local_shape(table.shape, spec)[0]

    def local(dy: jax.Array, ids: jax.Array) -> list[jax.Array]:
        zeros = jnp.zeros((entries, dy.shape[-1]), table.dtype)
        return [zeros.at[_local_ids(ids, spec, entries)].add(dy.astype(table.dtype), mode="drop")[None, None]]

    [parts] = mode.per_device(local, [(dy, (*rows, spec[1])), (ids, rows)], [(*rows, *spec)])
    by_rows = mode.pin(jax.lax.reduce_sum(parts, (1,)), (rows[0], *spec))  # the sum over rows is FSDP's scatter
    return mode.pin(mode.total(by_rows, table.shape, spec), spec), None


_lookup.defvjp(lambda *args: (_lookup(*args), args[3:]), _scatter)
