"""Lookup in a table that may be split by entry, with its gradient summed in float32."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import Names, Spec
from spmdplan.ops.declared import Kernel, Work, like
from spmdplan.ops.fused import FusedOp, with_gradient
from spmdplan.ops.modes import Sharded, shard_offset
from spmdplan.ops.names import ROWS

_LOOKUP = Kernel("embedding", "ve,bl->ble", lambda sizes, cp: Work())
_SCATTER = Kernel("embedding", "ble,bl->ve", lambda sizes, cp: Work())

_Saved = tuple[jax.Array, jax.Array]  # the table and the ids


@dataclass(frozen=True)
class Lookup(FusedOp):
    """Takes a `[vocab, embed]` table and `[batch, length]` ids."""

    names: Names  # the table's
    dtype: jnp.dtype  # the result's

    def reference(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        return table[ids].astype(self.dtype)

    def declared(self, chip: Chip, table: jax.Array, ids: jax.Array) -> jax.Array:
        def forward(table: jax.Array, ids: jax.Array) -> tuple[jax.Array, _Saved]:
            result = jax.ShapeDtypeStruct((*ids.shape, table.shape[1]), self.dtype)
            return _LOOKUP([table.astype(self.dtype), ids], [result])[0], (table, ids)

        def backward(saved: _Saved, dy: jax.Array) -> tuple[jax.Array, None]:
            table, ids = saved
            return _SCATTER([dy, ids], [like(table)])[0], None

        return with_gradient(forward, backward, table, ids)

    def sharded(self, mode: Sharded, table: jax.Array, ids: jax.Array) -> jax.Array:
        return with_gradient(partial(self._gather, mode), partial(self._scatter, mode), table, ids)

    def _gather(self, mode: Sharded, table: jax.Array, ids: jax.Array) -> tuple[jax.Array, _Saved]:
        """Each device looks in its own piece of the table, and finds zeros for the ids of other pieces."""
        rows, spec = self._specs(mode)

        def local(table: jax.Array, ids: jax.Array) -> list[jax.Array]:
            return [table.at[_local_ids(ids, spec, len(table))].get(mode="fill", fill_value=0)[None]]

        inputs = [(table.astype(self.dtype), spec), (ids, rows)]
        [parts] = mode.per_device(local, inputs, [(spec[0], *rows, spec[1])])
        return mode.total_activation(parts, spec[0], (*ids.shape, table.shape[1]), (*rows, spec[1])), (table, ids)

    def _scatter(self, mode: Sharded, saved: _Saved, dy: jax.Array) -> tuple[jax.Array, None]:
        table, ids = saved
        rows, spec = self._specs(mode)
        entries = mode.local_shape(table.shape, spec)[0]

        def local(dy: jax.Array, ids: jax.Array) -> list[jax.Array]:
            zeros = jnp.zeros((entries, dy.shape[-1]), table.dtype)
            return [zeros.at[_local_ids(ids, spec, entries)].add(dy.astype(table.dtype), mode="drop")[None, None]]

        [parts] = mode.per_device(local, [(dy, (*rows, spec[1])), (ids, rows)], [(*rows, *spec)])
        by_rows = mode.pin(jax.lax.reduce_sum(parts, (1,)), (rows[0], *spec))  # the sum over rows is FSDP's scatter
        return mode.pin(mode.total(by_rows, table.shape, spec), spec), None

    def _specs(self, mode: Sharded) -> tuple[Spec, Spec]:
        """Those of the ids and of the table."""
        spec = mode.rules.spec((*ROWS, *self.names))
        return spec[:2], spec[2:]


def _local_ids(ids: jax.Array, table_spec: Spec, entries: int) -> jax.Array:
    """Ids within this device's piece of the table. Those of other pieces point past its end."""
    ids = ids - shard_offset(table_spec[0], entries)
    return jnp.where(ids < 0, entries, ids)
