"""The loss of a language model."""

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan.model.loss import Weighted
from spmdplan.nn.adapters import is_frozen
from spmdplan.nn.parameters import table_of
from spmdplan.ops.cross_entropy import CrossEntropy, logits_of
from spmdplan.ops.names import ROWS, noted


def logits(x: jax.Array, table: nnx.Param, soft_cap: float | None = None) -> jax.Array:
    """All the logits at once, in float32, for a `[vocab, embed]` table."""
    return logits_of(x, table.get_value(), soft_cap)


def cross_entropy(
    x: jax.Array, table: nnx.Param, targets: jax.Array, mask: jax.Array | None = None, *, soft_cap: float | None = None
) -> Weighted:
    """The loss of `logits(x, table)` on `[batch, length]` targets. `mask` weighs each from 0 to 1.

    A negative target does not count. One beyond the table makes the loss NaN, since a device cannot raise.
    With `soft_cap`, each logit is first turned into `soft_cap * tanh(logit / soft_cap)`.
    """
    return _sums(x, table, targets, mask, soft_cap, 0.0)[0]


def with_z_loss(
    x: jax.Array, table: nnx.Param, targets: jax.Array, mask: jax.Array | None, soft_cap: float | None, z_loss: float
) -> tuple[Weighted, dict[str, jax.Array]]:
    """The cross-entropy, whose gradient also has that of `z_loss` times the mean squared log-sum-exp of the logits.

    That mean is the ratio of the two values beside it. Each is a mean over all places, so a batch may be cut.
    """
    loss, [squares] = _sums(x, table, targets, mask, soft_cap, z_loss)
    return loss, {"z_squares": squares / targets.size, "z_weight": loss.weight / targets.size}


def _sums(
    x: jax.Array, table: nnx.Param, targets: jax.Array, mask: jax.Array | None, soft_cap: float | None, z_loss: float
) -> tuple[Weighted, list[jax.Array]]:
    vocab, targets = len(table.get_value()), targets.astype(jnp.int32)
    mask = jnp.where(targets < 0, 0, jnp.float32(1) if mask is None else mask.astype(jnp.float32))
    mask = noted(jax.lax.stop_gradient(jnp.where((targets >= vocab) & (mask != 0), jnp.nan, mask)), *ROWS)
    targets = jnp.clip(targets, 0, vocab - 1)
    value, names = table_of(table)
    total, *others = CrossEntropy(names, soft_cap, z_loss, not is_frozen(table))(x, value, noted(targets, *ROWS), mask)
    return Weighted(total, mask.sum()), others
