"""A model with all that `ModelParts` allows: two stacks, a pattern, a pytree stream, side losses, metrics and state."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from spmdplan import nn
from spmdplan.model.parts import Aux, Block, ModelParts, Stack

VOCAB, HIDDEN, SLOTS, ROWS, LENGTH = 40, 16, 4, 16, 8
DENSE_LAYERS, REPEATS = 2, 3


class Bias(nnx.Variable):
    pass


def feed_forward(scope, ffn):
    return nn.FeedForward(
        scope,
        HIDDEN,
        ffn,
        norm=nn.RMSNorm(scope, HIDDEN, 1e-5),
        activation=jnp.tanh,
        dropout=0.1,
        std=0.15,
        out_std=0.15,
    )


class Attention(nnx.Module):
    def __init__(self, scope):
        self.query, self.key, self.value = (
            scope.normal(name, 0.15, embed=HIDDEN, heads=2, head_dim=8) for name in "qkv"
        )
        self.out = scope.normal("out", 0.15, heads=2, head_dim=8, embed=HIDDEN)


class Router(nnx.Module):
    def __init__(self, scope):
        self.scores = scope.normal("scores", 0.5, embed=HIDDEN, slots=SLOTS)
        self.mlp = feed_forward(scope.child("mlp"), 24)
        self.bias = Bias(jnp.zeros((REPEATS, SLOTS)))


class Mixed(nnx.Module):
    def __init__(self, key):
        scope = nn.Scope(key)
        self.tokens = scope.normal("tokens", 0.5, vocab=VOCAB, embed=HIDDEN)
        self.first_scores = scope.normal("first_scores", 0.5, vocab=VOCAB, slots=SLOTS)
        self.dense = feed_forward(scope.stack("dense", DENSE_LAYERS), 32)
        self.attention = Attention(scope.stack("attention", REPEATS))
        self.router = Router(scope.stack("router", REPEATS))


def entry(model, context):
    x = nn.embed(model.tokens, context.batch["inputs"], jnp.float32)
    return {"x": x, "routed": nn.embed(model.first_scores, context.batch["inputs"], jnp.float32)}


def dense(layer, stream, context):
    return stream | {"x": layer(stream["x"], context.keys)}, Aux()


def attend(layer, stream, context):
    y = nn.combine(nn.causal_attention(*nn.project(stream["x"], layer.query, layer.key, layer.value)), layer.out)
    return stream | {"x": stream["x"] + y}, Aux(losses={"size": 0.05 * jnp.square(y).mean()}, metrics={})


def route(layer, stream, context):
    shares = jax.nn.softmax(stream["x"] @ layer.scores.get_value() + layer.bias.get_value())
    routed = nn.named(stream["routed"] + shares, "batch", "length", "slots")
    aux = Aux(losses={"peak": 0.5 * jnp.square(shares).sum(-1).mean()}, metrics={"load": shares.mean((0, 1))})
    return {"x": layer.mlp(stream["x"], context.keys), "routed": routed}, aux


def balance(layer, metrics):
    """Not linear in the load, so it is right only if it sees the whole batch's."""
    layer.bias.set_value(layer.bias.get_value() + 0.1 * jnp.tanh(20 * (1 / SLOTS - metrics["load"])))
    return layer


def exit(model, stream, context):
    x, batch = stream["x"] / (1 + jnp.square(stream["routed"]).sum(-1, keepdims=True)), context.batch
    loss = nn.cross_entropy(x, model.tokens, batch["targets"], batch["mask"])
    return loss, {"size": jnp.square(x).mean(), "of_each_row": x.mean((1, 2))}


PARTS = ModelParts(
    entry=entry,
    stacks=(
        Stack((Block(lambda model: model.dense, dense),)),
        Stack((Block(lambda model: model.attention, attend), Block(lambda model: model.router, route, balance))),
    ),
    exit=exit,
)


def batch():
    """Rows count very different numbers of targets, so that the parts of the batch have unequal weights."""
    rng, shape = np.random.default_rng(0), (ROWS, LENGTH)
    inputs, targets = rng.integers(0, VOCAB, (2, *shape), np.int32)
    return {"inputs": inputs, "targets": targets, "mask": rng.random(shape) < np.linspace(0, 1, ROWS)[:, None]}
