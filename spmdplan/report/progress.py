"""Progress: curves in a notebook, a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from spmdplan.report.html.run import progress_html
from spmdplan.report.units import duration, size

_LINE_SECONDS, _PICTURE_SECONDS = 5.0, 1.0


@contextmanager
def progress(done: int, steps: int, tokens_per_step: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function to call with the metrics of each step after `done`."""
    recent: deque[float] = deque(maxlen=20)

    def status(line: Mapping[str, Any]) -> str:
        if line["step"] == done + 2:
            recent.clear()  # the first step also loads the program
        recent.append(line["step_seconds"])
        pace = sum(recent) / len(recent)
        loss = _shown(line["loss"]) + (f"  eval loss {_shown(line['eval_loss'])}" if "eval_loss" in line else "")
        left = f"{duration(max(1, (steps - line['step']) * pace))} left" if line["step"] < steps else "done"
        load = f"expert load {line['expert_load']:.2f}  " if line.get("expert_load") else ""
        return f"loss {loss}  {load}{tokens_per_step / pace:,.0f} tokens/s in all  {left}"

    if _in_notebook():
        from IPython.display import display

        handle = display({"text/plain": "Starting."}, raw=True, display_id=True)
        lines, due = [], 0.0

        def draw(line: Mapping[str, Any]) -> None:
            nonlocal due
            lines.append(line)
            text, start = status(line), time.monotonic()
            if line["step"] == steps or start >= due:
                picture = str(progress_html(lines, tokens_per_step, steps, text))
                handle.update({"text/plain": f"step {line['step']}/{steps}  {text}", "text/html": picture}, raw=True)
                # A long run's picture is slow to draw, so drawing is held to about 1% of the time.
                due = start + max(_PICTURE_SECONDS, 100 * (time.monotonic() - start))

        yield draw
        return

    if sys.stdout.isatty():
        columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
        with Progress(*columns, console=Console()) as bar:
            task = bar.add_task("", total=steps, completed=done)

            def advance(line: Mapping[str, Any]) -> None:
                text = status(line)
                bar.update(task, completed=line["step"], description=text)
                if "eval_loss" in line:  # which stays above the bar
                    bar.console.print(f"step {line['step']}/{steps}  {text}", highlight=False)

            yield advance
        return

    printed_at = -_LINE_SECONDS

    def print_line(line: Mapping[str, Any]) -> None:
        nonlocal printed_at
        text = status(line)
        if line["step"] in (done + 1, steps) or "eval_loss" in line or time.monotonic() - printed_at >= _LINE_SECONDS:
            printed_at = time.monotonic()
            print(f"step {line['step']}/{steps}  {text}", flush=True)

    yield print_line


def _shown(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def tokenizing(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of bytes read. Progress goes to standard error, apart from JSON."""
    if sys.stderr.isatty():
        columns = TextColumn("tokenizing"), BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=total_bytes)
            yield lambda count: bar.advance(task, count)
        return

    read, printed_at = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal read, printed_at
        read += count
        if time.monotonic() - printed_at >= _LINE_SECONDS:
            printed_at = time.monotonic()
            print(f"tokenizing: {size(read)} of {size(total_bytes)}", file=sys.stderr, flush=True)

    yield advance
