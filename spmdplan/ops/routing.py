"""The two parts of routing that have no derivative: each token's choice of experts, and each row's tally of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import LENGTH, Axes, axes_that_split
from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import ceil_div, ways
from spmdplan.ops.declared import Kernel, Work, like
from spmdplan.ops.fused import FusedOp
from spmdplan.ops.modes import Sharded, shard_offset
from spmdplan.ops.names import ROWS


@dataclass(frozen=True)
class Choice(FusedOp):
    """Takes `[batch, length, experts]` scores, and gives each token's best experts, from its best groups of them."""

    per_token: int
    groups: int
    groups_per_token: int
    group_best: int  # a group is ranked by the sum of this many of its best scores

    def reference(self, scores: jax.Array) -> jax.Array:
        if self.groups_per_token < self.groups:
            by_group = scores.reshape(*scores.shape[:-1], self.groups, -1)
            best = jax.lax.top_k(jax.lax.top_k(by_group, self.group_best)[0].sum(-1), self.groups_per_token)[1]
            is_open = (best[..., None] == jnp.arange(self.groups)).any(-2)
            scores = jnp.where(is_open[..., None], by_group, -jnp.inf).reshape(scores.shape)
        return jax.lax.top_k(scores, self.per_token)[1]

    def declared(self, chip: Chip, scores: jax.Array) -> jax.Array:
        kernel = Kernel("choice of experts", "bln->blk", _choice_work, whole="nk")
        return kernel([scores], [jax.ShapeDtypeStruct((*scores.shape[:2], self.per_token), jnp.int32)])[0]

    def sharded(self, mode: Sharded, scores: jax.Array) -> jax.Array:
        """On each device, since the CPU's partitioner would gather the rows for `top_k`."""
        spec = (*mode.rules.spec(ROWS), ())
        [choices] = mode.per_device(lambda own: [self.reference(own)], [(scores, spec)], [spec])
        return mode.unpad(choices, (*scores.shape[:2], self.per_token), spec)


def _choice_work(sizes: Mapping[str, int], cp: int) -> Work:
    return Work(moved_bytes=16 * sizes["b"] * sizes["l"] * sizes["n"])  # a sort of the scores with their indices


@dataclass(frozen=True)
class Tally(FusedOp):
    """Takes `[batch, length, choices]` experts, and a `[batch, length]` mask of the tokens that count. It gives:

    - `[batch, length, experts]` pressures. A row's balance loss is the mean, over its length, of each token's
      probabilities times its pressures. That is a sum over tokens, so the row may be split.
    - `[batch, length, choices]` flags: whether the token counts and the expert has room for it. Capacity is by row,
      and goes to the earliest tokens, so no layout changes what is dropped.
    """

    experts: int
    capacity_factor: float | None

    def reference(self, choices: jax.Array, mask: jax.Array) -> list[jax.Array]:
        return self._of_piece(choices.shape[1], (), 1, choices, mask)

    def declared(self, chip: Chip, choices: jax.Array, mask: jax.Array) -> list[jax.Array]:
        kernel = Kernel(
            "tally of experts", "blk,bl->bln,blk", partial(self._work, mask.shape[1]), whole="nk", normalises="l"
        )
        pressures = jax.ShapeDtypeStruct((*mask.shape, self.experts), jnp.float32)
        return kernel([choices, mask], [pressures, like(choices, bool)])

    def sharded(self, mode: Sharded, choices: jax.Array, mask: jax.Array) -> list[jax.Array]:
        rows = mode.rules.spec(ROWS)
        axes, spec = (axes_that_split(LENGTH) if mode.cp > 1 else ()) + rows[1], (*rows, ())
        local = partial(self._of_piece, mask.shape[1] * mode.cp, axes, ways(axes, mode.mesh.shape))
        results = mode.per_device(local, [(choices, spec), (mask, rows)], [spec, spec])
        return [mode.unpad(x, (*mask.shape, x.shape[2]), spec) for x in results]

    def _of_piece(self, length: int, axes: Axes, pieces: int, choices: jax.Array, mask: jax.Array) -> list[jax.Array]:
        """For one of the pieces into which the axes cut rows of that length."""
        per_token = choices.shape[-1]
        chosen = ((choices[..., None] == jnp.arange(self.experts)) & mask[..., None, None]).any(-2)
        own, has_room = chosen.sum(1, jnp.float32), jnp.broadcast_to(mask[..., None], choices.shape)
        if self.capacity_factor is None:
            counts = jax.lax.psum(own, axes)
        else:
            order = (jnp.arange(pieces) - shard_offset(axes, 1))[:, None, None]
            each = jax.lax.psum(jnp.where(order == 0, own, 0), axes)
            counts, earlier = each.sum(0), jnp.where(order < 0, each, 0).sum(0).astype(jnp.int32)
            turns = jnp.take_along_axis(earlier[:, None] + chosen.cumsum(1, jnp.int32), choices, -1)
            has_room &= turns <= min(
                length, math.ceil(round(self.capacity_factor * length * per_token / self.experts, 6))
            )
        tokens = jnp.maximum(counts.sum(-1, keepdims=True) / per_token, 1)
        pressures = counts / tokens * (self.experts * length / tokens)
        return [jnp.where(mask[..., None], pressures[:, None], 0), has_room]

    def _work(self, length: int, sizes: Mapping[str, int], cp: int) -> Work:
        pieces = 1 if self.capacity_factor is None else ceil_div(length, sizes["l"])
        return Work(statistics=(1, 4 * pieces * sizes["b"] * sizes["n"]))
