"""A loop that is one operation under `jit`, and plain Python when the step runs op by op."""

from collections.abc import Callable
from functools import partial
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


def loop_over(
    places: range, body: Callable[[Any, jax.Array], tuple[Any, Any]], carry: Any, *, eager: bool, is_counted: bool
) -> tuple[Any, Any]:
    """Its results are stacked from the lowest place up. The index is either counted or read from a table."""
    run = partial(loop, xs=jnp.arange(min(places), max(places) + 1), eager=eager, reverse=places.step < 0)
    if not is_counted:
        return run(body, carry)

    def turn(carry: tuple[Any, jax.Array], _: jax.Array) -> tuple[Any, Any]:
        inner, y = body(*carry)
        return (inner, carry[1] + places.step), y

    (carry, _), ys = run(turn, (carry, jnp.int32(places.start)))
    return carry, ys
