"""Linear layers, in the two halves that tensor parallelism splits by column and by row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from spmdplan.model.parts import Block, ModelParts, Stack
from spmdplan.nn.adapters import Adapted, is_frozen
from spmdplan.nn.parameters import names_of, rounded
from spmdplan.ops.fp8 import ScaledProjection, in_fp8
from spmdplan.ops.names import ROWS, named
from spmdplan.ops.projection import Product, Projection
from spmdplan.ops.remat import MATMUL, WIDE_MATMUL


def project(x: jax.Array, *weights: nnx.Param, wide: bool = False) -> list[jax.Array]:
    """`x` times each weight, over the weight's first dimension: the column-split half of a layer.

    Give all the weights that read one input in one call, so that its gradient is reduced once.
    `wide` marks results that selective remat recomputes.
    """
    return _linear(x, weights, 1, WIDE_MATMUL if wide else MATMUL)


def combine(x: jax.Array, weight: nnx.Param) -> jax.Array:
    """`x` times a weight, over all but the weight's last dimension: the row-split half, reduced."""
    return _linear(x, [weight], len(names_of(weight)) - 1, MATMUL)[0]


def add_bias(x: jax.Array, bias: nnx.Param | None) -> jax.Array:
    return x if bias is None else (x + rounded(bias, x.dtype)).astype(x.dtype)


def with_fp8_blocks(parts: ModelParts) -> ModelParts:
    """The same model, in whose blocks `project` and `combine` multiply in fp8."""

    def apply(block: Block, *arguments: Any) -> Any:
        with in_fp8(True):
            return block.apply(*arguments)

    stacks = (Stack(tuple(replace(own, apply=partial(apply, own)) for own in stack.pattern)) for stack in parts.stacks)
    return replace(parts, stacks=tuple(stacks))


def _linear(x: jax.Array, weights: Sequence[Any], inner: int, kept_as: str) -> list[jax.Array]:
    """An adapter's first factor reads the same input as the weights, and so is multiplied along with them."""
    bases = [weight.base if isinstance(weight, Adapted) else weight for weight in weights]
    firsts = {id(weight.lora_a): weight.lora_a for weight in weights if isinstance(weight, Adapted)}
    if in_fp8.value:  # the factors are too thin to gain from it
        results = _products(x, bases, inner, ScaledProjection) + _products(x, list(firsts.values()), inner)
    else:
        results = _products(x, [*bases, *firsts.values()], inner)
    narrow = {key: checkpoint_name(y, MATMUL) for key, y in zip(firsts, results[len(bases) :])}

    def adapted(y: jax.Array, weight: Any) -> jax.Array:
        if not isinstance(weight, Adapted):
            return y
        [change] = _products(narrow[id(weight.lora_a)] * weight.scale, [weight.lora_b], 1)
        return y + change

    # Kept after the constraint, so that the backward pass never repeats the reduction.
    return [checkpoint_name(adapted(y, weight), kept_as) for y, weight in zip(results, weights)]


def _products(x: jax.Array, weights: Sequence[Any], inner: int, op: Callable[..., Any] = Projection) -> list[jax.Array]:
    if not weights:
        return []
    rows = (*ROWS, *[None] * x.ndim)[: x.ndim - inner]
    named_weights = zip(map(names_of, weights), weights)
    products = tuple(Product(rows, names[:inner], names[inner:], not is_frozen(own)) for names, own in named_weights)
    results = op(products)(x, [weight.get_value() for weight in weights])
    return [named(y, *p.rows, *p.outer) for y, p in zip(results, products)]
