"""Which gradients a GPU adds to their totals in their own matmuls, and when a block's halves are worth more."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from spmdplan.graph.ops import Segment
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.route import may_add_in_matmuls
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost import timing
from spmdplan.planner.cost.route_price import ADDING_PASSES, SUM_BYTES
from spmdplan.planner.cost.segments import SegmentPrice


class Adding:
    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self._graph, self._cluster = graph, cluster

    @cached_property
    def candidates(self) -> frozenset[str]:
        """The layers' weights whose gradient is the result of one matmul, if those are most of the layers' weights.

        The compiler options that they need slow down the matmuls of others, such as experts or LoRA's frozen base.
        """
        graph, cluster = self._graph, self._cluster
        is_able = cluster.hardware.platform == "gpu" if cluster.adds_in_matmuls is None else cluster.adds_in_matmuls
        layers = graph.layers() if is_able and not graph.experts.counts else ()
        made = frozenset(path for layer in layers for path in layer.gradients if layer.is_from_one_matmul(path))
        made -= graph.scaled
        return made if 2 * self._elements(made) > self._elements(graph.objective.stacked) else frozenset()

    def paths(self, strategy: Strategy) -> list[str]:
        """If the block runs whole. A stage with one layer has no loop, whose counter XLA needs."""
        paths = self.candidates if may_add_in_matmuls(strategy) else ()
        return [path for path in paths if self._graph.parameters[path].shape[0] > strategy.pp]

    def do_halves_pay(self, strategy: Strategy, price_of: Callable[[Segment, Strategy], SegmentPrice]) -> bool:
        """Halves hide the forward pass's traffic over tp. But their gradients are added to each other, and then to the
        totals, in passes of their own.

        Halves of one row also spare a copy for each gather and scatter, as a GPU needs the split dimension outermost.
        """
        graph, cluster = self._graph, replace(self._cluster, devices=strategy.devices)
        if not (paths := self.paths(strategy)) or cluster.adds_in_matmuls:
            return not paths
        links, spared = timing.Links(cluster, strategy.sizes), 0.0
        are_single_rows = graph.objective.rows == 2 * strategy.row_ways * strategy.microbatches
        for layer, stack in zip(graph.layers(), graph.objective.stacks):
            sent = [own for own in price_of(layer, strategy).forward_collectives if own.axes == ("tp",)]
            copied = sum(own.bytes * own.count for own in sent if own.kind != "all-reduce" and are_single_rows)
            copying = timing.memory_seconds(cluster, 2 * 2 * copied)  # read and written, forward and backward
            spared += stack.layers * (timing.seconds_by_axis(links, sent)["tp"] + copying)
        totals = SUM_BYTES * self._elements(paths) / strategy.tp
        return spared > timing.memory_seconds(cluster, 2 * ADDING_PASSES * totals)

    def _elements(self, paths: Iterable[str]) -> int:
        return sum(math.prod(self._graph.parameters[path].shape) for path in paths)
