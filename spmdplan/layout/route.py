"""A weight's route: what happens to it on its way into the model, and to its gradient on the way back.

It is stated here and nowhere else. The runtime carries it out, the planner prices it and bounds its search by it,
and `audit` expects the collectives that it lists.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import jax

from spmdplan.layout.axes import COPY_AXES, EXPERT_AXES, GATHER_AXES, ROW_AXES, Axes
from spmdplan.layout.rules import Shape, Spec, added_axes, axes_of, ceil_div
from spmdplan.layout.strategy import Strategy

# Whether a GPU's matmul can add to a slice in place. With an older JAX the step adds in a pass of its own.
COMPILER_FUSES_SLICES = jax.__version_info__ >= (0, 11, 2)


@dataclass(frozen=True)
class Placement:
    """Where one parameter lives. Each spec splits it further than the one before."""

    dimensions: tuple[str, ...]
    shape: Shape  # unpadded
    compute: Spec  # while the model uses it
    held: Spec  # between uses: split by FSDP too
    stored: Spec  # the master copy and its moments: split by ZeRO too
    dtype: str
    compute_dtype: str  # what the model casts it to, and so what a gather carries
    stacked: bool  # whether its first dimension counts the layers of a stack
    trained: bool
    is_transposed: bool = False  # whether the compiler keeps a reordered copy of the whole stack to gather from
    on_host: bool = False  # whether the master copy and its moments wait in the host's memory
    is_scaled: bool = False  # whether it is divided by a scale for each layer as it is first cast, as for fp8

    @property
    def first_own_dimension(self) -> int:
        """Where the dimensions of one layer start, or those of the whole parameter if it is in no stack."""
        return 1 if self.stacked else 0

    @property
    def needs_copy(self) -> bool:
        """Whether it costs too much to go back to the master for each use."""
        return self.is_transposed or self.on_host or self.is_scaled

    @property
    def expert_axes(self) -> Axes:
        """Those that split both the rows and this weight. Its gradient is not summed over them."""
        return expert_axes_of(self.compute)

    def arranged_shape(self, strategy: Strategy) -> Shape:
        """Its shape in the step. Interleaving reorders a stack by stage, which takes the empty places along."""
        if not self.stacked or strategy.chunks == 1:
            return self.shape
        runs = strategy.pp * strategy.chunks
        return (runs * ceil_div(self.shape[0], runs), *self.shape[1:])


@cache
def expert_axes_of(spec: Spec) -> Axes:
    return tuple(axis for axis in axes_of(spec) if axis in EXPERT_AXES)


class When(Enum):
    """How often a leg of a route runs. That also decides what it can hide under."""

    STEP = auto()  # once, on the whole parameter, before or after all the layers; no work hides it
    FIRST_USE = auto()  # on one layer, in the forward pass, which keeps the result for the backward; layers hide it
    USE = auto()  # each time that a part of the model fetches the weight or makes its gradient; that part hides it


class Move(NamedTuple):
    """Casts a weight, and then gathers it over the axes, if there are any.

    A route's first move also brings the weight from the host, and scales it, where its placement says so.
    """

    when: When
    axes: Axes
    dtype: str
    source: Spec
    target: Spec


class Sum(NamedTuple):
    """Adds up the gradients of the replicas along the axes. They cross devices in `dtype`."""

    when: When
    axes: Axes
    dtype: str
    source: Spec
    target: Spec

    @property
    def is_scatter(self) -> bool:
        """Whether each device ends with only a piece of the sum, which takes half the traffic."""
        return added_axes(self.source, self.target) == self.axes


class Route(NamedTuple):
    place: Placement
    moves: tuple[Move, ...]  # from the master copy to the one that the model computes with
    sums: tuple[Sum, ...]  # from one replica's gradient to the whole batch's; none if the weight is not trained
    unreplicated_axes: Axes  # split rows but have no replicas, so the compiler sums over them wherever it must
    adds_in_matmul: bool  # whether the matmul that makes a layer's gradient also adds it to the total, sparing a pass

    def move(self, when: When) -> Move | None:
        return next((move for move in self.moves if move.when is when), None)

    @property
    def last_sum(self) -> Sum | None:
        """The sum that waits for the end of the step. Until then, each replica on its axes keeps a total of its own."""
        return self.sums[-1] if self.sums and self.sums[-1].when is When.STEP else None

    @property
    def is_copied(self) -> bool:
        """Whether a second copy of the weight lasts through the step, beside the master."""
        lasting = (move for move in self.moves if move.when is not When.USE)
        return self.place.needs_copy or any(move.axes or move.dtype != self.place.dtype for move in lasting)

    @property
    def held_dtype(self) -> str:
        """The dtype in which the weight waits between its uses."""
        return self.moves[-2].dtype if len(self.moves) > 1 else self.place.dtype


def route_of(
    place: Placement, strategy: Strategy, replica_axes: Axes, gradient_dtype: str, may_add: bool = False
) -> Route:
    """`replica_axes` are those along which each device differentiates its own part of the batch.

    `may_add` says that one matmul makes the gradient, and that `may_add_in_matmuls` holds.
    """
    own = place.expert_axes
    summed = tuple(axis for axis in replica_axes if axis not in own) if own else replica_axes
    sums = _sums(place, strategy, summed, gradient_dtype) if place.trained else ()
    unreplicated = tuple(axis for axis in strategy.active(ROW_AXES) if axis not in replica_axes + own)
    # Of a weight that tp leaves whole, each device along it may make only a term.
    adds_in_matmul = may_add and not unreplicated and (strategy.tp == 1 or "tp" in axes_of(place.compute))
    return Route(place, _moves(place, strategy), sums, unreplicated, adds_in_matmul)


def routing_key(strategy: Strategy) -> tuple[bool, ...]:
    """All that `route_of` reads from a strategy besides its sizes. Strategies that agree in it can share routes."""
    return strategy.is_one_pass, _defers_sums(strategy), strategy.offloads_state, may_add_in_matmuls(strategy)


def may_add_in_matmuls(strategy: Strategy) -> bool:
    """There must be an earlier total, with no collective before it, at an index that is the loop's own counter.

    Under GPipe no tick is steady, and only a steady tick adds in this way.
    """
    is_summed_first = strategy.active(GATHER_AXES) or (strategy.active(COPY_AXES) and not _defers_sums(strategy))
    is_gpipe = strategy.schedule == "gpipe" and strategy.pp > 1
    return not (strategy.is_one_pass or is_summed_first or strategy.chunks > 1 or is_gpipe)


def _moves(place: Placement, strategy: Strategy) -> tuple[Move, ...]:
    def move(when: When, source: Spec, target: Spec) -> Move:
        return Move(when, added_axes(target, source), place.compute_dtype, source, target)

    fetch = move(When.USE, place.held, place.compute)
    has_zero = place.held != place.stored
    if fetch.axes and not has_zero and place.compute_dtype != place.dtype and not place.needs_copy:
        # Under FSDP alone a device's piece is small, so it is cast for each gather and no copy of it is kept.
        return (fetch,)
    if place.on_host and place.stacked and strategy.is_one_pass:
        return move(When.FIRST_USE, place.stored, place.held), fetch
    if has_zero and place.stacked and strategy.is_one_pass:
        # No pass comes before the forward one, so ZeRO's gather can hide under its layers.
        cast = move(When.STEP, place.stored, place.stored)
        return cast, move(When.FIRST_USE, place.stored, place.held), fetch
    return move(When.STEP, place.stored, place.held), fetch


def _sums(place: Placement, strategy: Strategy, replica_axes: Axes, dtype: str) -> tuple[Sum, ...]:
    sums = []
    if axes := tuple(axis for axis in replica_axes if axis in GATHER_AXES):
        sums.append(Sum(When.USE, axes, dtype, place.compute, place.held))
    if axes := tuple(axis for axis in replica_axes if axis in COPY_AXES):
        sums.append(Sum(When.STEP if _defers_sums(strategy) else When.USE, axes, dtype, place.held, place.stored))
    return tuple(sums)


def _defers_sums(strategy: Strategy) -> bool:
    """ZeRO 2 has no room for a total on each replica, and a single pass has nothing to wait for."""
    return strategy.zero < 2 and not strategy.is_one_pass
