"""An encoder with a decoder, a ViT and a diffusion transformer as people write them. They know nothing of spmdplan."""

import math
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from written_decoders import GatedMlp, Sizes, Tree, attend, causal_mask, cross_entropy

BUCKETS, FARTHEST = 32, 128
LATENT_CHANNELS, TIMESTEPS = 4, 1000


def distance_buckets(length: int, both_ways: bool) -> Array:
    """For each query and key, a row of T5's table: one for each near distance, and then logarithmically fewer."""
    behind = jnp.arange(length)[:, None] - jnp.arange(length)
    count = BUCKETS // 2 if both_ways else BUCKETS
    distance, near = jnp.abs(behind) if both_ways else jnp.maximum(behind, 0), count // 2
    far = near + (jnp.log(jnp.maximum(distance, 1) / near) / math.log(FARTHEST / near) * near).astype(jnp.int32)
    bucket = jnp.where(distance < near, distance, jnp.minimum(far, count - 1))
    return bucket + count * (behind < 0) if both_ways else bucket


def padding_mask(batch: Tree) -> Array:
    return (batch["inputs"] > 0)[:, None, None, :]


class T5Attention(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x: Array, memory: Array, mask: Array, bias: Array | None = None) -> Array:
        s = self.sizes
        dense = partial(nn.DenseGeneral, use_bias=False, dtype=s.dtype)
        q, k, v = (dense((s.heads, s.head_dim), name=name)(y) for name, y in zip("qkv", (x, memory, memory)))
        return dense(s.hidden, axis=(-2, -1), name="out")(nn.dot_product_attention(q, k, v, bias, mask, dtype=s.dtype))


class T5EncoderBlock(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x: Array, mask: Array, bias: Array) -> Array:
        norm = partial(nn.RMSNorm, dtype=self.sizes.dtype)
        y = norm()(x)
        x = x + T5Attention(self.sizes)(y, y, mask, bias)
        return x + GatedMlp(self.sizes, nn.gelu)(norm()(x))


class T5DecoderBlock(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x: Array, memory: Array, mask: Array, memory_mask: Array, bias: Array) -> Array:
        norm = partial(nn.RMSNorm, dtype=self.sizes.dtype)
        y = norm()(x)
        x = x + T5Attention(self.sizes)(y, y, mask, bias)
        x = x + T5Attention(self.sizes)(norm()(x), memory, memory_mask)
        return x + GatedMlp(self.sizes, nn.gelu)(norm()(x))


class T5(nn.Module):
    """All the layers of a stack share one learned bias of relative positions."""

    sizes: Sizes

    def setup(self) -> None:
        s = self.sizes
        self.tokens = nn.Embed(s.vocab, s.hidden, dtype=s.dtype)
        self.encoder_bias = self.param("encoder_bias", nn.initializers.normal(0.1), (s.heads, BUCKETS))
        self.decoder_bias = self.param("decoder_bias", nn.initializers.normal(0.1), (s.heads, BUCKETS))
        self.encoder = [T5EncoderBlock(s) for _ in range(s.layers)]
        self.decoder = [T5DecoderBlock(s) for _ in range(s.layers)]
        self.encoder_norm, self.decoder_norm = nn.RMSNorm(dtype=s.dtype), nn.RMSNorm(dtype=s.dtype)
        self.head = nn.Dense(s.vocab, use_bias=False, dtype=s.dtype)

    def embed(self, batch: Tree) -> tuple[Array, Array]:
        return self.tokens(batch["inputs"]), self.tokens(batch["decoder_inputs"])

    def loss(self, y: Array, batch: Tree) -> Array:
        return cross_entropy(self.head(self.decoder_norm(y)), batch["targets"]).mean()

    def __call__(self, batch: Tree) -> Array:
        s = self.sizes
        (x, y), padding, causal = self.embed(batch), padding_mask(batch), causal_mask(s.target_length)
        bias = self.encoder_bias[None, :, distance_buckets(s.length, both_ways=True)].astype(s.dtype)
        for layer in self.encoder:
            x = layer(x, padding, bias)
        memory = self.encoder_norm(x)
        bias = self.decoder_bias[None, :, distance_buckets(s.target_length, both_ways=False)].astype(s.dtype)
        for layer in self.decoder:
            y = layer(y, memory, causal, padding, bias)
        return self.loss(y, batch)


class Mlp(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x: Array) -> Array:
        s = self.sizes
        return nn.Dense(s.hidden, dtype=s.dtype, name="down")(nn.gelu(nn.Dense(s.ffn, dtype=s.dtype, name="up")(x)))


class VitBlock(nn.Module):
    sizes: Sizes

    @nn.nowrap
    def project(self, x: Array) -> tuple[Array, ...]:
        s, (rows, length, _) = self.sizes, x.shape
        qkv = nn.Dense(3 * s.hidden, dtype=s.dtype, name="qkv")(x).reshape(rows, length, 3, s.heads, s.head_dim)
        return qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        s = self.sizes
        q, k, v = self.project(nn.LayerNorm(dtype=s.dtype)(x))
        x = x + nn.Dense(s.hidden, dtype=s.dtype, name="out")(attend(q, k, v).reshape(x.shape))
        return x + Mlp(s)(nn.LayerNorm(dtype=s.dtype)(x))


class Vit(nn.Module):
    sizes: Sizes

    def setup(self) -> None:
        s, small = self.sizes, nn.initializers.normal(0.02)
        self.patches = nn.Conv(s.hidden, (s.patch, s.patch), s.patch, padding="VALID", dtype=s.dtype)
        self.class_token = self.param("class_token", small, (1, 1, s.hidden))
        self.positions = self.param("positions", small, (1, 1 + (s.length // s.patch) ** 2, s.hidden))
        self.layers = [VitBlock(s) for _ in range(s.layers)]
        self.norm = nn.LayerNorm(dtype=s.dtype)
        self.head = nn.Dense(s.vocab, dtype=s.dtype)

    def class_tokens(self, rows: int) -> Array:
        return jnp.tile(self.class_token.astype(self.sizes.dtype), (rows, 1, 1))

    def embed(self, batch: Tree) -> Array:
        s, rows = self.sizes, len(batch["images"])
        x = self.patches(batch["images"]).reshape(rows, -1, s.hidden)
        return jnp.concatenate([self.class_tokens(rows), x], axis=1) + self.positions.astype(s.dtype)

    def loss(self, x: Array, batch: Tree) -> Array:
        return cross_entropy(self.head(self.norm(x)[:, 0]), batch["labels"]).mean()

    def __call__(self, batch: Tree) -> Array:
        x = self.embed(batch)
        for layer in self.layers:
            x = layer(x)
        return self.loss(x, batch)


def modulated(x: Array, shift: Array, scale: Array) -> Array:
    return nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * (1 + scale[:, None]) + shift[:, None]


class DitBlock(nn.Module):
    sizes: Sizes

    @nn.nowrap
    def modulations(self, condition: Array) -> list[Array]:
        fused = nn.Dense(6 * self.sizes.hidden, dtype=self.sizes.dtype, name="modulation")
        return jnp.split(fused(nn.silu(condition)), 6, axis=-1)

    @nn.compact
    def __call__(self, x: Array, condition: Array) -> Array:
        s = self.sizes
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulations(condition)
        x = x + gate[:, None] * nn.MultiHeadAttention(s.heads, dtype=s.dtype)(modulated(x, shift, scale))
        return x + mlp_gate[:, None] * Mlp(s)(modulated(x, mlp_shift, mlp_scale))


class Dit(nn.Module):
    """It predicts the noise that was added to an image's latents, under a cosine schedule."""

    sizes: Sizes

    def setup(self) -> None:
        s = self.sizes
        dense = partial(nn.Dense, dtype=s.dtype)
        self.patches = nn.Conv(s.hidden, (s.patch, s.patch), s.patch, padding="VALID", dtype=s.dtype)
        self.positions = self.param("positions", nn.initializers.normal(0.02), ((s.length // s.patch) ** 2, s.hidden))
        self.time = nn.Sequential([dense(s.hidden), nn.silu, dense(s.hidden)])
        self.labels = nn.Embed(s.vocab, s.hidden, dtype=s.dtype)
        self.layers = [DitBlock(s) for _ in range(s.layers)]
        self.modulation, self.head = dense(2 * s.hidden), dense(s.patch**2 * LATENT_CHANNELS)

    def embed(self, batch: Tree) -> tuple[Array, Array]:
        s, steps = self.sizes, batch["timesteps"]
        angle = (jnp.pi / 2 * steps / TIMESTEPS)[:, None, None, None]
        noisy = jnp.cos(angle) * batch["latents"] + jnp.sin(angle) * batch["noise"]
        x = self.patches(noisy).reshape(len(steps), -1, s.hidden) + self.positions.astype(s.dtype)
        phases = steps[:, None] * 10000.0 ** (-jnp.arange(128) / 128)
        return x, self.time(jnp.concatenate([jnp.cos(phases), jnp.sin(phases)], -1)) + self.labels(batch["labels"])

    def loss(self, stream: tuple[Array, Array], batch: Tree) -> Array:
        (x, condition), patch, side = stream, self.sizes.patch, self.sizes.length // self.sizes.patch
        x = self.head(modulated(x, *jnp.split(self.modulation(nn.silu(condition)), 2, axis=-1)))
        x = x.reshape(len(x), side, side, patch, patch, -1).swapaxes(2, 3).reshape(batch["noise"].shape)
        return jnp.square(x - batch["noise"]).mean()

    def __call__(self, batch: Tree) -> Array:
        x, condition = self.embed(batch)
        for layer in self.layers:
            x = layer(x, condition)
        return self.loss((x, condition), batch)
