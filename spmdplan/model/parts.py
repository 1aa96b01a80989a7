"""A model as the core sees it: an entry, any number of stacks, and an exit.

What passes from each part to the next is the stream: a pytree of floating-point arrays, each with the batch's rows
first. Every block keeps its structure, shapes and dtypes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.errors import InputError
from spmdplan.model.keys import embedding_keys, fold_keys, layer_keys, row_keys
from spmdplan.model.loss import Weighted, split_aux
from spmdplan.passes.loops import loop

Stream = Any


class Context(NamedTuple):
    """What a part is given besides its parameters and the stream."""

    batch: Any
    keys: jax.Array  # one for each row; a model with no stack gets a single key


class Aux(NamedTuple):
    """What a block gives besides the stream. Each value is a mean over the rows that the block saw."""

    losses: Mapping[str, Any] = MappingProxyType({})  # scalars, which are added to the mean loss
    metrics: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True)
class Block:
    """One kind of layer.

    - `layers(params)` picks its parameters and state, which are stacked by repeat on their first dimension.
    - `apply(layer, stream, context)` takes one slice of those, and returns the next stream and an `Aux`.
    - `update(layer, metrics)` returns the slice with new state. It runs once a step, on the whole batch's metrics.
    """

    layers: Callable[[Any], Any]
    apply: Callable[[Any, Stream, Context], tuple[Stream, Aux]]
    update: Callable[[Any, Mapping[str, jax.Array]], Any] | None = None

    def __call__(self, layer: Any, stream: Stream, context: Context) -> tuple[Stream, Aux]:
        """`apply`, with its results checked, and its `Aux` in float32."""
        results = self.apply(layer, stream, context)
        if not (isinstance(results, tuple) and len(results) == 2 and isinstance(results[1], Aux)):
            raise InputError("a Block must return the stream and an Aux, which may be Aux()")
        result, aux = results
        _require_alike(stream, result)
        losses, metrics = ({name: jnp.asarray(x, jnp.float32) for name, x in own.items()} for own in aux)
        for name, loss in losses.items():
            if loss.shape:
                raise InputError(f"a block's side loss {name} has shape {loss.shape}; return its mean")
        return result, Aux(losses, metrics)


@dataclass(frozen=True)
class Stack:
    """A pattern of blocks that repeats, as often as their parameters' first dimension says."""

    pattern: tuple[Block, ...]

    def layers(self, params: Any) -> list[Any]:
        return [block.layers(params) for block in self.pattern]

    def keys_of(self, position: int, keys: jax.Array) -> jax.Array:
        """The keys of one block in the pattern, from those of the repeat."""
        return keys if len(self.pattern) == 1 else fold_keys(keys, position)


@dataclass(frozen=True, kw_only=True)
class ModelParts:
    """`entry(params, context)` makes the stream, and `exit(params, stream, context)` returns the loss.

    Neither may use a stack's parameters. A model in which nothing repeats is only an exit, whose stream is None.
    """

    entry: Callable[[Any, Context], Stream] | None = None
    stacks: tuple[Stack, ...] = ()
    exit: Callable[[Any, Stream, Context], Any]

    def __post_init__(self) -> None:
        if (self.entry is None) != (not self.stacks) or not all(stack.pattern for stack in self.stacks):
            raise InputError("a model's parts need an entry and stacks together, and a block in each stack")

    def loss(self, params: Any, batch: Any, key: jax.Array) -> Any:
        """The loss that the parts add up to, in the form that `parallelize` takes."""
        if not self.stacks:
            return self.exit(params, None, Context(batch, key))
        loss, exit_aux, block_aux = self.run(params, Context(batch, row_keys(key, len(jax.tree.leaves(batch)[0]))))
        aux = all_aux(exit_aux, block_aux)
        return loss if aux is None else (loss, aux)

    def run(self, params: Any, context: Context, eager: bool = False) -> tuple[Any, Any, list[list[Aux]]]:
        """The loss with its side losses, the exit's aux, and the `Aux` of each block of each stack."""
        assert self.entry is not None
        batch, keys = context
        stream, layers_before, block_aux = self.entry(params, Context(batch, embedding_keys(keys))), 0, []
        for stack in self.stacks:
            layers = stack.layers(params)
            stream, aux = _run_stack(stack, layers, stream, context, layers_before, eager)
            layers_before += len(jax.tree.leaves(layers)[0])
            block_aux.append(aux)
        loss, exit_aux = split_aux(self.exit(params, stream, Context(batch, layer_keys(keys, layers_before))))
        return with_side_losses(loss, block_aux), exit_aux, block_aux


def _run_stack(
    stack: Stack, layers: list[Any], stream: Stream, context: Context, layers_before: int, eager: bool
) -> tuple[Stream, list[Aux]]:
    def repeat(stream: Stream, index: jax.Array) -> tuple[Stream, list[Aux]]:
        slices = jax.tree.map(lambda leaf: leaf[index], layers)
        keys, given = layer_keys(context.keys, index, layers_before), []
        for position, (block, layer) in enumerate(zip(stack.pattern, slices)):
            stream, aux = block(layer, stream, Context(context.batch, stack.keys_of(position, keys)))
            given.append(aux)
        return stream, given

    return loop(repeat, stream, jnp.arange(len(jax.tree.leaves(layers)[0])), eager=eager)


def side_loss(block_aux: Any) -> jax.Array | None:
    """The sum of all the losses in a pytree of `Aux`, or None if it has none."""
    each = jax.tree.leaves(block_aux, is_leaf=lambda node: isinstance(node, Aux))
    losses = [loss.sum() for aux in each for loss in aux.losses.values()]
    return sum(losses[1:], losses[0]) if losses else None


def with_side_losses(loss: Any, block_aux: Any) -> Any:
    """Either form of a loss, with the blocks' side losses added to its mean."""
    if (side := side_loss(block_aux)) is None:
        return loss
    if isinstance(loss, Weighted):
        return Weighted(loss.sum + jax.lax.stop_gradient(loss.weight) * side, loss.weight)
    return loss + side


def all_aux(exit_aux: Any, block_aux: list[list[Aux]]) -> Any:
    """A step's aux. If blocks give any, it has an `Aux` for each block of each stack, with the repeats first."""
    return {"exit": exit_aux, "stacks": block_aux} if jax.tree.leaves(block_aux) else exit_aux


def _require_alike(stream: Stream, result: Any) -> None:
    def shown(tree: Any) -> str:
        leaves = [described(x) for x in jax.tree.leaves(tree)]
        return (
            described(tree)
            if isinstance(tree, jax.Array) or not leaves
            else f"a {type(tree).__name__} of {', '.join(leaves)}"
        )

    structure: Any = jax.tree.structure(stream)
    if structure != jax.tree.structure(result) or shown(stream) != shown(result):
        raise InputError(
            f"stages.block turns {shown(stream)} into {shown(result)}; it must keep the shape and dtype of each array, "
            "and the structure that holds them"
        )


def described(x: Any) -> str:
    """For a message."""
    return f"{x.dtype}{x.shape}" if isinstance(x, jax.Array) else f"a {type(x).__name__}"
