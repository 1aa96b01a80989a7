"""A traced program as flat lists of operations, each of which relates its tensors' dimensions as einsum does."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from spmdplan.layout.rules import Names, Shape
from spmdplan.ops.declared import Kernel

Labels = tuple[Hashable | None, ...]

# A view moves no data. A map fuses into its neighbours. A move stands alone, and is bound by memory.
Kind = Literal["view", "map", "reduce", "move", "matmul", "kernel"]


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: str
    itemsize: int
    names: Names = ()  # filled in by completion; a dimension of size 1 has none
    value: float | None = None  # of a literal
    constant: Any = None  # the array, if it is one that the program holds
    is_mutable: bool = False  # a `jax.Ref`, whose contents depend on writes that no result shows


@dataclass(eq=False)
class Op:
    """Dimensions with one label are split alike. A label that an output lacks is reduced over.

    A dimension with no label, or one in `whole`, cannot be split while the operation runs.
    """

    primitive: str
    kind: Kind
    inputs: list[Tensor]
    outputs: list[Tensor]
    labels: list[Labels]  # for each input, then each output
    whole: frozenset[Hashable] = frozenset()
    positional: frozenset[Hashable] = frozenset()  # labels along which the result depends on the index itself
    count: int = 1  # how often the loops around it run it
    window: int = 1  # a convolution's positions for each output
    kernel: Kernel | None = None
    mark: str = ""  # the text of a `checkpoint_name`
    understood: bool = True
    params: Mapping[str, Any] = field(default_factory=dict)  # the primitive's own

    @property
    def title(self) -> str:
        return self.kernel.name if self.kernel else self.primitive

    def labelled(self) -> Iterator[tuple[Tensor, Labels]]:
        return zip(self.inputs + self.outputs, self.labels)

    @cached_property
    def names(self) -> dict[Hashable, str]:
        """The logical name of each label."""
        pairs = (pair for tensor, labels in self.labelled() for pair in zip(labels, tensor.names))
        return {label: name for label, name in pairs if label is not None and name is not None}

    @cached_property
    def sizes(self) -> dict[Hashable, int]:
        return {label: size for tensor, labels in self.labelled() for label, size in zip(labels, tensor.shape)}

    @cached_property
    def matmul_sides(self) -> list[tuple[set[Hashable], int]]:
        """The labels of its count, m, n and k, each with a factor. A convolution's positions belong to m."""
        left, right, out = (set(labels) - {None} for labels in self.labels)
        positions = math.prod(n for n, label in zip(self.outputs[0].shape, self.labels[2]) if label is None)
        return [(left & right & out, 1), (out - right, max(1, positions)), (right - left, 1), (left - out, self.window)]

    @cached_property
    def is_uniform(self) -> bool:
        """Whether it works entry by entry on scalars and tensors of one shape, so that it can need no collective."""
        shapes = {(tensor.names, labels) for tensor, labels in self.labelled() if tensor.shape}
        return self.kind in ("view", "map") and len(shapes) <= 1 and not self.unsplittable()

    def unsplittable(self) -> set[str]:
        """The names of the dimensions that it needs whole."""
        pairs = (pair for tensor, labels in self.labelled() for pair in zip(labels, tensor.names))
        return {name for label, name in pairs if name and (label is None or label in self.whole)}


class Crossing(NamedTuple):
    """The stream where it crosses between two segments, with a tensor for each of its leaves."""

    values: list[Tensor]
    gradients: list[Tensor]


@dataclass(eq=False)
class Segment:
    """A part of the loss with its backward pass: the entry, one layer of a stack, or the exit."""

    name: str  # for people
    is_layer: bool
    forward: list[Op]
    backward: list[Op]
    weights: dict[str, Tensor]  # those that it reads or gives a gradient; of a stack, one layer's
    gradients: dict[str, Tensor]
    batch: list[Tensor]
    keys: list[Tensor]  # with all else that it is given
    draws: list[Tensor]  # those of the keys that differ from step to step
    taken: Crossing  # the stream that the part before it made
    handed: Crossing  # the stream that it hands on
    seeds: list[Tensor]  # the gradients from which its backward pass starts: the stream's, and any loss's
    loss: list[Tensor]  # the exit's sum and weight
    side_loss: list[Tensor]  # a layer's, if it has one
    aux: list[Tensor]

    @property
    def ops(self) -> list[Op]:
        return self.forward + self.backward

    @cached_property
    def has_experts(self) -> bool:
        return any(op.kernel and op.kernel.shares_out for op in self.forward)

    def is_from_one_matmul(self, path: str) -> bool:
        """Whether a weight's gradient is the float32 result of one matmul, as it is or seen through views."""
        tensor = self.gradients[path]
        for op in reversed(self.backward):
            if tensor in op.outputs:
                if op.kind != "view":
                    return op.primitive == "dot_general" and op.count == 1 and tensor.dtype == "float32"
                tensor = op.inputs[0]
        return False

    @property
    def streams(self) -> list[Tensor]:
        """All that it takes from its neighbours and hands to them, forward and backward."""
        return [*self.handed.values, *self.handed.gradients, *self.taken.values, *self.taken.gradients]
