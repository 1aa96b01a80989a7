"""How the stream is split inside a stage, and how it passes from one stage to another.

With a pipeline, whatever differs by stage has the stages as its first dimension. With one stage there is no such
dimension, and nothing moves.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.rules import Spec, wire_spec
from spmdplan.model.parts import Stream
from spmdplan.runtime.replicas import Replicas


class StreamLayout:
    def __init__(self, replicas: Replicas, shapes: Stream) -> None:
        """`shapes` are those of one microbatch's stream, with the replicas first."""
        self._mode, self._count, self._shapes = replicas.mode, replicas.layout.strategy.pp, shapes
        self.stage_spec: Spec = (("pp",),) if self._count > 1 else ()
        own = [replicas.inner.rules.spec(names) for names in replicas.layout.stream_dimensions]
        self._inside = [replicas.spec + spec for spec in own]
        crossing = [wire_spec(spec, self._mode.mesh.shape) for spec in own] if self._count > 1 else own
        self._between = [replicas.spec + spec for spec in crossing]

    @property
    def on_all_stages(self) -> Stream:
        """The shapes of a stream for each stage."""
        first = (self._count,) if self._count > 1 else ()
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(first + x.shape, x.dtype), self._shapes)

    def zeros(self) -> Stream:
        return self.pin_between(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.on_all_stages))

    def pin_inside(self, stream: Stream) -> Stream:
        return self._pin(stream, self.stage_spec, self._inside)

    def pin_between(self, stream: Stream) -> Stream:
        return self._pin(stream, self.stage_spec, self._between)

    def ready_to_cross(self, shared: Stream) -> Stream:
        """It is first pinned as it was made, or the new split would spread back into the work that made it."""
        return self._pin(self._pin(shared, (), self._inside), (), self._between)

    def shift(self, stream: Stream, by: int) -> Stream:
        """Moves each stage's stream to its neighbour. That of the stage at the end goes round to the other end."""
        pairs = [(stage, (stage + by) % self._count) for stage in range(self._count)]

        def moved(x: jax.Array, between: Spec) -> jax.Array:
            spec = self.stage_spec + between
            [result] = self._mode.per_device(lambda x: [jax.lax.ppermute(x, "pp", pairs)], [(x, spec)], [spec])
            return self._mode.unpad(result, x.shape, spec)

        return _each_leaf(moved, stream, self._between) if self._count > 1 else stream

    def feed(self, stream: Stream, stage: int, given: Stream) -> Stream:
        """Replaces one stage's stream."""
        if self._count == 1:
            return given
        return self.pin_between(jax.tree.map(lambda x, new: jnp.where(self._is(stage, x), new, x), stream, given))

    def fetch(self, stream: Stream, stage: int) -> Stream:
        """One stage's stream, shared by all."""
        if self._count > 1:
            stream = jax.tree.map(lambda x: jax.lax.reduce_sum(jnp.where(self._is(stage, x), x, 0), (0,)), stream)
            stream = self._pin(stream, (), self._between)
        return self._pin(stream, (), self._inside)

    # A queue holds the exit's gradients until the last stage takes them.

    def empty_queue(self, slots: int) -> Stream:
        zeros = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), self._shapes)
        return self._pin(zeros, ((),), self._between)

    def put(self, queue: Stream, microbatch: jax.Array, shared: Stream) -> Stream:
        def put(slots: jax.Array, x: jax.Array) -> jax.Array:
            return slots.at[microbatch % len(slots)].set(x)

        return self._pin(jax.tree.map(put, queue, self.ready_to_cross(shared)), ((),), self._between)

    def take(self, queue: Stream, microbatch: jax.Array) -> Stream:
        return jax.tree.map(lambda slots: slots[microbatch % len(slots)], queue)

    def _pin(self, stream: Stream, first: Spec, specs: list[Spec]) -> Stream:
        return _each_leaf(lambda x, spec: self._mode.pin(x, first + spec), stream, specs)

    def _is(self, stage: int, like: jax.Array) -> jax.Array:
        return (jnp.arange(self._count) == stage % self._count).reshape(self._count, *[1] * (like.ndim - 1))


def _each_leaf(function: Callable[[jax.Array, Spec], Any], stream: Stream, specs: list[Spec]) -> Stream:
    leaves, structure = jax.tree.flatten(stream)
    return jax.tree.unflatten(structure, map(function, leaves, specs))
