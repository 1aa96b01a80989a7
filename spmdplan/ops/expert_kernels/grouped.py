"""Grouped matmuls: each run of rows times the matrix of its own expert.

XLA's `ragged_dot` is not among them, since on CPUs and GPUs it multiplies every row by every matrix.
"""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp

_TPU_ROW_TILES = 512, 256, 128
_TPU_TILE_BYTES = 2048  # along each side of a tile of weights, which keeps a kernel within 16 MiB of vector memory
_TPU_LANES = 128


class Grouped(Protocol):
    def product(self, rows: jax.Array, weights: jax.Array, transposed: bool = False) -> jax.Array:
        """`[rows, k]` times `[experts, k, n]`, or if transposed `[experts, n, k]`."""

    def weight_gradient(self, rows: jax.Array, gradient: jax.Array, earlier: jax.Array | None) -> jax.Array:
        """The float32 `[experts, k, n]` from `[rows, k]` and `[rows, n]`, added to any earlier one."""


@dataclass(frozen=True)
class Batched:
    """Every expert has equally many rows, so it is one batched matmul, on the weights where they lie."""

    experts: int

    def product(self, rows: jax.Array, weights: jax.Array, transposed: bool = False) -> jax.Array:
        formula = "xrk,xnk->xrn" if transposed else "xrk,xkn->xrn"
        return jnp.einsum(formula, self._by_expert(rows), weights).reshape(len(rows), -1)

    def weight_gradient(self, rows: jax.Array, gradient: jax.Array, earlier: jax.Array | None) -> jax.Array:
        pair = map(self._by_expert, (rows, gradient))
        own = jnp.einsum("xrk,xrn->xkn", *pair, preferred_element_type=jnp.float32)
        return own if earlier is None else own + earlier

    def _by_expert(self, rows: jax.Array) -> jax.Array:
        return rows.reshape(self.experts, -1, rows.shape[1])


@dataclass(frozen=True)
class Megablox:
    """The TPU's kernel, for runs of any lengths. It leaves the rows after the last run unwritten."""

    lengths: jax.Array
    row_tile: int
    interpret: bool

    def product(self, rows: jax.Array, weights: jax.Array, transposed: bool = False) -> jax.Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm  # slow to import, and only TPUs need it

        sides = rows.shape[1], weights.shape[1 if transposed else 2]
        tiling = self.row_tile, *(_side_tile(side, _TPU_TILE_BYTES // rows.itemsize) for side in sides)
        return gmm(rows, weights, self.lengths, rows.dtype, tiling, transpose_rhs=transposed, interpret=self.interpret)

    def weight_gradient(self, rows: jax.Array, gradient: jax.Array, earlier: jax.Array | None) -> jax.Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

        sides = (
            _side_tile(rows.shape[1], _TPU_TILE_BYTES // 4),
            _side_tile(gradient.shape[1], _TPU_TILE_BYTES // rows.itemsize),
        )
        tiling = self.row_tile, *sides
        return tgmm(rows.T, gradient, self.lengths, jnp.float32, tiling, existing_out=earlier, interpret=self.interpret)


def tile_bound(even_load: float) -> float:
    """Megablox visits a tile twice where two runs meet in it, so a tile is kept to a quarter of a run if it can be."""
    return min(max(even_load / 4, _TPU_ROW_TILES[-1]), _TPU_ROW_TILES[0])


def row_tile(even_load: float) -> int:
    return next(rows for rows in _TPU_ROW_TILES if rows <= tile_bound(even_load))


def _side_tile(side: int, most: int) -> int:
    """The whole side, or else the largest tile that pads it least."""
    if side <= most:
        return side
    return min(range(most, most // 2 - 1, -_TPU_LANES), key=lambda tile: -side % tile)
