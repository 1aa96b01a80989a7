"""Flash attention in plain XLA, for any device that has no kernel of its own."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.rules import ceil_div
from spmdplan.ops.attention_kernels.plain import MASKED, USUAL, Scoring, Starts, float32_dot, lengthened, visited_blocks
from spmdplan.ops.remat import ATTENTION

_TURNS = "visits_"


def block_length(length: int) -> int:
    """The blockwise kernel's block: as even a cut of the row as the largest block allows."""
    return ceil_div(length, ceil_div(length, 128 if length <= 2048 else 512))


def blockwise(q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts = None, scoring: Scoring = USUAL) -> jax.Array:
    """Holds one block of scores at a time, and skips masked blocks."""
    batch, length, heads, _ = q.shape
    block, kv_heads = block_length(length), k.shape[2]
    full = ceil_div(length, block) * block

    def cut(x: jax.Array) -> jax.Array:  # to [blocks, batch, kv_heads, group x block, head_dim]
        x = lengthened(x, full).reshape(batch, full // block, block, kv_heads, -1, x.shape[-1])
        return x.transpose(1, 0, 3, 4, 2, 5).reshape(full // block, batch, kv_heads, -1, x.shape[-1])

    starts = None if starts is None else lengthened(starts, full).reshape(batch, -1, block).swapaxes(0, 1)
    out = _flash(scoring.on_row(length), cut(q), cut(k), cut(v), starts)
    out = out.reshape(full // block, batch, heads, block, v.shape[-1])
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, full, heads, v.shape[-1])[:, :length]


def _scores(
    scoring: Scoring, q: jax.Array, k: jax.Array, starts: Starts, i: jax.Array, j: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Of block i's queries against block j's keys, with the mask and without."""
    block, queries = k.shape[-2], q.shape[-2]
    places, keys = (jnp.arange(queries) % block)[:, None] + (i - j) * block, jnp.arange(block)
    visible = places >= keys
    if scoring.window:
        visible &= places < keys + scoring.window
    if starts is not None:
        visible &= jnp.tile(starts[i], queries // block)[:, None, :, None] <= j * block + jnp.arange(block)
    scores = scoring.scores(float32_dot("bhqd,bhkd->bhqk", q[i], k[j]), q.shape[-1])
    return jnp.where(visible, scores, MASKED), scores


def _over_visible(
    visit: Callable[..., Any], scoring: Scoring, k: jax.Array, starts: Starts, i: jax.Array, running: Any
) -> Any:
    """Visits the blocks of keys that block i's queries can see: within the window, from their earliest document on."""
    blocks, block = len(k), k.shape[-2]
    first = 0 if starts is None else jnp.clip(_least(starts[i]) // block, 0, i)
    if scoring.window:
        first = jnp.maximum(first, i - ceil_div(scoring.window - 1, block))
    with jax.named_scope(f"{_TURNS}{visited_blocks(blocks, scoring.window, block)}_in_{blocks}"):
        return jax.lax.fori_loop(first, i + 1, visit, running)


def mean_turns(scope: str) -> float | None:
    """From the name of a compiled loop of `_over_visible`, how many turns it takes where a row is one document."""
    found = re.search(rf"{_TURNS}(\d+)_in_(\d+)\)*/while$", scope)
    return int(found[1]) / int(found[2]) if found else None


# Under `vmap` it gives one value for all entries. A loop with a bound for each would copy its whole state every turn.
_least = jax.custom_batching.custom_vmap(lambda x: x.min())
_least.def_vmap(lambda size, is_batched, x: (_least(x), False))


def _flash_forward(
    scoring: Scoring, q: jax.Array, k: jax.Array, v: jax.Array, starts: Starts
) -> tuple[jax.Array, tuple[Any, ...]]:
    def attend(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        def visit(j: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            top, total, out = running
            scores, _ = _scores(scoring, q, k, starts, i, j)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            out = out * decay + float32_dot("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[j])
            return new_top, total * decay + weights.sum(-1, keepdims=True), out

        zeros = jnp.zeros((*q.shape[1:-1], v.shape[-1]), jnp.float32)
        top, total, out = _over_visible(visit, scoring, k, starts, i, (zeros[..., :1] + MASKED, zeros[..., :1], zeros))
        return (out / total).astype(q.dtype), (top + jnp.log(total))[..., 0]

    out, log_total = (checkpoint_name(x, ATTENTION) for x in jax.lax.map(attend, jnp.arange(len(q))))
    return out, (q, k, v, starts, out, log_total)


def _flash_backward(scoring: Scoring, saved: tuple[Any, ...], dout: jax.Array) -> tuple[jax.Array | None, ...]:
    q, k, v, starts, out, log_total = saved

    def attend(sums: Any, i: jax.Array) -> tuple[Any, jax.Array]:
        mean = (dout[i].astype(jnp.float32) * out[i]).sum(-1, keepdims=True)

        def visit(j: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            dq, dk, dv = running
            scores, unmasked = _scores(scoring, q, k, starts, i, j)
            weights = jnp.exp(scores - log_total[i][..., None])
            dscores = weights * (float32_dot("bhqd,bhkd->bhqk", dout[i], v[j]) - mean) * scoring.factor(q.shape[-1])
            if scoring.soft_cap:
                dscores *= 1 - (unmasked / scoring.soft_cap) ** 2
            weights, dscores = weights.astype(q.dtype), dscores.astype(q.dtype)
            return (
                dq + float32_dot("bhqk,bhkd->bhqd", dscores, k[j]),
                dk.at[j].set(dk[j] + float32_dot("bhqk,bhqd->bhkd", dscores, q[i])),
                dv.at[j].set(dv[j] + float32_dot("bhqk,bhqd->bhkd", weights, dout[i])),
            )

        dq, dk, dv = _over_visible(visit, scoring, k, starts, i, (jnp.zeros(q.shape[1:], jnp.float32), *sums))
        return (dk, dv), dq.astype(q.dtype)

    zeros = {shape: jnp.zeros(shape, jnp.float32) for shape in dict.fromkeys([k.shape, v.shape])}
    (dk, dv), dq = jax.lax.scan(attend, (zeros[k.shape], zeros[v.shape]), jnp.arange(len(q)))
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


_flash = jax.custom_vjp(
    lambda scoring, q, k, v, starts: _flash_forward(scoring, q, k, v, starts)[0], nondiff_argnums=(0,)
)
_flash.defvjp(_flash_forward, _flash_backward)
