"""Matmuls with weights, written so that each tensor-parallel split costs one reduction."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.rules import Names, Spec, axes_of
from spmdplan.nn.parameters import names_of, rounded
from spmdplan.ops.modes import ROWS, Mode, Sharded, current_mode, named
from spmdplan.ops.remat import MATMUL, WIDE_MATMUL


def project(x: jax.Array, *weights: nnx.Param, wide: bool = False) -> list[jax.Array]:
    """`x` times each weight, over the weight's first dimension: the column-split half of a layer.

    Give all the weights that read one input in one call, so that its gradient is reduced once.
    `wide` marks results that selective remat recomputes.
    """
    return _linear(x, weights, 1, WIDE_MATMUL if wide else MATMUL)


def combine(x: jax.Array, weight: nnx.Param) -> jax.Array:
    """`x` times a weight, over all but the weight's last dimension: the row-split half, reduced."""
    return _linear(x, [weight], len(names_of(weight)) - 1, MATMUL)[0]


def add_bias(x: jax.Array, bias: nnx.Param | None) -> jax.Array:
    return x if bias is None else (x + rounded(bias, x.dtype)).astype(x.dtype)


@dataclass(frozen=True)
class _Product:
    """One matmul's dimensions: `x` is rows + inner, the weight inner + outer, the result rows + outer."""

    rows: Names
    inner: Names
    outer: Names

    def specs(self, mode: Sharded) -> tuple[Spec, Spec, Spec]:
        spec = mode.rules.spec(self.rows + self.inner + self.outer)
        first, second = len(self.rows), len(self.rows) + len(self.inner)
        return spec[:first], spec[first:second], spec[second:]


def _linear(x: jax.Array, weights: Sequence[nnx.Param], inner: int, kept_as: str) -> list[jax.Array]:
    rows = (*ROWS, *[None] * x.ndim)[: x.ndim - inner]
    products = tuple(_Product(rows, names[:inner], names[inner:]) for names in map(names_of, weights))
    values = [weight.get_value() for weight in weights]
    mode = current_mode()
    results = (_forward if mode is None else _multiply)(mode, products, x, values)
    # Kept after the constraint, so that the backward pass never repeats the reduction.
    return [checkpoint_name(named(y, *p.rows, *p.outer), kept_as) for y, p in zip(results, products)]


def _operands(mode: Mode, product: _Product, x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    weight = weight.astype(x.dtype)
    if not isinstance(mode, Sharded):
        return x, weight
    rows, inner, outer = product.specs(mode)
    return mode.pin(x, rows + inner), mode.pin(weight, inner + outer)


def _forward(mode: Mode, products: Sequence[_Product], x: jax.Array, weights: list[jax.Array]) -> list[jax.Array]:
    return [_product(mode, p, *_operands(mode, p, x, weight)) for p, weight in zip(products, weights)]


def _product(mode: Mode, product: _Product, x: jax.Array, weight: jax.Array) -> jax.Array:
    multiply = partial(jnp.tensordot, axes=len(product.inner))
    if not (isinstance(mode, Sharded) and mode.ordered and axes_of(product.specs(mode)[1])):
        return multiply(x, weight)
    rows, inner, outer = product.specs(mode)
    inputs, shape = [(x, rows + inner), (weight, inner + outer)], (*x.shape[: len(rows)], *weight.shape[len(inner) :])
    [parts] = mode.per_device(lambda *pieces: [multiply(*pieces)[None]], inputs, [(axes_of(inner), *rows, *outer)])
    return mode.total(parts, shape, rows + outer)


def _backward(
    mode: Mode, products: Sequence[_Product], saved: tuple[jax.Array, list[jax.Array]], dys: list[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    """Unlike autodiff's, its weight gradients are float32 from the start, as are their sums over devices."""
    x, weights = saved
    dweights, terms = [], []
    for product, weight, dy in zip(products, weights, dys):
        source, cast = _operands(mode, product, x, weight)
        if isinstance(mode, Sharded):
            rows, inner, outer = product.specs(mode)
            dy = mode.pin(mode.pin(dy, mode.rules.spec(product.rows + product.outer)), rows + outer)
        over = tuple(range(len(product.rows)))
        dweight = jnp.tensordot(source, dy, (over, over), preferred_element_type=weight.dtype)
        dweights.append(mode.pin(dweight, inner + outer) if isinstance(mode, Sharded) else dweight)
        terms.append((product, dy, cast))
    dx = _sharded_input_gradient(mode, x, terms) if isinstance(mode, Sharded) else _input_gradient(terms)
    return dx, dweights


_Term = tuple[_Product, jax.Array, jax.Array]  # a matmul, its result's gradient and its weight


def _input_gradient(terms: Sequence[_Term]) -> jax.Array:
    parts = (
        jnp.tensordot(dy, weight, ([*range(len(p.rows), dy.ndim)], [*range(len(p.inner), weight.ndim)]))
        for p, dy, weight in terms
    )
    return reduce(jnp.add, parts)


def _sharded_input_gradient(mode: Sharded, x: jax.Array, terms: Sequence[_Term]) -> jax.Array:
    """The partitioner would reduce each term by itself, so terms that are split alike are added first."""
    groups = defaultdict(list)
    for term in terms:
        rows, inner, outer = term[0].specs(mode)
        groups[rows + inner, axes_of(outer)].append(term)
    target = mode.rules.spec(terms[0][0].rows + terms[0][0].inner)
    parts = []
    for (spec, axes), group in groups.items():
        if not axes or (len(group) == 1 and not mode.ordered):
            parts.append(_input_gradient(group))
            continue

        def local(*pieces: jax.Array, group: list[_Term] = group) -> list[jax.Array]:
            return [_input_gradient(list(zip([term[0] for term in group], pieces[::2], pieces[1::2])))[None]]

        inputs = []
        for product, dy, weight in group:
            rows, inner, outer = product.specs(mode)
            inputs += [(dy, rows + outer), (weight, inner + outer)]
        parts.append(mode.total(mode.per_device(local, inputs, [(axes, *spec)])[0], x.shape, spec))
    return reduce(jnp.add, (mode.pin(part, target) for part in parts))


_multiply = partial(jax.custom_vjp, nondiff_argnums=(0, 1))(_forward)
_multiply.defvjp(lambda mode, products, x, weights: (_forward(mode, products, x, weights), (x, weights)), _backward)
