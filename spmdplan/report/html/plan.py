"""A plan as pictures and tables."""

import itertools
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from spmdplan.layout.axes import Axes
from spmdplan.report import plan as words
from spmdplan.report.html import charts
from spmdplan.report.html.charts import AXIS_COLOURS, BLUE, FAINT, FULL, GREEN, GREY, ORANGE, RED, Plot, Scale
from spmdplan.report.html.comparison import comparison_html
from spmdplan.report.html.markup import caption, fragment, section, table, tag
from spmdplan.report.html.mesh import mesh_picture
from spmdplan.report.plan_report import Candidate, Memory, PlanReport
from spmdplan.report.survey import StageWork, Survey, Timeline
from spmdplan.report.units import duration, size

_MEMORY_COLOURS = (BLUE, GREEN, charts.PURPLE, charts.TEAL, ORANGE, charts.PINK, charts.OLIVE)
_TIME_COLOURS = AXIS_COLOURS | {"compute": BLUE, "bubble": GREY}
_WORK_COLOURS = {StageWork.FORWARD: BLUE, StageWork.BACKWARD: ORANGE, StageWork.ALTERNATING: GREEN}
_WORK_LABELS = {
    StageWork.FORWARD: "forward",
    StageWork.BACKWARD: "backward",
    StageWork.ALTERNATING: "forward and backward in turn",
}
_BYTE_UNITS = {"GiB": 2**30, "MiB": 2**20, "B": 1}
_STAGE_LABEL_WIDTH, _TEXT_HEIGHT, _DIGIT_WIDTH = 62, 13, 7


def plan_html(plan: PlanReport, survey: Survey) -> Markup:
    return fragment(
        tag("h2", words.title(plan)),
        tag("div", table((), words.facts(plan), "<<"), class_="facts"),
        tag("p", plan.bound) if plan.fits else tag("p", words.verdict(plan), class_="alert"),
        tag("ul", *(tag("li", note) for note in plan.notes), class_="small") if plan.notes else None,
        comparison_html(plan) if plan.comparison or plan.deadline else None,
        mesh_picture(plan),
        tag("div", _memory(plan.memory), _time(plan), class_="pair"),
        _timeline(survey.timeline, plan.strategy.microbatches) if survey.timeline else None,
        _candidates(plan, survey.candidates),
        _shardings(plan),
        _collectives(plan) if plan.collectives else None,
    )


def _memory(memory: Memory) -> Markup:
    kinds = [*zip(memory.by_kind.items(), itertools.cycle(_MEMORY_COLOURS)), (("reserve", memory.reserve), GREY)]
    parts = [(f"{words.memory_label(kind)} {size(held)}", held, colour) for (kind, held), colour in kinds if held]
    bar = charts.stacked_bar("memory by kind", parts, limit=(f"capacity {size(memory.capacity)}", memory.capacity))
    offloaded = f", and {size(memory.host)} on its host" if memory.host else ""
    return section(f"Memory on each device: a peak of {size(memory.peak)}{offloaded}", bar)


def _time(plan: PlanReport) -> Markup:
    parts = [
        (f"{words.time_label(cause)} {duration(spent)}", spent, _TIME_COLOURS[cause])
        for cause, spent in plan.seconds.items()
        if spent
    ]
    title = f"Time in each step: {duration(plan.step_seconds)}, predicted"
    return section(title, charts.stacked_bar("time by cause", parts))


def _timeline(timeline: Timeline, microbatches: int) -> Markup:
    stages, left = timeline.stages, _STAGE_LABEL_WIDTH
    row_height = max(2.0, min(24.0, 260 / len(stages)))
    bar_height = row_height * 0.9
    unit_width = (FULL - left) / timeline.length
    stages_per_label = int(_TEXT_HEIGHT // row_height) + 1
    numbers_fit = row_height >= _TEXT_HEIGHT and unit_width >= _DIGIT_WIDTH * len(str(microbatches - 1))

    shapes = []
    for stage, spans in enumerate(stages):
        top = stage * row_height + 2
        shapes.append(charts.rectangle(left, top, FULL - left, bar_height, FAINT))
        if stage % stages_per_label == 0:
            shapes.append(charts.text(0, top + max(row_height / 2 + 3, 9), f"stage {stage}"))
        for span in spans:
            x, width = left + span.start * unit_width, (span.end - span.start) * unit_width
            gap = min(0.8, width / 8)
            shapes.append(charts.rectangle(x, top, width - gap, bar_height, _WORK_COLOURS[span.work]))
            if span.microbatch is not None and numbers_fit:
                baseline = top + row_height * 0.45 + 4
                shapes.append(charts.text(x + width / 2, baseline, span.microbatch, "middle", class_="dark"))

    drawn = {span.work for span in stages[-1]}
    keys = {_WORK_LABELS[work]: colour for work, colour in _WORK_COLOURS.items() if work in drawn}
    return section(
        "The pipeline",
        charts.svg(FULL, len(stages) * row_height + 12, "the pipeline's timeline", *shapes),
        charts.legend(keys | {"idle": FAINT}),
        caption(
            f"One step of {microbatches:,} microbatches, from left to right, "
            "with a backward pass drawn twice as long as a forward one."
        ),
    )


def _candidates(plan: PlanReport, sample: Sequence[Candidate]) -> Markup:
    if len(sample) == plan.candidates:
        remark = "Every candidate; point at one for its layout."
    else:
        remark = f"{len(sample):,} candidates drawn at random from {plan.candidates:,}; point at one for its layout."
    runners_up = None
    if plan.eliminated:
        remark += f" {words.eliminated_text(plan)}."
        runners_up = table(("runner-up", "step", "", "peak", "why it lost"), words.alternative_rows(plan), "<>>><")
    return section(
        "The candidates, by step time and memory",
        _scatter_plot(plan, sample),
        charts.legend({"chosen": RED, "runners-up": ORANGE, "fits": BLUE, "does not fit": GREY}),
        caption(remark),
        runners_up,
    )


def _scatter_plot(plan: PlanReport, sample: Sequence[Candidate]) -> Markup:
    runners_up = [alternative.candidate for alternative in plan.alternatives]
    drawn = [*sample, *runners_up, plan.chosen]
    peaks = [candidate.memory.peak for candidate in drawn]
    room = plan.memory.capacity - plan.memory.reserve
    shows_room = room < 4 * max(peaks)  # where all fit with room to spare, the line would only crowd them
    if shows_room:
        peaks.append(room)
    unit_name, unit = next((name, unit) for name, unit in _BYTE_UNITS.items() if max(peaks) >= unit)
    plot = Plot(
        Scale.over((peak / unit for peak in peaks), lambda x: f"{charts.plain(x)} {unit_name}", is_log=True),
        Scale.over((candidate.step_seconds for candidate in drawn), _seconds, is_log=True),
        width=FULL,
        height=330,
    )

    def dot(candidate: Candidate, radius: float, fill: str, **look: object) -> Markup:
        seconds, peak = candidate.step_seconds, candidate.memory.peak
        tip = f"{words.layout_text(candidate.strategy)}: {duration(seconds)}, {size(peak)}"
        x, y = plot.at(peak / unit, seconds)
        return tag("circle", tag("title", tip), cx=x, cy=y, r=radius, fill=fill, **look)

    shapes = [dot(candidate, 3, BLUE if candidate.fits else GREY, opacity=0.5) for candidate in sample]
    if shows_room:
        x, bottom = plot.at(room / unit, plot.y.low)
        _, top = plot.at(room / unit, plot.y.high)
        shapes.append(charts.rule(x, top, x, bottom, "currentColor", stroke_dasharray="4 3"))
        offset, anchor = (-6, "end") if x > FULL / 2 else (6, "start")
        shapes.append(charts.text(x + offset, top + 12, f"fits up to {size(room)}", anchor))
    shapes += [dot(candidate, 4, ORANGE) for candidate in runners_up]
    shapes.append(dot(plan.chosen, 6.5, RED, stroke="currentColor", stroke_width=2))
    return plot.drawn("candidates by time and memory", "peak memory on each device", *shapes)


def _seconds(value: float) -> str:
    return f"{charts.plain(value)} s" if value >= 1 else f"{charts.plain(value * 1e3)} ms"


def _chip(name: str, axes: Axes) -> Markup:
    """A name, followed by each mesh axis in its colour."""
    badges = (tag("b", axis, style=f"background: {AXIS_COLOURS[axis]}") for axis in axes)
    return tag("span", name, *badges, class_="chip")


def _shardings(plan: PlanReport) -> Markup:
    rows = (
        (path, tag("span", *map(_chip, sharding.dimensions, sharding.spec)), words.shape_text(sharding))
        for path, sharding in plan.shardings.items()
    )
    heading = "parameter", "dimensions, and what splits them", "shape"
    return _foldable_table("Each parameter's sharding", heading, rows, "<<<")


def _collectives(plan: PlanReport) -> Markup:
    rows = ((_chip(c.kind, c.axes), c.dtype, f"{c.count:,}", size(c.step_bytes), c.why) for c in plan.collectives)
    heading = "collective", "dtype", "calls", "in all", "why"
    return _foldable_table("Collectives in each step", heading, rows, "<<>><")


def _foldable_table(title: str, heading: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> Markup:
    return tag("details", tag("summary", title), table(heading, rows, align), open="")
