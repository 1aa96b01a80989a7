"""Causal attention, split by head. Under cp, an all-to-all trades a part of the row for a part of the heads."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.axes import BATCH
from spmdplan.layout.rules import Spec, ceil_div, ways
from spmdplan.ops.attention_kernels import KERNELS, block_length, choose_kernel, document_columns, plain
from spmdplan.ops.declared import Attention, Kernel, Work, like
from spmdplan.ops.modes import ROWS, Planning, Sharded, current_mode, named, noted
from spmdplan.ops.remat import ATTENTION

_NAMES = (*ROWS, "heads", "head_dim")


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    """Attention over `[batch, length, heads, head_dim]`. With fewer kv heads, each serves a run of heads.

    `positions` gives each token's place in its document, as `[batch, length]`. It then sees no other document.
    """
    documents = [] if positions is None else [noted(positions.astype(jnp.int32), *ROWS)]
    match current_mode():
        case Planning() as planning:
            kernel = choose_kernel(planning.chip, q.dtype, q.shape[-1], bool(documents))
            return named(_declared(kernel, q.shape[2] // k.shape[2], q, k, v, documents), *_NAMES)
        case Sharded() as mode:
            # Pinned as they are, so that any gather comes after the rotary embedding, in the compute dtype.
            kv_names = _NAMES if k.shape == q.shape else (*ROWS, "kv_heads", "head_dim")
            q, k, v = named(q, *_NAMES), named(k, *kv_names), named(v, *kv_names)
            return named(_sharded(mode, q, k, v, documents), *_NAMES)
    return plain(q, k, v, *map(_starts, documents))


def _starts(positions: jax.Array) -> jax.Array:
    return jnp.arange(positions.shape[1]) - positions


def _kv_heads_read(heads: int, group: int, parts: int) -> np.ndarray:
    """For each of `parts` equal runs of the heads, the kv heads that it reads, as `[parts, kv heads]`.

    A kernel wants each kv head to serve equally many heads, so one that a run shares unevenly is repeated.
    """
    run = ceil_div(heads, parts)
    wanted = np.minimum(np.arange(parts * run), heads - 1) // group
    return wanted.reshape(parts, run)[:, :: np.gcd(run, group)]


def _sharded(mode: Sharded, q: jax.Array, k: jax.Array, v: jax.Array, documents: list[jax.Array]) -> jax.Array:
    kernel = KERNELS[mode.attention or choose_kernel(mode.chip, q.dtype, q.shape[-1], bool(documents))]
    rows, by_head = mode.rules.spec((BATCH, "heads"))
    heads, parts = q.shape[2], ways(by_head, mode.mesh.shape)
    group = heads // k.shape[2]
    in_step = group == 1 or k.shape[2] % parts == 0
    spec = (rows, (), by_head, ())
    kv_spec = spec if in_step else (rows, (), (), ())
    here = ceil_div(heads, parts)

    def arrange(q: jax.Array, k: jax.Array, v: jax.Array, *documents: jax.Array) -> list[jax.Array]:
        if not in_step:
            mine = jnp.asarray(_kv_heads_read(heads, group, parts))[jax.lax.axis_index(by_head)]
            k, v = k[:, :, mine], v[:, :, mine]
        if mode.cp == 1:
            return [q, k, v, *map(_starts, documents)]
        # Each device attends over whole rows for its share of the heads, so causal work is equal on all.
        if k.shape[2] % mode.cp:
            read = _kv_heads_read(here, here // k.shape[2], mode.cp).ravel()
            k, v = k[:, :, read], v[:, :, read]
        q = jnp.pad(q, [(0, 0), (0, 0), (0, -here % mode.cp), (0, 0)])
        whole = [jax.lax.all_to_all(x, "cp", 2, 1, tiled=True) for x in (q, k, v)]
        starts = [_starts(jax.lax.all_gather(x, "cp", axis=1, tiled=True)) for x in documents]
        return [checkpoint_name(x, ATTENTION) for x in (*whole, *starts)]

    def give_back(out: jax.Array) -> list[jax.Array]:
        return [jax.lax.all_to_all(out, "cp", 1, 2, tiled=True)[:, :, :here] if mode.cp > 1 else out]

    by_row: list[Spec] = [(rows, ())] * len(documents)
    inputs = list(zip([q, k, v, *documents], [spec, kv_spec, kv_spec, *by_row]))
    # Apart from its exchanges, the kernel can cover other traffic. If tp leaves the heads whole, each part's gradient
    # would be summed over it.
    if mode.ordered and mode.cp > 1 and parts == mode.mesh.shape.get("tp", 1):
        specs = [spec, spec, spec, *by_row]
        arranged = mode.per_device(arrange, inputs, specs)
        [out] = mode.per_device(lambda *pieces: [kernel(*pieces)], list(zip(arranged, specs)), [spec])
        [out] = mode.per_device(give_back, [(out, spec)], [spec])
    else:
        [out] = mode.per_device(lambda *pieces: give_back(kernel(*arrange(*pieces))), inputs, [spec])
    return mode.unpad(out, q.shape, spec)


def attention_work(
    kernel: str, group: int, itemsize: int, backward: bool, sizes: Mapping[str, int], cp: int, by_document: bool = False
) -> Work:
    rows, length, head_dim = sizes["b"], sizes["l"] * cp, sizes["d"]
    heads = ceil_div(sizes["h"], cp)
    kv_heads = _kv_heads_read(sizes["h"], math.gcd(sizes["h"], group), cp).shape[1]
    forward_flops = 2 * rows * heads * length**2 * head_dim  # two matmuls, over half of the scores
    blocked = kernel == "blockwise"
    matmuls = 7 if kernel == "splash" else 5  # backward: four, and the scores again; Splash's two kernels repeat two
    q_bytes, kv_bytes = (rows * length * count * head_dim * itemsize for count in (heads, kv_heads))
    own_bytes = 2 * rows * sizes["l"] * (sizes["h"] + ceil_div(sizes["h"], group)) * head_dim * itemsize
    # cuDNN keeps documents apart on copies of its arrays that are wider by this share.
    wider = document_columns(length) / head_dim if kernel == "cudnn" and by_document else 0
    all_bytes = 2 * (q_bytes + kv_bytes)
    copied_bytes = (2 + wider) * all_bytes if wider else 0
    return Work(
        attention_flops=forward_flops * (1 + wider) * (matmuls / 2 if backward else 1),
        model_flops=0 if backward else forward_flops,
        # Outside a fused kernel, the scores and their softmax pass through memory in float32.
        moved_bytes=blocked * (12 if backward else 8) * rows * heads * length**2 + copied_bytes,
        scratch_bytes=blocked * 12 * rows * heads * block_length(length) ** 2 + backward * 4 * q_bytes / itemsize,
        exchanged=(q_bytes, kv_bytes, kv_bytes, q_bytes) if cp > 1 else (),
        gathered=4 * rows * length if cp > 1 and by_document and not backward else 0,
        kept_bytes=int(wider * q_bytes) + (all_bytes - own_bytes if cp > 1 else 0),
        exchanged_again=(q_bytes,) if cp > 1 else (),
    )


def _declaration(kernel: str, group: int, q: jax.Array, backward: bool, by_document: bool) -> Kernel:
    inputs, documents = "blhd,blkd,blkd", ",bl" * by_document
    return Kernel(
        f"{kernel} attention by document" if by_document else f"{kernel} attention",
        f"{inputs},blhd,blh,blhd{documents}->{inputs}" if backward else f"{inputs}{documents}->blhd,blh",
        partial(attention_work, kernel, group, q.dtype.itemsize, backward, by_document=by_document),
        whole="d",
        spans="l",
        groups=("k", "h"),
        transposes=3 * backward,
        attention=Attention(kernel, by_document),
    )


def _declared_forward(
    kernel: str, group: int, q: jax.Array, k: jax.Array, v: jax.Array, documents: list[jax.Array]
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    outputs = [like(q), jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)]
    results = _declaration(kernel, group, q, False, bool(documents))([q, k, v, *documents], outputs)
    out, log_total = (checkpoint_name(x, ATTENTION) for x in results)
    return out, (q, k, v, out, log_total, *documents)


def _declared_backward(kernel: str, group: int, saved: tuple[jax.Array, ...], dout: jax.Array) -> tuple[Any, ...]:
    kept, documents = saved[:5], saved[5:]
    declared = _declaration(kernel, group, dout, True, bool(documents))
    return *declared([*kept, dout, *documents], [like(x) for x in kept[:3]]), [None] * len(documents)


_declared = jax.custom_vjp(lambda *args: _declared_forward(*args)[0], nondiff_argnums=(0, 1))
_declared.defvjp(_declared_forward, _declared_backward)
