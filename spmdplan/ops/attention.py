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
from spmdplan.ops.attention_kernels.cudnn import (
    CUDNN_BLOCK,
    MOST_DOCUMENT_COLUMNS,
    cudnn,
    document_columns,
    stand_in,
    with_one_width,
)
from spmdplan.ops.attention_kernels.plain import USUAL, Scoring, plain, visible_pairs, worked_pairs
from spmdplan.ops.attention_kernels.splash import splash, splash_block
from spmdplan.ops.declared import Attention, Kernel, Work, like
from spmdplan.ops.fused import FusedOp, with_gradient
from spmdplan.ops.modes import Sharded
from spmdplan.ops.names import ROWS, named
from spmdplan.ops.remat import ATTENTION

# The matmuls over the scores in each pass: how many are as wide as q's heads, and how many as v's. A backward pass
# makes the scores again. Splash has two kernels for it, which go by these names, and so repeats two matmuls.
SCORE_MATMULS = {"fwd": (1, 1), "dq": (2, 1), "dkv": (2, 2), "whole backward": (3, 2)}

KERNELS: dict[str, Callable[..., jax.Array]] = {
    "cudnn": cudnn,
    "splash": splash,
    "blockwise": blockwise,
    "stand_in": stand_in,
}


def choose_kernel(
    chip: Chip, dtype: jnp.dtype, head_dim: int, by_document: bool = False, is_capped: bool = False
) -> str:
    widest = 256 if chip.architecture == "sm90" else 128
    width = head_dim + (MOST_DOCUMENT_COLUMNS if by_document else 0)
    if chip.platform == "gpu" and dtype.itemsize == 2 and width % 8 == 0 and width <= widest and not is_capped:
        return "cudnn"
    return "splash" if chip.platform == "tpu" and dtype != jnp.float16 else "blockwise"


@dataclass(frozen=True)
class CausalAttention(FusedOp):
    """Takes q, k and v. If documents are kept apart, it also takes each token's position in its own."""

    scoring: Scoring = USUAL

    def reference(self, q: jax.Array, k: jax.Array, v: jax.Array, *documents: jax.Array) -> jax.Array:
        return plain(q, k, v, _starts(*documents) if documents else None, self.scoring)

    def declared(self, chip: Chip, q: jax.Array, k: jax.Array, v: jax.Array, *documents: jax.Array) -> jax.Array:
        widths, is_capped = (q.shape[-1], v.shape[-1]), self.scoring.soft_cap is not None
        kind = Attention(
            choose_kernel(chip, q.dtype, max(widths), bool(documents), is_capped), bool(documents), is_capped
        )
        group = q.shape[2] // k.shape[2]

        def declaration(q: jax.Array, v: jax.Array, backward: bool) -> Kernel:
            work = partial(
                attention_work, kind, group, q.dtype.itemsize, backward, window=self.scoring.window, widths=widths
            )
            return _declaration(kind, "d" if q.shape[-1] == v.shape[-1] else "e", backward, work)

        def forward(q: jax.Array, k: jax.Array, v: jax.Array, *documents: jax.Array) -> tuple[jax.Array, Any]:
            shapes = [
                jax.ShapeDtypeStruct((*q.shape[:3], v.shape[-1]), q.dtype),
                jax.ShapeDtypeStruct(q.shape[:3], jnp.float32),
            ]
            results = declaration(q, v, backward=False)([q, k, v, *documents], shapes)
            out, log_total = (checkpoint_name(x, ATTENTION) for x in results)
            return out, ((q, k, v, out, log_total), documents)

        def backward(saved: Any, dout: jax.Array) -> tuple[jax.Array | None, ...]:
            kept, documents = saved
            kernel = declaration(kept[0], kept[2], backward=True)
            return *kernel([*kept, dout, *documents], [like(x) for x in kept[:3]]), *(None for _ in documents)

        def attend(*heads: jax.Array) -> jax.Array:
            return with_gradient(forward, backward, *heads, *documents)

        out = with_one_width(attend, q, k, v) if kind.kernel == "cudnn" else attend(q, k, v)
        return named(out, *ROWS, "heads", _value_name(q, v))

    def sharded(self, mode: Sharded, q: jax.Array, k: jax.Array, v: jax.Array, *documents: jax.Array) -> jax.Array:
        # Pinned as they are, so that any gather comes after the rotary embedding, in the compute dtype.
        kv_heads, value_name = "heads" if k.shape == q.shape else "kv_heads", _value_name(q, v)
        q, k = named(q, *ROWS, "heads", "head_dim"), named(k, *ROWS, kv_heads, "head_dim")
        v = named(v, *ROWS, kv_heads, value_name)
        return named(_on_each_device(mode, self.scoring, q, k, v, documents), *ROWS, "heads", value_name)


def _value_name(q: jax.Array, v: jax.Array) -> str | None:
    """Values of another size than the queries keep whatever name the model gave to that size."""
    return "head_dim" if q.shape[-1] == v.shape[-1] else None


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
    mode: Sharded, scoring: Scoring, q: jax.Array, k: jax.Array, v: jax.Array, documents: Sequence[jax.Array]
) -> jax.Array:
    is_capped = scoring.soft_cap is not None
    name = choose_kernel(mode.chip, q.dtype, max(q.shape[-1], v.shape[-1]), bool(documents), is_capped)
    # The stand-in is for cuDNN, which a layer with a cap never uses, though the model's other layers may.
    kernel = partial(KERNELS[name if is_capped else mode.attention or name], scoring=scoring)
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
    return mode.unpad(out, (*q.shape[:3], v.shape[-1]), spec)


def _declaration(kind: Attention, value: str, backward: bool, work: Callable[..., Work]) -> Kernel:
    """`value` is the letter for the size of v's heads."""
    inputs, out, documents = f"blhd,blkd,blk{value}", f"blh{value}", ",bl" if kind.masks_documents else ""
    return Kernel(
        f"{kind.kernel} attention by document" if kind.masks_documents else f"{kind.kernel} attention",
        f"{inputs},{out},blh,{out}{documents}->{inputs}" if backward else f"{inputs}{documents}->{out},blh",
        work,
        whole=f"d{value}",
        spans="l",
        groups=("k", "h"),
        transposes=3 if backward else 0,
        attention=kind,
    )


def gradient_flops(forward_flops: float, values_share: float = 0.5) -> tuple[float, ...]:
    """Those of q, k and v take a matmul each, and the first two share that of the scores' gradient.

    That last one and v's own are as wide as v, whose matmul is `values_share` of the forward pass.
    """
    for_values = values_share * forward_flops
    return forward_flops - for_values / 2, forward_flops - for_values / 2, for_values


def attention_work(
    kind: Attention,
    group: int,
    itemsize: int,
    backward: bool,
    sizes: Mapping[str, int],
    cp: int,
    window: int | None = None,
    widths: tuple[int, int] | None = None,
) -> Work:
    """`widths` are the sizes of the model's heads of q and of v. The kernel's own, in `sizes`, may be padded."""
    rows, length, padded = sizes["b"], sizes["l"] * cp, (sizes["d"], sizes.get("e", sizes["d"]))
    widths = widths or padded
    heads = ceil_div(sizes["h"], cp)
    kv_heads = kv_heads_read(sizes["h"], math.gcd(sizes["h"], group), cp).shape[1]
    q_bytes, out_bytes, k_bytes, v_bytes = (
        rows * length * count * width * itemsize for count in (heads, kv_heads) for width in widths
    )
    all_bytes = q_bytes + k_bytes + v_bytes + out_bytes
    own_bytes = rows * sizes["l"] * (sizes["h"] + ceil_div(sizes["h"], group)) * sum(widths) * itemsize

    forward_flops = 2 * rows * heads * visible_pairs(length, window) * sum(widths)
    block = {"blockwise": block_length(length), "splash": splash_block(length)}.get(kind.kernel, CUDNN_BLOCK)
    scores = rows * heads * worked_pairs(length, window, block)
    passes = ["fwd"] if not backward else ["dq", "dkv"] if kind.kernel == "splash" else ["whole backward"]
    columns = sum(count * width for own in passes for count, width in zip(SCORE_MATMULS[own], padded))
    queries = rows * length * heads * padded[0]
    moved, scratch, wider = 0.0, 4 * queries if backward else 0, 0.0
    if kind.kernel == "blockwise":  # Outside a fused kernel, the scores and their softmax pass through memory.
        moved = (24 if backward else 16) * scores
        scratch += 12 * rows * heads * block**2
    if kind.kernel == "blockwise" and kind.is_capped:
        # A cap leaves a GPU no other kernel, so the rest of its compiled loop is priced too. Each turn copies out its
        # blocks, and adds to each float32 sum in four passes. These are the columns of both, for one query.
        shared = sum(widths) * kv_heads / heads
        copied, summed = (sum(widths) + shared, widths[0] + shared) if backward else (widths[0] + shared, widths[1])
        moved += scores / block * (2 * itemsize * copied + 16 * summed)
    if kind.kernel == "cudnn" and kind.masks_documents:  # It works on copies that are wider by this share.
        wider = document_columns(length) / padded[0]
        moved = (2 + wider) * all_bytes
    return Work(
        attention_flops=2 * scores * columns * (1 + wider),
        model_flops=0 if backward else forward_flops,
        gradient_flops=gradient_flops(forward_flops, widths[1] / sum(widths)) if backward else (),
        moved_bytes=moved,
        scratch_bytes=scratch,
        exchanged=(q_bytes, k_bytes, v_bytes, out_bytes) if cp > 1 else (),
        gathered=4 * rows * length if cp > 1 and kind.masks_documents and not backward else 0,
        kept_bytes=int(wider * queries * itemsize) + (all_bytes - own_bytes if cp > 1 else 0),
        exchanged_again=(out_bytes,) if cp > 1 else (),
    )
