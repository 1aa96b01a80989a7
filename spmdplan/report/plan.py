"""A plan as plain text. The pictures of a plan take their words from here too."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from spmdplan.layout.axes import AXIS_NAMES, HOST
from spmdplan.report.comparison import comparison_text, with_range
from spmdplan.report.layout import layout_text
from spmdplan.report.plan_report import ModelDescription, PlanReport, Sharding, StackDescription
from spmdplan.report.units import Row, amount, duration, one_line, printable, rate, size, table

_MAIN_SIZES = ("layers", "hidden", "heads", "kv_heads", "ffn", "experts", "experts_per_token", "expert_ffn", "vocab")
_DAY_SECONDS = 86400


def plan_text(plan: PlanReport) -> str:
    sections = (_heading, _memory, _time, _shardings, _stages, _collectives, _alternatives, _notes, comparison_text)
    texts = ("\n".join(section(plan)) for section in sections)
    return printable("\n\n".join(text for text in texts if text))


def misfit_text(plan: PlanReport) -> str:
    memory = plan.memory
    if memory.host_excess:
        return (
            f"the plan does not fit: a device offloads {size(memory.host)}, and with a checkpoint's copy that is "
            f"{size(memory.host_excess)} more than its share of the host's memory. "
            f"To make it fit: {'; or '.join(plan.remedies)}."
        )
    largest = max(memory.by_kind, key=memory.by_kind.__getitem__)
    return (
        f"the plan does not fit: a device needs {size(memory.peak + memory.reserve)} and has "
        f"{size(memory.capacity)}, and the largest part is {memory_label(largest)}, {size(memory.by_kind[largest])}. "
        f"To make it fit: {'; or '.join(plan.remedies)}."
    )


def title(plan: PlanReport) -> str:
    model, cluster = plan.model, plan.cluster
    name = (model.preset or model.pretrained or model.config or model.family) if model else "a model"
    active = f" ({plan.active_parameters:,} active)" if plan.active_parameters < plan.parameters else ""
    return f"Plan for {name}, {plan.parameters:,} parameters{active}, on {cluster.devices:,} x {cluster.device}"


def facts(plan: PlanReport) -> Iterator[tuple[str, str]]:
    """The labelled lines under the title."""
    if model := plan.model:
        yield "model", _sizes_text(model)
        if lora := model.lora:
            targets = ", ".join(lora.targets) if lora.targets else "every matrix of the blocks"
            trained = sum(math.prod(own.shape) for own in plan.shardings.values() if "lora" in own.dimensions)
            yield "LoRA", f"rank {lora.rank}, alpha {lora.alpha:g}, on {targets}: {trained:,} parameters are trained"
        tokens = f"{model.global_batch:,} x {model.seq_len:,} tokens"
        yield "batch", ", ".join([tokens, model.precision, *plan.kernels])
    if found := [_stack_text(stack) for stack in plan.stacks if stack.found]:
        yield "found", f"{', and then '.join(found)}, in the trace"
    yield "layout", layout_text(plan.strategy)
    if plan.crosses_network:
        order = " x ".join(plan.strategy.active(plan.mesh_order))
        nodes = f"nodes of {plan.cluster.devices_per_node}"
        yield "mesh", f"{order}, outermost first; between {nodes}: {', '.join(plan.crosses_network)}"
    if plan.pinned:
        yield "pinned", ", ".join(plan.pinned)
    speed = f"{rate(plan.tokens_per_second_per_device)} {plan.unit}/s a device, {plan.mfu:.1%} MFU"
    yield "predicted", f"{duration(plan.step_seconds)} a step, {speed}"
    if budget := plan.budget:
        cost = f"{duration(budget.days * _DAY_SECONDS)}, {amount(budget.device_hours)} device-hours"
        yield "whole run", f"{budget.tokens:,} tokens: {budget.steps:,} steps, {cost}"
        if budget.cost is not None:
            yield (
                "cost",
                f"{with_range(budget.cost)}, at {budget.price_per_hour:g} an hour for each {plan.cluster.device}",
            )


def _stack_text(stack: StackDescription) -> str:
    return f"{stack.layers} layers" + (f" in a pattern of {stack.period}" if stack.period > 1 else " that are alike")


def _sizes_text(model: ModelDescription) -> str:
    parts = []
    for key, value in model.sizes.items():
        if key in model.overridden:
            parts.append(f"{key} {value} (overridden)")
        elif key in _MAIN_SIZES and value is not None:
            parts.append(f"{key} {value}")
    return ", ".join(parts)


def verdict(plan: PlanReport) -> str:
    return plan.bound if plan.fits else f"DOES NOT FIT; {'; or '.join(plan.remedies)}"


def _heading(plan: PlanReport) -> Iterator[str]:
    yield from table(one_line(title(plan)), list(facts(plan)), "<<")
    yield f"  {verdict(plan)}"


def memory_label(kind: str) -> str:
    return kind.replace("_", " ")


def _memory(plan: PlanReport) -> Iterator[str]:
    memory = plan.memory
    rows = [(memory_label(kind), size(held), "") for kind, held in memory.by_kind.items() if held]
    rows.append(("peak", size(memory.peak), f"of {size(memory.capacity)}, less a reserve of {size(memory.reserve)}"))
    if memory.host:
        needed = f"{size(memory.host_needed)} for each device, with its reserve and any checkpoint"
        rows.append(("offloaded", size(memory.host), f"to the host, which needs {needed}"))
    return table("Predicted memory on each device", rows, "<><")


def time_label(cause: str) -> str:
    return f"waiting on {cause}" if cause in (*AXIS_NAMES, HOST) else cause


def _time(plan: PlanReport) -> Iterator[str]:
    rows = [
        (time_label(cause), duration(spent), f"{spent / plan.step_seconds:.0%}")
        for cause, spent in plan.seconds.items()
        if spent
    ]
    return table("Predicted time in each step", rows, "<>>")


def shape_text(sharding: Sharding) -> str:
    shape = " x ".join(map(str, sharding.shape))
    if sharding.padded_shape != sharding.shape:
        shape += f", padded to {' x '.join(map(str, sharding.padded_shape))}"
    return f"{shape}, in pieces of {' + '.join(map(str, sharding.pieces))}" if sharding.pieces else shape


def _spec_text(sharding: Sharding) -> str:
    pairs = zip(sharding.dimensions, sharding.spec)
    dimensions = (f"{name}/{'+'.join(axes)}" if axes else name for name, axes in pairs)
    return f"[{', '.join(dimensions)}]"


def _shardings(plan: PlanReport) -> Iterator[str]:
    rows = [(path, _spec_text(sharding), shape_text(sharding)) for path, sharding in plan.shardings.items()]
    return table("PartitionSpecs, as [dimension/mesh axes]", rows, "<<<")


def _ranges_text(layers: Sequence[int]) -> str:
    """Such as "0-3, 8". Consecutive layers all lie equally far from their places in the list."""
    ranges = []
    for _, consecutive in itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0]):
        run = [layer for _, layer in consecutive]
        ranges.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ", ".join(ranges) or "none"


def _stages(plan: PlanReport) -> Iterator[str]:
    if len(plan.stages) > 1:
        rows = [(f"stage {index}", _ranges_text(layers)) for index, layers in enumerate(plan.stages)]
        yield from table("Layers on each stage", rows, "<<")


def _collectives(plan: PlanReport) -> Iterator[str]:
    groups = defaultdict(list)
    for collective in plan.collectives:
        groups[collective.kind, "+".join(collective.axes), collective.dtype].append(collective)
    totals = {key: sum(collective.step_bytes for collective in group) for key, group in groups.items()}
    rows = []
    for key in sorted(groups, key=totals.__getitem__, reverse=True):
        largest, *others = groups[key]
        why = f"{largest.why}, and {len(others)} more" if others else largest.why
        rows.append((*key, size(totals[key]), why))
    return table("Collectives in each step", rows, "<<<><")


def alternative_rows(plan: PlanReport) -> list[Row]:
    return [
        (
            layout_text(other.candidate.strategy),
            duration(other.candidate.step_seconds),
            f"{other.candidate.step_seconds / plan.step_seconds - 1:+.1%}",
            size(other.candidate.memory.peak),
            other.why,
        )
        for other in plan.alternatives
    ]


def eliminated_text(plan: PlanReport) -> str:
    names = {HOST: "waiting on host"}
    return "Lost: " + "; ".join(f"{count:,} to {names.get(cause, cause)}" for cause, count in plan.eliminated.items())


def _alternatives(plan: PlanReport) -> Iterator[str]:
    yield from table(f"Runners-up, of {plan.candidates:,} candidates", alternative_rows(plan), "<>>><")
    if plan.eliminated:
        yield f"  {eliminated_text(plan)}"


def _notes(plan: PlanReport) -> Iterator[str]:
    return table("Notes", [(note,) for note in plan.notes], "<")
