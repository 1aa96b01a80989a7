"""Bounds on the two halves of a price, the state and all the rest, and the least that the two cost together."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from spmdplan.layout.strategy import ACTIVATION_OFFLOADS, STATE_OFFLOADS, Remat
from spmdplan.planner.search.savings import Saving
from spmdplan.planner.search.space import Sharing

_MOST_TRIED = 2  # sharings whose savings are priced. More tighten a bound by less than they cost.


class StackFloor(NamedTuple):
    """A bound on all of a step's runs of one stack's layers, under one remat policy."""

    seconds: float
    cover_seconds: float
    forward_seconds: float
    backward_seconds: float
    offload_seconds: float  # to send all their residuals one way
    kept_bytes: float
    working_bytes: int
    layer_share: float  # the least share of those runs that one of the stage's layers has


class Floor(NamedTuple):
    """A bound on all but the cost of the state, under the fastest remat policy that is allowed."""

    seconds: dict[str, float]
    cover_seconds: float  # those of them that the layers' weights can move beside
    woven_seconds: float  # of the activations' transfers that can too
    other_bytes: int
    element_runs: float  # the elements of a layer's weights on a device, times the runs of that layer, over all stacks
    expert_runs: float  # the same for the experts' weights, which take another route and are not among those
    # What it adds, at least, to do without virtual stages. Only then can matmuls add to the gradients' totals.
    uninterleaved_seconds: float = 0
    # It traces the policy, so it is called only where memory is short. A floor that knows no memory has none.
    stacks: Callable[[Remat], list[StackFloor]] = lambda remat: []


class StateFloor(NamedTuple):
    """A bound on the cost of the state under one sharing, as if every parameter split evenly."""

    sharing: Sharing
    state_bytes: int
    offloaded_bytes: float  # in place of those, if it is offloaded; infinite if the host cannot hold it
    least_bytes: int  # of the two
    offload_seconds: float
    step_seconds: float
    run_seconds: float = 0  # of traffic, for each of `Floor.element_runs`
    handling_seconds: float = 0  # of casts and gradient sums, for each of those too
    expert_run_seconds: float = 0  # for each of `Floor.expert_runs`
    expert_handling_seconds: float = 0
    adding_seconds: float = 0  # the part of `handling_seconds` that such matmuls may spare


class _Trade(NamedTuple):
    """What it changes if all of one stack's layers follow a saving. Fewer change it in proportion."""

    freed_bytes: float
    seconds: float
    cover_seconds: float
    sent_seconds: float  # of transfers that may hide
    least_share: float


class Together:
    """One floor, with any state and any saving. `base` is the floor's own remat policy."""

    def __init__(self, floor: Floor, base: Remat, overlap: float, room_bytes: int, stage_layers: int) -> None:
        """`stage_layers` is the most that a stage may have."""
        self._floor, self._base, self._overlap, self._stage_layers = floor, base, overlap, stage_layers
        self._whole_room, self._room = room_bytes, room_bytes - floor.other_bytes
        self._stacks: dict[Remat, list[StackFloor]] = {}
        self._trades: dict[tuple[object, ...], list[_Trade]] = {}

    def plain_seconds(self, state: StateFloor, more_cover: float = 0, more_sent: float = 0) -> float:
        """Beyond the floor's own. More compute would hide more, but never as much as it adds, so the sum is a bound."""
        _, cover, woven, _, runs, expert_runs, uninterleaved, _ = self._floor
        sent = state.run_seconds * runs + state.expert_run_seconds * expert_runs + woven + more_sent
        handled = state.handling_seconds * runs + state.expert_handling_seconds * expert_runs
        handled -= max(0, state.adding_seconds * runs - uninterleaved)
        return state.step_seconds + sent + handled - self._overlap * min(sent, cover + more_cover + handled)

    def least_plain_seconds(self, states: Sequence[StateFloor]) -> float:
        return min([self.plain_seconds(own) for own in states if own.least_bytes <= self._whole_room], default=0)

    def seconds(self, state: StateFloor, saving: Saving) -> float:
        """Likewise under a saving, with the fewest layers that may make room. It is infinite if none do."""
        held, seconds = (
            (state.offloaded_bytes, state.offload_seconds)
            if saving.offload in STATE_OFFLOADS
            else (state.state_bytes, 0)
        )
        excess = held - self._room
        cover = sent = 0.0
        if excess > self._floor.other_bytes:
            return math.inf
        for trade in self._trades_of(saving) if excess > 0 or not saving.is_fitted else ():
            share = max(trade.least_share, min(1, excess / trade.freed_bytes) if trade.freed_bytes > 0 else excess > 0)
            excess -= share * trade.freed_bytes
            seconds += share * trade.seconds
            cover, sent = cover + share * trade.cover_seconds, sent + share * trade.sent_seconds
        return math.inf if excess > 1 else seconds + self.plain_seconds(state, cover, sent)

    def least_seconds(self, states: Sequence[StateFloor], savings: Sequence[Saving]) -> float:
        """A bound on all their pairs. Only the fastest states are tried with each saving, and the rest with none."""
        best, ranked = math.inf, sorted((self.plain_seconds(own), at) for at, own in enumerate(states))
        hopeful = ((plain, states[at]) for plain, at in ranked if states[at].least_bytes <= self._whole_room)
        for tried, (plain, state) in enumerate(hopeful):
            if best <= plain or (tried >= _MOST_TRIED and best < math.inf):
                return min(best, plain)
            for saving in savings:
                if best > plain + (saving.offload in STATE_OFFLOADS) * state.offload_seconds:
                    best = min(best, self.seconds(state, saving))
        return best

    def least_bytes(self, states: Sequence[StateFloor], savings: Sequence[Saving]) -> int:
        def of(saving: Saving) -> float:
            state = min(
                [own.offloaded_bytes if saving.offload in STATE_OFFLOADS else own.state_bytes for own in states]
            )
            return state - sum([max(0, trade.freed_bytes) for trade in self._trades_of(saving)])

        return int(min(2.0**62, self._floor.other_bytes + min(map(of, savings))))

    def _trades_of(self, saving: Saving) -> list[_Trade]:
        """In the order in which layers come to follow it."""
        is_offloaded = saving.offload in ACTIVATION_OFFLOADS
        if saving.remat == self._base and not is_offloaded:
            return []
        if (key := (saving.remat, is_offloaded, saving.is_fitted)) not in self._trades:
            for remat in {self._base, saving.remat} - self._stacks.keys():
                self._stacks[remat] = self._floor.stacks(remat)
            pairs = list(zip(self._stacks[self._base], self._stacks[saving.remat]))
            spared = max([old.working_bytes - new.working_bytes for old, new in pairs])
            trades = self._trades[key] = [_Trade(max(0, spared), 0, 0, 0, 1)]
            for at, (old, new) in enumerate(pairs):
                if saving.layers is None or saving.layers >= self._stage_layers:
                    share = float(not saving.is_fitted)
                else:  # Rounding may leave a later stack none of them.
                    share = 0 if at else min(1, saving.layers * new.layer_share)
                trades.append(_trade(old, new, is_offloaded, share))
        return self._trades[key]


def _trade(old: StackFloor, new: StackFloor, is_offloaded: bool, least_share: float) -> _Trade:
    seconds, cover = max(0, new.seconds - old.seconds), max(0, new.cover_seconds - old.cover_seconds)
    if not is_offloaded:
        return _Trade(old.kept_bytes - new.kept_bytes, seconds, cover, 0, least_share)
    sent = min(new.offload_seconds, new.forward_seconds) + min(new.offload_seconds, new.backward_seconds)
    return _Trade(old.kept_bytes, seconds + 2 * new.offload_seconds - sent, cover, sent, least_share)
