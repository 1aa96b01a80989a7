"""The kinds of value that the families' keys take, beyond sizes, amounts and flags."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from spmdplan.config.values import Whole, within

Count = Annotated[Whole, within(0, 2**24)]  # unlike a size, it may be 0


def letters(**meanings: str) -> BeforeValidator:
    """A pattern has a letter for each layer, and starts again for as long as there are more layers."""

    def check(value: Any) -> str:
        if not isinstance(value, str) or not value.strip() or set(value.strip().upper()) - set(meanings):
            key = " and ".join(f"{letter} for {meaning}" for letter, meaning in meanings.items())
            raise ValueError(f'is not a pattern of layers; write {key}, as in "{"".join(meanings)}"')
        return value.strip().upper()

    return BeforeValidator(check)


def repeated(pattern: str, layers: int) -> str:
    return (pattern * (layers // len(pattern) + 1))[:layers]


def pattern_of(each_layer: Sequence[str]) -> str:
    """The shortest pattern that gives these letters."""
    whole = "".join(each_layer)
    return next(whole[:period] for period in range(1, len(whole) + 1) if whole.startswith(whole[period:]))
