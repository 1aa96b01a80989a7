"""Whether a program keeps the entries of a dimension of the batch apart, forward and backward.

It does if no operation mixes the entries or depends on their index, except for sums over them, after which all is
linear. What is not shown to be independent is taken to be coupled. Whether anything depends on the number of
entries does not show in one trace: `outline.py` compares two.
"""

from collections.abc import Sequence

from spmdplan.graph.flatten import downstream, without_barriers
from spmdplan.graph.linearity import flowing, is_linear_in, nonlinearity
from spmdplan.graph.ops import Op, Segment, Tensor
from spmdplan.layout.axes import BATCH
from spmdplan.passes.jaxprs import is_rbg

_SUMS = ("reduce_sum", "dot_general")
_GRADIENT_SUMS = (*_SUMS, "conv_general_dilated", "scatter-add", "scatter_add")
_DRAWS = ("random_bits", "random_split")


class Coupling(Exception):
    """Carries the reason."""


def check_apart(segments: Sequence[Segment], name: str, may_redraw: bool = False) -> None:
    """Raises `Coupling` where either pass ties the entries of `name` together.

    With `may_redraw`, random numbers that come from the step's key may depend on an entry's index.
    """
    # The stream may hold a sum over the rows, such as a side loss, and then all later parts must be linear in it.
    sums: set[tuple[int, int]] = set()  # by pass and leaf
    while True:
        known = len(sums)
        for segment in segments:
            passes = (segment.taken.values, segment.handed.values), (segment.handed.gradients, segment.taken.gradients)
            given = [passes[way][0][leaf] for way, leaf in sums if passes[way][0]]
            summed = _check_segment(segment, name, given, may_redraw)
            for way, (_, handed) in enumerate(passes):
                sums.update((way, leaf) for leaf, tensor in enumerate(handed) if tensor in summed)
        if len(sums) == known:
            return


def _check_segment(segment: Segment, name: str, given_sums: list[Tensor], may_redraw: bool) -> set[Tensor]:
    """Returns the tensors that are made from sums over the entries."""
    entries = min(size for t in segment.batch for own, size in zip(t.names, t.shape) if own == name)
    ops, gradients = list(without_barriers(segment.ops)), flowing(segment)
    made = {*segment.batch, *segment.draws, *segment.streams, *segment.seeds}
    made.update(tensor for op in ops for tensor in op.outputs)
    summed = downstream(ops, (*given_sums, *(tensor for op in ops for tensor in _sums_made_by(op, name))))
    drawn = downstream(ops, segment.draws) if may_redraw else set()
    for op in ops:
        if not (op.primitive in _DRAWS and op.inputs[0] in drawn):
            _check_entries(op, name, entries)
        if any(name in tensor.names and tensor not in made for tensor in op.inputs):
            raise Coupling(f"a parameter or constant has an entry for each of {name}")
        if op.primitive == "io_callback" or any(tensor.is_mutable for tensor in op.inputs):
            raise Coupling(f"{op.primitive} reads state that the trace does not show")
        is_sum = op.kernel or op.primitive in (_GRADIENT_SUMS if gradients.intersection(op.inputs) else _SUMS)
        if _sums_made_by(op, name) and (not is_sum or op.outputs[0].dtype == "bool"):
            raise Coupling(f"{op.primitive} reduces over {name}")
        if summed.intersection(op.inputs) and (name in op.names.values() or not is_linear_in(op, summed)):
            raise Coupling(f"a sum over {name} feeds {op.primitive}")
    if any(name != BATCH or name in tensor.names for tensor in summed.intersection(segment.streams)):
        raise Coupling(f"the {segment.name} hands on a sum over {name}")
    for tensor in segment.aux:
        if name in tensor.names and (tensor.names[0], tensor.shape[0]) != (name, entries):
            raise Coupling("the loss's aux has the rows elsewhere than first")
    if place := nonlinearity(segment):
        raise Coupling(f"the backward pass is not seen to be linear, at {place}")
    return summed


def _sums_made_by(op: Op, name: str) -> list[Tensor]:
    return [tensor for tensor in op.outputs if name not in tensor.names] if name in op.names.values() else []


def _check_entries(op: Op, name: str, entries: int) -> None:
    labels = [label for label, own in op.names.items() if own == name]
    if name in op.unsplittable() or len(labels) > 1:
        raise Coupling(f"{op.primitive} mixes the entries of {name}")
    if op.positional.intersection(labels):
        raise Coupling(f"{op.primitive} depends on the index along {name}")
    if op.primitive == "random_bits" and labels and is_rbg(op.inputs[0].dtype):
        raise Coupling(f"rbg keys draw the random numbers of all of {name} from the first")
    # Rows may be merged with what follows them and parted again, but never be cut into groups of rows.
    if any(own == name and size % entries for t in op.outputs for own, size in zip(t.names, t.shape)):
        raise Coupling(f"{op.primitive} groups the entries of {name}")
