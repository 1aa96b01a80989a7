"""Carries out each weight's deal: applies a function to its whole matrices, with the work shared among the devices."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.layout.layout import Layout
from spmdplan.layout.matrices import Deal, Matrices, deal_of
from spmdplan.layout.rules import AxisSizes, Shape, ways
from spmdplan.model.matrix_optimizer import OfMatrix
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Sharded


def on_the_mesh(
    layout: Layout, mode: Sharded, function: OfMatrix, arrays: Weights, matrices: Mapping[str, Matrices]
) -> Weights:
    """The arrays are split as their weights are stored, and so are the results."""
    results: Weights = {}
    for path, x in arrays.items():
        if results:  # one weight at a time, or the compiler may hold a whole matrix of each at once
            before = next(reversed(results))
            results[before], x = jax.lax.optimization_barrier((results[before], x))
        place, own = layout.places[path], matrices[path]
        of_whole = partial(_as_matrix, function, tuple(x.shape[at] for at in own.dimensions), own.sides(x.shape))
        rounds = partial(_rounds, of_whole, own, deal_of(place, own, layout.strategy), layout.strategy.sizes)
        [padded] = mode.per_device(rounds, [(x, place.stored)], [place.stored])
        results[path] = mode.unpad(padded, x.shape, place.stored)
    return results


def _as_matrix(function: OfMatrix, shape: Shape, sides: tuple[int, int], padded: jax.Array) -> jax.Array:
    result = function(jax.lax.slice(padded, (0,) * len(shape), shape).reshape(sides)).reshape(shape)
    return jnp.pad(result, [(0, full - size) for full, size in zip(padded.shape, shape)])


def _rounds(function: OfMatrix, matrices: Matrices, deal: Deal, sizes: AxisSizes, local: jax.Array) -> list[jax.Array]:
    """On one device. Each round's results overwrite their inputs, so the stack is never copied."""
    last = range(-len(deal.piece), 0)
    moved = jnp.moveaxis(local, matrices.dimensions, last)
    taken = min(deal.per_round, deal.count)

    def one_round(number: jax.Array, stack: jax.Array) -> jax.Array:
        first = number * deal.per_round
        start = jnp.minimum(first, deal.count - taken)  # a last round that is short reaches back
        own = start + deal.pieces * (jax.lax.axis_index(deal.copy_axes) % deal.copies if deal.copies > 1 else 0)
        pieces = stack.at[own + jnp.arange(deal.pieces)].get(mode="fill", fill_value=0, indices_are_sorted=True)
        results = _from_all_copies(_traded(function, deal, sizes, pieces), deal, sizes)[:taken]
        if deal.count % taken:
            is_new = jnp.expand_dims(start + jnp.arange(taken) >= first, range(1, results.ndim))
            results = jnp.where(is_new, results, jax.lax.dynamic_slice_in_dim(stack, start, taken))
        return jax.lax.dynamic_update_slice_in_dim(stack, results, start, 0)

    stack = jax.lax.fori_loop(0, deal.rounds, one_round, moved.reshape(deal.count, *deal.piece))
    return [jnp.moveaxis(stack.reshape(moved.shape), last, matrices.dimensions)]


def _traded(function: OfMatrix, deal: Deal, sizes: AxisSizes, pieces: jax.Array) -> jax.Array:
    """Trades a piece of each of several matrices for all the pieces of one, and trades the result back."""

    def trade(x: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(x, deal.piece_axes, 0, 0, tiled=True) if deal.pieces > 1 else x

    grid, rank = [ways(axes, sizes) for axes in deal.spec], len(deal.piece)
    order = [at + side * rank for at in range(rank) for side in (0, 1)]  # each piece's place beside its own dimension
    tiled = trade(pieces).reshape(*grid, *deal.piece).transpose(order)
    result = function(tiled.reshape([count * size for count, size in zip(grid, deal.piece)]))
    return trade(result.reshape(tiled.shape).transpose(np.argsort(order).tolist()).reshape(pieces.shape))


def _from_all_copies(results: jax.Array, deal: Deal, sizes: AxisSizes) -> jax.Array:
    if deal.copies == 1:
        return results
    groups = np.arange(ways(deal.copy_axes, sizes)).reshape(-1, deal.copies).tolist()
    return jax.lax.all_gather(results, deal.copy_axes, axis_index_groups=groups, tiled=True)
