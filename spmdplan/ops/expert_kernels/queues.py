"""Sorts a token's choices into queues, one for each device or expert, and moves rows into buffers and back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Places(NamedTuple):
    """A buffer that holds some of the choices. An index past the end stands for none."""

    entries: jax.Array  # for each place, its choice, counted through all the tokens
    of_choices: jax.Array  # `[tokens, choices]`: the place of each

    def spread(self, rows: jax.Array) -> jax.Array:
        """For each place, the row of its token."""
        return taken(rows, self.entries // self.of_choices.shape[1])

    def picked(self, values: jax.Array) -> jax.Array:
        """For each place, its own of `[tokens, choices]` values."""
        return taken(values.ravel(), self.entries)

    def returned(self, values: jax.Array) -> jax.Array:
        """The reverse of `picked`."""
        return taken(values, self.of_choices)

    def added(self, rows: jax.Array) -> jax.Array:
        """For each token, the sum of the rows in its places."""
        return self.returned(rows).sum(1, jnp.float32).astype(rows.dtype)


def taken(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Zeros where an index is past the end. They are selected, so whatever an unused row holds goes no further."""
    return x.at[indices].get(mode="fill", fill_value=0)


class Queues(NamedTuple):
    keys: jax.Array  # `[tokens, choices]`: the queue of each, or one past the last for none
    turns: jax.Array  # `[tokens, choices]`: how many come before each in its queue
    order: jax.Array  # the choices, queue after queue
    starts: jax.Array  # of each queue, in that order
    lengths: jax.Array

    @classmethod
    def of(cls, keys: jax.Array, count: int) -> "Queues":
        """A choice with a negative key joins none."""
        keys = jnp.where(keys < 0, count, keys)
        in_order, order = jax.lax.sort_key_val(keys.ravel(), jnp.arange(keys.size))
        edges = (in_order[:, None] < jnp.arange(count + 1)).sum(0)
        turns = jnp.argsort(order).reshape(keys.shape) - edges[keys]
        return cls(keys, turns, order, edges[:-1], jnp.diff(edges))

    def stretch(self, queue: jax.Array, first: jax.Array | int, size: int) -> jax.Array:
        """The entries of a queue, or of each of several, for that many turns from `first` on."""
        turns = first + jnp.arange(size)
        entries = taken(self.order, self.starts[queue][..., None] + turns)
        return jnp.where(turns < self.lengths[queue][..., None], entries, self.keys.size)

    def side_by_side(self, first: jax.Array | int, size: int) -> Places:
        """Such a stretch of every queue."""
        count, turns = len(self.lengths), self.turns - first
        is_inside = (self.keys < count) & (turns >= 0) & (turns < size)
        places = jnp.where(is_inside, self.keys * size + turns, count * size)
        return Places(self.stretch(jnp.arange(count), first, size).ravel(), places)

    def end_to_end(self, size: int) -> Places:
        """All of every queue, with no gap, in a buffer of at least as many places as there are choices."""
        at = jnp.arange(size)
        entries = jnp.where(at < self.lengths.sum(), taken(self.order, at), self.keys.size)
        places = taken(self.starts, self.keys) + self.turns
        return Places(entries, jnp.where(self.keys < len(self.lengths), places, size))


class Lineup(NamedTuple):
    """Some queues, and the buffer that takes their first entries."""

    queues: Queues
    places: Places
