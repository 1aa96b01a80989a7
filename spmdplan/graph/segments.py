"""Traces one part of a model, forward and backward, on abstract shapes."""

import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.graph.flatten import flatten, needed, tensor_of
from spmdplan.graph.linearity import zeros_of
from spmdplan.graph.ops import Crossing, Op, Segment, Tensor
from spmdplan.layout.cluster import Chip
from spmdplan.model.keys import Given
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Planning, use_mode

_TURN = "spmdplan.backward"  # marks where the backward pass starts


class Arguments(NamedTuple):
    weights: Any
    stream: Any
    batch: Any
    keys: Any  # or a `Given`, with more than keys


class Results(NamedTuple):
    """What a part gives. The first three are differentiated."""

    stream: Any = None
    loss: Any = None
    side_loss: Any = None
    weight: Any = None
    aux: Any = None
    updated: Any = None


def trace_segment(
    name: str, part: Callable[..., Results], arguments: Arguments, chip: Chip, frozen: Collection[str]
) -> tuple[Segment, Any]:
    """The segment, and the shapes of the stream that it hands on."""

    def both_ways(weights: Weights, stream: Any, batch: Any, keys: Any) -> Any:
        def forward(weights: Weights, stream: Any) -> tuple[Any, Any]:
            results = part(weights, stream, batch, keys)
            return results[:3], results[3:]

        differentiated, pullback, rest = jax.vjp(forward, weights, stream, has_aux=True)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), differentiated)
        seeds = jax.tree.map(lambda x: checkpoint_name(x, _TURN), zeros)
        return Results(*differentiated, *rest), *pullback(seeds)

    with use_mode(Planning(chip)):
        jaxpr, shapes = jax.make_jaxpr(both_ways, return_shape=True)(*arguments)
    ops: list[Op] = []
    inputs = jax.tree.map(tensor_of, arguments)
    outputs = flatten(jaxpr, jax.tree.leaves(inputs), ops)
    results, gradients, stream_gradient = jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    turns = [index for index, op in enumerate(ops) if op.mark == _TURN]
    forward, backward = ops[: turns[0]], ops[turns[-1] + 1 :]
    seeds, handed = [ops[index].outputs[0] for index in turns], jax.tree.leaves(results.stream)
    taken = Crossing(jax.tree.leaves(inputs.stream), jax.tree.leaves(stream_gradient))
    ends = [*jax.tree.leaves(results), *seeds, *taken.values, *taken.gradients]
    trained = {path: tensor for path, tensor in gradients.items() if path not in frozen}
    weights = _used_weights(forward + backward, ends, inputs.weights, trained)
    gradients = {path: trained[path] for path in weights if path in trained}
    kept = set(needed(forward + backward, [*ends, *gradients.values()]))
    segment = Segment(
        name=name,
        is_layer=bool(taken.values and handed),
        forward=[op for op in forward if op in kept],
        backward=[op for op in backward if op in kept],
        weights=weights,
        gradients=gradients,
        batch=jax.tree.leaves(inputs.batch),
        keys=jax.tree.leaves(inputs.keys),
        draws=jax.tree.leaves(inputs.keys.random if isinstance(inputs.keys, Given) else inputs.keys),
        taken=taken,
        handed=Crossing(handed, seeds[: len(handed)]),
        seeds=seeds,
        loss=jax.tree.leaves((results.loss, results.weight)),
        side_loss=jax.tree.leaves(results.side_loss),
        aux=jax.tree.leaves(results.aux),
    )
    return segment, shapes[0].stream


def _used_weights(
    ops: list[Op], ends: list[Tensor], weights: dict[str, Tensor], gradients: dict[str, Tensor]
) -> dict[str, Tensor]:
    """A custom derivative may read a weight, or give it a gradient, where the forward pass does not read it."""
    zeros = zeros_of(ops, {op.inputs[1] for op in ops if op.primitive == "carry"})
    moved = {path for path, tensor in gradients.items() if tensor not in zeros and tensor.value != 0}
    ends = [*ends, *(gradients[path] for path in moved)]
    read = set(itertools.chain(ends, *(op.inputs for op in needed(ops, ends))))
    return {path: tensor for path, tensor in weights.items() if tensor in read or path in moved}
