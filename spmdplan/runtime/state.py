"""The training state, and how it is stored.

A jitted function takes and returns only arrays that their mesh axes divide, so awkward sizes are stored
padded. Inside, XLA splits any size, and pads at the same places. So the step cuts the padding off as it
starts and puts it back as it ends: that moves no data, and neither the model nor the optimizer ever sees it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.layout import Layout
from spmdplan.layout.mesh import sharding
from spmdplan.layout.rules import Shape, Spec, padded_shape
from spmdplan.model.matrix_optimizer import MatrixOptimizer
from spmdplan.model.objective import Objective
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Sharded
from spmdplan.passes.arrangement import Interleaving
from spmdplan.runtime.dealing import on_the_mesh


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

    def _map(self, function: Callable[[Any, Shape, Spec], Any], params: Any, optimizer: Any) -> tuple[Any, Any]:
        """Applies a function to each parameter and moment, with its unpadded shape and stored spec."""

        def apply(leaf: Any, shape: Shape, path: str | None) -> Any:
            return function(leaf, shape, self._layout.places[path].stored if path else ((),) * len(shape))

        shapes, structure = jax.tree.flatten(self._optimizer)
        moments = map(apply, jax.tree.leaves(optimizer), (leaf.shape for leaf in shapes), self.owners)
        stored = {path: apply(params[path], leaf.shape, path) for path, leaf in self.shapes.items()}
        return stored, jax.tree.unflatten(structure, moments)

    def pad(self, params: Weights, optimizer: Any) -> tuple[Weights, Any]:
        return self._map(lambda x, shape, spec: self._mode.pad(jnp.asarray(x), spec), params, optimizer)

    def unpad(self, state: State) -> tuple[Weights, Any]:
        return self._map(self._mode.unpad, state.params, state.optimizer)

    def unpad_params(self, params: Weights) -> Weights:
        places = self._layout.places
        return {
            path: self._mode.unpad(params[path], own.shape, places[path].stored) for path, own in self.shapes.items()
        }

    def abstract(self) -> State:
        """The stored state's shapes and shardings."""
        mesh = self._mode.mesh

        def stored(leaf: Any, shape: Shape, spec: Spec) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                padded_shape(shape, spec, mesh.shape), leaf.dtype, sharding=sharding(mesh, spec)
            )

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
        return self._in_model_order(
            path, self._mode.unpad(x, self.shapes[path].shape, self._layout.places[path].stored)
        )

    def from_model(self, path: str, x: jax.Array) -> jax.Array:
        return self._mode.pad(self._arranged(path, x), self._layout.places[path].stored)

    def _is_interleaved(self, path: str) -> bool:
        return self.is_stacked(path) and self._layout.strategy.chunks > 1

    def _arranged(self, path: str, x: jax.Array) -> jax.Array:
        return self._mode.pin(self._order.applied(x) if self.is_stacked(path) else x, self._layout.places[path].stored)

    def _in_model_order(self, path: str, x: jax.Array) -> jax.Array:
        return self._order.undone(x, self._layout.places[path].shape[0]) if self.is_stacked(path) else x
