"""A jaxpr as one flat list of nodes, with its calls opened, so that it can be cut up and run in pieces.

Unlike a jaxpr's variables, each value knows the node that makes it. Custom derivatives and loops stay whole, so a
piece has the derivative that it had in the jaxpr.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from spmdplan.errors import InputError
from spmdplan.layout.rules import Shape
from spmdplan.passes.jaxprs import PLAIN_CALLS, Equation, Jaxpr, body_key, opened, scan_counts


class Unsure(InputError):
    """A program cannot be taken apart with certainty. It carries the reason, which a plan gives."""


@dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    dtype: Any
    node: "Node | None" = None  # None for an argument or a constant
    index: int = 0  # among its node's outputs
    constant: Any = None
    sources: int = 0  # bits that the caller gives to arguments, and that spread to all that is made from them

    @property
    def kind(self) -> tuple[Shape, Any]:
        return self.shape, self.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_key(self) -> bool:
        return jax.dtypes.issubdtype(self.dtype, jax.dtypes.prng_key)

    @property
    def is_real(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)


class Function(NamedTuple):
    """Stands in a node where no primitive of JAX does the job in every version."""

    name: str
    call: Callable[..., jax.Array]


TAKE = Function("take", lambda x, index: jax.lax.dynamic_index_in_dim(x, index, keepdims=False))
STACK = Function("stack_values", lambda *each: jnp.stack(each))
SELECT = Function("select_n", jax.lax.select_n)


@dataclass(eq=False, slots=True)
class Node:
    primitive: Any  # or a `Function`
    params: Mapping[str, Any]
    inputs: list[Value]
    equation: Equation = None  # the one that it stems from, which knows its line in the user's code
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def sources(self) -> int:
        return self.outputs[0].sources if self.outputs else 0

    def making(self, kinds: Iterable[tuple[Shape, Any]]) -> list[Value]:
        """Gives the node its outputs."""
        sources = 0
        for value in self.inputs:
            sources |= value.sources
        self.outputs = [Value(shape, dtype, self, index, None, sources) for index, (shape, dtype) in enumerate(kinds)]
        return self.outputs

    def on(self, inputs: Iterable[Value], shape: Shape | None = None, /, **params: Any) -> list[Value]:
        """The outputs of the same operation on other inputs. They may have another shape."""
        node = Node(self.primitive, {**self.params, **params} if params else self.params, list(inputs), self.equation)
        return node.making((own.shape if shape is None else shape, own.dtype) for own in self.outputs)

    def run(self, *arrays: Any) -> list[Any]:
        if isinstance(self.primitive, Function):
            return [self.primitive.call(*arrays, **self.params)]
        source = self.equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), self.equation.ctx.manager:
            results = self.primitive.bind(*arrays, **self.primitive.get_bind_params(dict(self.params)))
        return list(results) if self.primitive.multiple_results else [results]


def constant(array: Any) -> Value:
    return Value(np.shape(array), array.dtype, constant=array)


def applied(function: Function, inputs: Iterable[Value], shape: Shape, dtype: Any) -> Value:
    return Node(function, {}, list(inputs)).making([(shape, dtype)])[0]


def taken(stack: Value, index: Value) -> Value:
    return applied(TAKE, [stack, index], stack.shape[1:], stack.dtype)


def stacked(values: Sequence[Value]) -> Value:
    return applied(STACK, values, (len(values), *values[0].shape), values[0].dtype)


class Flattener:
    """Opens every `jit`. A subclass may open more, by overriding `opened_results`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []  # in the program's order

    def flatten(self, program: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Appends the program's nodes, and returns its results."""
        jaxpr = opened(program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            values[var] = Value(var.aval.shape, var.aval.dtype, constant=array)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, Literal)
            return Value(atom.aval.shape, atom.aval.dtype, constant=atom.val) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            results = self.opened_results(equation, operands, jaxpr)
            if results is None:
                self.nodes.append(node := Node(equation.primitive, equation.params, operands, equation))
                results = node.making((var.aval.shape, var.aval.dtype) for var in equation.outvars)
            values.update(zip(equation.outvars, results))
        return list(map(read, jaxpr.outvars))

    def opened_results(self, equation: Equation, operands: list[Value], around: Jaxpr) -> list[Value] | None:
        """The equation's results, if it is not to be one node."""
        name = equation.primitive.name
        if name in PLAIN_CALLS:
            return self.flatten(equation.params[body_key(equation)], operands)
        if name == "convert_element_type" and operands[0].dtype == equation.params["new_dtype"]:
            return operands  # only a weak type changes, which no primitive reads
        return None

    def unrolled(self, scan: Equation, operands: list[Value], take: Callable[[Value, int], Value]) -> list[Value]:
        """The results of a scan, with its body written out for each round. `take` slices what it loops over."""
        fixed, carried = scan_counts(scan)
        carry, rounds = operands[fixed : fixed + carried], {}
        for index in range(scan.params["length"])[:: -1 if scan.params["reverse"] else 1]:
            slices = [take(stack, index) for stack in operands[fixed + carried :]]
            results = self.flatten(scan.params["jaxpr"], [*operands[:fixed], *carry, *slices])
            carry, rounds[index] = results[:carried], results[carried:]
        return [*carry, *(self.added(stacked(each)) for each in zip(*(rounds[index] for index in sorted(rounds))))]

    def added(self, value: Value) -> Value:
        """Appends the node that makes the value."""
        assert value.node is not None
        self.nodes.append(value.node)
        return value


def free_dimensions(product: Node) -> list[tuple[int, int]]:
    """Of a `dot_general`: the operand and its dimension for each of the result's that follow the batched ones."""
    contracted, batched = product.params["dimension_numbers"]
    each = ((side, at) for side, value in enumerate(product.inputs) for at in range(len(value.shape)))
    return [(side, at) for side, at in each if at not in (*contracted[side], *batched[side])]


def nodes_for(wanted: Iterable[Value], is_given: Callable[[Value], bool] = lambda value: False) -> list[Node]:
    """The nodes that make the values from those that are given, each after all that it reads."""
    done: dict[Node, None] = {}
    waiting = [(value, False) for value in reversed(list(wanted))]
    while waiting:
        value, is_ready = waiting.pop()
        if value.node is None or value.node in done or is_given(value):
            continue
        if is_ready:
            done[value.node] = None
        else:
            waiting += [(value, True), *((operand, False) for operand in reversed(value.node.inputs))]
    return list(done)


def evaluate(wanted: Sequence[Value], given: Mapping[Value, Any]) -> list[Any]:
    """Runs just the nodes that the wanted values need."""
    arrays = dict(given)

    def read(value: Value) -> Any:
        return arrays[value] if value.constant is None or value in arrays else value.constant

    for node in nodes_for(wanted, given.__contains__):
        for value, result in zip(node.outputs, node.run(*map(read, node.inputs))):
            arrays.setdefault(value, result)
    return [jnp.asarray(read(value), value.dtype) for value in wanted]
