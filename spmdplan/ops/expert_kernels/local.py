"""The work of one device's experts, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.rules import ceil_div
from spmdplan.ops.expert_kernels.grouped import Batched, Grouped, Megablox, row_tile
from spmdplan.ops.expert_kernels.queues import Places, Queues, taken
from spmdplan.ops.expert_kernels.room import OVERFLOW, Room


class Tokens(NamedTuple):
    rows: jax.Array  # `[tokens, embed]`
    choices: jax.Array  # `[tokens, choices]` experts; negative for none
    shares: jax.Array  # `[tokens, choices]`: the weight of each in the token's result


class Matrices(NamedTuple):
    gate: jax.Array
    up: jax.Array
    down: jax.Array


class Opened(NamedTuple):
    """The results of the first two matmuls."""

    gate: jax.Array
    up: jax.Array


class Gradients(NamedTuple):
    rows: jax.Array
    shares: jax.Array
    weights: Matrices  # float32


@dataclass(frozen=True)
class LocalExperts:
    """Rows that have a *seat* go through one grouped matmul for each matrix. The others go one *tile* at a time, and
    keep nothing for the backward pass, which makes their hidden layer again.
    """

    room: Room
    activation: Callable[[jax.Array], jax.Array]
    kernel: str  # "batched", "megablox", or "interpreted" for megablox away from a TPU

    def open(self, tokens: Tokens, weights: Matrices) -> Opened:
        _, seats, grouped = self._seated(tokens)
        return _opened(grouped, seats.spread(tokens.rows), weights)

    def close(self, tokens: Tokens, opened: Opened, weights: Matrices) -> jax.Array:
        """Each token's result."""
        queues, seats, grouped = self._seated(tokens)
        y = seats.added(grouped.product(self._hidden(opened, seats.picked(tokens.shares)), weights.down))
        return self.forward_by_tiles(tokens, weights, y, queues, self.room.seats) if self._may_overflow else y

    def backward(self, tokens: Tokens, opened: Opened, weights: Matrices, dy: jax.Array) -> Gradients:
        queues, seats, grouped = self._seated(tokens)
        rows, shares = seats.spread(tokens.rows), seats.picked(tokens.shares)
        own = self._gradients(grouped, rows, shares, opened, weights, seats.spread(dy))
        sums = Gradients(seats.added(own.rows), seats.returned(own.shares), own.weights)
        return (
            self.backward_by_tiles(tokens, weights, dy, sums, queues, self.room.seats) if self._may_overflow else sums
        )

    def queues(self, tokens: Tokens) -> Queues:
        return Queues(tokens.choices, self.room.own_experts)

    def forward_by_tiles(
        self, tokens: Tokens, weights: Matrices, y: jax.Array, queues: Queues, first: int
    ) -> jax.Array:
        """Adds to `y` the results of each expert's rows from its `first` on."""

        def visit(y: jax.Array, expert: jax.Array, entries: jax.Array) -> jax.Array:
            at, own = entries // tokens.choices.shape[1], _of_expert(weights, expert)
            hidden = self._hidden(_opened(_ONE, taken(tokens.rows, at), own), taken(tokens.shares.ravel(), entries))
            return y.at[at].add(_ONE.product(hidden, own.down), mode="drop")

        return self._over_tiles(queues, first, visit, y)

    def backward_by_tiles(
        self, tokens: Tokens, weights: Matrices, dy: jax.Array, sums: Gradients, queues: Queues, first: int
    ) -> Gradients:
        """Likewise, it adds their gradients to the sums."""

        def visit(sums: Gradients, expert: jax.Array, entries: jax.Array) -> Gradients:
            at, choice = jnp.divmod(entries, tokens.choices.shape[1])
            rows, shares, own = (
                taken(tokens.rows, at),
                taken(tokens.shares.ravel(), entries),
                _of_expert(weights, expert),
            )
            new = self._gradients(_ONE, rows, shares, _opened(_ONE, rows, own), own, taken(dy, at))
            totals = jax.tree.map(jnp.add, _of_expert(sums.weights, expert), new.weights)
            return Gradients(
                sums.rows.at[at].add(new.rows, mode="drop"),
                sums.shares.at[at, choice].add(new.shares, mode="drop"),
                jax.tree.map(
                    lambda x, total: jax.lax.dynamic_update_slice_in_dim(x, total, expert, 0), sums.weights, totals
                ),
            )

        return self._over_tiles(queues, first, visit, sums)

    @property
    def _may_overflow(self) -> bool:
        return self.kernel == "batched" and self.room.seats < self.room.most_seated

    def _seated(self, tokens: Tokens) -> tuple[Queues, Places, Grouped]:
        queues = self.queues(tokens)
        if self.kernel == "batched":
            return queues, queues.side_by_side(0, self.room.seats), Batched(self.room.own_experts)
        tile = row_tile(self.room.even_load)
        seats = queues.end_to_end(tile * ceil_div(tokens.choices.size, tile))
        return queues, seats, Megablox(queues.lengths, tile, interpret=self.kernel == "interpreted")

    def _over_tiles(self, queues: Queues, first: int, visit: Callable[..., Any], start: Any) -> Any:
        size = self.room.tile
        tiles = -(jnp.minimum(first - queues.lengths, 0) // size)
        ends = tiles.cumsum()

        def turn(index: jax.Array, carry: Any) -> Any:
            expert = (ends <= index).sum()
            done = index - (ends - tiles)[expert]
            return visit(carry, expert, queues.stretch(expert, first + done * size, size))

        with jax.named_scope(OVERFLOW):
            return jax.lax.fori_loop(0, ends[-1], turn, start)

    def _hidden(self, opened: Opened, shares: jax.Array) -> jax.Array:
        """A row is weighed here and not after the last matmul, so the backward pass never needs that one's result."""
        gate, up = (x.astype(jnp.float32) for x in opened)
        return (self.activation(gate) * up * shares[:, None]).astype(opened.up.dtype)

    def _gradients(
        self, grouped: Grouped, rows: jax.Array, shares: jax.Array, opened: Opened, weights: Matrices, dy: jax.Array
    ) -> Gradients:
        hidden, pullback = jax.vjp(self._hidden, opened, shares)
        (dgate, dup), dshares = pullback(grouped.product(dy, weights.down, transposed=True))
        drows = grouped.product(dgate, weights.gate, transposed=True) + grouped.product(
            dup, weights.up, transposed=True
        )
        pairs = (rows, dgate), (rows, dup), (hidden, dy)
        return Gradients(drows, dshares, Matrices(*(grouped.weight_gradient(*pair) for pair in pairs)))


_ONE = Batched(1)


def _opened(grouped: Grouped, rows: jax.Array, weights: Matrices) -> Opened:
    return Opened(grouped.product(rows, weights.gate), grouped.product(rows, weights.up))


def _of_expert(matrices: Matrices, expert: jax.Array) -> Matrices:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, expert, 1), matrices)
