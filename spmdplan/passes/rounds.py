"""Packs matmuls and collectives into rounds. In a round the device and its links work at once, and both finish."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_OVERHANG = 1.2  # a transfer counts as covered if it takes no more than this times the work beside it
_MOST_TRIED = 4  # of the tasks that could start a round, on either lane


@dataclass(frozen=True)
class Task:
    seconds: float
    is_transfer: bool
    needs: frozenset[int]  # earlier tasks, by position


class Round(NamedTuple):
    work: tuple[int, ...]
    transfers: tuple[int, ...]
    seconds: float


class _Rule(NamedTuple):
    """A greedy way to make a round."""

    follows_program: bool  # whether it takes work as it is written, or else by the longest chain that waits for it
    pads: bool  # whether it adds tasks to the shorter lane, or keeps them for later rounds


_RULES = [_Rule(follows_program, pads) for pads in (False, True) for follows_program in (False, True)]


def pack(tasks: Sequence[Task]) -> list[Round]:
    """Each round is the one from which some greedy rule finishes soonest. The same tasks give the same rounds."""
    packer, rounds, done = _Packer(tasks), list[Round](), frozenset[int]()
    while len(done) < len(tasks):
        rounds.append(packer.best_round(done))
        done = done.union(rounds[-1].work, rounds[-1].transfers)
    return rounds


class _Packer:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks
        self._left: dict[tuple[frozenset[int], _Rule], float] = {}
        waiting = _longest_waiting(tasks)
        by_chain = sorted(range(len(tasks)), key=lambda index: -waiting[index])
        self._transfers = [index for index in by_chain if tasks[index].is_transfer]
        self._work = [index for index in by_chain if not tasks[index].is_transfer]

    def best_round(self, done: frozenset[int]) -> Round:
        def seconds(option: Round) -> float:
            after = done.union(option.work, option.transfers)
            total = option.seconds + min(self._seconds_left(after, rule) for rule in _RULES)
            return float(f"{total:.9g}")  # so that the order of a sum cannot break a tie

        works = [[index] for index in self._ready(self._work, done)[:_MOST_TRIED]]
        transfers = [[index] for index in self._ready(self._transfers, done)[:_MOST_TRIED]]
        starts = itertools.product(_RULES, [*works, []], [*transfers, []])
        options = dict.fromkeys(self._round(done, *start) for start in starts if start[1] or start[2])
        return min(options, key=seconds)

    def _seconds_left(self, done: frozenset[int], rule: _Rule) -> float:
        if len(done) < len(self._tasks) and (done, rule) not in self._left:
            work, transfers = self._ready_work(done, rule), self._ready(self._transfers, done)
            first = self._round(done, rule, work[:1], transfers[:1])
            self._left[done, rule] = first.seconds + self._seconds_left(done.union(first.work, first.transfers), rule)
        return self._left.get((done, rule), 0)

    def _round(self, done: frozenset[int], rule: _Rule, work: list[int], transfers: list[int]) -> Round:
        if rule.pads:
            for index in self._ready(self._transfers, done):
                if index not in transfers and self._total([*transfers, index]) <= self._total(work):
                    transfers = [*transfers, index]
            while self._total(transfers) > _OVERHANG * self._total(work):
                if not (more := self._ready_work(done.union(work), rule)):
                    break
                work = [*work, more[0]]
        return Round(tuple(work), tuple(transfers), max(self._total(work), self._total(transfers)))

    def _ready_work(self, done: frozenset[int], rule: _Rule) -> list[int]:
        return self._ready(sorted(self._work) if rule.follows_program else self._work, done)

    def _ready(self, order: Sequence[int], done: frozenset[int]) -> list[int]:
        return [index for index in order if index not in done and self._tasks[index].needs <= done]

    def _total(self, chosen: Sequence[int]) -> float:
        return sum(self._tasks[index].seconds for index in chosen)


def _longest_waiting(tasks: Sequence[Task]) -> list[float]:
    """For each task, the seconds of the longest chain of others that cannot start until it ends."""
    waiting = [0.0] * len(tasks)
    for index in reversed(range(len(tasks))):
        for needed in tasks[index].needs:
            waiting[needed] = max(waiting[needed], tasks[index].seconds + waiting[index])
    return waiting
