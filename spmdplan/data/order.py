"""Which window is the nth that a run takes. It is a pure function, and resumed runs rely on it never changing."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

_ROUNDS = 6


def shuffled(index: int, count: int, key: str) -> int:
    """A permutation of `range(count)` that is never held: a Feistel network, repeated until it lands in the range.

    Grain 0.2's shuffle is not a permutation where the count is one more than a large power of four.
    """
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(_ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(noise, "little") % (1 << bits)
        if (index := left << bits | right) < count:
            return index


class Mixture:
    """Deals rows to sources. Each source in turn takes its exact share of the rows that earlier sources leave."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]

    def source_of(self, row: int) -> tuple[int, int]:
        """A row's source, and how many rows that source has given before."""
        for source, share in enumerate(self._shares):
            taken = math.ceil(row * share)
            if math.ceil((row + 1) * share) > taken:
                return source, taken
            row -= taken
        raise AssertionError("the last source takes all that is left")
