"""Random keys that depend on the step, the layer and the row, and never on the layout."""

from typing import Any

import jax
import jax.numpy as jnp


def row_keys(key: jax.Array, rows: int) -> jax.Array:
    if "rbg" in str(jax.random.key_impl(key)):  # under vmap, it would draw every row's numbers from the first key
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows))


def fold_keys(keys: jax.Array | None, number: int | jax.Array) -> Any:
    """New random keys, one for each row, from the rows' keys and a number. None stays None."""
    return keys if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def embedding_keys(keys: jax.Array) -> jax.Array:
    return fold_keys(keys, 0)


def layer_keys(keys: jax.Array, layer: int | jax.Array, layers_before: int = 0) -> jax.Array:
    """`layers_before` counts the repeats of earlier stacks. The exit has the number after the last layer's."""
    return fold_keys(keys, layer + (layers_before + 1))
