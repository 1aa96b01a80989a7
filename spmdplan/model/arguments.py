"""Checks what a user gives to `parallelize`, and puts it in the form that the core calls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from spmdplan.errors import InputError
from spmdplan.model.parts import Block, ModelParts, Stack
from spmdplan.model.stages import Stages, parts_of
from spmdplan.model.tree import is_key
from spmdplan.ops.stock_attention import with_stock_attention


def checked_parts(init: Any, loss: Any, optimizer: Any, stages: Any) -> ModelParts:
    if not callable(init) or isinstance(init, nnx.Module | linen.Module):
        raise InputError(f"init must be a function from a random key to the model, not a {type(init).__name__}")
    if not callable(loss):
        raise InputError(f"loss must be a function of (params, batch, key), not a {type(loss).__name__}")
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise InputError(f"optimizer must be an Optax transformation, such as optax.adamw(1e-3), not {optimizer!r}")
    if stages is None:
        return _plannable(ModelParts(exit=lambda params, stream, context: loss(params, *context)))
    if not isinstance(stages, Stages | ModelParts):
        raise InputError(f"stages must be a spmdplan.Stages, not {stages!r}; the number of stages is pp")
    if loss != stages.loss:
        raise InputError(
            "with `stages`, it is they that are trained, and anything else in `loss` would be lost; "
            "pass stages.loss as the loss, and put any other term in stages.head"
        )
    return _plannable(parts_of(stages) if isinstance(stages, Stages) else stages)


def plannable_init(init: Callable[[jax.Array], Any]) -> Callable[[jax.Array], Any]:
    """Linen's `init` runs the model, so it too may call cuDNN."""
    return with_stock_attention(init)


def _plannable(parts: ModelParts) -> ModelParts:
    """The same parts, in which a call of cuDNN's attention is a fused operation, and so needs no GPU."""

    def block(own: Block) -> Block:
        return replace(own, apply=with_stock_attention(own.apply))

    return replace(
        parts,
        entry=with_stock_attention(parts.entry) if parts.entry else None,
        stacks=tuple(Stack(tuple(map(block, stack.pattern))) for stack in parts.stacks),
        exit=with_stock_attention(parts.exit),
    )


def abstract_batch(batch: Any) -> Any:
    leaves = {f"batch{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(batch)}
    rows = {np.shape(leaf)[:1] for leaf in leaves.values()}
    if len(rows) != 1 or rows & {(), (0,)}:
        shapes = ", ".join(f"{name} is {np.shape(leaf)}" for name, leaf in list(leaves.items())[:8]) or "it has none"
        raise InputError(f"the batch's arrays must all have its rows first; {shapes}")
    for name, leaf in leaves.items():
        is_array = isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
        if not is_array or getattr(leaf.dtype, "kind", "") in set("OSUMm"):
            raise InputError(f"the batch must hold NumPy or JAX arrays of numbers, and {name} is none")
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype if is_key(x) else jax.dtypes.canonicalize_dtype(x.dtype)), batch
    )
