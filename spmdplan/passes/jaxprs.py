"""Reading and editing jaxprs, in ways that hold on every supported JAX."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Var, jaxpr_as_fun

Jaxpr = Any  # closed or not; from JAX 0.12 the two are one class
Equation = Any

PLAIN_CALLS = ("jit", "pjit", "closed_call", "core_call")
REMATS = ("remat2", "checkpoint")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_CALLS = {*PLAIN_CALLS, *REMATS, *CUSTOM_CALLS}
_MAPS = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite
    le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not one_minus_square or pow random_fold_in
    random_seed rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
    square sub tan tanh xor clz population_count eq_to le_to lt_to real imag conj complex igamma igammac polygamma zeta
    empty empty2 bessel_i0e bessel_i1e threefry2x32
"""
ELEMENTWISE = frozenset(_MAPS.split())


def body_key(equation: Equation) -> str | None:
    """For a call or a scan, the parameter that holds the program to which it hands its operands, one for one."""
    if equation.primitive.name not in (*_CALLS, "scan"):
        return None
    return "jaxpr" if "jaxpr" in equation.params else "call_jaxpr"


def is_rbg(dtype: Any) -> bool:
    """Whether it is that of a key which, under `vmap`, draws all its numbers from the first key."""
    return "rbg" in str(dtype)


def passed_through(program: Jaxpr) -> list[int | None]:
    """For each result, the argument that it is, if it is one unchanged."""
    jaxpr = opened(program)
    origins = {id(var): index for index, var in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        if not (key := body_key(equation)):
            continue
        body = opened(equation.params[key])
        for result, index in zip(equation.outvars, passed_through(body)):
            if index is None or id(source := equation.invars[index]) not in origins:
                continue
            is_sliced = source.aval.shape != body.invars[index].aval.shape
            if source.aval.shape == result.aval.shape and (is_sliced or equation.primitive.name != "scan"):
                origins[id(result)] = origins[id(source)]
    return [origins.get(id(atom)) for atom in jaxpr.outvars]


def inlined(program: Jaxpr) -> Jaxpr:
    """The program with the equations of each call in the call's place. It must not be differentiated afterwards."""
    equations: list[Equation] = []

    def expand(jaxpr: Any, given: Sequence[Any]) -> list[Any]:
        atoms = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(used: Sequence[Any]) -> list[Any]:
            return [atoms[atom] if isinstance(atom, Var) else atom for atom in used]

        for equation in jaxpr.eqns:
            body = equation.params[body_key(equation)] if equation.primitive.name in _CALLS else None
            if body is not None and not opened(body).constvars:
                results = expand(opened(body), read(equation.invars))
            else:  # new variables, since one body may be called twice
                results = [Var(var.aval) for var in equation.outvars]
                equations.append(equation.replace(invars=read(equation.invars), outvars=results))
            atoms.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    jaxpr = opened(program)
    results = expand(jaxpr, (*jaxpr.constvars, *jaxpr.invars))
    return with_equations(program, equations, results)


def run_edited(function: Callable[..., Any], arguments: tuple[Any, ...], edit: Callable[[Jaxpr], Jaxpr]) -> Any:
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(edit(program))(*jax.tree.leaves(arguments)))


def opened(program: Jaxpr) -> Any:
    return getattr(program, "jaxpr", program)


def with_equations(program: Jaxpr, equations: Sequence[Equation], results: Sequence[Any] | None = None) -> Jaxpr:
    jaxpr = opened(program)
    edited = jaxpr.replace(eqns=list(equations), outvars=list(jaxpr.outvars if results is None else results))
    return edited if opened(program) is program else program.replace(jaxpr=edited)


def call_in_place_of(replaced: Equation, function: Callable[..., jax.Array], atoms: Sequence[Any]) -> Equation:
    [call] = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in atoms)).eqns
    return call.replace(invars=list(atoms), outvars=replaced.outvars, source_info=replaced.source_info)


def scan_counts(scan: Equation) -> tuple[int, int]:
    """How many of its operands are fixed, and how many carried. Ranks tell, as the parameters differ by version."""
    body = opened(scan.params["jaxpr"])
    carried = sum(inner.aval.ndim == outer.aval.ndim for inner, outer in zip(body.outvars, scan.outvars))
    unsliced = sum(inner.aval.ndim == outer.aval.ndim for inner, outer in zip(body.invars, scan.invars))
    return unsliced - carried, carried


def _equations_in(params: Mapping[str, Any]) -> Iterator[Equation]:
    for param in params.values():
        for inner in param if isinstance(param, tuple | list) else (param,):
            for equation in opened(inner).eqns if hasattr(inner, "eqns") else ():
                yield equation
                yield from _equations_in(equation.params)


def primitives_in(params: Mapping[str, Any]) -> set[str]:
    """The names of those that the programs in an equation's parameters use, at any depth."""
    return {equation.primitive.name for equation in _equations_in(params)}


def dtypes_in(params: Mapping[str, Any]) -> set[Any]:
    """Likewise, the dtypes of all that they make."""
    return {var.aval.dtype for equation in _equations_in(params) for var in equation.outvars}
