"""The entry and the exit of a model, on one microbatch. All the stages of a pipeline share their work."""

from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import COMPUTE_AXES
from spmdplan.model.loss import Weighted
from spmdplan.model.objective import Objective, SideResults
from spmdplan.model.parts import Stream
from spmdplan.model.tree import Weights
from spmdplan.passes.loops import loop
from spmdplan.passes.partial_sums import with_joined_sums
from spmdplan.passes.sequence_pins import with_sequence_pins
from spmdplan.runtime.cotangent import Cotangent
from spmdplan.runtime.replicas import Microbatches, Replicas
from spmdplan.runtime.weights import fetched


class Ends:
    """Each end is given only the weights that it reads, so it gathers and reduces no others."""

    def __init__(
        self, objective: Objective, replicas: Replicas, held: Weights, batches: Microbatches, cotangent: Cotangent
    ) -> None:
        self._objective, self._replicas, self._layout = objective, replicas, replicas.layout
        self._held, self._batches, self._cotangent = held, batches, cotangent
        self._exit_reads = self._layout.exit_reads if objective.stacks else tuple(held)

    def enter(self, microbatch: jax.Array | int) -> Stream:
        if not self._objective.stacks:
            return None
        return self._replicas.map(self._entry)(*self._inputs(self._layout.entry_reads, microbatch))

    def entry_gradients(self, stream_gradient: Stream, microbatch: jax.Array) -> Weights:
        """The entry runs again for this, so nothing of it is kept meanwhile."""

        def backward(weights: Weights, batch: Any, keys: jax.Array, stream_gradient: Stream) -> Weights:
            _, pullback = jax.vjp(lambda weights: self._entry(weights, batch, keys), weights)
            return pullback(stream_gradient)[0]

        return self._replicas.map(backward)(*self._inputs(self._layout.entry_reads, microbatch), stream_gradient)

    def exit(
        self, stream: Stream, carried: Weights, microbatch: jax.Array | int
    ) -> tuple[Weighted, tuple[Weights, Stream], SideResults]:
        """The loss, the gradients of the weights and of the stream, and what else the loss gives."""

        def both_ways(weights: Weights, carried: Weights, stream: Stream, batch: Any, keys: jax.Array) -> Any:
            def loss(weights: Weights, stream: Stream) -> tuple[Any, SideResults]:
                return self._exit(weights, carried, stream, batch, keys)

            return self._cotangent.differentiate(loss, weights, stream)

        # With no stack, the model's tensor-parallel layers are in its exit.
        has_layers = not self._objective.stacks and not self._replicas.mode.eager
        run = with_joined_sums(both_ways, self._layout) if has_layers else both_ways
        weights, batch, keys = self._inputs(self._exit_reads, microbatch)
        return self._replicas.map(lambda shared, *own: run(*shared, *own))((weights, carried), stream, batch, keys)

    def whole_weight(self, stream_shapes: Stream) -> jax.Array:
        """The weight of the whole batch's loss, before any layer has run. The compiler drops the rest of the exit."""

        def weight(weights: Weights, stream: Stream, batch: Any, keys: jax.Array) -> jax.Array:
            return self._cotangent.weighted(self._exit(weights, {}, stream, batch, keys)[0]).weight

        def of_microbatch(_: None, microbatch: jax.Array) -> tuple[None, jax.Array]:
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), stream_shapes)
            weights, batch, keys = self._inputs(self._exit_reads, microbatch)
            return None, self._replicas.map(weight)(weights, zeros, batch, keys)

        microbatches = jnp.arange(self._layout.strategy.microbatches)
        return loop(of_microbatch, None, microbatches, eager=self._replicas.mode.eager)[1].sum()

    def _inputs(self, paths: tuple[str, ...], microbatch: jax.Array | int) -> tuple[Weights, Any, jax.Array]:
        weights = fetched({path: self._held[path] for path in paths}, self._layout.routes, self._replicas.mode)
        batch, keys = jax.tree.map(lambda x: x[microbatch], self._batches[:2])
        return self._replicas.handed_out(weights), batch, keys

    def _entry(self, weights: Weights, batch: Any, keys: jax.Array) -> Stream:
        stream, mode = self._objective.entry(weights, batch, self._batches.keying.entry(keys)), self._replicas.inner
        if not self._layout.unnamed_sequences:
            return stream
        # It is made on whole rows. Else the stream's split would spread back into the lookup, whose table tp splits.
        leaves, structure = jax.tree.flatten(stream)
        specs = map(mode.rules.without(COMPUTE_AXES).spec, self._layout.stream_dimensions)
        return jax.tree.unflatten(structure, map(mode.pin, leaves, specs))

    def _exit(
        self, weights: Weights, carried: Weights, stream: Stream, batch: Any, keys: jax.Array
    ) -> tuple[Any, SideResults]:
        exit = with_sequence_pins(self._objective.exit, self._layout, self._replicas.inner)
        return exit(weights, carried, stream, batch, self._batches.keying.exit(keys))
