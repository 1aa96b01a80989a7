"""Cross-entropy against an output table, split by vocabulary and computed in chunks of tokens.

Each chunk's gradient is taken while its logits are at hand, so no logits are kept or computed twice. The table's
gradient is as large as the table, so it is written once for a whole group of chunks.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan.layout.axes import Axes
from spmdplan.layout.rules import Spec, axes_of, ceil_div
from spmdplan.model.loss import Weighted
from spmdplan.nn.parameters import table_of
from spmdplan.ops.declared import Kernel, Work, like
from spmdplan.ops.modes import ROWS, Planning, Sharded, current_mode, noted, shard_offset

GROUP_LOGITS = 2**29  # a GiB of bfloat16: about 4000 tokens of Llama 3's whole vocabulary
_CHUNKS_IN_GROUP = 4
_FLOAT16_LIFT = 256.0  # keeps a probability of one in a million above float16's subnormals


def logits(x: jax.Array, table: nnx.Param) -> jax.Array:
    """All the logits at once, in float32, for a `[vocab, embed]` table."""
    return jnp.einsum("...e,ve->...v", x, table.get_value().astype(x.dtype), preferred_element_type=jnp.float32)


def cross_entropy(x: jax.Array, table: nnx.Param, targets: jax.Array, mask: jax.Array | None = None) -> Weighted:
    """The loss of `logits(x, table)` on `[batch, length]` targets. `mask` weighs each from 0 to 1.

    A negative target does not count. One beyond the table makes the loss NaN, since a device cannot raise.
    """
    vocab, targets = len(table.get_value()), targets.astype(jnp.int32)
    mask = jnp.where(targets < 0, 0, jnp.float32(1) if mask is None else mask.astype(jnp.float32))
    mask = noted(jax.lax.stop_gradient(jnp.where((targets >= vocab) & (mask != 0), jnp.nan, mask)), *ROWS)
    targets = jnp.clip(targets, 0, vocab - 1)
    mode = current_mode()
    if mode is None:
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits(x, table)), targets[..., None], -1)[..., 0]
        return Weighted(-jnp.where(mask != 0, picked * mask, 0).sum(), mask.sum())
    value, names = table_of(table)
    total = _loss(mode, names, x, value, noted(targets, *ROWS), mask)
    return Weighted(total, mask.sum())


class _Cut(NamedTuple):
    groups: int
    chunks: int  # in each group
    tokens: int  # in each chunk


def _cut_of(tokens: int, vocab: int) -> _Cut:
    """Several groups are each held beside the sum of the table's gradient, so they take half the room of a lone one."""
    room = GROUP_LOGITS if tokens * vocab <= GROUP_LOGITS else GROUP_LOGITS // 2
    groups = min(tokens, ceil_div(tokens * vocab, room))
    each = ceil_div(tokens, groups)
    chunks = min(each, _CHUNKS_IN_GROUP, ceil_div(each * vocab * _CHUNKS_IN_GROUP, room))
    return _Cut(groups, chunks, ceil_div(each, chunks))


def _local(
    vocab: int, axes: Axes, x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array
) -> list[jax.Array]:
    """One device's tokens against its part of the vocabulary: its share of the loss and of both gradients."""
    sizes = _cut_of(targets.size, len(table))
    entries = shard_offset(axes, len(table)) + jnp.arange(len(table))
    lift = _FLOAT16_LIFT if x.dtype == jnp.float16 else 1.0
    dot = partial(jnp.einsum, preferred_element_type=jnp.float32)

    def cut(a: jax.Array) -> jax.Array:
        a = a.reshape(targets.size, *a.shape[2:])
        a = jnp.pad(a, [(0, math.prod(sizes) - len(a))] + [(0, 0)] * (a.ndim - 1))
        return a.reshape(*sizes, *a.shape[1:])

    def visit_chunk(chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        x, targets, mask = chunk
        scores = jnp.where(entries < vocab, dot("te,ve->tv", x, table), -jnp.inf)  # padding has no chance
        scores -= jax.lax.pmax(scores.max(-1, keepdims=True), axes)
        chosen = entries == targets[:, None]
        sums = jnp.stack([jnp.exp(scores).sum(-1), jnp.where(chosen, scores, 0).sum(-1)])
        total, picked = jax.lax.psum(sums, axes)
        dscores = ((jnp.exp(scores) / total[:, None] - chosen) * (lift * mask[:, None])).astype(x.dtype)
        dx = (dot("tv,ve->te", dscores, table) / lift).astype(x.dtype)
        return jnp.where(mask != 0, (jnp.log(total) - picked) * mask, 0).sum(), dx, dscores

    def visit_group(dtable: jax.Array, group: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        losses, dx, dscores = jax.lax.map(visit_chunk, group)
        return dtable + dot("ctv,cte->ve", dscores, group[0]), (losses, dx)

    groups = tuple(map(cut, (x, targets, mask)))
    dtable, (losses, dx) = jax.lax.scan(visit_group, jnp.zeros(table.shape, jnp.float32), groups)
    dx = dx.reshape(math.prod(sizes), -1)[: targets.size].reshape(x.shape)
    return [losses.sum()[None], dx[None], (dtable / lift)[None]]


def _work(itemsize: int, sizes: Mapping[str, int], cp: int) -> Work:
    tokens, vocab, width = sizes["b"] * sizes["l"], sizes["v"], sizes["e"]
    groups, chunks, size = _cut_of(tokens, vocab)
    count, kept, logits = groups * chunks, itemsize * chunks * size * vocab, 4 * size * vocab
    return Work(
        matmuls=((count, size, vocab, width), (count, size, width, vocab), (groups, vocab, width, chunks * size)),
        moved_bytes=14 * tokens * vocab,  # three float32 passes over the logits, and their gradient written
        # A lone group is done with its logits and with the table before it makes the table's gradient.
        scratch_bytes=kept + (logits if groups > 1 else max(0, logits - 4 * vocab * width)),
        freed_bytes=0 if groups > 1 else max(0, 4 * vocab * width - logits),
        model_flops=2 * tokens * vocab * width,
        statistics=(2 * count, 6 * size),
    )


def _specs(mode: Sharded, names: tuple[str, ...]) -> tuple[Spec, Axes]:
    spec = mode.rules.spec((*ROWS, names[0]))
    return spec[:2], spec[2]


def _forward(
    mode: Planning | Sharded,
    names: tuple[str, ...],
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    mask: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    cast = table.astype(x.dtype)
    if isinstance(mode, Planning):
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        kernel = Kernel("loss", "ble,ve,bl,bl->,ble,ve", partial(_work, x.dtype.itemsize), whole="e", normalises="v")
        loss, dx, dtable = kernel([x, cast, targets, mask], [scalar, like(x), like(table, jnp.float32)])
        return loss, (dx, dtable, table)
    rows, by_entry = _specs(mode, names)
    cast = mode.pin(cast, mode.rules.spec(names))
    losses, dx, dtable = mode.per_device(
        partial(_local, len(table), by_entry),
        [(x, (*rows, ())), (cast, (by_entry, ())), (targets, rows), (mask, rows)],
        [(axes_of(rows),), (by_entry, *rows, ()), (axes_of(rows), by_entry, ())],
    )
    dx = mode.pin(mode.total_activation(dx, by_entry, x.shape, (*rows, ())), mode.rules.spec((*ROWS, names[1])))
    return losses.sum(), (dx, dtable, table)


def _backward(
    mode: Planning | Sharded, names: tuple[str, ...], saved: tuple[jax.Array, ...], seed: jax.Array
) -> tuple[jax.Array | None, ...]:
    dx, dtable, table = saved
    dtable = dtable * seed
    if isinstance(mode, Sharded):  # Reduced last, so that the back end can merge it with FSDP's scatter.
        spec = (_specs(mode, names)[1], ())
        dtable = mode.pin(mode.total(dtable, table.shape, spec), spec)
    return (dx * seed).astype(dx.dtype), dtable.astype(table.dtype), None, None


_loss = jax.custom_vjp(lambda *args: _forward(*args)[0], nondiff_argnums=(0, 1))
_loss.defvjp(_forward, _backward)
