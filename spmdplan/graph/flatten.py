"""From a jaxpr, with its nested calls and loops, to one list of operations."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from spmdplan.graph.ops import Kind, Labels, Op, Tensor
from spmdplan.graph.primitives import describe
from spmdplan.model.tree import is_key
from spmdplan.passes.jaxprs import Equation, body_key, opened, scan_counts

_REAL = (jnp.floating, jnp.integer, jnp.bool)
_name_of = cache(str)  # NumPy works out a dtype's name anew each time


def tensor_of(aval: Any) -> Tensor:
    itemsize = 8 if is_key(aval) else aval.dtype.itemsize
    return Tensor(tuple(aval.shape), _name_of(aval.dtype), itemsize, is_mutable=isinstance(aval, jax.ref.AbstractRef))


def flatten(jaxpr: Any, inputs: Sequence[Tensor], ops: list[Op], count: int = 1) -> list[Tensor]:
    """Appends the jaxpr's operations, and returns its outputs. A loop's body appears once, with its count."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), opened(jaxpr)
    tensors = {var: tensor_of(var.aval) for var in jaxpr.constvars} | dict(zip(jaxpr.invars, inputs, strict=True))
    for var, constant in zip(jaxpr.constvars, constants):
        tensors[var].constant = constant

    def read(atom: Any) -> Tensor:
        if not isinstance(atom, Literal):
            return tensors[atom]
        tensor = tensor_of(atom.aval)
        if not tensor.shape and any(jnp.issubdtype(jnp.result_type(atom.val), kind) for kind in _REAL):
            tensor.value = float(atom.val)
        else:
            tensor.constant = atom.val
        return tensor

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        arguments = [read(atom) for atom in equation.invars]
        results = [tensor_of(var.aval) for var in equation.outvars]
        if name == "scan":
            _scan(equation, arguments, results, ops, count)
        elif key := body_key(equation):
            results = flatten(params[key], arguments, ops, count)
        elif name == "cond":  # priced as if every branch ran
            branches = [flatten(branch, arguments[1:], ops, count) for branch in params["branches"]]
            ops += [_join("cond", "map", [arguments[0], *ins], out, count) for out, *ins in zip(results, *branches)]
        else:
            ops.append(describe(name, params, arguments, results, count))
            if _keeps_value(ops[-1]):
                results[0].value = arguments[0].value
        tensors.update(zip(equation.outvars, results))
    return [read(atom) for atom in jaxpr.outvars]


def _keeps_value(op: Op) -> bool:
    """Whether a literal comes out of it as the number that went in. A marked one may stand for any value."""
    if op.primitive != "convert_element_type":
        return op.kind == "view" and not op.mark
    value, dtype = op.inputs[0].value, op.outputs[0].dtype
    return value is not None and ("float" in dtype or ("int" in dtype and value.is_integer()))


def _scan(scan: Equation, arguments: list[Tensor], results: list[Tensor], ops: list[Op], count: int) -> None:
    """The body reads a carry as a tensor of its own, which stands for the first value and for all later ones."""
    params = scan.params
    body, rounds, order = opened(params["jaxpr"]), count * params["length"], {"reverse": params["reverse"]}
    fixed, carries = scan_counts(scan)
    carried = range(fixed, fixed + carries)
    inputs = list(arguments)
    for at, var in enumerate(body.invars):
        if at in carried:
            inputs[at] = tensor_of(var.aval)
            ops.append(_join("first_carry", "view", [arguments[at]], inputs[at], count))
        elif at >= carried.stop:
            inputs[at] = tensor_of(var.aval)
            ops.append(replace(_join("slice_of_stack", "map", [arguments[at]], inputs[at], rounds), params=order))
    outputs = flatten(params["jaxpr"], inputs, ops, rounds)
    for at, output, result in zip(carried, outputs, results):
        ops.append(_join("carry", "view", [output, inputs[at]], result, count))
    for output, result in zip(outputs[carries:], results[carries:]):
        ops.append(replace(_join("stack_of_slices", "move", [output], result, count), params=order))


def _join(primitive: str, kind: Kind, inputs: list[Tensor], output: Tensor, count: int) -> Op:
    """Ties tensors by their last dimensions. A stack's extra first one stays whole."""
    rank = min(len(inputs[-1].shape), len(output.shape))

    def labels(tensor: Tensor) -> Labels:
        return tuple(index if index < rank else None for index in reversed(range(len(tensor.shape))))

    return Op(primitive, kind, inputs, [output], [labels(tensor) for tensor in (*inputs, output)], count=count)


def needed(ops: Sequence[Op], outputs: Iterable[Tensor]) -> list[Op]:
    """The operations on which the outputs depend. A loop's next round needs its carry, read afterwards or not."""
    live = set(outputs)
    while True:
        known = len(live)
        kept = []
        for op in reversed(ops):
            if live.intersection(op.outputs) or (op.primitive == "carry" and op.inputs[1] in live):
                kept.append(op)
                live.update(op.inputs)
        if len(live) == known:
            return kept[::-1]


def downstream(ops: Sequence[Op], sources: Iterable[Tensor]) -> set[Tensor]:
    """The sources, and all that depends on them. What a loop carries on comes back to its body."""
    reached, known = set(sources), 0
    while known < len(reached):
        known = len(reached)
        for op in ops:
            if reached.intersection(op.inputs):
                reached.update(op.outputs)
                reached.update(op.inputs[1:] if op.primitive == "carry" else ())
    return reached


def without_barriers(ops: Iterable[Op]) -> Iterator[Op]:
    """An optimization barrier hands on each operand by itself, so it becomes a copy of each."""
    for op in ops:
        if op.primitive == "optimization_barrier":
            yield from (describe("copy", {}, [given], [made], op.count) for given, made in zip(op.inputs, op.outputs))
        else:
            yield op
