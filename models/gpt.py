"""GPT-2 (Radford et al., 2019): learned positions, biases, pre-norm, tanh GELU and a tied head."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan import InputError, nn

from .gpt_hub import GPTOnHub

STD = 0.02


@dataclass(frozen=True, kw_only=True)
class GPTSizes(nn.Sizes):
    positions: int | None = None  # as many as a row has tokens, unless given
    norm_eps: float = 1e-5
    tie_embeddings: bool = True

    def checked(self, seq_len: int) -> Self:
        if self.positions is not None and seq_len > self.positions:
            raise InputError(
                f"data.seq_len = {seq_len} is more than the model's {self.positions} learned positions; "
                f"use {self.positions}, or set model.positions = {seq_len}"
            )
        return replace(super().checked(seq_len), positions=self.positions or seq_len)

    @property
    def out_std(self) -> float:
        """The paper scales the layers that write to the residual stream by the root of their number."""
        return STD * (2 * self.layers) ** -0.5


class Attention(nnx.Module):
    def __init__(self, scope: nn.Scope, sizes: GPTSizes) -> None:
        heads = {"heads": sizes.heads, "head_dim": sizes.head_size}
        self.norm = nn.LayerNorm(scope, sizes.hidden, sizes.norm_eps)
        self.query = scope.normal("query", STD, embed=sizes.hidden, **heads)
        self.key = scope.normal("key", STD, embed=sizes.hidden, **heads)
        self.value = scope.normal("value", STD, embed=sizes.hidden, **heads)
        self.out = scope.normal("out", sizes.out_std, **heads, embed=sizes.hidden)
        self.query_bias = scope.constant(0, **heads)
        self.key_bias = scope.constant(0, **heads)
        self.value_bias = scope.constant(0, **heads)
        self.out_bias = scope.constant(0, embed=sizes.hidden)
        self.dropout = sizes.dropout

    def __call__(self, x: jax.Array, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        return nn.residual(x, partial(self._attend, positions), self.norm, self.dropout, keys)

    def _attend(self, positions: jax.Array | None, x: jax.Array) -> jax.Array:
        projected = nn.project(x, self.query, self.key, self.value)
        q, k, v = map(nn.add_bias, projected, (self.query_bias, self.key_bias, self.value_bias))
        return nn.add_bias(nn.combine(nn.causal_attention(q, k, v, positions), self.out), self.out_bias)


class Block(nnx.Module):
    def __init__(self, scope: nn.Scope, sizes: GPTSizes) -> None:
        self.attention = Attention(scope.child("attention"), sizes)
        self.mlp = nn.FeedForward(
            scope.child("mlp"),
            sizes.hidden,
            sizes.ffn,
            norm=nn.LayerNorm(scope, sizes.hidden, sizes.norm_eps),
            activation=jax.nn.gelu,
            dropout=sizes.dropout,
            std=STD,
            out_std=sizes.out_std,
        )

    def __call__(self, x: jax.Array, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        return self.mlp(self.attention(x, nn.fold_keys(keys, 0), positions), nn.fold_keys(keys, 1))


def _gpt2(layers: int, hidden: int, heads: int) -> GPTSizes:
    return GPTSizes(layers=layers, hidden=hidden, heads=heads, ffn=4 * hidden, vocab=50257, positions=1024)


class GPT(nn.LanguageModel):
    sizes_type = GPTSizes
    hub = GPTOnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "gpt2": _gpt2(12, 768, 12),
        "gpt2-medium": _gpt2(24, 1024, 16),
        "gpt2-large": _gpt2(36, 1280, 20),
        "gpt2-xl": _gpt2(48, 1600, 25),
    }

    def __init__(self, sizes: GPTSizes, key: jax.Array, dtype: jax.typing.DTypeLike = jnp.float32) -> None:
        if sizes.positions is None:
            raise InputError("GPTSizes.positions is not set; give it, or use sizes.checked(seq_len)")
        scope = nn.Scope(key)
        table = {"vocab": sizes.vocab, "embed": sizes.hidden}
        self.tokens = scope.normal("tokens", STD, **table)
        self.positions = scope.normal("positions", STD / 2, positions=sizes.positions, embed=sizes.hidden)
        self.layers = Block(scope.stack("layers", sizes.layers), sizes)
        self.norm = nn.LayerNorm(scope, sizes.hidden, sizes.norm_eps)
        self.head = None if sizes.tie_embeddings else scope.normal("head", STD, **table)
        self.dropout, self.dtype = sizes.dropout, jnp.dtype(dtype)

    def embed(self, tokens: jax.Array, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        if positions is None:
            positions = jnp.broadcast_to(nn.positions(tokens.shape[1]), tokens.shape)
        x = nn.embed(self.tokens, tokens, self.dtype) + nn.embed(self.positions, positions, self.dtype)
        return nn.dropout(x, self.dropout, keys)

    def unembed(self, x: jax.Array) -> tuple[jax.Array, nnx.Param]:
        return self.norm(x), self.tokens if self.head is None else self.head
