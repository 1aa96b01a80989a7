"""Finds the best strategy that fits, and its runners-up: fastest first, down a tree of choices.

Each branch carries a price that none of its strategies can beat, so leaving it unopened cannot lose the best.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from spmdplan.layout.axes import HOST
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost.pricing import Price, Pricer
from spmdplan.planner.explain.reasons import cause_of_loss
from spmdplan.planner.search.bounds import Bounds
from spmdplan.planner.search.floors import Floor, StateFloor
from spmdplan.planner.search.savings import Saving
from spmdplan.planner.search.space import Space

ALTERNATIVES = 5
TIE = 0.01  # of the fastest step: among strategies that near it, the one with the least `burden` wins

_Children = Callable[[], Iterable["_Branch"]]


@dataclass(frozen=True)
class Ranking:
    best: Price
    alternatives: list[Price]
    candidates: int
    eliminated: dict[str, int]  # how many candidates lost by each cause


@dataclass(frozen=True)
class _Branch:
    floor: Price
    size: int  # the strategies under it
    children: _Children | None = None  # None for one strategy at its exact price


def merit(price: Price) -> tuple[float, ...]:
    """Among those that fit, the fastest; if none does, the smallest. One that overfills the host comes last."""
    if price.host_excess:
        return 2, price.host_excess, _needed_bytes(price)
    return (0, price.step_seconds) if price.fits else (1, _needed_bytes(price))


def _needed_bytes(price: Price) -> int:
    return price.memory_bytes["peak"] + price.memory_bytes["reserve"]


def burden(price: Price) -> tuple[int, int]:
    """What decides a near tie: the less is offloaded the better, and then the more memory is free."""
    return price.strategy.offloads_state + price.strategy.offloads_activations, _needed_bytes(price)


class Search:
    def __init__(self, pricer: Pricer, space: Space) -> None:
        self._pricer, self._space, self._bounds = pricer, space, Bounds(pricer, space)
        self._heap: list[tuple[tuple[float, ...], int, _Branch]] = []
        self._order = itertools.count()
        self._settled: set[tuple[int, ...]] = set()  # meshes whose other strategies are of no more interest
        self._dropped: list[_Branch] = []
        self._push(map(self._shape, space.shapes()))

    def any_that_fits(self) -> Price | None:
        """Goes down the tree by memory alone, so it soon finds a strategy that fits if there is one."""
        heap = [(_needed_bytes(branch.floor), order, branch) for _, order, branch in self._heap]
        heapq.heapify(heap)
        while heap and heap[0][-1].floor.fits:
            branch = heapq.heappop(heap)[-1]
            for child in branch.children() if branch.children else ():
                if child.children is None and child.floor.fits:
                    return child.floor
                heapq.heappush(heap, (_needed_bytes(child.floor), next(self._order), child))
        return None

    def ranking(self) -> Ranking:
        """Runners-up are the best of other meshes, where there are enough: they differ most from the winner."""
        best = self._roomiest_of_the_fastest()
        leaders: dict[tuple[int, ...], Price] = {}
        found: list[Price] = []
        for price in self._in_order():
            found.append(price)
            leaders.setdefault(_mesh(price.strategy), price)
            if len(found) > ALTERNATIVES:
                self._settled.update(leaders)
                if len(leaders) >= min(ALTERNATIVES + 1, self._space.mesh_count):
                    break
        others = [price for price in found if price not in leaders.values()]
        alternatives = [price for price in (*leaders.values(), *others) if price is not best][:ALTERNATIVES]
        eliminated: Counter[str] = Counter()
        priced = (_Branch(price, 1) for price in found)
        for branch in (*priced, *self._dropped, *(entry[-1] for entry in self._heap)):
            if branch.floor is not best:
                eliminated[cause_of_loss(branch.floor, best)] += branch.size
        self._heap.clear()  # Its branches point back here, and would otherwise wait for the garbage collector.
        return Ranking(best, sorted(alternatives, key=merit), eliminated.total() + 1, dict(eliminated.most_common()))

    def _roomiest_of_the_fastest(self) -> Price:
        """It takes nothing out of the search. A branch that cannot have less of a burden is not opened."""
        best = fastest = next(self._in_order())
        seen = [_Branch(fastest, 1)]
        while self._heap and self._heap[0][0] <= (0, fastest.step_seconds * (1 + TIE)):
            branch = heapq.heappop(self._heap)[-1]
            is_smaller = burden(branch.floor) < burden(best)
            if is_smaller and branch.children:
                self._push(branch.children())
            else:
                seen.append(branch)
                best = branch.floor if is_smaller else best
        self._push(seen)
        return best

    def _in_order(self) -> Iterator[Price]:
        while self._heap:
            branch = heapq.heappop(self._heap)[-1]
            if branch.children is None:
                yield branch.floor
            else:
                self._push(branch.children())

    def _push(self, branches: Iterable[_Branch]) -> None:
        for branch in branches:
            heapq.heappush(self._heap, (merit(branch.floor), next(self._order), branch))

    def _shape(self, shape: Strategy) -> _Branch:
        space, bounds = self._space, self._bounds
        batching = space.batching(shape)
        each = len(space.savings)
        sizes = {count: each * len(chunks) * len(space.sharings(shape, count)) for count, chunks in batching.items()}
        first, size = replace(shape, microbatches=next(iter(batching))), sum(sizes.values())

        def with_length() -> Iterator[_Branch]:
            yield _Branch(bounds.bare_price(first, bounds.for_shape(first)), size, with_state)

        def with_state() -> Iterator[_Branch]:
            # One pass sums its gradients otherwise than several do. Of several, the fewest is the bound.
            fewest = [replace(shape, microbatches=count) for count in list(batching)[: 2 if first.is_one_pass else 1]]
            yield _Branch(
                min((bounds.plain_price(own, bounds.for_shape(own)) for own in fewest), key=merit), size, counts
            )

        def counts() -> Iterator[_Branch]:
            for count in batching:
                strategy = replace(shape, microbatches=count)
                floor = bounds.for_microbatches(strategy)
                yield self._in_two_steps(strategy, floor, sizes[count], partial(self._schedules, strategy))

        return _Branch(bounds.bare_price(first, bounds.for_width(first)), size, with_length)

    def _schedules(self, shape: Strategy) -> Iterator[_Branch]:
        size = len(self._space.savings) * len(self._space.sharings(shape, shape.microbatches))
        for virtual_stages in self._space.batching(shape)[shape.microbatches]:
            strategy = replace(shape, virtual_stages=virtual_stages)
            floor = self._bounds.for_schedule(strategy)
            yield self._in_two_steps(strategy, floor, size, partial(self._sharings, strategy, floor))

    def _in_two_steps(self, strategy: Strategy, floor: Floor, size: int, children: _Children) -> _Branch:
        """What it costs to make room is worked out only for a branch that could win if that were free."""

        def with_savings() -> Iterator[_Branch]:
            yield _Branch(self._bounds.best_price(strategy, floor), size, children)

        return _Branch(self._bounds.plain_price(strategy, floor), size, with_savings)

    def _sharings(self, strategy: Strategy, floor: Floor) -> Iterator[_Branch]:
        for state, price in self._bounds.prices(strategy, floor):
            yield _Branch(price, len(self._space.savings), partial(self._fastest_saving, price, floor, state))

    def _fastest_saving(self, unsaved: Price, floor: Floor, state: StateFloor) -> Iterator[_Branch]:
        strategy, (first, *others) = state.sharing.applied_to(unsaved.strategy), self._space.savings
        if _mesh(strategy) in self._settled:
            self._dropped.append(_Branch(unsaved, 1 + len(others)))
            return
        fastest = self._bounds.saving_price(first.applied_to(strategy), floor, state, [first])
        if fastest.fits:
            yield _Branch(fastest := self._exact(strategy, first), 1)
        else:
            yield _Branch(fastest, 1, partial(self._leaf, strategy, first))
        if fastest.fits:  # It needs no other saving, so an offload cannot win, and a remat is for all the layers.
            kept = [own._replace(is_fitted=False) for own in others if own.offload == first.offload]
            if len(kept) < len(others):
                slower = replace(fastest, seconds=fastest.seconds | {HOST: math.inf})
                self._dropped.append(_Branch(slower, len(others) - len(kept)))
            if kept:
                yield _Branch(unsaved, len(kept), partial(self._savings, strategy, floor, state, kept))
        elif others:
            price = self._bounds.saving_price(strategy, floor, state, others)
            yield _Branch(price, len(others), partial(self._savings, strategy, floor, state, others))

    def _savings(self, strategy: Strategy, floor: Floor, state: StateFloor, savings: list[Saving]) -> Iterator[_Branch]:
        for saving in savings:
            price = self._bounds.saving_price(saving.applied_to(strategy), floor, state, [saving])
            yield _Branch(price, 1, partial(self._leaf, strategy, saving))

    def _leaf(self, strategy: Strategy, saving: Saving) -> Iterator[_Branch]:
        yield _Branch(self._exact(strategy, saving), 1)

    def _exact(self, strategy: Strategy, saving: Saving) -> Price:
        return self._space.limits.with_headroom(saving.price(self._pricer, strategy))


def _mesh(strategy: Strategy) -> tuple[int, ...]:
    return tuple(strategy.sizes.values())
