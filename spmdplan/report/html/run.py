"""A run's loss and throughput, finished or under way."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from spmdplan.layout.strategy import Strategy
from spmdplan.report.html.charts import BLUE, GREEN, ORANGE, Plot, Scale, legend, plain
from spmdplan.report.html.markup import caption, fragment, section, tag
from spmdplan.report.plan import layout_text

_MOST_POINTS, _MOST_DOTS = 400, 60

Metrics = Mapping[str, Any]  # one line of metrics.jsonl
Points = list[tuple[int, float]]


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
    held_out = [(line["step"], line["eval_loss"]) for line in lines if line.get("eval_loss") is not None]
    timed = lines[1:] or lines  # the first step also loads the program
    speeds = [(line["step"], tokens_per_step / line["step_seconds"]) for line in timed]
    along = Scale(lines[0]["step"] - 1, steps, lambda step: f"{step:,.0f}" if step == int(step) else "")
    loss = f"Loss: {losses[-1][1]:.4f}" if losses else "Loss: not finite"
    loss += f", and {held_out[-1][1]:.4f} held out at step {held_out[-1][0]:,}" if held_out else ""
    speed = f"Throughput: a median of {statistics.median(rate for _, rate in speeds):,.0f} tokens/s"
    return tag(
        "div",
        section(loss, _losses(_thinned(losses), _thinned(held_out), along) if losses else None),
        section(speed, _speeds(_thinned(speeds), along)),
        class_="pair",
    )


def _thinned(points: Points) -> Points:
    """The lowest and highest of each run of steps, so that no spike is lost."""
    length = math.ceil(len(points) / _MOST_POINTS) or 1
    runs = (points[start : start + length] for start in range(0, len(points), length))
    return sorted({pick(run, key=lambda point: point[1]) for run in runs for pick in (min, max)})


def _losses(trained: Points, held_out: Points, along: Scale) -> Markup:
    plot = Plot(along, Scale.over([value for _, value in trained + held_out], plain))
    if not held_out:
        return plot.drawn("loss by step", "step", _line(plot, trained, BLUE))
    dots = [_dot(plot, *point) for point in held_out] if len(held_out) <= _MOST_DOTS else []
    picture = plot.drawn("loss by step", "step", _line(plot, trained, BLUE), _line(plot, held_out, ORANGE), *dots)
    return tag("div", picture, legend({"training": BLUE, "held out": ORANGE}))


def _speeds(points: Points, along: Scale) -> Markup:
    plot = Plot(along, Scale.over([0, *(value for _, value in points)], plain))
    return plot.drawn("tokens a second by step", "step", _line(plot, points, GREEN))


def _line(plot: Plot, points: Points, colour: str) -> Markup:
    # The first point is given twice, so that a run of one step still shows as a dot.
    path = " ".join("{:.1f},{:.1f}".format(*plot.at(*point)) for point in [points[0], *points])
    return tag("polyline", points=path, fill="none", stroke=colour, stroke_width=2, stroke_linecap="round")


def _dot(plot: Plot, step: int, loss: float) -> Markup:
    x, y = plot.at(step, loss)
    return tag("circle", tag("title", f"step {step:,}: eval loss {loss:.4f}"), cx=x, cy=y, r=3, fill=ORANGE)
