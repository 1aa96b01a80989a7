"""Cross-entropy against an output table, split by vocabulary and computed in chunks of tokens.

Each chunk's gradient is taken while its logits are at hand, so no logits are kept or computed twice. The table's
gradient is as large as the table, so it is written once for a whole group of chunks.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import Axes
from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import axes_of, ceil_div
from spmdplan.ops.declared import Kernel, Work, like
from spmdplan.ops.fused import FusedOp, with_gradient
from spmdplan.ops.modes import Sharded, shard_offset
from spmdplan.ops.names import ROWS

GROUP_LOGITS = 2**29  # a GiB of bfloat16: about 4000 tokens of Llama 3's whole vocabulary
_CHUNKS_IN_GROUP = 4
_FLOAT16_LIFT = 256.0  # keeps a probability of one in a million above float16's subnormals


_Saved = tuple[jax.Array, ...]  # the gradients of the input and of the table, and the table


def logits_of(x: jax.Array, table: jax.Array, soft_cap: float | None = None) -> jax.Array:
    logits = jnp.einsum("...e,ve->...v", x, table.astype(x.dtype), preferred_element_type=jnp.float32)
    return soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits


@dataclass(frozen=True)
class CrossEntropy(FusedOp):
    """Takes the input, a `[vocab, embed]` table, the targets and their weights, and gives the weighted sum."""

    names: tuple[str, ...]  # the table's
    soft_cap: float | None = None

    def reference(self, x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        logits = logits_of(x, table, self.soft_cap)
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
        return -jnp.where(mask != 0, picked * mask, 0).sum()

    def declared(self, chip: Chip, x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        kernel = Kernel("loss", "ble,ve,bl,bl->,ble,ve", partial(_work, x.dtype.itemsize), whole="e", normalises="v")

        def forward(x: jax.Array, table: jax.Array, *labels: jax.Array) -> tuple[jax.Array, _Saved]:
            results = [jax.ShapeDtypeStruct((), jnp.float32), like(x), like(table, jnp.float32)]
            loss, dx, dtable = kernel([x, table.astype(x.dtype), *labels], results)
            return loss, (dx, dtable, table)

        return with_gradient(forward, partial(_backward, lambda dtable, table: dtable), x, table, targets, mask)

    def sharded(self, mode: Sharded, x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        *rows, by_entry = mode.rules.spec((*ROWS, self.names[0]))
        by_token, table_spec = tuple(rows), (by_entry, ())

        def forward(x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array) -> tuple[jax.Array, _Saved]:
            cast = mode.pin(table.astype(x.dtype), mode.rules.spec(self.names))
            losses, dx, dtable = mode.per_device(
                partial(_local, len(table), by_entry, self.soft_cap),
                [(x, (*by_token, ())), (cast, table_spec), (targets, by_token), (mask, by_token)],
                [(axes_of(by_token),), (by_entry, *by_token, ()), (axes_of(by_token), *table_spec)],
            )
            dx = mode.total_activation(dx, by_entry, x.shape, (*by_token, ()))
            dx = mode.pin(dx, mode.rules.spec((*ROWS, self.names[1])))
            return losses.sum(), (dx, dtable, table)

        def over_devices(dtable: jax.Array, table: jax.Array) -> jax.Array:
            return mode.pin(mode.total(dtable, table.shape, table_spec), table_spec)

        return with_gradient(forward, partial(_backward, over_devices), x, table, targets, mask)


def _backward(
    reduced: Callable[[jax.Array, jax.Array], jax.Array], saved: _Saved, dloss: jax.Array
) -> tuple[jax.Array | None, ...]:
    """Only scales what the forward pass made. The table's gradient is reduced last, to merge with FSDP's scatter."""
    dx, dtable, table = saved
    dtable = reduced(dtable * dloss, table)
    return (dx * dloss).astype(dx.dtype), dtable.astype(table.dtype), None, None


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
    vocab: int, axes: Axes, cap: float | None, x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array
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
        logits = logits_of(x, table, cap)
        scores = jnp.where(entries < vocab, logits, -jnp.inf)  # padding has no chance
        scores -= jax.lax.pmax(scores.max(-1, keepdims=True), axes)
        chosen = entries == targets[:, None]
        sums = jnp.stack([jnp.exp(scores).sum(-1), jnp.where(chosen, scores, 0).sum(-1)])
        total, picked = jax.lax.psum(sums, axes)
        dscores = (jnp.exp(scores) / total[:, None] - chosen) * (lift * mask[:, None])
        dscores = (dscores * (1 - jnp.square(logits / cap)) if cap else dscores).astype(x.dtype)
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
        gradient_flops=(0, 2 * tokens * vocab * width, 2 * tokens * vocab * width),
        statistics=(2 * count, 6 * size),
    )
