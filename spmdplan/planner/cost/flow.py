"""What no layout changes about a segment: which tensors reach memory, how long they live, and who needs them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from spmdplan.graph.ops import Op, Segment, Tensor
from spmdplan.layout.axes import EXPERTS

_MAX_FUSED_INPUTS = 4
SLICES = ("slice_of_stack", "dynamic_slice")
_CHEAP = ("add", "sub", "mul", "neg")
_LINEAR = {"add_any", "neg", "convert_element_type", "stack_of_slices", "carry", "pad", "concatenate"}


@dataclass(frozen=True)
class Launch:
    """An operation that runs as a kernel of its own, with the maps before it fused in."""

    op: Op
    reads: frozenset[Tensor]
    frees: list[Tensor]

    @property
    def overwritten(self) -> list[Tensor]:
        """An update of a few entries is made in place, if nothing reads the array afterwards."""
        is_update = self.op.primitive.startswith("scatter") or self.op.primitive == "dynamic_update_slice"
        return [tensor for tensor in self.op.inputs[:1] if is_update and tensor in self.frees]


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
        self.keeps_attention = any(op.kernel and op.kernel.attention for op in self.kept)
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
        # Where experts' matrices are computed from parameters, a replica takes its own gradient of them back to those.
        made = (tensor for op in self.segment.backward if op.kernel and op.kernel.shares_out for tensor in op.outputs)
        return dict.fromkeys((tensor for tensor in made if EXPERTS in tensor.names), "") | tails

    def _fuse(self) -> list[Launch]:
        ops = [op for op in self.segment.ops if op.outputs[0] not in self._source]
        stored = {self.source(tensor) for tensor in self.segment.streams}
        made_forward = {tensor for op in self.segment.forward for tensor in op.outputs}
        kept = set[Tensor]()  # for the backward pass
        for op in ops:
            for tensor in map(self.source, op.inputs):
                if op.kind not in ("map", "reduce"):
                    stored.add(tensor)
                if op in self.in_backward and tensor in made_forward:
                    kept.add(tensor)
        stored |= kept - self._made_again(kept)
        fused: dict[Tensor, frozenset[Tensor]] = {}
        launches = []
        for op in ops:
            reads = frozenset().union(*(fused.get(t, [t]) for t in map(self.source, op.inputs) if t.shape))
            # A slice in a loop stands alone, or what it fused into would be charged for its whole array in each round.
            fuses = op.kind == "map" and not (op.count > 1 and op.primitive in SLICES)
            if fuses and len(reads) <= _MAX_FUSED_INPUTS and not stored.intersection(op.outputs):
                fused.update(dict.fromkeys(op.outputs, reads))
            else:
                launches.append(Launch(op, reads, []))
        return launches

    def _made_again(self, kept: set[Tensor]) -> set[Tensor]:
        """Outside a layer, both passes are one program, so the compiler redoes cheap work on what is kept anyway."""
        cheap = (op for op in self.segment.forward if op.primitive in _CHEAP and not self.segment.is_layer)
        return {op.outputs[0] for op in cheap if kept.issuperset(self.source(t) for t in op.inputs if t.shape)}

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
