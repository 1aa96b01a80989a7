"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

import jax
import jax.numpy as jnp

GROWTH_INTERVAL = 1000  # steps without an overflow before the loss scale doubles
MAX_LOSS_SCALE = 2.0**40


def initial_loss_scale(nominal: float) -> float:
    """Low enough, in a small batch too, that the first steps do not overflow and get skipped."""
    return min(2.0**16, 64 * nominal)


def next_loss_scale(scale: jax.Array, steady_steps: jax.Array, finite: jax.Array) -> tuple[jax.Array, jax.Array]:
    grow = finite & (steady_steps + 1 >= GROWTH_INTERVAL)
    scale = jnp.clip(scale * jnp.where(finite, jnp.where(grow, 2, 1), 0.5), 1, MAX_LOSS_SCALE)
    return scale, jnp.where(finite & ~grow, steady_steps + 1, 0)
