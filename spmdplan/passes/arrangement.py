"""How one of a model's arrays is held in the step, where that differs from how the model has it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.rules import Shape, ceil_div


class Interleaving(NamedTuple):
    """The order of a stack's layers in the step. Each stage's chunks lie together, and some places may be empty."""

    stages: int = 1
    chunks: int = 1

    def places(self, layers: int) -> int:
        runs = self.stages * self.chunks
        return layers if self.chunks == 1 else runs * ceil_div(layers, runs)

    def applied(self, x: Any) -> jax.Array:
        """From the model's order, with zeros in the empty places."""
        if self.chunks == 1:
            return x
        x = jnp.pad(x, [(0, self.places(len(x)) - len(x))] + [(0, 0)] * (x.ndim - 1))
        return _transpose_runs(x, self.chunks, self.stages)

    def undone(self, x: jax.Array, layers: int) -> jax.Array:
        return x if self.chunks == 1 else _transpose_runs(x, self.stages, self.chunks)[:layers]

    def place_of(self, layer: int, layers: int) -> int:
        if self.chunks == 1:
            return layer
        depth = self.places(layers) // (self.stages * self.chunks)
        chunk, stage = divmod(layer // depth, self.stages)
        return (stage * self.chunks + chunk) * depth + layer % depth

    def emptied(self, x: jax.Array, layers: int) -> jax.Array:
        """With zeros in the empty places."""
        if len(x) == layers:
            return x
        is_filled = self.applied(jnp.ones(layers, bool))
        return jnp.where(jnp.expand_dims(is_filled, range(1, x.ndim)), x, 0)


def _transpose_runs(x: jax.Array, outer: int, inner: int) -> jax.Array:
    return x.reshape(outer, inner, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)


class Cut(NamedTuple):
    """Where the pieces of a fused weight, such as its query, key and value, meet."""

    dimension: int  # of one layer's weight
    edges: tuple[int, ...]  # from 0 to that dimension's size

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.edges)]


@dataclass(frozen=True)
class Arrangement:
    """An array that the model has stacked gets its layers first and in the step's order. A fused one is cut."""

    shape: Shape  # in the model
    layer_dimension: int | None = None
    cut: Cut | None = None
    order: Interleaving = Interleaving()  # noqa: RUF009

    @property
    def layers(self) -> int | None:
        return None if self.layer_dimension is None else self.shape[self.layer_dimension]

    @property
    def layer_shapes(self) -> list[Shape]:
        """Of each piece, without the layers."""
        shape = tuple(size for at, size in enumerate(self.shape) if at != self.layer_dimension)
        if self.cut is None:
            return [shape]
        return [(*shape[: self.cut.dimension], size, *shape[self.cut.dimension + 1 :]) for size in self.cut.sizes]

    @property
    def is_plain(self) -> bool:
        return self.cut is None and (self.layer_dimension is None or self.layer_dimension == self.order.chunks - 1 == 0)

    def split(self, x: jax.Array) -> list[jax.Array]:
        if self.layer_dimension is not None:
            x = self.order.applied(jnp.moveaxis(x, self.layer_dimension, 0))
        return list(jax.lax.split(x, self.cut.sizes, self._cut_dimension(x))) if self.cut else [x]

    def join(self, pieces: Sequence[jax.Array]) -> jax.Array:
        x = jnp.concatenate(pieces, self._cut_dimension(pieces[0])) if self.cut else pieces[0]
        if self.layer_dimension is None:
            return x
        return jnp.moveaxis(self.order.undone(x, self.shape[self.layer_dimension]), 0, self.layer_dimension)

    def emptied(self, piece: jax.Array) -> jax.Array:
        return piece if self.layers is None else self.order.emptied(piece, self.layers)

    def _cut_dimension(self, x: jax.Array) -> int:
        assert self.cut is not None
        return x.ndim - len(self.layer_shapes[0]) + self.cut.dimension
