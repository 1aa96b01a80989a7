"""Layers of several kinds, held as a few stacks that each repeat a pattern of blocks."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple

from flax import nnx

from spmdplan.layout.axes import LAYERS
from spmdplan.nn.parameters import Scope

Kinds = tuple[Hashable, ...]  # one for each layer; layers of one kind differ only in their weights

_LONGEST_PATTERN = 16


class Run(NamedTuple):
    """The layers of one stack."""

    first: int
    pattern: Kinds
    repeats: int

    def layers_at(self, position: int) -> range:
        """The numbers of the layers that one block of the pattern holds."""
        return range(self.first + position, self.first + len(self.pattern) * self.repeats, len(self.pattern))


class Place(NamedTuple):
    """One block of one stack."""

    path: str  # in the model
    kind: Any
    layers: range


@cache
def runs_of(kinds: Kinds) -> tuple[Run, ...]:
    """Each stack is a loop and each block is compiled, so this takes the fewest of the two together."""
    count = len(kinds)
    if len(set(kinds)) == 1:
        return (Run(0, kinds[:1], count),)
    best: dict[int, tuple[int, int, int]] = {count: (0, 0, 0)}  # from a layer on: the cost, a period and its repeats
    alike = dict.fromkeys(range(1, _LONGEST_PATTERN + 1), 0)  # how many layers from here equal those a period later
    for first in reversed(range(count)):
        options = []
        for period in alike:
            is_alike = first + period < count and kinds[first] == kinds[first + period]
            alike[period] = alike[period] + 1 if is_alike else 0
            if (repeats := 1 + alike[period] // period) > 1 or period == 1:
                options.append((1 + period + best[first + period * repeats][0], period, repeats))
        best[first] = min(options, key=lambda option: (option[0], -option[1] * option[2]))
    runs, first = [], 0
    while first < count:
        _, period, repeats = best[first]
        runs.append(Run(first, kinds[first : first + period], repeats))
        first += period * repeats
    return tuple(runs)


def places_of(kinds: Kinds) -> list[list[Place]]:
    """The blocks of each stack. A lone block is `layers`, and one of several is named for its first layer."""
    is_lone = len(set(kinds)) == 1
    return [
        [
            Place(LAYERS if is_lone else f"{LAYERS}.from_{run.first + position}", kind, run.layers_at(position))
            for position, kind in enumerate(run.pattern)
        ]
        for run in runs_of(kinds)
    ]


class Stacks(nnx.Module):
    """What a model's `layers` is when they are not all alike."""

    def __init__(self, scope: Scope, kinds: Kinds, block: Callable[[Scope, Any], Any]) -> None:
        self.kinds = kinds
        for pattern in places_of(kinds):
            for place in pattern:
                setattr(self, _name(place), block(scope.stack(place.path, len(place.layers)), place.kind))


def stacked(scope: Scope, kinds: Kinds, block: Callable[[Scope, Any], Any]) -> Any:
    """A model's `layers`, from a function that makes a block of one kind."""
    if len(set(kinds)) == 1:
        return block(scope.stack(LAYERS, len(kinds)), kinds[0])
    return Stacks(scope, kinds, block)


def block_at(place: Place, model: Any) -> Any:
    return model.layers if place.path == LAYERS else getattr(model.layers, _name(place))


def patterns_in(model: Any) -> Iterator[list[Any]]:
    """The blocks of each stack."""
    if not isinstance(model.layers, Stacks):
        yield [model.layers]
        return
    for pattern in places_of(model.layers.kinds):
        yield [block_at(place, model) for place in pattern]


def _name(place: Place) -> str:
    return place.path.removeprefix(f"{LAYERS}.")
