"""What a plan says in words: padding, what stays whole, pins with no effect, and what could not be shown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from spmdplan.config.schema import Pins
from spmdplan.layout.axes import BATCH, COPY_AXES, DATA_AXES, GATHER_AXES, ROW_AXES, Axes, axes_that_split
from spmdplan.layout.layout import Layout
from spmdplan.layout.remat_layers import layer_counts, stage_layers
from spmdplan.layout.rules import axes_of, padded_shape, ways
from spmdplan.layout.schedule import Schedule
from spmdplan.ops.expert_kernels.room import SEAT_ROOM
from spmdplan.ops.stock_attention import STOCK_PLAIN
from spmdplan.planner.cost.placement import UNNAMED, is_tiny
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.planner.explain.scores import scores_notes

_MOST_LISTED = 8
_CUTTING_PRIMITIVES = ("split", "slice", "concatenate")  # which may part a fused query, key and value
_RULE_AXES = axes_that_split(None)  # the planner picks the names that these split


def notes(pricer: Pricer, layout: Layout, pins: Pins) -> list[str]:
    found = [
        *_finding(pricer),
        *_padding(layout),
        *_left_whole_by_rules(pricer, layout),
        *_left_whole_in_storage(layout),
        *_idle_pins(pricer, layout, pins),
        *_savings(pricer, layout, pins),
        *_fp8(pricer),
        *_adding(layout),
        *_limits(pricer, layout),
        *_experts(pricer),
        *scores_notes(pricer, layout),
        *_untrained(pricer),
    ]
    return list(dict.fromkeys(found))


def _finding(pricer: Pricer) -> Iterator[str]:
    objective = pricer.graph.objective
    if objective.doubt:
        yield (
            "the model is planned as one piece, with no stack of layers and so no remat, pipeline or gathering by "
            f"layer: {objective.doubt}"
        )
    if objective.misnamed:
        yield f"these lose their logical names, which are not one for each dimension: {listed(objective.misnamed)}"
    if dropped := pricer.graph.dropped_names:
        yield f"these logical names are dropped, as the model ties their dimensions to another name: {listed(dropped)}"


def _padding(layout: Layout) -> Iterator[str]:
    strategy = layout.strategy
    for place in layout.places.values():
        padded = padded_shape(place.arranged_shape(strategy), place.stored, strategy.sizes)
        for index, (name, size, full, axes) in enumerate(zip(place.dimensions, place.shape, padded, place.stored)):
            if size == 1 and place.stacked and index == 0:
                continue  # what lies between two stacks
            if full != size and place.stacked and index == 0:
                depth = Schedule.of(strategy).layers_per_chunk(size)
                yield f"{size} layers are padded to {full} places, {depth} to a chunk; empty places cost time as bubble"
            elif full != size:
                over = f"{ways(axes, strategy.sizes)} ways over {' x '.join(axes)}"
                yield f"{name} is padded from {size} to {full} to split {over}"


def _left_whole_by_rules(pricer: Pricer, layout: Layout) -> Iterator[str]:
    book, split_names = pricer.book, dict(layout.rules.pairs)
    for axis in layout.strategy.active(_RULE_AXES):
        for name, (leader, size, _) in book.groups.items():
            if name not in split_names and name not in book.pinned and leader in split_names:
                yield (
                    f"{name} = {size} does not divide by {axis} = {layout.strategy.sizes[axis]}, so it is left whole "
                    f"and each device takes those that its {leader} read"
                )
        for place in layout.places.values():
            for name, size in zip(
                place.dimensions[place.first_own_dimension :], place.shape[place.first_own_dimension :]
            ):
                if size == 1 and name != UNNAMED:
                    yield f"{name} = 1 is left whole"
        for primitive, paths in _kept_whole_by_cuts(pricer, layout, axis).items():
            yield f"left whole over {axis}, since the model's {primitive} needs a dimension whole: {listed(paths)}"


def _kept_whole_by_cuts(pricer: Pricer, layout: Layout, axis: str) -> dict[str, list[str]]:
    """The matrices that the axis leaves whole because the model cuts or joins a dimension, by that primitive."""
    book = pricer.book
    by_primitive = defaultdict(list)
    for path, place in layout.places.items():
        names = place.dimensions[place.first_own_dimension :]
        if len(names) < 2 or axis in axes_of(place.compute) or any(name in book.groups for name in names):
            continue
        needs = [book.needed_whole.get(name) for name in names if name not in book.pinned]
        if primitive := next((need for need in needs if need in _CUTTING_PRIMITIVES), None):
            by_primitive[primitive].append(path)
    return by_primitive


def _left_whole_in_storage(layout: Layout) -> Iterator[str]:
    large = {path: place for path, place in layout.places.items() if not is_tiny(place.shape, place.stacked)}
    trained = {path: place for path, place in large.items() if place.trained}
    for axes in (layout.strategy.active(GATHER_AXES), layout.strategy.zero_axes):
        if whole := [path for path, place in trained.items() if not set(axes) <= set(axes_of(place.stored))]:
            yield f"left whole over {' x '.join(axes)}, with no dimension to take it: {listed(whole)}"


def _idle_pins(pricer: Pricer, layout: Layout, pins: Pins) -> Iterator[str]:
    strategy = layout.strategy
    if pins.zero and not strategy.zero_axes:
        yield f"zero = {pins.zero} has no effect, since {_product(pricer, COPY_AXES)} is 1"
    if pins.sequence_parallel and strategy.tp == 1:
        yield "sequence_parallel has no effect, since tp is 1"
    if strategy.pp == 1:
        is_as_saved = pins.schedule == "1f1b" and pins.pp  # a saved plan with no pipeline still pins both
        if pins.schedule and not is_as_saved:
            yield f"schedule = {pins.schedule} has no effect, since pp is 1"
        if strategy.virtual_stages > 1:
            yield f"virtual_stages = {pins.virtual_stages} has no effect, since pp is 1"
    for name, axes in pins.rules.items():
        if axes and not strategy.active(axes):
            yield f"rules.{name} splits nothing, since {' x '.join(axes)} is 1"
    for axis in strategy.active(_RULE_AXES):
        if not any(axis in axes for _, axes in layout.rules.pairs):
            yield f"{axis} = {strategy.sizes[axis]} splits nothing, so its devices repeat each other's work"


def _savings(pricer: Pricer, layout: Layout, pins: Pins) -> Iterator[str]:
    strategy, stacks = layout.strategy, pricer.graph.objective.stacks
    count, whole = pins.remat_layers, stage_layers(strategy, stacks)
    if count is not None and count != whole:
        if strategy.remat == "none" and not strategy.offloads_activations:
            yield f"remat_layers = {count} has no effect, since remat is none; pin remat too"
        elif count > whole:
            yield f"remat_layers = {count} is more than the {whole} layers of a stage, so all of them follow remat"
        elif count and count not in (counts := layer_counts(strategy, stacks)):
            yield (
                f"remat_layers = {count} is rounded up to {next(own for own in counts if own > count)}: every chunk of "
                "a stage treats as many layers alike, and a pattern of layers is never cut"
            )
    if strategy.offload != "none" and pricer.cluster.hardware.platform == "cpu":
        yield "offload frees nothing on a CPU, whose devices have no memory but the host's"
    if strategy.offloads_state and not pricer.works_in_slices:
        yield "the optimizer reads whole weights or moments, as a norm of one does, so offloading them saves little"


def _fp8(pricer: Pricer) -> Iterator[str]:
    if not pricer.graph.scaled:
        return
    if pricer.cluster.hardware.platform == "cpu":
        yield "a CPU has no fp8 arithmetic: it rounds as a GPU would, and is slower than in any other precision"
    if pricer.graph.experts.counts:
        yield "the routed experts' matmuls stay in bf16; fp8 is for attention and the other feed-forward layers"


def _adding(layout: Layout) -> Iterator[str]:
    if layout.adds_in_matmuls:
        yield (
            "the matmuls that make the gradients also add up the microbatches; that needs JAX 0.11.2 or later on the "
            "GPUs, and with an older one the step is slower than predicted"
        )


def _product(pricer: Pricer, axes: Axes) -> str:
    return " x ".join(pricer.graph.usable(axes))


def _limits(pricer: Pricer, layout: Layout) -> Iterator[str]:
    graph = pricer.graph
    if graph.objective.rows > 1 and (limit := graph.cuts.limit(BATCH)):
        into = "microbatches" if limit.most_parts == 1 else f"{limit.most_parts + 1} or more parts"
        yield layout.caveat or f"the batch is not cut into {into}: {limit.reason}"
    if "float16" in layout.narrow_dtypes and not layout.loss_scaling:
        yield "the loss is not scaled for float16, since the backward pass is not seen to be linear; prefer bfloat16"
    if layout.gradient_dtype != "float32":
        if not layout.strategy.active(DATA_AXES):
            yield f"gradient_dtype has no effect, since {_product(pricer, DATA_AXES)} is 1"
        elif unreplicated := [axis for axis in layout.strategy.active(ROW_AXES) if axis not in layout.replica_axes]:
            over = " x ".join(unreplicated)
            yield f"gradient_dtype has no effect over {over}, where the compiler sums this model's gradients by itself"
    if graph.chip.platform == "gpu" and any(own.is_capped for own in graph.attentions.values()):
        yield "attention uses the slower blockwise kernel: its scores have a soft cap, which JAX cannot give to cuDNN"
    elif graph.chip.platform == "gpu" and "blockwise" in layout.attention_kernels:
        yield (
            "attention uses the slower blockwise kernel: cuDNN needs 16 bits, and a head_dim that is a multiple of 8 "
            "and at most 128 (256 on Hopper), or 96 with mask_documents before Hopper"
        )
    if graph.chip.platform != "cpu" and STOCK_PLAIN in layout.attention_kernels:
        yield (
            'attention with implementation="cudnn" runs by the plain formula: cuDNN needs an NVIDIA GPU, 16 bits, and '
            "a head_dim that is a multiple of 8 and at most 128 (256 on Hopper)"
        )
    if unknown := sorted({op.primitive for segment in graph.segments for op in segment.ops if not op.understood}):
        yield f"not known to the planner, and priced as if their operands were whole: {', '.join(unknown)}"


def _experts(pricer: Pricer) -> Iterator[str]:
    if not pricer.graph.experts.counts:
        return
    yield (
        f"the time assumes a balanced router, under which no expert gets over {SEAT_ROOM:g} times an even share of "
        "the tokens; more than that takes longer, but needs no more memory"
    )
    if pricer.cluster.devices > 1 and (refusal := pricer.graph.ep_refusal):
        yield f"ep is not tried: {refusal}"


def _untrained(pricer: Pricer) -> Iterator[str]:
    objective = pricer.graph.objective
    if objective.updated:
        yield f"updated by the loss and not by the optimizer, and whole on every device: {listed(objective.updated)}"
    constant = [path for path in objective.carried if path not in objective.updated]
    if objective.block_state:
        yield f"updated by their blocks and not by the optimizer: {listed(objective.block_state)}"
    frozen = [path for path in objective.frozen if path not in objective.block_state]
    if kept := [*frozen, *constant, *objective.settings]:
        yield f"not trained, and kept as they start: {listed(kept)}"
    if objective.overwritten:
        yield f"the loss writes to these trained arrays, and that is not kept: {listed(objective.overwritten)}"
    if unreached := pricer.graph.unreached:
        yield f"the loss does not depend on these, which only the optimizer's decay changes: {listed(unreached)}"


def listed(paths: Sequence[str]) -> str:
    """The first few paths, and a count of the rest."""
    first = ", ".join(paths[:_MOST_LISTED])
    return f"{first} and {len(paths) - _MOST_LISTED:,} more" if len(paths) > _MOST_LISTED else first
