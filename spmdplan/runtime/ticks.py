"""The tick table in the form that the step's loop reads: a pytree of columns, with a row for each tick."""

from typing import Any, NamedTuple

import numpy as np

from spmdplan.layout.schedule import IDLE, Half, Schedule


class Unit(NamedTuple):
    """What each stage works on in one half of a tick."""

    microbatch: Any
    chunk: Any
    slot: Any


class Tick(NamedTuple):
    """One stack's table, or one row of it. All but the first two are IDLE in a tick where that does not happen."""

    forward: Unit
    backward: Unit
    runs_forward: Any
    runs_backward: Any
    enters: Any  # the microbatch that enters the stack's first layer
    leaves: Any  # the one that leaves its last layer
    returns: Any  # the one whose gradient comes back to its last layer
    finishes: Any  # the one whose gradient leaves its first layer


def ticks_of(schedule: Schedule) -> Tick:
    def unit(half: Half) -> Unit:
        columns = (half.microbatch, half.chunk, half.slot)
        return Unit._make((column if schedule.stages > 1 else column[:, 0]).astype(np.int32) for column in columns)

    def runs_from(first: int) -> np.ndarray:
        count = np.arange(schedule.ticks, dtype=np.int32) - first
        return np.where((count >= 0) & (count < schedule.ticks_each_way), count, IDLE)

    def at_edge(half: Half, end: int) -> np.ndarray:
        return np.where(half.chunk[:, end] == end % schedule.chunks, half.microbatch[:, end], IDLE).astype(np.int32)

    forward, backward = schedule.halves
    return Tick(
        forward=unit(forward),
        backward=unit(backward),
        runs_forward=runs_from(schedule.first_forward_tick),
        runs_backward=runs_from(schedule.first_backward_tick),
        enters=at_edge(forward, 0),
        leaves=at_edge(forward, -1),
        returns=at_edge(backward, -1),
        finishes=at_edge(backward, 0),
    )
