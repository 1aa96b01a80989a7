"""One chunk of a stack's layers forward and backward, on every stage at once.

The backward pass is written out, not left to autodiff. That lets each layer's weights be gathered anew in
place of being kept, its gradient be added in place, and its residuals wait in a ring for any later tick.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from spmdplan.layout.route import When
from spmdplan.layout.rules import Spec
from spmdplan.layout.schedule import IDLE, Schedule
from spmdplan.layout.strategy import Remat
from spmdplan.model.parts import Aux, Stream
from spmdplan.model.stacks import BlockFunction, HeldStack
from spmdplan.model.tree import Weights
from spmdplan.ops.remat import checkpointed
from spmdplan.passes.loops import loop_over
from spmdplan.passes.ordering import in_rounds
from spmdplan.passes.partial_sums import with_joined_sums
from spmdplan.passes.sequence_pins import with_sequence_pins
from spmdplan.runtime.gradients import GradientSums
from spmdplan.runtime.in_place import added_in_matmuls, added_to_layer, layers_outermost
from spmdplan.runtime.replicas import Microbatches, Replicas
from spmdplan.runtime.rings import Keeping, Ring, put, take, take_to_device
from spmdplan.runtime.split_vjp import Residuals, SplitVjp, on_row_pieces
from spmdplan.runtime.stream import StreamLayout
from spmdplan.runtime.ticks import Unit
from spmdplan.runtime.weights import fetched, moved_for_first_use

PASSES = {"forward": "layers_forward", "backward": "layers_backward"}  # the names of the two loops in the program


class _Run(NamedTuple):
    """Places of a chunk that follow one remat policy, and so are one loop."""

    places: range
    keeping: Keeping
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    kept: Any  # the shapes of a layer's residuals
    aux: list[Aux]  # likewise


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
        remat_places: int,
    ) -> None:
        """The first `remat_places` of each chunk follow the layout's remat and offload. The others keep all."""
        layout = replicas.layout
        self._stack, self._schedule, self._stream, self._batches = stack, schedule, stream, batches
        self._replicas, self._mode, self._routes = replicas, replicas.mode, layout.routes
        self._sums, self._stage_spec = GradientSums(replicas), stream.stage_spec
        self._is_pipelined = schedule.stages > 1
        self._table = schedule.layer_table(stack.layers)
        self._depth = self._table.shape[-1]  # the places in a chunk
        self._weights = {path: self._by_stage(held[path], layout.places[path].held) for path in stack.paths}
        self._moved_once = [path for path in stack.paths if layout.routes[path].move(When.FIRST_USE)]
        self.added_in_matmuls = added_in_matmuls(stack.paths, layout, self._mode)
        self._on_device = Keeping(self._mode, self._stage_spec, replicas.spec)
        self._runs = [self._traced_run(*run) for run in layout.strategy.runs_of(remat_places, self._depth)]
        self._side_loss = _side_loss_in(self._runs[0].aux)

    def _traced_run(self, places: range, remat: Remat, on_host: bool) -> _Run:
        """Traced once, up front: the ring needs the residuals' shapes, and the backward pass their structure."""
        layout = self._replicas.layout

        def prepared(block: BlockFunction) -> BlockFunction:
            block = with_sequence_pins(block, layout, self._replicas.inner, are_layers=True)
            return checkpointed(on_row_pieces(block, layout.block_parts), remat)

        def inputs(unit: Unit) -> Any:
            return self._inputs(unit, 0, moved_for_first_use(self._first_uses(0), self._routes, self._mode))

        vjp, x = SplitVjp(self._stack.layer(prepared)), self._stream.on_all_stages
        unit = Unit._make([jax.ShapeDtypeStruct(self._table.shape[: len(self._stage_spec)], jnp.int32)] * 3)
        weights, batch, keys, _ = jax.eval_shape(inputs, unit)
        forward, (_, kept, aux) = _traced(self._everywhere(vjp.forward), weights, x, batch, keys)
        backward = self._everywhere(with_joined_sums(vjp.backward, layout, are_layers=True))
        if not self._mode.eager:  # two phases share the trace
            backward, _ = _traced(backward, weights, kept, x, _side_loss_in(aux), batch, keys)
        return _Run(places, replace(self._on_device, on_host=on_host), forward, backward, kept, aux)

    @property
    def has_side_loss(self) -> bool:
        return self._side_loss is not None

    def forward(self, unit: Unit, x: Stream, rings: list[Ring], aux_sums: list[Aux]) -> tuple[Stream, Any, list[Aux]]:
        rings = list(rings)
        for at, run in enumerate(self._runs):
            x, rings[at], aux_sums = self._forward(run, unit, x, rings[at], aux_sums)
        return x, rings, aux_sums

    def backward(
        self, unit: Unit, rings: list[Ring], side_cotangent: Any, is_steady: bool, dy: Stream, sums: Weights
    ) -> tuple[Stream, Weights]:
        """In a steady tick, matmuls add to their totals on idle stages too, so `cleared_where_idle` must follow."""
        dside = None if self._side_loss is None else jnp.full(self._side_loss.shape, side_cotangent)
        for run, ring in reversed(list(zip(self._runs, rings))):
            dy, sums = self._backward(run, unit, ring, dside, is_steady, dy, sums)
        return dy, sums

    def cleared_where_idle(self, unit: Unit, sums: Weights) -> Weights:
        """Selected, not multiplied: what an idle stage has added need not be finite."""
        cleared = partial(self._each_stage(lambda is_idle, x: jnp.where(is_idle, 0, x)), unit.microbatch == IDLE)
        return {path: self._pinned_sum(path, cleared(x)) for path, x in self._laid_out(sums).items()}

    def _forward(self, run: _Run, unit: Unit, x: Stream, ring: Ring, aux_sums: Any) -> tuple[Stream, Ring, Any]:
        def layer(x: Stream, rest: Any, index: jax.Array, split: Weights) -> tuple[Stream, Any, Ring | None]:
            slots, aux_sums = rest
            gathered = moved_for_first_use(split, self._routes, self._mode)
            weights, batch, keys, filled = self._inputs(unit, index, gathered)
            y, kept, aux = run.forward(weights, x, batch, keys)
            slots = run.keeping.put(slots, kept, _slot(run, unit, index))
            at, is_busy = unit.chunk * self._depth + index, filled & (unit.microbatch != IDLE)
            aux_sums = jax.tree.map(partial(self._added, at=at, is_busy=is_busy), aux_sums, aux)
            y = self._stream.pin_inside(self._unless_empty(filled, y, x))
            return y, (slots, aux_sums), None if self._is_pipelined else Ring(run.keeping.sent(kept), gathered)

        is_far = any(self._routes[path].place.on_host for path in self._moved_once)
        y, (slots, aux_sums), made = self._over_layers(
            layer, run.places, x, (ring.residuals, aux_sums), self._first_uses, is_far
        )
        if self._is_pipelined:
            return y, Ring(slots, {}), aux_sums
        gathered = {path: self._pinned(x, self._routes[path].place.held) for path, x in made.gathered.items()}
        return y, Ring(run.keeping.stacked(made.residuals), gathered), aux_sums

    def _backward(
        self, run: _Run, unit: Unit, ring: Ring, dside: Any, is_steady: bool, dy: Stream, sums: Weights
    ) -> tuple[Stream, Any]:
        is_first = self._replicas.layout.strategy.is_one_pass

        def layer(dy: Stream, sums: Weights, index: jax.Array, kept: Residuals) -> tuple[Stream, Weights, None]:
            gathered = jax.tree.map(lambda stack: take(stack, index - run.places.start), ring.gathered)
            weights, batch, keys, filled = self._inputs(unit, index, gathered)
            gradients, dx = run.backward(weights, kept, dy, dside, batch, keys)
            at, is_busy = unit.chunk * self._depth + index, filled & (unit.microbatch != IDLE)
            sums = self._laid_out(sums)
            for path in sums:
                gradient = self._sums.reduced(path, gradients[path], self._stage_spec)
                if is_steady and path in self.added_in_matmuls:  # `as_stacks` cuts off what an empty place adds
                    added = added_to_layer(sums[path], gradient, index, len(self._stage_spec))
                else:
                    added = self._added(sums[path], gradient, at, is_busy, is_first)
                sums[path] = self._pinned_sum(path, added)
            return self._stream.pin_inside(self._unless_empty(filled, dx, dy)), sums, None

        def residuals(index: jax.Array) -> Residuals:
            return run.keeping.take(ring.residuals, _slot(run, unit, index))

        return self._over_layers(layer, run.places[::-1], dy, sums, residuals, run.keeping.on_host, "backward")[:2]

    # What is kept from tick to tick, as it starts and as it ends.

    def empty_rings(self) -> list[Ring]:
        """One stage keeps nothing from tick to tick, so its forward loop makes the ring, and nothing is zeroed."""
        slots = self._schedule.ring_slots
        return [
            Ring(run.keeping.zeros(run.kept, slots * len(run.places)) if self._is_pipelined else [], {})
            for run in self._runs
        ]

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
        leaves, structure = jax.tree.flatten(self._runs[0].aux)
        return jax.tree.unflatten(structure, self._on_device.zeros(leaves, self._schedule.chunks * self._depth))

    def mean_aux(self, sums: list[Aux]) -> list[Aux]:
        """The whole batch's aux, with the layers first and in the model's order."""
        place_of_layer = np.argsort(self._table.ravel())[-self._stack.layers :]  # the empty places sort first

        def mean(x: jax.Array) -> jax.Array:
            x = x.reshape(
                self._table.size, self._replicas.count, *x.shape[len(self._stage_spec + self._replicas.spec) + 1 :]
            )
            return self._mode.pin(x.mean(1), ())[place_of_layer] / self._schedule.microbatches

        return jax.tree.map(mean, sums)

    def _by_stage(self, stack: Any, spec: Spec) -> Any:
        """A stack of layers as `[stages, places, ...]`, with zeros in the empty places."""

        def by_stage(x: jax.Array) -> jax.Array:
            x = self._pinned(jnp.pad(x, [(0, self._table.size - len(x))] + [(0, 0)] * (x.ndim - 1)), spec)
            return self._pinned(x.reshape(self._schedule.stages, -1, *x.shape[1:]), (*self._stage_spec, (), *spec[1:]))

        return jax.tree.map(by_stage, stack) if self._is_pipelined else stack

    def _pinned(self, stack: Any, spec: Spec) -> Any:
        """A weight's scales have only the first of its dimensions."""
        return jax.tree.map(lambda x: self._mode.pin(x, spec[: x.ndim]), stack)

    def _pinned_sum(self, path: str, x: jax.Array) -> jax.Array:
        return self._mode.pin(x, (*self._stage_spec, (), *self._sums.spec(path)[1:]))

    def _laid_out(self, stacks: Weights) -> Weights:
        return {
            path: layers_outermost(x, self._mode) if path in self.added_in_matmuls else x for path, x in stacks.items()
        }

    # Inside the loops over layers.

    def _over_layers(
        self,
        layer: Callable[..., Any],
        places: range,
        x: Stream,
        rest: Any,
        fetch: Callable[[Any], Any],
        is_far: bool,
        name: str = "forward",
    ) -> tuple[Stream, Any, Any]:
        """Calls `layer(x, rest, index, fetch(index))` for each place. What is far is fetched during the layer before.

        The stream is pinned in both of its splits on each side of the loop, or either would spread past it.
        """
        looks_ahead, low, high = is_far and len(places) > 1, min(places), max(places)

        def turn(carry: tuple[Stream, Any, Any], index: jax.Array) -> tuple[Any, Any]:
            x, rest, fetched = carry
            x, rest, made = layer(x, rest, index, fetched if looks_ahead else fetch(index))
            return (x, rest, fetch(jnp.clip(index + places.step, low, high)) if looks_ahead else None), made

        body: Callable[..., Any] = turn
        if (pace := self._replicas.layout.pace) and not self._mode.eager:
            body = in_rounds(turn, pace, self._mode.mesh.shape)
        start = self._stream.pin_inside(self._stream.pin_between(x)), rest, fetch(places[0]) if looks_ahead else None
        with jax.named_scope(PASSES[name]):
            is_counted = bool(self.added_in_matmuls)
            (x, rest, _), made = loop_over(places, body, start, eager=self._mode.eager, is_counted=is_counted)
        return self._stream.pin_between(self._stream.pin_inside(x)), rest, made

    def _first_uses(self, index: Any) -> Weights:
        """One layer of each weight that the forward pass moves, as it is stored but on the device."""
        return {
            path: jax.tree.map(lambda x: take_to_device(x, index), self._weights[path]) for path in self._moved_once
        }

    def _inputs(
        self, unit: Unit, index: jax.Array | int, gathered: Weights
    ) -> tuple[Weights, Any, jax.Array, jax.Array]:
        """Each stage's weights, batch and keys for the chunk's layer `index`, and whether that place has a layer.

        `gathered` has those of the layer's weights that the forward pass moves.
        """
        keying, number = self._batches.keying, self._schedule.stacks_before
        stages = jnp.arange(self._schedule.stages) if self._is_pipelined else 0
        layer = (unit.chunk * self._schedule.stages + stages) * self._depth + index
        held = self._laid_out({path: x for path, x in self._weights.items() if path not in gathered})
        if self.added_in_matmuls:  # there is one chunk, so all the stages have the same index
            slices = jax.tree.map(lambda x: take(x, index, len(self._stage_spec)), held)
        else:
            slices = jax.tree.map(lambda x: self._take(x, unit.chunk * self._depth + index), held)

        def data(microbatch: jax.Array, layer: jax.Array) -> tuple[Any, jax.Array]:
            batch, keys = jax.tree.map(lambda x: take(x, microbatch), self._batches[:2])
            return batch, self._replicas.map(lambda layer, keys: keying.layer(keys, number, layer))(layer, keys)

        batch, keys = self._each_stage(data)(jnp.maximum(unit.microbatch, 0), layer)
        weights = fetched(slices | gathered, self._routes, self._mode, self._stage_spec)
        return self._replicas.handed_out(weights, self._stage_spec), batch, keys, layer < self._stack.layers

    def _each_stage(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function, spmd_axis_name="pp") if self._is_pipelined else function

    def _everywhere(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._each_stage(self._replicas.map(function))

    def _take(self, x: jax.Array, index: jax.Array) -> jax.Array:
        return self._each_stage(take)(x, index)

    def _put(self, x: jax.Array, value: jax.Array, index: jax.Array) -> jax.Array:
        return self._each_stage(put)(x, value, index)

    def _added(
        self, sums: jax.Array, x: jax.Array, at: jax.Array, is_busy: jax.Array, is_first: bool = False
    ) -> jax.Array:
        """Adds one layer's value to its place in the sums, on the stages that are busy with a real layer."""
        if self._is_pipelined:  # Selected, not multiplied: an idle stage's values need not be finite.
            x = self._each_stage(jnp.where)(is_busy, x, 0 * at)
        elif not is_first and self._mode.chip.platform == "gpu":
            # Only as a scatter does the GPU add in place. The barrier keeps the sum out of the matmul, which cannot.
            return sums.at[at].add(jax.lax.optimization_barrier(x), mode="promise_in_bounds", unique_indices=True)
        return self._put(sums, x if is_first else self._take(sums, at) + x, at)

    def _unless_empty(self, filled: jax.Array, result: Stream, passed: Stream) -> Stream:
        if IDLE not in self._table:
            return result
        return jax.tree.map(partial(self._each_stage(jnp.where), filled), result, passed)


def _slot(run: _Run, unit: Unit, index: jax.Array) -> jax.Array:
    return unit.slot * len(run.places) + (index - run.places.start)


def _side_loss_in(aux: list[Aux]) -> Any:
    return next((loss for own in aux for loss in own.losses.values()), None)


def _traced(function: Callable[..., Any], *shapes: Any) -> tuple[Callable[..., Any], Any]:
    """A function that replays one trace of the given one, and the shapes of its results."""
    program, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    run, structure = jaxpr_as_fun(program), jax.tree.structure(results)
    return lambda *arguments: jax.tree.unflatten(structure, run(*jax.tree.leaves(arguments))), results
