"""Training progress: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from spmdplan.report.units import duration

_LINE_SECONDS = 5.0


@contextmanager
def progress(steps: int, tokens_per_step: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function to call with each step's metrics."""
    recent: deque[float] = deque(maxlen=20)

    def status(line: Mapping[str, Any]) -> str:
        if line["step"] == 2:
            recent.clear()  # the first step also loads the program
        recent.append(line["step_seconds"])
        pace = sum(recent) / len(recent)
        loss = "not finite" if line["loss"] is None else f"{line['loss']:.4f}"
        left = f"{duration(max(1, (steps - line['step']) * pace))} left" if line["step"] < steps else "done"
        return f"loss {loss}  {tokens_per_step / pace:,.0f} tokens/s  {left}"

    if sys.stdout.isatty():
        columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
        with Progress(*columns, console=Console()) as bar:
            task = bar.add_task("", total=steps)
            yield lambda line: bar.update(task, completed=line["step"], description=status(line))
        return

    printed_at = -_LINE_SECONDS

    def print_line(line: Mapping[str, Any]) -> None:
        nonlocal printed_at
        text = status(line)
        if line["step"] in (1, steps) or time.monotonic() - printed_at >= _LINE_SECONDS:
            printed_at = time.monotonic()
            print(f"step {line['step']}/{steps}  {text}", flush=True)

    yield print_line
