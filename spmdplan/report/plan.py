"""A plan's document as plain text."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from spmdplan.layout.axes import AXIS_NAMES
from spmdplan.report.units import duration, one_line, printable, size, table

Document = Mapping[str, Any]
Row = tuple[str, ...]

COMPARISON = "Predicted for the same batch on other device counts"
_TOTALS = ("peak", "reserve", "capacity")


def plan_text(plan: Document) -> str:
    sections = (_heading, _memory, _time, _shardings, _stages, _collectives, _alternatives, _notes, _comparison)
    return printable("\n\n".join(text for section in sections if (text := "\n".join(section(plan)))))


def layout_text(layout: Document) -> str:
    parts = [" x ".join(f"{axis} {layout[axis]}" for axis in AXIS_NAMES if layout[axis] > 1) or "one device"]
    parts += [f"ZeRO {layout['zero']}"] * bool(layout["zero"])
    parts += ["sequence parallel"] * layout["sequence_parallel"]
    parts += [f"{layout['microbatches']} microbatches"] * (layout["microbatches"] > 1)
    if layout["pp"] > 1:
        parts.append({"1f1b": "1F1B", "gpipe": "GPipe"}[layout["schedule"]])
        parts += [f"{layout['virtual_stages']} virtual stages"] * (layout["virtual_stages"] > 1)
    return ", ".join([*parts, f"remat {layout['remat']}"])


def misfit_text(plan: Document) -> str:
    memory = plan["memory_bytes"]
    largest = max(memory_kinds(plan), key=memory.__getitem__)
    return (
        f"the plan does not fit: a device needs {size(memory['peak'] + memory['reserve'])} and has "
        f"{size(memory['capacity'])}, and the largest part is {largest.replace('_', ' ')}, {size(memory[largest])}. "
        f"To make it fit: {'; or '.join(plan['remedies'])}."
    )


def title(plan: Document) -> str:
    model, cluster = plan["model"], plan["cluster"]
    name = (model["preset"] or model["pretrained"] or model["family"]) if model else "a model"
    return f"Plan for {name}, {plan['parameters']:,} parameters, on {cluster['devices']:,} x {cluster['device']}"


def facts(plan: Document) -> Iterator[tuple[str, str]]:
    if model := plan["model"]:
        sizes, changed = model["sizes"], model["overridden"]
        shown = [key for key in sizes if key in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", *changed)]
        yield "model", ", ".join(f"{key} {sizes[key]}" + " (overridden)" * (key in changed) for key in shown)
        tokens = f"{model['global_batch']:,} x {model['seq_len']:,} tokens"
        yield "batch", ", ".join([tokens, model["precision"], *plan["kernels"]])
    yield "layout", layout_text(plan["layout"])
    if plan["crosses_network"]:
        order = " x ".join(axis for axis in plan["mesh_order"] if plan["layout"][axis] > 1)
        nodes = f"nodes of {plan['cluster']['devices_per_node']}"
        yield "mesh", f"{order}, outermost first; between {nodes}: {', '.join(plan['crosses_network'])}"
    if plan["pinned"]:
        yield "pinned", ", ".join(plan["pinned"])
    speed = f"{plan['tokens_per_second_per_device']:,.0f} {plan['unit']}/s a device, {plan['mfu']:.1%} MFU"
    yield "predicted", f"{duration(plan['step_seconds'])} a step, {speed}"
    if run := plan["budget"]:
        cost = f"{duration(run['days'] * 86400)}, {_hours(run['device_hours'])} device-hours"
        yield "whole run", f"{run['tokens']:,} tokens: {run['steps']:,} steps, {cost}"


def verdict(plan: Document) -> str:
    return plan["bound"] if plan["fits"] else f"DOES NOT FIT; {'; or '.join(plan['remedies'])}"


def _heading(plan: Document) -> Iterator[str]:
    yield from table(one_line(title(plan)), list(facts(plan)), "<<")
    yield f"  {verdict(plan)}"


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"


def memory_kinds(plan: Document) -> list[str]:
    return [kind for kind in plan["memory_bytes"] if kind not in _TOTALS]


def _memory(plan: Document) -> Iterator[str]:
    memory = plan["memory_bytes"]
    rows = [(kind.replace("_", " "), size(memory[kind]), "") for kind in memory_kinds(plan) if memory[kind]]
    rows.append(
        ("peak", size(memory["peak"]), f"of {size(memory['capacity'])}, less a reserve of {size(memory['reserve'])}")
    )
    return table("Predicted memory on each device", rows, "<><")


def time_rows(plan: Document) -> list[Row]:
    return [
        (
            f"waiting on {cause}" if cause in AXIS_NAMES else cause,
            duration(spent),
            f"{spent / plan['step_seconds']:.0%}",
        )
        for cause, spent in plan["seconds"].items()
        if spent
    ]


def _time(plan: Document) -> Iterator[str]:
    return table("Predicted time in each step", time_rows(plan), "<>>")


def shape_text(sharding: Document) -> str:
    shape, padded = (" x ".join(map(str, sharding[key])) for key in ("shape", "padded_shape"))
    return shape + f", padded to {padded}" * (shape != padded)


def _shardings(plan: Document) -> Iterator[str]:
    rows = []
    for path, own in plan["shardings"].items():
        dimensions = (
            f"{name}/{'+'.join(axes)}" if axes else name for name, axes in zip(own["dimensions"], own["spec"])
        )
        rows.append((path, f"[{', '.join(dimensions)}]", shape_text(own)))
    return table("PartitionSpecs, as [dimension/mesh axes]", rows, "<<<")


def _stages(plan: Document) -> Iterator[str]:
    def runs(layers: list[int]) -> str:
        groups = [[layer for _, layer in run] for _, run in itertools.groupby(enumerate(layers), lambda p: p[1] - p[0])]
        return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in groups) or "none"

    rows = [(f"stage {index}", runs(layers)) for index, layers in enumerate(plan["stages"])]
    return table("Layers on each stage", rows if len(rows) > 1 else [], "<<")


def _collectives(plan: Document) -> Iterator[str]:
    groups = defaultdict(list)
    for collective in plan["collectives"]:
        groups[collective["kind"], "+".join(collective["axes"]), collective["dtype"]].append(collective)
    totals = {key: sum(c["bytes"] * c["count"] for c in group) for key, group in groups.items()}
    rows = [
        (*key, size(totals[key]), groups[key][0]["why"] + f", and {len(groups[key]) - 1} more" * (len(groups[key]) > 1))
        for key in sorted(groups, key=totals.__getitem__, reverse=True)
    ]
    return table("Collectives in each step", rows, "<<<><")


def alternative_rows(plan: Document) -> list[Row]:
    return [
        (
            layout_text(other["layout"]),
            duration(other["step_seconds"]),
            f"{other['step_seconds'] / plan['step_seconds'] - 1:+.1%}",
            size(other["memory_bytes"]["peak"]),
            other["why"],
        )
        for other in plan["alternatives"]
    ]


def losses(plan: Document) -> str:
    lost = [f"{count:,} to {cause}" for cause, count in plan["eliminated"].items()]
    return f"Lost: {'; '.join(lost)}" if lost else ""


def _alternatives(plan: Document) -> Iterator[str]:
    yield from table(f"Runners-up, of {plan['candidates']:,} candidates", alternative_rows(plan), "<>>><")
    if lost := losses(plan):
        yield f"  {lost}"


def comparison_rows(plan: Document) -> list[Row]:
    """With their heading first."""

    def cells(row: Document) -> tuple[str, ...]:
        if not row["fits"]:
            return (*[""] * 6, row.get("refused", "does not fit"))
        run = row["budget"]
        return (
            duration(row["step_seconds"]),
            f"{row['tokens_per_second_per_device']:,.0f}",
            f"{row['mfu']:.1%}",
            size(row["memory_bytes"]["peak"]),
            *((duration(run["days"] * 86400), _hours(run["device_hours"])) if run else ("", "")),
            layout_text(row["layout"]),
        )

    rows = [(f"{row['devices']:,}", *cells(row)) for row in plan["comparison"]]
    run = ("whole run", "device-hours") if plan["budget"] else ("", "")
    heading = ("devices", "step", "tokens/s a device", "MFU", "peak", *run, "layout")
    return [heading, *rows]


def _comparison(plan: Document) -> Iterator[str]:
    return table(COMPARISON, comparison_rows(plan) if plan["comparison"] else [], ">>>>>>><")


def _notes(plan: Document) -> Iterator[str]:
    return table("Notes", [(note,) for note in plan["notes"]], "<")
