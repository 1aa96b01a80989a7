"""The tick table in the form that the step's loop reads: a pytree of columns, with a row for each tick."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from spmdplan.layout.schedule import IDLE, Half, Schedule

# Starts the name of an event's `cond`. From the rest of that name, `audit` reads in how many ticks it is taken.
GATE = "runs_in_"


class Unit(NamedTuple):
    """What each stage works on in one half of a tick."""

    microbatch: Any
    chunk: Any
    slot: Any


class Tick(NamedTuple):
    """One stack's table, or one row of it. Each event is IDLE in a tick where it does not happen."""

    forward: Unit
    backward: Unit
    # The events:
    runs_forward: Any
    runs_backward: Any
    enters: Any  # the microbatch that enters the stack's first layer
    leaves: Any  # the one that leaves its last layer
    returns: Any  # the one whose gradient comes back to its last layer
    finishes: Any  # the one whose gradient leaves its first layer
    starts_backward: Any  # some stages run backward, and others have yet to start


class Event(NamedTuple):
    """Something that happens in some ticks of a loop."""

    microbatch: Any  # in this tick, or IDLE
    happens: np.ndarray  # for each tick of the loop
    eager: bool

    def apply(self, change: Callable[..., Any], *values: Any) -> Any:
        """`change(*values)` if it happens in this tick, and otherwise the values as they are."""

        def unchanged(*values: Any) -> Any:
            return values[0] if len(values) == 1 else values

        if not self.happens.any() or (self.eager and self.microbatch == IDLE):
            return unchanged(*values)
        if self.happens.all() or self.eager:
            return change(*values)
        with jax.named_scope(f"{GATE}{self.happens.sum()}_of_{len(self.happens)}"):
            return jax.lax.cond(self.microbatch != IDLE, change, unchanged, *values)


def with_events(row: Tick, table: Tick, eager: bool) -> Tick:
    """One row of a loop's table, in which each event is an `Event`."""
    names = (name for name in Tick._fields if not isinstance(getattr(row, name), Unit))
    events: dict[str, Any] = {name: Event(getattr(row, name), getattr(table, name) != IDLE, eager) for name in names}
    return row._replace(**events)


def ticks_of(schedule: Schedule) -> Tick:
    def unit(half: Half) -> Unit:
        columns = (half.microbatch, half.chunk, half.slot)
        return Unit._make((column if schedule.stages > 1 else column[:, 0]).astype(np.int32) for column in columns)

    def runs_from(first: int, ticks: int = schedule.ticks_each_way) -> np.ndarray:
        count = np.arange(schedule.ticks, dtype=np.int32) - first
        return np.where((count >= 0) & (count < ticks), count, IDLE)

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
        starts_backward=runs_from(schedule.first_backward_tick, schedule.stages - 1),
    )
