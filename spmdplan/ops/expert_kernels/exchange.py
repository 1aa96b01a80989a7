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
from spmdplan.ops.expert_kernels.queues import Places, Queues
from spmdplan.ops.expert_kernels.room import OVERFLOW


@dataclass(frozen=True)
class Exchange:
    """Its methods run on each device. What arrives is `Tokens` with one choice each, among that device's experts."""

    local: LocalExperts
    axes: Axes  # along which the experts are shared out
    in_step: Axes  # along which all devices run equally many rounds

    def first_places(self, choices: jax.Array) -> Places:
        return self._queues(choices).side_by_side(0, self.local.room.sent)

    def send(self, tokens: Tokens, places: Places) -> Tokens:
        """An expert's number travels beside its share, and counts from 1, since an empty place holds zeros."""
        numbers = (tokens.choices % self.local.room.own_experts + 1).astype(jnp.float32)
        labels = self._swapped(jnp.stack([places.picked(numbers), places.picked(tokens.shares)], 1))
        return Tokens(self.send_rows(tokens.rows, places), labels[:, :1].astype(jnp.int32) - 1, labels[:, 1:])

    def send_rows(self, rows: jax.Array, places: Places) -> jax.Array:
        return self._swapped(places.spread(rows))

    def fetch_rows(self, rows: jax.Array, places: Places) -> jax.Array:
        return places.added(self._swapped(rows))

    def fetch_shares(self, shares: jax.Array, places: Places) -> jax.Array:
        return places.returned(self._swapped(shares)[:, 0])

    @property
    def may_overflow(self) -> bool:
        return self.local.room.sent < self.local.room.most_sent

    def forward_later(self, tokens: Tokens, weights: Matrices, y: jax.Array) -> jax.Array:
        """Adds to `y` the results of the choices that the first round left behind."""

        def visit(y: jax.Array, places: Places) -> jax.Array:
            given = self.send(tokens, places)
            made = self.local.forward_by_tiles(given, weights, jnp.zeros_like(given.rows), self.local.queues(given), 0)
            return y + self.fetch_rows(made, places)

        return self._over_later_rounds(tokens.choices, visit, y)

    def backward_later(self, tokens: Tokens, weights: Matrices, dy: jax.Array, sums: Gradients) -> Gradients:
        """Likewise, it adds their gradients to the sums."""

        def visit(sums: Gradients, places: Places) -> Gradients:
            given, given_dy = self.send(tokens, places), self.send_rows(dy, places)
            start = Gradients(jnp.zeros_like(given.rows), jnp.zeros_like(given.shares), sums.weights)
            made = self.local.backward_by_tiles(given, weights, given_dy, start, self.local.queues(given), 0)
            rows, shares = self.fetch_rows(made.rows, places), self.fetch_shares(made.shares, places)
            return Gradients(sums.rows + rows, sums.shares + shares, made.weights)

        return self._over_later_rounds(tokens.choices, visit, sums)

    def _over_later_rounds(self, choices: jax.Array, visit: Callable[[Any, Places], Any], start: Any) -> Any:
        queues, first, size = self._queues(choices), self.local.room.sent, self.local.room.sent_later
        rounds = -((first - jax.lax.pmax(queues.lengths.max(), self.in_step)) // size)

        def turn(index: jax.Array, carry: Any) -> Any:
            return visit(carry, queues.side_by_side(first + index * size, size))

        with jax.named_scope(OVERFLOW):
            return jax.lax.fori_loop(0, rounds, turn, start)

    def _queues(self, choices: jax.Array) -> Queues:
        return Queues(choices // self.local.room.own_experts, self.local.room.devices)

    def _swapped(self, rows: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(rows, self.axes, 0, 0, tiled=True)
