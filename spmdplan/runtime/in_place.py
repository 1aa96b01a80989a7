"""Lets a GPU's matmuls read a layer's weight, and add to its gradient's total, where those lie in their stacks.

XLA gives cuBLAS the address of a slice only if the slice is contiguous and its index follows from the loop's counter.
"""

from collections.abc import Iterable

import jax
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint

from spmdplan.layout.layout import Layout
from spmdplan.layout.route import COMPILER_FUSES_SLICES
from spmdplan.ops.modes import Sharded
from spmdplan.runtime.rings import put, take


def added_in_matmuls(paths: Iterable[str], layout: Layout, mode: Sharded) -> list[str]:
    """The weights that take this way. A CPU that stands in for a GPU takes it on any JAX."""
    is_able = COMPILER_FUSES_SLICES or mode.chip.platform != "gpu"
    return [path for path in paths if is_able and layout.routes[path].adds_in_matmul]


def layers_outermost(stack: jax.Array, mode: Sharded) -> jax.Array:
    """Left alone, the compiler puts outermost the dimension that ZeRO gathers and scatters."""
    if mode.chip.platform != "gpu" or mode.eager:
        return stack
    return with_layout_constraint(stack, MemoryLayout(tuple(range(stack.ndim))))


def added_to_layer(totals: jax.Array, gradient: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return put(totals, take(totals, index, axis) + gradient, index, axis)
