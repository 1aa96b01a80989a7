"""Carries out sequence parallelism in a model that does not name its activations.

The stream is split along the sequence. Left at that, the partitioner would gather weights as readily as activations.
So a matmul whose weight is split by column has its input gathered, once for all that read it, and one whose weight is
split by row has its result scattered. A constraint changes no value, so a wrong guess at a dimension only costs time.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.axes import BATCH, Axes
from spmdplan.layout.layout import Layout
from spmdplan.ops.modes import Sharded
from spmdplan.ops.remat import WIDE_MATMUL
from spmdplan.passes.flat import Flattener, Node, Value, free_dimensions
from spmdplan.passes.partial_sums import split_after


def with_sequence_pins(
    function: Callable[..., Any], layout: Layout, mode: Sharded, are_layers: bool = False
) -> Callable[..., Any]:
    """`function(weights, ...)` with the same result. With `are_layers`, each weight is one layer of its stack."""
    if not layout.unnamed_sequences or mode.eager:
        return function

    def pinned(weights: Mapping[str, jax.Array], *rest: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(weights, *rest)
        leaves, flattener = jax.tree.leaves((weights, rest)), Flattener()
        inputs = [Value(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
        results = flattener.flatten(jaxpr, inputs)
        specs = (layout.places[path].compute[1 if are_layers else 0 :] for path in sorted(weights))
        splits = {
            value: (at, axes) for value, spec in zip(inputs, specs) for at, axes in enumerate(spec) if "tp" in axes
        }
        pinner = _Pinner(mode, layout.unnamed_sequences, dict(zip(inputs, leaves)), splits)
        for node in flattener.nodes:
            pinner.run(node)
        return jax.tree.unflatten(jax.tree.structure(shapes), map(pinner.read, results))

    return pinned


class _Pinner:
    def __init__(
        self, mode: Sharded, lengths: frozenset[int], arrays: dict[Value, Any], splits: dict[Value, tuple[int, Axes]]
    ) -> None:
        self._mode, self._lengths, self._arrays, self._splits = mode, lengths, arrays, splits
        [self._rows] = mode.rules.spec([BATCH])
        self._gathered: dict[tuple[Value, int], jax.Array] = {}

    def read(self, value: Value) -> Any:
        return self._arrays[value] if value.constant is None else jnp.asarray(value.constant, value.dtype)

    def run(self, node: Node) -> None:
        operands = [self._arrays.get(value, value.constant) for value in node.inputs]
        sides = [side for side, value in enumerate(node.inputs) if value in self._splits]
        is_product = node.name == "dot_general" and len(sides) == 1
        results = [self._product(node, operands, sides[0])] if is_product else node.run(*operands)
        self._arrays.update(zip(node.outputs, results))
        if sides == [0] and node.outputs:
            weight, result = node.inputs[0], node.outputs[0]
            before, axes = self._splits[weight]
            for split in split_after(node.name, node.params, weight.shape, result.shape, before):
                self._splits[result] = split, axes

    def _product(self, node: Node, operands: list[Any], side: int) -> jax.Array:
        """`side` is the weight's."""
        (contracted, batched), x = node.params["dimension_numbers"], node.inputs[1 - side]
        free = free_dimensions(node)
        along = [at for of, at in free if of != side and x.shape[at] in self._lengths]
        if not along or batched[0]:
            return node.run(*operands)[0]
        weight, own = node.inputs[side], 1 - side
        (split, axes), at = self._splits[weight], along[-1]
        rows = {} if at == 0 or 0 in contracted[own] else {0: self._rows}

        def of_result(dimensions: Mapping[int, Axes]) -> dict[int, Axes]:
            return {free.index((own, index)): axes for index, axes in dimensions.items()}

        operands[side] = self._pin(operands[side], {split: axes})
        if split in contracted[side]:
            operands[own] = self._pin(operands[own], rows | {contracted[own][contracted[side].index(split)]: axes})
            whole = self._pin(node.run(*operands)[0], of_result(rows))
            # Named, so that remat keeps the piece and not the matmul's whole result.
            return checkpoint_name(self._pin(whole, of_result(rows | {at: ("tp",)})), WIDE_MATMUL)
        if (x, at) not in self._gathered:  # First as it was made, or the gather would spread back.
            self._gathered[x, at] = self._pin(self._pin(operands[own], rows | {at: ("tp",)}), rows)
        operands[own] = self._gathered[x, at]
        return self._pin(node.run(*operands)[0], of_result(rows) | {free.index((side, split)): axes})

    def _pin(self, x: jax.Array, axes: Mapping[int, Axes]) -> jax.Array:
        return self._mode.pin(x, tuple(axes.get(at, ()) for at in range(x.ndim)))
