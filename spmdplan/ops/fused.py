"""The base of all fused operations, and the one place that looks at the mode."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax

from spmdplan.layout.cluster import Chip
from spmdplan.ops.modes import Planning, Sharded, current_mode


class FusedOp(ABC):
    """An operation with three forms, which all take the same arrays and give the same result.

    A subclass holds whatever is not an array, and needs only `reference`. It overrides `declared` if its cost differs
    from that formula's, and `sharded` if it has kernels of its own or places its own collectives.
    """

    def __call__(self, *arrays: Any) -> Any:
        match current_mode():
            case Planning(chip):
                return self.declared(chip, *arrays)
            case Sharded() as mode:
                return self.sharded(mode, *arrays)
        return self.reference(*arrays)

    @abstractmethod
    def reference(self, *arrays: Any) -> Any:
        """The plain formula on one device, which JAX differentiates. `verify` holds `sharded` against it."""

    def declared(self, chip: Chip, *arrays: Any) -> Any:
        """What the planner traces. It never runs, so a `Kernel` can stand for the work. Only `audit` checks it."""
        return self.reference(*arrays)

    def sharded(self, mode: Sharded, *arrays: Any) -> Any:
        """What the step runs on the mesh."""
        return self.reference(*arrays)


def with_gradient(forward: Callable[..., tuple[Any, Any]], backward: Callable[[Any, Any], Any], *arrays: Any) -> Any:
    """Calls `forward` with a derivative of its own. The two functions are as `jax.custom_vjp` takes them."""
    function = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
    function.defvjp(forward, backward)
    return function(*arrays)
