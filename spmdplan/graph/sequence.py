"""Finds the dimension along which a row's tokens lie, in a model that does not name it."""

from collections import Counter
from collections.abc import Sequence

from spmdplan.graph.ops import Op, Segment
from spmdplan.layout.axes import BATCH, LENGTH


def sequence_sizes(segments: Sequence[Segment]) -> dict[str, int]:
    """By logical name. An encoder and a decoder have one each.

    It is the dimension that is named `length`; or else one that attends to itself; or else that of ids that are looked up.
    """
    ops = [op for segment in segments for op in segment.forward]
    for find in (_named, _attending, _looked_up):
        if names := {name for op in ops for name in find(op)} - {BATCH}:
            sizes = ((name, size) for op in ops for t in op.outputs for name, size in zip(t.names, t.shape))
            return dict(sorted(((name, size) for name, size in sizes if name in names), key=lambda pair: -pair[1]))  # type: ignore[misc]
    return {}


def _named(op: Op) -> list[str]:
    return [LENGTH] if LENGTH in op.outputs[0].names else []


def _attending(op: Op) -> list[str]:
    """Scores have it twice, for each row."""
    if op.kernel and op.kernel.attention:
        return [name for name in op.inputs[0].names[1:2] if name]
    if op.primitive != "dot_general" or not all(BATCH in tensor.names for tensor in (*op.inputs, *op.outputs)):
        return []
    return [name for name, count in Counter(op.outputs[0].names).items() if name and count > 1]


def _looked_up(op: Op) -> list[str]:
    if op.primitive != "gather" or BATCH in op.inputs[0].names or BATCH not in op.inputs[1].names:
        return []
    return [name for name in op.inputs[1].names[:-1] if name]
