"""What a plan says in words: padding, what stays whole, pins with no effect, and what could not be shown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from spmdplan.config.schema import Pins
from spmdplan.layout.axes import BATCH, COPY_AXES, DATA_AXES, GATHER_AXES, ROW_AXES
from spmdplan.layout.layout import Layout
from spmdplan.layout.rules import axes_of, padded_shape, ways
from spmdplan.layout.schedule import Schedule
from spmdplan.planner.cost.pricing import Pricer

_MOST_LISTED = 8
_CUTS = ("split", "slice", "concatenate")  # as of a fused query, key and value


def notes(pricer: Pricer, layout: Layout, pins: Pins) -> list[str]:
    found = [
        *_padding(layout),
        *_left_whole(pricer, layout),
        *_idle_pins(layout, pins),
        *_limits(pricer, layout),
        *_untrained(pricer),
    ]
    return list(dict.fromkeys(found))


def _padding(layout: Layout) -> Iterator[str]:
    strategy = layout.strategy
    for place in layout.places.values():
        padded = padded_shape(place.arranged_shape(strategy), place.stored, strategy.sizes)
        for index, (name, size, full, axes) in enumerate(zip(place.dimensions, place.shape, padded, place.stored)):
            if full != size and place.stacked and index == 0:
                depth = Schedule.of(strategy).layers_per_chunk(size)
                yield f"{size} layers are padded to {full} places, {depth} to a chunk; empty places cost time as bubble"
            elif full != size:
                over = f"{ways(axes, strategy.sizes)} ways over {' x '.join(axes)}"
                yield f"{name} is padded from {size} to {full} to split {over}"


def _left_whole(pricer: Pricer, layout: Layout) -> Iterator[str]:
    strategy, book, split = layout.strategy, pricer.book, dict(layout.rules.pairs)
    if strategy.tp > 1:
        for name, (leader, size, _) in book.groups.items():
            if name not in split and name not in book.pinned and leader in split:
                yield (
                    f"{name} = {size} does not divide by tp = {strategy.tp}, so it is left whole "
                    f"and each device takes those that its {leader} read"
                )
        for place in layout.places.values():
            for name, size in zip(place.dimensions[place.stacked :], place.shape[place.stacked :]):
                if size == 1 and name != "unit":
                    yield f"{name} = 1 is left whole"
        by_cause = defaultdict(list)
        for path, place in layout.places.items():
            names = place.dimensions[place.stacked :]
            causes = [
                book.needed_whole[name] for name in names if name in book.needed_whole and name not in book.pinned
            ]
            causes = [cause for cause in causes if cause in _CUTS]
            if (
                causes
                and len(names) > 1
                and "tp" not in axes_of(place.compute)
                and book.groups.keys().isdisjoint(names)
            ):
                by_cause[causes[0]].append(path)
        for cause, paths in by_cause.items():
            yield f"left whole over tp, since the model's {cause} needs a dimension whole: {_listed(paths)}"
    for axes in (strategy.active(GATHER_AXES), strategy.zero_axes):
        whole = [path for path, place in layout.places.items() if not set(axes) <= set(axes_of(place.stored))]
        whole = [path for path in whole if layout.places[path].trained]
        if whole:
            yield f"left whole over {' x '.join(axes)}, with no dimension to take it: {_listed(whole)}"


def _idle_pins(layout: Layout, pins: Pins) -> Iterator[str]:
    strategy = layout.strategy
    if pins.zero and not strategy.zero_axes:
        yield f"zero = {pins.zero} has no effect, since {' x '.join(COPY_AXES)} is 1"
    if pins.sequence_parallel and strategy.tp == 1:
        yield "sequence_parallel has no effect, since tp is 1"
    if strategy.pp == 1:
        if pins.schedule and not (pins.schedule == "1f1b" and pins.pp):  # which a saved plan pins in any case
            yield f"schedule = {pins.schedule} has no effect, since pp is 1"
        if strategy.virtual_stages > 1:
            yield f"virtual_stages = {pins.virtual_stages} has no effect, since pp is 1"
    for name, axes in pins.rules.items():
        if axes and not strategy.active(axes):
            yield f"rules.{name} splits nothing, since {' x '.join(axes)} is 1"
    if strategy.tp > 1 and not any("tp" in axes for _, axes in layout.rules.pairs):
        yield f"tp = {strategy.tp} splits nothing, so its devices repeat each other's work"


def _limits(pricer: Pricer, layout: Layout) -> Iterator[str]:
    graph = pricer.graph
    if graph.objective.rows > 1 and (limit := graph.cuts.limit(BATCH)):
        into = "microbatches" if limit.most_parts == 1 else f"{limit.most_parts + 1} or more parts"
        yield layout.caveat or f"the batch is not cut into {into}: {limit.reason}"
    if "float16" in layout.narrow_dtypes and not layout.loss_scaling:
        yield "the loss is not scaled for float16, since the backward pass is not seen to be linear; prefer bfloat16"
    if layout.gradient_dtype != "float32":
        if not layout.strategy.active(DATA_AXES):
            yield f"gradient_dtype has no effect, since {' x '.join(DATA_AXES)} is 1"
        elif left := " x ".join(a for a in layout.strategy.active(ROW_AXES) if a not in layout.replica_axes):
            yield f"gradient_dtype has no effect over {left}, where the compiler sums this model's gradients by itself"
    if graph.chip.platform == "gpu" and "blockwise" in layout.attention_kernels:
        yield (
            "attention uses the slower blockwise kernel: cuDNN needs 16 bits, and a head_dim that is a multiple of 8 "
            "and at most 128 (256 on Hopper), or 32 less with mask_documents"
        )
    if unknown := sorted({op.primitive for segment in graph.segments for op in segment.ops if not op.understood}):
        yield f"not known to the planner, and priced as if their operands were whole: {', '.join(unknown)}"


def _untrained(pricer: Pricer) -> Iterator[str]:
    objective = pricer.graph.objective
    if objective.updated:
        yield f"updated by the loss and not by the optimizer, and whole on every device: {_listed(objective.updated)}"
    if kept := [
        *objective.frozen,
        *(path for path in objective.carried if path not in objective.updated),
        *objective.settings,
    ]:
        yield f"not trained, and kept as init made them: {_listed(kept)}"
    if objective.overwritten:
        yield f"the loss writes to these trained arrays, and that is not kept: {_listed(objective.overwritten)}"
    if unreached := pricer.graph.unreached:
        yield f"the loss does not depend on these, which only the optimizer's decay changes: {_listed(unreached)}"


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_MOST_LISTED]) + f" and {len(paths) - _MOST_LISTED:,} more" * (len(paths) > _MOST_LISTED)
