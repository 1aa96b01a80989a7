"""The price of running a segment once on one device: a roofline for each kernel, and the memory that is live."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from spmdplan.graph.ops import Op
from spmdplan.layout.axes import Axes
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.rules import AxisSizes, ceil_div, ways
from spmdplan.ops.declared import DEVICES, Work
from spmdplan.planner.cost import timing
from spmdplan.planner.cost.collectives import Collective, Derivation, PartialGradient
from spmdplan.planner.cost.flow import SLICES


@dataclass(frozen=True, eq=False)
class SegmentPrice:
    seconds: float  # forward and backward, with no communication
    forward_seconds: float
    model_flops: float  # of the forward pass
    residual_bytes: int
    working_bytes: int  # the most that is live at once, residuals included and weights not
    freed_bytes: int  # how much of its gathered weights may be gone by then
    collectives: list[Collective]
    gradients: list[PartialGradient]
    forward_collectives: list[Collective]  # but for those that a kernel runs by itself


class _Products:
    """Many products of dimensions, each of which some axes split. They are worked out for a mesh all at once."""

    def __init__(self, products: Iterable[list[tuple[int, Axes]]]) -> None:
        rows = list(products)
        width = max(map(len, rows), default=0)
        factors = [factor for row in rows for factor in (*row, *[(1, ())] * (width - len(row)))]
        self._splits = list(dict.fromkeys(axes for _, axes in factors))
        self._sizes = np.array([size for size, _ in factors], np.float64).reshape(len(rows), width)
        self._split_of = np.array([self._splits.index(axes) for _, axes in factors], int).reshape(len(rows), width)

    def on_device(self, sizes: AxisSizes) -> np.ndarray:
        pieces = np.array([ways(axes, sizes) for axes in self._splits], np.float64)
        return np.ceil(self._sizes / pieces[self._split_of]).prod(1)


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
        residuals = list(map(derived.piece, flow.residuals))
        sent = (piece for _, piece in (*derived.collectives, *derived.gradients))
        places = {
            piece: at for at, piece in enumerate(dict.fromkeys(itertools.chain(sent, self._first, residuals, *rows)))
        }
        self._pieces = list(places)
        self._rows = np.repeat(np.arange(len(rows)), list(map(len, rows)))  # with `_columns`, a sparse matrix
        self._columns = np.array([places[piece] for row in rows for piece in row], int)
        self._runs = np.array([op.count for op in self._ops])
        self._reads_only_its_result = np.array([op.primitive in ("gather", *SLICES) for op in self._ops], bool)
        heavy = [(index, op) for index, op in enumerate(self._ops) if op in derived.splits and op.inputs]
        self._kernels = [(index, op) for index, op in heavy if op.kernel]
        matmuls = [(index, op) for index, op in heavy if not op.kernel]
        self._matmuls = np.array([index for index, _ in matmuls], int)
        self._matmul_itemsizes = [op.inputs[0].itemsize for _, op in matmuls]
        self._runs_forward = np.array([0 if op in flow.in_backward else op.count for op in self._ops])
        self._forward_runs = np.array([0 if op in flow.in_backward else op.count for _, op in matmuls])
        self._sides = _Products(
            [(factor, ()), *((max(1, op.sizes[label]), derived.splits[op].get(label, ())) for label in labels)]
            for _, op in matmuls
            for labels, factor in op.matmul_sides
        )
        self._bytes = _Products([(own.itemsize, ()), *zip(own.shape, own.spec)] for own in self._pieces)
        self._gathered = [(at, own.gathered) for at, own in enumerate(self._pieces) if own.gathered]
        self._sent = [places[piece] for _, piece in derived.collectives]
        self._summed = [places[piece] for _, piece in derived.gradients]
        self._residuals = [places[piece] for piece in residuals]
        self._last_sides = _Products(list(zip(own.shape, own.spec))[-1:] for own in residuals)
        self._held_first = [places[piece] for piece in self._first]

    def price(self, sizes: AxisSizes, cluster: Cluster) -> SegmentPrice:
        derived = self._derived
        size_of = self._bytes.on_device(sizes)
        for at, axes in self._gathered:
            size_of[at] *= ways(axes, sizes)
        entries = size_of[self._columns]
        read, written, freed, extra, reused = np.bincount(self._rows, entries, 5 * len(self._ops)).reshape(5, -1)
        held = size_of[self._held_first].sum() + np.cumsum(written - freed) + freed + extra - reused
        kept = _tiled_bytes(size_of[self._residuals], self._last_sides.on_device(sizes), cluster.hardware.lanes)
        residual = int(kept.sum())
        read = np.where(self._reads_only_its_result, np.minimum(read, written), read)
        seconds = timing.memory_seconds(cluster, 1) * (read + written)
        sent = zip(derived.collectives, size_of[self._sent].tolist())
        collectives = [Collective(c.kind, c.axes, c.dtype, int(size), c.count, c.why) for (c, _), size in sent]
        sides, early = self._sides.on_device(sizes).reshape(-1, 4), 0.0
        slowdowns = {own: timing.peak_flops(cluster, 2) / timing.peak_flops(cluster, own) for own in (1, 2, 4)}
        arithmetic = timing.matmul_seconds(cluster, 2, *sides.T) * [
            slowdowns[min(n, 4)] for n in self._matmul_itemsizes
        ]
        seconds[self._matmuls] = np.maximum(seconds[self._matmuls], arithmetic)
        model_flops = float(self._forward_runs @ (2 * sides.prod(1)))
        for index, op in self._kernels:
            assert op.kernel is not None
            split = derived.splits[op]
            local = {k: ceil_div(n, ways(split[k], sizes)) if split.get(k) else n for k, n in op.sizes.items()}
            if op.kernel.shares_out:
                local[DEVICES] = ways(derived.sharing_out(op), sizes)
            work = op.kernel.work(local, sizes["cp"])
            seconds[index] = _kernel_seconds(work, op.inputs[0].itemsize, read[index], written[index], cluster)
            held[index] += work.scratch_bytes
            early += work.freed_bytes
            residual += work.kept_bytes if op in derived.flow.kept else 0
            collectives += derived.kernel_collectives(op, work)
            model_flops += 0 if op in derived.flow.in_backward else op.count * work.model_flops
        terms = zip(derived.gradients, size_of[self._summed].tolist())
        gradients = [PartialGradient(*term[:4], int(size) // term.itemsize, term.count) for (term, _), size in terms]
        seconds += timing.launch_seconds(cluster)
        total, forward = float(self._runs @ seconds), float(self._runs_forward @ seconds)
        working = int(held.max(initial=residual))
        lists = collectives, gradients, collectives[: derived.forward_count]
        return SegmentPrice(total, forward, model_flops, residual, working, int(early), *lists)


def _tiled_bytes(sizes: np.ndarray, last: np.ndarray, lanes: int) -> np.ndarray:
    """A TPU pads the last dimension to its vector lanes, unless it is under half as wide and gets moved inward."""
    return np.where((lanes <= 2 * last) & (last < lanes), sizes // np.maximum(last, 1) * lanes, sizes)


def _kernel_seconds(work: Work, itemsize: int, read: float, written: float, cluster: Cluster) -> float:
    arithmetic = sum(timing.matmul_seconds(cluster, itemsize, *shape) for shape in work.matmuls)
    arithmetic += timing.attention_seconds(cluster, itemsize, work.attention_flops)
    edges = timing.memory_seconds(cluster, read + written if arithmetic else 2 * written)
    return max(arithmetic, edges) + timing.memory_seconds(cluster, work.moved_bytes)


def matmul_shape(op: Op, sizes: Mapping[Hashable, int]) -> list[int]:
    """Count, m, n and k."""
    return [max(1, math.prod([sizes[label] for label in labels])) * factor for labels, factor in op.matmul_sides]
