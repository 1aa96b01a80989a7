"""The errors that a user can meet, each with the exit code that the command gives it."""

import difflib
from collections.abc import Iterable


class SpmdplanError(Exception):
    """A failure whose message says all: the command prints no traceback for it."""

    exit_code = 1


class InputError(SpmdplanError, ValueError):
    """A mistake in a config, an argument or a data file."""

    exit_code = 2


class DoesNotFitError(SpmdplanError, ValueError):
    """The plan needs more memory than a device has."""

    exit_code = 3


class DivergedError(SpmdplanError, ArithmeticError):
    """The loss stopped being finite."""

    exit_code = 4


class StoppedError(SpmdplanError):
    """A signal stopped the run. With a checkpoint its exit code is 75, which asks for the run to be started again."""

    def __init__(self, message: str, exit_code: int = 75) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class HostLostError(SpmdplanError):
    """Another process of the run has ended, or cannot be reached."""


def nearest_word(word: str, known: Iterable[str]) -> str | None:
    """The known word of which this one is likely a misspelling, if there is one."""
    return next(iter(difflib.get_close_matches(word.lower(), list(known), n=1)), None)


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    options = list(known)
    nearest = nearest_word(word, options)
    return f"did you mean {prefix}{nearest}?" if nearest else f"use one of {', '.join(options)}"


def nearest_values(value: int, working: Iterable[int]) -> str:
    """The working values on either side of one that does not work, such as '24 or 32'."""
    options = sorted(set(working))
    below = [option for option in options if option < value][-1:]
    above = [option for option in options if option > value][:1]
    return " or ".join(map(str, below + above))
