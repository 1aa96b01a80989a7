"""The tick table: what each pipeline stage does, and when. The planner prices it and the runtime runs it.

The stages move in lock-step. In a tick, each runs one unit forward and then one unit backward, a unit being
one chunk of its layers on one microbatch. With one stage, a tick is simply a microbatch.

Each stack of a model is cut across all the stages, and has a table of its own on the same ticks. A microbatch that
leaves one stack's last stage enters the next stack's first stage in the following tick.
"""

import heapq
import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spmdplan.layout.rules import ceil_div
from spmdplan.layout.strategy import Strategy

IDLE = -1


@dataclass(frozen=True)
class Half:
    """The forward or the backward halves of all ticks, as `[ticks, stages]` arrays."""

    microbatch: np.ndarray  # IDLE where the stage has no unit, and works on values that nobody reads
    chunk: np.ndarray
    slot: np.ndarray  # where in the stage's ring the unit's residuals are written, or read


@dataclass(frozen=True)
class Schedule:
    """That of one stack."""

    stages: int
    chunks: int
    microbatches: int
    gpipe: bool = False
    stacks_before: int = 0
    stacks_after: int = 0

    @classmethod
    def of(cls, strategy: Strategy, stack: int = 0, stacks: int = 1) -> "Schedule":
        gpipe = strategy.schedule == "gpipe" and strategy.pp > 1
        return cls(strategy.pp, strategy.chunks, strategy.microbatches, gpipe, stack, stacks - 1 - stack)

    def __post_init__(self) -> None:
        assert self.chunks == 1 or self.microbatches % self.stages == 0

    @property
    def units(self) -> int:
        return self.microbatches * self.chunks

    @property
    def ticks_each_way(self) -> int:
        """How many ticks have a forward half; as many have a backward one. Those past `units` are the bubble."""
        return self.units + self.stages - 1

    @property
    def _ticks_across(self) -> int:
        """How long a microbatch takes to cross one stack. On one stage it crosses them all within a tick."""
        return self.stages * self.chunks if self.stages > 1 else 0

    @property
    def first_forward_tick(self) -> int:
        return self.stacks_before * self._ticks_across

    @property
    def first_backward_tick(self) -> int:
        alone = self.ticks_each_way if self.gpipe else self.stages * self.chunks - 1
        return alone + self.first_forward_tick + 2 * self.stacks_after * self._ticks_across

    @property
    def ticks(self) -> int:
        """Of the whole step, which ends with the first stack's backward pass."""
        return self.first_backward_tick + self.ticks_each_way + self.stacks_before * self._ticks_across

    @property
    def steady_ticks(self) -> int:
        """Those of the backward halves that run before the step's last forward half is over.

        No stage has ended its backward work in these, so one that is idle has yet to start it.
        """
        forward_ends = self.first_forward_tick + self.stacks_after * self._ticks_across + self.ticks_each_way
        return max(0, forward_ends - self.first_backward_tick)

    @property
    def ring_slots(self) -> int:
        """Units whose residuals a stage holds at once. An idle forward half needs a slot to write to as well."""
        if self.stages == 1:
            return 1
        in_flight = (self.chunks + 1) * self.stages - 1 + 2 * self.stacks_after * self._ticks_across
        return self.units + 1 if self.gpipe else min(self.units + 1, in_flight)

    @property
    def waiting_slots(self) -> int:
        """Microbatches that are past the head at once, and wait for their backward pass to start."""
        return self.microbatches if self.gpipe else 1

    def layers_per_chunk(self, layers: int) -> int:
        return ceil_div(layers, self.stages * self.chunks)

    def layer_table(self, layers: int) -> np.ndarray:
        """The layer in each place of `[stages, chunks, layers_per_chunk]`; IDLE where the place is empty."""
        places = np.arange(self.stages * self.chunks * self.layers_per_chunk(layers))
        return np.where(places < layers, places, IDLE).reshape(self.chunks, self.stages, -1).swapaxes(0, 1)

    @cached_property
    def halves(self) -> tuple[Half, Half]:
        """The forward and the backward halves."""
        tick, stage = np.ogrid[: self.ticks, : self.stages]
        ahead, ahead_chunk = self._unit(tick - self.first_forward_tick - stage)
        back, back_chunk = self._unit(tick - self.first_backward_tick - (self.stages - 1 - stage))
        forward = Half(ahead, ahead_chunk, np.zeros_like(ahead))
        backward = Half(back, self.chunks - 1 - back_chunk, np.zeros_like(back))
        for index in range(self.stages):
            self._assign_slots(forward, backward, index)
        return forward, backward

    def _unit(self, turn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A stage takes as many microbatches as there are stages through one chunk, then through the next."""
        group, within = np.divmod(turn, self.stages * self.chunks)
        busy = (turn >= 0) & (turn < self.units)
        return np.where(busy, group * self.stages + within % self.stages, IDLE), within // self.stages

    def _assign_slots(self, forward: Half, backward: Half, stage: int) -> None:
        free = list(range(self.ring_slots))
        held = {}
        for at in zip(range(self.ticks), itertools.repeat(stage)):
            if forward.microbatch[at] != IDLE:
                held[forward.microbatch[at], forward.chunk[at]] = forward.slot[at] = heapq.heappop(free)
            elif 0 <= at[0] - self.first_forward_tick < self.ticks_each_way:
                forward.slot[at] = free[0]
            if backward.microbatch[at] != IDLE:
                backward.slot[at] = held.pop((backward.microbatch[at], backward.chunk[at]))
                heapq.heappush(free, int(backward.slot[at]))
