"""Which of a stage's layers follow `remat`: the first ones of each chunk, stack after stack. The others keep all.

Every chunk runs the same program, and a stack's pattern is never cut. So a count is rounded up to whole patterns in
each chunk.
"""

from collections.abc import Sequence
from typing import Protocol

from spmdplan.layout.rules import ceil_div
from spmdplan.layout.strategy import Strategy


class Stacked(Protocol):
    @property
    def layers(self) -> int:
        """The repeats of its pattern."""

    @property
    def blocks(self) -> int:
        """How many of the user's layers one repeat holds."""


def stage_layers(strategy: Strategy, stacks: Sequence[Stacked]) -> int:
    """How many of the user's layers the first stage holds. No other stage has more."""
    total = 0
    for stack in stacks:
        depth = _depth(strategy, stack)
        rounds, left = divmod(stack.layers, depth * strategy.pp)
        total += (rounds * depth + min(left, depth)) * stack.blocks
    return total


def remat_places(strategy: Strategy, stacks: Sequence[Stacked]) -> list[int]:
    """For each stack, how many places of a chunk follow `remat`."""
    left, places = strategy.remat_layers, []
    if left is None or left >= stage_layers(strategy, stacks):
        return [_depth(strategy, stack) for stack in stacks]
    for stack in stacks:
        each = strategy.chunks * stack.blocks
        places.append(min(_depth(strategy, stack), ceil_div(max(left, 0), each or 1)))
        left -= places[-1] * each
    return places


def layer_counts(strategy: Strategy, stacks: Sequence[Stacked]) -> list[int]:
    """The counts above 0 that need no rounding. The last is that of all the stage's layers."""
    counts, whole = [0], stage_layers(strategy, stacks)
    for stack in (stack for stack in stacks if stack.blocks):
        each = strategy.chunks * stack.blocks
        counts += range(counts[-1] + each, counts[-1] + each * _depth(strategy, stack) + 1, each)
    return [*(count for count in counts[1:] if count < whole), whole]


def _depth(strategy: Strategy, stack: Stacked) -> int:
    return ceil_div(stack.layers, strategy.pp * strategy.chunks)
