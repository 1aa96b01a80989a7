"""The TPU's Splash attention."""

from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.rules import ceil_div
from spmdplan.ops.attention_kernels.plain import Starts, lengthened
from spmdplan.ops.remat import ATTENTION

_TPU_LANES = 128


def splash(q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts = None, interpret: bool = False) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention  # slow to import, and only TPUs need it

    _, length, heads, head_dim = q.shape
    full = ceil_div(length, _TPU_LANES) * _TPU_LANES
    block = next(size for size in (512, 256, _TPU_LANES) if full % size == 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": block for name in names}
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([splash_attention.CausalMask((full, full))] * heads),
        block_sizes=splash_attention.BlockSizes(**blocks),
        residual_checkpoint_name=ATTENTION,
        interpret=interpret,
    )
    q = (q.astype(jnp.float32) * head_dim**-0.5).astype(q.dtype)  # the kernel does not scale
    segments = None if starts is None else splash_attention.SegmentIds(*[lengthened(starts, full)] * 2)
    out = jax.vmap(kernel)(*(lengthened(x, full).swapaxes(1, 2) for x in (q, k, v)), segments)
    return out.swapaxes(1, 2)[:, :length]
