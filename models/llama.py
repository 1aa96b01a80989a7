"""Llama (Touvron et al., 2023): RMSNorm, rotary embeddings, grouped-query attention and SwiGLU.

The families that came after it are its subclasses, and each changes what its own paper does.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan import nn
from spmdplan.nn.stacks import stacked

from .llama_hub import LlamaOnHub
from .rope import RotarySizes

STD = 0.02


class Kind(NamedTuple):
    """How one layer may differ from the next. In Llama, none does."""

    window: int | None = None
    has_experts: bool = False


@dataclass(frozen=True, kw_only=True)
class LlamaSizes(RotarySizes):
    kv_heads: int | None = None  # as many as heads, unless given
    norm_eps: float = 1e-5
    tie_embeddings: bool = False

    def checked(self, seq_len: int) -> Self:
        sizes = replace(super().checked(seq_len), kv_heads=self.kv_heads or self.heads)
        self.require_divisor("kv_heads", "heads")
        return sizes

    @property
    def layer_kinds(self) -> tuple[Kind, ...]:
        return (Kind(),) * self.layers

    def make_norm(self, scope: nn.Scope, size: int | None = None, name: str = "embed") -> nn.RMSNorm:
        return nn.RMSNorm(scope, size or self.hidden, self.norm_eps, name=name)


class Attention(nnx.Module):
    def __init__(self, scope: nn.Scope, sizes: LlamaSizes, window: int | None = None) -> None:
        heads = {"heads": sizes.heads, "head_dim": sizes.head_size}
        kv_heads = {"kv_heads": sizes.kv_heads or sizes.heads, "head_dim": sizes.head_size}
        self.norm = sizes.make_norm(scope)
        self.query = scope.normal("query", STD, embed=sizes.hidden, **heads)
        self.key = scope.normal("key", STD, embed=sizes.hidden, **kv_heads)
        self.value = scope.normal("value", STD, embed=sizes.hidden, **kv_heads)
        self.out = scope.normal("out", STD, **heads, embed=sizes.hidden)
        self.sizes, self.window = sizes, window

    def __call__(self, x: jax.Array, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        return nn.residual(x, partial(self.attend, positions), self.norm, self.sizes.dropout, keys)

    def heads(self, x: jax.Array) -> list[jax.Array]:
        """Queries, keys and values."""
        return nn.project(x, self.query, self.key, self.value)

    def attend(self, positions: jax.Array | None, x: jax.Array, **options: Any) -> jax.Array:
        q, k, v = self.heads(x)
        q, k = (self.sizes.rotate(y, positions) for y in (q, k))
        return nn.combine(nn.causal_attention(q, k, v, positions, window=self.window, **options), self.out)


class Block(nnx.Module):
    def __init__(self, attention: Any, mlp: Any) -> None:
        self.attention, self.mlp = attention, mlp

    def __call__(self, x: jax.Array, keys: jax.Array | None, positions: jax.Array | None) -> Any:
        return self.mlp(self.attention(x, nn.fold_keys(keys, 0), positions), nn.fold_keys(keys, 1))


def gated_mlp(scope: nn.Scope, sizes: LlamaSizes, activation: Any = jax.nn.silu, **options: Any) -> nn.FeedForward:
    options |= {"gated": True, "bias": False, "dropout": sizes.dropout, "std": STD, "out_std": STD}
    return nn.FeedForward(scope, sizes.hidden, sizes.ffn, norm=sizes.make_norm(scope), activation=activation, **options)


def _llama3(layers: int, hidden: int, heads: int, ffn: int) -> LlamaSizes:
    return LlamaSizes(
        layers=layers, hidden=hidden, heads=heads, kv_heads=8, ffn=ffn, vocab=128256, rope_theta=5e5, rope_factor=8
    )


class Llama(nn.LanguageModel):
    sizes_type: ClassVar[type[nn.Sizes]] = LlamaSizes
    hub: ClassVar[nn.HubFormat] = LlamaOnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "llama-2-7b": LlamaSizes(layers=32, hidden=4096, heads=32, ffn=11008, vocab=32000),
        "llama-3.2-1b": replace(_llama3(16, 2048, 32, 8192), rope_factor=32, tie_embeddings=True),
        "llama-3.1-8b": _llama3(32, 4096, 32, 14336),
        "llama-3.1-70b": _llama3(80, 8192, 64, 28672),
        "llama-3.1-405b": _llama3(126, 16384, 128, 53248),
    }

    def __init__(self, sizes: LlamaSizes, key: jax.Array, dtype: jax.typing.DTypeLike = jnp.float32) -> None:
        def block(scope: nn.Scope, kind: Kind) -> Block:
            attention = self.make_attention(scope.child("attention"), sizes, kind)
            return Block(attention, self.make_mlp(scope.child("mlp"), sizes, kind))

        scope = nn.Scope(key)
        table = {"vocab": sizes.vocab, "embed": sizes.hidden}
        self.tokens = scope.normal("tokens", STD, **table)
        self.layers = stacked(scope, sizes.layer_kinds, block)
        self.norm = sizes.make_norm(scope)
        self.head = None if sizes.tie_embeddings else scope.normal("head", STD, **table)
        self.dropout, self.dtype = sizes.dropout, jnp.dtype(dtype)

    def make_attention(self, scope: nn.Scope, sizes: Any, kind: Kind) -> nnx.Module:
        return Attention(scope, sizes, kind.window)

    def make_mlp(self, scope: nn.Scope, sizes: Any, kind: Kind) -> nnx.Module:
        return gated_mlp(scope, sizes)

    def embed(self, tokens: jax.Array, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        return nn.dropout(nn.embed(self.tokens, tokens, self.dtype), self.dropout, keys)

    def unembed(self, x: jax.Array) -> tuple[jax.Array, nnx.Param]:
        return self.norm(x), self.tokens if self.head is None else self.head
