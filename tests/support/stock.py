"""Models as users write them: from stock Flax layers, with no annotations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

from spmdplan import nn

RNG = np.random.default_rng(0)
ROWS, LENGTH, WIDTH, HEADS, VOCAB = 8, 12, 32, 4, 40
TOKENS = {name: RNG.integers(0, VOCAB, (ROWS, LENGTH), np.int32) for name in ("source", "inputs", "targets")}
IMAGES = {"images": RNG.normal(size=(ROWS, 8, 8, 3)).astype("f4"), "labels": RNG.integers(0, 10, ROWS, np.int32)}


class Case(NamedTuple):
    init: Any
    loss: Any
    batch: Any


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Block(nnx.Module):
    def __init__(self, rngs, width=WIDTH, **up):
        self.first_norm, self.second_norm = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs, **up), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.first_norm(x), mask=jnp.tri(x.shape[1], dtype=bool)[None, None])
        return x + self.down(nnx.gelu(self.up(self.second_norm(x))))


class GPT(nnx.Module):
    def __init__(self, key, layers, width):
        rngs = nnx.Rngs(key)
        self.tokens, self.positions = nnx.Embed(VOCAB, width, rngs=rngs), nnx.Embed(LENGTH, width, rngs=rngs)
        self.blocks = nnx.List([Block(rngs, width) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))


def gpt(layers=1, width=WIDTH):
    def loss(model, batch, key):
        return cross_entropy(model(batch["inputs"]), batch["targets"])

    return Case(lambda key: GPT(key, layers, width), loss, TOKENS)


def feed_forward(x):
    hidden = linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x)))
    return x + linen.Dense(WIDTH)(hidden)


class EncoderLayer(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        return feed_forward(x + linen.MultiHeadDotProductAttention(HEADS)(linen.LayerNorm()(x))), None


class VisionTransformer(linen.Module):
    @linen.compact
    def __call__(self, images):
        x = linen.Conv(WIDTH, (4, 4), strides=4)(images).reshape(len(images), -1, WIDTH)
        token = self.param("token", linen.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        x += self.param("positions", linen.initializers.normal(0.02), (1, x.shape[1], WIDTH))
        layers = linen.scan(linen.remat(EncoderLayer), {"params": 0}, split_rngs={"params": True}, length=2)
        x = linen.Dropout(0.1, deterministic=False)(layers(name="layers")(x)[0])
        return linen.Dense(10)(linen.LayerNorm()(x[:, 0]))


def vision_transformer():
    def loss(variables, batch, key):
        logits = VisionTransformer().apply(variables, batch["images"], rngs={"dropout": key})
        return cross_entropy(logits, batch["labels"]), {"accuracy": (logits.argmax(-1) == batch["labels"]).mean()}

    return Case(lambda key: VisionTransformer().init(key, IMAGES["images"]), loss, IMAGES)


def attention(x, memory, kv_heads, is_causal=False):
    """By hand, from flat projections."""
    sizes = (x, HEADS), (memory, kv_heads), (memory, kv_heads)
    q, k, v = (linen.Dense(heads * 8)(y).reshape(*y.shape[:2], heads, 8) for y, heads in sizes)
    return linen.Dense(WIDTH)(jax.nn.dot_product_attention(q, k, v, is_causal=is_causal).reshape(x.shape))


class EncoderDecoder(linen.Module):
    @linen.compact
    def __call__(self, source, inputs):
        embed = linen.Embed(VOCAB, WIDTH)
        memory, x = linen.LayerNorm()(EncoderLayer()(embed(source))[0]), embed(inputs)
        for _ in range(2):
            normed = linen.LayerNorm()(x)
            x += attention(normed, normed, HEADS // 2, is_causal=True)
            x = feed_forward(x + attention(linen.LayerNorm()(x), memory, HEADS))
        return linen.Dense(VOCAB)(x)


def encoder_decoder():
    def loss(variables, batch, key):
        return cross_entropy(EncoderDecoder().apply(variables, batch["source"], batch["inputs"]), batch["targets"])

    return Case(lambda key: EncoderDecoder().init(key, TOKENS["source"], TOKENS["inputs"]), loss, TOKENS)


class ConvNet(nnx.Module):
    """With batch statistics, and dropout that counts its own draws."""

    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.first = nnx.Conv(3, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(16, momentum=0.9, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.depthwise = nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs)
        self.second, self.head = nnx.Conv(16, 8, (3, 3), rngs=rngs), nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, images):
        x = nnx.max_pool(nnx.relu(self.norm(self.first(images))), (2, 2), (2, 2))
        x = nnx.avg_pool(nnx.relu(self.depthwise(self.second(x))), (2, 2), (2, 2))
        return self.head(self.dropout(x.reshape(len(x), -1)))


def conv_net():
    return Case(ConvNet, lambda model, batch, key: cross_entropy(model(batch["images"]), batch["labels"]), IMAGES)


class Layer(Block):
    def __call__(self, x, keys, positions):
        return super().__call__(x)


class Family(nn.LanguageModel):
    """Stock layers that follow the stage protocol."""

    sizes_type = nn.Sizes

    def __init__(self, sizes, key, dtype):
        first, second = jax.random.split(key)
        self.tokens = nnx.Embed(sizes.vocab, sizes.hidden, rngs=nnx.Rngs(first))
        self.layers = nnx.vmap(lambda key: Layer(nnx.Rngs(key), sizes.hidden))(jax.random.split(second, sizes.layers))

    def embed(self, tokens, keys, positions):
        return self.tokens(tokens)

    def unembed(self, x):
        return x, self.tokens.embedding


def with_derivative(change):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, dy: (change(dy),))
    return same


def with_residual(change, residual=None):
    """Its derivative is `change(dy, residual)`. The residual is its own input, unless another is given."""
    same = jax.custom_vjp(lambda x, kept: x)
    same.defvjp(lambda x, kept: (x, kept), lambda kept, dy: (change(dy, kept), None))
    return lambda x: same(x, x if residual is None else residual)
