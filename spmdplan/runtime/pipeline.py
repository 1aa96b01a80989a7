"""Runs the tick table: the gradient of a staged model, on one stage or many, as one XLA program.

No stage ever branches on its own number. The embedding and the head belong to all stages, which share their
work, and they run only in the ticks where the table has a microbatch enter or leave.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.layout.rules import wire_spec
from spmdplan.layout.schedule import IDLE, Half, Schedule
from spmdplan.model.keys import embedding_keys
from spmdplan.model.loss import Weighted
from spmdplan.model.objective import Objective, Weights
from spmdplan.model.stages import loop
from spmdplan.runtime.cotangent import Cotangent
from spmdplan.runtime.gradients import GradientSums
from spmdplan.runtime.layers import Layers, Ring, Unit
from spmdplan.runtime.replicas import Replicas
from spmdplan.runtime.weights import fetched

GATE = "runs_in_"  # starts the name of a `cond`, which says in how many of its loop's ticks it is taken


class Carry(NamedTuple):
    ahead: jax.Array  # the last result of the stage before
    back: jax.Array  # each stage's last input gradient, on its way to the one before
    waiting: jax.Array  # the head's gradients that the last stage has yet to take
    ring: Ring
    layer_sums: Weights
    outer_sums: Weights
    loss: Weighted


class Tick(NamedTuple):
    """The table, or one row of it. The last four are microbatches, or IDLE."""

    forward: Unit
    backward: Unit
    enters: Any  # through the embedding
    leaves: Any  # through the head
    returns: Any  # from the head, into the last stage's backward pass
    finishes: Any  # through the embedding's backward pass


def ticks_of(schedule: Schedule) -> Tick:
    def unit(half: Half) -> Any:
        columns = (half.microbatch, half.chunk, half.slot)
        return Unit._make((column if schedule.stages > 1 else column[:, 0]).astype(np.int32) for column in columns)

    def at_edge(half: Half, end: int) -> np.ndarray:
        return np.where(half.chunk[:, end] == end % schedule.chunks, half.microbatch[:, end], IDLE).astype(np.int32)

    forward, backward = schedule.halves
    edges = at_edge(forward, 0), at_edge(forward, -1), at_edge(backward, -1), at_edge(backward, 0)
    return Tick(unit(forward), unit(backward), *edges)


class Pipeline:
    def __init__(self, objective: Objective, replicas: Replicas, held: Weights, batches: Any, seed: Cotangent) -> None:
        self._objective, self._replicas, self._batches, self._seed = objective, replicas, batches, seed
        self._mode, self._routes, self._sums = replicas.mode, replicas.layout.routes, GradientSums(replicas)
        self._schedule = Schedule.of(replicas.layout.strategy)
        self._outer = {path: x for path, x in held.items() if path not in objective.stacked}
        self._stream = jax.eval_shape(self._embed, 0)
        self._layers = Layers(objective, replicas, held, batches, self._stream)
        own = self._layers.stream_spec[len(replicas.spec) :]
        self._wire = replicas.spec + (wire_spec(own, self._mode.mesh.shape) if self._layers.stack else own)

    def run(self, sums: Weights) -> tuple[Weighted, Weights]:
        """Adds every microbatch's gradients to the sums."""
        schedule, layers = self._schedule, self._layers
        specs = {path: self._sums.spec(path) for path in self._objective.stacked if path in sums}
        idle = self._pin_wire(jnp.zeros(layers.stream.shape, layers.stream.dtype))
        waiting = jnp.zeros((schedule.waiting_slots, *self._stream.shape), self._stream.dtype)
        carry = Carry(
            ahead=idle,
            back=idle,
            waiting=self._mode.pin(waiting, ((), *self._wire)),
            ring=layers.empty_ring(),
            layer_sums={path: layers.by_stage(sums[path], spec) for path, spec in specs.items()},
            outer_sums={path: sums[path] for path in self._outer if path in sums},
            loss=self._replicas.zero_loss(),
        )
        ticks = ticks_of(schedule)
        turn, end = schedule.first_backward_tick, schedule.ticks_each_way
        phases = [
            (0, turn, [self._forward]),
            (turn, end, [self._forward, self._backward]),
            (end, schedule.ticks, [self._backward]),
        ]
        for start, stop, halves in phases:
            if start < stop:
                phase = jax.tree.map(lambda column, rows=slice(start, stop): column[rows], ticks)
                carry, _ = loop(partial(_run_halves, halves, phase), carry, phase, eager=self._mode.eager)
        layer_sums = {path: layers.as_stack(carry.layer_sums[path], spec) for path, spec in specs.items()}
        return carry.loss, carry.outer_sums | layer_sums

    def _forward(self, carry: Carry, tick: Tick, phase: Tick) -> Carry:
        def enter(x: jax.Array) -> jax.Array:
            return self._feed(x, 0, self._onto_wire(self._embed(tick.enters)))

        x = self._when(phase.enters, tick.enters, enter, carry.ahead)
        y, ring = self._layers.forward(x, carry.ring, tick.forward)
        y = self._pin_wire(y)

        def leave(ends: tuple[jax.Array, Weights, Weighted]) -> tuple[jax.Array, Weights, Weighted]:
            waiting, sums, total = ends
            loss, (gradients, dy) = self._head(self._fetch(y, -1), tick.leaves)
            waiting = waiting.at[tick.leaves % len(waiting)].set(self._onto_wire(dy))
            waiting = self._mode.pin(waiting, ((), *self._wire))
            return waiting, self._sums.add(sums, gradients), jax.tree.map(jnp.add, total, loss)

        waiting, sums, loss = self._when(
            phase.leaves, tick.leaves, leave, (carry.waiting, carry.outer_sums, carry.loss)
        )
        # A result is sent at once, and a gradient in the next tick, so each has the other half's work to hide under.
        return carry._replace(ahead=self._shift(y, 1), waiting=waiting, ring=ring, outer_sums=sums, loss=loss)

    def _backward(self, carry: Carry, tick: Tick, phase: Tick) -> Carry:
        def turn(dy: jax.Array) -> jax.Array:
            return self._feed(dy, -1, carry.waiting[tick.returns % len(carry.waiting)])

        dy = self._when(phase.returns, tick.returns, turn, self._shift(carry.back, -1))
        if self._replicas.layout.strategy.is_one_pass:
            dy, carry = self._after_head(dy, carry)
        dx, layer_sums = self._layers.backward(dy, carry.ring, carry.layer_sums, tick.backward)
        dx = self._pin_wire(dx)

        def finish(sums: Weights) -> Weights:
            return self._sums.add(sums, self._embed_backward(self._fetch(dx, 0), tick.finishes))

        outer_sums = self._when(phase.finishes, tick.finishes, finish, carry.outer_sums)
        ring = carry.ring if self._layers.stack else self._layers.empty_ring()
        return carry._replace(back=dx, ring=ring, layer_sums=layer_sums, outer_sums=outer_sums)

    def _after_head(self, dy: jax.Array, carry: Carry) -> tuple[jax.Array, Carry]:
        """Keeps the head's working memory and the layers' gradients from being held at once."""
        dy, outer_sums, zero = jax.lax.optimization_barrier((dy, carry.outer_sums, jnp.float32(0)))
        sums = {
            path: self._mode.pin(jnp.full(x.shape, zero), self._sums.spec(path)) for path, x in carry.layer_sums.items()
        }
        return dy, carry._replace(layer_sums=sums, outer_sums=outer_sums)

    def _when(self, column: np.ndarray, microbatch: jax.Array, change: Callable[[Any], Any], value: Any) -> Any:
        """Applies a change unless the microbatch is IDLE. Only a phase that has both cases needs a `cond`."""
        if (column == IDLE).all() or (self._mode.eager and microbatch == IDLE):
            return value
        if (column != IDLE).all() or self._mode.eager:
            return change(value)
        with jax.named_scope(f"{GATE}{(column != IDLE).sum()}_of_{len(column)}"):
            return jax.lax.cond(microbatch != IDLE, change, lambda value: value, value)

    # The ends of the model. Each sees only the weights that it reads, so it gathers and reduces no others.

    def _inputs(self, paths: tuple[str, ...], microbatch: jax.Array) -> tuple[Weights, Any, jax.Array]:
        weights = fetched({path: self._outer[path] for path in paths}, self._routes, self._mode)
        batch, keys = jax.tree.map(lambda x: x[microbatch], self._batches)
        return weights, batch, keys

    def _embed_own(self, weights: Weights, batch: Any, keys: jax.Array) -> jax.Array:
        return self._objective.embed(weights, batch, embedding_keys(keys))

    def _embed(self, microbatch: jax.Array) -> jax.Array:
        return self._replicas.map(self._embed_own)(*self._inputs(self._replicas.layout.embed_reads, microbatch))

    def _embed_backward(self, dx: jax.Array, microbatch: jax.Array) -> Weights:
        def backward(weights: Weights, batch: Any, keys: jax.Array, dx: jax.Array) -> Weights:
            return jax.vjp(lambda weights: self._embed_own(weights, batch, keys), weights)[1](dx)[0]

        return self._replicas.map(backward)(*self._inputs(self._replicas.layout.embed_reads, microbatch), dx)

    def _head(self, y: jax.Array, microbatch: jax.Array) -> tuple[Weighted, tuple[Weights, jax.Array]]:
        def both_ways(weights: Weights, y: jax.Array, batch: Any) -> Any:
            return self._seed.differentiate(lambda weights, y: self._objective.head(weights, y, batch), weights, y)[:2]

        weights, batch, _ = self._inputs(self._replicas.layout.head_reads, microbatch)
        return self._replicas.map(both_ways)(weights, y, batch)

    # What crosses pp. With one stage, nothing does.

    def _pin_wire(self, x: jax.Array) -> jax.Array:
        return self._mode.pin(x, self._layers.stack + self._wire)

    def _onto_wire(self, x: jax.Array) -> jax.Array:
        """Pinned first as it was made, or the wire's split would spread back into the work that made it."""
        return self._mode.pin(self._mode.pin(x, self._layers.stream_spec), self._wire)

    def _is_stage(self, stage: int) -> jax.Array:
        stages = self._schedule.stages
        return (jnp.arange(stages) == stage % stages).reshape(stages, *[1] * self._stream.ndim)

    def _shift(self, x: jax.Array, by: int) -> jax.Array:
        """Each stage's value moves to its neighbour. The last stage's goes round, to start the next chunk."""
        if not self._layers.stack:
            return x
        stages = self._schedule.stages
        pairs = [(stage, (stage + by) % stages) for stage in range(stages)]
        spec = self._layers.stack + self._wire
        [moved] = self._mode.per_device(lambda x: [jax.lax.ppermute(x, "pp", pairs)], [(x, spec)], [spec])
        return self._mode.unpad(moved, x.shape, spec)

    def _feed(self, x: jax.Array, stage: int, value: jax.Array) -> jax.Array:
        return self._pin_wire(jnp.where(self._is_stage(stage), value, x)) if self._layers.stack else value

    def _fetch(self, x: jax.Array, stage: int) -> jax.Array:
        """One stage's value, on all of them."""
        if self._layers.stack:
            x = self._mode.pin(jax.lax.reduce_sum(jnp.where(self._is_stage(stage), x, 0), (0,)), self._wire)
        return self._mode.pin(x, self._layers.stream_spec)


def _run_halves(halves: list[Callable[..., Carry]], phase: Tick, carry: Carry, tick: Tick) -> tuple[Carry, None]:
    for half in halves:
        carry = half(carry, tick, phase)
    return carry, None
