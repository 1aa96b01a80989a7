"""A run's loss and throughput, finished or under way."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from spmdplan.layout.strategy import Strategy
from spmdplan.report.html.charts import BLUE, GREEN, Plot, Scale, plain
from spmdplan.report.html.markup import caption, fragment, section, tag
from spmdplan.report.plan import layout_text

_MOST_POINTS = 400

Metrics = Mapping[str, Any]  # one line of metrics.jsonl


def run_html(lines: Sequence[Metrics], strategy: Strategy, out: str) -> Markup:
    heading = tag("h2", f"Run in {out}"), tag("p", layout_text(strategy))
    if not lines:
        return fragment(*heading, caption("It has no metrics."))
    last = lines[-1]
    totals = caption(f"{last['step']:,} steps, {last['tokens']:,} tokens.")
    return fragment(*heading, totals, _curves(lines, last["tokens"] // last["step"], last["step"]))


def progress_html(lines: Sequence[Metrics], tokens_per_step: int, steps: int, status: str) -> Markup:
    step = lines[-1]["step"]
    bar = tag("progress", value=step, max=steps)
    return fragment(tag("p", bar, f" step {step:,}/{steps:,}  {status}"), _curves(lines, tokens_per_step, steps))


def _curves(lines: Sequence[Metrics], tokens_per_step: int, steps: int) -> Markup:
    losses = [(line["step"], line["loss"]) for line in lines if line["loss"] is not None]
    timed = lines[1:] or lines  # the first step also loads the program
    speeds = [(line["step"], tokens_per_step / line["step_seconds"]) for line in timed]
    along = Scale(lines[0]["step"] - 1, steps, lambda step: f"{step:,.0f}" if step == int(step) else "")
    loss = f"Loss: {losses[-1][1]:.4f}" if losses else "Loss: not finite"
    speed = f"Throughput: a median of {statistics.median(rate for _, rate in speeds):,.0f} tokens/s"
    return tag(
        "div",
        section(loss, _curve("loss by step", _thinned(losses), along, BLUE) if losses else None),
        section(speed, _curve("tokens a second by step", _thinned(speeds), along, GREEN, from_zero=True)),
        class_="pair",
    )


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """The lowest and highest of each run of steps, so that no spike is lost."""
    length = math.ceil(len(points) / _MOST_POINTS)
    runs = (points[start : start + length] for start in range(0, len(points), length))
    return sorted({pick(run, key=lambda point: point[1]) for run in runs for pick in (min, max)})


def _curve(label: str, points: list[tuple[int, float]], along: Scale, colour: str, from_zero: bool = False) -> Markup:
    values = [value for _, value in points]
    plot = Plot(along, Scale.over([*values, 0] if from_zero else values, plain))
    # The first point is given twice, so that a run of one step still shows as a dot.
    path = " ".join("{:.1f},{:.1f}".format(*plot.at(*point)) for point in [points[0], *points])
    line = tag("polyline", points=path, fill="none", stroke=colour, stroke_width=2, stroke_linecap="round")
    return plot.drawn(label, "step", line)
