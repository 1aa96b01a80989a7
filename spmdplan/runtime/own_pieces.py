"""Weights of which each replica has its own piece, as it has of the experts under ep. No data moves here.

The replicas' `vmap` lies on ep too, so nothing inside it may be split over ep. Such a weight therefore goes in with the
replicas as a dimension, and its gradient comes out so.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import Axes
from spmdplan.layout.route import Placement
from spmdplan.layout.rules import Spec
from spmdplan.ops.modes import Sharded


class OwnPieces(NamedTuple):
    """Marks such a weight among the arguments that the replicas otherwise share."""

    by_replica: jax.Array


def handed_out(mode: Sharded, replicas: Axes, x: jax.Array, place: Placement, stages: Spec | None) -> Any:
    """A fetched weight as the replicas take it. With `stages`, it is a single layer, after dimensions of that spec."""
    if set(replicas).isdisjoint(place.expert_axes):
        return x
    first, own = ((), place.compute) if stages is None else (stages, place.compute[1:])
    inside, at = _without(own, replicas), len(first)
    spec = (*first, replicas, *inside)
    [pieces] = mode.per_device(lambda x: [jnp.expand_dims(x, at)], [(x, first + own)], [spec])
    # The experts stay padded. Every other dimension gets its true size back.
    sizes = zip(x.shape[at:], pieces.shape[at + 1 :], own, inside)
    shape = [whole if before == after else piece for whole, piece, before, after in sizes]
    return OwnPieces(mode.unpad(pieces, (*pieces.shape[: at + 1], *shape), spec))


def put_together(mode: Sharded, replicas: Axes, x: jax.Array, place: Placement, stack: Spec) -> tuple[jax.Array, Axes]:
    """From the replicas' `[*stack, replicas, *piece]` gradients to those of the whole weight.

    It also returns the axes of the replicas that are left. If there are none, their dimension is gone too.
    """
    left = tuple(axis for axis in replicas if axis not in place.expert_axes)
    if left == replicas:
        return x, replicas
    own, sizes = place.compute[place.first_own_dimension :], place.shape[place.first_own_dimension :]
    at, spec = len(stack), (*stack, left, *own) if left else (*stack, *own)
    given = x, (*stack, replicas, *_without(own, replicas))
    [whole] = mode.per_device(lambda x: [x if left else x.squeeze(at)], [given], [spec])
    return mode.unpad(whole, (*x.shape[:at], *whole.shape[at : -len(own)], *sizes), spec), left


def _without(spec: Spec, dropped: Axes) -> Spec:
    return tuple(tuple(axis for axis in axes if axis not in dropped) for axes in spec)
