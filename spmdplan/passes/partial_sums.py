"""Adds tensor-parallel partial sums before they are reduced, in a model that was written with no thought of them.

Where several split weights read one input, as a query, key and value do, its gradient is a sum of matmuls that
each contract a split dimension. The partitioner would reduce each by itself. Here the traced program is edited, so
that each device adds its own parts first and one reduction follows.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from spmdplan.layout.layout import Layout
from spmdplan.layout.rules import Shape
from spmdplan.passes.jaxprs import Equation, Jaxpr, body_key, call_in_place_of, opened, run_edited, with_equations

Split = int | None  # the dimension of a weight that tp splits

_KEEPS_DIMENSIONS = {
    "sharding_constraint",
    "convert_element_type",
    "stop_gradient",
    "name",
    "copy",
    "copy_p",
    "reduce_precision",
}
_FLOATS = ("float32", "bfloat16", "float16")  # a cast to any other is more than a rounding


class _Term(NamedTuple):
    dot: Equation
    dimensions: tuple[int, int]  # of its two operands: the split one that it contracts
    after: tuple[Equation, ...] = ()  # linear equations on its result


class _Sum(NamedTuple):
    terms: list[_Term]
    others: list[Any]  # addends that are whole


def with_joined_sums(function: Callable[..., Any], layout: Layout, are_layers: bool = False) -> Callable[..., Any]:
    """`function(weights, ...)` with the same result. With `are_layers`, each weight is one layer of its stack."""
    if (ways := layout.strategy.tp) == 1:
        return function

    def joined(weights: Mapping[str, jax.Array], *rest: Any) -> Any:
        first = 1 if are_layers else 0
        specs = (layout.places[path].compute[first:] for path in sorted(weights))
        splits = [spec.index(("tp",)) if ("tp",) in spec else None for spec in specs]
        return run_edited(function, (weights, *rest), lambda program: _edited(program, splits, ways)[0])

    return joined


def _edited(program: Jaxpr, given: Sequence[Split], ways: int) -> tuple[Jaxpr, list[Split]]:
    """The program with its sums joined, and the splits of its results that are weights."""
    jaxpr = opened(program)
    splits = {var: split for var, split in zip(jaxpr.invars, given) if split is not None}
    uses = Counter(id(atom) for atoms in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for atom in atoms)
    sums: dict[Var, _Sum] = {}

    def split_of(atom: Any) -> Split:
        return splits.get(atom) if isinstance(atom, Var) else None

    def is_open(atom: Any) -> bool:
        return isinstance(atom, Var) and atom in sums and uses[id(atom)] == 1

    equations = []
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, equation.invars
        equation, results = _followed(equation, list(map(split_of, inputs)), ways)
        splits |= {var: split for var, split in zip(equation.outvars, results) if split is not None}
        equations.append(equation)
        if name == "dot_general" and (term := _term(equation, split_of(inputs[0]), split_of(inputs[1]), ways)):
            sums[equation.outvars[0]] = _Sum([term], [])
        elif _is_linear(equation) and is_open(inputs[0]) and not sums[inputs[0]].others:
            terms = [term._replace(after=(*term.after, equation)) for term in sums.pop(inputs[0]).terms]
            sums[equation.outvars[0]] = _Sum(terms, [])
        elif name in ("add", "add_any") and any(map(is_open, inputs)) and len({a.aval.shape for a in inputs}) == 1:
            first, second = (sums.pop(atom) if is_open(atom) else _Sum([], [atom]) for atom in inputs)
            sums[equation.outvars[0]] = _Sum(first.terms + second.terms, first.others + second.others)

    # The equations that a joined sum replaces stay behind, unread, for the compiler to drop.
    joined = {var: own for var, own in sums.items() if len(own.terms) > 1}
    equations = [_call(e, joined[e.outvars[0]], ways) if e.outvars and e.outvars[0] in joined else e for e in equations]
    return with_equations(program, equations), list(map(split_of, jaxpr.outvars))


def _followed(equation: Equation, given: list[Split], ways: int) -> tuple[Equation, Sequence[Split]]:
    """An equation with any program inside it edited, and the splits of its results."""
    name, params = equation.primitive.name, equation.params
    if all(split is None for split in given):
        return equation, ()
    if key := body_key(equation):  # A scan slices and stacks on the first dimension, which shows in the rank.
        inner = opened(params[key])
        program, results = _edited(params[key], list(map(_shifted, given, equation.invars, inner.invars)), ways)
        edited = equation.replace(params={**params, key: program})
        return edited, list(map(_shifted, results, inner.outvars, equation.outvars))
    if name == "cond":
        branches, each = zip(*(_edited(branch, given[1:], ways) for branch in params["branches"]))
        # A branch hands on zeros in place of the weights that only another keeps for the backward pass.
        results = [next((split for split in splits if split is not None), None) for splits in zip(*each)]
        return equation.replace(params={**params, "branches": branches}), results
    if (split := given[0]) is None:
        return equation, ()
    if not equation.outvars:
        return equation, ()
    return equation, split_after(name, params, equation.invars[0].aval.shape, equation.outvars[0].aval.shape, split)


def split_after(primitive: str, params: Mapping[str, Any], before: Shape, after: Shape, split: int) -> list[int]:
    """Where a weight's split dimension is after an operation that only casts or rearranges it, if this is one."""
    if primitive == "transpose":
        return [params["permutation"].index(split)]
    if primitive == "reshape":
        outer = math.prod(before[:split])
        return [index for index, size in enumerate(after) if size > 1 and math.prod(after[:index]) == outer]
    return [split] if primitive in _KEEPS_DIMENSIONS else []


def _is_linear(equation: Equation) -> bool:
    if equation.primitive.name == "convert_element_type":
        return all(str(atom.aval.dtype) in _FLOATS for atom in (*equation.invars, *equation.outvars))
    return equation.primitive.name in ("transpose", "reshape")


def _shifted(split: Split, source: Any, target: Any) -> Split:
    moved = -1 if split is None else split + target.aval.ndim - source.aval.ndim
    return moved if moved >= 0 else None


def _term(dot: Equation, left: Split, right: Split, ways: int) -> _Term | None:
    for pair in zip(*dot.params["dimension_numbers"][0]):
        if (pair[0] == left or pair[1] == right) and dot.invars[0].aval.shape[pair[0]] % ways == 0:
            return _Term(dot, pair)
    return None


def _call(replaced: Equation, own: _Sum, ways: int) -> Equation:
    """One equation that makes the sum from the matmuls' operands."""
    atoms = [*(atom for term in own.terms for atom in term.dot.invars), *own.others]

    def total(*values: jax.Array) -> jax.Array:
        parts = reduce(jnp.add, map(partial(_parts, ways), own.terms, values[::2], values[1::2]))
        whole = jax.lax.reduce_sum(parts, (0,)).astype(replaced.outvars[0].aval.dtype)
        return reduce(jnp.add, values[2 * len(own.terms) :], whole)

    return call_in_place_of(replaced, total, atoms)


def _parts(ways: int, term: _Term, *operands: jax.Array) -> jax.Array:
    """Each device's share of a term, stacked. It keeps the matmul's dtype, which is what the reduction carries."""

    def share(*pieces: jax.Array) -> jax.Array:
        x = term.dot.primitive.bind(*pieces, **term.dot.params)
        for step in term.after:
            x = x if step.primitive.name == "convert_element_type" else step.primitive.bind(x, **step.params)
        return x

    cut = (x.reshape(*x.shape[:at], ways, -1, *x.shape[at + 1 :]) for x, at in zip(operands, term.dimensions))
    return jax.vmap(share, term.dimensions)(*cut)
