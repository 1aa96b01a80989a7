"""What the planner needs to know of a model's experts."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spmdplan.graph.ops import Op, Segment
from spmdplan.layout.axes import EXPERTS

# These do the same to a device's own experts as to all of them, and do not hold their number.
_BY_ENTRY = ("convert_element_type", "copy", "copy_p", "name", "stop_gradient", "add_any")


class ExpertUse(NamedTuple):
    counts: tuple[int, ...]  # of the experts, in each call of the fused operation; none if the model has no such call
    refusal: str | None  # why no axis may share them out
    idle_parameters: int  # those of the experts that a token does not choose

    @property
    def most_devices(self) -> int:
        """Beyond this many, some devices would have no expert in any layer."""
        return 1 if self.refusal else max(self.counts)


def expert_use(segments: Sequence[Segment], runs: Sequence[int]) -> ExpertUse:
    """`runs` says how many layers each segment stands for."""
    calls = [(op, count) for segment, count in zip(segments, runs) for op in segment.forward if _shares_out(op)]
    if not calls:
        return ExpertUse((), "the model has no spmdplan.nn.Experts", 0)
    others = (op for segment in segments for op in segment.ops if not _shares_out(op) and _touches_experts(op))
    refusal = None
    if other := next((op for op in others if op.primitive not in _BY_ENTRY), None):
        refusal = f"the model's {other.primitive} needs all the experts' weights, outside spmdplan.nn.Experts"
    counts, idle = [], 0
    for op, count in calls:
        assert op.kernel and op.kernel.shares_out
        letter, chosen = op.kernel.shares_out
        counts.append(op.sizes[letter])
        idle += count * op.count * sum(_sizes_of_one(op, letter)) * (op.sizes[letter] - op.sizes[chosen])
    return ExpertUse(tuple(counts), refusal, idle)


def _shares_out(op: Op) -> bool:
    return bool(op.kernel and op.kernel.shares_out)


def _touches_experts(op: Op) -> bool:
    return any(EXPERTS in tensor.names for tensor in op.inputs + op.outputs)


def _sizes_of_one(op: Op, letter: str) -> Iterator[int]:
    """Of each matrix of one expert."""
    return (math.prod(t.shape) // op.sizes[letter] for t, labels in zip(op.inputs, op.labels) if letter in labels)
