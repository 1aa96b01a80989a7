"""The experts' two passes on the mesh.

Each is a chain of functions that run on each device. They stand apart so that remat repeats only those that the
backward pass needs, and so that an exchange can be scheduled beside other work.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.rules import Spec, axes_of
from spmdplan.ops.expert_kernels.exchange import Exchange
from spmdplan.ops.expert_kernels.local import Gradients, LocalExperts, Matrices, Opened, Tokens
from spmdplan.ops.modes import Sharded
from spmdplan.ops.remat import WIDE_MATMUL


class Saved(NamedTuple):
    tokens: Tokens  # as `[batch, length, ...]`
    weights: Matrices
    arrived: Tokens | None
    opened: Opened


class OnMesh:
    """Between two functions, the devices' own arrays lie one after another along the first dimension."""

    def __init__(
        self, mode: Sharded, local: LocalExperts, exchange: Exchange | None, rows: Spec, weights: Spec
    ) -> None:
        """The specs are those of `[batch, length]`, and of `[experts, embed, ffn]`."""
        self._mode, self._local, self._exchange = mode, local, exchange
        self._rows, self._by_ffn = (*rows, ()), weights[2]
        self._weights = [weights, weights, (weights[0], weights[2], weights[1])]
        self._own: Spec = (axes_of(rows) + self._by_ffn,)

    def forward(self, tokens: Tokens, weights: Matrices) -> tuple[jax.Array, Saved]:
        local, exchange = self._local, self._exchange
        flat, cast = self._flat(tokens), self._cast(weights, tokens.rows.dtype)
        arrived = None
        if exchange:
            arrived = _kept(self._run(lambda own: exchange.send(own, exchange.first_places(own.choices)), flat))
        opened = _kept(self._run(local.open, arrived or flat, weights=cast))
        y = self._run(local.close, arrived or flat, opened, weights=cast)
        if exchange:
            y = self._run(lambda y, choices: exchange.fetch_rows(y, exchange.first_places(choices)), y, flat.choices)
            if exchange.may_overflow:
                y = self._run(lambda own, y, weights: exchange.forward_later(own, weights, y), flat, y, weights=cast)
        return self._joined(y, tokens.rows), Saved(tokens, weights, arrived, opened)

    def backward(self, saved: Saved, dy: jax.Array) -> tuple[Tokens, Matrices]:
        local, exchange, (tokens, weights, arrived, opened) = self._local, self._exchange, saved
        (flat, dy), cast = self._flat((tokens, dy)), self._cast(weights, tokens.rows.dtype)
        given_dy = dy
        if exchange:
            given_dy = self._run(lambda dy, own: exchange.send_rows(dy, exchange.first_places(own)), dy, flat.choices)

        def of_experts(own: Tokens, opened: Opened, dy: jax.Array, weights: Matrices) -> Gradients:
            return local.backward(own, opened, weights, dy)

        sums = self._run(of_experts, arrived or flat, opened, given_dy, weights=cast)
        if exchange:

            def fetch(rows: jax.Array, shares: jax.Array, choices: jax.Array) -> tuple[jax.Array, jax.Array]:
                places = exchange.first_places(choices)
                return exchange.fetch_rows(rows, places), exchange.fetch_shares(shares, places)

            def later(own: Tokens, dy: jax.Array, sums: Gradients, weights: Matrices) -> Gradients:
                return exchange.backward_later(own, weights, dy, sums)

            drows, dshares = self._run(fetch, sums.rows, sums.shares, flat.choices)
            sums = Gradients(drows, dshares, sums.weights)
            if exchange.may_overflow:
                sums = self._run(later, flat, dy, sums, weights=cast)
        dtokens: Any = self._joined(sums.rows, tokens.rows), None, self._joined(sums.shares, tokens.shares)
        return Tokens(*dtokens), Matrices(*map(self._summed, sums.weights, weights, self._weights))

    def _cast(self, weights: Matrices, dtype: jnp.dtype) -> Matrices:
        return Matrices(*(self._mode.pin(x.astype(dtype), spec) for x, spec in zip(weights, self._weights)))

    def _flat(self, tree: Any) -> Any:
        """From `[batch, length, ...]` to each device's tokens. Those that pad a piece are zeros, and choose nothing."""

        def flat(x: jax.Array) -> jax.Array:
            is_choice = jnp.issubdtype(x.dtype, jnp.integer)
            given = x + 1 if is_choice else x
            [own] = self._mode.per_device(lambda x: [x.reshape(-1, x.shape[2])], [(given, self._rows)], [self._own])
            return own - 1 if is_choice else own

        return jax.tree.map(flat, tree)

    def _joined(self, own: jax.Array, like: jax.Array) -> jax.Array:
        """The reverse of `_flat`, with the sum over the devices that split each expert."""
        shape = self._mode.local_shape(like.shape, self._rows)
        return self._mode.summed(lambda x: x.reshape(shape), [(own, self._own)], self._by_ffn, like.shape, self._rows)

    def _summed(self, own: jax.Array, like: jax.Array, spec: Spec) -> jax.Array:
        """A weight's gradient, with the sum over the devices that hold the same piece of it."""
        axes = tuple(axis for axis in self._own[0] if axis not in axes_of(spec))
        total = self._mode.summed(lambda x: x, [(own, self._own)], axes, like.shape, spec)
        return self._mode.pin(total, spec).astype(like.dtype)

    def _run(self, function: Callable[..., Any], *arguments: Any, weights: Matrices | None = None) -> Any:
        """`function(*arguments, weights)` on each device."""
        leaves, structure = jax.tree.flatten((*arguments, weights) if weights else arguments)
        specs = [self._own] * len(jax.tree.leaves(arguments)) + self._weights
        return self._mode.tree_per_device(
            _without_vmap(lambda *pieces: function(*jax.tree.unflatten(structure, pieces))),
            list(zip(leaves, specs)),
            self._own,
        )


def _kept(tree: Any) -> Any:
    return jax.tree.map(lambda x: checkpoint_name(x, WIDE_MATMUL), tree)


def _without_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap` a loop with a bound of its own would copy all that it carries in every turn, and a slice would
    become a gather. On one device the step's maps over replicas and stages have a single entry, which is taken out.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        def of_entry(at: Any) -> Any:
            return wrapped(*(x[at] if mapped else x for x, mapped in zip(arrays, is_mapped)))

        results = jax.tree.map(lambda x: x[None], of_entry(0)) if size == 1 else jax.lax.map(of_entry, jnp.arange(size))
        return results, jax.tree.map(lambda _: True, results)

    return wrapped
