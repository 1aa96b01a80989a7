"""Matmuls of one input with several weights, written so that each tensor-parallel split costs one reduction.

Unlike autodiff's, the weight gradients are float32 from the start, as are their sums over devices.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import Axes
from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import Names, Shape, Spec, axes_of
from spmdplan.ops.fused import FusedOp, with_gradient
from spmdplan.ops.modes import Sharded

Arrays = list[jax.Array]
_Saved = tuple[jax.Array, Arrays]  # the input and the weights


@dataclass(frozen=True)
class Product:
    """One matmul's dimensions: `x` is rows + inner, the weight inner + outer, the result rows + outer."""

    rows: Names
    inner: Names
    outer: Names

    def specs(self, mode: Sharded) -> tuple[Spec, Spec, Spec]:
        spec = mode.rules.spec(self.rows + self.inner + self.outer)
        first, second = len(self.rows), len(self.rows) + len(self.inner)
        return spec[:first], spec[first:second], spec[second:]

    def multiply(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.tensordot(x, weight, len(self.inner))

    def weight_gradient(self, x: jax.Array, dy: jax.Array, dtype: jnp.dtype) -> jax.Array:
        rows = tuple(range(len(self.rows)))
        return jnp.tensordot(x, dy, (rows, rows), preferred_element_type=dtype)

    def input_gradient(self, dy: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.tensordot(dy, weight, ([*range(len(self.rows), dy.ndim)], [*range(len(self.inner), weight.ndim)]))


class _Term(NamedTuple):
    """One matmul's share of the input's gradient."""

    product: Product
    dy: jax.Array
    weight: jax.Array


@dataclass(frozen=True)
class Projection(FusedOp):
    """Takes the input and a list of weights, and gives a list of results."""

    products: tuple[Product, ...]

    def reference(self, x: jax.Array, weights: Arrays) -> Arrays:
        return [product.multiply(x, weight.astype(x.dtype)) for product, weight in zip(self.products, weights)]

    def declared(self, chip: Chip, x: jax.Array, weights: Arrays) -> Arrays:
        """The planner prices plain matmuls by itself, so only the backward pass needs spelling out."""

        def backward(saved: _Saved, dys: Arrays) -> tuple[jax.Array, Arrays]:
            x, weights = saved
            dweights, terms = [], []
            for product, weight, dy in zip(self.products, weights, dys):
                terms.append(_Term(product, dy, weight.astype(x.dtype)))
                dweights.append(product.weight_gradient(x, dy, weight.dtype))
            return _added(terms), dweights

        return with_gradient(lambda *given: (self.reference(*given), given), backward, x, weights)

    def sharded(self, mode: Sharded, x: jax.Array, weights: Arrays) -> Arrays:
        return with_gradient(partial(self._forward, mode), partial(self._backward, mode), x, weights)

    def _forward(self, mode: Sharded, x: jax.Array, weights: Arrays) -> tuple[Arrays, _Saved]:
        return [_multiply(mode, product, x, weight) for product, weight in zip(self.products, weights)], (x, weights)

    def _backward(self, mode: Sharded, saved: _Saved, dys: Arrays) -> tuple[jax.Array, Arrays]:
        x, weights = saved
        dweights, terms = [], []
        for product, weight, dy in zip(self.products, weights, dys):
            rows, inner, outer = product.specs(mode)
            source, cast = _operands(mode, product, x, weight)
            dy = mode.pin(mode.pin(dy, mode.rules.spec(product.rows + product.outer)), rows + outer)
            dweights.append(mode.pin(product.weight_gradient(source, dy, weight.dtype), inner + outer))
            terms.append(_Term(product, dy, cast))
        return _input_gradient(mode, x, terms), dweights


def _operands(mode: Sharded, product: Product, x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, inner, outer = product.specs(mode)
    weight = weight.astype(x.dtype)
    return mode.pin(x, rows + inner), mode.pin(weight, inner + outer)


def _multiply(mode: Sharded, product: Product, x: jax.Array, weight: jax.Array) -> jax.Array:
    """Where the runtime orders collectives, the reduction is written apart from its matmul."""
    rows, inner, outer = product.specs(mode)
    x, weight = _operands(mode, product, x, weight)
    if not (mode.ordered and axes_of(inner)):
        return product.multiply(x, weight)
    shape = (*x.shape[: len(rows)], *weight.shape[len(inner) :])
    return mode.summed(
        product.multiply, [(x, rows + inner), (weight, inner + outer)], axes_of(inner), shape, rows + outer
    )


def _added(terms: Sequence[_Term]) -> jax.Array:
    return reduce(jnp.add, (term.product.input_gradient(term.dy, term.weight) for term in terms))


def _input_gradient(mode: Sharded, x: jax.Array, terms: Sequence[_Term]) -> jax.Array:
    """The partitioner would reduce each term by itself, so terms that are split alike are added first."""
    groups = defaultdict(list)
    for term in terms:
        rows, inner, outer = term.product.specs(mode)
        groups[rows + inner, axes_of(outer)].append(term)
    parts = []
    for (spec, axes), group in groups.items():
        if not axes or (len(group) == 1 and not mode.ordered):
            parts.append(_added(group))
        else:
            parts.append(_added_over_devices(mode, group, axes, x.shape, spec))
    target = mode.rules.spec(terms[0].product.rows + terms[0].product.inner)
    return reduce(jnp.add, (mode.pin(part, target) for part in parts))


def _added_over_devices(mode: Sharded, terms: Sequence[_Term], axes: Axes, shape: Shape, spec: Spec) -> jax.Array:
    def local(*pieces: jax.Array) -> jax.Array:
        own = [_Term(term.product, dy, weight) for term, dy, weight in zip(terms, pieces[::2], pieces[1::2])]
        return _added(own)

    inputs = []
    for product, dy, weight in terms:
        rows, inner, outer = product.specs(mode)
        inputs += [(dy, rows + outer), (weight, inner + outer)]
    return mode.summed(local, inputs, axes, shape, spec)
