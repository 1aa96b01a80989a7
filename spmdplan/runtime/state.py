"""The training state, and how it is stored.

A jitted function takes and returns only arrays that their mesh axes divide, so awkward sizes are stored
padded. Inside, XLA splits any size, and pads at the same places. So the step cuts the padding off as it
starts and puts it back as it ends: that moves no data, and neither the model nor the optimizer ever sees it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.layout import Layout
from spmdplan.layout.mesh import sharding
from spmdplan.layout.rules import Shape, Spec, even_part, padded_shape, ways
from spmdplan.nn.axes import Sharded
from spmdplan.nn.objective import Objective, Weights


class State(NamedTuple):
    params: Weights  # by path, as stored; `Job.params` gives the model's own form
    optimizer: Any
    step: jax.Array  # steps taken
    key: jax.Array  # the raw data of the key from which each step's is made
    loss_scale: jax.Array
    steady_steps: jax.Array  # since the loss scale last changed


class Storage:
    def __init__(self, objective: Objective, layout: Layout, mode: Sharded) -> None:
        self._layout, self._mode = layout, mode
        self.shapes = {
            path: jax.ShapeDtypeStruct(place.arranged_shape(layout.strategy), place.dtype)
            for path, place in layout.parameters.items()
        }
        self._optimizer = jax.eval_shape(objective.optimizer.init, objective.tree(self.shapes))
        self._owners = objective.owners(self._optimizer, self.shapes)

    def _map(self, function: Callable[[Any, Shape, Spec], Any], params: Any, optimizer: Any) -> tuple[Any, Any]:
        """Applies a function to each parameter and moment, with its unpadded shape and stored spec."""

        def apply(leaf: Any, shape: Shape, path: str | None) -> Any:
            return function(leaf, shape, self._layout.parameters[path].stored if path else ((),) * len(shape))

        shapes, structure = jax.tree.flatten(self._optimizer)
        moments = map(apply, jax.tree.leaves(optimizer), (leaf.shape for leaf in shapes), self._owners)
        stored = {path: apply(params[path], leaf.shape, path) for path, leaf in self.shapes.items()}
        return stored, jax.tree.unflatten(structure, moments)

    def pad(self, params: Weights, optimizer: Any) -> tuple[Weights, Any]:
        return self._map(lambda x, shape, spec: self._mode.pad(jnp.asarray(x), spec), params, optimizer)

    def unpad(self, state: State) -> tuple[Weights, Any]:
        return self._map(self._mode.unpad, state.params, state.optimizer)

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
        return State(params, optimizer, count, whole(key.shape, key.dtype), whole((), jnp.float32), count)

    def arrange(self, weights: Weights) -> Weights:
        """From the model's order of layers to the step's, in which each stage's chunks lie together."""
        strategy = self._layout.strategy
        arranged = {}
        for path, x in weights.items():
            place = self._layout.parameters[path]
            if place.stacked and strategy.chunks > 1:
                x = jnp.pad(x, [(0, self.shapes[path].shape[0] - len(x))] + [(0, 0)] * (x.ndim - 1))
                x = _transpose_runs(x, strategy.chunks, strategy.pp)
            arranged[path] = self._mode.pin(x, place.stored)
        return arranged

    def in_model_order(self, weights: Weights) -> Weights:
        strategy = self._layout.strategy
        return {
            path: _transpose_runs(weights[path], strategy.pp, strategy.chunks)[: place.shape[0]]
            if place.stacked and strategy.chunks > 1
            else weights[path]
            for path, place in self._layout.parameters.items()
        }

    def unpadded_shardings(self) -> dict[str, jax.sharding.NamedSharding]:
        """Shardings that need no padding. An axis that does not divide its dimension moves to one it does."""
        sizes = self._mode.mesh.shape
        shardings = {}
        for path, place in self._layout.parameters.items():
            spec = list(even_part(place.shape, place.stored, sizes))
            for axes in (axes for axes, kept in zip(place.stored, tuple(spec)) if axes != kept):
                room = [i for i, size in enumerate(place.shape) if size % ways(spec[i] + axes, sizes) == 0]
                if room:
                    spec[room[-1]] += axes
            shardings[path] = sharding(self._mode.mesh, tuple(spec))
        return shardings


def _transpose_runs(x: jax.Array, outer: int, inner: int) -> jax.Array:
    return x.reshape(outer, inner, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
