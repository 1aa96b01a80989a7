"""The forms in which a user's function may return its loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.errors import InputError


class Weighted(NamedTuple):
    """A loss as a sum and what to divide it by, so that unequal parts of a batch add up exactly."""

    sum: Any
    weight: Any


def as_weighted(loss: Any, mean_weight: float = 1) -> Weighted:
    """Either form of a loss as a float32 sum and weight. A mean is given `mean_weight`."""
    total, weight = loss if isinstance(loss, Weighted) else (loss, mean_weight)
    for part in (total, weight):
        if not isinstance(part, jax.Array | np.generic | np.ndarray | float | int) or np.shape(part):
            what = f"has shape {part.shape}" if hasattr(part, "shape") else f"is a {type(part).__name__}"
            raise InputError(f"the loss {what}; return a scalar mean, Weighted(sum, weight) or (loss, aux)")
    total = jnp.asarray(total, jnp.float32) * (1 if isinstance(loss, Weighted) else mean_weight)
    return Weighted(total, jax.lax.stop_gradient(jnp.asarray(weight, jnp.float32)))


def split_aux(result: Any) -> tuple[Any, Any]:
    """The loss and the aux, which is None unless the result is a pair."""
    is_pair = isinstance(result, tuple) and not isinstance(result, Weighted) and len(result) == 2
    return result if is_pair else (result, None)
