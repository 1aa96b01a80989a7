"""Random keys that depend on the step, the layer and the row, and never on the layout."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.passes.jaxprs import is_rbg


def row_keys(key: jax.Array, rows: int) -> jax.Array:
    if is_rbg(key.dtype):
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows))


def microbatch_keys(key: jax.Array, count: int) -> jax.Array:
    """For a model that takes a single key. One microbatch takes the step's own."""
    return key[None] if count == 1 else jax.lax.map(partial(jax.random.fold_in, key), jnp.arange(count))


def fold_keys(keys: jax.Array | None, number: int | jax.Array) -> Any:
    """New random keys, one for each row, from the rows' keys and a number. None stays None."""
    return keys if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def embedding_keys(keys: jax.Array) -> jax.Array:
    return fold_keys(keys, 0)


def layer_keys(keys: jax.Array, layer: int | jax.Array, layers_before: int = 0) -> jax.Array:
    """`layers_before` counts the repeats of earlier stacks. The exit has the number after the last layer's."""
    return fold_keys(keys, layer + (layers_before + 1))


class Given(NamedTuple):
    """What a part takes as its keys, where that is more than keys."""

    random: Any  # all that differs from one draw to the next
    fixed: Any


class Keying:
    """What each part of a model takes as its keys, from a microbatch's. This one serves a model with no stack."""

    def for_microbatches(self, keys: jax.Array) -> Any:
        """Given a single key for each microbatch: all that its parts will need, with the microbatches first."""
        return keys

    def entry(self, keys: Any) -> Any:
        return keys

    def layer(self, keys: Any, stack: int, layer: jax.Array) -> Any:
        return keys

    def exit(self, keys: Any) -> jax.Array:
        return keys


class RowKeying(Keying):
    """For a model with `stages`, where each row has a key."""

    def __init__(self, depths: list[int]) -> None:
        self._depths = depths

    def entry(self, keys: jax.Array) -> jax.Array:
        return embedding_keys(keys)

    def layer(self, keys: jax.Array, stack: int, layer: jax.Array) -> jax.Array:
        return layer_keys(keys, layer, sum(self._depths[:stack]))

    def exit(self, keys: jax.Array) -> jax.Array:
        return layer_keys(keys, sum(self._depths))
