"""Derives a segment's collectives: contracting a split dimension reduces, and a change of split moves data."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from spmdplan.graph.ops import Labels, Op, Tensor
from spmdplan.layout.rules import (
    Axes,
    AxisSizes,
    Names,
    Rules,
    Spec,
    axes_of,
    ceil_div,
    local_shape,
    ways,
    wire_spec,
)
from spmdplan.nn.declared import Work
from spmdplan.planner.flow import Flow
from spmdplan.planner.rules import in_step

# Within a segment dp, fsdp and the microbatches all do one thing: they leave a device fewer rows.
ROW_PARTS = "rows"


class Collective(NamedTuple):
    kind: str
    axes: Axes
    dtype: str
    bytes: int  # on one device: the larger of what goes in and what comes out
    count: int  # type: ignore[assignment]  # it hides tuple.count, and is the document's name
    why: str


class PartialGradient(NamedTuple):
    """A term of a parameter's gradient that still has to be added up over devices."""

    path: str
    axes: Axes
    dtype: str
    itemsize: int
    elements: int  # on one device
    count: int  # type: ignore[assignment]  # how often an inner loop makes such a term


@dataclass
class Derivation:
    """One segment under one set of rules."""

    flow: Flow
    rules: Rules
    sizes: AxisSizes
    collectives: list[Collective] = field(default_factory=list)
    gradients: list[PartialGradient] = field(default_factory=list)
    label_sizes: dict[Op, dict[Hashable, int]] = field(default_factory=dict)  # on one device
    work: dict[Op, Work] = field(default_factory=dict)
    extra_bytes: dict[Op, int] = field(default_factory=dict)  # gathered inputs, and outputs not yet scattered

    def __post_init__(self) -> None:
        self._specs: dict[Names, Spec] = {}
        self._bytes: dict[Tensor, int] = {}
        self._pending: dict[Tensor, tuple[Op, Spec, Axes]] = {}
        self._moved: set[tuple[Tensor, Spec, bool]] = set()
        for op in self.flow.segment.ops:
            self._visit(op)

    def spec(self, names: Names) -> Spec:
        if names not in self._specs:
            self._specs[names] = self.rules.spec(names)
        return self._specs[names]

    def bytes(self, tensor: Tensor) -> int:
        """What a device holds of a tensor between operations."""
        if tensor not in self._bytes:
            self._bytes[tensor] = self._bytes_as(tensor, self.spec(tensor.names))
        return self._bytes[tensor]

    def _bytes_as(self, tensor: Tensor, spec: Spec) -> int:
        return math.prod(local_shape(tensor.shape, spec, self.sizes)) * self.flow.itemsize.get(tensor, tensor.itemsize)

    def _visit(self, op: Op) -> None:
        if op.is_uniform and not self._pending:
            return
        split = self._split(op)
        specs = [_spec_of(tensor, labels, split) for tensor, labels in op.labelled()]
        if op.kind in ("matmul", "kernel"):
            self.label_sizes[op] = {
                k: ceil_div(size, ways(split.get(k, ()), self.sizes)) for k, size in op.sizes.items()
            }

        # Partial sums that are split alike are added before they are reduced.
        waiting = [self._pending.pop(tensor) for tensor in op.inputs if tensor in self._pending]
        if len(waiting) == 2 and waiting[0][1:] == waiting[1][1:]:
            self._produce(op.outputs[0], *waiting[0])
            return
        for state in waiting:
            self._reduce(op.outputs[0], *state)

        is_exchanged = op.kernel and self.sizes["cp"] > 1 and self.flow.kept
        for tensor, spec in list(zip(op.inputs, specs))[op.kernel.transposes if op.kernel and is_exchanged else 0 :]:
            self._move(op, tensor, self.spec(tensor.names), spec)
        used = tuple(dict.fromkeys(axis for axes in split.values() for axis in axes))
        if op.kernel:
            self._kernel(op, split)
            if op.kernel.transposes and self.sizes["tp"] > 1 and "tp" not in used:  # JAX sums over idle axes too
                used += ("tp",)
        for tensor, spec in zip(op.outputs, specs[len(op.inputs) :]):
            partial = () if op.kind in ("view", "map") else tuple(axis for axis in used if axis not in axes_of(spec))
            self._produce(tensor, op, spec, partial)

    def _split(self, op: Op) -> dict[Hashable, Axes]:
        """The mesh axes on each label while the operation runs."""
        kernel = op.kernel
        follower, leader = kernel.groups if kernel and kernel.groups else (None, None)
        labels = [label for label in op.names if label not in op.whole and label != follower]
        split = dict(zip(labels, self.spec(tuple(op.names[label] for label in labels))))
        if kernel and kernel.spans in split:
            split[kernel.spans] = tuple(axis for axis in split[kernel.spans] if axis == "cp")
        if leader in split and in_step(op.sizes[follower], op.sizes[leader], ways(split[leader], self.sizes)):
            split[follower] = split[leader]
        return split

    def _kernel(self, op: Op, split: dict[Hashable, Axes]) -> None:
        assert op.kernel is not None
        work = self.work[op] = op.kernel.work(self.label_sizes[op], self.sizes["cp"])
        if axes := split.get(op.kernel.normalises):
            count, size = work.statistics
            self._add(
                op,
                "all-reduce",
                axes,
                "float32",
                size,
                f"softmax statistics over {op.names[op.kernel.normalises]}",
                count,
            )
        for size in work.exchanged + work.exchanged_again * (op in self.flow.kept):
            self._add(
                op,
                "all-to-all",
                ("cp",),
                op.inputs[0].dtype,
                size,
                f"{op.kernel.name} trades length for heads",
            )

    def _produce(self, tensor: Tensor, op: Op, spec: Spec, partial: Axes) -> None:
        users = self.flow.users[tensor]
        if not partial:
            self._move(op, tensor, spec, self.spec(tensor.names))
        elif tensor in self.flow.bound_for:
            if path := self.flow.bound_for[tensor]:
                elements = self._bytes_as(tensor, spec) // tensor.itemsize
                self.gradients.append(PartialGradient(path, partial, tensor.dtype, tensor.itemsize, elements, op.count))
        elif len(users) == 1 and users[0].primitive in ("add", "add_any") and users[0].is_uniform:
            self._pending[tensor] = op, spec, partial
        else:
            self._reduce(tensor, op, spec, partial)

    def _reduce(self, tensor: Tensor, op: Op, spec: Spec, partial: Axes) -> None:
        why = f"sums {_shown(tensor)} after {op.title}"
        resting = self.spec(tensor.names)
        target = wire_spec(resting, self.sizes) if "pp" in partial and "tp" in partial else resting
        if scattered := tuple(axis for axis in partial if axis in axes_of(target)):
            self._add(op, "reduce-scatter", scattered, tensor.dtype, self._bytes_as(tensor, spec), why)
            self.extra_bytes[op] = self.extra_bytes.get(op, 0) + self._bytes_as(tensor, spec)
            spec = tuple(own + tuple(axis for axis in axes if axis in scattered) for own, axes in zip(spec, target))
        if others := tuple(axis for axis in partial if axis not in scattered):
            self._add(op, "all-reduce", others, tensor.dtype, self._bytes_as(tensor, spec), why)
        self._move(op, tensor, spec, resting)

    def _move(self, op: Op, tensor: Tensor, have: Spec, want: Spec) -> None:
        if have == want:
            return
        lost = tuple(axis for own, wanted in zip(have, want) for axis in own if axis not in wanted)
        if tensor not in self.flow.derived:  # every device has its rows of the batch, and can make any constant
            lost = tuple(axis for axis in lost if axis == ROW_PARTS)
        if not lost:
            return
        is_exchange = set(lost) <= set(axes_of(want))
        size = self._bytes_as(tensor, have) * (1 if is_exchange else ways(lost, self.sizes))
        self.extra_bytes[op] = self.extra_bytes.get(op, 0) + size
        key = self.flow.source(tensor), want, op in self.flow.in_backward
        if key not in self._moved:
            self._moved.add(key)
            why = f"{op.title} needs {_shown(tensor)} {'split otherwise' if is_exchange else 'whole'}"
            self._add(op, "all-to-all" if is_exchange else "all-gather", lost, tensor.dtype, size, why)

    def _add(self, op: Op, kind: str, axes: Axes, dtype: str, size: int, why: str, count: int = 1) -> None:
        where = f"{self.flow.segment.name}, {'backward' if op in self.flow.in_backward else 'forward'}"
        self.collectives.append(Collective(kind, axes, dtype, size, count * op.count, f"{where}: {why}"))


def _spec_of(tensor: Tensor, labels: Labels, split: dict[Hashable, Axes]) -> Spec:
    return tuple(split.get(label, ()) if size > 1 else () for label, size in zip(labels, tensor.shape))


def _shown(tensor: Tensor) -> str:
    return f"[{', '.join(name for name in tensor.names if name)}]"
