"""The TPU's Splash attention."""

import re
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.rules import ceil_div
from spmdplan.ops.attention_kernels.plain import USUAL, Scoring, Starts, lengthened
from spmdplan.ops.remat import ATTENTION

_TPU_LANES = 128
_CALL = "window_and_widths_"


def splash_block(length: int) -> int:
    return next(size for size in (512, 256, _TPU_LANES) if ceil_div(length, _TPU_LANES) * _TPU_LANES % size == 0)


def splash(
    q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts = None, scoring: Scoring = USUAL, interpret: bool = False
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention  # slow to import, and only TPUs need it

    _, length, heads, head_dim = q.shape
    full, window = ceil_div(length, _TPU_LANES) * _TPU_LANES, scoring.on_row(length).window
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": splash_block(length) for name in names}
    square = full, full
    mask = splash_attention.LocalMask(square, (window - 1, 0), 0) if window else splash_attention.CausalMask(square)
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([mask] * heads),
        block_sizes=splash_attention.BlockSizes(**blocks),
        attn_logits_soft_cap=scoring.soft_cap,
        residual_checkpoint_name=ATTENTION,
        interpret=interpret,
    )
    q = (q.astype(jnp.float32) * scoring.factor(head_dim)).astype(q.dtype)  # the kernel does not scale
    segments = None if starts is None else splash_attention.SegmentIds(*[lengthened(starts, full)] * 2)
    with jax.named_scope(f"{_CALL}{window or full}_{head_dim}_{v.shape[-1]}"):
        out = jax.vmap(kernel)(*(lengthened(x, full).swapaxes(1, 2) for x in (q, k, v)), segments)
    return out.swapaxes(1, 2)[:, :length]


def splash_call(scope: str) -> tuple[int, ...] | None:
    """The window and the two head sizes that `splash` wrote into an op's name, since a compiled kernel hides them."""
    found = re.search(rf"{_CALL}(\d+)_(\d+)_(\d+)", scope)
    return tuple(map(int, found.groups())) if found else None
