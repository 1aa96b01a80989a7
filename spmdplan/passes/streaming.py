"""Runs a program some of whose arguments and results are too large to be held at once, as an optimizer's state is.

Work that goes entry by entry is put off. It is done where a result is wanted, one slice at a time, so its intermediate
values are never whole. Only what some other operation reads, such as a norm or a matmul, is made whole.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.passes.flat import Flattener, Node, Value, evaluate, nodes_for
from spmdplan.passes.jaxprs import CUSTOM_CALLS, ELEMENTWISE, Equation, Jaxpr, body_key, opened

# A pass runs on each device's own piece of the stored arrays, which leaves a sharding constraint nothing to decide.
_UNCHANGED = ("sharding_constraint", "copy", "copy_p", "name", "stop_gradient")
_BROADCAST = "broadcast_in_dim"


class Pass(NamedTuple):
    """One pass over arrays of one owner.

    `function` takes a slice of each of `far` and then of `near`. It gives a slice of each of `replaced`, and then of
    each of the whole results. An array of `near` may have sides of 1, or no sides.
    """

    owner: str
    function: Callable[..., list[jax.Array]]
    far: list[jax.Array]
    near: list[jax.Array]
    replaced: list[jax.Array]  # far arrays, whose places the new values take
    whole_dtypes: list[Any]


class _Opener(Flattener):
    def opened_results(self, equation: Equation, operands: list[Value], around: Jaxpr) -> list[Value] | None:
        if equation.primitive.name in _UNCHANGED:
            return operands
        if equation.primitive.name in CUSTOM_CALLS:
            return self.flatten(equation.params[body_key(equation)], operands)
        return super().opened_results(equation, operands, around)


class Streamed:
    """A program whose results take the places of its first arguments. `owners` has those that are far, by position.

    Far arrays with one owner have one shape.
    """

    def __init__(self, program: Jaxpr, owners: Mapping[int, str]) -> None:
        self._inputs = [Value(var.aval.shape, var.aval.dtype) for var in opened(program).invars]
        opener = _Opener()
        self._results, self._far = opener.flatten(program, self._inputs), owners
        effects = [node for node in opener.nodes if node.equation.effects]  # such as a callback that logs
        needed = nodes_for([*self._results, *(value for node in effects for value in node.inputs)])
        self._owners = {self._inputs[at]: owner for at, owner in owners.items()}  # of all that is made from far values
        self._put_off: set[Node] = set()
        self._others: list[Node] = []
        for node in dict.fromkeys(needed + effects):
            sources = {self._owners[value]: value.shape for value in node.inputs if value in self._owners}
            shape = node.outputs[0].shape if node.outputs else ()
            is_entrywise = node.name in ELEMENTWISE and len(node.outputs) == 1 and not node.outputs[0].is_key
            if shape and is_entrywise and list(sources.values()) in ([], [shape]):
                self._put_off.add(node)
                self._owners.update((node.outputs[0], owner) for owner in sources)
            elif node.name == _BROADCAST and not sources:
                self._put_off.add(node)
            else:
                self._others.append(node)

    @property
    def makes_whole(self) -> bool:
        """Whether anything that comes from a far array has to be made whole."""
        near_results = (value for at, value in enumerate(self._results) if at not in self._far)
        return any(value in self._owners for value in (*near_results, *(v for n in self._others for v in n.inputs)))

    def run(self, arguments: Sequence[Any], stream: Callable[[Pass], Sequence[jax.Array]]) -> list[Any]:
        """`stream` carries out a pass, and returns the new far arrays and then the whole ones."""
        far = {self._inputs[at]: arguments[at] for at in self._far}
        whole = {value: x for value, x in zip(self._inputs, arguments) if value not in far}
        results = {at: arguments[at] for at in self._far if self._results[at] is self._inputs[at]}
        places = defaultdict(list)
        for at, owner in self._far.items():
            places[owner].append(at)

        def in_slices(owner: str, due: list[int], wanted: list[Value]) -> None:
            values = [*(self._results[at] for at in due), *wanted]
            leaves = self._leaves(values)
            read, near = [own for own in leaves if own in far], [own for own in leaves if own not in far]

            def function(*slices: jax.Array) -> list[jax.Array]:
                return evaluate(values, dict(zip(read + near, slices)))

            arrays = [far[own] for own in read], list(map(narrow, near)), [arguments[at] for at in due]
            made = stream(Pass(owner, function, *arrays, [own.dtype for own in wanted]))
            results.update(zip(due, made))
            whole.update(zip(wanted, made[len(due) :]))

        def narrow(value: Value) -> jax.Array:
            """A broadcast is left for each slice to make."""
            if not value.node or value.node.name != _BROADCAST or value.node not in self._put_off:
                return made_whole(value)
            [source] = value.node.inputs
            sides = dict(zip(value.node.params["broadcast_dimensions"], source.shape))
            return jnp.reshape(made_whole(source), [sides.get(at, 1) for at in range(len(value.shape))])

        def made_whole(value: Value) -> jax.Array:
            if value not in whole and value in self._owners:
                # Results that need no more far arrays than this does are written in the same pass.
                owner, read = self._owners[value], far.keys() & self._leaves([value])
                due = [at for at in places[owner] if at not in results and is_free(self._results[at], read)]
                in_slices(owner, due, [value])
            return evaluate([value], whole)[0]

        def is_free(result: Value, read: set[Value]) -> bool:
            leaves = self._leaves([result], through_broadcasts=True)
            return all(own in read or (own not in far and (own in whole or not own.node)) for own in leaves)

        for node in self._others:
            whole.update(zip(node.outputs, node.run(*map(made_whole, node.inputs))))
        near = {at: made_whole(value) for at, value in enumerate(self._results) if at not in self._far}
        for owner, own in places.items():
            if due := [at for at in own if at not in results]:
                in_slices(owner, due, [])
        return [(near | results)[at] for at in range(len(self._results))]

    def _leaves(self, values: Sequence[Value], through_broadcasts: bool = False) -> list[Value]:
        """What the values are made from by work that is put off, and that keeps their shape."""

        def is_leaf(value: Value) -> bool:
            if value.node not in self._put_off:
                return True
            return not through_broadcasts and (value.node.name == _BROADCAST or value.shape != values[0].shape)

        read = (value for node in nodes_for(values, is_leaf) for value in node.inputs)
        return [value for value in dict.fromkeys((*values, *read)) if is_leaf(value)]
