"""Says when the scores of attention that is not fused fill a device's memory, and names a call that holds none."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from spmdplan.graph.flatten import downstream
from spmdplan.graph.ops import Op, Segment, Tensor
from spmdplan.layout.axes import BATCH
from spmdplan.layout.layout import Layout
from spmdplan.layout.rules import ceil_div, local_shape
from spmdplan.ops.stock_attention import STOCK_PLAIN
from spmdplan.planner.cost.collectives import Piece
from spmdplan.planner.cost.flow import Flow
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.report.units import size

_LARGE_SHARE = 0.25  # of the peak
_LEAST_BYTES = 2**24  # smaller scores are worth a note only if the plan does not fit because of them


class _Scores(NamedTuple):
    queries: int
    keys: int
    names: list[Counter[str]]  # of each form that they take on their way to the values


def scores_notes(pricer: Pricer, layout: Layout) -> Iterator[str]:
    held, lengths = _held_bytes(pricer, layout)
    if not held:
        return
    price = pricer.price(layout.strategy)
    peak = price.memory_bytes["peak"]
    held = min(held, peak)
    is_the_cause = not price.fits and peak - held <= pricer.room_bytes
    if is_the_cause or held >= max(_LARGE_SHARE * peak, _LEAST_BYTES):
        call = "spmdplan.nn.causal_attention"
        if pricer.graph.chip.platform == "gpu":
            call = f'jax.nn.dot_product_attention(..., implementation="cudnn") in 16 bits, or {call},'
        yield (
            f"attention's [{lengths[0]:,} x {lengths[1]:,}] scores take {size(held)} of a device's {size(peak)}"
            f"{', and the plan would fit without them' if is_the_cause else ''}; {call} never holds them all"
        )


def _held_bytes(pricer: Pricer, layout: Layout) -> tuple[int, tuple[int, int]]:
    """What the layers keep and the most that any segment works on, with the lengths of the largest scores."""
    strategy = layout.strategy
    uses = pricer.uses(strategy)

    def bytes_of(tensor: Tensor) -> int:
        whole = Piece(tensor.shape, layout.rules.spec(tensor.names), tensor.itemsize).bytes(strategy.sizes)
        return ceil_div(whole, strategy.microbatches if BATCH in tensor.names else 1)

    kept, working, lengths = 0, 0, [(0, 0)]
    for use in uses:
        segment, kept_runs = use.segment, use.kept_runs if use.segment.is_layer and not use.on_host else 0
        if found := list(_scores_in(segment)):
            residual, most = _live_bytes(Flow(segment, pricer.graph.compute_dtypes), found, bytes_of)
            kept, working = kept + residual * kept_runs, max(working, most)
            lengths += [(own.queries, own.keys) for own in found]
        for op in segment.ops:
            if op.kernel and op.kernel.attention and op.kernel.attention.kernel == STOCK_PLAIN:
                working = max(working, _scratch_bytes(op, layout))
                lengths.append((op.sizes["t"], op.sizes["s"]))
    return kept + working, max(lengths, key=lambda pair: pair[0] * pair[1])


def _scores_in(segment: Segment) -> Iterator[_Scores]:
    """Scores are a product of two activations that is changed entry by entry, as by a softmax, and weighs a third."""
    activations = downstream(segment.forward, [*segment.batch, *segment.taken.values])
    products = [op for op in segment.forward if op.primitive == "dot_general" and activations.issuperset(op.inputs)]
    for first in products:
        forms = _forms_of(first.outputs[0], segment.forward)
        _, *free, (summed, _) = first.matmul_sides
        for second in products:
            if len(forms.intersection(second.inputs)) != 1 or not all(labels for labels, _ in free):
                continue
            sides = [max(first.sizes[label] for label in labels) for labels, _ in free]
            keys = max((second.sizes[label] for label in second.matmul_sides[3][0]), default=0)
            if keys in sides and max(sides) > max((first.sizes[label] for label in summed), default=1):
                sides.remove(keys)
                yield _Scores(sides[0], keys, [Counter(filter(None, form.names)) for form in forms])


def _forms_of(scores: Tensor, ops: list[Op]) -> set[Tensor]:
    forms = {scores}
    for op in ops:
        if op.kind in ("map", "view") and not forms.isdisjoint(op.inputs):
            forms.update(tensor for tensor in op.outputs if math.prod(tensor.shape) == math.prod(scores.shape))
    return forms


def _live_bytes(flow: Flow, found: list[_Scores], bytes_of: Callable[[Tensor], int]) -> tuple[int, int]:
    """Of the tensors that have the scores' dimensions: those that the forward pass keeps, and the most at one time."""
    forms = {frozenset(names.items()): names for own in found for names in own.names}.values()
    made = [tensor for launch in flow.launches for tensor in launch.op.outputs]
    sizes = {t: bytes_of(t) for t in made if any(Counter(filter(None, t.names)) >= names for names in forms)}
    live = most = 0
    for launch in flow.launches:
        live += sum(sizes.get(tensor, 0) for tensor in launch.op.outputs)
        most = max(most, live)
        live -= sum(sizes.get(tensor, 0) for tensor in launch.frees)
    return sum(sizes.get(tensor, 0) for tensor in flow.residuals), most


def _scratch_bytes(op: Op, layout: Layout) -> int:
    """A call of cuDNN that runs by the plain formula declares its scores as scratch."""
    assert op.kernel is not None
    strategy, q = layout.strategy, op.inputs[0]
    rows, _, heads, _ = local_shape(q.shape, layout.rules.spec(q.names), strategy.sizes)
    return int(op.kernel.work(op.sizes | {"b": ceil_div(rows, strategy.microbatches), "h": heads}, 1).scratch_bytes)
