"""Whether a backward pass is linear in the gradient that it starts from, so that it can be scaled or run in parts.

Autodiff's is. A custom derivative need not be: it may clip, or add a term. All that is in doubt counts as such.
"""

import math
from collections.abc import Collection, Iterable

from spmdplan.graph.flatten import downstream, without_barriers
from spmdplan.graph.ops import Op, Segment, Tensor

_SUMS = """
    add add_any broadcast_in_dim carry complex concatenate conj convert_element_type cumsum imag neg pad real reduce_sum
    reduce_window_sum rev slice slice_of_stack split stack stack_of_slices sub tile unstack
"""
_FIRST = "div dynamic_slice gather select_and_gather_add select_and_scatter_add"
# The inputs of which an operation's result is a sum of multiples. Its others are indices or coefficients.
_TERMS = {
    **dict.fromkeys(_SUMS.split(), slice(None)),
    **dict.fromkeys(_FIRST.split(), slice(1)),
    **dict.fromkeys(("select_n", "cond"), slice(1, None)),
    **dict.fromkeys(("scatter", "scatter-add", "scatter_add", "scatter-sub"), slice(0, 3, 2)),
    "dynamic_update_slice": slice(2),
}
_EXACT_ENOUGH = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_COUNTS = ("int32", "int64", "uint32", "uint64")


def flowing(segment: Segment) -> set[Tensor]:
    """The tensors that the gradient reaches."""
    return downstream(list(without_barriers(segment.backward)), segment.seeds)


def nonlinearity(segment: Segment) -> str | None:
    """The first place where it is not seen to be linear."""
    reached = flowing(segment)
    carries = {op.inputs[1] for op in segment.ops if op.primitive == "carry"}
    zeros = zeros_of(segment.ops, carries | reached)
    linear = reached | (zeros - carries)
    made = {*segment.seeds, *zeros}  # what is linear before any loop has fed it back
    for op in without_barriers(segment.backward):
        if reached.intersection(op.inputs):
            known = made if op.primitive == "carry" else linear
            adds_nothing = all(tensor in known or tensor.value == 0 for tensor in _terms(op))
            if not (op.kernel or (is_linear_in(op, reached) and adds_nothing)) or op.outputs[0].dtype in _COUNTS:
                return op.primitive
            made.update(op.outputs)
    results = [*segment.gradients.items(), *(("the stream", tensor) for tensor in segment.taken.gradients)]
    return next((f"the gradient of {name}" for name, t in results if t not in made and t.value != 0), None)


def is_linear_in(op: Op, tensors: Collection[Tensor]) -> bool:
    """Whether it only scales, moves and adds up those of its inputs that are among the tensors."""
    count = sum(tensor in tensors for tensor in op.inputs)
    allowed = 1 if _is_product(op) else sum(tensor in tensors for tensor in _terms(op))
    return count == allowed and not rounds_coarsely(op)


def rounds_coarsely(op: Op) -> bool:
    """Whether it rounds by more than a 16-bit float does, so that scaling its input changes more than the scale."""
    if op.primitive == "reduce_precision":
        return op.params["exponent_bits"] < 5 or op.params["mantissa_bits"] < 7
    if op.outputs[0].dtype in _COUNTS:
        return op.primitive == "div" or any(tensor.dtype not in _COUNTS for tensor in op.inputs)
    return op.outputs[0].dtype not in _EXACT_ENOUGH


def zeros_of(ops: Iterable[Op], changing: Collection[Tensor]) -> set[Tensor]:
    """The tensors that are made as zeros. Those that are `changing` may not stay so."""
    zeros = set[Tensor]()

    def is_zero(tensor: Tensor) -> bool:
        return (tensor in zeros or tensor.value == 0) and tensor not in changing

    for op in without_barriers(ops):
        terms = _terms(op)
        if any(map(is_zero, op.inputs)) if _is_product(op) else terms and all(map(is_zero, terms)):
            zeros.update(op.outputs)
    return zeros


def _is_product(op: Op) -> bool:
    return op.primitive == "mul" or op.kind == "matmul"


def _terms(op: Op) -> list[Tensor]:
    if (filling := op.params.get("fill_value")) and not math.isnan(filling):  # what a gather adds out of bounds
        return []
    return op.inputs if op.kind == "view" else op.inputs[_TERMS.get(op.primitive, slice(0))]
