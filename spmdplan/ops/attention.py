"""Causal attention, split by head. Under cp, an all-to-all trades a part of the row for a part of the heads."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.axes import BATCH
from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import Spec, ceil_div, ways
from spmdplan.ops.attention_kernels.blockwise import block_length, blockwise
from spmdplan.ops.attention_kernels.cudnn import MOST_DOCUMENT_COLUMNS, cudnn, document_columns, stand_in
from spmdplan.ops.attention_kernels.plain import USUAL, Scoring, plain
from spmdplan.ops.attention_kernels.splash import splash
from spmdplan.ops.declared import Attention, Kernel, Work, like
from spmdplan.ops.fused import FusedOp, with_gradient
from spmdplan.ops.modes import Sharded
from spmdplan.ops.names import ROWS, named
from spmdplan.ops.remat import ATTENTION

_NAMES = (*ROWS, "heads", "head_dim")

KERNELS: dict[str, Callable[..., jax.Array]] = {
    "cudnn": cudnn,
    "splash": splash,
    "blockwise": blockwise,
    "stand_in": stand_in,
}


def choose_kernel(chip: Chip, dtype: jnp.dtype, head_dim: int, by_document: bool = False) -> str:
    widest = 256 if chip.architecture == "sm90" else 128
    width = head_dim + (MOST_DOCUMENT_COLUMNS if by_document else 0)
    if chip.platform == "gpu" and dtype.itemsize == 2 and width % 8 == 0 and width <= widest:
        return "cudnn"
    return "splash" if chip.platform == "tpu" and dtype != jnp.float16 else "blockwise"


@dataclass(frozen=True)
class CausalAttention(FusedOp):
    """Takes q, k and v. If documents are kept apart, it also takes each token's position in its own."""

    scoring: Scoring = USUAL

    def reference(self, q: jax.Array, k: jax.Array, v: jax.Array, *documents: jax.Array) -> jax.Array:
        return plain(q, k, v, _starts(*documents) if documents else None, self.scoring)

    def declared(self, chip: Chip, q: jax.Array, k: jax.Array, v: jax.Array, *documents: jax.Array) -> jax.Array:
        if self.scoring != USUAL or v.shape != k.shape:
            return self.reference(q, k, v, *documents)
        kind = Attention(choose_kernel(chip, q.dtype, q.shape[-1], bool(documents)), bool(documents))
        declaration = partial(_declaration, kind, q.shape[2] // k.shape[2], q.dtype.itemsize)

        def forward(q: jax.Array, k: jax.Array, v: jax.Array, *documents: jax.Array) -> tuple[jax.Array, Any]:
            shapes = [like(q), jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)]
            results = declaration(backward=False)([q, k, v, *documents], shapes)
            out, log_total = (checkpoint_name(x, ATTENTION) for x in results)
            return out, ((q, k, v, out, log_total), documents)

        def backward(saved: Any, dout: jax.Array) -> tuple[jax.Array | None, ...]:
            kept, documents = saved
            gradients = declaration(backward=True)([*kept, dout, *documents], [like(x) for x in kept[:3]])
            return *gradients, *(None for _ in documents)

        return named(with_gradient(forward, backward, q, k, v, *documents), *_NAMES)

    def sharded(self, mode: Sharded, q: jax.Array, k: jax.Array, v: jax.Array, *documents: jax.Array) -> jax.Array:
        if self.scoring != USUAL or v.shape != k.shape:
            return self.reference(q, k, v, *documents)
        # Pinned as they are, so that any gather comes after the rotary embedding, in the compute dtype.
        kv_names = _NAMES if k.shape == q.shape else (*ROWS, "kv_heads", "head_dim")
        q, k, v = named(q, *_NAMES), named(k, *kv_names), named(v, *kv_names)
        return named(_on_each_device(mode, q, k, v, documents), *_NAMES)


def _starts(positions: jax.Array) -> jax.Array:
    """For each token, the index at which its document starts."""
    return jnp.arange(positions.shape[1]) - positions


def kv_heads_read(heads: int, group: int, parts: int) -> np.ndarray:
    """For each of `parts` equal runs of the heads, the kv heads that it reads, as `[parts, kv heads]`.

    A kernel wants each kv head to serve equally many heads, so one that a run shares unevenly is repeated.
    """
    run = ceil_div(heads, parts)
    wanted = np.minimum(np.arange(parts * run), heads - 1) // group
    return wanted.reshape(parts, run)[:, :: np.gcd(run, group)]


def _on_each_device(
    mode: Sharded, q: jax.Array, k: jax.Array, v: jax.Array, documents: Sequence[jax.Array]
) -> jax.Array:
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
            mine = jnp.asarray(kv_heads_read(heads, group, parts))[jax.lax.axis_index(by_head)]
            k, v = k[:, :, mine], v[:, :, mine]
        if mode.cp == 1:
            return [q, k, v, *map(_starts, documents)]
        # Each device attends over whole rows for its share of the heads, so causal work is equal on all.
        if k.shape[2] % mode.cp:
            read = kv_heads_read(here, here // k.shape[2], mode.cp).ravel()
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


def _declaration(kind: Attention, group: int, itemsize: int, backward: bool) -> Kernel:
    inputs, documents = "blhd,blkd,blkd", ",bl" if kind.masks_documents else ""
    return Kernel(
        f"{kind.kernel} attention by document" if kind.masks_documents else f"{kind.kernel} attention",
        f"{inputs},blhd,blh,blhd{documents}->{inputs}" if backward else f"{inputs}{documents}->blhd,blh",
        partial(attention_work, kind, group, itemsize, backward),
        whole="d",
        spans="l",
        groups=("k", "h"),
        transposes=3 if backward else 0,
        attention=kind,
    )


def gradient_flops(forward_flops: float) -> tuple[float, ...]:
    """Those of q, k and v take a matmul each, and the first two share that of the scores' gradient."""
    return 0.75 * forward_flops, 0.75 * forward_flops, 0.5 * forward_flops


def attention_work(
    kind: Attention, group: int, itemsize: int, backward: bool, sizes: Mapping[str, int], cp: int
) -> Work:
    rows, length, head_dim = sizes["b"], sizes["l"] * cp, sizes["d"]
    heads = ceil_div(sizes["h"], cp)
    kv_heads = kv_heads_read(sizes["h"], math.gcd(sizes["h"], group), cp).shape[1]
    q_bytes, kv_bytes = (rows * length * count * head_dim * itemsize for count in (heads, kv_heads))
    all_bytes = 2 * (q_bytes + kv_bytes)
    own_bytes = 2 * rows * sizes["l"] * (sizes["h"] + ceil_div(sizes["h"], group)) * head_dim * itemsize

    forward_flops = 2 * rows * heads * length**2 * head_dim  # two matmuls, over half of the scores
    # The backward pass has four matmuls and makes the scores again. Splash's two kernels repeat two of those.
    matmuls = 2 if not backward else 7 if kind.kernel == "splash" else 5
    moved, scratch, wider = 0.0, 4 * q_bytes / itemsize if backward else 0, 0.0
    if kind.kernel == "blockwise":  # Outside a fused kernel, the scores and their softmax pass through memory.
        moved = (12 if backward else 8) * rows * heads * length**2
        scratch += 12 * rows * heads * block_length(length) ** 2
    if kind.kernel == "cudnn" and kind.masks_documents:  # It works on copies that are wider by this share.
        wider = document_columns(length) / head_dim
        moved = (2 + wider) * all_bytes
    return Work(
        attention_flops=forward_flops * (1 + wider) * (matmuls / 2),
        model_flops=0 if backward else forward_flops,
        gradient_flops=gradient_flops(forward_flops) if backward else (),
        moved_bytes=moved,
        scratch_bytes=scratch,
        exchanged=(q_bytes, kv_bytes, kv_bytes, q_bytes) if cp > 1 else (),
        gathered=4 * rows * length if cp > 1 and kind.masks_documents and not backward else 0,
        kept_bytes=int(wider * q_bytes) + (all_bytes - own_bytes if cp > 1 else 0),
        exchanged_again=(q_bytes,) if cp > 1 else (),
    )
