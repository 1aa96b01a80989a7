"""Makes one block of several, or says why they differ.

A *role* is the values that stand in one place in all the blocks. Every role must be one of these, or nothing is rolled:

- the result of operations that are alike in all the blocks, on inputs that are roles too;
- what the block before made, or the same value for all: these travel in the stream;
- a weight of each layer's own, a leaf of the batch, or a key or a small constant for each layer.

So masks, rotary tables and random bits are made inside the block, wherever the user's code made them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from spmdplan.model.found.program import BATCH, FIXED, STATE, WEIGHTS, FlatLoss
from spmdplan.model.found.repeats import is_drawn_key, may_be_tabled
from spmdplan.passes.flat import Node, Unsure, Value, constant, nodes_for, stacked, taken
from spmdplan.passes.likeness import Likeness

Role = tuple[Value, ...]


@dataclass
class Rolled:
    """One block that stands for all. Each mapping goes from one of its inputs to what that is in the program."""

    layers: int
    layer: Value = field(default_factory=lambda: Value((), np.dtype(np.int32)))  # its number
    weights: dict[Value, Role] = field(default_factory=dict)
    keys: dict[Value, Role] = field(default_factory=dict)
    fixed: dict[Value, Role] = field(default_factory=dict)
    shared: dict[Value, Value] = field(default_factory=dict)
    handed: dict[Value, tuple[Value, Role]] = field(default_factory=dict)  # the first block's, and what each hands on
    made: dict[Role, Value] = field(default_factory=dict)  # the other way round, for all that its nodes make

    @property
    def is_chain(self) -> bool:
        """Whether what a block hands on depends on what it was handed."""
        handed_on = nodes_for(self.made[role] for _, role in self.handed.values())
        return any(value in self.handed for node in handed_on for value in node.inputs)


def roll(
    blocks: Sequence[Sequence[Node]], program: FlatLoss, likeness: Likeness, travels: Callable[[Value], bool]
) -> Rolled:
    """`travels` says whether a value that all the blocks read comes in the stream, or else is made again in each."""
    return _Roller(blocks, program, likeness, travels).rolled


class _Roller:
    def __init__(
        self, blocks: Sequence[Sequence[Node]], program: FlatLoss, likeness: Likeness, travels: Callable[[Value], bool]
    ) -> None:
        self.rolled = Rolled(len(blocks))
        self._program, self._likeness, self._travels = program, likeness, travels
        self._inside = {node for block in blocks for node in block}
        columns = list(zip(*blocks, strict=True))
        self._made_by_blocks = {role[:-1]: role for nodes in columns for role in zip(*(own.outputs for own in nodes))}
        self._known: dict[Role, Value] = {}
        for nodes in columns:
            self._roll_nodes(nodes)
            self.rolled.made.update((role, self._known[role]) for role in zip(*(node.outputs for node in nodes)))
        for weights in list(self.rolled.weights.values()):  # Only a layer has its weights, so it makes their penalty.
            for role in zip(*(program.penalties.get(weight, ()) for weight in weights)):
                self.rolled.made[role] = self._value(role)

    def _roll_nodes(self, nodes: Sequence[Node]) -> None:
        if len(set(map(self._likeness.of_node, nodes))) > 1:
            raise Unsure(f"the layers differ at {nodes[0].name}")
        inputs = [self._value(role) for role in zip(*(node.inputs for node in nodes), strict=True)]
        self._known.update(zip(zip(*(node.outputs for node in nodes)), nodes[0].on(inputs)))

    def _value(self, role: Role) -> Value:
        if role not in self._known:
            self._known[role] = self._new_value(role)
        return self._known[role]

    def _new_value(self, role: Role) -> Value:
        rolled, first, is_one = self.rolled, role[0], len(set(role)) == 1
        given = Value(first.shape, first.dtype)
        if len({value.kind for value in role}) > 1:
            raise Unsure("the layers' shapes differ")
        if any(value.sources & STATE for value in role):
            raise Unsure("a layer reads state that the loss changes")
        if len(role) > 1 and first.node not in self._inside and (made := self._made_by_blocks.get(role[1:])):
            rolled.handed[given] = first, made
        elif any(value.node in self._inside for value in role):
            raise Unsure("a layer reads from one that is not just before it")
        elif is_one and self._travels(first):
            rolled.shared[given] = first
        elif all(value in self._program.parts for value in role):
            rolled.weights[given] = role
        elif all(map(is_drawn_key, role)):
            rolled.keys[given] = role
        elif all(value.sources == FIXED and not value.node for value in role):
            rolled.fixed[given] = role
        elif is_one and first.sources & BATCH and not first.node:
            return first
        elif all(value.constant is not None for value in role):
            return self._constant(role)
        else:
            return self._made_again(role)
        return given

    def _constant(self, role: Role) -> Value:
        first = role[0]
        if len({self._likeness.of_array(value.constant) for value in role}) == 1:
            return first
        if not may_be_tabled(first):
            raise Unsure(f"each layer has its own constant of shape {first.shape}")
        if first.is_key:
            return taken(stacked(role), self.rolled.layer)
        return taken(constant(np.stack([np.asarray(value.constant, value.dtype) for value in role])), self.rolled.layer)

    def _made_again(self, role: Role) -> Value:
        nodes = [value.node for value in role if value.node and value.index == role[0].index]
        is_activation = any(value.sources & WEIGHTS and value.sources & BATCH for value in role)
        try:
            if len(nodes) < len(role) or is_activation:
                raise Unsure("the layers read different inputs")
            self._roll_nodes(nodes)
        except Unsure:
            if not all(map(may_be_tabled, role)):
                raise
            return taken(stacked(role), self.rolled.layer)  # such as `jnp.linspace(0, rate, layers)[i]`
        return self._known[role]
