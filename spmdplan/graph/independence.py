"""Whether a batch can be cut along a dimension, and the parts' gradients added, with no change in the result.

It can if no operation mixes the dimension's entries or depends on their index, except for sums on the way to
the loss, after which all is linear. What is not shown to be so is taken to be coupled.
"""

import math
from dataclasses import dataclass

from spmdplan.graph.flatten import needed
from spmdplan.graph.ops import Op, Segment, Tensor

Factors = tuple[float, ...]  # a value as a combination of sums over the dimension: what multiplies each
_OFFSET = math.inf  # stands for a term that is no such sum, such as a regulariser


class Coupling(Exception):
    """Carries the reason."""


@dataclass(frozen=True)
class Scaling:
    """How a loss's sum and weight are made from sums over a dimension."""

    sum: Factors = ()
    weight: Factors = ()
    constant_weight: float | None = None

    @property
    def is_plain(self) -> bool:
        """Whether both are bare sums, which add up whatever the sizes of the parts."""
        return bool(self.sum and self.weight) and set(self.sum + self.weight) <= {1.0, -1.0}

    def is_like(self, doubled: "Scaling") -> bool:
        """Whether the loss at twice the size is the same weighted mean, and so the mean of its halves."""
        if self.constant_weight and doubled.constant_weight:
            growth = doubled.constant_weight / self.constant_weight / 2
            offset_allowed = doubled.constant_weight == self.constant_weight
        elif self.weight and doubled.weight and self.weight[0] and _OFFSET not in self.weight:
            growth, offset_allowed = doubled.weight[0] / self.weight[0], False
        else:
            return False
        mine, theirs = self.sum + self.weight, doubled.sum + doubled.weight
        return len(mine) == len(theirs) and all(
            offset_allowed if a == _OFFSET else math.isclose(a * growth, b, rel_tol=1e-6) for a, b in zip(mine, theirs)
        )


def scaling_of(segment: Segment, name: str) -> Scaling:
    """Raises `Coupling` where the segment's forward pass ties the entries of `name` together."""
    results = segment.loss or segment.streams[:1]
    made = {*segment.batch, *segment.keys, *segment.streams}
    entries = min(size for t in segment.batch for own, size in zip(t.names, t.shape) if own == name)
    sums: dict[Tensor, Factors] = {}
    for op in needed(segment.forward, results):
        _check_apart(op, name, entries)
        if any(name in tensor.names and tensor not in made for tensor in op.inputs):
            raise Coupling(f"a parameter or constant has an entry for each of {name}")
        made.update(op.outputs)
        if sums.keys() & op.inputs:
            sums[op.outputs[0]] = _carried(op, sums, name)
        elif name in op.names.values():
            for output in op.outputs:
                if name not in output.names:
                    if op.primitive not in ("reduce_sum", "dot_general") and not op.kernel:
                        raise Coupling(f"{op.primitive} reduces over {name}")
                    sums[output] = (1.0,)
    if not segment.loss:
        return Scaling()
    total, weight = segment.loss
    return Scaling(sums.get(total, (_OFFSET,)), sums.get(weight, ()), weight.value)


def _check_apart(op: Op, name: str, entries: int) -> None:
    labels = [label for label, own in op.names.items() if own == name]
    if name in op.unsplittable() or len(labels) > 1:
        raise Coupling(f"{op.primitive} mixes the entries of {name}")
    if op.positional.intersection(labels):
        raise Coupling(f"{op.primitive} depends on the index along {name}")
    # Rows may be merged with what follows them and parted again, but never be cut into groups of rows.
    if any(own == name and size % entries for t in op.outputs for own, size in zip(t.names, t.shape)):
        raise Coupling(f"{op.primitive} groups the entries of {name}")


def _carried(op: Op, sums: dict[Tensor, Factors], name: str) -> Factors:
    """The factors after an operation that takes a sum over the dimension."""
    if all(name not in output.names for output in op.outputs):
        first, last = op.inputs[0], op.inputs[-1]
        if op.primitive in ("add", "add_any", "sub"):
            return tuple(f for tensor in op.inputs for f in sums.get(tensor, () if tensor.value == 0 else (_OFFSET,)))
        if op.primitive == "mul" and (constant := first.value or last.value):
            return tuple(f if f == _OFFSET else f * constant for f in sums[last if first.value else first])
        if op.primitive == "div" and last.value:
            return tuple(f if f == _OFFSET else f / last.value for f in sums[first])
        is_cast = op.primitive == "convert_element_type" and "float" in op.outputs[0].dtype
        if is_cast or op.primitive in ("neg", "reduce_sum") or (op.kind == "view" and len(op.inputs) == 1):
            return sums[first]
    raise Coupling(f"a sum over {name} feeds {op.primitive}")
