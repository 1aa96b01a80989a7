"""A model's experts: how many there are, how many are idle for each token, and whether an axis may share them out.

Under `ep` the model is called with only a device's own experts. So outside the fused operation nothing may mix the
experts, and the program must not depend on how many it is given.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from spmdplan.graph.flatten import without_barriers
from spmdplan.graph.independence import Coupling
from spmdplan.graph.ops import Op, Segment
from spmdplan.graph.outline import check_alike
from spmdplan.layout.axes import BATCH, EXPERTS


class ExpertUse(NamedTuple):
    counts: tuple[int, ...]  # of the experts, in each call of the fused operation; none if the model has no such call
    paths: frozenset[str]  # the parameters that have an entry for each expert
    idle_parameters: int  # those of the experts that a token does not choose


def expert_use(segments: Sequence[Segment], runs: Sequence[int]) -> ExpertUse:
    """`runs` says how many layers each segment stands for."""
    counts, idle = list[int](), dict[str, int]()
    for segment, layers in zip(segments, runs):
        calls = sorted(filter(None, map(_experts_and_choices, segment.forward)))
        counts += [count for count, _ in calls]
        chosen = dict(calls)  # the most, for each number of experts
        for path, weight in segment.weights.items():
            if EXPERTS in weight.names:
                count = weight.shape[weight.names.index(EXPERTS)]
                idle[path] = layers * math.prod(weight.shape) // count * (count - chosen.get(count, count))
    return ExpertUse(tuple(counts), frozenset(idle if counts else ()), sum(idle.values()))


def _experts_and_choices(op: Op) -> tuple[int, int] | None:
    letters = op.kernel and op.kernel.shares_out
    return (op.sizes[letters[0]], op.sizes[letters[1]]) if letters else None


def why_not_shared_out(
    segments: Sequence[Segment], paths: Collection[str], with_one_expert: Callable[[Segment], Segment]
) -> str | None:
    """`with_one_expert` traces a segment again, with a single expert in each of those parameters."""
    for segment in segments:
        if mixing := next(filter(_mixes_experts, without_barriers(segment.ops)), None):
            return f"the model's {mixing.primitive} needs all the experts' weights, outside spmdplan.nn.Experts"
        if not all(map(_has_named_experts, segment.forward)):
            return "the weights of one of the model's spmdplan.nn.Experts are not among its parameters"
        if not segment.weights.keys().isdisjoint(paths) and not _is_alike(segment, with_one_expert):
            return "the model depends on the shape of the experts' weights, where it could use the layer's `count`"
    return None


def _has_named_experts(op: Op) -> bool:
    """True too of an operation with no experts, or with one, which has no name."""
    letters = op.kernel and op.kernel.shares_out
    return not letters or op.names.get(letters[0], EXPERTS) == EXPERTS


def _mixes_experts(op: Op) -> bool:
    labels = [label for label, name in op.names.items() if name == EXPERTS]
    if _experts_and_choices(op) or not any(EXPERTS in tensor.names for tensor in op.inputs + op.outputs):
        return False
    is_apart = len(labels) == 1 and labels[0] not in op.positional and EXPERTS not in op.unsplittable()
    is_kept = all(EXPERTS in tensor.names and BATCH not in tensor.names for tensor in op.outputs)
    return not (is_apart and is_kept and op.kind in ("view", "map", "move", "matmul"))


def _is_alike(whole: Segment, with_one_expert: Callable[[Segment], Segment]) -> bool:
    try:
        piece = with_one_expert(whole)
    except Exception:  # whatever the user's model raises
        return False
    for mine, theirs in zip(whole.ops, piece.ops):  # The number of experts is the one difference that is allowed.
        for tensor, own in zip(mine.inputs + mine.outputs, theirs.inputs + theirs.outputs):
            if EXPERTS in tensor.names:
                own.shape = tensor.shape
    try:
        check_alike(whole, piece, {})
    except Coupling:
        return False
    return True
