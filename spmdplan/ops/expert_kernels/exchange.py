"""Sends each token to the devices that hold its experts, and brings the results back.

It uses the plain all-to-all, in rounds. The ragged one is missing on CPUs, and would need a buffer for the worst case.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import Axes
from spmdplan.ops.expert_kernels.local import Gradients, LocalExperts, Matrices, Tokens
from spmdplan.ops.expert_kernels.queues import Lineup, Places, Queues
from spmdplan.ops.expert_kernels.room import OVERFLOW


@dataclass(frozen=True)
class Exchange:
    """Its methods run on each device. What arrives is `Tokens` with one choice each, among that device's experts."""

    local: LocalExperts
    axes: Axes  # along which the experts are shared out
    in_step: Axes  # along which all devices run equally many rounds

    def first_round(self, choices: jax.Array) -> Lineup:
        queues = Queues.of(choices // self.local.room.own_experts, self.local.room.devices)
        return Lineup(queues, queues.side_by_side(0, self.local.room.sent))

    def send(self, tokens: Tokens, places: Places) -> Tokens:
        """An expert's number travels beside its share, and counts from 1, since an empty place holds zeros."""
        numbers = (tokens.choices % self.local.room.own_experts + 1).astype(jnp.float32)
        labels = self._swapped(jnp.stack([places.picked(numbers), places.picked(tokens.shares)], 1))
        return Tokens(self.send_rows(tokens.rows, places), labels[:, :1].astype(jnp.int32) - 1, labels[:, 1:])

    def send_rows(self, rows: jax.Array, places: Places) -> jax.Array:
        return self._swapped(places.spread(rows))

    def fetch_rows(self, rows: jax.Array, places: Places) -> jax.Array:
        return places.added(self._swapped(rows))

    def fetch_gradients(self, rows: jax.Array, shares: jax.Array, places: Places) -> list[jax.Array]:
        return [self.fetch_rows(rows, places), places.returned(self._swapped(shares)[:, 0])]

    @property
    def may_overflow(self) -> bool:
        return self.local.room.sent < self.local.room.most_sent

    def forward_later(self, tokens: Tokens, queues: Queues, y: jax.Array, weights: Matrices) -> jax.Array:
        """Adds to `y` the results of the choices that the first round left behind."""

        def visit(y: jax.Array, places: Places, given: Tokens, by_expert: Queues) -> jax.Array:
            made = self.local.forward_by_tiles(given, by_expert, 0, jnp.zeros_like(given.rows), weights)
            return y + self.fetch_rows(made, places)

        return self._over_later_rounds(tokens, queues, visit, y)

    def backward_later(self, tokens: Tokens, queues: Queues, dy: jax.Array, weights: Matrices) -> Gradients:
        """The gradients of those choices."""

        def visit(sums: Gradients, places: Places, given: Tokens, by_expert: Queues) -> Gradients:
            made = self.local.backward_by_tiles(given, by_expert, 0, self.send_rows(dy, places), sums.weights, weights)
            rows, shares = self.fetch_gradients(made.rows, made.shares, places)
            return Gradients(sums.rows + rows, sums.shares + shares, made.weights)

        return self._over_later_rounds(tokens, queues, visit, self.local.no_gradients(tokens, weights))

    def _over_later_rounds(self, tokens: Tokens, queues: Queues, visit: Callable[..., Any], start: Any) -> Any:
        room = self.local.room
        rounds = -((room.sent - jax.lax.pmax(queues.lengths.max(), self.in_step)) // room.sent_later)

        def turn(index: jax.Array, carry: Any) -> Any:
            places = queues.side_by_side(room.sent + index * room.sent_later, room.sent_later)
            given = self.send(tokens, places)
            return visit(carry, places, given, Queues.of(given.choices, room.own_experts))

        with jax.named_scope(OVERFLOW):
            return jax.lax.fori_loop(0, rounds, turn, start)

    def _swapped(self, rows: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(rows, self.axes, 0, 0, tiled=True)
