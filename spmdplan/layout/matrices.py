"""The matrices that a weight holds, and how they are dealt out to devices for an update that needs each one whole.

The runtime carries a deal out, and the planner prices it.
"""

import math
from typing import NamedTuple

from spmdplan.layout.axes import MESH_AXES, Axes
from spmdplan.layout.route import Placement
from spmdplan.layout.rules import Shape, Spec, axes_of, ceil_div, divisors, local_shape, ways
from spmdplan.layout.strategy import Strategy

_MOST_COPIES = 8  # each copy that takes part brings every device one more matrix at a time


class Matrices(NamedTuple):
    """The dimensions of a weight that make up one matrix. Its others, such as layers and experts, count matrices."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def dimensions(self) -> tuple[int, ...]:
        return self.rows + self.columns

    def sides(self, shape: Shape) -> tuple[int, int]:
        return math.prod(shape[at] for at in self.rows), math.prod(shape[at] for at in self.columns)

    def count(self, shape: Shape) -> int:
        return math.prod(size for at, size in enumerate(shape) if at not in self.dimensions)


class Deal(NamedTuple):
    """In each round, every device gets one whole matrix, works on it, and hands the result back.

    The devices that hold pieces of the same matrices trade those. The devices that hold copies of the same pieces take
    different matrices, and gather the results.
    """

    count: int  # type: ignore[assignment]  # of the matrices of which a device holds a piece
    piece: Shape  # of one of them
    spec: Spec  # how one is split
    pieces: int  # into how many
    copy_axes: Axes
    copies: int  # how many of the devices along those share the work

    @property
    def piece_axes(self) -> Axes:
        return axes_of(self.spec)

    @property
    def per_round(self) -> int:
        return self.pieces * self.copies

    @property
    def rounds(self) -> int:
        return ceil_div(self.count, self.per_round)


def deal_of(place: Placement, matrices: Matrices, strategy: Strategy) -> Deal:
    sizes = strategy.sizes
    local = local_shape(place.arranged_shape(strategy), place.stored, sizes)
    count, spec = matrices.count(local), tuple(place.stored[at] for at in matrices.dimensions)
    pieces = ways(axes_of(spec), sizes)
    copy_axes = tuple(axis for axis in strategy.active(MESH_AXES) if axis not in axes_of(place.stored))
    options = [copies for copies in divisors(ways(copy_axes, sizes)) if copies <= _MOST_COPIES]
    copies = min(options, key=lambda copies: ceil_div(count, pieces * copies))
    while copy_axes and ways(copy_axes[1:], sizes) % copies == 0:  # neighbours share the work, so it stays nearby
        copy_axes = copy_axes[1:]
    return Deal(count, tuple(local[at] for at in matrices.dimensions), spec, pieces, copy_axes, copies)
