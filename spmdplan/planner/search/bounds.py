"""Prices that no strategy under a partial choice can beat. Each term is one of the exact price's, or less."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from spmdplan.layout.axes import BATCH, COMPUTE_AXES, COPY_AXES, EXPERT_AXES, ROW_AXES, SHARING_AXES, Axes
from spmdplan.layout.rules import ways
from spmdplan.layout.schedule import Schedule
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost.collectives import ROW_PARTS
from spmdplan.planner.cost.placement import is_tiny
from spmdplan.planner.cost.pricing import Price, Pricer, covering
from spmdplan.planner.cost.route_price import SUM_BYTES, itemsize_of
from spmdplan.planner.cost.timing import Links, memory_seconds, seconds_by_axis
from spmdplan.planner.search.space import Sharing, Space
from spmdplan.planner.search.unit_route import Traffic, unit_cost

_SLACK = 1 - 1e-9  # so that rounding cannot lift a bound above the price that it bounds


class Floor(NamedTuple):
    """A bound on all but the cost of the state."""

    seconds: dict[str, float]
    cover_seconds: float  # those of them that the layers' weights can move beside
    other_bytes: int
    element_runs: float  # the elements of a layer's weights on a device, times the runs of that layer, over all stacks
    expert_runs: float  # the same for the experts' weights, which take another route and are not among those


class _StateFloor(NamedTuple):
    """A bound on the cost of the state under one sharing, as if every parameter split evenly."""

    sharing: Sharing
    state_bytes: int
    step_seconds: float
    run_seconds: float = 0  # of traffic, for each of `Floor.element_runs`
    handling_seconds: float = 0  # of casts and gradient sums, for each of those too
    expert_run_seconds: float = 0  # for each of `Floor.expert_runs`
    expert_handling_seconds: float = 0


class _Probe(NamedTuple):
    """One layer on the whole batch at once. No smaller part of the batch costs less for each row."""

    seconds: dict[str, float]
    cover_seconds: float
    residual_bytes: int


class _Weights(NamedTuple):
    """Weights that take one kind of route, unsplit."""

    stored_bytes: int  # with their moments
    gradient_bytes: int
    copied_elements: int
    axes: Axes  # along which each device has its own


class _Least(NamedTuple):
    """The least that any schedule of one microbatch count has, for each stack."""

    runs: list[int]
    ring_places: list[int]


class Bounds:
    def __init__(self, pricer: Pricer, space: Space) -> None:
        self._pricer, self._space, self._graph = pricer, space, pricer.graph
        self._depths = [stack.layers for stack in pricer.graph.objective.stacks]
        self._probes: dict[tuple[object, ...], list[_Probe]] = {}
        self._least: dict[tuple[int, int], dict[int, _Least]] = {}
        self._sharings: dict[tuple[object, ...], list[_StateFloor]] = {}

    def for_shape(self, strategy: Strategy) -> Floor:
        """Knows how the model is split and the remat policy. It bounds all larger microbatch counts too."""
        by_count = self._least_of(strategy)
        runs_each = [min(own.runs[at] / count for count, own in by_count.items()) for at in range(len(self._depths))]
        element_runs = self._element_runs(strategy, by_count[strategy.microbatches].runs)
        return Floor(*self._scaled(strategy, runs_each), 0, *element_runs)

    def for_microbatches(self, strategy: Strategy) -> Floor:
        """Knows the microbatch count too."""
        count = strategy.microbatches
        runs, ring_places = self._least_of(strategy)[count]
        held = sum(probe.residual_bytes * places for probe, places in zip(self._probe(strategy), ring_places))
        seconds = self._scaled(strategy, [own / count for own in runs])
        return Floor(*seconds, held // (strategy.row_ways * count), *self._element_runs(strategy, runs))

    def for_schedule(self, strategy: Strategy) -> Floor:
        """Knows all but how the state is shared out."""
        schedule = Schedule.of(strategy)
        runs = [schedule.ticks_each_way * schedule.layers_per_chunk(layers) for layers in self._depths]
        return Floor(*self._pricer.stateless(strategy), *self._element_runs(strategy, runs))

    def _element_runs(self, strategy: Strategy, runs: Sequence[int]) -> tuple[int, int]:
        dense = experts = 0
        for (own_dense, own_experts), count in zip(self._layer_gradients[0], runs):
            dense += own_dense // strategy.tp * count
            experts += own_experts and own_experts // (strategy.tp * strategy.ep) * count
        return dense, experts

    def _scaled(self, strategy: Strategy, runs_each: Sequence[float]) -> tuple[dict[str, float], float]:
        """The seconds and the cover, if for each microbatch a device runs a layer of each stack this often."""
        spent: dict[str, float] = defaultdict(float)
        useful, cover, rows = 0.0, 0.0, strategy.row_ways
        for probe, runs, layers in zip(self._probe(strategy), runs_each, self._depths):
            useful += probe.seconds["compute"] * layers / strategy.pp / rows
            cover += probe.cover_seconds * runs / rows
            for cause, once in probe.seconds.items():
                spent[cause] += once * runs / rows
        compute, bubble = useful + self._exit_seconds / strategy.devices, spent["compute"] - useful
        return {**spent, "compute": compute, "bubble": bubble, "pp": self._wire_seconds(strategy)}, cover

    @cached_property
    def _exit_seconds(self) -> float:
        """The forward matmuls of a staged model's exit, at the peak rate of one device."""
        flops = self._pricer.segment(self._graph.exit, Strategy()).model_flops
        return flops / self._pricer.peak_flops if self._depths else 0

    def _wire_seconds(self, shape: Strategy) -> float:
        """The whole batch's stream is handed on each way, and shared for both ends, in however many microbatches."""
        if shape.pp == 1:
            return 0
        size = sum(math.prod(leaf.shape) * leaf.itemsize for leaf in self._graph.stream) * shape.pp / shape.devices
        links = self._pricer.best_links(shape)
        handovers = len(self._depths) * links.seconds("collective-permute", ("pp",), size, 0)
        return 2 * (handovers + links.seconds("all-reduce", ("pp",), size, 0))

    def _least_of(self, shape: Strategy) -> dict[int, _Least]:
        """For each microbatch count."""
        key = shape.row_ways, shape.pp
        if key not in self._least:
            self._least[key] = {}
            for count, chunk_counts in self._space.batching(shape).items():
                least = self._least[key][count] = _Least([], [])
                for before, layers in enumerate(self._depths):
                    after = len(self._depths) - 1 - before
                    chunks = chunk_counts if shape.pp > 1 else [1]
                    schedules = [Schedule(shape.pp, n, count, stacks_before=before, stacks_after=after) for n in chunks]
                    least.runs.append(min(s.ticks_each_way * s.layers_per_chunk(layers) for s in schedules))
                    least.ring_places.append(min(s.ring_slots * s.layers_per_chunk(layers) for s in schedules))
        return self._least[key]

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
        runs, expert_runs, overlap = floor.element_runs, floor.expert_runs, self._pricer.cluster.hardware.overlap
        cover, exposed = floor.cover_seconds, []
        for _, _, step, run, handling, expert_run, expert_handling in sharings:
            sent, handled = run * runs + expert_run * expert_runs, handling * runs + expert_handling * expert_runs
            exposed.append(step + sent + handled - overlap * min(sent, cover + handled))
        return exposed

    def _price(self, strategy: Strategy, floor: Floor, state_seconds: float, state_bytes: int) -> Price:
        seconds = {cause: spent * _SLACK for cause, spent in floor.seconds.items()}
        seconds[ROW_AXES[0]] = seconds.get(ROW_AXES[0], 0) + state_seconds * _SLACK
        return self._pricer.priced(strategy, seconds, {"floor": floor.other_bytes + state_bytes})

    def _probe(self, strategy: Strategy) -> list[_Probe]:
        """Of each stack."""
        sizes = (size for axis, size in strategy.sizes.items() if axis not in (*SHARING_AXES, "pp"))
        key = *sizes, strategy.sequence_parallel, strategy.remat
        if key not in self._probes:
            links = self._pricer.best_links(strategy)
            self._probes[key] = []
            for layer in self._graph.layers(strategy.remat):
                price = self._pricer.segment(layer, strategy, parts=1)
                own = [collective for collective in price.collectives if ROW_PARTS not in collective.axes]
                seconds = seconds_by_axis(links, own) | {"compute": price.seconds}
                self._probes[key].append(_Probe(seconds, covering(layer) * price.seconds, price.residual_bytes))
        return self._probes[key]

    @cached_property
    def _layer_gradients(self) -> tuple[list[tuple[int, int]], str]:
        """The elements of each stack's layer whose gradient is summed over rows, outside the experts and in them, and
        the narrowest dtype of any.

        A tiny weight is left out. It may stay whole, and then takes none of an ideal weight's gathers.
        """
        elements, dtypes = [], [self._graph.objective.gradient_dtype.name]
        for layer in self._graph.layers():
            terms = [term for term in self._pricer.segment(layer, Strategy()).gradients if ROW_PARTS in term.axes]
            shapes = {term.path: layer.weights[term.path].shape for term in terms}
            sizes = {path: math.prod(shape) for path, shape in shapes.items() if not is_tiny(shape)}
            of_experts = sum(size for path, size in sizes.items() if path in self._graph.experts.paths)
            elements.append((sum(sizes.values()) - of_experts, of_experts))
            dtypes += [term.dtype for term in terms]
        return elements, min(dtypes, key=itemsize_of)

    def _sharings_of(self, shape: Strategy) -> list[_StateFloor]:
        key = shape.model_sizes, shape.is_one_pass
        if key not in self._sharings:
            self._sharings[key] = list(self._state_floors(shape))
        return self._sharings[key]

    @cached_property
    def _weights(self) -> list[_Weights]:
        """Those outside the experts, and then those in any."""
        graph, whole = self._graph, self._pricer.whole_state_bytes
        experts = self._pricer.state(Strategy()).bytes_of(graph.experts.paths)
        others = {kind: size - experts[kind] for kind, size in whole.items()}
        # A weight that ZeRO cannot split has no copy. It takes more than one that has, unless its master is narrow.
        are_wide = all(graph.parameters[path].itemsize >= SUM_BYTES for path in graph.objective.trained)

        def weights(own: dict[str, int], axes: Axes) -> _Weights:
            copied = own["gradients"] // SUM_BYTES if are_wide else 0
            return _Weights(own["parameters"] + own["optimizer"], own["gradients"], copied, axes)

        return [weights(others, ()), weights(experts, EXPERT_AXES)] if graph.experts.paths else [weights(others, ())]

    def _state_floors(self, shape: Strategy) -> Iterator[_StateFloor]:
        pricer, (elements, dtype) = self._pricer, self._layer_gradients
        on_a_stage = [runs / shape.pp for runs in self._element_runs(shape, self._depths)]
        # They serve every count of microbatches, and where their cut has a limit, some counts have no replicas of rows.
        may_lack_replicas = self._graph.cuts.limit(BATCH) is not None
        has_traffic = any(map(any, elements)) and not may_lack_replicas
        byte_seconds = memory_seconds(pricer.cluster, 1)
        splits = [ways(COMPUTE_AXES + own.axes, shape.sizes) for own in self._weights]

        matrix_seconds = pricer.matrices.least_seconds(shape.devices)

        choices = self._space.sharings(shape, shape.microbatches)
        for sizes, sharings in itertools.groupby(choices, lambda sharing: sharing.sizes):
            mesh = Strategy(sizes, microbatches=shape.microbatches)
            replicas, links = pricer.parts.replica_axes(mesh), pricer.best_links(mesh)
            if may_lack_replicas and any(axis in COPY_AXES for axis in mesh.active(ROW_AXES)):
                replicas = ()
            for sharing in sharings:
                held, each_step, each_use = 0.0, matrix_seconds, list[float]()
                for (stored, gradients, copied, axes), count, split in zip(self._weights, on_a_stage, splits):
                    unit = unit_cost(mesh, sharing.zero, replicas, dtype, axes)
                    held += (
                        stored / unit.stored_ways + gradients / unit.gradient_ways + copied * unit.copy_bytes
                    ) / split
                    if has_traffic:
                        each_use += _gather_seconds(links, unit.each_use), byte_seconds * unit.handling_bytes
                        each_step += count * _gather_seconds(links, unit.each_step)
                yield _StateFloor(sharing, int(held * _SLACK), each_step, *each_use)


def _gather_seconds(links: Links, traffic: Traffic) -> float:
    return sum([links.seconds("all-gather", axes, size, calls=0) for axes, size in traffic.items()])
