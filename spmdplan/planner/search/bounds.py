"""Prices that no strategy under a partial choice can beat. Each term is one of the exact price's, or less."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from spmdplan.layout.axes import BATCH, COMPUTE_AXES, COPY_AXES, EXPERT_AXES, ROW_AXES, SHARING_AXES, Axes
from spmdplan.layout.rules import ways
from spmdplan.layout.schedule import Schedule
from spmdplan.layout.strategy import Remat, Strategy
from spmdplan.planner.cost.collectives import ROW_PARTS
from spmdplan.planner.cost.placement import is_tiny
from spmdplan.planner.cost.pricing import Price, Pricer, covering
from spmdplan.planner.cost.route_price import SUM_BYTES, itemsize_of
from spmdplan.planner.cost.segments import SegmentPrice
from spmdplan.planner.cost.timing import Links, by_weaving, host_seconds, memory_seconds, seconds_by_axis
from spmdplan.planner.search.floors import Floor, StackFloor, StateFloor, Together
from spmdplan.planner.search.savings import Saving
from spmdplan.planner.search.space import Space
from spmdplan.planner.search.unit_route import Traffic, unit_cost

_SLACK = 1 - 1e-9  # so that rounding cannot lift a bound above the price that it bounds


class _Probe(NamedTuple):
    """One layer on a part of the batch. No smaller part costs less for each row."""

    seconds: dict[str, float]
    cover_seconds: float
    woven_seconds: float
    price: SegmentPrice


class _Weights(NamedTuple):
    """Weights that take one kind of route, unsplit."""

    stored_bytes: int  # with their moments
    offloaded_bytes: int  # the part of those that may wait on the host
    gradient_bytes: int
    copied_elements: int
    dtype: str  # none of them is gathered in fewer bytes
    axes: Axes  # along which each device has its own
    is_from_matmul: bool  # whether a matmul may add the gradient of any of them to its total


class _Least(NamedTuple):
    """The least that any schedule of one microbatch count has, for each stack."""

    runs: list[int]
    ring_places: list[int]
    uninterleaved_runs: list[float]  # with no virtual stages; infinite if those are pinned


class Bounds:
    def __init__(self, pricer: Pricer, space: Space) -> None:
        self._pricer, self._space, self._graph = pricer, space, pricer.graph
        self._depths = [stack.layers for stack in pricer.graph.objective.stacks]
        self._probes: dict[tuple[object, ...], list[_Probe]] = {}
        self._least: dict[tuple[int, int], dict[int, _Least]] = {}
        self._sharings: dict[tuple[object, ...], list[StateFloor]] = {}
        first = space.savings[0]
        self._remat: Remat = first.remat if first.layers is None else "none"  # no layer is faster under another

    def for_width(self, strategy: Strategy) -> Floor:
        """As `for_shape`, but from the probes of a mesh that splits rows in place of their length. Many share those."""
        (runs_each, _), whole = (
            self._least_runs(strategy),
            {SHARING_AXES[-1]: strategy.row_ways // strategy.ep * strategy.cp},
        )
        by_rows = strategy.changed(**dict.fromkeys(SHARING_AXES, 1) | whole, cp=1)
        return Floor(*self._scaled(by_rows, runs_each), 0, 0, 0)

    def for_shape(self, strategy: Strategy) -> Floor:
        """Knows how the model is split. It bounds all larger microbatch counts too."""
        runs_each, runs = self._least_runs(strategy)
        element_runs = self._element_runs(strategy, runs)
        extra = self._uninterleaved_seconds(strategy, self._least_of(strategy), runs_each)
        return Floor(*self._scaled(strategy, runs_each), 0, *element_runs, extra)

    def for_microbatches(self, strategy: Strategy) -> Floor:
        """Knows the microbatch count too."""
        count = strategy.microbatches
        runs, ring_places, _ = least = self._least_of(strategy)[count]
        probes, runs_each = self._probe(strategy, self._remat), [own / count for own in runs]
        held = sum(probe.price.residual_bytes * places for probe, places in zip(probes, ring_places))
        stacks = partial(self._stacks, strategy, runs_each, ring_places, 1)
        held //= strategy.row_ways * count
        extra = self._uninterleaved_seconds(strategy, {count: least}, runs_each)
        return Floor(*self._scaled(strategy, runs_each), held, *self._element_runs(strategy, runs), extra, stacks)

    def for_schedule(self, strategy: Strategy) -> Floor:
        """Knows all but how the state is shared out, and what is done to save memory."""
        count, runs, ring_places = strategy.microbatches, [], []
        for index, layers in enumerate(self._depths):
            schedule = Schedule.of(strategy, index, len(self._depths))
            runs.append(schedule.ticks_each_way * schedule.layers_per_chunk(layers))
            ring_places.append(schedule.ring_slots * schedule.layers_per_chunk(layers))
        stacks = partial(self._stacks, strategy, [own / count for own in runs], ring_places, strategy.row_ways * count)
        stateless = self._pricer.stateless(replace(strategy, remat=self._remat))
        return Floor(*stateless, *self._element_runs(strategy, runs), math.inf if strategy.chunks > 1 else 0, stacks)

    def _uninterleaved_seconds(self, strategy: Strategy, by_count: dict[int, _Least], runs_each: list[float]) -> float:
        """The layers' further time with no virtual stages, under the best of these microbatch counts."""
        seconds = 0.0
        for at, (probe, runs) in enumerate(zip(self._probe(strategy, self._remat), runs_each)):
            fewest = min([own.uninterleaved_runs[at] / count for count, own in by_count.items()])
            seconds += sum(probe.seconds.values()) * (fewest - runs) / strategy.row_ways
        return seconds

    def _least_runs(self, strategy: Strategy) -> tuple[list[float], list[int]]:
        """Of each stack's layers: for each microbatch, under any count of those; and in all, under this count."""
        by_count = self._least_of(strategy)
        each = [min([own.runs[at] / count for count, own in by_count.items()]) for at in range(len(self._depths))]
        return each, by_count[strategy.microbatches].runs

    def _stacks(
        self, strategy: Strategy, runs_each: Sequence[float], ring_places: Sequence[int], parts: int, remat: Remat
    ) -> list[StackFloor]:
        """From probes on one of that many parts of the batch. Only the true part tells the working memory."""
        floors, rows, true_parts = [], strategy.row_ways, strategy.row_ways * strategy.microbatches
        each = self._probe(strategy, remat, parts), runs_each, ring_places, self._graph.objective.stacks
        for (seconds, cover, _, price), runs, places, stack in zip(*each):
            offload = host_seconds(self._pricer.cluster, price.residual_bytes)
            once = sum(seconds.values()), cover, price.forward_seconds, price.seconds - price.forward_seconds, offload
            spent, cover, forward, backward, offload = [own * runs * parts / rows for own in once]
            kept = price.residual_bytes * places * parts / true_parts
            working = price.working_bytes if parts == true_parts else 0
            share = 1 / (runs * stack.blocks) if stack.blocks else 0
            floors.append(StackFloor(spent, cover, forward, backward, offload, kept, working, share))
        return floors

    def _element_runs(self, strategy: Strategy, runs: Sequence[int]) -> tuple[int, int]:
        dense = experts = 0
        for (own_dense, own_experts), count in zip(self._layer_gradients[0], runs):
            dense += own_dense // strategy.tp * count
            experts += own_experts and own_experts // (strategy.tp * strategy.ep) * count
        return dense, experts

    def _scaled(self, strategy: Strategy, runs_each: Sequence[float]) -> tuple[dict[str, float], float, float]:
        """A floor's first three, if for each microbatch a device runs a layer of each stack this often."""
        spent: dict[str, float] = defaultdict(float)
        useful, cover, woven, rows = 0.0, 0.0, 0.0, strategy.row_ways
        for probe, runs, layers in zip(self._probe(strategy, self._remat), runs_each, self._depths):
            useful += probe.seconds["compute"] * layers / strategy.pp / rows
            cover += probe.cover_seconds * runs / rows
            woven += probe.woven_seconds * runs / rows
            for cause, once in probe.seconds.items():
                spent[cause] += once * runs / rows
        compute, bubble = useful + self._exit_seconds / strategy.devices, spent["compute"] - useful
        return {**spent, "compute": compute, "bubble": bubble, "pp": self._wire_seconds(strategy)}, cover, woven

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
                least = self._least[key][count] = _Least([], [], [])
                for before, layers in enumerate(self._depths):
                    after = len(self._depths) - 1 - before
                    chunks = chunk_counts if shape.pp > 1 else [1]
                    schedules = [Schedule(shape.pp, n, count, stacks_before=before, stacks_after=after) for n in chunks]
                    least.runs.append(min(s.ticks_each_way * s.layers_per_chunk(layers) for s in schedules))
                    plain = [s.ticks_each_way * s.layers_per_chunk(layers) for s in schedules if s.chunks == 1]
                    least.uninterleaved_runs.append(min(plain, default=math.inf))
                    least.ring_places.append(min(s.ring_slots * s.layers_per_chunk(layers) for s in schedules))
        return self._least[key]

    def bare_price(self, strategy: Strategy, floor: Floor) -> Price:
        """The floor, with a state that costs nothing."""
        return self._price(strategy, floor, (1 - self._pricer.cluster.hardware.overlap) * floor.woven_seconds, 0)

    def plain_price(self, strategy: Strategy, floor: Floor) -> Price:
        """The floor, with the fastest sharing whose state may fit, as if all else did too with no saving."""
        states = self._sharings_of(strategy)
        seconds = self._together(strategy, floor).least_plain_seconds(states)
        return self._price(strategy, floor, seconds, min([own.least_bytes for own in states]) - floor.other_bytes)

    def best_price(self, strategy: Strategy, floor: Floor) -> Price:
        """The floor, with the sharing and the saving that are fastest and may fit, or else with the smallest."""
        return self._best(strategy, floor, self._sharings_of(strategy), self._space.savings)

    def prices(self, strategy: Strategy, floor: Floor) -> Iterator[tuple[StateFloor, Price]]:
        """The floor under each way to share out the state, as if it fitted with no saving."""
        together = self._together(strategy, floor)
        for state in self._sharings_of(strategy):
            yield (
                state,
                self._price(strategy, floor, together.plain_seconds(state), state.least_bytes - floor.other_bytes),
            )

    def saving_price(self, strategy: Strategy, floor: Floor, state: StateFloor, savings: Sequence[Saving]) -> Price:
        """The floor under one sharing, and the best of these savings."""
        return self._best(strategy, floor, [state], savings)

    def _best(self, strategy: Strategy, floor: Floor, states: Sequence[StateFloor], savings: Sequence[Saving]) -> Price:
        together = self._together(strategy, floor)
        if (seconds := together.least_seconds(states, savings)) < math.inf:
            return self._price(strategy, floor, seconds, min([own.least_bytes for own in states]) - floor.other_bytes)
        return self._price(strategy, floor, 0, together.least_bytes(states, savings) - floor.other_bytes)

    def _together(self, strategy: Strategy, floor: Floor) -> Together:
        pricer = self._pricer
        return Together(floor, self._remat, pricer.cluster.hardware.overlap, pricer.room_bytes, self._layers)

    @cached_property
    def _layers(self) -> int:
        return sum(stack.layers * stack.blocks for stack in self._graph.objective.stacks)

    def _price(self, strategy: Strategy, floor: Floor, state_seconds: float, state_bytes: int) -> Price:
        seconds = {cause: spent * _SLACK for cause, spent in floor.seconds.items()}
        seconds[ROW_AXES[0]] = seconds.get(ROW_AXES[0], 0) + state_seconds * _SLACK
        return self._pricer.priced(strategy, seconds, {"floor": floor.other_bytes + state_bytes})

    def _probe(self, strategy: Strategy, remat: Remat, parts: int = 1) -> list[_Probe]:
        """Of each stack."""
        sizes = (size for axis, size in strategy.sizes.items() if axis not in (*SHARING_AXES, "pp"))
        key = *sizes, strategy.pp > 1, strategy.sequence_parallel, remat, parts
        if key not in self._probes:
            links = self._pricer.best_links(strategy)
            self._probes[key] = []
            for layer in self._graph.layers(remat):
                price = self._pricer.segment(layer, strategy, parts)
                own = [collective for collective in price.collectives if ROW_PARTS not in collective.axes]
                waited, woven = (seconds_by_axis(links, part) for part in by_weaving(self._pricer.cluster, own))
                seconds = waited | {"compute": price.seconds}
                self._probes[key].append(_Probe(seconds, covering(layer) * price.seconds, sum(woven.values()), price))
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

    def _sharings_of(self, shape: Strategy) -> list[StateFloor]:
        key = shape.model_sizes, shape.is_one_pass
        if key not in self._sharings:
            self._sharings[key] = list(self._state_floors(shape))
        return self._sharings[key]

    @cached_property
    def _weights(self) -> list[_Weights]:
        """Those outside the experts, and then those in any."""
        graph, state = self._graph, self._pricer.state(Strategy())
        # A weight that ZeRO cannot split has no copy. It takes more than one that has, unless its master is narrow.
        are_wide = all(graph.parameters[path].itemsize >= SUM_BYTES for path in graph.objective.trained)

        def weights(paths: Set[str], axes: Axes) -> _Weights:
            own = state.bytes_of(paths)
            far = state.bytes_of(
                [path for path in graph.objective.trained if path in paths and graph.parameters[path].shape]
            )
            copied = own["gradients"] // SUM_BYTES if are_wide else 0
            dtype = min(["bfloat16", *(graph.compute_dtypes[path][0] for path in paths)], key=itemsize_of)
            stored, offloaded = (held["parameters"] + held["optimizer"] for held in (own, far))
            return _Weights(
                stored, offloaded, own["gradients"], copied, dtype, axes, bool(self._pricer.adding.candidates & paths)
            )

        others = weights(graph.parameters.keys() - graph.experts.paths, ())
        return [others, weights(graph.experts.paths, EXPERT_AXES)] if graph.experts.paths else [others]

    def _state_floors(self, shape: Strategy) -> Iterator[StateFloor]:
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
                held, far, copies, each_step, each_use = 0.0, 0.0, 0.0, matrix_seconds, list[float]()
                adding = 0.0
                for own, count, split in zip(self._weights, on_a_stage, splits):
                    unit = unit_cost(mesh, sharing.zero, replicas, (own.dtype, dtype), own.axes)
                    stored, copied = unit.stored_ways * split, own.copied_elements * unit.copy_bytes / split
                    held += own.stored_bytes / stored + own.gradient_bytes / (unit.gradient_ways * split) + copied
                    far += own.offloaded_bytes / stored
                    copies += 0 if copied else own.copied_elements * itemsize_of(own.dtype) / stored
                    if has_traffic:
                        each_use += _gather_seconds(links, unit.each_use), byte_seconds * unit.handling_bytes
                        adding += byte_seconds * unit.adding_bytes * own.is_from_matmul
                        each_step += count * _gather_seconds(links, unit.each_step)
                offloaded = math.inf if pricer.host_excess(far, far) else (held - far + copies) * _SLACK
                offload_seconds = host_seconds(pricer.cluster, far)
                kept = int(held * _SLACK)
                least = int(min(kept, offloaded))
                floor = StateFloor(sharing, kept, offloaded, least, offload_seconds, each_step, *each_use)
                yield floor._replace(adding_seconds=adding)


def _gather_seconds(links: Links, traffic: Traffic) -> float:
    return sum([links.seconds("all-gather", axes, size, calls=0) for axes, size in traffic.items()])
