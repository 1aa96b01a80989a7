"""Keeps from the partitioner the grouped convolutions that it gets wrong. A pipeline's `vmap` makes every one grouped.

- One whose window does not slide, such as a 1 x 1, is split as if it had no groups. Here it becomes a matmul.
- The weight gradient of any other comes out of JAX 0.10 multiplied by the number of devices that hold the same rows.
  Here each device convolves its own rows, and the results are added.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
        if equation.primitive.name == "conv_general_dilated" and _is_matmul(equation):
            return call_in_place_of(equation, partial(_as_matmul, equation), equation.invars)
        if equation.params.get("batch_group_count", 1) > 1:
            return call_in_place_of(equation, partial(_by_rows, mode, equation), equation.invars)
        if equation.primitive.name in ("shard_map", "pallas_call"):
            return equation
        return equation.replace(params={name: inside(value) for name, value in equation.params.items()})

    return with_equations(program, list(map(edit, opened(program).eqns)))


def _is_matmul(equation: Equation) -> bool:
    """Whether along each dimension the window is one entry, or else the whole input."""
    params, orders = equation.params, equation.params["dimension_numbers"]
    sizes, windows = ([atom.aval.shape[at] for at in order[2:]] for atom, order in zip(equation.invars, orders))
    is_plain = not np.any(params["padding"]) and {*params["lhs_dilation"], *params["rhs_dilation"]} <= {1}
    each = zip(sizes, windows, params["window_strides"])
    return is_plain and all(window == size or window == stride == 1 for size, window, stride in each)


def _as_matmul(equation: Equation, image: jax.Array, weight: jax.Array) -> jax.Array:
    params, (image_order, weight_order, result_order) = equation.params, equation.params["dimension_numbers"]
    image, weight = image.transpose(image_order), weight.transpose(weight_order)
    groups = params["feature_group_count"] * params["batch_group_count"]
    if params["batch_group_count"] > 1:
        image = image.reshape(groups, -1, *image.shape[1:])
    else:
        image = image.reshape(len(image), groups, -1, *image.shape[2:]).swapaxes(0, 1)
    weight = weight.reshape(groups, -1, *weight.shape[1:])

    # Both are now [groups, rows or outputs, inputs, *positions].
    summed = [at for at in range(2, image.ndim) if image.shape[at] == weight.shape[at]]
    kept = [1 if at in summed else size for at, size in enumerate(image.shape)][3:]
    weight = weight.squeeze([at for at in range(2, image.ndim) if at not in summed])
    numbers = (summed, range(2, weight.ndim)), ([0], [0])
    result = jax.lax.dot_general(image, weight, numbers, params["precision"], equation.outvars[0].aval.dtype)
    result = jnp.moveaxis(result, (0, -1), (1, 2)).reshape(image.shape[1], -1, *kept)
    return result.transpose(np.argsort(result_order).tolist())


def _by_rows(mode: Sharded, equation: Equation, *operands: jax.Array) -> jax.Array:
    """In a weight's gradient, the dimension that is contracted holds the batch's rows."""
    [rows], shape = mode.rules.spec([BATCH]), equation.outvars[0].aval.shape
    whole: Spec = ((),) * len(shape)
    specs = ((*whole[: order[1]], rows, *whole[order[1] + 1 :]) for order in equation.params["dimension_numbers"])

    def local(*pieces: jax.Array) -> jax.Array:
        return equation.primitive.bind(*pieces, **equation.params | {"out_sharding": None})

    return mode.summed(local, list(zip(operands, specs)), rows, shape, whole)
