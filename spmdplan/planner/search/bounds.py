"""Prices that no strategy under a partial choice can beat. Each term is one of the exact price's, or less."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from spmdplan.layout.axes import BATCH, COPY_AXES, ROW_AXES
from spmdplan.layout.route import When
from spmdplan.layout.schedule import Schedule
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost.collectives import ROW_PARTS
from spmdplan.planner.cost.pricing import Price, Pricer
from spmdplan.planner.cost.route_price import itemsize_of
from spmdplan.planner.cost.timing import memory_seconds, seconds_by_axis
from spmdplan.planner.search.space import Sharing, Space
from spmdplan.planner.search.unit_route import UnitRoute

_SLACK = 1 - 1e-9  # so that rounding cannot lift a bound above the price that it bounds


class Floor(NamedTuple):
    """A bound on all but the cost of the state."""

    seconds: dict[str, float]
    other_bytes: int
    block_runs: float


class _StateFloor(NamedTuple):
    """A bound on the cost of the state under one sharing, as if every parameter split evenly."""

    sharing: Sharing
    state_bytes: int
    run_seconds: float = 0  # of traffic for each run of the block
    step_seconds: float = 0
    handling_seconds: float = 0  # of casts and gradient sums for each run of the block


class Bounds:
    def __init__(self, pricer: Pricer, space: Space) -> None:
        self._pricer, self._space, self._graph = pricer, space, pricer.graph
        self._layers = pricer.graph.objective.layers
        self._probes: dict[tuple[object, ...], tuple[dict[str, float], int]] = {}
        self._least: dict[tuple[int, int], dict[int, tuple[int, int]]] = {}
        self._sharings: dict[tuple[object, ...], list[_StateFloor]] = {}

    def for_shape(self, strategy: Strategy) -> Floor:
        """Knows tp, cp, pp, sequence parallelism and the remat policy, and bounds all larger microbatch counts."""
        least = min(runs / count for count, (runs, _) in self._least_of(strategy).items())
        return Floor(self._scaled(strategy, least), 0, self._least_of(strategy)[strategy.microbatches][0])

    def for_microbatches(self, strategy: Strategy) -> Floor:
        """Knows the remat policy and the microbatch count too."""
        (runs, places), count = self._least_of(strategy)[strategy.microbatches], strategy.microbatches
        held = self._probe(strategy)[1] * places // (strategy.row_ways * count)
        return Floor(self._scaled(strategy, runs / count), held, runs)

    def _scaled(self, strategy: Strategy, runs_each: float) -> dict[str, float]:
        """The blocks' seconds, if a device runs one this often for each microbatch."""
        seconds = self._probe(strategy)[0]
        spent = {cause: once * runs_each / strategy.row_ways for cause, once in seconds.items()}
        useful = seconds["compute"] * self._layers / strategy.pp / strategy.row_ways
        ends = self._ends_seconds / strategy.devices
        return spent | {
            "compute": useful + ends,
            "bubble": spent["compute"] - useful,
            "pp": self._wire_seconds(strategy),
        }

    @cached_property
    def _ends_seconds(self) -> float:
        """The head's forward matmuls, at the peak rate of one device."""
        head = self._pricer.segment(self._graph.head, Strategy())
        return head.model_flops / self._pricer.peak_flops if self._graph.stream else 0

    def _wire_seconds(self, shape: Strategy) -> float:
        """The whole batch's stream is handed on each way, and shared for both ends, in however many microbatches."""
        if shape.pp == 1 or (stream := self._graph.stream) is None:
            return 0
        links, size = (
            self._pricer.best_links(shape),
            math.prod(stream.shape) * stream.itemsize * shape.pp / shape.devices,
        )
        return 2 * (
            links.seconds("collective-permute", ("pp",), size, 0) + links.seconds("all-reduce", ("pp",), size, 0)
        )

    def _least_of(self, shape: Strategy) -> dict[int, tuple[int, int]]:
        """For each microbatch count: the fewest runs of the block, and places in the ring, that any schedule has."""
        key = shape.row_ways, shape.pp
        if key not in self._least:
            self._least[key] = {}
            for count, chunks in self._space.batching(shape).items():
                schedules = [Schedule(shape.pp, n if shape.pp > 1 else 1, count) for n in chunks]
                sizes = [(s.ticks_each_way, s.ring_slots, s.layers_per_chunk(self._layers)) for s in schedules]
                self._least[key][count] = min(t * n for t, _, n in sizes), min(slots * n for _, slots, n in sizes)
        return self._least[key]

    def for_schedule(self, strategy: Strategy) -> Floor:
        """Knows all but how the state is shared out."""
        schedule = Schedule.of(strategy)
        runs = schedule.ticks_each_way * schedule.layers_per_chunk(self._layers)
        return Floor(*self._pricer.stateless(strategy), runs)

    def bare_price(self, strategy: Strategy, floor: Floor) -> Price:
        """The floor, with a state that costs nothing."""
        return self._price(strategy, floor, 0, 0)

    def best_price(self, strategy: Strategy, floor: Floor) -> Price:
        """The floor, with the state shared out in the fastest way that may fit, or else in the smallest."""
        sharings, room = self._sharings_of(strategy), self._pricer.room_bytes - floor.other_bytes
        seconds = min(self._exposed(floor, [sharing for sharing in sharings if sharing.state_bytes <= room]), default=0)
        return self._price(strategy, floor, seconds, min([sharing.state_bytes for sharing in sharings]))

    def prices(self, strategy: Strategy, floor: Floor) -> Iterator[tuple[Sharing, Price]]:
        """The floor under each way to share out the state."""
        sharings = self._sharings_of(strategy)
        for sharing, seconds in zip(sharings, self._exposed(floor, sharings)):
            yield sharing.sharing, self._price(strategy, floor, seconds, sharing.state_bytes)

    def _exposed(self, floor: Floor, sharings: Sequence[_StateFloor]) -> list[float]:
        # More compute would hide more, but never as much as it adds, so the sum is a bound all the same.
        runs, overlap = floor.block_runs, self._pricer.cluster.hardware.overlap
        cover = floor.seconds["compute"] + floor.seconds["bubble"]
        return [
            step + (run + handling) * runs - overlap * min(run * runs, cover + handling * runs)
            for _, _, run, step, handling in sharings
        ]

    def _price(self, strategy: Strategy, floor: Floor, state_seconds: float, state_bytes: int) -> Price:
        seconds = {cause: spent * _SLACK for cause, spent in floor.seconds.items()}
        seconds[ROW_AXES[0]] = seconds.get(ROW_AXES[0], 0) + state_seconds * _SLACK
        return self._pricer.priced(strategy, seconds, {"floor": floor.other_bytes + state_bytes})

    def _probe(self, strategy: Strategy) -> tuple[dict[str, float], int]:
        """One block's seconds and residual bytes on the whole batch at once. No smaller part costs less a row."""
        key = (
            *(n for axis, n in strategy.sizes.items() if axis not in (*ROW_AXES, "pp")),
            strategy.sequence_parallel,
            strategy.remat,
        )
        if self._graph.stream is None:
            return {"compute": 0}, 0
        if key not in self._probes:
            price = self._pricer.segment(
                self._graph.block(strategy.remat), strategy.changed(**dict.fromkeys(ROW_AXES, 1), microbatches=1)
            )
            own = [collective for collective in price.collectives if ROW_PARTS not in collective.axes]
            seconds = seconds_by_axis(self._pricer.best_links(strategy), own) | {"compute": price.seconds}
            self._probes[key] = seconds, price.residual_bytes
        return self._probes[key]

    @cached_property
    def _layer_gradient(self) -> tuple[int, str]:
        """The elements of one layer's gradient that are summed over rows, and the narrowest dtype of any."""
        dtype = self._graph.objective.gradient_dtype.name
        if self._graph.stream is None:
            return 0, dtype
        block = self._graph.segments[1]
        terms = [term for term in self._pricer.segment(block, Strategy()).gradients if ROW_PARTS in term.axes]
        elements = sum(math.prod(block.weights[path].shape) for path in {term.path for term in terms})
        return elements, min([dtype, *(term.dtype for term in terms)], key=itemsize_of)

    def _sharings_of(self, shape: Strategy) -> list[_StateFloor]:
        key = shape.model_sizes, shape.microbatches == 1
        if key not in self._sharings:
            choices = self._space.sharings(shape, shape.microbatches)
            self._sharings[key] = [self._state_floor(sharing, shape.microbatches) for sharing in choices]
        return self._sharings[key]

    def _state_floor(self, sharing: Sharing, microbatches: int) -> _StateFloor:
        strategy = Strategy(sharing.sizes, sharing.zero, microbatches=microbatches)
        # It serves every count of microbatches, and where their cut has a limit, some counts have no replicas of rows.
        may_lack_replicas = self._graph.cuts.limit(BATCH) is not None
        replicas = self._pricer.replica_axes(strategy)
        if may_lack_replicas and any(axis in COPY_AXES for axis in strategy.active(ROW_AXES)):
            replicas = ()
        elements, dtype = self._layer_gradient
        unit = UnitRoute(strategy, replicas, dtype)

        whole = self._pricer.whole_state_bytes
        state_bytes = (whole["parameters"] + whole["optimizer"]) // unit.stored_ways
        state_bytes += whole["gradients"] // unit.gradient_ways
        if not elements or may_lack_replicas:
            return _StateFloor(sharing, state_bytes)
        links, elements = self._pricer.best_links(strategy), elements // strategy.tp
        run, step = (elements * unit.seconds(links, when) for when in (When.USE, When.STEP))
        handling = memory_seconds(self._pricer.cluster, elements * unit.handling_bytes)
        return _StateFloor(sharing, state_bytes, run, step * self._layers / strategy.pp, handling)
