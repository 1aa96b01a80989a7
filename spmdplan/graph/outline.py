"""Whether the program of a part of the batch is the whole batch's program, on fewer entries.

A model is Python, so its trace at one size says nothing of another. Each trace is written as an outline: its
operations in order, forward and backward, with their wiring, parameters, shapes and constants. The whole batch's
outline is written as one of its k parts should have it, and the two must be equal.

- A dimension that is cut is k times smaller. One of size 1 is left out, as JAX itself leaves it out here and there.
- Each value is kept as a number, its factor, times an earlier result. Multiplying by a literal changes only the factor.
- A sum over the whole batch is k times the mean of the parts' sums, so its factor is multiplied by k.
- The gradient starts at 1 over the loss's weight. Where it is broadcast along a cut dimension, its factor is multiplied
  by k too: the parts' gradients will be averaged, so each must be k times as large.

Take `h.sum() / len(h)` on 8 rows, in 2 parts. The whole's loss has the factor 2 x 1/8 and a part's 1/4, and so have
their gradients of `h`. For `h.sum() / 8` they are 2 x 1/8 and 1/8, so that loss is not cut.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from spmdplan.graph.flatten import flatten, needed, tensor_of, without_barriers
from spmdplan.graph.independence import Coupling
from spmdplan.graph.linearity import flowing, rounds_coarsely
from spmdplan.graph.ops import Op, Segment, Tensor
from spmdplan.layout.rules import Shape
from spmdplan.model.tree import is_key
from spmdplan.passes.jaxprs import ELEMENTWISE, opened

Parts = Mapping[str, int]  # into how many each named dimension of the batch is cut

_ROUNDING = 1e-6  # between two factors, such as 3 x float32(1/24) and 1/8
_RANGE = 1e100  # beyond which a factor is handed on no further, so that none overflows

_RESHAPES = {"reshape", "squeeze"}
# With no change in their dimensions or dtype, these do nothing.
_MAY_BE_IDLE = _RESHAPES | {
    "broadcast_in_dim", "convert_element_type", "copy", "copy_p", "name", "reduce_sum", "sharding_constraint",
    "stop_gradient", "tile", "transpose",
}  # fmt: skip
_ADDS = _MAY_BE_IDLE | {"add", "add_any", "sub", "neg"}
# Their labels say all that they do with dimensions, in place of the parameters that follow.
_BY_LABELS = ELEMENTWISE | {"broadcast_in_dim", "dot_general", "gather", "scatter-add", "scatter_add", "tile"}
_AXES = {"axes", "broadcast_dimensions", "dimension_numbers", "permutation", "reps"}
# Parameters that only repeat the result's shape and dtype, or that change no value.
_UNCOMPARED = {
    "avals", "indices_are_sorted", "kernel", "limit_indices", "new_sizes", "out_sharding", "shape", "sharding",
    "slice_sizes", "unique_indices", "weak_type",
}  # fmt: skip


class _Value(NamedTuple):
    source: object  # an argument, a constant, or a line of the outline
    factor: float = 1


class _Line(NamedTuple):
    subject: str  # what differs, if this line does
    exact: object
    factors: Sequence[float]


class _Array:
    """A constant that is compared by its contents, which are read only if the two are not one object."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Array):
            return False
        pair = self._array, other._array
        if pair[0] is pair[1] or any(isinstance(x, jax.core.Tracer) for x in pair):
            return pair[0] is pair[1]
        first, second = (
            np.asarray(jax.random.key_data(x) if isinstance(x, jax.Array) and is_key(x) else x) for x in pair
        )
        return first.shape == second.shape and first.tobytes() == second.tobytes()


def check_alike(whole: Segment, part: Segment, parts: Parts) -> None:
    """Raises `Coupling` unless the parts' losses, aux and gradients come together as the whole's.

    The whole must have passed `check_apart` for each name.
    """
    for mine, theirs in itertools.zip_longest(_outline(whole, parts), _outline(part, {})):
        if not (mine and theirs and mine.exact == theirs.exact and _are_close(mine.factors, theirs.factors)):
            subject = (mine or theirs).subject
            raise Coupling(subject.format(segment=f"the {whole.name}", size=f"the size of {' and '.join(parts)}"))


def _are_close(mine: Sequence[float], theirs: Sequence[float]) -> bool:
    return len(mine) == len(theirs) and all(math.isclose(*pair, rel_tol=_ROUNDING) for pair in zip(mine, theirs))


def _outline(segment: Segment, parts: Parts) -> Iterator[_Line]:
    arguments = [*segment.weights.items(), *enumerate(segment.batch + segment.keys + segment.streams)]
    writer = _Writer(arguments, parts, flowing(segment))
    aux = "a block's metric or side loss" if segment.is_layer else "the loss's aux"
    yield from writer.lines(segment.forward)
    weight = (writer.value(segment.loss[1]).factor or 1) if segment.loss else 1
    yield writer.results("the loss is not seen to be a mean", segment.loss, 1 / weight)
    yield writer.results(f"{aux} is not seen to be a mean", segment.aux)
    yield writer.results("a side loss is not seen to be a mean", segment.side_loss)
    for index, seed in enumerate(segment.seeds):
        writer.values[seed] = _Value(("seed", index), 1 / weight)
    yield from writer.lines(segment.backward)
    yield writer.results("{segment} computes with {size}", segment.streams)
    yield _Line("a gradient depends on {size}", list(segment.gradients), ())
    yield writer.results("a gradient depends on {size}", segment.gradients.values())


class _Writer:
    """Turns operations into lines, and remembers the value of each tensor."""

    def __init__(self, arguments: Sequence[tuple[object, Tensor]], parts: Parts, gradients: set[Tensor]) -> None:
        self.values = {tensor: _Value(("argument", name)) for name, tensor in reversed(arguments)}
        self._parts, self._gradients, self._numbers = parts, gradients, itertools.count()

    def value(self, tensor: Tensor) -> _Value:
        if tensor.value is None:
            return self.values[tensor] if tensor.constant is None else _Value(_Array(tensor.constant))
        if tensor.value == 0 or ("float" in tensor.dtype and 1 / _RANGE < abs(tensor.value) < _RANGE):
            return _Value("one", tensor.value)
        return _Value(repr(tensor.value))

    def results(self, subject: str, tensors: Iterable[Tensor], scale: float = 1) -> _Line:
        values = [(self.value(tensor), self._shape(tensor), tensor.dtype) for tensor in tensors]
        exact = [(value.source, *rest) for value, *rest in values]
        return _Line(subject, exact, [value.factor * scale for value, *_ in values])

    def lines(self, ops: Iterable[Op]) -> Iterator[_Line]:
        for op in without_barriers(ops):
            if op.outputs[0].value is not None:  # it passes a literal on, which is seen where it is used
                continue
            names, inputs = set(op.names.values()), list(map(self.value, op.inputs))
            spread = (self._growth(names, t) if t in self._gradients else 1 for t in op.inputs)
            factors = [value.factor * growth for value, growth in zip(inputs, spread)]
            is_backward, dimensions = bool(self._gradients.intersection(op.inputs)), self._dimensions(op)
            if _is_idle(op, dimensions):
                sources, factor = [inputs[0].source], factors[0]
            else:
                factor, relative = _handed_on(op, factors)
                sources = [next(self._numbers) for _ in op.outputs]
                dtypes = [tensor.dtype for tensor in op.outputs]
                exact = op.title, op.count, [value.source for value in inputs], dimensions, dtypes, _params(op)
                subject = "a gradient depends on {size}" if is_backward else "{segment} computes with {size}"
                yield _Line(f"{subject}, at {op.title}", exact, relative)
            for tensor, source in zip(op.outputs, sources):
                self.values[tensor] = _Value(source, factor * (1 if is_backward else self._growth(names, tensor)))

    def _growth(self, names: set[str], tensor: Tensor) -> int:
        """The number of parts along those of an operation's dimensions that the tensor lacks."""
        return math.prod(count for name, count in self._parts.items() if name in names and name not in tensor.names)

    def _shape(self, tensor: Tensor) -> Shape:
        names = itertools.chain(tensor.names, itertools.repeat(None))
        return tuple(size // self._parts.get(name or "", 1) for size, name in zip(tensor.shape, names))

    def _dimensions(self, op: Op) -> list[object]:
        """Of each input and output. Labels are numbered as they come, so that those left out do not show."""
        shapes = list(map(self._shape, op.inputs + op.outputs))
        if _is_reshape(op):
            return [[size for size in shape if size != 1] for shape in shapes]
        if not _is_labelled(op):
            return list(shapes)
        numbers: dict[Hashable, int] = {None: -1}
        return [
            [(numbers.setdefault(label, len(numbers)), size) for label, size in zip(labels, shape) if size != 1]
            for labels, shape in zip(op.labels, shapes)
        ]


def _handed_on(op: Op, factors: list[float]) -> tuple[float, list[float]]:
    """From the inputs' factors: the result's, and what is left of theirs in the operation itself."""
    left: list[float]
    if op.primitive == "mul":
        factor, left = math.prod(factors), []
    elif op.primitive == "div" and factors[1]:
        factor, left = factors[0] / factors[1], []
    elif op.primitive in _ADDS:
        factor = next(filter(None, factors), 0)
        left = [own / (factor or 1) for own in factors]
    else:
        return 1, factors
    is_in_range = factor == 0 or 1 / _RANGE < abs(factor) < _RANGE
    return (factor, left) if is_in_range and not rounds_coarsely(op) else (1, factors)


def _is_reshape(op: Op) -> bool:
    return op.primitive == "squeeze" or (op.primitive == "reshape" and op.params["dimensions"] is None)


def _is_labelled(op: Op) -> bool:
    return op.primitive in _BY_LABELS or (op.kind in ("view", "reduce", "kernel") and op.primitive not in _RESHAPES)


def _is_idle(op: Op, dimensions: list[object]) -> bool:
    is_plain = op.primitive in _MAY_BE_IDLE and (_is_reshape(op) or _is_labelled(op))
    return is_plain and dimensions[0] == dimensions[-1] and op.inputs[0].dtype == op.outputs[0].dtype


def _params(op: Op) -> dict[str, object]:
    if _is_reshape(op):
        return {}
    skipped = _UNCOMPARED | _AXES if _is_labelled(op) else _UNCOMPARED
    params = {key: _comparable(value) for key, value in op.params.items() if key not in skipped or not op.understood}
    if op.primitive in ("gather", "scatter-add", "scatter_add"):
        params["indexed"] = op.params["dimension_numbers"][2]
    return params


def _comparable(param: Any) -> object:
    """A program, such as a `while` loop's body, is compared by an outline of its own."""
    if isinstance(param, tuple | list):
        return list(map(_comparable, param))
    if isinstance(param, np.ndarray | np.generic | jax.Array | float):
        return _Array(param)
    if not hasattr(param, "eqns"):
        return param
    ops: list[Op] = []
    inputs = [tensor_of(var.aval) for var in opened(param).invars]
    outputs = flatten(param, inputs, ops)
    writer = _Writer(list(enumerate(inputs)), {}, set())
    return [*writer.lines(needed(ops, outputs)), writer.results("", outputs)]
