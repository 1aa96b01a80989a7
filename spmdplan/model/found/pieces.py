"""Cuts a fused weight where the model cuts its product, so that `tp` can split each piece by head.

`q, k, v = split(x @ qkv + bias)` becomes three products, each with its own piece of the matrix and of the bias.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp

from spmdplan.layout.rules import Shape
from spmdplan.model.found.program import WEIGHTS, FlatLoss, WeightPart, is_active
from spmdplan.passes.arrangement import Cut
from spmdplan.passes.flat import Function, Node, Value, free_dimensions, nodes_for
from spmdplan.passes.jaxprs import ELEMENTWISE

_KEEPS_ENTRIES = ELEMENTWISE | {"stop_gradient", "copy", "copy_p", "name"}
_RESHAPE = Function("reshape_value", jnp.reshape)


class _NotFused(Exception):
    pass


def with_pieces(program: FlatLoss) -> FlatLoss:
    """It changes the inputs of the program's nodes in place."""
    readers: dict[Value, list[Node | None]] = defaultdict(list)
    for node in program.nodes:
        for value in node.inputs:
            readers[value].append(node)
    for value in program.results:
        readers[value].append(None)

    parts, added = dict(program.parts), dict[Node, list[Node]]()
    replaced: dict[Value, Value] = {}
    for value, own in readers.items():
        if not (value.node and is_active(value) and (found := _cut_by(value, own))):
            continue
        cutter, (cut, places) = _Cutter(program, readers), found
        try:
            pieces = cutter.pieces(value, cut, is_shared=True)
        except _NotFused:
            continue
        if cutter.has_product:
            for result, at in places.items():
                replaced[result] = cutter.shaped(pieces[at], result.shape, value.node)
            parts |= cutter.parts
            added |= cutter.added
    if not replaced:
        return program

    nodes = [own for node in program.nodes for own in (node, *added.get(node, ()))]
    for node in nodes:
        node.inputs = [replaced.get(value, value) for value in node.inputs]
    results = [replaced.get(value, value) for value in program.results]
    needed = set(nodes_for(results))
    return replace(program, nodes=[node for node in nodes if node in needed], results=results, parts=parts)


def _cut_by(value: Value, readers: Sequence[Node | None]) -> tuple[Cut, dict[Value, int]] | None:
    """If all its readers only cut it, along one dimension: that cut, and which piece each of their results is."""
    spans: dict[Value, tuple[int, int, int]] = {}
    for node in readers:
        if node is None or node.name not in ("split", "unstack", "slice"):
            return None
        if node.name == "slice":
            [result], starts = node.outputs, node.params["start_indices"]
            changed = [at for at, size in enumerate(value.shape) if size != result.shape[at]]
            if len(changed) != 1 or set(node.params["strides"] or [1]) != {1}:
                return None
            spans[result] = changed[0], int(starts[changed[0]]), int(node.params["limit_indices"][changed[0]])
        else:
            sizes = map(int, node.params.get("sizes", [1] * len(node.outputs)))
            edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            spans |= {result: (node.params["axis"], *span) for result, span in zip(node.outputs, edges)}
    dimension, *others = {span[0] for span in spans.values()}
    ends = sorted({0, value.shape[dimension], *(end for span in spans.values() for end in span[1:])})
    places = {result: ends.index(start) for result, (_, start, _) in spans.items()}
    if others or len(set(places.values())) < 2 or any(ends[at + 1 :][:1] != [spans[v][2]] for v, at in places.items()):
        return None
    return Cut(dimension, tuple(ends)), places


class _Cutter:
    """Follows a cut back to the weights. Nothing else may read what lies on the way, or it would be made twice."""

    def __init__(self, program: FlatLoss, readers: dict[Value, list[Node | None]]) -> None:
        self._program, self._readers = program, readers
        self.parts: dict[Value, WeightPart] = {}
        self.added: dict[Node, list[Node]] = defaultdict(list)  # the new nodes that go after each old one
        self.has_product = False

    def shaped(self, piece: Value, shape: Shape, after: Node) -> Value:
        if piece.shape != shape:  # `unstack` drops the dimension
            self.added[after].append(node := Node(_RESHAPE, {"shape": shape}, [piece]))
            [piece] = node.making([(shape, piece.dtype)])
        return piece

    def pieces(self, value: Value, cut: Cut, is_shared: bool = False) -> list[Value]:
        node, at = value.node, cut.dimension
        if not is_shared and len(self._readers[value]) > 1:
            raise _NotFused
        shapes = [(*value.shape[:at], size, *value.shape[at + 1 :]) for size in cut.sizes]
        if node is None:
            if value not in self._program.parts or max(cut.sizes) == 1:  # then the heads have a dimension of their own
                raise _NotFused
            pieces = [Value(shape, value.dtype, sources=WEIGHTS) for shape in shapes]
            whole = self._program.parts[value]
            self.parts |= {piece: whole._replace(piece=(cut, index)) for index, piece in enumerate(pieces)}
            return pieces

        cuts = self._cuts_of_inputs(node, cut)
        columns = [self.pieces(own, inner) if inner else [own] * len(shapes) for own, inner in zip(node.inputs, cuts)]
        sized = {"reshape": "new_sizes", "broadcast_in_dim": "shape"}.get(node.name)
        pieces = [node.on(own, shape, **({sized: shape} if sized else {}))[0] for shape, *own in zip(shapes, *columns)]
        self.added[node] += [piece.node for piece in pieces if piece.node]
        return pieces

    def _cuts_of_inputs(self, node: Node, cut: Cut) -> list[Cut | None]:
        """None for an input that every piece reads whole."""
        at, params, shape = cut.dimension, node.params, node.outputs[0].shape
        if node.name in _KEEPS_ENTRIES and len(node.outputs) == 1:
            return [cut if value.shape and value.shape[at] > 1 else None for value in node.inputs]
        if node.name == "transpose":
            return [cut._replace(dimension=params["permutation"][at])]
        if node.name == "broadcast_in_dim":
            before = {after: index for index, after in enumerate(params["broadcast_dimensions"])}
            is_spread = at not in before or node.inputs[0].shape[before[at]] == 1
            return [None if is_spread else cut._replace(dimension=before[at])]
        if node.name == "reshape" and params["dimensions"] is None:
            return [_before_reshape(node.inputs[0].shape, shape, cut)]
        if node.name == "dot_general":
            _, batched = params["dimension_numbers"]
            free = free_dimensions(node)
            side, index = free[at - len(batched[0])] if at >= len(batched[0]) else (0, -1)
            outer = [own for of, own in free if of == side and node.inputs[side].shape[own] > 1]
            # A cut of an inner dimension, as the rotary embedding makes, leaves the heads free as it is.
            if node.inputs[side].sources == WEIGHTS and outer[:1] == [index]:
                self.has_product = True
                return [cut._replace(dimension=index) if of == side else None for of in range(2)]
        raise _NotFused


def _before_reshape(before: Shape, after: Shape, cut: Cut) -> Cut:
    """A cut carries over between two dimensions that have as many entries outside them."""
    outside, size = math.prod(after[: cut.dimension]), after[cut.dimension]
    for at, own in enumerate(before):
        if own > 1 and math.prod(before[:at]) == outside and all(edge * own % size == 0 for edge in cut.edges):
            return Cut(at, tuple(edge * own // size for edge in cut.edges))
    raise _NotFused
