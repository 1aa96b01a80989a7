"""Passes over arrays that wait in the host's memory. Each device takes its own piece, a slice at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.host_memory import slice_rows, to_device, to_host
from spmdplan.layout.mesh import partition_spec
from spmdplan.layout.rules import Shape, Spec
from spmdplan.ops.modes import Sharded, shard_offset
from spmdplan.passes.streaming import Pass

Arrays = list[jax.Array]


def in_slices(mode: Sharded, stream: Pass, shape: Shape, spec: Spec) -> Arrays:
    """Carries out a pass. Its far arrays are padded, as they are stored. `shape` is theirs without the padding."""
    far = list({id(x): x for x in (*stream.replaced, *stream.far)}.values())
    read = [[id(own) for own in far].index(id(x)) for x in stream.far]
    near_specs = [tuple(axes * (side == full) for axes, side, full in zip(spec, x.shape, shape)) for x in stream.near]
    near = [mode.pad(x, own) for x, own in zip(stream.near, near_specs)]
    written = len(stream.replaced)

    def local(far: Arrays, near: Arrays) -> Arrays:
        piece = far[0].shape

        def of_slice(start: Any, rows: int, fetched: Arrays) -> Arrays:
            own = [_take(x, start, rows) if x.shape[:1] == piece[:1] else x for x in near]
            own = [jnp.broadcast_to(x, (rows, *piece[1:])) if x.ndim else x for x in own]
            return [_zero_padding(x, start, piece, shape, spec) for x in stream.function(*fetched, *own)]

        whole = [jnp.zeros(piece, dtype) for dtype in stream.whole_dtypes]
        return _over_slices(of_slice, far, read, written, whole)

    own = partition_spec(spec)
    specs = [own] * len(far), list(map(partition_spec, near_specs))
    mapped = jax.shard_map(local, mesh=mode.mesh, in_specs=specs, out_specs=own, check_vma=False)
    results = (jax.jit(mapped) if mode.eager else mapped)(far, near)
    return [*results[:written], *(mode.unpad(x, shape, spec) for x in results[written:])]


def fetched_as(mode: Sharded, x: jax.Array, dtype: Any, shape: Shape, spec: Spec) -> jax.Array:
    """A stored array on the device, without its padding. It is never there whole in its own dtype."""
    return in_slices(mode, Pass("", lambda own: [own.astype(dtype)], [x], [], [], [dtype]), shape, spec)[0]


def _over_slices(
    function: Callable[[Any, int, Arrays], Arrays], far: Arrays, read: Sequence[int], written: int, whole: Arrays
) -> Arrays:
    """The results go into the first `written` of `far`, and then into `whole`.

    While one slice's results go out, the next slice comes in. The last slice, which may be shorter, follows the loop.
    """
    rows, length = slice_rows(far[0].shape), len(far[0])
    last = (length - 1) // rows * rows

    def fetch(targets: Arrays, start: Any, size: int) -> Arrays:
        sources = targets[:written] + far[written:]
        return [to_device(_take(sources[at], start, size)) for at in read]

    def finish(targets: Arrays, start: Any, size: int, now: Arrays, ahead: Arrays) -> tuple[Arrays, Arrays]:
        results, ahead = function(start, size, now), list(ahead)
        for place, at in enumerate(read if ahead else ()):
            if at < written:  # Unless an array is read before it is written, the compiler copies all of it.
                results[at], ahead[place] = jax.lax.optimization_barrier((results[at], ahead[place]))
        results[:written] = map(to_host, results[:written])
        return [_put(x, own, start) for x, own in zip(targets, results)], ahead

    def turn(index: jax.Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        targets, now = carry
        return finish(targets, index * rows, rows, now, fetch(targets, (index + 1) * rows, rows))

    targets, turns = far[:written] + whole, length // rows - 1
    now = fetch(targets, 0, rows)
    if turns:
        targets, now = jax.lax.fori_loop(0, turns, turn, (targets, now))
    if length % rows:
        targets, now = finish(targets, last - rows, rows, now, fetch(targets, last, length - last))
    return finish(targets, last, length - last, now, [])[0]


def _zero_padding(x: jax.Array, start: Any, piece: Shape, shape: Shape, spec: Spec) -> jax.Array:
    """An optimizer may turn the padding's zeros into values that are not finite."""
    for at, (side, full, axes) in enumerate(zip(piece, shape, spec)):
        if axes and side * jax.lax.axis_size(axes) != full:
            index = jax.lax.broadcasted_iota(jnp.int32, x.shape, at) + shard_offset(axes, side) + (0 if at else start)
            x = jnp.where(index < full, x, 0)
    return x


def _take(x: jax.Array, start: Any, rows: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, start, rows, allow_negative_indices=False)


def _put(x: jax.Array, value: jax.Array, start: Any) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(x, value, start, 0, allow_negative_indices=False)
