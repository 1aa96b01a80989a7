"""Runs the tick table: a model's loss and gradients, on one stage or many, as one XLA program.

Every model takes this path. One with no stack is only an exit, and one with no pipeline has a tick for each microbatch.
No stage ever branches on its own number. Work that only some ticks have, such as the exit, branches on the tick.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.layout.schedule import IDLE, Schedule
from spmdplan.model.loss import Weighted
from spmdplan.model.objective import Objective
from spmdplan.model.parts import Aux, Stream
from spmdplan.model.tree import Weights
from spmdplan.passes.loops import loop
from spmdplan.runtime.cotangent import Cotangent
from spmdplan.runtime.ends import Ends
from spmdplan.runtime.gradients import GradientSums
from spmdplan.runtime.layers import Layers, Ring
from spmdplan.runtime.replicas import Replicas
from spmdplan.runtime.stream import StreamLayout
from spmdplan.runtime.ticks import Tick, ticks_of

GATE = "runs_in_"  # starts the name of a `cond`, which says in how many of its loop's ticks it is taken


class StackCarry(NamedTuple):
    """What one stack keeps from tick to tick."""

    ahead: Stream  # on each stage, the last result of the stage before
    back: Stream  # each stage's last input gradient, on its way to the one before
    ring: Ring
    sums: Weights
    aux_sums: list[Aux]


class EndsCarry(NamedTuple):
    """What the entry and the exit keep from tick to tick."""

    waiting: Stream  # the exit's gradients that the last stage has yet to take
    sums: Weights
    loss: Weighted
    aux: Any  # with the microbatches first
    carried: Weights  # each microbatch takes the state that the one before left


class Carry(NamedTuple):
    stacks: list[StackCarry]
    ends: EndsCarry


class Totals(NamedTuple):
    """The results of all the ticks. The first three are not yet summed over the replicas."""

    loss: Weighted
    sums: Weights
    exit_aux: Any  # with the microbatches first
    block_aux: list[list[Aux]]
    updated: Weights


class Pipeline:
    def __init__(
        self, objective: Objective, replicas: Replicas, held: Weights, batches: Any, cotangent: Cotangent
    ) -> None:
        self._objective, self._replicas, self._mode = objective, replicas, replicas.mode
        self._sums = GradientSums(replicas)
        self._ends = Ends(objective, replicas, held, batches, cotangent)
        self._stream_shapes = jax.eval_shape(self._ends.enter, 0)
        self._stream = StreamLayout(replicas, self._stream_shapes)
        count = max(len(objective.stacks), 1)
        self._schedules = [Schedule.of(replicas.layout.strategy, index, count) for index in range(count)]
        self._stacks = [
            Layers(stack, schedule, replicas, self._stream, held, batches)
            for stack, schedule in zip(objective.stacks, self._schedules)
        ]
        has_side_loss = any(layers.has_side_loss for layers in self._stacks)
        self._side_cotangent = (
            cotangent.of_side_loss(self._ends.whole_weight(self._stream_shapes)) if has_side_loss else None
        )

    def run(self, carried: Weights) -> Totals:
        carry, table = self._start(carried), [ticks_of(schedule) for schedule in self._schedules]
        last = self._schedules[-1]
        turn, end = last.first_backward_tick, last.first_forward_tick + last.ticks_each_way
        phases = [
            (slice(0, turn), [self._forward]),
            (slice(turn, end), [self._forward, self._backward]),
            (slice(end, last.ticks), [self._backward]),
        ]
        for ticks, halves in phases:
            if ticks.start < ticks.stop:
                phase = jax.tree.map(lambda column, ticks=ticks: column[ticks], table)
                carry, _ = loop(partial(_run_halves, halves, phase), carry, phase, eager=self._mode.eager)

        sums, block_aux = dict(carry.ends.sums), []
        for layers, own in zip(self._stacks, carry.stacks):
            sums |= layers.as_stacks(own.sums)
            block_aux.append(layers.mean_aux(own.aux_sums))
        updated = {path: carry.ends.carried[path] for path in self._objective.updated}
        return Totals(carry.ends.loss, sums, carry.ends.aux, block_aux, updated)

    def _start(self, carried: Weights) -> Carry:
        sums, idle = self._sums.zeros(), self._stream.zeros()
        waiting = self._stream.empty_queue(self._schedules[-1].waiting_slots)
        stacks = [StackCarry(idle, idle, own.empty_ring(), own.by_stage(sums), own.zero_aux()) for own in self._stacks]
        outer_sums = {path: x for path, x in sums.items() if path not in self._objective.stacked}
        aux = None
        if self._replicas.layout.exit_gives_aux:
            shapes = jax.eval_shape(self._ends.exit, self._stream_shapes, carried, 0)[2].aux
            aux = jax.tree.map(lambda x: jnp.zeros((self._schedules[-1].microbatches, *x.shape), x.dtype), shapes)
        return Carry(stacks, EndsCarry(waiting, outer_sums, self._replicas.zero_loss(), aux, carried))

    # Each half of a tick takes the tick's row of every stack's table, and all the rows of the phase.

    def _forward(self, carry: Carry, ticks: list[Tick], phase: list[Tick]) -> Carry:
        """The entry, each stack in turn, and then the exit."""
        stacks, results = list(carry.stacks), list[Stream]()

        def enter(index: int, x: Stream) -> Stream:
            if index == 0:
                given = self._stream.ready_to_cross(self._ends.enter(ticks[0].enters))
            else:  # In a pipeline, what left the stack before in the last tick has come round to the first stage.
                given = carry.stacks[index - 1].ahead if self._stream.stages else results[-1]
            return self._stream.feed(x, 0, given)

        for index, (layers, own, tick, rows) in enumerate(zip(self._stacks, carry.stacks, ticks, phase)):
            x = self._when(rows.enters, tick.enters, partial(enter, index), own.ahead)
            run = partial(layers.forward, tick.forward)
            y, ring, aux_sums = self._when(rows.runs_forward, tick.runs_forward, run, x, own.ring, own.aux_sums)
            stacks[index] = own._replace(ring=ring, aux_sums=aux_sums)
            results.append(y)

        leave = partial(self._leave, results[-1] if results else None, ticks[-1].leaves)
        ends = self._when(phase[-1].leaves, ticks[-1].leaves, leave, carry.ends)

        # A result is sent at once, and a gradient in the next tick, so each has the other half's work to hide under.
        for index, (y, tick, rows) in enumerate(zip(results, ticks, phase)):
            sent = self._when(rows.runs_forward, tick.runs_forward, partial(self._stream.shift, by=1), y)
            stacks[index] = stacks[index]._replace(ahead=sent)
        return Carry(stacks, ends)

    def _leave(self, y: Stream, microbatch: jax.Array, ends: EndsCarry) -> EndsCarry:
        loss, (gradients, dy), (aux, updated) = self._ends.exit(self._stream.fetch(y, -1), ends.carried, microbatch)
        return EndsCarry(
            waiting=self._stream.put(ends.waiting, microbatch, dy),
            sums=self._sums.add(ends.sums, gradients),
            loss=jax.tree.map(jnp.add, ends.loss, loss),
            aux=None if ends.aux is None else jax.tree.map(lambda kept, x: kept.at[microbatch].set(x), ends.aux, aux),
            carried=ends.carried | updated,
        )

    def _backward(self, carry: Carry, ticks: list[Tick], phase: list[Tick]) -> Carry:
        """Each stack from the last to the first, and then the entry."""
        if not self._stacks:
            return carry
        stacks, ends = list(carry.stacks), carry.ends
        for index, layers in reversed(list(enumerate(self._stacks))):
            tick, rows = ticks[index], phase[index]
            # In a pipeline, the next stack's gradient is that of the last tick. On one stage, it has just been made.
            dy = self._incoming_gradient(carry.stacks if self._stream.stages else stacks, ends, index, tick, rows)
            sums = stacks[index].sums
            if self._replicas.layout.strategy.is_one_pass:
                dy, ends, sums = self._after_exit(dy, ends, sums)
            run = partial(layers.backward, tick.backward, stacks[index].ring, self._side_cotangent)
            dx, sums = self._when(rows.runs_backward, tick.runs_backward, run, dy, sums)
            ring = stacks[index].ring if self._stream.stages else layers.empty_ring()
            stacks[index] = stacks[index]._replace(back=dx, ring=ring, sums=sums)

        def finish(sums: Weights) -> Weights:
            gradients = self._ends.entry_gradients(self._stream.fetch(stacks[0].back, 0), ticks[0].finishes)
            return self._sums.add(sums, gradients)

        return Carry(stacks, ends._replace(sums=self._when(phase[0].finishes, ticks[0].finishes, finish, ends.sums)))

    def _incoming_gradient(
        self, stacks: list[StackCarry], ends: EndsCarry, index: int, tick: Tick, rows: Tick
    ) -> Stream:
        """Each stage takes the gradient of the stage after it. The last takes the exit's, or the next stack's."""
        stream, dy, is_last = self._stream, stacks[index].back, index == len(stacks) - 1

        def from_next_stack(dy: Stream) -> Stream:  # put on the first stage, from which it goes round to the last
            return stream.feed(dy, 0, stacks[index + 1].back)

        def from_exit(dy: Stream) -> Stream:
            return stream.feed(dy, -1, stream.take(ends.waiting, tick.returns))

        if not is_last:
            dy = self._when(rows.returns, tick.returns, from_next_stack, dy)
        dy = self._when(rows.runs_backward, tick.runs_backward, partial(stream.shift, by=-1), dy)
        return self._when(rows.returns, tick.returns, from_exit, dy) if is_last else dy

    def _after_exit(self, dy: Stream, ends: EndsCarry, sums: Weights) -> tuple[Stream, EndsCarry, Weights]:
        """Makes a stack's gradient sums anew, so that they and the exit's working memory are never held at once."""
        dy, outer_sums, zero = jax.lax.optimization_barrier((dy, ends.sums, jnp.float32(0)))
        sums = {path: self._mode.pin(jnp.full(x.shape, zero), self._sums.spec(path)) for path, x in sums.items()}
        return dy, ends._replace(sums=outer_sums), sums

    def _when(self, column: np.ndarray, entry: jax.Array, change: Callable[..., Any], *values: Any) -> Any:
        """Changes the values unless this tick's entry is IDLE. Only a phase that has both cases needs a `cond`."""

        def unchanged(*values: Any) -> Any:
            return values[0] if len(values) == 1 else values

        if (column == IDLE).all() or (self._mode.eager and entry == IDLE):
            return unchanged(*values)
        if (column != IDLE).all() or self._mode.eager:
            return change(*values)
        with jax.named_scope(f"{GATE}{(column != IDLE).sum()}_of_{len(column)}"):
            return jax.lax.cond(entry != IDLE, change, unchanged, *values)


def _run_halves(
    halves: list[Callable[..., Carry]], phase: list[Tick], carry: Carry, ticks: list[Tick]
) -> tuple[Carry, None]:
    for half in halves:
        carry = half(carry, ticks, phase)
    return carry, None
