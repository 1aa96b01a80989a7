"""A small model with experts, and its jobs."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from flax import nnx

import spmdplan
from spmdplan import nn
from spmdplan.model.parts import Aux, Block, ModelParts, Stack
from support.tiny import pinned

VOCAB, HIDDEN = 40, 16


class Layer(nnx.Module):
    def __init__(self, scope, tiny):
        self.norm = nn.RMSNorm(scope, HIDDEN, 1e-5)
        self.experts = nn.Experts(scope, HIDDEN, tiny.ffn, tiny.experts, tiny.per_token, std=0.3, **dict(tiny.options))


class Model(nnx.Module):
    def __init__(self, tiny, key):
        scope = nn.Scope(key)
        self.tokens = scope.normal("tokens", 0.5, vocab=VOCAB, embed=HIDDEN)
        self.layers = Layer(scope.stack("layers", tiny.layers), tiny)
        if tiny.favoured:
            self.layers.experts.bias.set_value(jnp.zeros((tiny.layers, tiny.experts)).at[:, tiny.favoured].set(9))


@dataclass(frozen=True)
class TinyExperts:
    experts: int = 6
    per_token: int = 2
    ffn: int = 12
    layers: int = 2
    rows: int = 8
    length: int = 32
    options: tuple = (("bias", True),)  # of `nn.Experts`
    favoured: tuple = ()  # the experts that every token chooses
    balance: float = 0.1
    cross_entropy: float = 1.0
    dtype: str = "float32"

    def init(self, key):
        return Model(self, key)

    @property
    def parts(self):
        def apply(layer, x, context):
            y, routing = layer.experts(layer.norm(x), context.batch["real"])
            balance = routing.balance.mean()
            return x + y, Aux({"balance": self.balance * balance}, {"balance": balance, "load": routing.load})

        def update(layer, metrics):
            layer.experts.rebalance(metrics["load"], 0.01)
            return layer

        def exit(model, x, context):
            total, weight = nn.cross_entropy(x, model.tokens, context.batch["targets"], context.batch["real"])
            return spmdplan.Weighted(self.cross_entropy * total, weight)

        block = Block(lambda model: model.layers, apply, update if dict(self.options).get("bias") else None)
        return ModelParts(
            entry=lambda model, context: nn.embed(model.tokens, context.batch["inputs"], self.dtype),
            stacks=(Stack((block,)),),
            exit=exit,
        )

    def batch(self, seed=0):
        """The rows are padded by very different amounts, and the first is all padding."""
        inputs, targets = np.random.default_rng(seed).integers(0, VOCAB, (2, self.rows, self.length), np.int32)
        real = np.arange(self.length) < np.linspace(0, 1.5 * self.length, self.rows)[:, None]
        return {"inputs": inputs, "targets": targets, "real": real}

    def job(self, optimizer, **pins):
        parts = self.parts
        return spmdplan.parallelize(self.init, parts.loss, optimizer, self.batch(), stages=parts, **pinned(**pins))
