"""SIGTERM and Ctrl-C, turned into a request that every host sees at the same step."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np

from spmdplan.runtime import hosts

_REPEAT_SECONDS = 1.0  # wrappers such as make pass one Ctrl-C on a second time

Poll = Callable[[], Callable[[], int]]


@contextmanager
def stop_requests() -> Iterator[Poll]:
    """Catches the signals, and yields a function that polls all hosts without waiting for them.

    A poll returns a second function. That one waits for the answer: a signal's number, or 0 if no host has had one.
    """
    caught: list[tuple[int, float]] = []

    def note(number: int, _: object) -> None:
        if caught and number == signal.SIGINT and time.monotonic() - caught[0][1] > _REPEAT_SECONDS:
            raise KeyboardInterrupt
        caught.append((number, time.monotonic()))

    def first_signal() -> int:
        return caught[0][0] if caught else 0

    def poll() -> Callable[[], int]:
        if jax.process_count() == 1:
            return first_signal
        with jax.disable_jit(False):
            answers = hosts.gathered(np.array([first_signal()], np.int32))
        return lambda: int(np.asarray(answers).max())

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield poll
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
