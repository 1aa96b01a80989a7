"""The least that a layer's weight can cost for each of its elements, found by pricing an ideal weight's route."""

from collections import Counter

from spmdplan.layout.axes import COMPUTE_AXES, GATHER_AXES, Axes
from spmdplan.layout.route import Placement, When, route_of
from spmdplan.layout.rules import ways
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost.route_price import SUM_BYTES, RoutePrice, itemsize_of
from spmdplan.planner.cost.timing import Links

_NARROWEST = "bfloat16"  # no weight is gathered in fewer bytes


class UnitRoute:
    """The ideal weight has 16 bits, and every axis splits it without padding."""

    def __init__(self, strategy: Strategy, replica_axes: Axes, gradient_dtype: str) -> None:
        gathered, self._elements = strategy.active(GATHER_AXES), strategy.devices
        compute, held, stored = ((), ()), ((), gathered), ((), gathered + strategy.zero_axes)
        shape, dtypes = (1, self._elements), (_NARROWEST, _NARROWEST)
        place = Placement((), shape, compute, held, stored, *dtypes, stacked=True, trained=True)
        self._route = route = route_of(place, strategy, replica_axes, gradient_dtype)
        self._price = RoutePrice("", route, strategy)
        self._strategy, self._gradient_itemsize = strategy, itemsize_of(gradient_dtype)

        parts = ways(COMPUTE_AXES, strategy.sizes)
        self.stored_ways = parts * self._elements // self._price.stored_elements
        self.gradient_ways = parts * self._elements * SUM_BYTES // self._price.gradient_bytes
        self.handling_bytes = self._price.handling_bytes / self._elements

    def seconds(self, links: Links, when: When) -> float:
        """Of its traffic for one use, or for the step, with no latency."""
        each = (When.USE, When.FIRST_USE) if when is When.USE else (when,)
        sent: Counter[Axes] = Counter()  # the bytes of a gather that takes as long
        for collective in (*self._price.gathers(*each), *self._price.sums(when)):
            passes = 2 if collective.kind == "all-reduce" else 1
            sent[collective.axes] += passes * collective.count * collective.bytes
        if when is When.USE:
            self._add_other_ways(sent)
        return sum(links.seconds("all-gather", axes, size, 0) for axes, size in sent.items()) / self._elements

    def _add_other_ways(self, sent: Counter[Axes]) -> None:
        gradient_bytes = self._elements * self._gradient_itemsize
        gathered = self._route.moves[-1].axes
        if unreplicated := self._route.unreplicated_axes:  # The compiler's sum is at least a scatter.
            sent[unreplicated] += gradient_bytes // ways(set(gathered) - set(unreplicated), self._strategy.sizes)
        if gathered:  # A weight that FSDP leaves whole is never gathered, and its gradient is all-reduced.
            sent[gathered] = min(sent[gathered], 2 * gradient_bytes)
