"""The price of a whole step under one strategy: memory by kind, time by cause, and every collective."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from spmdplan.graph.cuts import Cuts
from spmdplan.graph.ops import Segment
from spmdplan.graph.optimizer import matrix_work, optimizer_state, works_in_slices
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import AXIS_NAMES, BATCH, HOST, MESH_AXES, MESH_ORDERS, ROW_AXES, SHARING_AXES, Axes
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.remat_layers import remat_places, stage_layers
from spmdplan.layout.route import routing_key
from spmdplan.layout.rules import AxisSizes, Rules, wire_spec
from spmdplan.layout.schedule import Schedule
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost import timing
from spmdplan.planner.cost.adding import Adding
from spmdplan.planner.cost.backward_work import backward_flops
from spmdplan.planner.cost.batch_parts import BatchParts
from spmdplan.planner.cost.collectives import ROW_PARTS, Collective, Derivation, Piece, likeness
from spmdplan.planner.cost.flow import Flow
from spmdplan.planner.cost.matrix_work import MatrixPricer
from spmdplan.planner.cost.route_price import ADDING_PASSES
from spmdplan.planner.cost.rules import RuleBook
from spmdplan.planner.cost.segments import Formula, SegmentPrice
from spmdplan.planner.cost.state import StatePrice
from spmdplan.planner.cost.timing import seconds_by_axis

CAUSES = ("compute", "bubble", *AXIS_NAMES, HOST)
RESERVE = 0.04  # of the pool, for fragmentation and the runtime's own buffers
HOST_RESERVE = 0.1  # of a host's memory, for the system, the data and the compiler
_EXPERTS_COVER = 0.5
# A layer's residuals are read and written into the ring. In a pipeline, each stage's own place in it takes a scatter,
# for which the compiler first selects between them and what is there.
_RING_PASSES = 2, 4
_ON_THE_WAY = 2  # copies of what a layer fetches from the host: the one that it uses, and the next


def covering(segment: Segment) -> float:
    """The share of a segment's work that its weights and gradients can move beside.

    Nearly all of an expert layer's weights are in three arrays. The first must arrive before their work starts, and the
    last gradient leaves after it ends, which in replayed schedules leaves about half of the work with no transfer.
    """
    return _EXPERTS_COVER if segment.has_experts else 1.0


@dataclass(frozen=True)
class Price:
    strategy: Strategy
    memory_bytes: dict[str, int]
    seconds: dict[str, float]
    mesh_order: Axes = MESH_AXES
    host_bytes: int = 0
    host_needed: int = 0  # the least share of a host's memory that has room for those
    host_excess: int = 0  # by how much the host's memory is too small

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def fits(self) -> bool:
        memory = self.memory_bytes
        return memory["peak"] + memory["reserve"] <= memory["capacity"] and not self.host_excess


@dataclass(frozen=True)
class Use:
    """A segment in a step. A stack whose layers do not all follow `remat` has two."""

    segment: Segment
    price: SegmentPrice
    runs: int  # by each device, idle ticks and empty places included
    useful_runs: float
    kept_runs: int = 0  # how many runs' residuals a device holds at once
    places: int = 1  # the turns of its loop over layers
    on_host: bool = False  # whether those residuals wait in the host's memory
    uneven_passes: int = 0  # over the totals that its matmuls add to, in the ticks where some stages are idle

    @property
    def offloaded_bytes(self) -> int:
        """Of one run."""
        return self.price.residual_bytes if self.on_host else 0

    @property
    def working_bytes(self) -> int:
        """Beyond the activations. A layer copies its residuals into the ring, and a lone exit holds them in place."""
        held = 0 if self.segment.is_layer else self.kept_runs * self.price.residual_bytes
        return self.price.working_bytes - held + _ON_THE_WAY * self.offloaded_bytes


class _StreamBytes(NamedTuple):
    """One leaf of a microbatch's stream, on one device."""

    dtype: str
    inside: int  # a stage
    between: int  # two stages


class Pricer:
    """Prices strategies for one graph on one cluster. Whatever two of them share is worked out once."""

    def __init__(
        self,
        graph: Graph,
        cluster: Cluster,
        pinned_rules: Mapping[str, Axes],
        mesh_orders: Sequence[Axes] = MESH_ORDERS,
    ) -> None:
        self.graph, self.cluster, self._mesh_orders = graph, cluster, mesh_orders
        self.book = RuleBook(graph, pinned_rules)
        self.adding = Adding(graph, cluster)
        self.parts = BatchParts(graph, cluster.hardware.orders_collectives)
        self._optimizer = optimizer_state(graph.objective)
        self.matrices = MatrixPricer(matrix_work(graph.objective), cluster)
        self._stacks = graph.objective.stacks
        self._depths = [stack.layers for stack in self._stacks]
        self._flows: dict[Segment, Flow] = {}
        self._formulas: dict[tuple[object, ...], Formula] = {}
        self._run_seconds: dict[tuple[SegmentPrice, timing.Links], list[dict[str, float]]] = {}
        self._streams: dict[tuple[object, ...], list[_StreamBytes]] = {}
        self._segments: dict[tuple[object, ...], list[SegmentPrice]] = {}
        self._states: dict[tuple[object, ...], StatePrice] = {}
        self._links: dict[tuple[int, ...], tuple[list[timing.Links], timing.Links]] = {}
        self._capacity = cluster.capacity_bytes
        self.room_bytes = self._capacity - int(RESERVE * self._capacity)

    def with_devices(self, devices: int) -> "Pricer":
        """A pricer for another number of the same accelerator. It shares all that does not depend on their links."""
        other = copy.copy(self)
        other.cluster = replace(self.cluster, devices=devices)
        other._links, other._states, other._run_seconds = {}, {}, {}
        return other

    @cached_property
    def model_flops(self) -> float:
        """Of a step with nothing split, padded or recomputed, and with only the gradients that training needs."""
        whole = {**dict.fromkeys(MESH_AXES, 1), ROW_PARTS: 1}
        forward = [self._price_segment(s, Rules(), whole).model_flops for s in self.graph.segments]
        repeated = sum(flops * (layers - 1) for flops, layers in zip(forward[1:], self._depths))
        return sum(forward) + repeated + backward_flops(self.graph)

    @cached_property
    def peak_flops(self) -> float:
        """One device's, in the dtype of the model's matmuls. As is usual, fp8's MFU counts against the 16-bit peak."""
        ops = [op for segment in self.graph.segments for op in segment.forward if op.kind == "matmul"]
        return timing.peak_flops(self.cluster, max(2, min((op.inputs[0].itemsize for op in ops), default=4)))

    def least_state_bytes(self, may_offload: bool) -> int:
        """What all the devices together must hold, however the state is shared out."""
        held = self.state(Strategy(offload="optimizer" if may_offload else "none")).memory_bytes
        return sum(size for kind, size in held.items() if kind != "weight_copies")

    def price(self, strategy: Strategy) -> Price:
        """Under the order of the mesh in which it is fastest."""
        uses, state = self.uses(strategy), self.state(strategy)
        options = {links.order: self._seconds(strategy, uses, state, links) for links in self._mesh(strategy)[0]}
        order = min(options, key=lambda order: sum(options[order].values()))
        strategy = replace(strategy, stage_layers=stage_layers(strategy, self._stacks))
        price = self.priced(strategy, options[order], self._memory(strategy, uses, state), order)
        host_bytes = state.host_bytes + sum(use.kept_runs * use.offloaded_bytes for use in uses)
        needed = math.ceil((host_bytes + state.host_bytes) / (1 - HOST_RESERVE))
        excess = self.host_excess(host_bytes, state.host_bytes)
        return replace(price, host_bytes=host_bytes, host_needed=needed, host_excess=excess)

    def host_excess(self, host_bytes: float, state_bytes: float) -> int:
        """While a checkpoint is written, the host holds a second copy of the state."""
        capacity = self.cluster.host_capacity_bytes
        return 0 if capacity is None else max(0, int(host_bytes + state_bytes - (1 - HOST_RESERVE) * capacity))

    def peak_bytes(self, strategy: Strategy) -> int:
        return sum(self._memory(strategy, self.uses(strategy), self.state(strategy)).values())

    def _memory(self, strategy: Strategy, uses: list[Use], state: StatePrice) -> dict[str, int]:
        """A device's, by kind."""
        needs = [
            use.working_bytes
            + max(0, state.gathered_bytes(use.segment) - use.price.freed_bytes)
            + state.second_gradient_bytes(use.segment)
            + _ON_THE_WAY * state.first_use_bytes(use.segment)
            for use in uses
        ]
        activations = self._activation_bytes(strategy, uses)
        if strategy.is_one_pass and self.graph.entry:
            # The exit runs before there are any gradients, and the entry's backward pass after the activations.
            needs[-1] -= state.memory_bytes["gradients"]
            needs[0] -= min(activations, uses[0].working_bytes) + state.gathered_bytes(uses[0].segment)
        updating = state.matrices.working_bytes
        if state.host_bytes:
            updating += state.slice_bytes if self.works_in_slices else 2 * state.host_bytes
        if updating:  # The optimizer runs once the activations and the weights' copies are gone.
            needs.append(updating - activations - state.memory_bytes["weight_copies"])
        return state.memory_bytes | {"activations": activations, "working": max(needs)}

    @cached_property
    def works_in_slices(self) -> bool:
        return works_in_slices(self.graph.objective)

    def _seconds(self, strategy: Strategy, uses: list[Use], state: StatePrice, links: timing.Links) -> dict[str, float]:
        seconds, hardware = self._stateless_seconds(strategy, uses, links), self.cluster.hardware
        for use in uses:
            handling = timing.memory_seconds(self.cluster, state.handling_bytes(use.segment))
            seconds["compute"] += handling * use.useful_runs
            seconds["bubble"] += handling * (use.runs - use.useful_runs)
            if use.uneven_passes:
                totals = state.added_in_matmuls_bytes(use.segment)
                seconds["bubble"] += timing.memory_seconds(self.cluster, use.uneven_passes * totals)
            # Weights and gradients can move while other work runs. docs/planner.md says which activations can.
            moving = dict(state.traffic_seconds(use.segment, use.price.gradients, links))
            for axis, spent in self._activation_seconds(strategy, use.price, links)[1].items():
                moving[axis] = moving.get(axis, 0) + spent
            if strategy.offload != "none":
                waited, moving[HOST] = self._host_seconds(use, state.first_use_bytes(use.segment))
                seconds[HOST] += use.runs * waited
            cover = min(1.0, covering(use.segment) * (use.price.seconds + handling) / (sum(moving.values()) or 1))
            for axis, spent in moving.items():
                hides = hardware.overlaps_network or axis not in links.crossing
                seconds[axis] += use.runs * spent * (1 - hardware.overlap * cover if hides else 1)
        seconds["compute"] += timing.memory_seconds(self.cluster, state.update_bytes) + state.matrices.seconds
        seconds[HOST] += timing.host_seconds(self.cluster, state.host_step_bytes)
        for axis, spent in state.traffic_seconds(None, (), links).items():
            seconds[axis] += spent
        return seconds

    def _host_seconds(self, use: Use, weight_bytes: int) -> tuple[float, float]:
        """Of one run's transfers to and from the host: those that are waited for, and those that may hide.

        Each pass can hide only its own. A loop waits for its first fetch, and a loop of one layer makes no other.
        """
        kept, weights = (timing.host_seconds(self.cluster, size) for size in (use.offloaded_bytes, weight_bytes))
        forward, backward = (kept + weights, kept) if use.places > 1 else (kept, 0)
        price = use.price
        may_hide = min(forward, price.forward_seconds) + min(backward, price.seconds - price.forward_seconds)
        return (kept + weights) / use.places + forward + backward - may_hide, may_hide

    def stateless(self, strategy: Strategy) -> tuple[dict[str, float], float, float, int]:
        """What does not depend on how the state is shared out, on the best links: the seconds, those of them that the
        layers' transfers can move beside, the seconds of such transfers of activations, and the bytes.
        """
        uses = self.uses(strategy)
        surely = (use for use in uses if not strategy.is_one_pass or use.kept_runs)
        held = self._activation_bytes(strategy, uses) + max(use.working_bytes for use in surely)
        cover = sum([covering(use.segment) * use.price.seconds * use.runs for use in uses[1:-1]])
        links = self.best_links(strategy)
        woven = sum(
            [sum(self._activation_seconds(strategy, use.price, links)[1].values()) * use.runs for use in uses[1:-1]]
        )
        return self._stateless_seconds(strategy, uses, links), cover, woven, held

    def priced(
        self, strategy: Strategy, seconds: dict[str, float], kinds: dict[str, int], order: Axes = MESH_AXES
    ) -> Price:
        totals = {"peak": sum(kinds.values()), "reserve": self._capacity - self.room_bytes, "capacity": self._capacity}
        return Price(strategy, totals | kinds, seconds, order)

    def collectives(self, strategy: Strategy) -> list[Collective]:
        """All that a step runs, with equal ones counted together."""
        uses, state = self.uses(strategy), self.state(strategy)
        found = [*self._wire_traffic(strategy), *state.step_traffic]
        for use in uses:
            each_run = *_activation_traffic(strategy, use.price), *state.traffic(use.segment, use.price.gradients)
            found += [c._replace(count=c.count * use.runs) for c in each_run]
        counts: dict[Collective, int] = defaultdict(int)
        for collective in found:
            axes = tuple(axis for axis in MESH_AXES if axis in collective.axes)
            counts[collective._replace(axes=axes, count=0)] += collective.count
        return [collective._replace(count=count) for collective, count in counts.items()]

    def _stateless_seconds(self, strategy: Strategy, uses: list[Use], links: timing.Links) -> dict[str, float]:
        seconds = dict.fromkeys(CAUSES, 0.0) | seconds_by_axis(links, self._wire_traffic(strategy))
        for use in uses:
            for axis, spent in self._activation_seconds(strategy, use.price, links)[0].items():
                seconds[axis] += spent * use.runs
            seconds["compute"] += use.price.seconds * use.useful_runs
            seconds["bubble"] += use.price.seconds * (use.runs - use.useful_runs)
        return seconds

    def _activation_seconds(
        self, strategy: Strategy, price: SegmentPrice, links: timing.Links
    ) -> list[dict[str, float]]:
        """Of one run's collectives: those that are waited for, and those that may hide."""
        if (key := (price, links)) not in self._run_seconds:
            traffic = timing.by_weaving(self.cluster, _activation_traffic(strategy, price))
            self._run_seconds[key] = [seconds_by_axis(links, own) for own in traffic]
        return self._run_seconds[key]

    def _activation_bytes(self, strategy: Strategy, uses: list[Use]) -> int:
        held = sum(math.prod(t.shape) * t.itemsize for t in self.graph.batch) // strategy.row_ways
        held += sum(use.kept_runs * use.price.residual_bytes for use in uses if not use.on_host)
        # The exit's gradients wait their turn, and in a pipeline each stack has a stream on its way in each direction.
        streams = Schedule.of(strategy).waiting_slots + (2 * len(self._depths) if strategy.pp > 1 else 0)
        return held + streams * sum(leaf.between for leaf in self._stream_bytes(strategy))

    def uses(self, strategy: Strategy) -> list[Use]:
        """The entry if there is one, the layers of each stack, and the exit."""
        graph, count = self.graph, strategy.microbatches
        if graph.entry is None:
            return [Use(graph.exit, self.segment(graph.exit, strategy), count, count, kept_runs=1)]
        entry, exit = (Use(end, self.segment(end, strategy), count, count) for end in (graph.entry, graph.exit))
        uses = [entry]
        for index, (layers, following) in enumerate(zip(self._depths, remat_places(strategy, self._stacks))):
            schedule = Schedule.of(strategy, index, len(self._depths))
            depth = schedule.layers_per_chunk(layers)
            for places, remat, on_host in strategy.runs_of(following, depth):
                layer, size = graph.layers(remat)[index], len(places)
                runs = schedule.ticks_each_way * size, count * layers / strategy.pp * size / depth
                kept, passes = schedule.ring_slots * size, _uneven_passes(schedule) * size
                uses.append(Use(layer, self.segment(layer, strategy), *runs, kept, size, on_host, passes))
        return [*uses, exit]

    def segment(self, segment: Segment, strategy: Strategy, parts: int | None = None) -> SegmentPrice:
        """On one of that many parts of the batch's rows: by default, on what a device has of a microbatch."""
        parts = parts or strategy.row_ways * strategy.microbatches
        idle = SHARING_AXES if segment.has_experts else ROW_AXES
        # Each stage runs its own blocks, and all stages share the rest.
        idle = (*idle, "pp") if segment.is_layer else idle
        key = segment, parts, strategy.sequence_parallel, *(n for axis, n in strategy.sizes.items() if axis not in idle)
        if key not in self._segments:
            rules = self.book.rules(strategy.changed(**dict.fromkeys(idle, 1)))
            rules = Rules(((BATCH, (ROW_PARTS,)), *(pair for pair in rules.pairs if pair[0] != BATCH)))
            price = self._price_segment(segment, rules, {**strategy.sizes, ROW_PARTS: parts})
            passes = _RING_PASSES if segment.is_layer else (0, 0)
            self._segments[key] = [self._with_forward_traffic(price, own * price.residual_bytes) for own in passes]
        return self._segments[key][strategy.pp > 1]

    def _with_forward_traffic(self, price: SegmentPrice, moved_bytes: int) -> SegmentPrice:
        more = timing.memory_seconds(self.cluster, moved_bytes)
        return replace(price, seconds=price.seconds + more, forward_seconds=price.forward_seconds + more)

    def _price_segment(self, segment: Segment, rules: Rules, sizes: AxisSizes) -> SegmentPrice:
        if segment not in self._flows:
            self._flows[segment] = Flow(segment, self.graph.compute_dtypes)
        key = segment, rules, likeness(self._flows[segment], sizes)
        if key not in self._formulas:
            self._formulas[key] = Formula(Derivation(self._flows[segment], rules, sizes))
        return self._formulas[key].price(sizes, self.cluster)

    def state(self, strategy: Strategy) -> StatePrice:
        replica_axes = self.parts.replica_axes(strategy)
        schedule = Schedule.of(strategy)
        places = tuple([schedule.layers_per_chunk(layers) * strategy.chunks for layers in self._depths])
        block_parts = self.block_parts(strategy)
        key = (
            *strategy.sizes.values(),
            strategy.zero,
            strategy.sequence_parallel,
            routing_key(strategy),
            places,
            replica_axes,
            block_parts,
        )
        if key not in self._states:
            added = self.adding.paths(strategy) if block_parts == 1 else ()
            self._states[key] = StatePrice(
                self.graph, self.book, self._optimizer, self.matrices, strategy, replica_axes, block_parts, added
            )
        return self._states[key]

    def block_parts(self, strategy: Strategy) -> int:
        return 2 if self.parts.may_halve(strategy) and self.adding.do_halves_pay(strategy, self.segment) else 1

    def try_cut(self, strategy: Strategy, cuts: Cuts) -> bool:
        return self.parts.try_cut(strategy, cuts, self.block_parts(strategy))

    def best_links(self, strategy: Strategy) -> timing.Links:
        return self._mesh(strategy)[1]

    def _mesh(self, strategy: Strategy) -> tuple[list[timing.Links], timing.Links]:
        """The links of each order that keeps other groups inside a node, and a bound on them all."""
        key = tuple(strategy.sizes.values())
        if key not in self._links:
            options: list[timing.Links] = []
            distinct: dict[Axes, Axes] = {}
            for order in self._mesh_orders:
                distinct.setdefault(strategy.active(order), order)
            for order in distinct.values():
                links = timing.Links(self.cluster, strategy.sizes, order)
                if all((links.in_node, links.paired) != (other.in_node, other.paired) for other in options):
                    options.append(links)
            self._links[key] = options, timing.BestLinks(options)
        return self._links[key]

    def _stream_bytes(self, strategy: Strategy) -> list[_StreamBytes]:
        key = strategy.row_ways * strategy.microbatches, strategy.model_sizes, strategy.sequence_parallel
        if key not in self._streams:
            self._streams[key], sizes = [], strategy.sizes
            for leaf in self.graph.stream:
                shape = tuple(
                    n // (strategy.microbatches if name == BATCH else 1) for name, n in zip(leaf.names, leaf.shape)
                )
                spec = self.book.rules(strategy).spec(leaf.names)
                wire = wire_spec(spec, sizes) if strategy.pp > 1 else spec
                inside, between = (Piece(shape, own, leaf.itemsize).bytes(sizes) for own in (spec, wire))
                self._streams[key].append(_StreamBytes(leaf.dtype, inside, between))
        return self._streams[key]

    def _wire_traffic(self, strategy: Strategy) -> Iterator[Collective]:
        if strategy.pp == 1:
            return
        handovers, count = 2 * len(self._depths) * Schedule.of(strategy).ticks_each_way, strategy.microbatches
        for dtype, inside, between in self._stream_bytes(strategy):
            for kind, times, why in (
                ("collective-permute", handovers, "hands the stream to the next stage"),
                ("all-reduce", count, "shares the last stage's result for the head"),
                ("all-reduce", count, "shares the first stage's gradient for the embedding"),
            ):
                yield Collective(kind, ("pp",), dtype, between, times, why)
            if inside != between:
                why = "joins the stream after it crosses pp"
                yield Collective("all-gather", ("tp",), dtype, inside, handovers + 2 * count, why)


def _uneven_passes(schedule: Schedule) -> int:
    """A stage that has yet to start has its totals read and cleared. Past the steady ticks, no matmul adds to them."""
    steady = schedule.steady_ticks
    return 2 * min(steady, schedule.stages - 1) + ADDING_PASSES * (schedule.ticks_each_way - steady)


def _activation_traffic(strategy: Strategy, price: SegmentPrice) -> Iterator[Collective]:
    """The collectives of one run of a segment, on the mesh's own axes."""
    rows = strategy.active(ROW_AXES)
    for c in price.collectives:
        if ROW_PARTS not in c.axes:
            yield c
        elif axes := (*rows, *(axis for axis in c.axes if axis != ROW_PARTS)):
            yield c._replace(axes=axes)
