"""The price of running a segment once on one device: a roofline for each kernel, and the memory that is live."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from spmdplan.graph.ops import Op
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.rules import AxisSizes, Rules
from spmdplan.planner import timing
from spmdplan.planner.collectives import Collective, Derivation, PartialGradient
from spmdplan.planner.flow import Flow, Launch


@dataclass(frozen=True)
class SegmentPrice:
    seconds: float  # forward and backward, with no communication
    model_flops: float  # of the forward pass
    residual_bytes: int
    working_bytes: int  # the most that is live at once, residuals included and weights not
    collectives: list[Collective]
    gradients: list[PartialGradient]


def price_segment(flow: Flow, rules: Rules, sizes: AxisSizes, cluster: Cluster) -> SegmentPrice:
    derived = Derivation(flow, rules, sizes)
    seconds = model_flops = 0.0
    live = {tensor: derived.bytes(tensor) for tensor in flow.segment.streams[-2:-1]}
    total = peak = sum(live.values())
    for launch in flow.launches:
        op = launch.op
        kernel_seconds, flops = _roofline(launch, derived, cluster)
        seconds += op.count * (kernel_seconds + timing.launch_seconds(cluster))
        model_flops += 0 if op in flow.in_backward else op.count * flops
        for tensor in op.outputs:
            live[tensor] = derived.bytes(tensor)
            total += live[tensor]
        scratch = int(derived.work[op].scratch_bytes) if op.kernel else 0
        peak = max(peak, total + scratch + derived.extra_bytes.get(op, 0))
        total -= sum(live.pop(tensor, 0) for tensor in launch.frees)
    residual = sum(map(derived.bytes, flow.residuals)) + sum(derived.work[op].kept_bytes for op in flow.kept)
    return SegmentPrice(seconds, model_flops, residual, max(peak, residual), derived.collectives, derived.gradients)


def _roofline(launch: Launch, derived: Derivation, cluster: Cluster) -> tuple[float, float]:
    """A kernel's seconds, and the FLOPs of it that count as the model's."""
    op = launch.op
    written = sum(map(derived.bytes, op.outputs))
    read = sum(map(derived.bytes, launch.reads))
    if op.primitive in ("gather", "slice_of_stack"):  # these read only what they return
        read = min(read, written)
    if op.kind not in ("matmul", "kernel") or not op.inputs:
        return timing.memory_seconds(cluster, read + written), 0
    itemsize = op.inputs[0].itemsize
    if op.kernel:
        work = derived.work[op]
        arithmetic = sum(timing.matmul_seconds(cluster, itemsize, *shape) for shape in work.matmuls)
        arithmetic += timing.attention_seconds(cluster, itemsize, work.attention_flops)
        edges = timing.memory_seconds(cluster, read + written if arithmetic else 2 * written)
        return max(arithmetic, edges) + timing.memory_seconds(cluster, work.moved_bytes), work.model_flops
    shape = _matmul_shape(op, derived.label_sizes[op])
    arithmetic = timing.matmul_seconds(cluster, itemsize, *shape)
    return max(arithmetic, timing.memory_seconds(cluster, read + written)), 2 * math.prod(shape)


def _matmul_shape(op: Op, sizes: Mapping[Hashable, int]) -> tuple[int, int, int, int]:
    """Count, m, n and k. A convolution's positions, which have no labels, belong to m."""
    left, right, out = (set(labels) - {None} for labels in op.labels)

    def size(labels: set[Hashable]) -> int:
        return max(1, math.prod(sizes[label] for label in labels))

    positions = math.prod(n for n, label in zip(op.outputs[0].shape, op.labels[2]) if label is None)
    return (
        size(left & right & out),
        size(out - right) * max(1, positions),
        size(right - left),
        size(left - out) * op.window,
    )
