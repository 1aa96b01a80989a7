"""What a plan's pictures show beyond its document: the prices of candidates that lost, and the pipeline's timeline."""

from collections.abc import Callable
from typing import Any

import numpy as np

from spmdplan.layout.schedule import IDLE, Schedule

MOST_CANDIDATES = 1000  # each is priced in full, which the search does for few
_MOST_TICKS = 100  # beyond these, single units would be too thin to see

Span = tuple[int, int, str, int | None]  # its start, end, work and microbatch


class Survey:
    """It is worked out when it is first asked for, so a plan that is never drawn does not pay for it."""

    def __init__(self, make: Callable[[], dict[str, Any]]) -> None:
        self._source: Callable[[], dict[str, Any]] | dict[str, Any] = make

    def document(self) -> dict[str, Any]:
        if callable(self._source):
            self._source = self._source()
        return self._source

    def __getstate__(self) -> dict[str, Any]:
        return {"_source": self.document()}  # the traced program cannot be pickled


def timeline(schedule: Schedule) -> dict[str, Any] | None:
    """Each stage's spans of work, in units of one forward half of a tick. A backward half takes two."""
    if schedule.stages == 1:
        return None
    tick = np.arange(schedule.ticks)
    ahead, back = tick < schedule.ticks_each_way, 2 * (tick >= schedule.first_backward_tick)
    ends = np.cumsum(ahead + back)

    def spans(stage: int) -> list[Span]:
        forward, backward = (
            [(int(end[at]) - width, int(end[at]), work, int(own)) for at, own in enumerate(column) if own != IDLE]
            for column, end, width, work in (
                (schedule.halves[0].microbatch[:, stage], ends - back, 1, "forward"),
                (schedule.halves[1].microbatch[:, stage], ends, 2, "backward"),
            )
        )
        if schedule.ticks <= _MOST_TICKS:
            return [*forward, *backward]
        turn, last = backward[0][0], forward[-1][1]
        both: list[Span] = [(turn, last, "forward and backward in turn", None)] * (turn < last)
        return [
            (forward[0][0], min(turn, last), "forward", None),
            *both,
            (max(turn, last), backward[-1][1], "backward", None),
        ]

    return {"length": int(ends[-1]), "stages": list(map(spans, range(schedule.stages)))}
