"""Derives a segment's collectives: contracting a split dimension reduces, and a change of split moves data.

It follows which axes split what, and not their sizes, so one derivation serves every mesh with the same rules.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from spmdplan.graph.ops import Labels, Op, Tensor
from spmdplan.layout.axes import Axes
from spmdplan.layout.rules import AxisSizes, Names, Rules, Shape, Spec, axes_of, local_shape, ways, wire_spec
from spmdplan.ops.declared import Work
from spmdplan.planner.cost.flow import Flow
from spmdplan.planner.cost.rules import in_step

# Within a segment, the microbatches and the axes that split rows do one thing: leave a device fewer rows.
ROW_PARTS = "rows"
_CARRY_PARTIAL_SUMS = ("add", "add_any", "convert_element_type")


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


class Piece(NamedTuple):
    """What one device holds of a tensor."""

    shape: Shape
    spec: Spec
    itemsize: int
    gathered: Axes = ()  # over these, it holds every device's piece

    def bytes(self, sizes: AxisSizes) -> int:
        return math.prod(local_shape(self.shape, self.spec, sizes)) * self.itemsize * ways(self.gathered, sizes)


def likeness(flow: Flow, sizes: AxisSizes) -> tuple[bool, ...]:
    """All that a derivation reads from the sizes. Meshes that agree in this can share one."""
    splits = sizes["tp"], sizes["pp"], sizes["tp"] * sizes["pp"]
    return sizes["tp"] > 1, sizes["cp"] > 1, *(in_step(*pair, n) for pair in flow.grouped_sizes for n in splits)


@dataclass
class Derivation:
    """One segment under one set of rules."""

    flow: Flow
    rules: Rules
    sizes: AxisSizes
    # Each of the first two still lacks its size, which is that of the piece beside it.
    collectives: list[tuple[Collective, Piece]] = field(default_factory=list)
    gradients: list[tuple[PartialGradient, Piece]] = field(default_factory=list)
    splits: dict[Op, dict[Hashable, Axes]] = field(default_factory=dict)  # of each matmul's and kernel's labels
    extra: dict[Op, list[Piece]] = field(default_factory=dict)  # gathered inputs, and outputs not yet scattered

    def __post_init__(self) -> None:
        self._specs: dict[Names, Spec] = {}
        self._pending: dict[Tensor, tuple[Op, Spec, Axes]] = {}
        self._moved: set[tuple[Tensor, Spec, bool]] = set()
        for op in self.flow.segment.forward:
            self._visit(op)
        self.forward_count = len(self.collectives)  # those of the forward pass come first
        for op in self.flow.segment.backward:
            self._visit(op)

    def spec(self, names: Names) -> Spec:
        if names not in self._specs:
            self._specs[names] = self.rules.spec(names)
        return self._specs[names]

    def piece(self, tensor: Tensor, spec: Spec | None = None) -> Piece:
        """By default, as the tensor rests between operations."""
        own = self.spec(tensor.names) if spec is None else spec
        return Piece(tensor.shape, own, self.flow.itemsize.get(tensor, tensor.itemsize))

    def kernel_collectives(self, op: Op, work: Work) -> Iterator[Collective]:
        """The collectives that a kernel runs by itself, whose sizes only the kernel knows."""
        assert op.kernel is not None
        if axes := self.splits[op].get(op.kernel.normalises):
            (count, size), why = work.statistics, f"{op.kernel.name} statistics over {op.names[op.kernel.normalises]}"
            yield Collective("all-reduce", axes, "float32", size, count * op.count, self._placed(op, why))
        for dtype, size in work.shared_out if op.kernel.shares_out else ():
            why = self._placed(op, "trades tokens with the devices that hold their experts")
            yield Collective("all-to-all", self.sharing_out(op), dtype, size, op.count, why)
        if work.gathered:
            why = self._placed(op, f"{op.kernel.name} needs the whole row's positions")
            yield Collective("all-gather", ("cp",), "int32", work.gathered, op.count, why)
        for size in work.exchanged + work.exchanged_again if op in self.flow.kept else work.exchanged:
            why = self._placed(op, f"{op.kernel.name} trades length for heads")
            yield Collective("all-to-all", ("cp",), op.inputs[0].dtype, size, op.count, why)

    def sharing_out(self, op: Op) -> Axes:
        """The axes over which a kernel's experts lie."""
        return self.splits[op].get(op.kernel.shares_out[0], ()) if op.kernel and op.kernel.shares_out else ()

    def _visit(self, op: Op) -> None:
        if op.is_uniform and not self._pending:
            return
        split = self._split(op)
        specs = [_spec_of(tensor, labels, split) for tensor, labels in op.labelled()]
        if op.kind in ("matmul", "kernel"):
            self.splits[op] = split

        # Partial sums that are split alike are added before they are reduced.
        waiting = [self._pending.pop(tensor) for tensor in op.inputs if tensor in self._pending]
        if waiting and waiting[0][1:] == waiting[-1][1:]:
            self._produce(op.outputs[0], *waiting[0])
            return
        for state in waiting:
            self._reduce(op.outputs[0], *state)

        # Under cp, a kept kernel's backward pass finds its forward inputs already exchanged.
        in_place = op.kernel.transposes if op.kernel and self.sizes["cp"] > 1 and self.flow.keeps_attention else 0
        for tensor, spec in list(zip(op.inputs, specs))[in_place:]:
            self._move(op, tensor, self.spec(tensor.names), spec)
        experts = op.kernel.shares_out[0] if op.kernel and op.kernel.shares_out else None
        used = tuple(dict.fromkeys(axis for label, axes in split.items() if label != experts for axis in axes))
        if op.kernel and op.kernel.transposes and self.sizes["tp"] > 1 and "tp" not in used:
            used += ("tp",)  # JAX sums over idle axes too
        for tensor, spec in zip(op.outputs, specs[len(op.inputs) :]):
            partial = () if op.kind in ("view", "map") else tuple(axis for axis in used if axis not in axes_of(spec))
            self._produce(tensor, op, spec, partial)

    def _split(self, op: Op) -> dict[Hashable, Axes]:
        """The mesh axes on each label while the operation runs."""
        kernel = op.kernel
        follower, leader = kernel.groups if kernel and kernel.groups else (None, None)
        experts = kernel.shares_out[0] if kernel and kernel.shares_out else None
        labels = [label for label in op.names if label not in op.whole and label not in (follower, experts)]
        split = dict(zip(labels, self.spec(tuple(op.names[label] for label in labels))))
        if experts in op.names:
            [split[experts]] = self.spec((op.names[experts],))
        if kernel and kernel.spans in split:
            split[kernel.spans] = tuple(axis for axis in split[kernel.spans] if axis == "cp")
        if leader in split and in_step(op.sizes[follower], op.sizes[leader], ways(split[leader], self.sizes)):
            split[follower] = split[leader]
        return split

    def _produce(self, tensor: Tensor, op: Op, spec: Spec, partial: Axes) -> None:
        users = self.flow.users[tensor]
        if not partial:
            self._move(op, tensor, spec, self.spec(tensor.names))
        elif tensor in self.flow.bound_for:
            if path := self.flow.bound_for[tensor]:
                term = PartialGradient(path, partial, tensor.dtype, tensor.itemsize, 0, op.count)
                self.gradients.append((term, self.piece(tensor, spec)))
        elif len(users) == 1 and users[0].primitive in _CARRY_PARTIAL_SUMS and users[0].is_uniform:
            self._pending[tensor] = op, spec, partial
        else:
            self._reduce(tensor, op, spec, partial)

    def _reduce(self, tensor: Tensor, op: Op, spec: Spec, partial: Axes) -> None:
        why = f"sums {_shown(tensor)} after {op.title}"
        resting = self.spec(tensor.names)
        tensor = next((made for made in op.outputs if made.names == tensor.names), tensor)  # in the dtype it was made
        target = wire_spec(resting, self.sizes) if op.kernel and "pp" in partial and "tp" in partial else resting
        if scattered := tuple(axis for axis in partial if axis in axes_of(target)):
            self._add(op, "reduce-scatter", scattered, tensor.dtype, self.piece(tensor, spec), why)
            self.extra.setdefault(op, []).append(self.piece(tensor, spec))
            spec = tuple(own + tuple(axis for axis in axes if axis in scattered) for own, axes in zip(spec, target))
        if others := tuple(axis for axis in partial if axis not in scattered):
            self._add(op, "all-reduce", others, tensor.dtype, self.piece(tensor, spec), why)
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
        piece = self.piece(tensor, have)._replace(gathered=() if is_exchange else lost)
        self.extra.setdefault(op, []).append(piece)
        key = self.flow.source(tensor), want, op in self.flow.in_backward
        if key not in self._moved:
            self._moved.add(key)
            why = f"{op.title} needs {_shown(tensor)} {'split otherwise' if is_exchange else 'whole'}"
            self._add(op, "all-to-all" if is_exchange else "all-gather", lost, tensor.dtype, piece, why)

    def _add(self, op: Op, kind: str, axes: Axes, dtype: str, piece: Piece, why: str) -> None:
        self.collectives.append((Collective(kind, axes, dtype, 0, op.count, self._placed(op, why)), piece))

    def _placed(self, op: Op, why: str) -> str:
        return f"{self.flow.segment.name}, {'backward' if op in self.flow.in_backward else 'forward'}: {why}"


def _spec_of(tensor: Tensor, labels: Labels, split: dict[Hashable, Axes]) -> Spec:
    return tuple(split.get(label, ()) if size > 1 else () for label, size in zip(labels, tensor.shape))


def _shown(tensor: Tensor) -> str:
    return f"[{', '.join(name for name in tensor.names if name)}]"
