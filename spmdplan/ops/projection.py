"""Matmuls of one input with several weights, written so that each tensor-parallel split costs one reduction.

Unlike autodiff's, the weight gradients are float32 from the start, as are their sums over devices.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import Axes
from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import Names, Shape, Spec, axes_of
from spmdplan.ops.fused import FusedOp, with_gradient
from spmdplan.ops.modes import Sharded

Arrays = list[jax.Array]
_Saved = tuple[Any, Arrays]  # the input, unless no weight is trained, and the weights
_Gradients = tuple[jax.Array, list[jax.Array | None]]


@dataclass(frozen=True)
class Product:
    """One matmul's dimensions: `x` is rows + inner, the weight inner + outer, the result rows + outer."""

    rows: Names
    inner: Names
    outer: Names
    is_trained: bool = True  # if not, the weight's gradient is never made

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


class Matmuls:
    """A projection's three kinds of matmul, on one device."""

    def multiply(self, product: Product, x: jax.Array, weight: jax.Array) -> jax.Array:
        return product.multiply(x, weight)

    def weight_gradient(self, product: Product, x: jax.Array, dy: jax.Array, dtype: Any) -> jax.Array:
        return product.weight_gradient(x, dy, dtype)

    def operand(self, product: Product, dy: jax.Array) -> jax.Array:
        """A result's gradient, split as `weight_gradient` and `term` take it. Each call may be a gather of its own."""
        return dy

    def term(self, product: Product, dy: jax.Array, weight: jax.Array) -> _Term:
        return _Term(product, dy, weight)

    def input_gradient(self, terms: Sequence[_Term]) -> jax.Array:
        return _added(terms)

    def resting(self, x: jax.Array, names: Names) -> jax.Array:
        """Split as an array with these names is between operations."""
        return x

    def like_rows(self, x: jax.Array, rows: Names, others: Names) -> jax.Array:
        """One value for each token, split as the rows are in an array that has the other dimensions too."""
        return x


@dataclass(frozen=True)
class OnMesh(Matmuls):
    """The same matmuls, with the split of each operand stated."""

    mode: Sharded

    def multiply(self, product: Product, x: jax.Array, weight: jax.Array) -> jax.Array:
        """Where the runtime orders collectives, the reduction is written apart from its matmul."""
        rows, inner, outer = product.specs(self.mode)
        x, weight = self.mode.pin(x, rows + inner), self.mode.pin(weight, inner + outer)
        if not (self.mode.ordered and axes_of(inner)):
            return product.multiply(x, weight)
        shape = (*x.shape[: len(rows)], *weight.shape[len(inner) :])
        return self.mode.summed(
            product.multiply, [(x, rows + inner), (weight, inner + outer)], axes_of(inner), shape, rows + outer
        )

    def weight_gradient(self, product: Product, x: jax.Array, dy: jax.Array, dtype: Any) -> jax.Array:
        rows, inner, outer = product.specs(self.mode)
        return self.mode.pin(product.weight_gradient(self.mode.pin(x, rows + inner), dy, dtype), inner + outer)

    def operand(self, product: Product, dy: jax.Array) -> jax.Array:
        rows, _, outer = product.specs(self.mode)
        return self.mode.pin(self.resting(dy, product.rows + product.outer), rows + outer)

    def term(self, product: Product, dy: jax.Array, weight: jax.Array) -> _Term:
        _, inner, outer = product.specs(self.mode)
        return _Term(product, dy, self.mode.pin(weight, inner + outer))

    def input_gradient(self, terms: Sequence[_Term]) -> jax.Array:
        return _input_gradient(self.mode, terms)

    def resting(self, x: jax.Array, names: Names) -> jax.Array:
        return self.mode.pin(x, self.mode.rules.spec(names))

    def like_rows(self, x: jax.Array, rows: Names, others: Names) -> jax.Array:
        return self.mode.pin(x, self.mode.rules.spec(rows + others)[: len(rows)])


@dataclass(frozen=True)
class Projection(FusedOp):
    """Takes the input and a list of weights, and gives a list of results."""

    products: tuple[Product, ...]

    def reference(self, x: jax.Array, weights: Arrays) -> Arrays:
        return self._forward(Matmuls(), x, weights)[0]

    def declared(self, chip: Chip, x: jax.Array, weights: Arrays) -> Arrays:
        """The planner prices plain matmuls by itself, so only the backward pass needs spelling out."""
        return with_gradient(*self._passes(Matmuls()), x, weights)

    def sharded(self, mode: Sharded, x: jax.Array, weights: Arrays) -> Arrays:
        return with_gradient(*self._passes(OnMesh(mode)), x, weights)

    def _passes(self, matmuls: Matmuls) -> tuple[partial[Any], partial[Any]]:
        """JAX records only ten frames of each operation, and an audit needs the model's line to be among them."""
        return partial(self._forward, matmuls), partial(self._backward, matmuls)

    def _forward(self, matmuls: Matmuls, x: jax.Array, weights: Arrays) -> tuple[Arrays, _Saved]:
        pairs = zip(self.products, weights)
        results = [matmuls.multiply(product, x, weight.astype(x.dtype)) for product, weight in pairs]
        return results, (x if any(product.is_trained for product in self.products) else None, weights)

    def _backward(self, matmuls: Matmuls, saved: _Saved, dys: Arrays) -> _Gradients:
        x, weights = saved
        dweights, terms = [], []
        for product, weight, dy in zip(self.products, weights, dys):
            dy = matmuls.operand(product, dy)
            terms.append(matmuls.term(product, dy, weight.astype(dy.dtype)))
            dweights.append(matmuls.weight_gradient(product, x, dy, weight.dtype) if product.is_trained else None)
        return matmuls.input_gradient(terms), dweights


def _added(terms: Sequence[_Term]) -> jax.Array:
    return reduce(jnp.add, (term.product.input_gradient(term.dy, term.weight) for term in terms))


def _input_gradient(mode: Sharded, terms: Sequence[_Term]) -> jax.Array:
    """The partitioner would reduce each term by itself, so terms that are split alike are added first."""
    groups = defaultdict(list)
    for term in terms:
        rows, inner, outer = term.product.specs(mode)
        groups[rows + inner, axes_of(outer)].append(term)
    parts, (first, dy, weight) = [], terms[0]
    shape = (*dy.shape[: len(first.rows)], *weight.shape[: len(first.inner)])
    for (spec, axes), group in groups.items():
        if not axes or (len(group) == 1 and not mode.ordered):
            parts.append(_added(group))
        else:
            parts.append(_added_over_devices(mode, group, axes, shape, spec))
    target = mode.rules.spec(first.rows + first.inner)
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
