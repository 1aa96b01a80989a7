"""Mixtral (Jiang et al., 2024): Mistral in which a router sends each token to a few of many feed-forward layers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
from flax import nnx

from spmdplan import InputError, nn
from spmdplan.model.parts import Aux
from spmdplan.nn.language_model import Reduced

from .llama import STD, Kind, Llama, LlamaSizes
from .mistral import WindowSizes
from .mixtral_hub import MixtralOnHub


@dataclass(frozen=True, kw_only=True)
class ExpertSizes(LlamaSizes):
    ffn: int | None = None  # type: ignore[assignment]  # only a dense layer needs it
    experts: int
    experts_per_token: int
    expert_ffn: int
    balance_loss: float = 0.001
    capacity_factor: float | None = None  # with none, no token is dropped

    def checked(self, seq_len: int) -> Self:
        if self.experts_per_token > self.experts:
            raise InputError(
                f"model.experts_per_token = {self.experts_per_token} is more than model.experts = {self.experts}; "
                f"use at most {self.experts}"
            )
        if self.capacity_factor == 0:
            raise InputError("model.capacity_factor = 0 drops every token; use 1.25, or leave it out to drop none")
        if self.ffn is None and (dense := [at for at, kind in enumerate(self.layer_kinds) if not kind.has_experts]):
            raise InputError(f"model.ffn is required, since layer {dense[0]} has no experts")
        return super().checked(seq_len)

    def idle_keys(self) -> dict[str, str]:
        has_dense = not all(kind.has_experts for kind in self.layer_kinds)
        return super().idle_keys() | (
            {} if has_dense else {"ffn": "no layer is dense; an expert's width is expert_ffn"}
        )

    @property
    def balance_weight(self) -> float:
        """Of one layer's measure of balance, which is `experts_per_token` at best. The layers are averaged."""
        return self.balance_loss / sum(kind.has_experts for kind in self.layer_kinds)

    def narrowed(self, reduced: Reduced) -> Self:
        experts = reduced(self.experts, 2 * self.experts_per_token)
        return replace(super().narrowed(reduced), experts=experts, expert_ffn=reduced(self.expert_ffn, 32))


@dataclass(frozen=True, kw_only=True)
class MixtralSizes(ExpertSizes, WindowSizes):
    rope_theta: float = 1e6

    @property
    def layer_kinds(self) -> tuple[Kind, ...]:
        return (Kind(self.window, has_experts=True),) * self.layers


class Mixture(nnx.Module):
    """Experts with their norm, dropout and residual, and the loss that spreads the tokens over them."""

    def __init__(self, scope: nn.Scope, sizes: ExpertSizes, **options: Any) -> None:
        counts = sizes.hidden, sizes.expert_ffn, sizes.experts, sizes.experts_per_token
        self.norm = sizes.make_norm(scope)
        self.experts = nn.Experts(
            scope.child("experts"), *counts, capacity_factor=sizes.capacity_factor, std=STD, **options
        )
        self.dropout, self.balance_weight = sizes.dropout, sizes.balance_weight

    def __call__(self, x: jax.Array, keys: jax.Array | None) -> tuple[jax.Array, Aux]:
        x = nn.named(x, "batch", "length", "embed")
        y, routing = self.experts(self.norm(x))
        x = nn.named(x + nn.dropout(y, self.dropout, keys), "batch", "length", "embed")
        balance = routing.balance.mean()
        losses = {"balance": self.balance_weight * balance} if self.balance_weight else {}
        return x, Aux(losses, {"balance": balance, "load": routing.load})


def _mixtral(layers: int, hidden: int, heads: int, ffn: int, balance_loss: float) -> MixtralSizes:
    experts: dict[str, Any] = {"experts": 8, "experts_per_token": 2, "expert_ffn": ffn, "balance_loss": balance_loss}
    return MixtralSizes(layers=layers, hidden=hidden, heads=heads, kv_heads=8, vocab=32000, **experts)


class Mixtral(Llama):
    sizes_type = MixtralSizes
    hub = MixtralOnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "mixtral-8x7b": _mixtral(32, 4096, 32, 14336, balance_loss=0.02),
        "mixtral-8x22b": _mixtral(56, 6144, 48, 16384, balance_loss=0.001),
    }

    def make_mlp(self, scope: nn.Scope, sizes: MixtralSizes, kind: Kind) -> Mixture:
        return Mixture(scope, sizes)
