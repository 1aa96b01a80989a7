"""The training loop."""

import json
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TextIO

import jax

from spmdplan.errors import DivergedError
from spmdplan.runtime.state import State


class Recorder:
    """Turns each step's results into a line of `metrics.jsonl`."""

    def __init__(
        self,
        file: TextIO,
        rate: Callable[[int], Any],
        tokens_per_step: int,
        show: Callable[[Mapping[str, Any]], None],
    ) -> None:
        self._file, self._rate, self._tokens_per_step, self._show = file, rate, tokens_per_step, show
        self.lines: list[dict[str, Any]] = []
        self._updates = 0  # a step that overflows in float16 makes none, and the schedule waits
        self._clock = time.perf_counter()

    def record(self, metrics: Mapping[str, jax.Array]) -> None:
        """Waits for the step that made these metrics."""
        values = {name: value.item() for name, value in jax.device_get(metrics).items()}
        step, now = len(self.lines) + 1, time.perf_counter()
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in values.items()}
        line |= {
            "lr": float(self._rate(self._updates)),
            "tokens": step * self._tokens_per_step,
            "step_seconds": now - self._clock,
        }
        self._clock, self._updates = now, self._updates + (not values.get("skipped"))
        self.lines.append(line)
        self._file.write(json.dumps(line) + "\n")
        self._file.flush()
        self._show(line)
        can_recover = values.get("loss_scale", 1) > 1
        if line["loss"] is None or (line["grad_norm"] is None and not can_recover):
            what = "loss" if line["loss"] is None else "gradient"
            raise DivergedError(
                f"the {what} stopped being finite at step {step}; try a lower optimizer.lr or more warm-up"
            )


def run_steps(
    step: Callable[[State, Any], tuple[State, Mapping[str, jax.Array]]],
    state: State,
    batches: Iterable[Any],
    recorder: Recorder,
) -> State:
    """Each step is queued before the one ahead of it is read, so the device never waits for the host."""
    queued: list[Mapping[str, jax.Array]] = []
    try:
        for batch in batches:
            state, metrics = step(state, batch)
            queued.append(metrics)
            if len(queued) > 1:
                recorder.record(queued.pop(0))
    except DivergedError:
        queued.clear()
        raise
    finally:
        for metrics in queued:
            recorder.record(metrics)
    return state
