"""The plain formula, and what the kernels share with it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.rules import ceil_div

MASKED = -1e30

Starts = jax.Array | None


class Scoring(NamedTuple):
    """How scores are made from the products of queries and keys: scaled, then capped, then masked."""

    window: int | None = None  # how many tokens one sees, itself included
    scale: float | None = None
    soft_cap: float | None = None

    def on_row(self, length: int) -> "Scoring":
        """A window that covers the whole row is none."""
        return self._replace(window=None) if self.window and self.window >= length else self

    def factor(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale

    def scores(self, products: jax.Array, head_dim: int) -> jax.Array:
        scaled = products * self.factor(head_dim)
        return scaled if self.soft_cap is None else self.soft_cap * jnp.tanh(scaled / self.soft_cap)


USUAL = Scoring()


def plain(q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts = None, scoring: Scoring = USUAL) -> jax.Array:
    """The textbook formula, which holds all the scores: the reference for the others."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = scoring.scores(float32_dot("bqhd,bkhd->bhqk", q, k), q.shape[-1])
    visible = jnp.tri(q.shape[1], dtype=bool)
    if window := scoring.on_row(q.shape[1]).window:
        visible &= ~jnp.tri(q.shape[1], k=-window, dtype=bool)
    if starts is not None:
        visible &= (starts[:, :, None] == starts[:, None, :])[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
    return float32_dot("bhqk,bkhd->bqhd", weights.astype(v.dtype), v).astype(q.dtype)


def visible_pairs(length: int, window: int | None) -> float:
    """How many of one head's scores the mask leaves: the area under the diagonal, and within the window."""
    return (length**2 - max(length - (window or length), 0) ** 2) / 2


def worked_pairs(length: int, window: int | None, block: int) -> float:
    """How many a kernel works out, if it skips each block that is masked whole. A window never adds to them."""
    return min(visited_blocks(ceil_div(length, block), window, block) * block**2, length**2 / 2)


def visited_blocks(blocks: int, window: int | None, block: int) -> int:
    """Of the `blocks` x `blocks` blocks of one head's scores, those that the mask does not cover whole."""
    skipping = max(blocks - 1 - ceil_div(window - 1, block), 0) if window else 0  # the blocks of queries that skip any
    return (blocks * (blocks + 1) - skipping * (skipping + 1)) // 2


def lengthened(x: jax.Array, length: int) -> jax.Array:
    """Pads the row's end, which the causal mask hides from every real token."""
    return jnp.pad(x, [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]) if length > x.shape[1] else x


def float32_dot(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)
