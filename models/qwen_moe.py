"""Qwen3-MoE (Yang et al., 2025): Qwen3's attention and Mixtral's router, over many small experts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

from flax import nnx

from spmdplan import nn

from .keys import letters, pattern_of, repeated
from .llama import Attention, Kind, Llama, gated_mlp
from .mixtral import MixtralSizes, Mixture
from .qwen import NormedAttention
from .qwen_hub import Qwen3MoEOnHub
from .rope import RopeType


@dataclass(frozen=True, kw_only=True)
class Qwen3MoESizes(MixtralSizes):
    norm_eps: float = 1e-6
    rope_type: RopeType = "yarn"
    rope_original_length: int = 32768
    expert_pattern: Annotated[str, letters(D="a dense layer", E="experts")] = "E"
    normalize_chosen: bool = True  # whether the weights of a token's experts are made to add up to 1

    @property
    def layer_kinds(self) -> tuple[Kind, ...]:
        return tuple(Kind(self.window, own == "E") for own in repeated(self.expert_pattern, self.layers))

    def with_layer_kinds(self, kinds: Sequence[Kind]) -> Self:
        pattern = pattern_of(["E" if kind.has_experts else "D" for kind in kinds])
        return replace(self, layers=len(kinds), expert_pattern=pattern)


def _qwen3(layers: int, hidden: int, heads: int, ffn: int) -> Qwen3MoESizes:
    experts: dict[str, Any] = {"experts": 128, "experts_per_token": 8, "expert_ffn": ffn}
    return Qwen3MoESizes(layers=layers, hidden=hidden, heads=heads, kv_heads=4, head_dim=128, vocab=151936, **experts)


class Qwen3MoE(Llama):
    sizes_type = Qwen3MoESizes
    hub = Qwen3MoEOnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "qwen3-30b-a3b": _qwen3(48, 2048, 32, 768),
        "qwen3-235b-a22b": _qwen3(94, 4096, 64, 1536),
    }

    def make_attention(self, scope: nn.Scope, sizes: Qwen3MoESizes, kind: Kind) -> Attention:
        return NormedAttention(scope, sizes, kind.window)

    def make_mlp(self, scope: nn.Scope, sizes: Qwen3MoESizes, kind: Kind) -> nnx.Module:
        return Mixture(scope, sizes, normalize=sizes.normalize_chosen) if kind.has_experts else gated_mlp(scope, sizes)
