"""Where layers' residuals wait for their backward pass: on the device, or in the host's memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from spmdplan.layout.host_memory import to_device, to_host
from spmdplan.layout.rules import Spec
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Sharded
from spmdplan.runtime.split_vjp import Residuals


class Ring(NamedTuple):
    """What the forward pass of a run of layers leaves for the backward."""

    residuals: Residuals  # each `[stages, slots x layers, ...]`
    gathered: Weights  # the weights that it gathered for ZeRO, or brought from the host


@dataclass(frozen=True)
class Keeping:
    """Writes and reads one layer's residuals. With a pipeline, each stage has an index of its own."""

    mode: Sharded
    stage_spec: Spec
    replica_spec: Spec
    on_host: bool = False

    def zeros(self, kept: Sequence[Any], places: int) -> Residuals:
        at = len(self.stage_spec)
        return [self._away(self.pinned(jnp.zeros((*x.shape[:at], places, *x.shape[at:]), x.dtype))) for x in kept]

    def sent(self, kept: Residuals) -> Residuals:
        """With no pipeline, the loop over layers stacks these itself."""
        return [to_host(self.pinned(x, has_places=False)) for x in kept] if self.on_host else kept

    def stacked(self, residuals: Residuals) -> Residuals:
        return residuals if self.on_host else list(map(self.pinned, residuals))

    def put(self, residuals: Residuals, kept: Residuals, index: jax.Array) -> Residuals:
        def written(ring: jax.Array, x: jax.Array) -> jax.Array:
            if not self.on_host:
                return self.pinned(jax.vmap(put, spmd_axis_name="pp")(ring, x, index))
            return self._on_each_stage(_put_on_host, ring, self.pinned(x, has_places=False), index)

        return list(map(written, residuals, kept))

    def take(self, residuals: Residuals, index: jax.Array) -> Residuals:
        if not self.on_host:
            return [(jax.vmap(take, spmd_axis_name="pp") if self.stage_spec else take)(x, index) for x in residuals]
        each = (
            self._on_each_stage(_take_from_host, x, index) if self.stage_spec else take_to_device(x, index)
            for x in residuals
        )
        return [self.pinned(x, has_places=False) for x in each]

    def pinned(self, x: jax.Array, has_places: bool = True) -> jax.Array:
        """A residual's own dimensions keep whatever split the block gave them."""
        if self.mode.eager:
            return x
        known = [axes or None for axes in (*self.stage_spec, *[()] * has_places, *self.replica_spec)]
        spec = PartitionSpec(*known, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - len(known)))
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mode.mesh, spec))

    def _away(self, x: jax.Array) -> jax.Array:
        return to_host(x) if self.on_host else x

    def _on_each_stage(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """A `vmap` would make a gather or a scatter, and only a slice can cross to the host."""
        spec = PartitionSpec("pp")
        mapped = jax.shard_map(
            function, mesh=self.mode.mesh, in_specs=spec, out_specs=spec, axis_names={"pp"}, check_vma=False
        )
        return (jax.jit(mapped) if self.mode.eager else mapped)(*arrays)


def take(x: jax.Array, index: jax.Array | int, axis: int = 0) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(x, index, axis, keepdims=False, allow_negative_indices=False)


@partial(jax.jit, inline=True)  # op by op, JAX cannot leave a slice in the host's memory
def take_to_device(x: jax.Array, index: jax.Array) -> jax.Array:
    return to_device(take(x, index))


def put(x: jax.Array, value: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(x, value, index, axis, allow_negative_indices=False)


def _take_from_host(ring: jax.Array, index: jax.Array) -> jax.Array:
    return to_device(jax.lax.dynamic_slice_in_dim(ring, index[0], 1, 1, allow_negative_indices=False))[:, 0]


def _put_on_host(ring: jax.Array, x: jax.Array, index: jax.Array) -> jax.Array:
    return put(ring, to_host(x[:, None]), index[0], 1)
