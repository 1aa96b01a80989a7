"""Carries out the moves of each weight's route, from its master copy to the one that the model computes with."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from spmdplan.layout.route import Move, Route, When
from spmdplan.layout.rules import Spec
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Sharded

Routes = Mapping[str, Route]


def moved_for_step(masters: Weights, routes: Routes, mode: Sharded) -> Weights:
    """The moves that run once a step. Left to each use, XLA would hoist a cast on some targets only."""
    held = dict(masters)
    for path, x in masters.items():
        if move := routes[path].move(When.STEP):
            held[path] = _moved(x, move, mode)
    return held


def moved_for_first_use(layer: Weights, routes: Routes, mode: Sharded) -> Weights:
    """The moves that the forward pass runs on one layer, of those weights that have one."""
    moves = {path: routes[path].move(When.FIRST_USE) for path in layer}
    return {path: _moved(layer[path], _of_one_layer(move, ()), mode) for path, move in moves.items() if move}


def fetched(held: Weights, routes: Routes, mode: Sharded, stages: Spec | None = None) -> Weights:
    """The moves that run at each use. With `stages`, these are single layers, after dimensions of that spec.

    They come back in the master's dtype, so that their gradients have it too. The model casts them down again,
    and XLA drops the pair of casts.
    """

    def fetch(x: jax.Array, route: Route) -> jax.Array:
        move = route.moves[-1] if stages is None else _of_one_layer(route.moves[-1], stages)
        if route.place.stacked and route.held_dtype != move.dtype:
            # Where a stack is only ever cast, the TPU's compiler casts all of it ahead of the loop.
            x *= jax.lax.optimization_barrier(jnp.ones((), x.dtype))
        return _moved(x, move, mode).astype(route.place.dtype)

    return {path: fetch(x, routes[path]) for path, x in held.items()}


def _of_one_layer(move: Move, stages: Spec) -> Move:
    return move._replace(source=stages + move.source[1:], target=stages + move.target[1:])


def _moved(x: jax.Array, move: Move, mode: Sharded) -> jax.Array:
    return mode.pin(mode.pin(x.astype(move.dtype), move.source), move.target)
