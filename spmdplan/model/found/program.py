"""A user's loss as a flat program, in which each layer's weights are values of their own."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from spmdplan.ops.fused import RECORDED
from spmdplan.passes.arrangement import Cut
from spmdplan.passes.flat import Flattener, Node, Unsure, Value, constant, nodes_for, taken
from spmdplan.passes.jaxprs import REMATS, Equation, Jaxpr, primitives_in, scan_counts

# What a value is made from.
WEIGHTS = 1
BATCH = 2
REAL_BATCH = 4  # a floating-point leaf of the batch, which may itself be the first layer's input
RANDOM = 8  # the step's key, or a counter of draws
FIXED = 16  # carried arrays that never change
STATE = 32  # carried arrays that the loss changes, such as batch statistics

_MOST_ROUNDS = 2048  # a longer scan is one over time or data, and stays a scan
_KEEPS_LAYERS = ("convert_element_type", "stop_gradient", "copy", "copy_p", "name", "transpose")
# What a loop does with its counter before it indexes a stack. These are worked out here, on small numbers.
_COUNTING: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "lt": operator.lt,
    "select_n": lambda which, *cases: cases[which],
}


class WeightPart(NamedTuple):
    """A weight of the user's, or some of one."""

    path: str
    layer: tuple[int, int] | None = None  # if the array is stacked by layer: along which dimension, and which one
    piece: tuple[Cut, int] | None = None


class Arguments(NamedTuple):
    """Those of the traced loss."""

    arrays: dict[str, Value]  # weights and carried arrays, by path
    batch: list[Value]
    key: Value


@dataclass
class FlatLoss:
    arguments: Arguments
    nodes: list[Node]  # those that the results need, in order
    results: list[Value]
    parts: dict[Value, WeightPart]
    sliced: set[str]  # the paths that are read, and were taken for stacks of layers
    rematted: list[set[str]]  # for each `checkpoint` that was taken off, the paths of the weights inside it
    had_constraints: bool  # whether the user's own sharding constraints were taken out

    @cached_property
    def penalties(self) -> dict[Value, list[Value]]:
        """For each weight, the scalars that are made from it alone, as the terms of an L2 penalty are."""
        weight_of, found = {value: value for value in self.parts}, dict[Value, list[Value]]()
        for node in self.nodes:
            if node.sources == WEIGHTS and len(own := {weight_of.get(v) for v in node.inputs if v.sources}) == 1:
                for weight, value in itertools.product(filter(None, own), node.outputs):
                    if value.shape:
                        weight_of[value] = weight
                    elif value.is_real:
                        found.setdefault(weight, []).append(value)
        return found


def is_active(value: Value | Node) -> bool:
    """Whether it is an activation. Masks, rotary tables, random bits and casts of weights are not."""
    sources = value.sources
    return bool(sources & BATCH and sources & (WEIGHTS | REAL_BATCH) and not sources & STATE)


def flat_loss(
    jaxpr: Jaxpr, arguments: Arguments, wanted: Collection[int], by_index: bool, kept_whole: Collection[str]
) -> FlatLoss:
    """Each scan over weights is written out, so that it looks like a Python loop, and each `checkpoint` round weights
    is taken off, since the planner chooses what a layer recomputes. Neither is done for weights that are `kept_whole`.

    With `by_index`, `stack[i]` in any kind of loop is taken as one layer's weight too. `wanted` picks the results.
    """
    if jaxpr.effects:
        raise Unsure("the loss has side effects, such as jax.debug.print or a mutable reference")
    flattener = _LayerFlattener(arguments.arrays, by_index, kept_whole)
    leaves = [*(arguments.arrays[path] for path in sorted(arguments.arrays)), *arguments.batch, arguments.key]
    every = flattener.flatten(jaxpr, leaves)
    results = [every[index] for index in wanted]
    needed = set(nodes_for(results))
    nodes = [node for node in flattener.nodes if node in needed]
    if node := next((node for node in nodes if node.params and RECORDED.name in primitives_in(node.params)), None):
        raise Unsure(f"a layer of spmdplan.nn is called inside a {node.name}")
    read = (value for values in (results, *(node.inputs for node in nodes)) for value in values)
    sliced = flattener.sliced.intersection(flattener.parts[value].path for value in read if value in flattener.parts)
    return FlatLoss(arguments, nodes, results, flattener.parts, sliced, flattener.rematted, flattener.has_constraints)


def _number(value: Value) -> int | None:
    """The value, if it is a known small integer."""
    is_known = value.constant is not None and not isinstance(value.constant, jax.Array)
    is_count = is_known and not value.shape and value.dtype in (np.int32, np.bool)
    return int(value.constant) if is_count and abs(int(value.constant)) <= 2 * _MOST_ROUNDS else None


class _LayerFlattener(Flattener):
    def __init__(self, arrays: Mapping[str, Value], by_index: bool, kept_whole: Collection[str]) -> None:
        super().__init__()
        self.parts = {value: WeightPart(path) for path, value in arrays.items() if value.sources == WEIGHTS}
        self.has_constraints = False
        self.sliced: set[str] = set()
        self.rematted: list[set[str]] = []
        self._by_index, self._kept_whole = by_index, kept_whole
        self._layers: dict[tuple[Value, int, int], Value] = {}
        self._readers: dict[int, tuple[Any, Counter[int]]] = {}

    def opened_results(self, equation: Equation, operands: list[Value], around: Jaxpr) -> list[Value] | None:
        name, params = equation.primitive.name, equation.params
        if name == "sharding_constraint":  # It is to the user's own mesh, and the plan takes its place.
            self.has_constraints = True
            return operands
        if name in REMATS:
            paths = self._paths_in(operands) if self._has_own_weight(equation, operands, around) else set()
            if paths.difference(self._kept_whole) or RECORDED.name in primitives_in(params):
                self.rematted.append(paths)
                return self.flatten(params["jaxpr"], operands)
        if name == "scan" and 1 < params["length"] <= _MOST_ROUNDS:
            fixed, carried = scan_counts(equation)
            stacks = [value for value in operands[fixed + carried :] if value.sources == WEIGHTS]
            if self._by_index and not stacks and "dynamic_slice" in primitives_in(params):
                stacks = [v for v in operands[:fixed] if v.sources == WEIGHTS and v.shape[:1] == (params["length"],)]
            if stacks and all(parts := list(map(self._stack_of, stacks))):
                self.sliced.update(part.path for part in parts if part)
                return self.unrolled(equation, operands, self._slice)
        if self._by_index and name in _COUNTING and all(_number(value) is not None for value in operands):
            return [constant(np.asarray(_COUNTING[name](*map(_number, operands)), equation.outvars[0].aval.dtype))]
        if self._by_index and operands and operands[0].sources == WEIGHTS:
            if name == "unstack" and self._stack_of(operands[0]):
                return [self._layer(operands[0], params["axis"], index) for index in range(len(equation.outvars))]
            if name == "squeeze" and (layer := self._indexed(operands[0], tuple(params["dimensions"]))):
                return [layer]
        return super().opened_results(equation, operands, around)

    def _has_own_weight(self, equation: Equation, operands: list[Value], around: Jaxpr) -> bool:
        """A `checkpoint` with none, as round one chunk of the loss, is left as the user wrote it."""
        if id(around) not in self._readers:
            counts = Counter(identity for own in around.eqns for identity in set(map(id, own.invars)))
            self._readers[id(around)] = around, counts
        readers = self._readers[id(around)][1]
        return any(
            value.sources == WEIGHTS and readers[id(atom)] == 1 for atom, value in zip(equation.invars, operands)
        )

    def _paths_in(self, operands: list[Value]) -> set[str]:
        weights = [value for value in operands if value.sources == WEIGHTS]
        weights += [value for node in nodes_for(weights) for value in node.inputs]
        return {self.parts[value].path for value in weights if value in self.parts}

    def _stack_of(self, value: Value) -> WeightPart | None:
        """The user's array that this is, but for casts and transposes, if it may be taken apart by layer."""
        while value.node and value.node.name in _KEEPS_LAYERS:
            value = value.node.inputs[0]
        part = self.parts.get(value)
        return part if part and part.layer is None and part.path not in self._kept_whole else None

    def _slice(self, stack: Value, index: int) -> Value:
        if stack.sources == WEIGHTS:
            return self._layer(stack, 0, index)
        if stack.node and stack.node.name == "iota" and len(stack.shape) == 1:
            return constant(np.asarray(index, stack.dtype))
        return self.added(taken(stack, constant(np.int32(index))))

    def _indexed(self, sliced: Value, squeezed: tuple[int, ...]) -> Value | None:
        """The layer that `stack[i]` is, which JAX writes as a slice and a squeeze."""
        node = sliced.node
        if not node or node.name not in ("slice", "dynamic_slice") or not self._stack_of(stack := node.inputs[0]):
            return None
        at, *others = squeezed
        index = node.params["start_indices"][at] if node.name == "slice" else _number(node.inputs[1 + at])
        is_one_layer = not others and (*stack.shape[:at], 1, *stack.shape[at + 1 :]) == sliced.shape
        is_inside = index is not None and 0 <= index < stack.shape[at]
        return self._layer(stack, at, int(index or 0)) if is_one_layer and is_inside else None

    def _layer(self, stack: Value, dimension: int, index: int) -> Value:
        key, node = (stack, dimension, index), stack.node
        if key not in self._layers:
            shape = (*stack.shape[:dimension], *stack.shape[dimension + 1 :])
            if node is None:
                layer = Value(shape, stack.dtype, sources=WEIGHTS)
                self.parts[layer] = WeightPart(self.parts[stack].path, (dimension, index))
                self.sliced.add(self.parts[stack].path)
            elif node.name == "transpose":
                before = node.params["permutation"][dimension]
                order = tuple(at - (at > before) for at in node.params["permutation"] if at != before)
                layer = self._layer(node.inputs[0], before, index)
                if order != tuple(sorted(order)):
                    layer = self.added(node.on([layer], shape, permutation=order)[0])
            else:
                layer = self.added(node.on([self._layer(node.inputs[0], dimension, index)], shape)[0])
            self._layers[key] = layer
        return self._layers[key]
