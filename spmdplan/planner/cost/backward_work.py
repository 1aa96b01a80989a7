"""The FLOPs of a step's backward pass that lead to a trained weight's gradient, with nothing split or recomputed."""

import math
from collections.abc import Set

from spmdplan.graph.flatten import needed
from spmdplan.graph.linearity import flowing
from spmdplan.graph.ops import Op, Segment, Tensor
from spmdplan.graph.trace import Graph
from spmdplan.planner.cost.segments import matmul_shape


def backward_flops(graph: Graph) -> float:
    """A leaf of the stream needs a gradient only after a trained weight has had a part in it."""
    depths = dict(zip(graph.layers(), (stack.layers for stack in graph.objective.stacks)))
    total, leaves = 0.0, frozenset[int]()
    for segment in graph.segments:
        runs: dict[frozenset[int], tuple[float, frozenset[int]]] = {}
        for _ in range(depths.get(segment, 1)):
            if leaves not in runs:
                runs[leaves] = _one_run(segment, leaves)
            flops, leaves = runs[leaves]
            total += flops
    return total


def _one_run(segment: Segment, leaves: Set[int]) -> tuple[float, frozenset[int]]:
    """Given the leaves whose gradients it must hand back: its FLOPs, and the leaves whose gradients it reads."""
    wanted = [*segment.gradients.values(), *(segment.taken.gradients[leaf] for leaf in leaves)]
    ops, gradients = needed(segment.ops, wanted), flowing(segment)
    read = {*wanted, *(tensor for op in ops for tensor in op.inputs)}
    flops = sum(op.count * _flops(op, read, not gradients.isdisjoint(op.inputs)) for op in ops)
    return flops, frozenset(leaf for leaf, seed in enumerate(segment.handed.gradients) if seed in read)


def _flops(op: Op, read: Set[Tensor], takes_gradient: bool) -> float:
    if op.kernel:
        work = op.kernel.work(op.sizes, 1)
        if work.gradient_flops:
            return sum(flops for flops, tensor in zip(work.gradient_flops, op.outputs) if tensor in read)
        return sum(2 * math.prod(shape) for shape in work.matmuls) if takes_gradient else 0
    if op.kind != "matmul" or not takes_gradient:
        return 0
    # The input gradient of a strided convolution is written with zeros between the entries, which are no work.
    return 2 * math.prod(matmul_shape(op, op.sizes)) / math.prod(op.params.get("lhs_dilation", ()))
