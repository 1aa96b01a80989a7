"""Cross-entropy against an output table, split by vocabulary and computed in chunks of tokens.

Each chunk's gradient is taken while its logits are at hand, so no logits are kept or computed twice. The table's
gradient is as large as the table, so it is written once for a whole group of chunks.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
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


Sums = list[jax.Array]
_Saved = tuple[jax.Array, ...]  # the input's gradient, and if the table is trained, its gradient and itself


def logits_of(x: jax.Array, table: jax.Array, soft_cap: float | None = None) -> jax.Array:
    logits = jnp.einsum("...e,ve->...v", x, table.astype(x.dtype), preferred_element_type=jnp.float32)
    return soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits


@dataclass(frozen=True)
class CrossEntropy(FusedOp):
    """Takes the input, a `[vocab, embed]` table, the targets and their weights, and gives a list of weighted sums.

    The first is the cross-entropy. With `z_loss`, the second is that of each token's squared log-sum-exp. It has no
    gradient of its own: the first's includes it, times `z_loss`.
    """

    names: tuple[str, ...]  # the table's
    soft_cap: float | None = None
    z_loss: float = 0.0
    is_trained: bool = True  # if not, the table's gradient is never made

    def reference(self, x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array) -> Sums:
        logits = logits_of(x, table, self.soft_cap)
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
        loss = -_weighted_sum(picked, mask)
        if not self.z_loss:
            return [loss]
        squares = _weighted_sum(jnp.square(jax.nn.logsumexp(logits, -1)), mask)
        value = jax.lax.stop_gradient(squares)
        return [loss + self.z_loss * (squares - value), value]

    def declared(self, chip: Chip, x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array) -> Sums:
        signature = "ble,ve,bl,bl->" + "," * self._sums + "ble" + ",ve" * self.is_trained
        kernel = Kernel("loss", signature, partial(self._work, x.dtype.itemsize), whole="e", normalises="v")

        def forward(x: jax.Array, table: jax.Array, *labels: jax.Array) -> tuple[Sums, _Saved]:
            shapes = [*self._sums * [jax.ShapeDtypeStruct((), jnp.float32)], like(x)]
            results = kernel([x, table.astype(x.dtype), *labels], shapes + self.is_trained * [like(table, jnp.float32)])
            return results[: self._sums], (*results[self._sums :], *self.is_trained * [table])

        return self._with_gradient(forward, lambda dtable, table: dtable, x, table, targets, mask)

    def sharded(self, mode: Sharded, x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array) -> Sums:
        *rows, by_entry = mode.rules.spec((*ROWS, self.names[0]))
        by_token, table_spec = tuple(rows), (by_entry, ())
        specs = [*self._sums * [(axes_of(by_token),)], (by_entry, *by_token, ())]

        def forward(x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array) -> tuple[Sums, _Saved]:
            cast = mode.pin(table.astype(x.dtype), mode.rules.spec(self.names))
            results = mode.per_device(
                partial(self._local, len(table), by_entry),
                [(x, (*by_token, ())), (cast, table_spec), (targets, by_token), (mask, by_token)],
                specs + self.is_trained * [(axes_of(by_token), *table_spec)],
            )
            dx, *dtable = results[self._sums :]
            dx = mode.total_activation(dx, by_entry, x.shape, (*by_token, ()))
            dx = mode.pin(dx, mode.rules.spec((*ROWS, self.names[1])))
            return [own.sum() for own in results[: self._sums]], (dx, *dtable, *self.is_trained * [table])

        def over_devices(dtable: jax.Array, table: jax.Array) -> jax.Array:
            return mode.pin(mode.total(dtable, table.shape, table_spec), table_spec)

        return self._with_gradient(forward, over_devices, x, table, targets, mask)

    @property
    def _sums(self) -> int:
        return 2 if self.z_loss else 1

    def _with_gradient(
        self, forward: Callable[..., Any], reduced: Callable[..., jax.Array], *arrays: jax.Array
    ) -> Sums:
        """The backward pass only scales what the forward one made. The table's gradient is reduced last, to merge with
        FSDP's scatter.
        """

        def backward(saved: _Saved, dsums: Sums) -> tuple[jax.Array | None, ...]:
            (dx, *of_table), dloss, dtable = saved, dsums[0], None
            if of_table:
                dtable = reduced(of_table[0] * dloss, of_table[1]).astype(of_table[1].dtype)
            return (dx * dloss).astype(dx.dtype), dtable, None, None

        loss, *squares = with_gradient(forward, backward, *arrays)
        return [loss, *jax.lax.stop_gradient(squares)]

    def _local(
        self, vocab: int, axes: Axes, x: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array
    ) -> list[jax.Array]:
        """One device's tokens against its part of the vocabulary: its share of the sums and of the gradients."""
        sizes, cap = _cut_of(targets.size, len(table)), self.soft_cap
        entries = shard_offset(axes, len(table)) + jnp.arange(len(table))
        lift = _FLOAT16_LIFT if x.dtype == jnp.float16 else 1.0
        dot = partial(jnp.einsum, preferred_element_type=jnp.float32)

        def cut(a: jax.Array) -> jax.Array:
            a = a.reshape(targets.size, *a.shape[2:])
            a = jnp.pad(a, [(0, math.prod(sizes) - len(a))] + [(0, 0)] * (a.ndim - 1))
            return a.reshape(*sizes, *a.shape[1:])

        def visit_chunk(chunk: tuple[jax.Array, ...]) -> tuple[Sums, jax.Array, jax.Array | None]:
            x, targets, mask = chunk
            logits = logits_of(x, table, cap)
            scores = jnp.where(entries < vocab, logits, -jnp.inf)  # padding has no chance
            highest = jax.lax.pmax(scores.max(-1, keepdims=True), axes)
            scores -= highest
            chosen = entries == targets[:, None]
            sums = jnp.stack([jnp.exp(scores).sum(-1), jnp.where(chosen, scores, 0).sum(-1)])
            total, picked = jax.lax.psum(sums, axes)
            chances, squares = jnp.exp(scores) / total[:, None], []
            if self.z_loss:
                log_total = jnp.log(total) + highest[:, 0]
                chances *= 1 + 2 * self.z_loss * log_total[:, None]
                squares.append(_weighted_sum(jnp.square(log_total), mask))
            dscores = (chances - chosen) * (lift * mask[:, None])
            dscores = (dscores * (1 - jnp.square(logits / cap)) if cap else dscores).astype(x.dtype)
            dx = (dot("tv,ve->te", dscores, table) / lift).astype(x.dtype)
            return [_weighted_sum(jnp.log(total) - picked, mask), *squares], dx, dscores if self.is_trained else None

        def visit_group(dtable: list[jax.Array], group: tuple[jax.Array, ...]) -> tuple[list[jax.Array], Any]:
            sums, dx, dscores = jax.lax.map(visit_chunk, group)
            return [own + dot("ctv,cte->ve", dscores, group[0]) for own in dtable], (sums, dx)

        groups = tuple(map(cut, (x, targets, mask)))
        start = [jnp.zeros(table.shape, jnp.float32)] if self.is_trained else []
        dtable, (sums, dx) = jax.lax.scan(visit_group, start, groups)
        dx = dx.reshape(math.prod(sizes), -1)[: targets.size].reshape(x.shape)
        return [*(own.sum()[None] for own in sums), dx[None], *((own / lift)[None] for own in dtable)]

    def _work(self, itemsize: int, sizes: Mapping[str, int], cp: int) -> Work:
        tokens, vocab, width = sizes["b"] * sizes["l"], sizes["v"], sizes["e"]
        groups, chunks, size = _cut_of(tokens, vocab)
        count, logits, flops = groups * chunks, 4 * size * vocab, 2 * tokens * vocab * width
        work = Work(
            matmuls=((count, size, vocab, width), (count, size, width, vocab)),
            moved_bytes=14 * tokens * vocab,  # three float32 passes over the logits, and their gradient written
            scratch_bytes=logits + itemsize * size * vocab,
            model_flops=flops,
            gradient_flops=(*self._sums * [0], flops, flops),
            statistics=(2 * count, 6 * size),
        )
        if not self.is_trained:
            return work
        kept = itemsize * chunks * size * vocab
        return replace(
            work,
            matmuls=(*work.matmuls, (groups, vocab, width, chunks * size)),
            # A lone group is done with its logits and with the table before it makes the table's gradient.
            scratch_bytes=kept + (logits if groups > 1 else max(0, logits - 4 * vocab * width)),
            freed_bytes=0 if groups > 1 else max(0, 4 * vocab * width - logits),
        )


def _weighted_sum(x: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask != 0, x * mask, 0).sum()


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
