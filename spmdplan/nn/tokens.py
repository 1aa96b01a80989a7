"""Operations that depend on where a token sits in its row: positions, rotary angles and dropout."""

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.ops.positions import Positions


def positions(length: int) -> jax.Array:
    """The positions of the `length` tokens at hand. Use it for `arange`: under cp they are part of a row."""
    return Positions(length)()


def rotate(x: jax.Array, frequencies: np.ndarray, at: jax.Array | None = None, *, scale: float = 1.0) -> jax.Array:
    """Rotary embedding of `[batch, length, heads, head_dim]`. It pairs halves, as Hugging Face does.

    `at` holds `[batch, length]` positions, if they are not those in the row. `scale` multiplies the result.
    """
    at = positions(x.shape[1]) if at is None else at
    angles = (at.astype(jnp.float32)[..., None] * frequencies.astype(np.float32))[..., None, :]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if scale != 1:
        cos, sin = scale * cos, scale * sin
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def dropout(x: jax.Array, rate: float, keys: jax.Array | None) -> jax.Array:
    """Dropout on `[batch, length, ...]`, from one key a row. With no keys, as in evaluation, it is off.

    A token's mask depends on its row's key and its position, so no split of either dimension changes it.
    """
    if not rate or keys is None:
        return x

    def keep(key: jax.Array, position: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, position), 1 - rate, x.shape[2:])

    mask = jax.vmap(jax.vmap(keep, (None, 0)), (0, None))(keys, positions(x.shape[1]))
    return jnp.where(mask, x.astype(jnp.float32) / (1 - rate), 0).astype(x.dtype)
