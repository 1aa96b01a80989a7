"""Runs a program that was traced on each layer's own arrays, on stacks of them.

The optimizer and `init` are the user's, and are traced on the user's tree, so a norm of each matrix or a mask by path
means what it meant. Here the values that play one role in all the layers are *lanes*. Where their nodes are alike, one
`vmap` makes them all. Anything else is run value by value, on slices of the stacks, which is slower and gives the same.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.passes.arrangement import Arrangement, Interleaving
from spmdplan.passes.flat import SELECT, Flattener, Node, Value, applied
from spmdplan.passes.jaxprs import ELEMENTWISE, Equation, Jaxpr, dtypes_in, is_rbg, primitives_in
from spmdplan.passes.likeness import Likeness

Lanes = tuple[Value, ...]  # one value for each layer, in the model's order
Wanted = Value | Lanes
_Steps = Generator[Wanted, Any, Any]  # yields what it needs, is sent that, and returns its own result

_MIXED = "several layers"
_HARMLESS = ELEMENTWISE | {
    "broadcast_in_dim", "concatenate", "cond", "copy", "copy_p", "custom_jvp_call", "jit", "pjit",
    "reduce_and", "reduce_max", "reduce_or", "reduce_sum", "reshape", "squeeze", "stack", "stop_gradient", "transpose",
}  # fmt: skip


@jax.tree_util.register_dataclass
@dataclass
class Pieces:
    """One array, as the step holds it. Work that goes entry by entry leaves it so, and moves no data."""

    pieces: list[jax.Array]
    arrangement: Arrangement = field(metadata={"static": True})


def pieces_of(x: Any, arrangement: Arrangement) -> list[jax.Array]:
    return x.pieces if isinstance(x, Pieces) and x.arrangement == arrangement else arrangement.split(joined(x))


def joined(x: Any) -> Any:
    return x.arrangement.join(x.pieces) if isinstance(x, Pieces) else x


class BranchlessFlattener(Flattener):
    """A `cond` around a whole update would hide the lanes inside it, so both branches run and one is selected.

    That is done only where they are cheap, and can do no harm if they are not taken.
    """

    def opened_results(self, equation: Equation, operands: list[Value], around: Jaxpr) -> list[Value] | None:
        if equation.primitive.name == "sharding_constraint":  # to the user's own mesh
            return operands
        if equation.primitive.name != "cond" or not primitives_in(equation.params) <= _HARMLESS:
            return super().opened_results(equation, operands, around)
        branches = [self.flatten(branch, operands[1:]) for branch in equation.params["branches"]]
        return [self.added(applied(SELECT, [operands[0], *each], *each[0].kind)) for each in zip(*branches)]


class LaneRunner:
    """`given` has arrays or `Pieces` for single values, and for lanes a stack of those, in the step's order.

    `whole` is applied to a stack of scalars before they are read one by one, and should put it on every device.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        given: Mapping[Any, Any],
        order: Interleaving,
        whole: Callable[[jax.Array], jax.Array] = lambda x: x,
    ) -> None:
        self._known, self._order, self._whole, self._likeness = dict(given), order, whole, Likeness(derivatives=False)
        self._scalars: dict[Lanes, jax.Array] = {}
        self._started: set[Wanted] = set()
        self._lanes_of = self._guess_lanes(nodes, [lanes for lanes in given if isinstance(lanes, tuple)])

    def get(self, wanted: Wanted) -> Any:
        """It keeps a list of its own in place of recursion, as a sum over a model's arrays is a very long chain."""
        waiting: list[tuple[Wanted, _Steps]] = []
        needed: Wanted | None = wanted
        while True:
            if needed is None or needed in self._known:
                if not waiting:
                    return self._known[wanted]
                reply = None if needed is None else self._known[needed]
            else:
                self._started.add(needed)
                waiting.append((needed, self._stack(needed) if isinstance(needed, tuple) else self._single(needed)))
                reply = None
            try:
                needed = waiting[-1][1].send(reply)
            except StopIteration as done:
                needed = waiting.pop()[0]
                self._known[needed] = done.value

    def run(self, node: Node) -> None:
        """For a node that has an effect."""
        node.run(*(joined(self.get(value)) for value in node.inputs))

    def _single(self, value: Value) -> _Steps:
        if value.constant is not None:
            return value.constant
        lanes, layer = self._lanes_of.get(value, ((), 0))
        if lanes and self._may_start(lanes, value):
            stack = yield lanes
            if not value.shape:
                stack = self._scalars[lanes] = self._scalars[lanes] if lanes in self._scalars else self._whole(stack)
            return jax.tree.map(lambda x: x[self._order.place_of(layer, len(lanes))], stack)
        assert value.node is not None
        if value.node.name == "add" and value.is_real and not value.shape and not lanes:
            return (yield from self._sum(value))
        operands = []
        for operand in _operands(value.node):
            operands.append((yield operand))
        results = _run(value.node, *operands)
        self._known.update(zip(value.node.outputs, results))
        return results[value.index]

    def _sum(self, total: Value) -> _Steps:
        """Adds up scalars, as a global norm does. Those that are all the lanes of one stack are added at once."""
        terms: Counter[Value] = Counter()
        waiting, opened = [total], set[Value]()
        while waiting:
            value = waiting.pop()
            if value.node and value.node.name == "add" and value not in opened and value not in self._lanes_of:
                opened.add(value)
                waiting += value.node.inputs
            else:
                terms[value] += 1
        parts = []
        for lanes in dict.fromkeys(self._lanes_of[value][0] for value in terms if value in self._lanes_of):
            if all(terms[value] for value in lanes) and self._may_start(lanes, total):
                terms.subtract(lanes)
                parts.append(self._order.emptied((yield lanes), len(lanes)).sum())
        for value in terms.elements():
            parts.append(jnp.asarray((yield value), total.dtype))
        return reduce(jnp.add, parts)

    def _may_start(self, lanes: Lanes, wanted: Value) -> bool:
        """Whether these can be asked for on the way to a value, with no risk that they are what waits for it."""
        waits = (own in self._started and own not in self._known for own in (lanes, *lanes) if own is not wanted)
        return lanes in self._known or not any(waits)

    def _stack(self, lanes: Lanes) -> _Steps:
        if all(value.constant is not None and not isinstance(value.constant, jax.Array) for value in lanes):
            return self._order.applied(np.stack([np.asarray(value.constant, value.dtype) for value in lanes]))
        if nodes := self._alike_nodes(lanes):
            columns = list(zip(*map(_operands, nodes)))
            axes = [None if self._is_one_value(column) else 0 for column in columns]
            operands = []
            for column, axis in zip(columns, axes):
                operands.append((yield column[0] if axis is None else column))
            size = self._order.places(len(lanes))
            results = jax.vmap(partial(_run, nodes[0]), tuple(axes), axis_size=size)(*operands)
            self._known.update(zip(zip(*(node.outputs for node in nodes)), results))
            return results[lanes[0].index]
        each = []
        for value in lanes:
            each.append(jnp.asarray(joined((yield value)), value.dtype))
        stack = jnp.stack(each)
        return stack if self._order.chunks == 1 else stack[self._order.applied(jnp.arange(len(lanes)))]

    def _alike_nodes(self, lanes: Lanes) -> list[Node]:
        nodes = [value.node for value in lanes if value.node and value.index == lanes[0].index]
        if len(nodes) < len(lanes) or len(set(map(self._likeness.of_node, nodes))) > 1:
            return []
        if len({tuple(value.kind for value in _operands(node)) for node in nodes}) > 1:
            return []
        # Under vmap, an rbg key draws other numbers, and a callback may have no rule.
        first = nodes[0]
        has_rbg = any(map(is_rbg, (*(value.dtype for value in first.inputs + first.outputs), *dtypes_in(first.params))))
        return (
            [] if has_rbg or any("callback" in name for name in (first.name, *primitives_in(first.params))) else nodes
        )

    def _is_one_value(self, column: Lanes) -> bool:
        if any(value.constant is None for value in column):
            return len(set(column)) == 1
        return len({self._likeness.of_array(value.constant) for value in column}) == 1

    def _guess_lanes(self, nodes: Iterable[Node], given: Sequence[Lanes]) -> dict[Value, tuple[Lanes, int]]:
        """For each value that is made from one layer's arrays, its peers in the other layers. It is only a hint."""
        layer_of: dict[Value, Hashable] = {v: (len(lanes), at) for lanes in given for at, v in enumerate(lanes)}
        role: dict[Value, int] = {value: -1 - at for at, lanes in enumerate(given) for value in lanes}
        seen: Counter[Hashable] = Counter()
        peers: dict[int, list[Value]] = defaultdict(list)
        for node in nodes:
            layers = {layer_of[value] for value in node.inputs if value in layer_of}
            if len(layers) > 1 and any(value.shape for value in node.outputs):
                layers.discard(_MIXED)  # such as a gradient over the norm of them all
            if len(layers) > 1 or layers == {_MIXED}:
                layer_of.update(dict.fromkeys(node.outputs, _MIXED))
            elif layers:
                [layer], work = layers, (self._likeness.of_node(node), tuple(map(role.get, node.inputs)))
                seen[work, layer] += 1
                for value in node.outputs:
                    layer_of[value], role[value] = layer, self._likeness.number((work, seen[work, layer], value.index))
                    peers[role[value]].append(value)
        found = [tuple(sorted(own, key=layer_of.__getitem__)) for own in peers.values()]  # type: ignore[arg-type]
        complete = [lanes for lanes in found if layer_of[lanes[0]] == (len(lanes), 0)]
        return {value: (lanes, at) for lanes in (*complete, *given) for at, value in enumerate(lanes)}


def _operands(node: Node) -> list[Value]:
    """Where work goes entry by entry, a broadcast scalar is taken as that scalar, so that it fits any piece."""

    def scalar(value: Value) -> Value:
        is_spread = value.node is not None and value.node.name == "broadcast_in_dim" and not value.node.inputs[0].shape
        return value.node.inputs[0] if is_spread and value.node else value

    return list(map(scalar, node.inputs)) if node.name in ELEMENTWISE else node.inputs


def _run(node: Node, *operands: Any) -> list[Any]:
    """Takes the node's `_operands`, of which any may be `Pieces`."""
    held = [x for x in operands if isinstance(x, Pieces)]
    if held and node.name == "reduce_sum" and not node.outputs[0].shape:
        return [reduce(jnp.add, (jnp.sum(held[0].arrangement.emptied(x), dtype=x.dtype) for x in held[0].pieces))]
    if node.name not in ELEMENTWISE:
        return node.run(*map(joined, operands))

    def entry_by_entry(shapes: Iterable[Any], *arrays: Any) -> list[Any]:
        spread = zip(arrays, node.inputs, shapes)
        return node.run(*(jnp.broadcast_to(jnp.asarray(x, v.dtype), own) if v.shape else x for x, v, own in spread))

    if not held or any(value.shape not in ((), held[0].arrangement.shape) for value in node.inputs):
        return entry_by_entry((value.shape for value in node.inputs), *map(joined, operands))
    arrangement, pieces = held[0].arrangement, held[0].pieces
    columns = [
        pieces_of(x, arrangement) if isinstance(x, Pieces) or np.shape(x) else [x] * len(pieces) for x in operands
    ]
    results = (entry_by_entry([piece.shape] * len(operands), *own) for piece, *own in zip(pieces, *columns))
    return [Pieces(list(own), arrangement) for own in zip(*results)]
