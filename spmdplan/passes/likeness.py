"""Whether two nodes do the same to their inputs, forward and backward.

Each node gets a number. Two get the same one only if their primitives, parameters, shapes, custom derivatives and inner
programs, with those programs' constants, are all equal. What cannot be compared is equal only to itself.
"""

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from spmdplan.passes.flat import Node, Unsure
from spmdplan.passes.jaxprs import CUSTOM_CALLS, REMATS, Jaxpr, opened

# A custom derivative's rules are new Python objects at each call, so they are compared by what they trace to.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_LABELLED = ("name", "jit", "pjit", *CUSTOM_CALLS)  # their `name` changes no value


class Likeness:
    def __init__(self, derivatives: bool = True) -> None:
        """Without `derivatives` it is for a program that is only run, in the trace in which it was made."""
        self._derivatives = derivatives
        self._numbers: dict[Hashable, int] = {}
        self._of_node: dict[Node, int] = {}
        # By identity, each with the object itself, so that its id is not used again.
        self._seen: dict[tuple[int, bool], tuple[Any, Hashable]] = {}

    def number(self, description: Hashable) -> int:
        """The same small number for all equal descriptions."""
        return self._numbers.setdefault(description, len(self._numbers))

    def of_node(self, node: Node) -> int:
        if node not in self._of_node:
            kinds = tuple([(value.shape, value.dtype) for value in (*node.inputs, *node.outputs)])
            self._of_node[node] = self.number((self._operation(node, self._derivatives), kinds))
        return self._of_node[node]

    def of_array(self, array: Any) -> Hashable:
        """Its contents."""
        if isinstance(array, jax.core.Tracer):
            if self._derivatives:  # That trace has ended, and the rule cannot be run in another.
                raise Unsure("a custom derivative closes over a traced array")
            return id(array)
        if not np.shape(array) and not isinstance(array, jax.Array):
            return np.asarray(array).tobytes()
        if (key := (id(array), False)) not in self._seen:
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
            with jax.ensure_compile_time_eval():
                contents = np.asarray(jax.random.key_data(array) if is_key else array)
            self._seen[key] = array, (array.dtype, contents.shape, hashlib.sha256(contents.tobytes()).digest())
        return self._seen[key][1]

    def _operation(self, node: Node, is_differentiated: bool) -> Hashable:
        """Of a node or an equation, without its operands."""
        if not node.params:
            return node.primitive
        name = node.primitive.name
        skipped = {"name"} if name in _LABELLED else {"policy"} if name in REMATS else set()
        derivative = None
        if name in CUSTOM_CALLS:
            # The rule is the whole derivative. It may call its own function, so it is compared flat.
            skipped |= _RULES
            derivative = self._program(_derivative(node), False) if is_differentiated else None
            is_differentiated = False
        params = {key: value for key, value in node.params.items() if key not in skipped}
        return node.primitive, self._parameter(params, is_differentiated), derivative

    def _parameter(self, param: Any, is_differentiated: bool) -> Hashable:
        if param is None or type(param) in (int, str, bool):
            return param
        if isinstance(param, tuple | list):
            return tuple([self._parameter(own, is_differentiated) for own in param])
        if isinstance(param, Mapping):
            return tuple([(key, self._parameter(own, is_differentiated)) for key, own in param.items()])
        if isinstance(param, np.ndarray | jax.Array | float):
            return self.of_array(param)
        if hasattr(param, "eqns"):
            return self._program(param, is_differentiated)
        try:
            hash(param)
        except TypeError:
            return self._seen.setdefault((id(param), False), (param, ("object", id(param))))[1]
        return param

    def _program(self, program: Jaxpr, is_differentiated: bool) -> Hashable:
        if (key := (id(program), is_differentiated)) in self._seen:
            return self._seen[key][1]
        jaxpr = opened(program)
        places = {var: at for at, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

        def read(atom: Any) -> Hashable:
            return (str(atom.aval), self.of_array(atom.val)) if isinstance(atom, Literal) else places[atom]

        lines: list[Hashable] = [tuple(map(self.of_array, getattr(program, "consts", ())))]
        for equation in jaxpr.eqns:
            node = Node(equation.primitive, equation.params, [], equation)
            lines.append((self._operation(node, is_differentiated), tuple(map(read, equation.invars))))
            places.update({var: len(places) + at for at, var in enumerate(equation.outvars)})
        lines += [tuple(map(read, jaxpr.outvars)), tuple(str(var.aval) for var in places)]
        self._seen[key] = program, ("program", self.number(tuple(lines)))
        return self._seen[key][1]


def _derivative(node: Node) -> Jaxpr:
    """The forward and backward passes of a function with a custom derivative."""
    shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in node.equation.invars]
    first = node.params["num_consts"]  # what the function closes over has no derivative
    real = [at for at, x in enumerate(shapes) if at >= first and jnp.issubdtype(x.dtype, jnp.inexact)]

    def both_ways(arrays: list[Any], cotangents: list[Any]) -> Any:
        def forward(*chosen: Any) -> list[Any]:
            given = dict(enumerate(arrays)) | dict(zip(real, chosen))
            return [x for x in node.run(*given.values()) if jnp.issubdtype(x.dtype, jnp.inexact)]

        results, pullback = jax.vjp(forward, *(arrays[at] for at in real))
        return results, pullback(cotangents)

    made = [var.aval for var in node.equation.outvars if jnp.issubdtype(var.aval.dtype, jnp.inexact)]
    return jax.make_jaxpr(both_ways)(shapes, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in made])
