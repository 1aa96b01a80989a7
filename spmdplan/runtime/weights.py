"""Carries out the moves of each weight's route, from its master copy to the one that the model computes with.

A weight whose placement is scaled travels as a `Scaled`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.route import Move, Route, When
from spmdplan.layout.rules import Spec
from spmdplan.model.tree import Weights
from spmdplan.ops.fp8 import Scaled, scaled_weight
from spmdplan.ops.modes import Sharded
from spmdplan.runtime.offload import fetched_as

Routes = Mapping[str, Route]


def moved_for_step(stored: Weights, shapes: Mapping[str, Any], routes: Routes, mode: Sharded) -> Weights:
    """The moves that run once a step. Left to each use, XLA would hoist a cast on some targets only.

    `shapes` are those without the padding. A stack that comes from the host layer by layer is left as it is stored.
    """

    def moved(x: jax.Array, route: Route, shape: Any) -> Any:
        place, move = route.place, route.move(When.STEP)
        if not place.on_host:
            x = mode.unpad(x, shape, place.stored)
        elif move:
            x = fetched_as(
                mode, x, jnp.bfloat16 if jnp.dtype(move.dtype).itemsize == 1 else move.dtype, shape, move.source
            )
        return _moved(_scaled(x, route, place.first_own_dimension, mode), move, mode) if move else x

    return {path: moved(x, routes[path], shapes[path].shape) for path, x in stored.items()}


def moved_for_first_use(layer: Weights, routes: Routes, mode: Sharded) -> Weights:
    """The moves that the forward pass runs on one layer of weights that have one. All are on the device by now."""

    def moved(x: Any, route: Route) -> Any:
        move = route.move(When.FIRST_USE)
        assert move is not None
        move = _of_one_layer(move, ())
        if route.place.on_host:
            x = _scaled(mode.unpad(mode.pin(x, move.source), route.place.shape[1:], move.source), route, 0, mode)
        return _moved(x, move, mode)

    return {path: moved(x, routes[path]) for path, x in layer.items()}


def fetched(held: Weights, routes: Routes, mode: Sharded, stages: Spec | None = None) -> Weights:
    """The moves that run at each use. With `stages`, these are single layers, after dimensions of that spec.

    They come back in the master's dtype, so that their gradients have it too. The model casts them down again,
    and XLA drops the pair of casts.
    """

    def fetch(x: Any, route: Route) -> Any:
        move = route.moves[-1] if stages is None else _of_one_layer(route.moves[-1], stages)
        if route.place.stacked and route.held_dtype != move.dtype:
            # Where a stack is only ever cast, the TPU's compiler casts all of it ahead of the loop.
            x *= jax.lax.optimization_barrier(jnp.ones((), x.dtype))
        return _on_values(lambda values: values.astype(route.place.dtype), _moved(x, move, mode))

    return {path: fetch(x, routes[path]) for path, x in held.items()}


def values_of(x: Any) -> jax.Array:
    """From what autodiff gives for a fetched weight, to the weight's gradient."""
    return x.values if isinstance(x, Scaled) else x


def _scaled(x: jax.Array, route: Route, stacked: int, mode: Sharded) -> Any:
    if not route.place.is_scaled:
        return x
    weight = scaled_weight(x, route.place.compute_dtype, stacked)
    return Scaled(weight.values, mode.pin(weight.scale, route.place.stored[:stacked]))


def _of_one_layer(move: Move, stages: Spec) -> Move:
    return move._replace(source=stages + move.source[1:], target=stages + move.target[1:])


def _moved(x: Any, move: Move, mode: Sharded) -> Any:
    return _on_values(lambda values: mode.pin(mode.pin(values.astype(move.dtype), move.source), move.target), x)


def _on_values(function: Callable[[jax.Array], jax.Array], x: Any) -> Any:
    return Scaled(function(x.values), x.scale) if isinstance(x, Scaled) else function(x)
