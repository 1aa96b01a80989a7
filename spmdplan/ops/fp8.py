"""Projections whose three matmuls take 8-bit floats. docs/fp8.md describes the recipe.

Every scale is a power of two that comes from the values themselves, so there is no state, and scaling is exact. A
layer's weight has one scale, and so has each token of an input or of a gradient. No layout changes any of them.

In float32 the scales are applied and nothing is rounded, which is how `verify` checks them.
"""

import math
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import Names, Shape
from spmdplan.ops.declared import Kernel, Work, like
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
        return _Passes(self.products, Matmuls(), x.dtype)(x, weights)

    def declared(self, chip: Chip, x: jax.Array, weights: Arrays) -> Arrays:
        return _DeclaredPasses(self.products, Matmuls(), x.dtype)(x, weights)

    def sharded(self, mode: Sharded, x: jax.Array, weights: Sequence[Any]) -> Arrays:
        return _Passes(self.products, OnMesh(mode), x.dtype)(x, weights)


class _Rounded(NamedTuple):
    """One result's gradient, as each of the two backward matmuls takes it."""

    for_input: jax.Array
    for_weight: jax.Array
    shift: jax.Array  # the scale of the second


class _Passes:
    def __init__(self, products: Sequence[Product], matmuls: Matmuls, dtype: Any) -> None:
        self._products = [_ScaledProduct(**vars(product), dtype=dtype) for product in products]
        self._matmuls, self._dtype, self._rows, self._inner = matmuls, dtype, products[0].rows, products[0].inner
        self._values, self._gradients = (VALUES, GRADIENTS) if dtype.itemsize <= 2 else (dtype, dtype)

    def __call__(self, x: jax.Array, weights: Sequence[Any]) -> Arrays:
        return with_gradient(self._forward, self._backward, x, list(weights))

    def _forward(self, x: jax.Array, weights: list[Any]) -> tuple[Arrays, Any]:
        x = self._matmuls.resting(x, self._rows + self._inner)
        x_scale = checkpoint_name(_scale_for(self._largest(x, self._inner), VALUES), MATMUL)
        x, results = self._times(x, self._inner, 1 / x_scale, self._values), []
        for product, weight in zip(self._products, map(self._weight, weights)):
            y = self._matmuls.resting(self._matmuls.multiply(product, x, weight.values), self._rows + product.outer)
            results.append(self._times(y, product.outer, x_scale * weight.scale, self._dtype))
        return results, (x if any(product.is_trained for product in self._products) else None, x_scale, weights)

    def _backward(self, saved: Any, dys: Arrays) -> tuple[jax.Array, list[Any]]:
        x, x_scale, weights = saved
        scaled = list(map(self._weight, weights))
        rounded, dx_scale = self._rounded(dys, x_scale, scaled)
        terms, gradients = [], list[Any]()
        for product, given, weight, dy in zip(self._products, weights, scaled, rounded):
            for_input, for_weight = (self._matmuls.operand(product, own) for own in (dy.for_input, dy.for_weight))
            terms.append(self._matmuls.term(product, for_input, weight.values))
            if product.is_trained:
                gradient = self._matmuls.weight_gradient(product, x, for_weight, jnp.float32) * dy.shift
                gradients.append(_as_gradient_of(given, gradient))
            else:
                gradients.append(None)
        return self._times(self._matmuls.input_gradient(terms), self._inner, dx_scale, self._dtype), gradients

    def _rounded(self, dys: Arrays, x_scale: jax.Array, weights: Sequence[Scaled]) -> tuple[list[_Rounded], jax.Array]:
        """It also gives each token's scale for the input's gradient. All the terms share it, so they can be added."""
        names = [product.outer for product in self._products]
        dys = [self._matmuls.resting(dy, self._rows + own) for dy, own in zip(dys, names)]
        largest = list(map(self._largest, dys, names))
        dx_scale = _scale_for(reduce(jnp.maximum, (own * w.scale for own, w in zip(largest, weights))), GRADIENTS)
        rounded = []
        for dy, own, weight, top in zip(dys, names, weights, largest):
            # A sum over tokens can have only one scale, so each token's moves into its gradient. That shifts exponents
            # and changes no digit, down to 2**-28 of the largest term, whichever tokens are summed together.
            shift = _scale_for((top * x_scale).max(), GRADIENTS)
            factors = weight.scale / dx_scale, x_scale / shift
            for_input, for_weight = (self._times(dy, own, factor, self._gradients) for factor in factors)
            rounded.append(_Rounded(for_input, for_weight, shift))
        return rounded, dx_scale

    def _weight(self, weight: Any) -> Scaled:
        if isinstance(weight, Scaled):
            return Scaled(weight.values.astype(self._values), weight.scale)
        return scaled_weight(weight, self._values)

    def _largest(self, x: jax.Array, names: Names) -> jax.Array:
        """Of each token. `names` are those of the dimensions that follow the rows."""
        return self._matmuls.like_rows(_largest(x, len(self._rows)), self._rows, names)

    def _times(self, x: jax.Array, names: Names, factor: jax.Array, dtype: Any) -> jax.Array:
        """`x` times each token's factor. It is rounded where it rests, so that a gather carries the narrow values."""
        factor = self._matmuls.like_rows(factor, self._rows, names)
        return self._matmuls.resting(_times(x, factor, dtype), self._rows + names)


class _DeclaredPasses(_Passes):
    """A gradient's scales are undone again, which no trace shows. So its rounding is declared as a kernel."""

    def _weight(self, weight: Any) -> Scaled:
        return Scaled(checkpoint_name(weight, SCALED).astype(self._values), jnp.float32(1))

    def _rounded(self, dys: Arrays, x_scale: jax.Array, weights: Sequence[Scaled]) -> tuple[list[_Rounded], jax.Array]:
        rounded = []
        for product, dy in zip(self._products, dys):
            letters = string.ascii_lowercase[: dy.ndim]
            rows, copies = letters[: len(self._rows)], 1 + product.is_trained
            work = partial(_rounding_work, letters, rows, dy.itemsize, copies)
            signature = f"{letters}->{','.join([letters] * copies)}"
            kernel = Kernel("fp8 rounding", signature, work, normalises=letters[len(rows) : len(rows) + 1])
            results = kernel([dy], [like(dy, self._gradients)] * copies)
            rounded.append(_Rounded(results[0], results[-1], jnp.float32(1)))
        return rounded, x_scale


def _rounding_work(letters: str, rows: str, itemsize: int, copies: int, sizes: Mapping[str, int], cp: int) -> Work:
    """The gradient is read for each token's largest entry, and again to be rounded."""
    entries, tokens = (math.prod(sizes[letter] for letter in own) for own in (letters, rows))
    return Work(moved_bytes=entries * (2 * itemsize - copies), statistics=(1, 4 * tokens))


def _as_gradient_of(weight: Any, gradient: jax.Array) -> Any:
    if isinstance(weight, Scaled):
        return Scaled(gradient.astype(weight.values.dtype), jnp.zeros_like(weight.scale))
    return gradient.astype(weight.dtype)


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
