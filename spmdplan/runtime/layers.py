"""One chunk of a stack's layers forward and backward, on every stage at once.

The backward pass is written out, not left to autodiff. That lets each layer's weights be gathered anew in
place of being kept, its gradient be added in place, and its residuals wait in a ring for any later tick.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import NamedSharding, PartitionSpec

from spmdplan.layout.route import When
from spmdplan.layout.rules import Spec
from spmdplan.layout.schedule import IDLE, Schedule
from spmdplan.model.parts import Aux, Stream
from spmdplan.model.stacks import BlockFunction, HeldStack
from spmdplan.model.tree import Weights
from spmdplan.ops.remat import checkpointed
from spmdplan.passes.loops import loop
from spmdplan.passes.ordering import in_rounds
from spmdplan.passes.partial_sums import with_joined_sums
from spmdplan.passes.sequence_pins import with_sequence_pins
from spmdplan.runtime.gradients import GradientSums
from spmdplan.runtime.replicas import Microbatches, Replicas
from spmdplan.runtime.split_vjp import Residuals, SplitVjp, on_row_pieces
from spmdplan.runtime.stream import StreamLayout
from spmdplan.runtime.ticks import Unit
from spmdplan.runtime.weights import fetched, moved_for_first_use

PASSES = {"forward": "layers_forward", "backward": "layers_backward"}  # the names of the two loops in the program


class Ring(NamedTuple):
    """What the forward pass leaves for the backward."""

    residuals: Residuals  # each `[stages, slots x layers of a chunk, ...]`
    gathered: Weights  # the weights that it gathered for ZeRO


class Layers:
    """One stack. With a pipeline, all that differs by stage has the stages as its first dimension."""

    def __init__(
        self,
        stack: HeldStack,
        schedule: Schedule,
        replicas: Replicas,
        stream: StreamLayout,
        held: Weights,
        batches: Microbatches,
    ) -> None:
        layout = replicas.layout
        self._stack, self._schedule, self._stream, self._batches = stack, schedule, stream, batches
        self._replicas, self._mode, self._routes = replicas, replicas.mode, layout.routes
        self._sums, self._stage_spec = GradientSums(replicas), stream.stage_spec
        self._is_pipelined = schedule.stages > 1
        self._table = schedule.layer_table(stack.layers)
        self._depth = self._table.shape[-1]  # the places in a chunk
        self._weights = {path: self._by_stage(held[path], layout.places[path].held) for path in stack.paths}
        self._moved_once = [path for path in stack.paths if layout.routes[path].move(When.FIRST_USE)]

        def prepared(block: BlockFunction) -> BlockFunction:
            block = with_sequence_pins(block, layout, replicas.inner, are_layers=True)
            return checkpointed(on_row_pieces(block, layout.block_parts), layout.strategy.remat)

        vjp = SplitVjp(stack.layer(prepared))

        # Traced once, up front: the ring needs the residuals' shapes, and the backward pass their structure.
        unit = Unit._make([jax.ShapeDtypeStruct(self._table.shape[: len(self._stage_spec)], jnp.int32)] * 3)
        weights, batch, keys, _ = jax.eval_shape(lambda unit: self._inputs(unit, 0, {}), unit)
        x = stream.on_all_stages
        self._forward, (_, self._kept, self._aux) = _traced(self._everywhere(vjp.forward), weights, x, batch, keys)
        self._side_loss = next((loss for aux in self._aux for loss in aux.losses.values()), None)
        backward = self._everywhere(with_joined_sums(vjp.backward, layout, are_layers=True))
        if not self._mode.eager:  # two phases share the trace
            backward, _ = _traced(backward, weights, self._kept, x, self._side_loss, batch, keys)
        self._backward = backward

    @property
    def has_side_loss(self) -> bool:
        return self._side_loss is not None

    def forward(self, unit: Unit, x: Stream, ring: Ring, aux_sums: list[Aux]) -> tuple[Stream, Ring, list[Aux]]:
        def layer(carry: tuple[Stream, Any], index: jax.Array) -> tuple[Any, Ring | None]:
            x, (slots, aux_sums) = carry
            split = {path: _take(self._weights[path], index) for path in self._moved_once}
            gathered = moved_for_first_use(split, self._routes, self._mode)
            weights, batch, keys, filled = self._inputs(unit, index, gathered)
            y, kept, aux = self._forward(weights, x, batch, keys)
            slots = [self._pin_ring(self._put(r, k, unit.slot * self._depth + index)) for r, k in zip(slots, kept)]
            at, is_busy = unit.chunk * self._depth + index, filled & (unit.microbatch != IDLE)
            aux_sums = jax.tree.map(partial(self._added, at=at, is_busy=is_busy), aux_sums, aux)
            y = self._stream.pin_inside(self._unless_empty(filled, y, x))
            return (y, (slots, aux_sums)), None if self._is_pipelined else Ring(kept, gathered)

        y, (slots, aux_sums), made = self._over_layers(layer, x, (ring.residuals, aux_sums))
        if self._is_pipelined:
            ring = Ring(slots, {})
        else:
            gathered = {path: self._mode.pin(x, self._routes[path].place.held) for path, x in made.gathered.items()}
            ring = Ring(list(map(self._pin_ring, made.residuals)), gathered)
        return y, ring, aux_sums

    def backward(
        self, unit: Unit, ring: Ring, side_cotangent: Any, dy: Stream, sums: Weights
    ) -> tuple[Stream, Weights]:
        is_first = self._replicas.layout.strategy.is_one_pass
        dside = None if self._side_loss is None else jnp.full(self._side_loss.shape, side_cotangent)

        def layer(carry: tuple[Stream, Weights], index: jax.Array) -> tuple[tuple[Stream, Weights], None]:
            dy, sums = carry[0], dict(carry[1])
            gathered = {path: _take(stack, index) for path, stack in ring.gathered.items()}
            weights, batch, keys, filled = self._inputs(unit, index, gathered)
            kept = [self._take(r, unit.slot * self._depth + index) for r in ring.residuals]
            gradients, dx = self._backward(weights, kept, dy, dside, batch, keys)
            at, is_busy = unit.chunk * self._depth + index, filled & (unit.microbatch != IDLE)
            for path in sums:
                gradient = self._sums.reduced(path, gradients[path], self._stage_spec)
                added = self._added(sums[path], gradient, at, is_busy, is_first)
                sums[path] = self._mode.pin(added, (*self._stage_spec, (), *self._sums.spec(path)[1:]))
            return (self._stream.pin_inside(self._unless_empty(filled, dx, dy)), sums), None

        dx, sums, _ = self._over_layers(layer, dy, sums, reverse=True)
        return dx, sums

    # What is kept from tick to tick, as it starts and as it ends.

    def empty_ring(self) -> Ring:
        """One stage keeps nothing from tick to tick, so its forward loop makes the ring, and nothing is zeroed."""
        places = self._schedule.ring_slots * self._depth
        shapes = [((k.shape[0], places, *k.shape[1:]), k.dtype) for k in self._kept] if self._is_pipelined else []
        return Ring([self._pin_ring(jnp.zeros(*shape)) for shape in shapes], {})

    def by_stage(self, sums: Weights) -> Weights:
        """This stack's gradient sums, as `[stages, places, ...]`."""
        return {path: self._by_stage(sums[path], self._sums.spec(path)) for path in self._stack.paths if path in sums}

    def as_stacks(self, sums: Weights) -> Weights:
        """The reverse of `by_stage`."""

        def as_stack(x: jax.Array, spec: Spec) -> jax.Array:
            x = self._mode.pin(x.reshape(-1, *x.shape[2:]), spec)
            return x if self._schedule.chunks > 1 else self._mode.unpad(x, (self._stack.layers, *x.shape[1:]), spec)

        return {path: as_stack(x, self._sums.spec(path)) for path, x in sums.items()} if self._is_pipelined else sums

    def zero_aux(self) -> list[Aux]:
        """Sums of the blocks' aux, as `[stages, places, replicas, ...]`."""
        at, places = len(self._stage_spec), self._schedule.chunks * self._depth
        return jax.tree.map(lambda x: self._pin_ring(jnp.zeros((*x.shape[:at], places, *x.shape[at:]))), self._aux)

    def mean_aux(self, sums: list[Aux]) -> list[Aux]:
        """The whole batch's aux, with the layers first and in the model's order."""
        place_of_layer = np.argsort(self._table.ravel())[-self._stack.layers :]  # the empty places sort first

        def mean(x: jax.Array) -> jax.Array:
            x = x.reshape(
                self._table.size, self._replicas.count, *x.shape[len(self._stage_spec + self._replicas.spec) + 1 :]
            )
            return self._mode.pin(x.mean(1), ())[place_of_layer] / self._schedule.microbatches

        return jax.tree.map(mean, sums)

    def _by_stage(self, x: jax.Array, spec: Spec) -> jax.Array:
        """A stack of layers as `[stages, places, ...]`, with zeros in the empty places."""
        if not self._is_pipelined:
            return x
        x = self._mode.pin(jnp.pad(x, [(0, self._table.size - len(x))] + [(0, 0)] * (x.ndim - 1)), spec)
        return self._mode.pin(x.reshape(self._schedule.stages, -1, *x.shape[1:]), (*self._stage_spec, (), *spec[1:]))

    # Inside the loops over layers.

    def _over_layers(
        self, layer: Callable[..., Any], x: Stream, rest: Any, reverse: bool = False
    ) -> tuple[Stream, Any, Any]:
        """The stream is pinned in both of its splits on each side of the loop, or either would spread past it."""
        start, indices = (self._stream.pin_inside(self._stream.pin_between(x)), rest), jnp.arange(self._depth)
        if (pace := self._replicas.layout.pace) and not self._mode.eager:
            layer = in_rounds(layer, pace, self._mode.mesh.shape)
        with jax.named_scope(PASSES["backward" if reverse else "forward"]):
            (x, rest), made = loop(layer, start, indices, eager=self._mode.eager, reverse=reverse)
        return self._stream.pin_between(self._stream.pin_inside(x)), rest, made

    def _inputs(
        self, unit: Unit, index: jax.Array | int, gathered: Weights
    ) -> tuple[Weights, Any, jax.Array, jax.Array]:
        """Each stage's weights, batch and keys for the chunk's layer `index`, and whether that place has a layer.

        `gathered` has those of the layer's weights whose ZeRO split was undone by layer.
        """
        keying, number = self._batches.keying, self._schedule.stacks_before
        stages = jnp.arange(self._schedule.stages) if self._is_pipelined else 0
        layer = (unit.chunk * self._schedule.stages + stages) * self._depth + index
        slices = {path: self._take(x, unit.chunk * self._depth + index) for path, x in self._weights.items()}

        def data(microbatch: jax.Array, layer: jax.Array) -> tuple[Any, jax.Array]:
            batch, keys = jax.tree.map(lambda x: _take(x, microbatch), self._batches[:2])
            return batch, self._replicas.map(lambda layer, keys: keying.layer(keys, number, layer))(layer, keys)

        batch, keys = self._each_stage(data)(jnp.maximum(unit.microbatch, 0), layer)
        weights = fetched(slices | gathered, self._routes, self._mode, self._stage_spec)
        return self._replicas.handed_out(weights, self._stage_spec), batch, keys, layer < self._stack.layers

    def _each_stage(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function, spmd_axis_name="pp") if self._is_pipelined else function

    def _everywhere(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._each_stage(self._replicas.map(function))

    def _take(self, x: jax.Array, index: jax.Array) -> jax.Array:
        return self._each_stage(_take)(x, index)

    def _put(self, x: jax.Array, value: jax.Array, index: jax.Array) -> jax.Array:
        return self._each_stage(_put)(x, value, index)

    def _added(
        self, sums: jax.Array, x: jax.Array, at: jax.Array, is_busy: jax.Array, is_first: bool = False
    ) -> jax.Array:
        """Adds one layer's value to its place in the sums, on the stages that are busy with a real layer."""
        if self._is_pipelined:  # Selected, not multiplied: an idle stage's values need not be finite.
            x = self._each_stage(jnp.where)(is_busy, x, 0 * at)
        return self._put(sums, x if is_first else self._take(sums, at) + x, at)

    def _unless_empty(self, filled: jax.Array, result: Stream, passed: Stream) -> Stream:
        if IDLE not in self._table:
            return result
        return jax.tree.map(partial(self._each_stage(jnp.where), filled), result, passed)

    def _pin_ring(self, x: jax.Array) -> jax.Array:
        """A residual's own dimensions keep whatever split the block gave them."""
        if self._mode.eager:
            return x
        known = [axes or None for axes in (*self._stage_spec, (), *self._replicas.spec)]
        spec = PartitionSpec(*known, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - len(known)))
        return jax.lax.with_sharding_constraint(x, NamedSharding(self._mode.mesh, spec))


def _traced(function: Callable[..., Any], *shapes: Any) -> tuple[Callable[..., Any], Any]:
    """A function that replays one trace of the given one, and the shapes of its results."""
    program, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    run, structure = jaxpr_as_fun(program), jax.tree.structure(results)
    return lambda *arguments: jax.tree.unflatten(structure, run(*jax.tree.leaves(arguments))), results


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _put(x: jax.Array, value: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)
