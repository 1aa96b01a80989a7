"""Finds the dimension along which a row's tokens lie, in a model that does not name it."""

from collections.abc import Sequence

from spmdplan.graph.ops import Op, Segment, Tensor
from spmdplan.layout.axes import BATCH, LENGTH

Dimensions = list[tuple[str | None, int]]  # each with its name and size


def sequence_sizes(segments: Sequence[Segment]) -> dict[str, int]:
    """By logical name. An encoder and a decoder have one each.

    It is the dimension that attends to itself, or else one named `length`, or else that of the ids that are looked up.
    """
    ops = [op for segment in segments for op in segment.forward]
    for find in (_attending, _named, _looked_up):
        found = sorted((pair for op in ops for pair in find(op)), key=lambda pair: pair[1])
        if sizes := {name: size for name, size in found if name and name != BATCH}:
            return sizes
    return {}


def _attending(op: Op) -> Dimensions:
    """Each row's scores have it twice."""
    if op.kernel and op.kernel.attention:
        return _dimensions(op.inputs[0])[1:2]
    if op.primitive != "dot_general" or not all(BATCH in tensor.names for tensor in (*op.inputs, *op.outputs)):
        return []
    return [pair for pair in _dimensions(op.outputs[0]) if op.outputs[0].names.count(pair[0]) > 1]


def _named(op: Op) -> Dimensions:
    return [pair for pair in _dimensions(op.outputs[0]) if pair[0] == LENGTH]


def _looked_up(op: Op) -> Dimensions:
    if op.primitive != "gather" or BATCH in op.inputs[0].names or BATCH not in op.inputs[1].names:
        return []
    return _dimensions(op.inputs[1])[:-1]


def _dimensions(tensor: Tensor) -> Dimensions:
    return list(zip(tensor.names, tensor.shape))
