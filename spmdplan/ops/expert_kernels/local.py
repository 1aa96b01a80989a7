"""The work of one device's experts, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.layout.rules import ceil_div
from spmdplan.ops.expert_kernels.grouped import Batched, Grouped, Megablox, row_tile
from spmdplan.ops.expert_kernels.queues import Lineup, Queues, taken
from spmdplan.ops.expert_kernels.room import OVERFLOW, Room

_ONE = Batched(1)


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
    weights: Matrices | None  # float32; None if they are not trained


@dataclass(frozen=True)
class LocalExperts:
    """Rows that have a *seat* go through one grouped matmul for each matrix. The others go one *tile* at a time, and
    keep nothing for the backward pass, which makes their hidden layer again.
    """

    room: Room
    activation: Callable[[jax.Array], jax.Array]
    kernel: str  # "batched", "megablox", or "interpreted" for megablox away from a TPU
    is_trained: bool = True

    @property
    def may_overflow(self) -> bool:
        return self.kernel == "batched" and self.room.seats < self.room.most_seated

    def seated(self, choices: jax.Array) -> Lineup:
        queues = Queues.of(choices, self.room.own_experts)
        if self.kernel == "batched":
            return Lineup(queues, queues.side_by_side(0, self.room.seats))
        tile = row_tile(self.room.even_load)
        return Lineup(queues, queues.end_to_end(tile * ceil_div(choices.size, tile)))

    def grouped(self, seats: Lineup) -> Grouped:
        if self.kernel == "batched":
            return Batched(self.room.own_experts)
        return Megablox(seats.queues.lengths, row_tile(self.room.even_load), interpret=self.kernel == "interpreted")

    def hidden(self, opened: Opened, shares: jax.Array) -> jax.Array:
        """A row is weighed here and not after the last matmul, so the backward pass never needs that one's result."""
        gate, up = (x.astype(jnp.float32) for x in opened)
        return (self.activation(gate) * up * shares[:, None]).astype(opened.up.dtype)

    def through_hidden(
        self, grouped: Grouped, opened: Opened, shares: jax.Array, dy: jax.Array, down: jax.Array
    ) -> tuple[jax.Array, Opened, jax.Array]:
        """The hidden layer, and the gradients of what it is made from."""
        hidden, pullback = jax.vjp(self.hidden, opened, shares)
        dopened, dshares = pullback(grouped.product(dy, down, transposed=True))
        return hidden, dopened, dshares

    def forward_by_tiles(
        self, tokens: Tokens, queues: Queues, first: int, y: jax.Array, weights: Matrices
    ) -> jax.Array:
        """Adds to `y` the results of each expert's rows from its `first` on."""

        def visit(y: jax.Array, expert: jax.Array, entries: jax.Array) -> jax.Array:
            at, own = entries // tokens.choices.shape[1], _of_expert(weights, expert)
            hidden = self.hidden(_opened(taken(tokens.rows, at), own), taken(tokens.shares.ravel(), entries))
            return y.at[at].add(_ONE.product(hidden, own.down), mode="drop")

        return self._over_tiles(queues, first, visit, y)

    def backward_by_tiles(
        self, tokens: Tokens, queues: Queues, first: int, dy: jax.Array, dweights: Matrices | None, weights: Matrices
    ) -> Gradients:
        """The gradients of those rows. The weights' are added to `dweights`, if there are any."""

        def visit(sums: Gradients, expert: jax.Array, entries: jax.Array) -> Gradients:
            (at, choice), own = jnp.divmod(entries, tokens.choices.shape[1]), _of_expert(weights, expert)
            rows, shares, own_dy = taken(tokens.rows, at), taken(tokens.shares.ravel(), entries), taken(dy, at)
            hidden, dopened, dshares = self.through_hidden(_ONE, _opened(rows, own), shares, own_dy, own.down)
            totals = None
            if sums.weights:
                pairs = zip(gradient_operands(rows, hidden, dopened, own_dy), _of_expert(sums.weights, expert))
                totals = Matrices._make(_ONE.weight_gradient(*operands, earlier) for operands, earlier in pairs)
            return Gradients(
                sums.rows.at[at].add(input_gradient(_ONE, dopened, own.gate, own.up), mode="drop"),
                sums.shares.at[at, choice].add(dshares, mode="drop"),
                jax.tree.map(
                    lambda x, own: jax.lax.dynamic_update_slice_in_dim(x, own, expert, 0), sums.weights, totals
                ),
            )

        start = self.no_gradients(tokens, weights)
        return self._over_tiles(queues, first, visit, start._replace(weights=dweights or start.weights))

    def no_gradients(self, tokens: Tokens, weights: Matrices) -> Gradients:
        dweights = Matrices._make(jnp.zeros(x.shape, jnp.float32) for x in weights) if self.is_trained else None
        return Gradients(jnp.zeros_like(tokens.rows), jnp.zeros_like(tokens.shares), dweights)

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


def input_gradient(grouped: Grouped, dopened: Opened, gate: jax.Array, up: jax.Array) -> jax.Array:
    return grouped.product(dopened.gate, gate, transposed=True) + grouped.product(dopened.up, up, transposed=True)


def gradient_operands(
    rows: jax.Array, hidden: jax.Array, dopened: Opened, dy: jax.Array
) -> list[tuple[jax.Array, jax.Array]]:
    """For each of the three matrices: its input, and the gradient of its result."""
    return [(rows, dopened.gate), (rows, dopened.up), (hidden, dy)]


def _opened(rows: jax.Array, expert: Matrices) -> Opened:
    return Opened(_ONE.product(rows, expert.gate), _ONE.product(rows, expert.up))


def _of_expert(matrices: Matrices, expert: jax.Array) -> Matrices:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, expert, 1), matrices)
