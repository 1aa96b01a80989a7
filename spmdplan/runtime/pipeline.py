"""Runs the tick table: a model's loss and gradients, on one stage or many, as one XLA program.

Every jitted step takes this path. A model with no stack is only an exit, and with no pipeline a tick is a
microbatch. No stage ever branches on its own number. Work that only some ticks have branches on the tick.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.remat_layers import remat_places
from spmdplan.layout.schedule import Schedule
from spmdplan.model.loss import Weighted
from spmdplan.model.objective import Objective
from spmdplan.model.parts import Aux, Stream
from spmdplan.model.tree import Weights
from spmdplan.passes.loops import loop
from spmdplan.runtime.cotangent import Cotangent
from spmdplan.runtime.ends import Ends
from spmdplan.runtime.gradients import GradientSums
from spmdplan.runtime.layers import Layers
from spmdplan.runtime.replicas import Microbatches, Replicas
from spmdplan.runtime.rings import Ring
from spmdplan.runtime.stream import StreamLayout
from spmdplan.runtime.ticks import Tick, ticks_of, with_events


class StackCarry(NamedTuple):
    """What one stack keeps from tick to tick."""

    incoming: Stream  # on each stage, the last result of the stage before
    outgoing_gradient: Stream  # each stage's last input gradient, on its way to the stage before
    rings: list[Ring]  # the residuals that wait for their backward pass
    gradient_sums: Weights
    aux_sums: list[Aux]


class EndsCarry(NamedTuple):
    """What the entry and the exit keep from tick to tick."""

    waiting: Stream  # the exit's gradients that the last stage has yet to take
    gradient_sums: Weights
    loss: Weighted
    aux: Any  # with the microbatches first
    carried: Weights  # each microbatch takes the state that the one before left


class Carry(NamedTuple):
    stacks: list[StackCarry]
    ends: EndsCarry


class Totals(NamedTuple):
    """The results of all the ticks."""

    loss: Weighted  # of each replica
    gradient_sums: Weights  # before the sums that wait for the end of the step
    exit_aux: Any  # of each microbatch and replica
    block_aux: list[list[Aux]]  # of the whole batch
    updated: Weights


class Pipeline:
    def __init__(
        self, objective: Objective, replicas: Replicas, held: Weights, batches: Microbatches, cotangent: Cotangent
    ) -> None:
        self._objective, self._replicas, self._mode = objective, replicas, replicas.mode
        self._strategy, self._sums = replicas.layout.strategy, GradientSums(replicas)
        self._ends = Ends(objective, replicas, held, batches, cotangent)
        self._stream_shapes = jax.eval_shape(self._ends.enter, 0)
        self._stream = StreamLayout(replicas, self._stream_shapes)
        count = max(len(objective.stacks), 1)  # with no stack, the exit still needs a table
        self._schedules = [Schedule.of(self._strategy, index, count) for index in range(count)]
        following = remat_places(self._strategy, objective.stacks)
        self._stacks = [
            Layers(stack, schedule, replicas, self._stream, held, batches, places)
            for stack, schedule, places in zip(objective.stacks, self._schedules, following)
        ]
        self._side_cotangent = None
        if any(layers.has_side_loss for layers in self._stacks):
            self._side_cotangent = cotangent.of_side_loss(self._ends.whole_weight(self._stream_shapes))

    def run(self, carried: Weights) -> Totals:
        """The pipeline fills, runs both ways, and drains. Each of the three is one loop."""
        last = self._schedules[-1]
        backward_starts, forward_ends = last.first_backward_tick, last.first_forward_tick + last.ticks_each_way
        carry = self._first_carry(carried)
        carry = self._loop(carry, slice(0, backward_starts), self._forward)
        carry = self._loop(
            carry, slice(backward_starts, forward_ends), self._forward, partial(self._backward, is_steady=True)
        )
        carry = self._loop(carry, slice(forward_ends, last.ticks), self._backward)

        gradient_sums, block_aux = dict(carry.ends.gradient_sums), []
        for layers, kept in zip(self._stacks, carry.stacks):
            gradient_sums |= layers.as_stacks(kept.gradient_sums)
            block_aux.append(layers.mean_aux(kept.aux_sums))
        updated = {path: carry.ends.carried[path] for path in self._objective.updated}
        return Totals(carry.ends.loss, gradient_sums, carry.ends.aux, block_aux, updated)

    def _first_carry(self, carried: Weights) -> Carry:
        sums, idle = self._sums.zeros(), self._stream.zeros()
        waiting = self._stream.empty_queue(self._schedules[-1].waiting_slots)
        stacks = [
            StackCarry(idle, idle, layers.empty_rings(), layers.by_stage(sums), layers.zero_aux())
            for layers in self._stacks
        ]
        unstacked_sums = {path: x for path, x in sums.items() if path not in self._objective.stacked}
        aux = None
        if self._replicas.layout.exit_gives_aux:
            _, _, shapes = jax.eval_shape(self._ends.exit, self._stream_shapes, carried, 0)
            aux = jax.tree.map(lambda x: jnp.zeros((self._strategy.microbatches, *x.shape), x.dtype), shapes.aux)
        return Carry(stacks, EndsCarry(waiting, unstacked_sums, self._replicas.zero_loss(), aux, carried))

    def _loop(self, carry: Carry, span: slice, *halves: Callable[[Carry, list[Tick]], Carry]) -> Carry:
        """Runs a span of ticks. Each half of a tick is given that tick's row from the table of every stack."""
        if span.start >= span.stop:
            return carry
        tables = jax.tree.map(lambda column: column[span], [ticks_of(schedule) for schedule in self._schedules])

        def tick(carry: Carry, rows: list[Tick]) -> tuple[Carry, None]:
            by_stack = [with_events(row, table, self._mode.eager) for row, table in zip(rows, tables)]
            for half in halves:
                carry = half(carry, by_stack)
            return carry, None

        return loop(tick, carry, tables, eager=self._mode.eager)[0]

    def _forward(self, carry: Carry, by_stack: list[Tick]) -> Carry:
        """The entry, each stack in turn, and then the exit. A stack that has no work in this tick passes `x` on."""
        stacks, results = list(carry.stacks), list[Stream]()

        def enter(index: int, x: Stream) -> Stream:
            if index == 0:
                given = self._stream.ready_to_cross(self._ends.enter(by_stack[0].enters.microbatch))
            elif self._strategy.pp > 1:  # What left the stack before in the last tick has come round to stage 0.
                given = carry.stacks[index - 1].incoming
            else:
                given = results[-1]
            return self._stream.feed(x, 0, given)

        for index, (layers, kept, tick) in enumerate(zip(self._stacks, carry.stacks, by_stack)):
            x = tick.enters.apply(partial(enter, index), kept.incoming)
            y, rings, aux_sums = tick.runs_forward.apply(
                partial(layers.forward, tick.forward), x, kept.rings, kept.aux_sums
            )
            stacks[index] = kept._replace(rings=rings, aux_sums=aux_sums)
            results.append(y)

        leaves = by_stack[-1].leaves
        ends = leaves.apply(partial(self._exit, results[-1] if results else None, leaves.microbatch), carry.ends)

        # A result is sent at once, and a gradient in the next tick, so each has the other half's work to hide under.
        for index, (y, tick) in enumerate(zip(results, by_stack)):
            stacks[index] = stacks[index]._replace(
                incoming=tick.runs_forward.apply(partial(self._stream.shift, by=1), y)
            )
        return Carry(stacks, ends)

    def _exit(self, y: Stream, microbatch: jax.Array, ends: EndsCarry) -> EndsCarry:
        loss, (gradients, dy), (aux, updated) = self._ends.exit(self._stream.fetch(y, -1), ends.carried, microbatch)
        return EndsCarry(
            waiting=self._stream.put(ends.waiting, microbatch, dy),
            gradient_sums=self._sums.add(ends.gradient_sums, gradients),
            loss=jax.tree.map(jnp.add, ends.loss, loss),
            aux=None if ends.aux is None else jax.tree.map(lambda kept, x: kept.at[microbatch].set(x), ends.aux, aux),
            carried=ends.carried | updated,
        )

    def _backward(self, carry: Carry, by_stack: list[Tick], is_steady: bool = False) -> Carry:
        """Each stack from the last to the first, and then the entry. In a steady tick, no stage has yet finished."""
        if not self._stacks:
            return carry
        stacks, ends, is_pipelined = list(carry.stacks), carry.ends, self._strategy.pp > 1
        for index, layers in reversed(list(enumerate(self._stacks))):
            tick, rings, sums = by_stack[index], stacks[index].rings, stacks[index].gradient_sums
            # In a pipeline, the next stack's gradient is that of the last tick. On one stage, it has just been made.
            dy = self._incoming_gradient(carry.stacks if is_pipelined else stacks, ends, index, tick)
            if self._strategy.is_one_pass:
                dy, ends, sums = self._after_exit(dy, ends, sums)
            dx, sums = tick.runs_backward.apply(
                partial(layers.backward, tick.backward, rings, self._side_cotangent, is_steady), dy, sums
            )
            if is_steady and layers.added_in_matmuls:
                own = {path: sums[path] for path in layers.added_in_matmuls}
                sums = sums | tick.starts_backward.apply(partial(layers.cleared_where_idle, tick.backward), own)
            # One stage has now used all its residuals, so it carries none into the next tick.
            stacks[index] = stacks[index]._replace(
                outgoing_gradient=dx, rings=rings if is_pipelined else layers.empty_rings(), gradient_sums=sums
            )

        def through_entry(sums: Weights) -> Weights:
            dx = self._stream.fetch(stacks[0].outgoing_gradient, 0)
            return self._sums.add(sums, self._ends.entry_gradients(dx, by_stack[0].finishes.microbatch))

        return Carry(stacks, ends._replace(gradient_sums=by_stack[0].finishes.apply(through_entry, ends.gradient_sums)))

    def _incoming_gradient(self, stacks: list[StackCarry], ends: EndsCarry, index: int, tick: Tick) -> Stream:
        """Each stage takes the gradient of the stage after it. The last takes the exit's, or the next stack's."""
        stream, dy, is_last = self._stream, stacks[index].outgoing_gradient, index == len(stacks) - 1

        def from_next_stack(dy: Stream) -> Stream:  # put on the first stage, from which it goes round to the last
            return stream.feed(dy, 0, stacks[index + 1].outgoing_gradient)

        def from_exit(dy: Stream) -> Stream:
            return stream.feed(dy, -1, stream.take(ends.waiting, tick.returns.microbatch))

        if not is_last:
            dy = tick.returns.apply(from_next_stack, dy)
        dy = tick.runs_backward.apply(partial(stream.shift, by=-1), dy)
        return tick.returns.apply(from_exit, dy) if is_last else dy

    def _after_exit(self, dy: Stream, ends: EndsCarry, sums: Weights) -> tuple[Stream, EndsCarry, Weights]:
        """Makes a stack's gradient sums anew, so that they and the exit's working memory are never held at once.

        They are filled with a zero that comes out of a barrier, so the compiler cannot make them any earlier.
        """
        dy, exit_sums, zero = jax.lax.optimization_barrier((dy, ends.gradient_sums, jnp.float32(0)))
        sums = {path: self._mode.pin(jnp.full(x.shape, zero), self._sums.spec(path)) for path, x in sums.items()}
        return dy, ends._replace(gradient_sums=exit_sums), sums
