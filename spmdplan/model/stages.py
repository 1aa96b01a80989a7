"""The stage protocol: a model shown as an embedding, a repeated block and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.model.keys import embedding_keys, layer_keys, row_keys
from spmdplan.ops.modes import Sharded, current_mode


@dataclass(frozen=True)
class Stages:
    """What pipelines, per-layer remat and per-layer FSDP gathers need to know of a model.

    - `layers(params)` picks the part of the parameters that is stacked by layer on its first dimension.
    - `embed(params, batch, keys)` returns the stream: one floating-point array, rows first.
    - `block(layer, x, batch, keys)` takes one layer's slice of the stack, and returns the next stream.
    - `head(params, x, batch)` returns the loss.

    `keys` holds a random key for each row, which depends on the step, the layer and the row's place in the
    whole batch. `embed` and `head` must not use the stack.
    """

    layers: Callable[[Any], Any]
    embed: Callable[[Any, Any, jax.Array], jax.Array]
    block: Callable[[Any, jax.Array, Any, jax.Array], jax.Array]
    head: Callable[[Any, jax.Array, Any], Any]

    def loss(self, params: Any, batch: Any, key: jax.Array) -> Any:
        """The loss that the parts add up to, in the form that `parallelize` takes."""
        return loss_of_rows(self, params, batch, row_keys(key, len(jax.tree.leaves(batch)[0])))


def loss_of_rows(stages: Stages, params: Any, batch: Any, keys: jax.Array) -> Any:
    stack = stages.layers(params)

    def layer(x: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        weights = jax.tree.map(lambda leaf: leaf[index], stack)
        return stages.block(weights, x, batch, layer_keys(keys, index)), None

    mode = current_mode()
    x = stages.embed(params, batch, embedding_keys(keys))
    indices = jnp.arange(len(jax.tree.leaves(stack)[0]))
    x, _ = loop(layer, x, indices, eager=isinstance(mode, Sharded) and mode.eager)
    return stages.head(params, x, batch)


def loop(
    body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, *, eager: bool, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan`, but a Python loop when the step runs op by op, so that a debugger sees values."""
    if not eager:
        return jax.lax.scan(body, carry, xs, reverse=reverse)
    step = -1 if reverse else 1
    ys = []
    for index in range(len(jax.tree.leaves(xs)[0]))[::step]:
        carry, y = body(carry, jax.tree.map(lambda leaf, index=index: leaf[index], xs))
        ys.append(y)
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *ys[::step])
