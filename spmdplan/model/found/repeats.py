"""Looks for runs of blocks that seem alike, among a program's activations.

This only proposes. `rolling.py` takes nothing on trust from here: it compares the blocks again as it makes them one.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spmdplan.model.found.program import FIXED, RANDOM, WEIGHTS, FlatLoss, WeightPart, is_active
from spmdplan.passes.flat import Node, Value
from spmdplan.passes.likeness import Likeness

_MOST_TABLED = 1024  # entries of a constant that may differ from layer to layer
_MOST_CUTS = 3  # places in a period that are tried as the block's start
_MOST_TRIES = 24  # periods that are looked at closely
_WIDER = 1.25  # a stream this much wider than the narrowest is taken, if that gains a layer


class Run(NamedTuple):
    """Blocks that follow each other, as a span of the active nodes."""

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats


def is_drawn_key(value: Value) -> bool:
    """Whether it is a key that the step can work out before any layer runs."""
    return bool(value.sources & RANDOM) and not value.sources & ~(RANDOM | FIXED) and (value.is_key or not value.node)


def may_be_tabled(value: Value) -> bool:
    """Whether it is a constant so small that each layer may have its own. No mask is, at any size of the batch."""
    return not value.sources and value.size <= _MOST_TABLED and (value.node is None or len(value.shape) < 2)


class Repeats:
    def __init__(self, program: FlatLoss, likeness: Likeness, kind_of: Callable[[str], Hashable]) -> None:
        """`kind_of` gives, for a weight's path, all that two weights must share to lie in one stack."""
        self.nodes = [node for node in program.nodes if is_active(node)]
        self._program, self._likeness, self._kind_of = program, likeness, kind_of
        self._place = {node: at for at, node in enumerate(self.nodes)}
        self._forms: dict[Value, int] = {}
        for node in program.nodes:
            if not is_active(node):
                form = likeness.of_node(node), *map(self._form, node.inputs)
                self._forms.update((value, likeness.number((form, value.index))) for value in node.outputs)
        weights = [[self._form(v) for v in node.inputs if v.sources == WEIGHTS] for node in self.nodes]
        codes = [likeness.number((likeness.of_node(node), *own)) for node, own in zip(self.nodes, weights)]
        self._codes, self._reads_weights = np.array(codes, int), np.array(list(map(bool, weights)), bool)
        self._crossing = self._crossing_bytes()

    def blocks(self, run: Run) -> list[list[Node]]:
        return [self.nodes[at : at + run.period] for at in range(run.start, run.stop, run.period)]

    def proposals(self, start: int, stop: int) -> Iterator[Run]:
        """The runs in that span, longest first, and of equally long ones that with the shortest block."""
        heap = [
            (-((high - low) // period * period), period, 0, low, high) for period, low, high in self._spans(start, stop)
        ]
        heapq.heapify(heap)
        tries = itertools.count()
        while heap:
            _, period, rank, low, high = heapq.heappop(heap)
            if rank:
                yield Run(low, period, (high - low) // period)
            elif next(tries) < _MOST_TRIES:
                for rank, run in enumerate(self._wired_runs(period, low, high), 1):
                    # A run may be a block shorter than its span, for a narrower stream, and lose no place by that.
                    length = min(run.repeats + 1, (high - low) // period) * period
                    heapq.heappush(heap, (-length, period, rank, run.start, run.stop))

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each period, with a span in which the operations repeat. It is the gap between two like reads of weights."""
        codes, places = self._codes[start:stop], defaultdict(list)
        for at in np.flatnonzero(self._reads_weights[start:stop]).tolist():
            places[codes[at]].append(at)
        periods = {b - a for own in places.values() for gap in range(1, 33) for a, b in zip(own, own[gap:])}
        for period in (period for period in periods if 2 * period <= len(codes)):
            edges = np.flatnonzero(np.diff(np.r_[0, codes[period:] == codes[:-period], 0])).reshape(-1, 2)
            for low, high in edges[edges[:, 1] - edges[:, 0] >= period].tolist():
                if self._reads_weights[start + low : start + low + period].any():
                    yield period, start + low, start + high + period

    def _wired_runs(self, period: int, low: int, high: int) -> Iterator[Run]:
        """The longest run with like wiring, from each of the best places to start a block."""
        starts = range(low, min(low + period, high - 2 * period + 1))
        width = {start: self._crossing[start + period] for start in starts}
        most = min(width.values()) * _WIDER
        best = sorted(starts, key=lambda start: (width[start] > most, -((high - start) // period), width[start]))
        # A scan's stack must be taken whole, whatever that does to the stream.
        fullest = min(starts, key=lambda start: (-((high - start) // period), width[start]))
        for first in dict.fromkeys([*best[: _MOST_CUTS - 1], fullest]):
            wirings = [self._wiring(at, period) for at in range(first, high - period + 1, period)]
            runs, at = [], 1
            for wiring, alike in itertools.groupby(wirings[1:]):
                count = len(list(alike))
                leads = _may_lead(wirings[at - 1], wiring)
                if any(link[0] == "previous" for link in wiring) and count + leads > 1:
                    runs.append(Run(first + (at - leads) * period, period, count + leads))
                at += count
            if runs:
                yield max(runs, key=lambda run: run.repeats)

    def _wiring(self, start: int, period: int) -> list[tuple[str, object, object]]:
        """For each input of each node of a block: where it comes from."""
        links: list[tuple[str, object, object]] = []
        for node in self.nodes[start : start + period]:
            for value in node.inputs:
                at = self._place.get(value.node)  # type: ignore[arg-type]
                if at is None:
                    links.append(("made", self._form(value), None))
                elif at >= start - period:
                    links.append(("own" if at >= start else "previous", at - start, value.index))
                else:
                    links.append(("shared", at, value.index))
        return links

    def _form(self, value: Value) -> int:
        """Equal for values that are no activations and that one block could make, given its layer's number."""
        if may_be_tabled(value) or is_drawn_key(value) or (value.sources == FIXED and not value.node):
            return self._likeness.number((value.kind, bool(value.sources)))
        if value not in self._forms:
            part = self._program.parts.get(value)
            own = (
                self._weight_form(part) if part else value if value.sources else self._likeness.of_array(value.constant)
            )
            self._forms[value] = self._likeness.number((value.kind, own))
        return self._forms[value]

    def _weight_form(self, part: WeightPart) -> Hashable:
        return self._kind_of(part.path), part.layer and part.path, part.piece

    def _crossing_bytes(self) -> np.ndarray:
        """For each place, the bytes of the activations that are made before it and read from it on."""
        last = {value: at for at, node in enumerate(self.nodes) for value in node.inputs}
        changes = np.zeros(len(self.nodes) + 1)
        for at, node in enumerate(self.nodes):
            for value in node.outputs:
                if last.get(value, at) > at:  # only floats can be in the stream
                    size = value.size * (value.dtype.itemsize if value.is_real else 1024)
                    changes[at + 1] += size
                    changes[last[value] + 1] -= size
        return np.cumsum(changes)


def _may_lead(first: Sequence[tuple[str, object, object]], others: Sequence[tuple[str, object, object]]) -> bool:
    """A run's first block may take anything in place of what the others take from the block before, or share."""
    return all(
        mine == theirs or (theirs[0] in ("previous", "shared") and mine[0] != "own")
        for mine, theirs in zip(first, others, strict=True)
    )
