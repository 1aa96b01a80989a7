"""What parameters, moments and gradients cost on their routes: the bytes held, handled and sent."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from spmdplan.graph.ops import Segment
from spmdplan.graph.optimizer import OptimizerState
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import Axes
from spmdplan.layout.route import Route, When, route_of
from spmdplan.layout.rules import added_axes
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost.collectives import ROW_PARTS, Collective, PartialGradient
from spmdplan.planner.cost.matrix_work import MatrixPricer
from spmdplan.planner.cost.placement import place
from spmdplan.planner.cost.route_price import SUM_BYTES, RoutePrice, itemsize_of
from spmdplan.planner.cost.rules import RuleBook
from spmdplan.planner.cost.timing import Links, seconds_by_axis


class StatePrice:
    def __init__(
        self,
        graph: Graph,
        book: RuleBook,
        optimizer: OptimizerState,
        matrices: MatrixPricer,
        strategy: Strategy,
        replica_axes: Axes,
        block_parts: int,
        from_matmuls: Collection[str],
    ) -> None:
        self._strategy, self._replica_axes, self._block_parts = strategy, replica_axes, block_parts
        rules, gradient_dtype = book.weight_rules(strategy), graph.objective.gradient_dtype.name
        places = {path: place(graph, path, rules, book.pinned, strategy) for path in graph.parameters}
        self.routes: dict[str, Route] = {
            path: route_of(own, strategy, replica_axes, gradient_dtype, path in from_matmuls)
            for path, own in places.items()
        }
        self._prices = {path: RoutePrice(path, route, strategy) for path, route in self.routes.items()}
        self.matrices = matrices.price(self.routes, strategy)
        self._traffic: dict[Segment, list[Collective]] = {}
        self._seconds: dict[tuple[Segment | None, Axes], dict[str, float]] = {}
        self._expert_paths = graph.experts.paths
        self._gathered_alone = graph.experts.paths if graph.chip.platform == "gpu" else ()
        self._moment_bytes = optimizer.bytes_per_element
        self._offloaded = [path for path, route in self.routes.items() if route.place.on_host]
        self.memory_bytes, self.host_bytes = self.bytes_of(self._prices), 0
        self._far = self.bytes_of(self._offloaded)
        for kind in ("parameters", "optimizer"):
            self.memory_bytes[kind] -= self._far[kind]
            self.host_bytes += self._far[kind]
        self.memory_bytes["parameters"] += graph.carried_bytes
        self.memory_bytes["optimizer"] += optimizer.other_bytes

    def bytes_of(self, paths: Collection[str]) -> dict[str, int]:
        each = [self._prices[path] for path in paths]
        return {
            "parameters": sum([own.master_bytes for own in each]),
            "gradients": sum([own.gradient_bytes for own in each]),
            "optimizer": sum([own.stored_elements * self._moment_bytes[path] for path, own in zip(paths, each)]),
            "weight_copies": sum([own.copy_bytes for own in each]),
        }

    @cached_property
    def update_bytes(self) -> int:
        """Memory traffic once a step: the state is read and written; the sums zeroed, measured and applied."""
        held = self.memory_bytes
        state = held["parameters"] + held["optimizer"] + self.host_bytes
        return 2 * state + 3 * held["gradients"] + held["weight_copies"]

    @cached_property
    def host_step_bytes(self) -> int:
        """What crosses to or from the host once a step, and is waited for.

        The masters come in to be cast. In the update, one array goes out while the next comes in, so that takes the
        time of each once, and of one of them again.
        """
        masters = (self._prices[path] for path in self._offloaded)
        fetched = sum(own.master_bytes for own in masters if not own.first_use_bytes)
        return fetched + self.host_bytes + self._far["parameters"]

    @cached_property
    def slice_bytes(self) -> int:
        """The most that an offloaded update holds: a slice as it comes in, as it is used, and as it goes out."""
        sizes = {
            path: itemsize_of(self.routes[path].place.dtype) + self._moment_bytes[path] for path in self._offloaded
        }
        return 3 * max((size * self._prices[path].slice_elements for path, size in sizes.items()), default=0)

    def first_use_bytes(self, segment: Segment) -> int:
        """What a run of the segment's forward pass brings from the host."""
        return sum(self._prices[path].first_use_bytes for path in segment.weights) if self._offloaded else 0

    def handling_bytes(self, segment: Segment) -> int:
        """Memory traffic for each run of a segment: its weights are fetched, and its gradients added."""
        return sum(self._prices[path].handling_bytes for path in segment.weights)

    def added_in_matmuls_bytes(self, segment: Segment) -> int:
        """Of a layer's totals, those to which its matmuls add."""
        return sum(self._prices[path].added_in_matmul_bytes for path in segment.weights)

    def gathered_bytes(self, segment: Segment) -> int:
        """The copies that a segment computes with."""
        each = ((self._prices[path], path in self._gathered_alone) for path in segment.weights)
        return sum(own.gathered_alone_bytes if is_alone else own.fetched_bytes for own, is_alone in each)

    def second_gradient_bytes(self, segment: Segment) -> int:
        """Where a block runs on two halves, each makes its own gradient of the experts."""
        paths = self._expert_paths.intersection(segment.weights) if self._parts_of(segment) > 1 else ()
        return sum(self._prices[path].made_gradient_bytes for path in paths)

    def _parts_of(self, segment: Segment) -> int:
        return self._block_parts if segment.is_layer else 1

    def traffic(self, segment: Segment, gradients: Sequence[PartialGradient]) -> list[Collective]:
        """The collectives on weights and gradients for each run of a segment."""
        if segment not in self._traffic:
            prices, user = self._prices, f"the {segment.name}"
            self._traffic[segment] = [
                *(c for path in segment.weights for c in prices[path].gathers(When.USE, When.FIRST_USE, user=user)),
                *(c for path in segment.weights for c in prices[path].scalings(When.FIRST_USE)),
                *(c for term in gradients for c in self._sums_by_the_compiler(term, self._parts_of(segment))),
                *(c for path in segment.gradients for c in prices[path].sums(When.USE)),
            ]
        return self._traffic[segment]

    @cached_property
    def step_traffic(self) -> list[Collective]:
        """The collectives that run once a step."""
        found = [c for own in self._prices.values() for c in (*own.gathers(When.STEP), *own.sums(When.STEP))]
        found += [c for own in self._prices.values() for c in own.scalings(When.STEP)] + self.matrices.traffic
        if axes := self._strategy.active():
            why = "sums the loss, its weight and the gradient's norm"
            found.append(Collective("all-reduce", axes, "float32", 3 * SUM_BYTES, 1, why))
        return found

    def traffic_seconds(
        self, segment: Segment | None, gradients: Sequence[PartialGradient], links: Links
    ) -> dict[str, float]:
        """The time of a segment's `traffic`, or with None of `step_traffic`, before any of it is hidden."""
        key = segment, links.order
        if key not in self._seconds:
            traffic = self.step_traffic if segment is None else self.traffic(segment, gradients)
            self._seconds[key] = seconds_by_axis(links, traffic, links.merged_bytes)
        return self._seconds[key]

    def _sums_by_the_compiler(self, term: PartialGradient, parts: int) -> Iterator[Collective]:
        """Over axes that have no replicas, each term of a gradient is summed where it is made, in its own dtype.

        That holds for each of a block's `parts`, whose sums the compiler merges.
        """
        route = self.routes[term.path]
        kept_split = set(added_axes(route.place.compute, route.place.stored))
        model_axes = tuple(axis for axis in term.axes if axis != ROW_PARTS and axis not in self._replica_axes)
        row_axes = route.unreplicated_axes if ROW_PARTS in term.axes else ()
        for axes in filter(None, (model_axes, row_axes)):
            kind = "reduce-scatter" if kept_split.issuperset(axes) else "all-reduce"
            size = parts * term.elements * term.itemsize
            yield Collective(kind, axes, term.dtype, size, term.count, f"sums the gradient of {term.path}")
