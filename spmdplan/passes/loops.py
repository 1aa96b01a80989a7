"""A loop that is one operation under `jit`, and plain Python when the step runs op by op."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def loop(
    body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, *, eager: bool, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan`. With `eager` it is a Python loop, in which a debugger sees values."""
    if not eager:
        return jax.lax.scan(body, carry, xs, reverse=reverse)
    step = -1 if reverse else 1
    ys = []
    for index in range(len(jax.tree.leaves(xs)[0]))[::step]:
        carry, y = body(carry, jax.tree.map(lambda leaf, index=index: leaf[index], xs))
        ys.append(y)
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *ys[::step])
