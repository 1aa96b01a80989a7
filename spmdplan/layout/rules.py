"""The ordered rules that map logical names onto mesh axes, and the shapes that a spec gives."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from spmdplan.layout.axes import Axes

Spec = tuple[Axes, ...]  # for each dimension of a tensor, the mesh axes that split it
Names = tuple[str | None, ...]  # for each dimension of a tensor, its logical name
Shape = tuple[int, ...]
AxisSizes = Mapping[str, int]


@dataclass(frozen=True)
class Rules:
    """Logical names to mesh axes. An axis splits a tensor only once, and the earlier rule gets it."""

    pairs: tuple[tuple[str, Axes], ...] = ()

    def spec(self, names: Sequence[str | None]) -> Spec:
        spec: list[Axes] = [()] * len(names)
        used: set[str] = set()
        for name, axes in self.pairs:
            if name in names:
                spec[names.index(name)] += tuple(axis for axis in axes if axis not in used)
                used.update(axes)
        return tuple(spec)

    def without(self, dropped: Iterable[str]) -> "Rules":
        gone = set(dropped)
        kept = ((name, tuple(axis for axis in axes if axis not in gone)) for name, axes in self.pairs)
        return Rules(tuple((name, axes) for name, axes in kept if axes))

    def only(self, axes: Iterable[str]) -> "Rules":
        return self.without({axis for _, own in self.pairs for axis in own}.difference(axes))


def ways(axes: Iterable[str], sizes: AxisSizes) -> int:
    """How many pieces these axes cut a dimension into."""
    pieces = 1
    for axis in axes:  # a search calls this 100,000 times, and a loop is faster than `math.prod` of a list
        pieces *= sizes[axis]
    return pieces


def axes_of(spec: Spec) -> Axes:
    return tuple(axis for axes in spec for axis in axes)


@cache
def added_axes(before: Spec, after: Spec) -> Axes:
    """The axes that split a tensor under the second spec and not under the first."""
    return tuple([axis for old, new in zip(before, after) if old != new for axis in new if axis not in old])


def ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


def local_shape(shape: Shape, spec: Spec, sizes: AxisSizes) -> Shape:
    """One device's piece. A dimension that does not divide is padded at its end, as XLA pads it."""
    return tuple([ceil_div(size, ways(axes, sizes)) if axes else size for size, axes in zip(shape, spec)])


def padded_shape(shape: Shape, spec: Spec, sizes: AxisSizes) -> Shape:
    return tuple(size * ways(axes, sizes) for size, axes in zip(local_shape(shape, spec, sizes), spec))


def even_part(shape: Shape, spec: Spec, sizes: AxisSizes) -> Spec:
    """The spec without the splits that would need padding, which only a jitted program can hold."""
    return tuple(() if size % ways(axes, sizes) else axes for size, axes in zip(shape, spec))


def even_spec(shape: Shape, spec: Spec, sizes: AxisSizes, spare: Axes = ()) -> Spec:
    """Axes that do not divide their dimension move to one that they do, if there is one, and so do the `spare` ones."""
    even = list(even_part(shape, spec, sizes))
    for axes in (*(axes for axes, kept in zip(spec, tuple(even)) if axes != kept), spare):
        if room := [at for at, size in enumerate(shape) if size % ways(even[at] + axes, sizes) == 0]:
            even[room[-1]] += axes
    return tuple(even)


def wire_spec(spec: Spec, sizes: AxisSizes) -> Spec:
    """How an activation is split while it crosses pp: over tp too, so that no byte crosses twice."""
    if sizes.get("tp", 1) == 1 or "tp" in axes_of(spec) or len(spec) < 2:
        return spec
    return (spec[0], (*spec[1], "tp"), *spec[2:])


@cache
def divisors(number: int) -> tuple[int, ...]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return tuple(sorted({*small, *(number // factor for factor in small)}))
