"""Causal attention on one device. Each kernel takes `[batch, length, heads, head_dim]`, grouped or not.

With `starts`, which gives each token the index at which its document starts, a token sees only its own document.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import ceil_div
from spmdplan.ops.remat import ATTENTION

STAND_IN = "cudnn_stand_in"  # names the stand-in's ops in a compiled program
_STAND_IN_FLOPS = "attention_flops_"  # starts the name of one of them, which ends with the FLOPs that cuDNN would do

_MASKED = -1e30
_TPU_LANES = 128
_MOST_DOCUMENT_COLUMNS = 32
_APART = 2.0**10  # exact in 16 bits; its square is taken off the score of a key in another document

Starts = jax.Array | None


def choose_kernel(chip: Chip, dtype: jnp.dtype, head_dim: int, by_document: bool = False) -> str:
    platform, widest = chip.platform, 256 if chip.architecture == "sm90" else 128
    width = head_dim + (_MOST_DOCUMENT_COLUMNS if by_document else 0)
    if platform == "gpu" and dtype.itemsize == 2 and width % 8 == 0 and width <= widest:
        return "cudnn"
    return "splash" if platform == "tpu" and dtype != jnp.float16 else "blockwise"


def plain(q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts = None) -> jax.Array:
    """The textbook formula, which holds all the scores: the reference for the others."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = _dot("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    visible = jnp.tri(q.shape[1], dtype=bool)
    if starts is not None:
        visible &= (starts[:, :, None] == starts[:, None, :])[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, _MASKED))
    return _dot("bhqk,bkhd->bqhd", weights.astype(v.dtype), v).astype(q.dtype)


def cudnn(q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts = None) -> jax.Array:
    scale = q.shape[-1] ** -0.5
    attend = partial(jax.nn.dot_product_attention, scale=scale, is_causal=True, implementation="cudnn")
    return _with_document_columns(attend, q, k, v, starts)


def document_columns(length: int) -> int:
    """How much wider cuDNN's heads are made to keep a row's documents apart: a column for each bit of their count."""
    return 16 if length <= 2**16 else _MOST_DOCUMENT_COLUMNS


def _with_document_columns(
    attend: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts
) -> jax.Array:
    """Keeps documents apart in a kernel that knows only the causal mask, with no length x length array.

    Documents are numbered along the row. A query's new columns mark the bits that its number has, and a key's those
    that its number lacks. Within a document no column is marked on both sides, so exactly zero is added to the score.
    An earlier document lacks some bit of a later one's, so its score falls far enough that its weight is exactly zero.
    """
    if starts is None:
        return attend(q, k, v)
    numbers = jnp.cumsum(jnp.diff(starts, prepend=starts[:, :1]) != 0, axis=1)
    has_bit = (numbers[:, :, None, None] >> jnp.arange(document_columns(q.shape[1]))) & 1

    def widened(x: jax.Array, columns: jax.Array) -> jax.Array:
        return jnp.concatenate([x, jnp.broadcast_to(columns.astype(x.dtype), (*x.shape[:3], columns.shape[-1]))], -1)

    wide = widened(q, _APART * has_bit), widened(k, _APART * (has_bit - 1)), widened(v, jnp.zeros_like(has_bit))
    return attend(*wide)[..., : q.shape[-1]]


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
    segments = None if starts is None else splash_attention.SegmentIds(*[_lengthen(starts, full)] * 2)
    out = jax.vmap(kernel)(*(_lengthen(x, full).swapaxes(1, 2) for x in (q, k, v)), segments)
    return out.swapaxes(1, 2)[:, :length]


def block_length(length: int) -> int:
    """The blockwise kernel's block: as even a cut of the row as the largest block allows."""
    return ceil_div(length, ceil_div(length, 128 if length <= 2048 else 512))


def blockwise(q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts = None) -> jax.Array:
    """Flash attention in plain XLA. It holds one block of scores at a time, and skips masked blocks."""
    batch, length, heads, head_dim = q.shape
    block, kv_heads = block_length(length), k.shape[2]
    full = ceil_div(length, block) * block

    def cut(x: jax.Array) -> jax.Array:  # to [blocks, batch, kv_heads, group x block, head_dim]
        x = _lengthen(x, full).reshape(batch, full // block, block, kv_heads, -1, head_dim)
        return x.transpose(1, 0, 3, 4, 2, 5).reshape(full // block, batch, kv_heads, -1, head_dim)

    starts = None if starts is None else _lengthen(starts, full).reshape(batch, -1, block).swapaxes(0, 1)
    out = _flash(cut(q), cut(k), cut(v), starts).reshape(full // block, batch, heads, block, head_dim)
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, full, heads, head_dim)[:, :length]


def _lengthen(x: jax.Array, length: int) -> jax.Array:
    """Pads the row's end, which the causal mask hides from every real token."""
    return jnp.pad(x, [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]) if length > x.shape[1] else x


def _dot(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)


def _scores(q: jax.Array, k: jax.Array, starts: Starts, i: jax.Array, j: jax.Array) -> jax.Array:
    """Of block i's queries against block j's keys."""
    block, queries = k.shape[-2], q.shape[-2]
    visible = (jnp.arange(queries) % block)[:, None] + (i - j) * block >= jnp.arange(block)
    if starts is not None:
        visible &= jnp.tile(starts[i], queries // block)[:, None, :, None] <= j * block + jnp.arange(block)
    return jnp.where(visible, _dot("bhqd,bhkd->bhqk", q[i], k[j]) * q.shape[-1] ** -0.5, _MASKED)


def _over_visible(visit: Callable[..., Any], starts: Starts, i: jax.Array, running: Any) -> Any:
    """Visits the blocks of keys that block i's queries can see: from the start of their earliest document on."""
    first = 0 if starts is None else jnp.clip(_least(starts[i]) // starts.shape[-1], 0, i)
    return jax.lax.fori_loop(first, i + 1, visit, running)


# Under `vmap` it gives one value for all entries. A loop with a bound for each would copy its whole state every turn.
_least = jax.custom_batching.custom_vmap(lambda x: x.min())
_least.def_vmap(lambda size, is_batched, x: (_least(x), False))


def _flash_forward(q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts) -> tuple[jax.Array, tuple[Any, ...]]:
    def attend(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        def visit(j: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            top, total, out = running
            scores = _scores(q, k, starts, i, j)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            out = out * decay + _dot("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[j])
            return new_top, total * decay + weights.sum(-1, keepdims=True), out

        zeros = jnp.zeros(q.shape[1:], jnp.float32)
        top, total, out = _over_visible(visit, starts, i, (zeros[..., :1] + _MASKED, zeros[..., :1], zeros))
        return (out / total).astype(q.dtype), (top + jnp.log(total))[..., 0]

    out, log_total = (checkpoint_name(x, ATTENTION) for x in jax.lax.map(attend, jnp.arange(len(q))))
    return out, (q, k, v, starts, out, log_total)


def _flash_backward(saved: tuple[Any, ...], dout: jax.Array) -> tuple[jax.Array | None, ...]:
    q, k, v, starts, out, log_total = saved

    def attend(sums: Any, i: jax.Array) -> tuple[Any, jax.Array]:
        mean = (dout[i].astype(jnp.float32) * out[i]).sum(-1, keepdims=True)

        def visit(j: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            dq, dk, dv = running
            weights = jnp.exp(_scores(q, k, starts, i, j) - log_total[i][..., None])
            dscores = weights * (_dot("bhqd,bhkd->bhqk", dout[i], v[j]) - mean) * q.shape[-1] ** -0.5
            weights, dscores = weights.astype(q.dtype), dscores.astype(q.dtype)
            return (
                dq + _dot("bhqk,bhkd->bhqd", dscores, k[j]),
                dk.at[j].set(dk[j] + _dot("bhqk,bhqd->bhkd", dscores, q[i])),
                dv.at[j].set(dv[j] + _dot("bhqk,bhqd->bhkd", weights, dout[i])),
            )

        dq, dk, dv = _over_visible(visit, starts, i, (jnp.zeros(q.shape[1:], jnp.float32), *sums))
        return (dk, dv), dq.astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32)
    (dk, dv), dq = jax.lax.scan(attend, (zeros, zeros), jnp.arange(len(q)))
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


_flash = jax.custom_vjp(lambda *args: _flash_forward(*args)[0])
_flash.defvjp(_flash_forward, _flash_backward)


@jax.named_scope(STAND_IN)
def _stand_in_forward(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Not attention: it holds cuDNN's buffers, for audits by a compiler that has no GPU. It is never run."""
    q, k, v = jax.lax.optimization_barrier((q, k, v))
    shared = (k + v).sum(2, keepdims=True)
    with _counted(q, matmuls=2):
        out = q + shared
    results = jax.lax.optimization_barrier((out, q.sum(-1, jnp.float32)))
    out, log_total = (checkpoint_name(x, ATTENTION) for x in results)
    return out, (q, k, v, out, log_total)


@jax.named_scope(STAND_IN)
def _stand_in_backward(saved: tuple[jax.Array, ...], dout: jax.Array) -> tuple[jax.Array, ...]:
    q, k, v, out, log_total, dout = jax.lax.optimization_barrier((*saved, dout))
    product = q * out * dout
    with _counted(q, matmuls=5):
        sums = product * log_total[..., None]
    sums = jax.lax.optimization_barrier(sums)  # cuDNN sums dq in float32
    shared = sums.sum(2, keepdims=True).astype(q.dtype)
    return jax.lax.optimization_barrier((sums.astype(q.dtype), k * shared, v * shared))


def _counted(q: jax.Array, matmuls: int) -> AbstractContextManager[None]:
    return jax.named_scope(f"{_STAND_IN_FLOPS}{_causal_flops(q, matmuls)}")


_stand_in = jax.custom_vjp(lambda q, k, v: _stand_in_forward(q, k, v)[0])
_stand_in.defvjp(_stand_in_forward, _stand_in_backward)


def cudnn_flops(equation: Any) -> int:
    """If this equation is a call of cuDNN, or the one that counts for its stand-in."""
    name = equation.primitive.name
    if name.startswith("dot_product_attention_"):
        return _causal_flops(equation.invars[0].aval, matmuls=5 if "_bwd" in name else 2)
    return stand_in_flops(str(equation.source_info.name_stack)) if name in ("add", "mul") else 0


def stand_in_flops(scope: str) -> int:
    """Those that `_counted` wrote into an op's name, or 0."""
    return int(found[1]) if (found := re.search(rf"{_STAND_IN_FLOPS}(\d+)", scope)) else 0


def _causal_flops(q: jax.Array, matmuls: int) -> int:
    return matmuls * q.size * q.shape[-3]


KERNELS: dict[str, Callable[..., jax.Array]] = {
    "cudnn": cudnn,
    "splash": splash,
    "blockwise": blockwise,
    "stand_in": lambda q, k, v, starts=None: _with_document_columns(_stand_in, q, k, v, starts),
}
