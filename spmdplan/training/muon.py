"""Optax's Muon, in two steps: the momentum works on each device's pieces, and only the rest needs whole matrices."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from spmdplan.config.schema import Optimizer
from spmdplan.layout.axes import EXPERTS, LAYERS
from spmdplan.layout.matrices import Matrices
from spmdplan.model.matrix_optimizer import EachMatrix
from spmdplan.nn.adapters import RANK
from spmdplan.nn.experts import ROUTER

_MOMENTUM, _ITERATIONS = 0.95, 5  # Optax's defaults
_RMS = 0.2  # of an update, about that of AdamW's, so that one learning rate serves both
_NOT_HIDDEN = {"vocab", "positions", ROUTER}  # the names of tables and routers


class Momentum(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # it hides tuple.count, and is Optax's name
    mu: Any


def parts_of(table: Optimizer, each_matrix: EachMatrix) -> dict[str, Any]:
    """The parts of a named chain. As in Optax's `muon`, Adam has Nesterov's momentum too, and one `eps` serves both."""

    def orthogonalized(updates: nnx.State, _: Any) -> nnx.State:
        matrices = matrices_in(updates)
        arrays = {path: own.get_value() for path, own in _by_path(updates) if path in matrices}
        results = each_matrix(partial(_orthogonal, table.eps), arrays, matrices)
        return jax.tree.map_with_path(lambda keys, x: results.get(_dotted(keys[:-1]), x), updates)

    adam = optax.scale_by_adam(table.b1, table.b2, table.eps, nesterov=True)
    return {
        "adam": optax.masked(adam, partial(_mask, False)),
        "muon": optax.masked(optax.GradientTransformation(_no_momentum, _with_momentum), partial(_mask, True)),
        "orthogonal": optax.stateless(orthogonalized),
    }


def matrices_in(state: nnx.State) -> dict[str, Matrices]:
    """The weights that take Muon: the matrices of the blocks, but for routers."""
    return {path: own for path, parameter in _by_path(state) if (own := _matrices_of(path, parameter))}


def matmuls(rows: int, columns: int) -> list[tuple[int, int, int, int]]:
    """Those of the Newton-Schulz iterations: `A = X X^T`, `A A`, and their sum times `X`."""
    short, long = sorted((rows, columns))
    return [(_ITERATIONS, short, n, k) for n, k in ((short, long), (short, short), (long, short))]


def _matrices_of(path: str, parameter: nnx.Param) -> Matrices | None:
    given = tuple(parameter.get_metadata().get("out_sharding") or ())
    if not path.startswith(f"{LAYERS}.") and given[:1] != (LAYERS,):
        return None
    in_layer = parameter.ndim - 1
    names = given[-in_layer:] if len(given) >= in_layer > 0 else (None,) * in_layer
    own = {at: name for at, name in enumerate(names, 1) if name != EXPERTS}
    sides = [name for name in own.values() if name != "head_dim"]
    if len(sides) < 2 or path.endswith("bias") or (_NOT_HIDDEN.intersection(sides) and RANK not in sides):
        return None
    if len(own) > 2 and None in sides:  # nothing says which of its dimensions belong together
        return None
    # A layer reads a weight's first dimension, or else writes its last: the stream's, or an adapter's rank.
    cut = -1 if sides[-1] in ("embed", RANK) else 1
    return Matrices(tuple(own)[:cut], tuple(own)[cut:])


def _orthogonal(eps: float, x: jax.Array) -> jax.Array:
    """With no momentum of its own, Optax's transformation only orthogonalizes."""
    plain = optax.contrib.scale_by_muon(ns_steps=_ITERATIONS, beta=0.0, eps=eps, nesterov=False)
    return plain.update(x, plain.init(x))[0] * (_RMS * max(x.shape) ** 0.5)


def _no_momentum(params: Any) -> Momentum:
    return Momentum(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params))


def _with_momentum(gradients: Any, state: Momentum, _: Any = None) -> tuple[Any, Momentum]:
    count, mu = state.count + 1, optax.tree.update_moment(gradients, state.mu, _MOMENTUM, 1)
    ahead = optax.tree.bias_correction(mu, _MOMENTUM, count + 1)
    now = optax.tree.bias_correction(gradients, _MOMENTUM, count)
    return optax.tree.update_moment(now, ahead, _MOMENTUM, 1), Momentum(count, mu)


def _mask(takes_muon: bool, state: nnx.State) -> Any:
    matrices = matrices_in(state)
    return jax.tree.map_with_path(lambda keys, _: (_dotted(keys[:-1]) in matrices) == takes_muon, state)


def _by_path(state: nnx.State) -> Iterator[tuple[str, nnx.Param]]:
    for keys, parameter in jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        yield _dotted(keys), parameter


def _dotted(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")
