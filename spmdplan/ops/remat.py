"""Remat policies: allow-lists of what a block keeps for its backward pass."""

from collections.abc import Callable
from typing import Any

import jax

from spmdplan.layout.strategy import Remat

MATMUL = "spmdplan.matmul"
WIDE_MATMUL = "spmdplan.wide_matmul"  # a feed-forward's hidden layer: most of a block's activation bytes
ATTENTION = "spmdplan.attention"
CHOICES = "spmdplan.choices"  # each token's experts, which every policy keeps

_policies = jax.checkpoint_policies
_narrow = _policies.save_only_these_names(MATMUL, ATTENTION, CHOICES)
_wide = _policies.save_only_these_names(WIDE_MATMUL)


def _selective(primitive: Any, *args: Any, **params: Any) -> bool:
    # JAX's cuDNN wrapper has no way to name its softmax statistics, so its primitive is kept by name.
    return primitive.name.startswith("dot_product_attention_fwd") or _narrow(primitive, *args, **params)


def _none(*args: Any, **params: Any) -> bool:
    # The last two are for blocks that multiply by their weights without `spmdplan.nn`.
    keeps = _selective, _wide, _policies.dots_with_no_batch_dims_saveable, _is_convolution
    return any(keep(*args, **params) for keep in keeps)


def _is_convolution(primitive: Any, *args: Any, **params: Any) -> bool:
    return primitive.name == "conv_general_dilated"


_POLICIES: dict[Remat, Callable[..., Any]] = {
    "none": _none,
    "selective": _selective,
    "full": _policies.save_only_these_names(CHOICES),
}


def checkpointed(block: Callable[..., Any], remat: Remat) -> Callable[..., Any]:
    # The forward and backward passes are separate loops, so XLA cannot merge a recomputation away.
    return jax.checkpoint(block, policy=_POLICIES[remat], prevent_cse=False)
