"""The training state, and how it is stored.

A jitted function takes and returns only arrays that their mesh axes divide, so awkward sizes are stored
padded. Inside, XLA splits any size, and pads at the same places. So the step cuts the padding off as it
starts and puts it back as it ends: that moves no data, and neither the model nor the optimizer ever sees it.

Where the layout offloads them, the trained weights and their moments are stored in the host's memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.host_memory import host_sharding, to_device, to_host
from spmdplan.layout.layout import Layout
from spmdplan.layout.mesh import sharding
from spmdplan.layout.rules import Shape, Spec, padded_shape
from spmdplan.model.matrix_optimizer import MatrixOptimizer
from spmdplan.model.objective import Objective
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Sharded
from spmdplan.passes.arrangement import Interleaving
from spmdplan.passes.streaming import Streamed
from spmdplan.runtime.dealing import on_the_mesh
from spmdplan.runtime.offload import in_slices


class State(NamedTuple):
    params: Weights  # by path, as stored; `Job.params` gives the model's own form
    optimizer: Any
    carried: Weights  # by path: batch statistics, RNG counters and the like
    step: jax.Array  # steps taken
    key: jax.Array  # the raw data of the key from which each step's is made
    loss_scale: jax.Array
    steady_steps: jax.Array  # since the loss scale last changed


class StateLayout:
    def __init__(self, objective: Objective, layout: Layout, mode: Sharded) -> None:
        self._layout, self._mode, self._carried = layout, mode, objective.carried
        self.shapes = {
            path: jax.ShapeDtypeStruct(place.arranged_shape(layout.strategy), place.dtype)
            for path, place in layout.places.items()
        }
        self._order = Interleaving(layout.strategy.pp, layout.strategy.chunks)
        self.optimizer = objective.optimizer_in(self._order, lambda x: mode.pin(x, ()))
        if isinstance(self.optimizer, MatrixOptimizer):
            self.optimizer = self.optimizer.using(partial(on_the_mesh, layout, mode))
        self._optimizer = objective.optimizer_shapes(self.shapes)
        self.owners = objective.owners(self._optimizer, self.shapes)

    def _map(self, function: Callable[[Any, Shape, str | None], Any], params: Any, optimizer: Any) -> tuple[Any, Any]:
        """Applies a function to each parameter and moment, with its unpadded shape and the path of its owner."""
        shapes, structure = jax.tree.flatten(self._optimizer)
        moments = map(function, jax.tree.leaves(optimizer), (leaf.shape for leaf in shapes), self.owners)
        stored = {path: function(params[path], leaf.shape, path) for path, leaf in self.shapes.items()}
        return stored, jax.tree.unflatten(structure, moments)

    def _spec(self, shape: Shape, path: str | None) -> Spec:
        return self._layout.places[path].stored if path else ((),) * len(shape)

    def is_offloaded(self, path: str | None) -> bool:
        return path is not None and self._layout.places[path].on_host

    def _stored(self, x: Any, shape: Shape, path: str | None) -> jax.Array:
        x = self._mode.pad(jnp.asarray(x), self._spec(shape, path))
        return to_host(x) if self.is_offloaded(path) else x

    def _unpadded(self, x: jax.Array, shape: Shape, path: str | None) -> jax.Array:
        return self._mode.unpad(to_device(x), shape, self._spec(shape, path))

    def pad(self, params: Weights, optimizer: Any) -> tuple[Weights, Any]:
        return self._map(self._stored, params, optimizer)

    def pad_params(self, params: Weights) -> Weights:
        return {path: self._stored(x, self.shapes[path].shape, path) for path, x in params.items()}

    def unpad_params(self, params: Weights) -> Weights:
        return {path: self._unpadded(x, self.shapes[path].shape, path) for path, x in params.items()}

    def updated(self, state: State, update: Callable[[Weights, Any], tuple[Weights, Any]]) -> tuple[Weights, Any]:
        """The new stored parameters and moments, from a function of the unpadded ones.

        Of those that are offloaded, the device holds only a slice at a time, as far as the function allows.
        """
        stored = dict(state.params), state.optimizer
        if not self._layout.strategy.offloads_state:
            return self.pad(*update(*self._map(self._unpadded, *stored)))
        leaves, structure = jax.tree.flatten(stored)
        shapes, paths = jax.tree.leaves((self.shapes, self._optimizer)), [*sorted(self.shapes), *self.owners]
        far = {at: path for at, path in enumerate(paths) if path and self.is_offloaded(path)}
        plain = [jax.ShapeDtypeStruct(own.shape, x.dtype) for own, x in zip(shapes, leaves)]
        program = jax.make_jaxpr(update)(*jax.tree.unflatten(structure, plain))

        def on_near(function: Callable[..., jax.Array], arrays: list[jax.Array]) -> list[jax.Array]:
            return [x if at in far else function(x, shapes[at].shape, paths[at]) for at, x in enumerate(arrays)]

        results = Streamed(program, far).run(
            on_near(self._unpadded, leaves),
            lambda own: in_slices(self._mode, own, self.shapes[own.owner].shape, self._layout.places[own.owner].stored),
        )
        return jax.tree.unflatten(structure, on_near(self._stored, results))

    def abstract(self) -> State:
        """The stored state's shapes and shardings."""
        mesh = self._mode.mesh

        def stored(leaf: Any, shape: Shape, path: str | None) -> jax.ShapeDtypeStruct:
            spec = self._spec(shape, path)
            where = self.sharding_of(path) if path else sharding(mesh, spec)
            return jax.ShapeDtypeStruct(padded_shape(shape, spec, mesh.shape), leaf.dtype, sharding=where)

        def whole(shape: Shape, dtype: Any) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, ()))

        key = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
        params, optimizer = self._map(stored, self.shapes, self._optimizer)
        count = whole((), jnp.int32)
        carried = {path: whole(x.shape, x.dtype) for path, x in self._carried.items()}
        return State(params, optimizer, carried, count, whole(key.shape, key.dtype), whole((), jnp.float32), count)

    def in_step_order(self, weights: Weights) -> Weights:
        """From the model's order of layers to the step's, in which each stage's chunks lie together."""
        return {path: self._arranged(path, x) for path, x in weights.items()}

    def in_model_order(self, weights: Weights) -> Weights:
        return {path: self._in_model_order(path, x) for path, x in weights.items()}

    # One parameter, or a moment of it, between the model's form and the stored one.

    def sharding_of(self, path: str) -> Any:
        place = self._layout.places[path]
        return (host_sharding if place.on_host else sharding)(self._mode.mesh, place.stored)

    def is_stacked(self, path: str) -> bool:
        return self._layout.places[path].stacked

    def is_rearranged(self, path: str) -> bool:
        place = self._layout.places[path]
        return (
            self._is_interleaved(path) or padded_shape(place.shape, place.stored, self._mode.mesh.shape) != place.shape
        )

    def may_hold_layers(self, leaf: Any) -> bool:
        """Whether optimizer state that is no parameter's moment has a dimension like an interleaved stack's."""
        depths = {shape.shape[0] for path, shape in self.shapes.items() if self._is_interleaved(path)}
        return jnp.issubdtype(leaf.dtype, jnp.floating) and bool(depths.intersection(leaf.shape))

    def to_model(self, path: str, x: jax.Array) -> jax.Array:
        return self._in_model_order(path, self._unpadded(x, self.shapes[path].shape, path))

    def from_model(self, path: str, x: jax.Array) -> jax.Array:
        return self._stored(self._arranged(path, x), self.shapes[path].shape, path)

    def _is_interleaved(self, path: str) -> bool:
        return self.is_stacked(path) and self._layout.strategy.chunks > 1

    def _arranged(self, path: str, x: jax.Array) -> jax.Array:
        return self._mode.pin(self._order.applied(x) if self.is_stacked(path) else x, self._layout.places[path].stored)

    def _in_model_order(self, path: str, x: jax.Array) -> jax.Array:
        return self._order.undone(x, self._layout.places[path].shape[0]) if self.is_stacked(path) else x
