"""Decoders as people write them, in Linen, NNX and plain JAX. They know nothing of spmdplan."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

Tree = Any


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """A model and its batch. Each model reads the fields that it needs."""

    layers: int
    hidden: int
    heads: int
    head_dim: int
    ffn: int
    vocab: int  # or the number of classes
    rows: int
    length: int  # in tokens, or an image's side in pixels
    kv_heads: int = 0
    window: int = 0
    target_length: int = 0
    patch: int = 0
    dropout: float = 0.0
    dtype: Any = jnp.bfloat16


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


def rotary_tables(sizes: Sizes) -> tuple[Array, Array]:
    frequencies = 10000.0 ** (-jnp.arange(0, sizes.head_dim, 2) / sizes.head_dim)
    angles = jnp.outer(jnp.arange(sizes.length), frequencies)[:, None]
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def causal_mask(length: int) -> Array:
    return jnp.tril(jnp.ones((length, length), bool))


def window_mask(length: int, window: int) -> Array:
    return jnp.triu(causal_mask(length), 1 - window)


def attend(q: Array, k: Array, v: Array, mask: Array | None = None, cap: float | None = None) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    if cap:
        scores = cap * jnp.tanh(scores / cap)
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


class GroupedAttention(nn.Module):
    sizes: Sizes
    cap: float | None = None

    @nn.compact
    def __call__(self, x: Array, cos: Array, sin: Array, mask: Array) -> Array:
        s, (rows, length, _) = self.sizes, x.shape
        dense = partial(nn.Dense, use_bias=False, dtype=s.dtype)
        q = dense(s.heads * s.head_dim, name="q")(x).reshape(rows, length, s.heads, s.head_dim)
        k = dense(s.kv_heads * s.head_dim, name="k")(x).reshape(rows, length, s.kv_heads, s.head_dim)
        v = dense(s.kv_heads * s.head_dim, name="v")(x).reshape(rows, length, s.kv_heads, s.head_dim)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        k, v = (jnp.repeat(each, s.heads // s.kv_heads, axis=2) for each in (k, v))
        return dense(s.hidden, name="out")(attend(q, k, v, mask, self.cap).reshape(rows, length, -1))


class GatedMlp(nn.Module):
    sizes: Sizes
    activation: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = partial(nn.Dense, use_bias=False, dtype=self.sizes.dtype)
        gate, up = dense(self.sizes.ffn, name="gate")(x), dense(self.sizes.ffn, name="up")(x)
        return dense(self.sizes.hidden, name="down")(self.activation(gate) * up)


class LlamaBlock(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x: Array, cos: Array, sin: Array, mask: Array) -> Array:
        norm = partial(nn.RMSNorm, dtype=self.sizes.dtype)
        x = x + GroupedAttention(self.sizes)(norm()(x), cos, sin, mask)
        return x + GatedMlp(self.sizes, nn.silu)(norm()(x))


class Llama(nn.Module):
    sizes: Sizes

    def setup(self) -> None:
        s = self.sizes
        self.tokens = nn.Embed(s.vocab, s.hidden, dtype=s.dtype)
        self.layers = [LlamaBlock(s) for _ in range(s.layers)]
        self.norm = nn.RMSNorm(dtype=s.dtype)
        self.head = nn.Dense(s.vocab, use_bias=False, dtype=s.dtype)

    def embed(self, batch: Tree) -> Array:
        return self.tokens(batch["inputs"])

    def loss(self, x: Array, batch: Tree) -> Array:
        return cross_entropy(self.head(self.norm(x)), batch["targets"]).mean()

    def __call__(self, batch: Tree) -> Array:
        x, (cos, sin), mask = self.embed(batch), rotary_tables(self.sizes), causal_mask(self.sizes.length)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        return self.loss(x, batch)


class GemmaBlock(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x: Array, cos: Array, sin: Array, mask: Array) -> Array:
        norm = partial(nn.RMSNorm, dtype=self.sizes.dtype)
        y = GroupedAttention(self.sizes, cap=50.0)(norm()(x), cos, sin, mask)
        x = x + norm()(y)
        y = GatedMlp(self.sizes, nn.gelu)(norm()(x))
        return x + norm()(y)


class Gemma(nn.Module):
    """Even layers see a sliding window, and odd ones all that came before."""

    sizes: Sizes

    def setup(self) -> None:
        s = self.sizes
        self.tokens = nn.Embed(s.vocab, s.hidden, dtype=s.dtype)
        self.layers = [GemmaBlock(s) for _ in range(s.layers)]
        self.norm = nn.RMSNorm(dtype=s.dtype)

    def embed(self, batch: Tree) -> Array:
        return self.tokens(batch["inputs"]) * self.sizes.hidden**0.5

    def loss(self, x: Array, batch: Tree) -> Array:
        return cross_entropy(30 * jnp.tanh(self.tokens.attend(self.norm(x)) / 30), batch["targets"]).mean()

    def __call__(self, batch: Tree) -> Array:
        s = self.sizes
        x, (cos, sin) = self.embed(batch), rotary_tables(s)
        local, whole = window_mask(s.length, s.window), causal_mask(s.length)
        for index, layer in enumerate(self.layers):
            x = layer(x, cos, sin, whole if index % 2 else local)
        return self.loss(x, batch)


class GptBlock(nnx.Module):
    def __init__(self, s: Sizes, rngs: nnx.Rngs) -> None:
        linear = partial(nnx.Linear, dtype=s.dtype, rngs=rngs)
        self.heads = s.heads
        self.attention_norm = nnx.LayerNorm(s.hidden, dtype=s.dtype, rngs=rngs)
        self.qkv, self.out = linear(s.hidden, 3 * s.hidden), linear(s.hidden, s.hidden)
        self.mlp_norm = nnx.LayerNorm(s.hidden, dtype=s.dtype, rngs=rngs)
        self.up, self.down = linear(s.hidden, s.ffn), linear(s.ffn, s.hidden)
        self.drop = nnx.Dropout(s.dropout, rngs=rngs) if s.dropout else nnx.identity

    def __call__(self, x: Array) -> Array:
        rows, length, _ = x.shape
        parts = jnp.split(self.qkv(self.attention_norm(x)), 3, axis=-1)
        q, k, v = (part.reshape(rows, length, self.heads, -1) for part in parts)
        x = x + self.drop(self.out(attend(q, k, v, causal_mask(length)).reshape(x.shape)))
        return x + self.drop(self.down(nnx.gelu(self.up(self.mlp_norm(x)))))


class Gpt(nnx.Module):
    def __init__(self, s: Sizes, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(s.vocab, s.hidden, dtype=s.dtype, rngs=rngs)
        self.positions = nnx.Embed(s.length, s.hidden, dtype=s.dtype, rngs=rngs)
        self.drop = nnx.Dropout(s.dropout, rngs=rngs) if s.dropout else nnx.identity
        self.blocks = nnx.List([GptBlock(s, rngs) for _ in range(s.layers)])
        self.norm = nnx.LayerNorm(s.hidden, dtype=s.dtype, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.drop(self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1])))
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))


def gpt_loss(model: Gpt, batch: Tree, key: Array) -> Array:
    tokens = batch["tokens"]
    return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()


def scanned_init(s: Sizes, key: Array) -> Tree:
    keys = iter(jax.random.split(key, 9))

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), shape) * s.hidden**-0.5

    layers = {
        "attention_norm": jnp.ones((s.layers, s.hidden)),
        "q": normal(s.layers, s.hidden, s.heads, s.head_dim),
        "k": normal(s.layers, s.hidden, s.kv_heads, s.head_dim),
        "v": normal(s.layers, s.hidden, s.kv_heads, s.head_dim),
        "out": normal(s.layers, s.heads, s.head_dim, s.hidden),
        "mlp_norm": jnp.ones((s.layers, s.hidden)),
        "gate": normal(s.layers, s.hidden, s.ffn),
        "up": normal(s.layers, s.hidden, s.ffn),
        "down": normal(s.layers, s.ffn, s.hidden),
    }
    ends = {"tokens": normal(s.vocab, s.hidden), "norm": jnp.ones(s.hidden), "head": normal(s.hidden, s.vocab)}
    return ends | {"layers": layers}


def rms_norm(x: Array, scale: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6) * scale).astype(x.dtype)


def scanned_block(layer: Tree, x: Array, cos: Array, sin: Array) -> Array:
    w = jax.tree.map(lambda weight: weight.astype(x.dtype), layer)
    y = rms_norm(x, w["attention_norm"])
    q, k, v = (jnp.einsum("ble,ehd->blhd", y, w[name]) for name in "qkv")
    y = jax.nn.dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True)
    x = x + jnp.einsum("blhd,hde->ble", y, w["out"])
    y = rms_norm(x, w["mlp_norm"])
    return x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]


def scanned_head(params: Tree, x: Array, batch: Tree) -> Array:
    return cross_entropy(rms_norm(x, params["norm"]) @ params["head"].astype(x.dtype), batch["targets"]).mean()


def scanned_loss(s: Sizes, params: Tree, batch: Tree, key: Array) -> Array:
    x, (cos, sin) = params["tokens"].astype(s.dtype)[batch["inputs"]], rotary_tables(s)
    x, _ = jax.lax.scan(jax.checkpoint(lambda x, layer: (scanned_block(layer, x, cos, sin), None)), x, params["layers"])
    return scanned_head(params, x, batch)
