"""The parts of a batch that a strategy runs apart: its microbatches, their replicas, and a block's two halves."""

import itertools

from spmdplan.graph.cuts import Cuts
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import BATCH, COPY_AXES, DATA_AXES, ROW_AXES, Axes
from spmdplan.layout.rules import ways
from spmdplan.layout.strategy import Strategy


class BatchParts:
    def __init__(self, graph: Graph, orders_collectives: bool) -> None:
        self._graph, self._orders_collectives = graph, orders_collectives

    def replica_axes(self, strategy: Strategy) -> Axes:
        """Replicas split rows, so they are used only where the trace shows that this changes nothing.

        Their `vmap` would turn a convolution into a grouped one, for which the partitioner gathers the rows.
        """
        has_stacks = bool(self._graph.stream)
        copying = tuple(itertools.takewhile(COPY_AXES.__contains__, strategy.active(ROW_AXES)))
        rows: Axes = ()
        parts = ways(copying, strategy.sizes) * strategy.microbatches
        if (has_stacks or strategy.microbatches > 1) and self._may_cut(parts if copying else 1):
            has_more = has_stacks and copying != strategy.active(ROW_AXES)
            rows = ROW_AXES if has_more and self._may_cut(strategy.row_ways * strategy.microbatches) else copying
        return strategy.active(axis for axis in DATA_AXES if axis in rows or axis not in ROW_AXES)

    def _may_cut(self, parts: int) -> bool:
        graph = self._graph
        return not (graph.convolutions or graph.layers_draw_with_rbg or graph.cuts.refusal(BATCH, parts))

    def may_halve(self, strategy: Strategy) -> bool:
        """Under tp or ep a block may run on two halves of a device's rows, if they are even and the model allows it."""
        parts = 2 * strategy.row_ways * strategy.microbatches
        stream, rows = self._graph.stream, self._graph.objective.rows
        is_wanted = self._orders_collectives and strategy.tp * strategy.ep > 1
        is_by_row = bool(stream) and all((leaf.names[:1], leaf.shape[:1]) == ((BATCH,), (rows,)) for leaf in stream)
        return is_wanted and is_by_row and rows % parts == 0 and self._may_cut(parts)

    def try_cut(self, strategy: Strategy, cuts: Cuts, block_parts: int) -> bool:
        """`cuts.try_cut`, for the parts of the batch that the strategy runs apart."""
        replicas = ways((axis for axis in self.replica_axes(strategy) if axis in ROW_AXES), strategy.sizes)
        parts = replicas * strategy.microbatches
        if block_parts == 1:
            return cuts.try_cut(parts, strategy.cp)
        # Found layers are cut out of a trace of the whole part, so that must be alike too.
        is_alike = cuts.try_cut(parts, strategy.cp, with_layers=self._graph.objective.is_found)
        return is_alike and cuts.try_cut(parts * block_parts, strategy.cp)
