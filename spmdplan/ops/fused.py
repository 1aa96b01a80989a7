"""The base of all fused operations, and the one place that looks at the mode."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive

from spmdplan.layout.cluster import Chip
from spmdplan.ops.modes import Planning, Recording, Sharded, current_mode, use_mode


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
            case Recording():
                return _recorded(self, arrays)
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


class _Recorded(Primitive):
    """One equation for a whole fused operation. To bind it in any other mode is to call that operation."""

    multiple_results = True

    def bind(self, *leaves: Any, **params: Any) -> Any:
        if isinstance(current_mode(), Recording):
            return super().bind(*leaves, **params)
        return jax.tree.leaves(params["call"].op(*jax.tree.unflatten(params["arguments"], leaves)))


class _Call:
    """Two are equal if their operations are of one class and hold equal values."""

    def __init__(self, op: FusedOp) -> None:
        self.op = op

    def __hash__(self) -> int:
        return hash(type(self.op))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and type(self.op) is type(other.op) and vars(self.op) == vars(other.op)


RECORDED = _Recorded("spmdplan_fused")
RECORDED.def_abstract_eval(lambda *inputs, call, arguments, avals: avals)


def _recorded(op: FusedOp, arrays: tuple[Any, ...]) -> Any:
    leaves, arguments = jax.tree.flatten(arrays)
    with use_mode(None):
        shapes, results = jax.tree.flatten(jax.eval_shape(op.reference, *arrays))
    avals = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in shapes)
    return jax.tree.unflatten(results, RECORDED.bind(*leaves, call=_Call(op), arguments=arguments, avals=avals))
