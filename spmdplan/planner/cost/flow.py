"""What no layout changes about a segment: which tensors reach memory, how long they live, and who needs them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from spmdplan.graph.ops import Op, Segment, Tensor

_MAX_FUSED_INPUTS = 4
_LINEAR = {"add_any", "neg", "convert_element_type", "stack_of_slices", "carry", "pad", "concatenate"}


@dataclass(frozen=True)
class Launch:
    """An operation that runs as a kernel of its own, with the maps before it fused in."""

    op: Op
    reads: frozenset[Tensor]
    frees: list[Tensor]


class Flow:
    def __init__(self, segment: Segment, compute_dtypes: Mapping[str, tuple[str, int]]) -> None:
        self.segment = segment
        self.users: dict[Tensor, list[Op]] = defaultdict(list)
        for op in segment.ops:
            for tensor in op.inputs:
                self.users[tensor].append(op)
        self.in_backward = set(segment.backward)
        # The runtime hands over each weight already cast, so here the cast is no more than a view.
        self.itemsize = {tensor: compute_dtypes[path][1] for path, tensor in segment.weights.items()}
        self.bound_for = self._find_tails()
        self.derived = {*segment.weights.values(), *segment.streams}  # from more than the batch and constants
        self._source: dict[Tensor, Tensor] = {}
        for op in segment.ops:
            if self.derived.intersection(op.inputs):
                self.derived.update(op.outputs)
            if self._is_view(op):
                self._source[op.outputs[0]] = self.source(op.inputs[0])
        self.launches = self._fuse()
        self.residuals = self._find_lifetimes()
        # The kernels whose results a block's remat policy keeps.
        kernels = (op for op in segment.forward if op.kernel and segment.is_layer)
        self.kept = {op for op in kernels if self.residuals.intersection(op.outputs)}
        groups = ((op, op.kernel.groups) for op in segment.ops if op.kernel and op.kernel.groups)
        self.grouped_sizes = {(op.sizes[follower], op.sizes[leader]) for op, (follower, leader) in groups}

    def source(self, tensor: Tensor) -> Tensor:
        """The tensor of which this is a view."""
        return self._source.get(tensor, tensor)

    def _is_view(self, op: Op) -> bool:
        if op.primitive == "convert_element_type":
            return self.itemsize.get(self.source(op.inputs[0])) == op.outputs[0].itemsize
        return op.kind == "view"

    def _find_tails(self) -> dict[Tensor, str]:
        """Tensors on a linear way to one parameter's gradient, or to a loss or a layer's aux (""), and to nothing else.

        Partial sums can stay partial along it, so their reduction is the gradient's own.
        """
        tails = {tensor: path for path, tensor in self.segment.gradients.items()}
        tails |= dict.fromkeys(self.segment.loss, "")
        if self.segment.is_layer:
            tails |= dict.fromkeys(self.segment.side_loss + self.segment.aux, "")
        for op in reversed(self.segment.ops):
            is_scaling = op.primitive in ("mul", "div") and not all(tensor.shape for tensor in op.inputs)
            is_reshape = op.primitive in ("reduce_sum", "broadcast_in_dim") and _same_entries(op)
            if op.outputs[0] in tails and (op.kind == "view" or op.primitive in _LINEAR or is_scaling or is_reshape):
                for tensor in op.inputs:
                    if len(self.users[tensor]) == 1 and (tensor.shape or not op.outputs[0].shape):
                        tails[tensor] = tails[op.outputs[0]]
        return tails

    def _fuse(self) -> list[Launch]:
        ops = [op for op in self.segment.ops if op.outputs[0] not in self._source]
        stored = {self.source(tensor) for tensor in self.segment.streams}
        made_forward = {tensor for op in self.segment.forward for tensor in op.outputs}
        for op in ops:
            for tensor in map(self.source, op.inputs):
                if op.kind not in ("map", "reduce") or (op in self.in_backward and tensor in made_forward):
                    stored.add(tensor)
        fused: dict[Tensor, frozenset[Tensor]] = {}
        launches = []
        for op in ops:
            reads = frozenset().union(*(fused.get(t, [t]) for t in map(self.source, op.inputs) if t.shape))
            if op.kind == "map" and len(reads) <= _MAX_FUSED_INPUTS and not stored.intersection(op.outputs):
                fused.update(dict.fromkeys(op.outputs, reads))
            else:
                launches.append(Launch(op, reads, []))
        return launches

    def _find_lifetimes(self) -> set[Tensor]:
        """Fills in what each launch frees, and returns what the forward pass keeps for the backward."""
        last = {tensor: launch for launch in self.launches for tensor in (*launch.op.outputs, *launch.reads)}
        given = {*self.segment.weights.values(), *self.segment.batch, *self.segment.keys}
        for tensor, launch in last.items():
            if tensor not in given:
                launch.frees.append(tensor)
        early = {t for op in self.segment.forward for t in (*op.inputs, *op.outputs)} - given
        return {tensor for tensor, launch in last.items() if tensor in early and launch.op in self.in_backward}


def _same_entries(op: Op) -> bool:
    return math.prod(op.inputs[0].shape) == math.prod(op.outputs[0].shape)
