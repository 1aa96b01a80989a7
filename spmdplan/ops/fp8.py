"""Projections whose three matmuls take 8-bit floats. docs/fp8.md describes the recipe.

Every scale is a power of two that comes from the values themselves, so there is no state, and scaling is exact. A
layer's weight has one scale, and so has each token of an input or of a gradient. No layout changes any of them.

In float32 the scales are applied and nothing is rounded, which is how `verify` checks them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import Names, Shape
from spmdplan.ops.fused import FusedOp, with_gradient
from spmdplan.ops.modes import Sharded
from spmdplan.ops.projection import Arrays, Matmuls, OnMesh, Product, Projection
from spmdplan.ops.remat import MATMUL

SCALED = "spmdplan.scaled"  # marks a weight that is read through its scale, so that its route may round it
VALUES, GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2
_TOP = {VALUES: 2.0**7, GRADIENTS: 2.0**14}  # the largest entry is scaled to between this and twice this
_LEAST = 2.0**-48  # stands for a largest entry of zero. The product of two scales is then still a normal number.
_EXPONENT_BITS = 0x7F800000

in_fp8: Any = jax.make_user_context(False)  # true while a block runs whose matmuls are to be scaled


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scaled:
    """A weight as `values * scale`. The gradient that `values` is given is that of the whole product."""

    values: jax.Array
    scale: jax.Array  # float32; in a stack, one for each layer

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim


def scaled_weight(x: jax.Array, dtype: Any, stacked: int = 0) -> Scaled:
    """One scale for each entry of the first `stacked` dimensions. An 8-bit weight is rounded by way of bfloat16."""
    x = x.astype(jnp.float32)
    if jnp.dtype(dtype).itemsize == 1:
        x = jax.lax.reduce_precision(x, 8, 7)
    scale = _scale_for(_largest(x, stacked), VALUES)
    return Scaled(_times(x, 1 / scale, dtype), scale)


@dataclass(frozen=True)
class _ScaledProduct(Product):
    """The backward matmuls ask for the highest precision, which turns off cuBLAS's fast and rougher sums."""

    dtype: Any = None  # of its result, and of its input's gradient

    def multiply(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return _dot(x, weight, range(len(self.rows), x.ndim), range(len(self.inner)), self.dtype, "default")

    def weight_gradient(self, x: jax.Array, dy: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return _dot(x, dy, range(len(self.rows)), range(len(self.rows)), dtype, "highest")

    def input_gradient(self, dy: jax.Array, weight: jax.Array) -> jax.Array:
        sides = range(len(self.rows), dy.ndim), range(len(self.inner), weight.ndim)
        return _dot(dy, weight, *sides, self.dtype, "highest")


@dataclass(frozen=True)
class ScaledProjection(FusedOp):
    """As `Projection`. A weight is an array, or else a `Scaled` that its route has made."""

    products: tuple[Product, ...]

    def reference(self, x: jax.Array, weights: Arrays) -> Arrays:
        if x.itemsize > 2:
            return Projection(self.products).reference(x, weights)
        return self._run(Matmuls(), _scaled, x, weights)

    def declared(self, chip: Chip, x: jax.Array, weights: Arrays) -> Arrays:
        def as_routed(weight: jax.Array, dtype: Any) -> Scaled:
            return Scaled(checkpoint_name(weight, SCALED).astype(dtype), jnp.float32(1))

        return self._run(Matmuls(), as_routed, x, weights)

    def sharded(self, mode: Sharded, x: jax.Array, weights: Sequence[Any]) -> Arrays:
        return self._run(OnMesh(mode), _scaled, x, weights)

    def _run(self, matmuls: Matmuls, scaled: Callable[..., Scaled], x: jax.Array, weights: Sequence[Any]) -> Arrays:
        products = [_ScaledProduct(**vars(product), dtype=x.dtype) for product in self.products]
        passes = _Passes(products, matmuls, scaled, x.dtype)
        return with_gradient(passes.forward, passes.backward, x, list(weights))


@dataclass(frozen=True)
class _Passes:
    products: Sequence[Product]
    matmuls: Matmuls
    scaled: Callable[..., Scaled]
    dtype: Any

    def forward(self, x: jax.Array, weights: list[Any]) -> tuple[Arrays, Any]:
        rows, inner = self.products[0].rows, self.products[0].inner
        x = self.matmuls.resting(x, rows + inner)
        x_scale = checkpoint_name(_scale_for(self._largest(x, inner), VALUES), MATMUL)
        x = self._rounded(x, 1 / x_scale, VALUES, inner)
        results = []
        for product, weight in zip(self.products, map(self._weight, weights)):
            y = self.matmuls.resting(self.matmuls.multiply(product, x, weight.values), rows + product.outer)
            results.append(self._rounded(y, x_scale * weight.scale, None, product.outer))
        return results, (x if any(product.is_trained for product in self.products) else None, x_scale, weights)

    def backward(self, saved: Any, dys: Arrays) -> tuple[jax.Array, list[Any]]:
        x, x_scale, weights = saved
        products, scaled = self.products, list(map(self._weight, weights))
        dys = [self.matmuls.resting(dy, product.rows + product.outer) for product, dy in zip(products, dys)]
        largest = [self._largest(dy, product.outer) for product, dy in zip(products, dys)]
        # The terms of the input's gradient share one scale, so that they are added before they are reduced.
        shared = _scale_for(reduce(jnp.maximum, (own * w.scale for own, w in zip(largest, scaled))), GRADIENTS)
        terms, gradients = [], list[Any]()
        for product, given, weight, dy, own in zip(products, weights, scaled, dys, largest):
            rounded = partial(self._rounded, dy, dtype=GRADIENTS, names=product.outer)
            terms.append(self.matmuls.term(product, rounded(weight.scale / shared), weight.values))
            if not product.is_trained:
                gradients.append(None)
                continue
            # A sum over tokens can have only one scale, so each token's moves into its gradient. That shifts exponents
            # and changes no digit, down to 2**-28 of the largest term, whichever tokens are summed together.
            shift = _scale_for((own * x_scale).max(), GRADIENTS)
            gradient = self.matmuls.weight_gradient(product, x, rounded(x_scale / shift), jnp.float32) * shift
            is_routed = isinstance(given, Scaled)
            gradient = gradient.astype(given.values.dtype if is_routed else given.dtype)
            gradients.append(Scaled(gradient, jnp.zeros_like(given.scale)) if is_routed else gradient)
        return self._rounded(self.matmuls.input_gradient(terms), shared, None, products[0].inner), gradients

    def _weight(self, weight: Any) -> Scaled:
        return self.scaled(weight, VALUES if self.dtype.itemsize <= 2 else self.dtype)

    def _largest(self, x: jax.Array, names: Names) -> jax.Array:
        """Of each token. `names` are those of the dimensions that follow the rows."""
        rows = self.products[0].rows
        return self.matmuls.like_rows(_largest(x, len(rows)), rows, names)

    def _rounded(self, x: jax.Array, factor: jax.Array, dtype: Any, names: Names) -> jax.Array:
        """`x` times each token's factor. It is rounded where it rests, so that a gather carries the narrow values."""
        rows = self.products[0].rows
        factor = self.matmuls.like_rows(self.matmuls.resting(factor, rows), rows, names)
        dtype = dtype if dtype and self.dtype.itemsize <= 2 else self.dtype
        return self.matmuls.resting(_times(x, factor, dtype), rows + names)


def _scaled(weight: Any, dtype: Any) -> Scaled:
    if isinstance(weight, Scaled):
        return Scaled(weight.values.astype(dtype), weight.scale)
    return scaled_weight(weight, dtype)


def _largest(x: jax.Array, kept: int) -> jax.Array:
    return jnp.abs(x).astype(jnp.float32).max(tuple(range(kept, x.ndim)))


def _scale_for(largest: jax.Array, dtype: Any) -> jax.Array:
    """It is infinite where the largest entry is not finite, so an overflow is never hidden."""
    bits = jax.lax.bitcast_convert_type(jnp.maximum(largest, _LEAST), jnp.int32)
    return jax.lax.bitcast_convert_type(bits & _EXPONENT_BITS, jnp.float32) / _TOP[dtype]


def _times(x: jax.Array, factor: jax.Array, dtype: Any) -> jax.Array:
    return (x.astype(jnp.float32) * jnp.expand_dims(factor, range(factor.ndim, x.ndim))).astype(dtype)


def _dot(left: jax.Array, right: jax.Array, of_left: range, of_right: range, dtype: Any, precision: str) -> jax.Array:
    numbers = (tuple(of_left), tuple(of_right)), ((), ())
    return jax.lax.dot_general(left, right, numbers, precision=precision, preferred_element_type=dtype)
