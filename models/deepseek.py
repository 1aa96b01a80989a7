"""DeepSeek-V2 (DeepSeek-AI, 2024): latent attention, dense first layers, shared experts and routing by groups.

V3 scores the experts with sigmoids, and balances them with a bias that counts only when they are chosen.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan import InputError, nn
from spmdplan.config.values import Whole, within
from spmdplan.nn.language_model import Reduced, Update

from .deepseek_hub import DeepSeekOnHub
from .keys import Count
from .llama import STD, Block, Kind, Llama, gated_mlp
from .mixtral import ExpertSizes, Mixture
from .rope import RopeType

LATENT_EPS = 1e-6  # whatever the other norms have
_UNSET: Any = None  # `checked` fills it in from the other sizes, so that it follows them when a preset is shrunk


@dataclass(frozen=True, kw_only=True)
class DeepSeekSizes(ExpertSizes):
    """A head of the queries or keys has `head_dim` plain values, and then `rope_dim` that turn."""

    version: Annotated[Whole, within(2, 3)] = 3
    norm_eps: float = 1e-6
    rope_type: RopeType = "yarn"
    rope_original_length: int = 4096
    rope_interleaved: bool = True  # whether a pair is two neighbours, or one value from each half
    rope_dim: int = _UNSET
    value_dim: int = _UNSET
    query_rank: Count = _UNSET  # with 0, queries have no latent
    kv_rank: int = _UNSET
    dense_layers: Count = _UNSET
    shared_experts: Count = _UNSET
    expert_groups: int = _UNSET
    groups_per_token: int = _UNSET
    expert_scale: float = _UNSET  # multiplies the routed experts' result
    normalize_chosen: bool = _UNSET
    balance_loss: float = _UNSET

    def checked(self, seq_len: int) -> Self:
        sizes = replace(self, **{key: value for key, value in self._defaults().items() if getattr(self, key) is None})
        if sizes.kv_heads not in (None, sizes.heads):
            raise InputError(
                f"model.kv_heads = {sizes.kv_heads} is not model.heads = {sizes.heads}, and latent attention has keys "
                "for every head; leave it out"
            )
        if sizes.dense_layers > sizes.layers:
            raise InputError(
                f"model.dense_layers = {sizes.dense_layers} is more than model.layers = {sizes.layers}; "
                f"use at most {sizes.layers - 1} to have a layer of experts"
            )
        if sizes.version == 2 and sizes.normalize_chosen:
            raise InputError("model.normalize_chosen = true is only for model.version = 3; leave it out")
        sizes = super(DeepSeekSizes, sizes).checked(seq_len)
        sizes._require_room_in_groups()
        return sizes

    def _defaults(self) -> dict[str, Any]:
        """The papers' values, or less where the model is too small for them."""
        is_v3 = self.version == 3
        has_room = self.experts % 8 == 0 and self.experts >= max(16, 2 * self.experts_per_token)
        groups = self.expert_groups or (8 if is_v3 and has_room else 1)
        return {
            "rope_dim": 2 * max(self.head_size // 4, 1),
            "value_dim": self.head_size,
            "query_rank": min(1536, max(self.hidden // 2, 1)) if is_v3 else 0,
            "kv_rank": min(512, 2 * max(self.hidden // 8, 1)),
            "dense_layers": min(3 if is_v3 else 1, self.layers - 1) if self.ffn else 0,
            "shared_experts": 1 if is_v3 else 2,
            "expert_groups": groups,
            "groups_per_token": (groups + 1) // 2,
            "expert_scale": 2.5 if is_v3 else 1.0,
            "normalize_chosen": is_v3,
            "balance_loss": 1e-4 if is_v3 else 1e-3,
        }

    def _require_room_in_groups(self) -> None:
        self.require_divisor("expert_groups", "experts")
        groups, chosen, each = self.expert_groups, self.groups_per_token, self.experts // self.expert_groups
        if chosen > groups:
            raise InputError(
                f"model.groups_per_token = {chosen} is more than model.expert_groups = {groups}; use at most {groups}"
            )
        if each < self.group_best and groups > 1:
            raise InputError(
                f"model.expert_groups = {groups} leaves one of the {self.experts} experts in each, and a group is "
                "ranked by its best two; use fewer, or expert_groups = 1 with groups_per_token = 1"
            )
        if chosen * each < self.experts_per_token:
            raise InputError(
                f"model.groups_per_token = {chosen} leaves a token {chosen * each} experts to choose from, and "
                f"model.experts_per_token = {self.experts_per_token}; use at least {-(-self.experts_per_token // each)}"
            )

    @property
    def group_best(self) -> int:
        """How many of a group's best scores are summed to rank it."""
        return 2 if self.version == 3 else 1

    @property
    def rotary_dimension(self) -> tuple[str, int]:
        return "rope_dim", self.rope_dim

    @property
    def score_scale(self) -> float:
        """Under YaRN, the plain values of a head are lengthened too."""
        sharpening = self.sharpening(self.rope_mscale_all_dim or 0) if self.rope_type == "yarn" else 1
        return (self.head_size + self.rope_dim) ** -0.5 * sharpening**2

    @property
    def balance_weight(self) -> float:
        """The papers' loss is 1 at best in each layer, and the layers are summed."""
        return self.balance_loss / self.experts_per_token

    @property
    def layer_kinds(self) -> tuple[Kind, ...]:
        return tuple(Kind(has_experts=layer >= self.dense_layers) for layer in range(self.layers))

    def with_layer_kinds(self, kinds: Sequence[Kind]) -> Self:
        return replace(self, layers=len(kinds), dense_layers=sum(not kind.has_experts for kind in kinds))

    def narrowed(self, reduced: Reduced) -> Self:
        in_group = max(self.group_best, -(-2 * self.experts_per_token // self.groups_per_token))
        return replace(
            super().narrowed(reduced),
            experts=reduced(self.experts, in_group * self.expert_groups, self.expert_groups),
            rope_dim=min(self.rope_dim, 4),
            value_dim=min(self.value_dim, 8),
            query_rank=reduced(self.query_rank, 24),
            kv_rank=reduced(self.kv_rank, 16),
        )


class LatentAttention(nnx.Module):
    """Keys and values are unfolded from one short vector for each token. All heads share the key's turning part."""

    def __init__(self, scope: nn.Scope, sizes: DeepSeekSizes) -> None:
        embed, rank, plain = {"embed": sizes.hidden}, sizes.query_rank, sizes.head_size
        self.norm = sizes.make_norm(scope)
        self.query_latent = scope.normal("query_latent", STD, **embed, query_rank=rank) if rank else None
        self.query_norm = nn.RMSNorm(scope, rank, LATENT_EPS, name="query_rank") if rank else None
        source = {"query_rank": rank} if rank else embed
        self.query = scope.normal("query", STD, **source, heads=sizes.heads, head_dim=plain + sizes.rope_dim)
        self.rope_key = scope.normal("rope_key", STD, **embed, rope_dim=sizes.rope_dim)
        self.latent = scope.normal("latent", STD, **embed, kv_rank=sizes.kv_rank)
        self.latent_norm = nn.RMSNorm(scope, sizes.kv_rank, LATENT_EPS, name="kv_rank")
        self.key_value = scope.normal(
            "key_value", STD, kv_rank=sizes.kv_rank, heads=sizes.heads, kv_dim=plain + sizes.value_dim
        )
        self.out = scope.normal("out", STD, heads=sizes.heads, value_dim=sizes.value_dim, **embed)
        self.sizes = sizes

    def __call__(self, x: jax.Array, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        return nn.residual(x, partial(self._attend, positions), self.norm, self.sizes.dropout, keys)

    def _attend(self, positions: jax.Array | None, x: jax.Array) -> jax.Array:
        first = self.query if self.query_latent is None else self.query_latent
        q, latent, shared = nn.project(x, first, self.latent, self.rope_key)
        if self.query_norm is not None:
            [q] = nn.project(self.query_norm(q), self.query)
        [key_value] = nn.project(self.latent_norm(latent), self.key_value)
        q, turning = jnp.split(q, [self.sizes.head_size], axis=-1)
        k, v = jnp.split(key_value, [self.sizes.head_size], axis=-1)
        shared = nn.named(self._rotated(shared[:, :, None], positions), "batch", "length", None, "rope_dim")
        shared = jnp.broadcast_to(shared, turning.shape)
        q, k = jnp.concatenate([q, self._rotated(turning, positions)], -1), jnp.concatenate([k, shared], -1)
        return nn.combine(nn.causal_attention(q, k, v, positions, scale=self.sizes.score_scale), self.out)

    def _rotated(self, x: jax.Array, positions: jax.Array | None) -> jax.Array:
        if self.sizes.rope_interleaved:  # the order within a head is free, as long as queries and keys share it
            x = jnp.concatenate([jax.lax.slice_in_dim(x, first, None, 2, axis=3) for first in (0, 1)], -1)
        return self.sizes.rotate(x, positions)


def _rebalanced(block: Block, metrics: Mapping[str, jax.Array]) -> Block:
    block.mlp.experts.rebalance(metrics["load"])
    return block


def _deepseek(mscale: float, **sizes: Any) -> DeepSeekSizes:
    return DeepSeekSizes(head_dim=128, rope_factor=40, rope_mscale=mscale, rope_mscale_all_dim=mscale, **sizes)


class DeepSeek(Llama):
    sizes_type = DeepSeekSizes
    hub = DeepSeekOnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "deepseek-v2-lite": _deepseek(
            0.707, version=2, layers=27, hidden=2048, heads=16, ffn=10944, vocab=102400,
            experts=64, experts_per_token=6, expert_ffn=1408,
        ),
        "deepseek-v3": _deepseek(
            1.0, version=3, layers=61, hidden=7168, heads=128, ffn=18432, vocab=129280,
            experts=256, experts_per_token=8, expert_ffn=2048,
        ),
    }  # fmt: skip

    def make_attention(self, scope: nn.Scope, sizes: DeepSeekSizes, kind: Kind) -> LatentAttention:
        return LatentAttention(scope, sizes)

    def make_mlp(self, scope: nn.Scope, sizes: DeepSeekSizes, kind: Kind) -> nnx.Module:
        if not kind.has_experts:
            return gated_mlp(scope, sizes)
        return Mixture(
            scope,
            sizes,
            scores="sigmoid" if sizes.version == 3 else "softmax",
            bias=sizes.version == 3,
            normalize=sizes.normalize_chosen,
            scale=sizes.expert_scale,
            groups=sizes.expert_groups,
            groups_per_token=sizes.groups_per_token,
            group_best=sizes.group_best if sizes.expert_groups > 1 else 1,
            shared_ffn=sizes.shared_experts * sizes.expert_ffn,
        )

    @classmethod
    def state_update(cls, sizes: DeepSeekSizes, kind: Any) -> Update | None:
        return _rebalanced if sizes.version == 3 and sizes.balance_loss and kind.has_experts else None
