"""Qwen2 (Yang et al., 2024) adds biases to queries, keys and values. Qwen3 (2025) norms each head instead."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import jax

from spmdplan import nn

from .llama import Attention, Kind, Llama, LlamaSizes
from .mistral import MistralSizes
from .qwen_hub import Qwen2OnHub, Qwen3OnHub
from .rope import RopeType


@dataclass(frozen=True, kw_only=True)
class QwenSizes(MistralSizes):
    norm_eps: float = 1e-6
    rope_theta: float = 1e6
    rope_type: RopeType = "yarn"
    rope_original_length: int = 32768


class BiasedAttention(Attention):
    def __init__(self, scope: nn.Scope, sizes: LlamaSizes, window: int | None) -> None:
        super().__init__(scope, sizes, window)
        kv_heads = {"kv_heads": sizes.kv_heads or sizes.heads, "head_dim": sizes.head_size}
        self.query_bias = scope.constant(0, heads=sizes.heads, head_dim=sizes.head_size)
        self.key_bias = scope.constant(0, **kv_heads)
        self.value_bias = scope.constant(0, **kv_heads)

    def heads(self, x: jax.Array) -> list[jax.Array]:
        return list(map(nn.add_bias, super().heads(x), (self.query_bias, self.key_bias, self.value_bias)))


class NormedAttention(Attention):
    """Each head of the queries and the keys is normed before it turns. All heads share the two norms' weights."""

    def __init__(self, scope: nn.Scope, sizes: LlamaSizes, window: int | None) -> None:
        super().__init__(scope, sizes, window)
        self.query_norm = sizes.make_norm(scope, sizes.head_size, "head_dim")
        self.key_norm = sizes.make_norm(scope, sizes.head_size, "head_dim")

    def heads(self, x: jax.Array) -> list[jax.Array]:
        q, k, v = super().heads(x)
        return [self.query_norm(q), self.key_norm(k), v]


class Qwen2(Llama):
    sizes_type = QwenSizes
    hub = Qwen2OnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "qwen2.5-0.5b": QwenSizes(
            layers=24, hidden=896, heads=14, kv_heads=2, ffn=4864, vocab=151936, tie_embeddings=True
        ),
        "qwen2.5-7b": QwenSizes(layers=28, hidden=3584, heads=28, kv_heads=4, ffn=18944, vocab=152064),
    }

    def make_attention(self, scope: nn.Scope, sizes: QwenSizes, kind: Kind) -> Attention:
        return BiasedAttention(scope, sizes, kind.window)


def _qwen3(layers: int, hidden: int, heads: int, ffn: int) -> QwenSizes:
    return QwenSizes(layers=layers, hidden=hidden, heads=heads, kv_heads=8, head_dim=128, ffn=ffn, vocab=151936)


class Qwen3(Llama):
    sizes_type = QwenSizes
    hub = Qwen3OnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "qwen3-0.6b": replace(_qwen3(28, 1024, 16, 3072), tie_embeddings=True),
        "qwen3-8b": _qwen3(36, 4096, 32, 12288),
        "qwen3-32b": _qwen3(64, 5120, 64, 25600),
    }

    def make_attention(self, scope: nn.Scope, sizes: QwenSizes, kind: Kind) -> Attention:
        return NormedAttention(scope, sizes, kind.window)
