"""Microbatches, and the replicas that each differentiate their own part of one.

The replicas are a `vmap` whose dimension lies on the axes that split the data. So each holds its own gradient,
and the runtime, not the partitioner, decides when they are added up.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import BATCH, COMPUTE_AXES, LENGTH
from spmdplan.layout.layout import Layout
from spmdplan.layout.rules import Names, Spec, ways
from spmdplan.model.keys import Keying, microbatch_keys
from spmdplan.model.loss import Weighted
from spmdplan.model.objective import Objective
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import REPLICA, Sharded, use_mode
from spmdplan.passes.convolutions import with_local_convolutions
from spmdplan.runtime.own_pieces import OwnPieces, handed_out


class Microbatches(NamedTuple):
    """The arrays of the first two have the microbatches first, and then any replicas."""

    batch: Any
    keys: Any
    keying: Keying


class Replicas:
    def __init__(self, layout: Layout, mode: Sharded) -> None:
        self.layout, self.mode = layout, mode
        self.axes = layout.replica_axes
        self.count = ways(self.axes, layout.strategy.sizes)
        self.inner = replace(mode, rules=mode.rules.without(self.axes), replica_rules=mode.rules.only(self.axes))
        self.spec: Spec = (self.axes,) if self.axes else ()  # of the dimension that they add

    def map(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Runs `function(shared, *parts)` on each replica."""
        if self.layout.groups_convolutions and self.mode.mesh.size > 1:
            function = with_local_convolutions(function, self.inner)

        def run(shared: Any, *parts: Any) -> Any:
            with use_mode(self.inner):
                if not self.axes:
                    return function(shared, *parts)
                leaves, structure = jax.tree.flatten(shared, is_leaf=lambda node: isinstance(node, OwnPieces))

                def of_replica(pieces: dict[int, jax.Array], *parts: Any) -> Any:
                    return function(jax.tree.unflatten(structure, map(pieces.get, itertools.count(), leaves)), *parts)

                pieces = {at: leaf.by_replica for at, leaf in enumerate(leaves) if isinstance(leaf, OwnPieces)}
                return jax.vmap(of_replica, axis_name=REPLICA, spmd_axis_name=self.axes)(pieces, *parts)

        return run

    def handed_out(self, weights: Weights, stages: Spec | None = None) -> dict[str, Any]:
        """Fetched weights as `map` takes them, so that a replica sees only its own experts."""
        places = self.layout.places
        return {path: handed_out(self.mode, self.axes, x, places[path], stages) for path, x in weights.items()}

    def cut(self, objective: Objective, batch: Any, key: jax.Array, carried: Weights) -> Microbatches:
        """The rows' keys are cut with the rows. From a single key, each microbatch gets one of its own."""
        leaves, structure = jax.tree.flatten(batch)
        batches = jax.tree.unflatten(structure, map(self._cut, leaves, self.layout.batch_dimensions))
        part = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1 + len(self.spec) :], x.dtype), batches)
        keys, keying = objective.keys(key), objective.keying(carried, part)
        if keys.ndim:
            return Microbatches(batches, self._cut(keys, (BATCH,)), keying)
        keys = keying.for_microbatches(microbatch_keys(keys, self.layout.strategy.microbatches))
        if self.axes:
            keys = jax.tree.map(lambda x: jnp.broadcast_to(x[:, None], (len(x), self.count, *x.shape[1:])), keys)
        return Microbatches(batches, keys, keying)

    def _cut(self, x: jax.Array, names: Names) -> jax.Array:
        """From `[rows, ...]` to `[microbatches, replicas, rows, ...]`, without replicas if there are none.

        Microbatch m of M takes rows m, m + M and so on: the same rows on any mesh, and none changes device.
        """
        strategy = self.layout.strategy
        x = x.reshape(-1, strategy.microbatches, *x.shape[1:]).swapaxes(0, 1)
        if self.axes:
            x = x.reshape(len(x), self.count // strategy.cp, -1, *x.shape[2:])
            if LENGTH in names:
                at = names.index(LENGTH) + 2
                x = jnp.moveaxis(x.reshape(*x.shape[:at], strategy.cp, -1, *x.shape[at + 1 :]), at, 2)
            else:
                x = jnp.broadcast_to(x[:, :, None], (*x.shape[:2], strategy.cp, *x.shape[2:]))
            x = x.reshape(len(x), self.count, *x.shape[3:])
        return self.mode.pin(x, ((), *self.spec, *self.inner.rules.without(COMPUTE_AXES).spec(names)))

    def zero_loss(self) -> Weighted:
        zeros = self.mode.pin(jnp.zeros((self.count,) if self.axes else (), jnp.float32), self.spec)
        return Weighted(zeros, zeros)
