"""A mixture of experts: a router, the gated feed-forwards that it chooses among, and any that all tokens share."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from spmdplan.errors import InputError
from spmdplan.layout.axes import BATCH
from spmdplan.nn.adapters import is_frozen
from spmdplan.nn.feed_forward import Function
from spmdplan.nn.linear import combine, project
from spmdplan.nn.parameters import Scope
from spmdplan.ops.experts import NONE, Mixture
from spmdplan.ops.names import ROWS, named, noted
from spmdplan.ops.remat import CHOICES
from spmdplan.ops.routing import Choice, Tally

_SCORES: dict[str, tuple[Function, Function]] = {
    "softmax": (jax.nn.softmax, jax.nn.log_softmax),
    "sigmoid": (jax.nn.sigmoid, jax.nn.log_sigmoid),
}
ROUTER = "router"  # the logical name of the dimension along which a router scores the experts
_LOG_LEAST_TOTAL = math.log(1e-20)  # DeepSeek adds this to the sum by which it divides
_EVEN = 2e-6  # a load this near the mean differs from it only by rounding, which depends on the layout


class Routing(NamedTuple):
    """How evenly one call used its experts."""

    balance: jax.Array  # `[batch]`: each row's balance loss, which is the number of choices where all is even
    load: jax.Array  # `[experts]`: how often each was chosen, over an even share of all the tokens


class RouterBias(nnx.Variable):
    """State that is saved with the weights, and that no gradient changes."""


class Experts(nnx.Module):
    """Each token goes through `per_token` of the experts, and their results are weighed by the router's scores.

    - `scores` is "softmax" or "sigmoid". With `normalize` a token's weights add up to 1. `scale` multiplies them.
    - A token chooses only within its best `groups_per_token` of `groups` equal runs of the experts. A group is ranked
      by the sum of its `group_best` best scores.
    - `bias` adds to the scores, only to choose, a vector that `rebalance` moves.
    - `shared_ffn` is the width of one more feed-forward, which every token goes through.
    - With a `capacity_factor`, an expert takes only that many times an even share of a row's tokens: the first ones.
    """

    def __init__(
        self,
        scope: Scope,
        hidden: int,
        ffn: int,
        experts: int,
        per_token: int,
        *,
        activation: Function = jax.nn.silu,
        scores: Literal["softmax", "sigmoid"] = "softmax",
        normalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        groups_per_token: int | None = None,
        group_best: int = 1,
        bias: bool = False,
        shared_ffn: int = 0,
        capacity_factor: float | None = None,
        std: float = 0.02,
    ) -> None:
        if not isinstance(scope, Scope):
            raise InputError(f"nn.Experts takes an nn.Scope(key) first, not a {type(scope).__name__}")
        if not callable(activation):
            raise InputError(f"nn.Experts: activation = {activation!r} must be a function, such as jax.nn.gelu")
        self._choice = Choice(per_token, groups, groups if groups_per_token is None else groups_per_token, group_best)
        _check(experts, self._choice, scores, capacity_factor)
        self._tally, self._mixture = Tally(experts, capacity_factor), Mixture(experts, activation, capacity_factor)
        self.count = experts  # which a matrix's shape does not tell under ep, where a device is given only its own
        self._weighing = scores, normalize, float(scale)

        self.router = scope.normal("router", std, embed=hidden, router=experts)
        self.gate = scope.normal("gate", std, experts=experts, embed=hidden, expert_mlp=ffn)
        self.up = scope.normal("up", std, experts=experts, embed=hidden, expert_mlp=ffn)
        self.down = scope.normal("down", std, experts=experts, expert_mlp=ffn, embed=hidden)
        zeros = scope.constant(0, router=experts)
        self.bias = RouterBias(zeros.get_value(), **zeros.get_metadata()) if bias else None
        inward, outward = {"embed": hidden, "shared_mlp": shared_ffn}, {"shared_mlp": shared_ffn, "embed": hidden}
        self.shared_gate = scope.normal("shared_gate", std, **inward) if shared_ffn else None
        self.shared_up = scope.normal("shared_up", std, **inward) if shared_ffn else None
        self.shared_down = scope.normal("shared_down", std, **outward) if shared_ffn else None

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> tuple[jax.Array, Routing]:
        """`x` is `[batch, length, embed]`. A token whose `mask` is false is padding, and is not routed or counted."""
        hidden = self.router.shape[-2]
        if x.ndim != 3 or x.shape[2] != hidden:
            raise InputError(f"nn.Experts takes [batch, length, {hidden}], not an array of shape {x.shape}")
        if mask is not None and mask.shape != x.shape[:2]:
            raise InputError(f"nn.Experts takes a mask of shape {x.shape[:2]}, [batch, length], not {mask.shape}")
        x = named(x, *ROWS, "embed")
        # Whole along the row, or sequence parallelism would spread back to the batch, which the loss must then gather.
        mask = noted(jnp.ones(x.shape[:2], bool) if mask is None else named(mask.astype(bool), BATCH, None), *ROWS)
        choices, shares, routing = self._route(x, mask)
        weights = self.gate, self.up, self.down
        mixture = replace(self._mixture, is_trained=not all(map(is_frozen, weights)))
        y = mixture(x, choices, shares, *(own.get_value() for own in weights))
        if self.shared_gate is not None and self.shared_up is not None and self.shared_down is not None:
            gate, up = project(x, self.shared_gate, self.shared_up, wide=True)
            y += combine(self._mixture.activation(gate) * up, self.shared_down)
        return y, routing

    def rebalance(self, load: jax.Array, rate: float = 1e-3) -> None:
        """Moves the bias by `rate` toward an even load, and keeps its mean. `load` must be the whole batch's."""
        if self.bias is None:
            raise InputError("these experts have no bias to move; make them with bias=True")
        mean = load.mean(-1, keepdims=True)
        change = jnp.where(jnp.abs(mean - load) > _EVEN * mean, rate * jnp.sign(mean - load), 0)
        self.bias.set_value(self.bias.get_value() + change - change.mean(-1, keepdims=True))

    def _route(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array, Routing]:
        """In float32, and by logarithms, so that scores too small for float32 still have shares and gradients."""
        kind, normalize, scale = self._weighing
        logits = named(x.astype(jnp.float32) @ self.router.get_value().astype(jnp.float32), *ROWS, ROUTER)
        score, log_score = _SCORES[kind]
        log_scores, ranked = log_score(logits), logits  # which are in the scores' order, and have been rounded less
        if self.bias is not None or self._choice.group_best > 1:
            ranked = score(logits) + (0 if self.bias is None else self.bias.get_value())
        # Kept under every remat. Made again, a near tie could round the other way, and the two passes would differ.
        choices = checkpoint_name(self._choice(jax.lax.stop_gradient(ranked)), CHOICES)
        pressures, has_room = self._tally(choices, mask)

        is_chosen = choices[..., None] == noted(jnp.arange(logits.shape[-1]), ROUTER)
        chosen = jnp.where(is_chosen, log_scores[..., None, :], 0).sum(-1)
        if normalize:
            chosen -= jnp.logaddexp(jax.nn.logsumexp(chosen, -1, keepdims=True), _LOG_LEAST_TOTAL)
        balance = (pressures * jax.nn.softmax(log_scores)).sum(-1).mean(-1)
        counted = (is_chosen.any(-2) & mask[..., None]).astype(jnp.float32)
        load = counted.mean((0, 1)) * (logits.shape[-1] / choices.shape[-1])
        return jnp.where(has_room, choices, NONE), scale * jnp.exp(chosen), Routing(balance, load)


def _check(experts: int, choice: Choice, scores: str, capacity_factor: float | None) -> None:
    if scores not in _SCORES:
        raise InputError(f'nn.Experts: scores = {scores!r} is not known; use "softmax" or "sigmoid"')
    if capacity_factor is not None and not 0 < capacity_factor < math.inf:
        raise InputError(f"nn.Experts: capacity_factor = {capacity_factor} must be above 0; None drops nothing")
    if choice.groups < 1 or experts % choice.groups:
        raise InputError(f"nn.Experts: groups = {choice.groups} does not divide the {experts} experts")
    in_group = experts // choice.groups
    limits = {
        "groups_per_token": choice.groups,
        "group_best": in_group,
        "per_token": in_group * choice.groups_per_token,
    }
    for name, most in limits.items():
        if not 1 <= getattr(choice, name) <= most:
            groups = f", with {choice.groups} groups of {in_group}" if choice.groups > 1 else ""
            raise InputError(f"nn.Experts: {name} = {getattr(choice, name)} is out of range{groups}; use 1 to {most}")
