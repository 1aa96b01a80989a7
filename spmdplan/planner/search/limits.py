"""Limits on a search: which strategies it may choose, and how much more memory each must leave free."""

from dataclasses import replace
from typing import ClassVar, Self

from spmdplan.layout.axes import Axes
from spmdplan.layout.strategy import ScheduleName, Strategy
from spmdplan.planner.cost.pricing import Price


class Limits:
    """These allow everything, and a subclass less. Each refusal is a sentence for the user, or None to allow.

    There is one for each level of the search's tree. It is asked before the later choices are made, and its answer is
    shared among branches, so it may read only what its docstring names.
    """

    schedule: ClassVar[ScheduleName] = "1f1b"  # unless one is pinned. GPipe takes 1F1B's time, in more memory.
    remats_by_layer: ClassVar[bool] = True
    offloads: ClassVar[bool] = True

    def allows_order(self, order: Axes) -> bool:
        """Whether the mesh's axes may lie in this order, outermost first."""
        return True

    def mesh_refusal(self, strategy: Strategy) -> str | None:
        """Reads the sizes of the axes and the ZeRO stage."""
        return None

    def batching_refusal(self, strategy: Strategy) -> str | None:
        """Reads `devices`, `row_ways`, `pp`, the schedule, the microbatches and the virtual stages."""
        return None

    def splitting_refusal(self, strategy: Strategy) -> str | None:
        """Reads `model_sizes` and sequence parallelism."""
        return None

    def headroom_bytes(self, price: Price) -> int:
        """What a device must keep free besides the usual reserve. It is never negative, so every bound still holds."""
        return 0

    def for_length(self, length: int) -> Self:
        """The same limits on rows of another length."""
        return self

    def with_headroom(self, price: Price) -> Price:
        if not (more := self.headroom_bytes(price)):
            return price
        return replace(price, memory_bytes=price.memory_bytes | {"reserve": price.memory_bytes["reserve"] + more})


NO_LIMITS = Limits()
