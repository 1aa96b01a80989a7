"""The experts' two passes on the mesh.

Each is a chain of functions that run on each device. They stand apart so that remat repeats only those that the
backward pass needs, and so that an exchange or the next matrix's gather can run beside other work.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.rules import Spec, axes_of
from spmdplan.ops.expert_kernels.exchange import Exchange
from spmdplan.ops.expert_kernels.local import LocalExperts, Matrices, Opened, Tokens, gradient_operands, input_gradient
from spmdplan.ops.expert_kernels.queues import Lineup, Places
from spmdplan.ops.modes import Sharded
from spmdplan.ops.remat import WIDE_MATMUL


class Saved(NamedTuple):
    tokens: Tokens  # as `[batch, length, ...]`
    weights: Matrices
    outgoing: Lineup | None  # these two only if there is an exchange
    arrived: Tokens | None
    seats: Lineup
    opened: Opened


class _Weight(NamedTuple):
    """Marks an argument that is split as a weight."""

    array: jax.Array
    spec: Spec


class OnMesh:
    """Between two functions, the devices' own arrays lie one after another along the first dimension."""

    def __init__(
        self, mode: Sharded, local: LocalExperts, exchange: Exchange | None, rows: Spec, weights: Spec
    ) -> None:
        """The specs are those of `[batch, length]`, and of `[experts, embed, ffn]`."""
        self._mode, self._local, self._exchange = mode, local, exchange
        self._rows, self._by_ffn = (*rows, ()), weights[2]
        self._weights = [weights, weights, (weights[0], weights[2], weights[1])]
        self._own: Spec = (axes_of(rows) + self._by_ffn,)

    def forward(self, tokens: Tokens, weights: Matrices) -> tuple[jax.Array, Saved]:
        local, exchange, run = self._local, self._exchange, self._run
        own, cast = self._flat(tokens), self._cast(weights, tokens.rows.dtype)
        outgoing = arrived = None
        if exchange:
            outgoing = _kept(run(exchange.first_round, own.choices))
            arrived = _kept(run(exchange.send, own, outgoing.places))
        given = arrived or own
        seats = _kept(run(local.seated, given.choices))

        def open(seats: Lineup, rows: jax.Array, weight: jax.Array) -> jax.Array:
            return local.grouped(seats).product(rows, weight)

        def close(seats: Lineup, opened: Opened, shares: jax.Array, down: jax.Array) -> jax.Array:
            hidden = local.hidden(opened, seats.places.picked(shares))
            return seats.places.added(local.grouped(seats).product(hidden, down))

        rows = run(Places.spread, seats.places, given.rows)
        opened = _kept(Opened(run(open, seats, rows, cast.gate), run(open, seats, rows, cast.up)))
        y = run(close, seats, opened, given.shares, cast.down)
        if local.may_overflow:
            y = run(local.forward_by_tiles, given, seats.queues, local.room.seats, y, cast)
        if exchange and outgoing:
            y = run(exchange.fetch_rows, y, outgoing.places)
            if exchange.may_overflow:
                y = run(exchange.forward_later, own, outgoing.queues, y, cast)
        return self._joined(y, tokens.rows), Saved(tokens, weights, outgoing, arrived, seats, opened)

    def backward(self, saved: Saved, dy: jax.Array) -> tuple[Tokens, Matrices | None]:
        """The overflow comes first. Each weight's gradient is then whole when its matmul ends, and can be sent off."""
        local, exchange, run = self._local, self._exchange, self._run
        tokens, weights, outgoing, arrived, seats, opened = saved
        (own, own_dy), cast = self._flat((tokens, dy)), self._cast(weights, tokens.rows.dtype)
        given, given_dy, by_tiles, later, dweights = own, own_dy, None, None, None
        if exchange and outgoing and arrived:
            given, given_dy = arrived, run(exchange.send_rows, own_dy, outgoing.places)
            if exchange.may_overflow:
                *later, dweights = run(exchange.backward_later, own, outgoing.queues, own_dy, cast)
        if local.may_overflow:
            first = local.room.seats
            *by_tiles, dweights = run(local.backward_by_tiles, given, seats.queues, first, given_dy, dweights, cast)

        def through_hidden(seats: Lineup, opened: Opened, shares: jax.Array, dy: jax.Array, down: jax.Array) -> Any:
            return local.through_hidden(local.grouped(seats), opened, seats.places.picked(shares), dy, down)

        def of_input(seats: Lineup, dopened: Opened, gate: jax.Array, up: jax.Array) -> jax.Array:
            return input_gradient(local.grouped(seats), dopened, gate, up)

        def of_weight(seats: Lineup, rows: jax.Array, gradient: jax.Array, earlier: jax.Array | None) -> jax.Array:
            return local.grouped(seats).weight_gradient(rows, gradient, earlier)

        rows, seated_dy = (run(Places.spread, seats.places, x) for x in (given.rows, given_dy))
        hidden, dopened, dshares = run(through_hidden, seats, opened, given.shares, seated_dy, cast.down)
        drows = run(of_input, seats, dopened, cast.gate, cast.up)
        dtokens = _plus([run(Places.added, seats.places, drows), run(Places.returned, seats.places, dshares)], by_tiles)
        if exchange and outgoing:
            dtokens = _plus(run(exchange.fetch_gradients, *dtokens, outgoing.places), later)
        pairs = zip(gradient_operands(rows, hidden, dopened, seated_dy), dweights or [None] * 3)
        totals = [run(of_weight, seats, *operands, earlier) for operands, earlier in pairs if local.is_trained]

        joined: Any = self._joined(dtokens[0], tokens.rows), None, self._joined(dtokens[1], tokens.shares)
        return Tokens(*joined), Matrices(*map(self._summed, totals, weights, self._weights)) if totals else None

    def _cast(self, weights: Matrices, dtype: jnp.dtype) -> Any:
        pairs = zip(weights, self._weights)
        return Matrices._make(_Weight(self._mode.pin(x.astype(dtype), spec), spec) for x, spec in pairs)

    def _flat(self, tree: Any) -> Any:
        """From `[batch, length, ...]` to each device's tokens. Those that pad a piece are zeros, and choose nothing."""

        def flat(x: jax.Array) -> jax.Array:
            is_choice = jnp.issubdtype(x.dtype, jnp.integer)
            given = x + 1 if is_choice else x
            [own] = self._mode.per_device(lambda x: [x.reshape(-1, x.shape[2])], [(given, self._rows)], [self._own])
            return own - 1 if is_choice else own

        return jax.tree.map(flat, tree)

    def _joined(self, own: jax.Array, like: jax.Array) -> jax.Array:
        """The reverse of `_flat`, with the sum over the devices that split each expert."""
        shape = self._mode.local_shape(like.shape, self._rows)
        return self._mode.summed(lambda x: x.reshape(shape), [(own, self._own)], self._by_ffn, like.shape, self._rows)

    def _summed(self, own: jax.Array, like: jax.Array, spec: Spec) -> jax.Array:
        """A weight's gradient, with the sum over the devices that hold the same piece of it."""
        axes = tuple(axis for axis in self._own[0] if axis not in axes_of(spec))
        total = self._mode.summed(lambda x: x, [(own, self._own)], axes, like.shape, spec)
        return self._mode.pin(total, spec).astype(like.dtype)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)` on each device. A Python number is the same for all."""
        leaves, structure = jax.tree.flatten(arguments, is_leaf=lambda node: isinstance(node, _Weight))
        arrays = {
            at: x if isinstance(x, _Weight) else (x, self._own) for at, x in enumerate(leaves) if not isinstance(x, int)
        }

        def on_device(*pieces: jax.Array) -> Any:
            own = dict(zip(arrays, pieces))
            return function(*jax.tree.unflatten(structure, [own.get(at, x) for at, x in enumerate(leaves)]))

        return self._mode.tree_per_device(_without_vmap(on_device), list(arrays.values()), self._own)


def _plus(arrays: list[jax.Array], more: list[jax.Array] | None) -> list[jax.Array]:
    return list(map(jnp.add, arrays, more)) if more else arrays


def _kept(tree: Any) -> Any:
    return jax.tree.map(lambda x: checkpoint_name(x, WIDE_MATMUL), tree)


def _without_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap` a loop with a bound of its own would copy all that it carries in every turn, and a slice would
    become a gather. On one device the step's maps over replicas and stages have a single entry, which is taken out.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        def of_entry(at: Any) -> Any:
            return wrapped(*(x[at] if mapped else x for x, mapped in zip(arrays, is_mapped)))

        results = jax.tree.map(lambda x: x[None], of_entry(0)) if size == 1 else jax.lax.map(of_entry, jnp.arange(size))
        return results, jax.tree.map(lambda _: True, results)

    return wrapped
