"""The simplest way to give a model's parts: a model shown as an embedding, a repeated block and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from spmdplan.model.parts import Aux, Block, ModelParts, Stack


@dataclass(frozen=True)
class Stages:
    """What pipelines, per-layer remat and per-layer FSDP gathers need to know of a model.

    - `layers(params)` picks the part of the parameters that is stacked by layer on its first dimension.
    - `embed(params, batch, keys)` returns the stream: a floating-point array with the rows first, or a pytree of them.
    - `block(layer, x, batch, keys)` takes one layer's slice of the stack, and returns the next stream.
    - `head(params, x, batch)` returns the loss, or `(loss, aux)`.

    `keys` holds a random key for each row, which depends on the step, the layer and the row's place in the
    whole batch. `embed` and `head` must not use the stack.
    """

    layers: Callable[[Any], Any]
    embed: Callable[[Any, Any, jax.Array], Any]
    block: Callable[[Any, Any, Any, jax.Array], Any]
    head: Callable[[Any, Any, Any], Any]

    def loss(self, params: Any, batch: Any, key: jax.Array) -> Any:
        """The loss that the parts add up to, in the form that `parallelize` takes."""
        return parts_of(self).loss(params, batch, key)


def parts_of(stages: Stages) -> ModelParts:
    """One stack of one block, which gives no aux."""
    block = Block(stages.layers, lambda layer, x, context: (stages.block(layer, x, *context), Aux()))
    return ModelParts(
        entry=lambda params, context: stages.embed(params, *context),
        stacks=(Stack((block,)),),
        exit=lambda params, x, context: stages.head(params, x, context.batch),
    )
