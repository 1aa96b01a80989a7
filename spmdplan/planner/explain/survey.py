"""Makes a plan's survey, which only its pictures need."""

from collections.abc import Callable

import numpy as np

from spmdplan.layout.schedule import IDLE, Schedule
from spmdplan.report.survey import StageSpan, StageWork, Survey, Timeline

MOST_CANDIDATES = 1000  # each is priced in full, which the search does for few
_MOST_TICKS = 100  # beyond these, single units would be too thin to see
_WIDTHS = {StageWork.FORWARD: 1, StageWork.BACKWARD: 2}


class LazySurvey:
    """Makes the survey on first use, so that a plan that is never drawn does not pay for one."""

    def __init__(self, make: Callable[[], Survey]) -> None:
        self._source: Callable[[], Survey] | Survey = make

    def get(self) -> Survey:
        if not isinstance(self._source, Survey):
            self._source = self._source()
        return self._source

    def __getstate__(self) -> dict[str, Survey]:
        return {"_source": self.get()}  # `make` holds the traced program, which cannot be pickled


def timeline(schedule: Schedule) -> Timeline | None:
    if schedule.stages == 1:
        return None
    tick = np.arange(schedule.ticks)
    forward_widths = np.where(tick < schedule.ticks_each_way, _WIDTHS[StageWork.FORWARD], 0)
    backward_widths = np.where(tick >= schedule.first_backward_tick, _WIDTHS[StageWork.BACKWARD], 0)
    tick_ends = np.cumsum(forward_widths + backward_widths)
    forward_half, backward_half = schedule.halves

    stages = []
    for stage in range(schedule.stages):
        forward = _spans(StageWork.FORWARD, forward_half.microbatch[:, stage], tick_ends - backward_widths)
        backward = _spans(StageWork.BACKWARD, backward_half.microbatch[:, stage], tick_ends)
        spans = forward + backward if schedule.ticks <= _MOST_TICKS else _merged(forward, backward)
        stages.append(tuple(spans))
    return Timeline(int(tick_ends[-1]), tuple(stages))


def _spans(work: StageWork, microbatches: np.ndarray, ends: np.ndarray) -> list[StageSpan]:
    """One span for each tick in which a stage does this work. Both arrays have an entry for every tick."""
    return [
        StageSpan(end - _WIDTHS[work], end, work, microbatch)
        for microbatch, end in zip(microbatches.tolist(), ends.tolist())
        if microbatch != IDLE
    ]


def _merged(forward: list[StageSpan], backward: list[StageSpan]) -> list[StageSpan]:
    """A stage's work as at most three spans: only forward, both in turn, and only backward."""
    backward_start, forward_end = backward[0].start, forward[-1].end
    spans = [StageSpan(forward[0].start, min(backward_start, forward_end), StageWork.FORWARD, None)]
    if backward_start < forward_end:
        spans.append(StageSpan(backward_start, forward_end, StageWork.ALTERNATING, None))
    spans.append(StageSpan(max(backward_start, forward_end), backward[-1].end, StageWork.BACKWARD, None))
    return spans
