"""The fewest devices of one kind whose step is short enough.

More devices can be slower, so it cannot bisect. It finds a count that is in time by doubling, and then rules out each
smaller one: most by bounds that need no search, and the rest by a search that opens only branches that are in time.
"""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from spmdplan.config.schema import Pins
from spmdplan.errors import InputError
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Cluster, Hardware
from spmdplan.layout.counts import counts_of
from spmdplan.planner.cost.least_step import LeastStep
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.planner.search.ranking import TIE, Search, merit
from spmdplan.planner.search.savings import may_offload_state
from spmdplan.planner.search.space import Space, may_redraw
from spmdplan.report.comparison_report import Answer

# Of the counts between the doublings, how many get the tighter bound, and how many of those a search.
_MOST_BOUNDED, _MOST_SEARCHED = 2048, 48
_MOST_IN_VAIN = 8  # searches for a count that is only faster, and cannot be in time
_FEW_TOKENS = 256  # on each device; near this, more devices stop making a step much shorter


def fewest_devices(
    graph: Graph, hardware: Hardware, pins: Pins, limit_seconds: float, step_seconds: Callable[[int], float]
) -> Answer:
    """`step_seconds` is that of a count's plan, and infinite if none fits. It may choose among only some layouts."""
    return _CountSearch(graph, hardware, pins, limit_seconds, step_seconds).answer()


class _CountSearch:
    def __init__(
        self, graph: Graph, hardware: Hardware, pins: Pins, limit_seconds: float, step_seconds: Callable[[int], float]
    ) -> None:
        self._graph, self._hardware, self._pins = graph, hardware, pins
        self._limit, self._step_seconds = limit_seconds, step_seconds
        self._pricer, self._counts = Pricer(graph, Cluster(hardware, 1), pins.rules), counts_of(hardware)
        self._bound = LeastStep(self._pricer, pins, may_offload_state(self._pricer.cluster, pins))
        self._floor = cache(self._bound.compute_seconds)
        self._times: dict[int, float] = {}  # of the counts that have been planned

    def answer(self) -> Answer:
        name, times = self._hardware.name, self._times
        self._double()
        top = max(times) if self._fastest < math.inf else self._counts[-1]
        untried = self._between(top)
        if in_time := sorted(count for count, seconds in times.items() if seconds <= self._limit):
            fewest, cheapest = in_time[0], min(in_time, key=lambda count: count * times[count])
            saving = 1 - cheapest * times[cheapest] / (fewest * times[fewest])
            cheaper = (cheapest, saving) if saving > TIE else (None, None)
            return Answer(name, fewest, None, fewest, sum(count < fewest for count in untried), *cheaper)
        fastest = min(sorted(times), key=times.__getitem__) if self._fastest < math.inf else None
        return Answer(name, None, fastest, top, len(untried))

    @property
    def _fastest(self) -> float:
        return min(self._times.values(), default=math.inf)

    def _waste(self, count: int) -> float:
        return self._floor(count) * count

    def _double(self) -> None:
        """Upward from the lower bound. If nothing is in time, also downward, where the fastest may lie."""
        tokens = self._graph.objective.rows * max(self._graph.lengths, default=1)
        start = max(1, min(self._bound.fewest(self._limit), tokens / _FEW_TOKENS, self._counts[-1]))
        first, last = (math.ceil(math.log2(count)) for count in (start, self._counts[-1]))
        self._climb(self._rungs(range(first, last + 1)))
        if self._fastest > self._limit:
            self._climb(count for count in self._rungs(reversed(range(first))) if self._floor(count) < self._fastest)

    def _rungs(self, powers: Iterable[int]) -> Iterator[int]:
        """Of each doubling, the count that the batch and the model divide best."""
        counts = self._counts
        for power in powers:
            between = counts[bisect.bisect(counts, 2**power // 2) : bisect.bisect(counts, 2**power)]
            if between and self._waste(best := min(reversed(between), key=self._waste)) < math.inf:
                yield best

    def _climb(self, ladder: Iterable[int]) -> None:
        """Until a count is in time, or two in a row gain nothing over one that fits."""
        misses = 0
        for count in ladder:
            fastest, self._times[count] = self._fastest, self._step_seconds(count)
            misses = 0 if self._times[count] <= fastest * (1 - TIE) else misses + 1
            if self._times[count] <= self._limit or misses == 2:
                return

    def _between(self, top: int) -> list[int]:
        """Plans the counts below `top` that could be a better answer. Returns any that it could not rule out or try."""
        target = max(self._limit, self._fastest)
        least = self._bound.fewest(target)
        below = (count for count in self._counts if least <= count <= top and count not in self._times)
        hopeful = sorted((n for n in below if self._floor(n) <= target and self._floor(n) < math.inf), key=self._waste)
        in_reach = [count for count in hopeful if self._floor(count) <= self._limit]
        possible = [count for count in in_reach[:_MOST_BOUNDED] if self._bound.may_take(count, self._limit)]
        for count in sorted(possible[:_MOST_SEARCHED]):
            if self._plan_if_within(count, self._limit) <= self._limit:
                break
        if self._fastest > self._limit:
            for count in hopeful[:_MOST_IN_VAIN]:
                self._plan_if_within(count, self._fastest)
        return possible[_MOST_SEARCHED:] + in_reach[_MOST_BOUNDED:]

    def _plan_if_within(self, count: int, seconds: float) -> float:
        graph, pins = self._graph, self._pins
        if self._hardware.platform == "cpu":  # each simulated device's rates depend on their number
            pricer = Pricer(graph, Cluster(self._hardware, count), pins.rules)
        else:
            pricer = self._pricer.with_devices(count)
        with contextlib.suppress(InputError):
            if _SearchWithin(pricer, Space(graph, pricer.cluster, pins, may_redraw(graph, pins)), seconds).finds_any():
                self._times[count] = self._step_seconds(count)
        return self._times.get(count, math.inf)


class _SearchWithin(Search):
    """A search that drops each branch that cannot fit, or cannot be this fast."""

    def __init__(self, pricer: Pricer, space: Space, seconds: float) -> None:
        self._worst = 0, seconds
        super().__init__(pricer, space)

    def finds_any(self) -> bool:
        return next(self._in_order(), None) is not None

    def _push(self, branches: Iterable[Any]) -> None:
        super()._push(branch for branch in branches if merit(branch.floor) <= self._worst)
