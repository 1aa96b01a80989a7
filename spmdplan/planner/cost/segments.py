"""The price of running a segment once on one device: a roofline for each kernel, and the memory that is live."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from spmdplan.graph.ops import Op
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.rules import AxisSizes, ceil_div, local_shape, ways
from spmdplan.ops.declared import DEVICES, Work
from spmdplan.planner.cost import timing
from spmdplan.planner.cost.collectives import Collective, Derivation, PartialGradient, Piece
from spmdplan.planner.cost.flow import SLICES


@dataclass(frozen=True, eq=False)
class SegmentPrice:
    seconds: float  # forward and backward, with no communication
    model_flops: float  # of the forward pass
    residual_bytes: int
    working_bytes: int  # the most that is live at once, residuals included and weights not
    freed_bytes: int  # how much of its gathered weights may be gone by then
    collectives: list[Collective]
    gradients: list[PartialGradient]


class Formula:
    """A derivation's costs as sums of a few distinct pieces, so that pricing one more mesh takes little time."""

    def __init__(self, derived: Derivation) -> None:
        self._derived, flow = derived, derived.flow
        self._ops = [launch.op for launch in flow.launches]
        # A stream is live from the start. In the entry, the one that it hands on stands for the gradient that it takes.
        first = set(flow.segment.taken.values or flow.segment.handed.values).difference(
            *(op.outputs for op in self._ops)
        )
        ever = first.union(*(op.outputs for op in self._ops))
        self._first = list(map(derived.piece, first))
        rows = [
            *(list(map(derived.piece, launch.reads)) for launch in flow.launches),
            *(list(map(derived.piece, op.outputs)) for op in self._ops),
            *([derived.piece(tensor) for tensor in launch.frees if tensor in ever] for launch in flow.launches),
            *(derived.extra.get(op, []) for op in self._ops),
            *([derived.piece(tensor) for tensor in launch.overwritten if tensor in ever] for launch in flow.launches),
        ]
        self._residuals = Counter(map(derived.piece, flow.residuals))
        sent = (piece for _, piece in (*derived.collectives, *derived.gradients))
        places = {piece: at for at, piece in enumerate(dict.fromkeys(itertools.chain(sent, self._first, *rows)))}
        self._pieces = list(places)
        self._rows = np.repeat(np.arange(len(rows)), list(map(len, rows)))  # with `_columns`, a sparse matrix
        self._columns = np.array([places[piece] for row in rows for piece in row], int)
        self._runs = np.array([op.count for op in self._ops])
        self._reads_only_its_result = np.array([op.primitive in ("gather", *SLICES) for op in self._ops], bool)
        self._heavy = [(index, op) for index, op in enumerate(self._ops) if op in derived.splits and op.inputs]

    def price(self, sizes: AxisSizes, cluster: Cluster) -> SegmentPrice:
        derived = self._derived
        size_of = {piece: piece.bytes(sizes) for piece in self._pieces}
        entries = np.array(list(size_of.values()), np.float64)[self._columns]
        read, written, freed, extra, reused = np.bincount(self._rows, entries, 5 * len(self._ops)).reshape(5, -1)
        held = sum(size_of[piece] for piece in self._first) + np.cumsum(written - freed) + freed + extra - reused
        residual = sum(n * _tiled_bytes(piece, sizes, cluster.hardware.lanes) for piece, n in self._residuals.items())
        read = np.where(self._reads_only_its_result, np.minimum(read, written), read)
        seconds = timing.memory_seconds(cluster, 1) * (read + written)
        collectives = [collective._replace(bytes=size_of[piece]) for collective, piece in derived.collectives]
        model_flops = early = 0.0
        for index, op in self._heavy:
            split, itemsize = derived.splits[op], op.inputs[0].itemsize
            local = {k: ceil_div(n, ways(split[k], sizes)) if split.get(k) else n for k, n in op.sizes.items()}
            if op.kernel:
                if op.kernel.shares_out:
                    local[DEVICES] = ways(derived.sharing_out(op), sizes)
                work = op.kernel.work(local, sizes["cp"])
                seconds[index] = _kernel_seconds(work, itemsize, read[index], written[index], cluster)
                flops = work.model_flops
                held[index] += work.scratch_bytes
                early += work.freed_bytes
                residual += work.kept_bytes if op in derived.flow.kept else 0
                collectives += derived.kernel_collectives(op, work)
            else:
                shape = matmul_shape(op, local)
                seconds[index] = max(seconds[index], timing.matmul_seconds(cluster, itemsize, *shape))
                flops = 2 * math.prod(shape)
            model_flops += 0 if op in derived.flow.in_backward else op.count * flops
        gradients = [term._replace(elements=size_of[piece] // term.itemsize) for term, piece in derived.gradients]
        total = float(self._runs @ (seconds + timing.launch_seconds(cluster)))
        working = int(held.max(initial=residual))
        return SegmentPrice(total, model_flops, residual, working, int(early), collectives, gradients)


def _tiled_bytes(piece: Piece, sizes: AxisSizes, lanes: int) -> int:
    """A TPU pads the last dimension to its vector lanes, unless it is under half as wide and gets moved inward."""
    *_, last = 1, *local_shape(piece.shape, piece.spec, sizes)
    return piece.bytes(sizes) // last * lanes if lanes <= 2 * last < 2 * lanes else piece.bytes(sizes)


def _kernel_seconds(work: Work, itemsize: int, read: float, written: float, cluster: Cluster) -> float:
    arithmetic = sum(timing.matmul_seconds(cluster, itemsize, *shape) for shape in work.matmuls)
    arithmetic += timing.attention_seconds(cluster, itemsize, work.attention_flops)
    edges = timing.memory_seconds(cluster, read + written if arithmetic else 2 * written)
    return max(arithmetic, edges) + timing.memory_seconds(cluster, work.moved_bytes)


def matmul_shape(op: Op, sizes: Mapping[Hashable, int]) -> list[int]:
    """Count, m, n and k."""
    return [max(1, math.prod([sizes[label] for label in labels])) * factor for labels, factor in op.matmul_sides]
