"""Keeps a convolution's weight gradient from the partitioner.

That of a grouped convolution comes out of JAX 0.10 multiplied by the number of devices that hold the same rows.
Here each device convolves its own rows, and the results are added.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from spmdplan.layout.axes import BATCH
from spmdplan.layout.rules import Spec
from spmdplan.ops.modes import Sharded
from spmdplan.passes.jaxprs import Equation, Jaxpr, call_in_place_of, opened, run_edited, with_equations


def with_local_convolutions(function: Callable[..., Any], mode: Sharded) -> Callable[..., Any]:
    return lambda *arguments: run_edited(function, arguments, partial(_edited, mode))


def _edited(mode: Sharded, program: Jaxpr) -> Jaxpr:
    def inside(value: Any) -> Any:
        if type(value) is tuple:  # a cond's branches
            return tuple(map(inside, value))
        return _edited(mode, value) if hasattr(value, "eqns") else value

    def edit(equation: Equation) -> Equation:
        if equation.params.get("batch_group_count", 1) > 1:
            return call_in_place_of(equation, partial(_by_rows, mode, equation), equation.invars)
        if equation.primitive.name in ("shard_map", "pallas_call"):
            return equation
        return equation.replace(params={name: inside(value) for name, value in equation.params.items()})

    return with_equations(program, list(map(edit, opened(program).eqns)))


def _by_rows(mode: Sharded, equation: Equation, *operands: jax.Array) -> jax.Array:
    """In a weight's gradient, the dimension that is contracted holds the batch's rows."""
    [rows], shape = mode.rules.spec([BATCH]), equation.outvars[0].aval.shape
    whole: Spec = ((),) * len(shape)
    specs = ((*whole[: order[1]], rows, *whole[order[1] + 1 :]) for order in equation.params["dimension_numbers"])

    def local(*pieces: jax.Array) -> jax.Array:
        return equation.primitive.bind(*pieces, **equation.params | {"out_sharding": None})

    return mode.summed(local, list(zip(operands, specs)), rows, shape, whole)
