"""Gemma 2 (Gemma Team, 2024): windows on every other layer, norms on both sides of each branch, GeGLU and soft caps.

Gemma 3 (2025) norms each head in place of the caps, and gives five layers in six a window and shorter waves.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from spmdplan import InputError, nn

from .gemma_hub import Gemma2OnHub, Gemma3OnHub
from .llama import Attention, Kind, Llama, gated_mlp
from .mistral import MistralSizes, WindowPattern
from .qwen import NormedAttention
from .rope import RopeType


@dataclass(frozen=True, kw_only=True)
class GemmaSizes(MistralSizes):
    norm_eps: float = 1e-6
    tie_embeddings: bool = True
    window: int = 4096
    query_scalar: int | None = None  # scores are divided by its root; the size of a head, unless given
    logit_cap: float = 0.0  # 0 for none

    def make_norm(self, scope: nn.Scope, size: int | None = None, name: str = "embed") -> nn.RMSNorm:
        return nn.RMSNorm(scope, size or self.hidden, self.norm_eps, name=name, plus_one=True)


@dataclass(frozen=True, kw_only=True)
class Gemma2Sizes(GemmaSizes):
    window_pattern: WindowPattern = "SF"
    logit_cap: float = 30.0
    attention_cap: float = 50.0


@dataclass(frozen=True, kw_only=True)
class Gemma3Sizes(GemmaSizes):
    window_pattern: WindowPattern = "SSSSSF"
    rope_theta: float = 1e6
    rope_type: RopeType = "linear"
    rope_local_theta: float = 1e4  # of the layers that have a window, whose waves are never slowed

    def checked(self, seq_len: int) -> Self:
        if self.rope_local_theta < 1:
            raise InputError(f"model.rope_local_theta = {self.rope_local_theta} is too small; use at least 1")
        return super().checked(seq_len)


class GemmaAttention(Attention):
    def __init__(self, scope: nn.Scope, sizes: GemmaSizes, window: int | None, cap: float = 0.0) -> None:
        super().__init__(scope, sizes, window)
        self.out_norm = sizes.make_norm(scope)
        self.scale, self.cap = (sizes.query_scalar or sizes.head_size) ** -0.5, cap or None

    def attend(self, positions: jax.Array | None, x: jax.Array, **options: Any) -> jax.Array:
        return self.out_norm(super().attend(positions, x, scale=self.scale, soft_cap=self.cap, **options))


class Gemma3Attention(GemmaAttention, NormedAttention):
    pass


class Gemma(Llama):
    def __init__(self, sizes: GemmaSizes, key: jax.Array, dtype: jax.typing.DTypeLike = jnp.float32) -> None:
        super().__init__(sizes, key, dtype)
        self.logit_soft_cap = sizes.logit_cap or None

    def make_mlp(self, scope: nn.Scope, sizes: GemmaSizes, kind: Kind) -> nn.FeedForward:
        return gated_mlp(scope, sizes, jax.nn.gelu, out_norm=sizes.make_norm(scope))

    def embed(self, tokens: jax.Array, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        x = super().embed(tokens, keys, positions)
        return x * jnp.asarray(x.shape[-1] ** 0.5, x.dtype)


class Gemma2(Gemma):
    sizes_type = Gemma2Sizes
    hub = Gemma2OnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "gemma-2-9b": Gemma2Sizes(layers=42, hidden=3584, heads=16, kv_heads=8, head_dim=256, ffn=14336, vocab=256000),
    }

    def make_attention(self, scope: nn.Scope, sizes: Gemma2Sizes, kind: Kind) -> Attention:
        return GemmaAttention(scope, sizes, kind.window, sizes.attention_cap)


class Gemma3(Gemma):
    sizes_type = Gemma3Sizes
    hub = Gemma3OnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "gemma-3-1b": Gemma3Sizes(
            layers=26, hidden=1152, heads=4, kv_heads=1, head_dim=256, ffn=6912, vocab=262144, window=512
        ),
    }

    def make_attention(self, scope: nn.Scope, sizes: Gemma3Sizes, kind: Kind) -> Attention:
        if kind.window:
            sizes = replace(sizes, rope_theta=sizes.rope_local_theta, rope_type="linear", rope_factor=1.0)
        return Gemma3Attention(scope, sizes, kind.window)
