"""The training loop."""

import signal
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from spmdplan.errors import InputError, StoppedError
from spmdplan.runtime.state import State
from spmdplan.training.metrics import Recorder
from spmdplan.training.saver import Saver
from spmdplan.training.signals import Poll


@dataclass
class Loop:
    """Each step is queued before the one ahead of it is read, so the device waits for the host only at a save."""

    step: Callable[[State, Any], tuple[State, Mapping[str, jax.Array]]]
    recorder: Recorder
    saver: Saver
    poll_signals: Poll
    profile_steps: Sequence[int]
    profile_folder: Path

    _queued: deque[Mapping[str, jax.Array]] = field(default_factory=deque, init=False)
    _signal: int = field(default=0, init=False)

    def run(self, state: State, batches: Iterator[Any], steps: range) -> State:
        self._signal = self.poll_signals()()  # one that came while it compiled
        with ExitStack() as profiler:
            try:
                for number in steps:
                    if self._signal:
                        break
                    batch = self._next(batches, state, is_first=number == steps[0])
                    if number in self.profile_steps[:1]:
                        self._read(0)
                        profiler.enter_context(jax.profiler.trace(self.profile_folder))
                    answer = self.poll_signals()  # ahead of the step, so that reading it does not wait for that
                    state, metrics = self.step(state, batch)
                    self._queued.append(metrics)
                    self._read(0 if number in self.profile_steps[-1:] else 1)
                    if number in self.profile_steps[-1:]:
                        profiler.close()
                    self._signal = answer()
                    if self._signal or self.saver.is_due(number):
                        self._save(state)
                    self.saver.tend(self.recorder.step)
                self._read(0)
            finally:
                self.saver.wait()
        self.saver.finish()
        if self.recorder.step < steps[-1]:
            raise self._stopped()
        return state

    def _next(self, batches: Iterator[Any], state: State, is_first: bool) -> Any:
        """A fault that shows late in the data costs none of the steps before it, unless other hosts have run on."""
        try:
            return next(batches)
        except InputError:
            if jax.process_count() == 1 and not is_first and not self.saver.is_due(self._newest()):
                self._save(state)
            raise

    def _newest(self) -> int:
        return self.recorder.step + len(self._queued)

    def _read(self, leave: int) -> None:
        while len(self._queued) > leave:
            self.recorder.record(self._queued.popleft())

    def _save(self, state: State) -> None:
        self._read(0)
        if self.saver.saves:
            with jax.disable_jit(False):
                self.saver.save(state, self.recorder.step, self.recorder.updates)

    def _stopped(self) -> StoppedError:
        what = f"{signal.Signals(self._signal).name} stopped the run after step {self.recorder.step}"
        if self.saver.saves:
            return StoppedError(f"{what}, and no step is lost; to go on, train again without --fresh")
        return StoppedError(f"{what}; with train.save_every = 0, nothing is saved", 128 + self._signal)
