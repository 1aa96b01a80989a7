"""One chunk of layers forward and backward, on every stage at once.

The backward pass is written out, not left to autodiff. That lets each layer's weights be gathered anew in
place of being kept, its gradient be added in place, and its residuals wait in a ring for any later tick.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.sharding import NamedSharding, PartitionSpec

from spmdplan.layout.route import When
from spmdplan.layout.rules import Spec
from spmdplan.layout.schedule import IDLE, Schedule
from spmdplan.model.keys import layer_keys
from spmdplan.model.objective import Objective, Weights
from spmdplan.model.stages import loop
from spmdplan.ops.remat import checkpointed
from spmdplan.passes.ordering import in_rounds
from spmdplan.passes.partial_sums import with_joined_sums
from spmdplan.runtime.gradients import GradientSums
from spmdplan.runtime.replicas import Replicas
from spmdplan.runtime.weights import fetched, moved_for_first_use

PASSES = {"forward": "layers_forward", "backward": "layers_backward"}  # the names of the two loops in the program

Residuals = list[jax.Array]


class Ring(NamedTuple):
    """What the forward pass leaves for the backward."""

    residuals: Residuals  # each `[stages, slots x layers of a chunk, ...]`
    joined: Weights  # the stacks whose ZeRO split it undid


class Unit(NamedTuple):
    """A row of the tick table: one entry for each stage."""

    microbatch: jax.Array
    chunk: jax.Array
    slot: jax.Array


class Block:
    """The block's vjp as two functions, of which the first returns only what is not among its own arguments."""

    def __init__(self, block: Callable[..., jax.Array]) -> None:
        self._block = block

    def forward(self, weights: Weights, x: jax.Array, batch: Any, keys: jax.Array) -> tuple[jax.Array, Residuals]:
        y, pullback = jax.vjp(lambda weights, x: self._block(weights, x, batch, keys), weights, x)
        leaves, self._structure = jax.tree.flatten(pullback)
        given = jax.tree.leaves((weights, batch, keys))
        known = {id(leaf): index for index, leaf in enumerate(given)}
        kept = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer) and id(leaf) not in known}
        known |= {identity: len(given) + index for index, identity in enumerate(kept)}
        # Each leaf is a position among the arguments and the residuals, or else a constant.
        self._sources = [(known[id(leaf)], None) if id(leaf) in known else (None, leaf) for leaf in leaves]
        return y, list(kept.values())

    def backward(
        self, weights: Weights, kept: Residuals, dy: jax.Array, batch: Any, keys: jax.Array
    ) -> tuple[Weights, jax.Array]:
        values = [*jax.tree.leaves((weights, batch, keys)), *kept]
        leaves = [constant if index is None else values[index] for index, constant in self._sources]
        return jax.tree.unflatten(self._structure, leaves)(dy)


class Layers:
    """With one stage there is no stage dimension. With more, it comes first in all that differs by stage."""

    def __init__(self, objective: Objective, replicas: Replicas, held: Weights, batches: Any, stream: Any) -> None:
        layout = replicas.layout
        self._replicas, self._mode, self._places = replicas, replicas.mode, layout.places
        self._routes, self._sums = layout.routes, GradientSums(replicas)
        self._schedule = Schedule.of(layout.strategy)
        self._table = self._schedule.layer_table(objective.layers)
        self._depth, self._layers = self._table.shape[-1], objective.layers
        self._batches = batches
        self.stack: Spec = (("pp",),) if layout.strategy.pp > 1 else ()
        self.stream_spec = replicas.spec + replicas.inner.rules.spec(layout.stream_dimensions)
        self.stream = jax.ShapeDtypeStruct((self._schedule.stages,) * len(self.stack) + stream.shape, stream.dtype)
        self._weights = {path: self.by_stage(held[path], self._places[path].held) for path in objective.stacked}
        self._to_join = [path for path in objective.stacked if layout.routes[path].move(When.FIRST_USE)]
        self._block = Block(checkpointed(_in_parts(objective.block, layout.block_parts), layout.strategy.remat))

        # Traced once, up front: the ring needs the residuals' shapes, and `backward` their structure.
        unit = Unit._make([jax.ShapeDtypeStruct(self._table.shape[: len(self.stack)], jnp.int32)] * 3)
        weights, batch, keys, _ = jax.eval_shape(lambda unit: self._inputs(unit, 0, {}), unit)
        forward = self._everywhere(self._block.forward)
        self._forward, (_, self._kept) = _traced(forward, weights, self.stream, batch, keys)
        backward = self._everywhere(with_joined_sums(self._block.backward, layout, are_layers=True))
        if not self._mode.eager:  # two phases share the trace
            backward, _ = _traced(backward, weights, self._kept, self.stream, batch, keys)
        self._backward = backward

    def by_stage(self, x: jax.Array, spec: Spec) -> jax.Array:
        """A stack of layers as `[stages, places, ...]`, with zeros in the empty places."""
        if not self.stack:
            return x
        x = self._mode.pin(jnp.pad(x, [(0, self._table.size - len(x))] + [(0, 0)] * (x.ndim - 1)), spec)
        return self._mode.pin(x.reshape(self._schedule.stages, -1, *x.shape[1:]), (*self.stack, (), *spec[1:]))

    def as_stack(self, x: jax.Array, spec: Spec) -> jax.Array:
        if not self.stack:
            return x
        x = self._mode.pin(x.reshape(-1, *x.shape[2:]), spec)
        return x if self._schedule.chunks > 1 else self._mode.unpad(x, (self._layers, *x.shape[1:]), spec)

    def empty_ring(self) -> Ring:
        """One stage keeps nothing from tick to tick, so its forward loop makes the ring, and nothing is zeroed."""
        places = self._schedule.ring_slots * self._depth
        shapes = [((k.shape[0], places, *k.shape[1:]), k.dtype) for k in self._kept] if self.stack else []
        return Ring([self._pin_ring(jnp.zeros(*shape)) for shape in shapes], {})

    def forward(self, x: jax.Array, ring: Ring, unit: Unit) -> tuple[jax.Array, Ring]:
        def layer(carry: tuple[jax.Array, Residuals], index: jax.Array) -> tuple[Any, Ring | None]:
            x, slots = carry
            split = {path: _take(self._weights[path], index) for path in self._to_join}
            whole = moved_for_first_use(split, self._routes, self._mode)
            weights, batch, keys, filled = self._inputs(unit, index, whole)
            y, kept = self._forward(weights, x, batch, keys)
            slots = [self._pin_ring(self._put(r, k, unit.slot * self._depth + index)) for r, k in zip(slots, kept)]
            y = self._pin_stream(self._unless_empty(filled, y, x))
            return (y, slots), None if self.stack else Ring(kept, whole)

        y, slots, made = self._over_layers(layer, x, ring.residuals)
        if self.stack:
            return y, Ring(slots, {})
        stacks = {path: self._mode.pin(stack, self._places[path].held) for path, stack in made.joined.items()}
        return y, Ring(list(map(self._pin_ring, made.residuals)), stacks)

    def backward(self, dy: jax.Array, ring: Ring, sums: Weights, unit: Unit) -> tuple[jax.Array, Weights]:
        is_first = self._replicas.layout.strategy.is_one_pass

        def layer(carry: tuple[jax.Array, Weights], index: jax.Array) -> tuple[tuple[jax.Array, Weights], None]:
            dy, sums = carry[0], dict(carry[1])
            whole = {path: _take(stack, index) for path, stack in ring.joined.items()}
            weights, batch, keys, filled = self._inputs(unit, index, whole)
            kept = [self._take(r, unit.slot * self._depth + index) for r in ring.residuals]
            gradients, dx = self._backward(weights, kept, dy, batch, keys)
            at = unit.chunk * self._depth + index
            for path in sums:
                gradient = self._sums.reduced(path, gradients[path], self.stack)
                if self.stack:  # Selected, not multiplied: an idle stage's values need not be finite.
                    gradient = self._each_stage(jnp.where)(filled & (unit.microbatch != IDLE), gradient, 0 * at)
                added = self._put(sums[path], gradient if is_first else self._take(sums[path], at) + gradient, at)
                sums[path] = self._mode.pin(added, (*self.stack, (), *self._sums.spec(path)[1:]))
            return (self._pin_stream(self._unless_empty(filled, dx, dy)), sums), None

        return self._over_layers(layer, dy, sums, reverse=True)[:2]

    def _over_layers(
        self, layer: Callable[..., Any], x: jax.Array, rest: Any, reverse: bool = False
    ) -> tuple[jax.Array, Any, Any]:
        """The stream is pinned on both sides, or the split in which it crosses pp would spread into the loop."""
        start, indices = (self._pin_stream(x), rest), jnp.arange(self._depth)
        if (pace := self._replicas.layout.pace) and not self._mode.eager:
            layer = in_rounds(layer, pace, self._mode.mesh.shape)
        with jax.named_scope(PASSES["backward" if reverse else "forward"]):
            (x, rest), made = loop(layer, start, indices, eager=self._mode.eager, reverse=reverse)
        return self._pin_stream(x), rest, made

    def _inputs(self, unit: Unit, index: jax.Array | int, whole: Weights) -> tuple[Weights, Any, jax.Array, jax.Array]:
        """Each stage's weights, batch and keys for the chunk's layer `index`, and whether that place has a layer.

        `whole` has those of the layer's weights whose ZeRO split was undone by layer.
        """
        stages = jnp.arange(self._schedule.stages) if self.stack else 0
        layer = (unit.chunk * self._schedule.stages + stages) * self._depth + index
        slices = {path: self._take(x, unit.chunk * self._depth + index) for path, x in self._weights.items()}

        def data(microbatch: jax.Array, layer: jax.Array) -> tuple[Any, jax.Array]:
            batch, keys = jax.tree.map(lambda x: _take(x, microbatch), self._batches)
            return batch, self._replicas.map(lambda layer, keys: layer_keys(keys, layer))(layer, keys)

        batch, keys = self._each_stage(data)(jnp.maximum(unit.microbatch, 0), layer)
        return fetched(slices | whole, self._routes, self._mode, self.stack), batch, keys, layer < self._layers

    def _each_stage(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function, spmd_axis_name="pp") if self.stack else function

    def _everywhere(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._each_stage(self._replicas.map(function))

    def _take(self, x: jax.Array, index: jax.Array) -> jax.Array:
        return self._each_stage(_take)(x, index)

    def _put(self, x: jax.Array, value: jax.Array, index: jax.Array) -> jax.Array:
        return self._each_stage(_put)(x, value, index)

    def _unless_empty(self, filled: jax.Array, result: jax.Array, passed: jax.Array) -> jax.Array:
        return self._each_stage(jnp.where)(filled, result, passed) if IDLE in self._table else result

    def _pin_stream(self, x: jax.Array) -> jax.Array:
        return self._mode.pin(x, self.stack + self.stream_spec)

    def _pin_ring(self, x: jax.Array) -> jax.Array:
        """A residual's own dimensions keep whatever split the block gave them."""
        if self._mode.eager:
            return x
        known = [axes or None for axes in (*self.stack, (), *self._replicas.spec)]
        spec = PartitionSpec(*known, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - len(known)))
        return jax.lax.with_sharding_constraint(x, NamedSharding(self._mode.mesh, spec))


def _traced(function: Callable[..., Any], *shapes: Any) -> tuple[Callable[..., Any], Any]:
    """A function that replays one trace of the given one, and the shapes of its results."""
    program, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    run, structure = jaxpr_as_fun(program), jax.tree.structure(results)
    return lambda *arguments: jax.tree.unflatten(structure, run(*jax.tree.leaves(arguments))), results


def _in_parts(block: Callable[..., jax.Array], parts: int) -> Callable[..., jax.Array]:
    """The block, on each of so many runs of a replica's rows."""

    def run(weights: Weights, *by_row: Any) -> jax.Array:
        size = len(by_row[0]) // parts
        cuts = (jax.tree.map(lambda x, at=part * size: x[at : at + size], by_row) for part in range(parts))
        return jnp.concatenate([block(weights, *cut) for cut in cuts])

    return run if parts > 1 else block


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _put(x: jax.Array, value: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)
