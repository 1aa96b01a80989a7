"""Small models with no stages, in the styles in which people write their layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import spmdplan
from spmdplan.checks.verify import gradient_errors
from support.layouts import flat
from support.stock import HEADS, IMAGES, TOKENS, VOCAB, WIDTH, Case, cross_entropy
from support.tiny import pinned

KEY = jax.random.key(3)
X = np.random.default_rng(1).normal(size=(8, 6, 8)).astype("f4")


def job_of(case, optimizer=None, **pins):
    job = spmdplan.parallelize(case.init, case.loss, optimizer or optax.sgd(1), case.batch, **pinned(**pins))
    assert "could not be taken apart" not in notes(job)  # which would hide a fault of the finder's own
    return job


def stacks(job):
    return [stack["layers"] for stack in job.plan.to_dict()["stacks"] if stack["found"]]


def notes(job):
    return "\n".join(job.plan.to_dict()["notes"])


def assert_trains_as_on_one_device(case, optimizer, steps=1, **pins):
    """Against plain `jax.grad` and Optax on the user's own tree. It compares how far each array has moved."""
    job = job_of(case, optimizer, **pins)
    start = params = jax.jit(case.init)(KEY)
    state, moments = job.init(KEY), optimizer.init(params)
    key = jax.random.wrap_key_data(np.asarray(state.key))

    @jax.jit
    def step(params, moments, key):
        def loss(params):
            return case.loss(params, case.batch, key)

        value, gradients = jax.value_and_grad(loss)(params)
        more = {"value": value, "grad": gradients, "value_fn": loss}
        updates, moments = optax.with_extra_args_support(optimizer).update(gradients, moments, params, **more)
        return optax.apply_updates(params, updates), moments

    for index in range(steps):
        params, moments = step(params, moments, jax.random.fold_in(key, index))
        state, _ = job.step(state, case.batch)
    found, wanted = ({p: x - flat(start)[p] for p, x in flat(own).items()} for own in (job.params(state), params))
    assert found.keys() == wanted.keys()
    assert {path: error for path, error in gradient_errors(found, wanted).items() if not error < 1e-4} == {}
    return job, state


# Plain JAX: a gated block with a fused weight, looped over in each of the usual ways.


def layer_weights(key):
    first, second, third = jax.random.split(key, 3)
    shapes = {"fused": (first, (8, 32)), "down": (second, (16, 8)), "scale": (third, (8,))}
    return {name: jax.random.normal(*own) / 4 for name, own in shapes.items()}


def block(layer, x):
    gate, up = jnp.split(x * (1 + layer["scale"]) @ layer["fused"], 2, -1)
    return x + (jax.nn.silu(gate) * up) @ layer["down"]


def _layer(stack, index, axis=0):
    return jax.tree.map(lambda x: x[(slice(None),) * axis + (index,)], stack)


def _python_loop(layers, x, body=block):
    for layer in layers:
        x = body(layer, x)
    return x


def _scan(stack, x, body=block):
    return jax.lax.scan(lambda x, layer: (body(layer, x), None), x, stack)[0]


def _depth(stack):
    return len(stack["scale"])


LOOPS = {
    "loop": _python_loop,
    "jit": lambda layers, x: jax.jit(_python_loop, static_argnums=2)(layers, x, jax.jit(block)),
    "remat": lambda layers, x: _python_loop(layers, x, jax.checkpoint(block)),
    "scan": _scan,
    "scan of remat": lambda stack, x: _scan(stack, x, jax.checkpoint(block)),
    "scan of columns": lambda stack, x: _scan(jax.tree.map(lambda w: jnp.moveaxis(w, 1, 0), stack), x),
    "indexed": lambda stack, x: _python_loop([_layer(stack, index) for index in range(_depth(stack))], x),
    "fori_loop": lambda stack, x: jax.lax.fori_loop(0, _depth(stack), lambda i, x: block(_layer(stack, i), x), x),
    "scan of indices": lambda stack, x: jax.lax.scan(
        lambda x, i: (block(_layer(stack, i), x), None), x, jnp.arange(_depth(stack))
    )[0],
}


def plain(style="loop", layers=4):
    def init(key):
        keys = jax.random.split(key, layers + 1)
        each = [layer_weights(key) for key in keys[1:]]
        if style not in ("loop", "jit", "remat"):
            each = jax.tree.map(lambda *own: jnp.stack(own, int(style == "scan of columns")), *each)
        return {"layers": each, "out": jax.random.normal(keys[0], (8, 4)) / 3}

    return Case(init, lambda params, x, key: jnp.square(LOOPS[style](params["layers"], x) @ params["out"]).mean(), X)


# Flax.


def attend(q, k, v, mask):
    q, k, v = (x.reshape(*x.shape[:2], HEADS, -1) for x in (q, k, v))
    return linen.dot_product_attention(q, k, v, mask=mask).reshape(*q.shape[:2], -1)


class DecoderBlock(nnx.Module):
    """With a fused query, key and value, a mask that is kept as an array, and dropout that counts its draws."""

    def __init__(self, rngs, rate, length):
        self.norm, self.mask = nnx.LayerNorm(WIDTH, rngs=rngs), jnp.tri(length, dtype=bool)
        self.qkv, self.out = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.out(attend(*jnp.split(self.qkv(self.norm(x)), 3, -1), self.mask)))


class Decoder(nnx.Module):
    def __init__(self, key, layers, rate, length):
        rngs = nnx.Rngs(key)
        self.tokens = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.List([DecoderBlock(rngs, rate, length) for _ in range(layers)])

    def __call__(self, tokens):
        return self.tokens.attend(_python_loop(self.blocks, self.tokens(tokens), lambda block, x: block(x)))


def decoder(layers=4, rate=0.0):
    tokens = TOKENS["inputs"][:, :9]

    def loss(model, tokens, key):
        return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])

    return Case(lambda key: Decoder(key, layers, rate, 8), loss, tokens)


class Attention(linen.Module):
    @linen.compact
    def __call__(self, x, memory=None, mask=None):
        normed = linen.RMSNorm()(x)
        return x + linen.MultiHeadAttention(HEADS, use_bias=False)(normed, memory, mask=mask)


class Alternating(linen.Module):
    """Every other layer sees only a window, and both masks are made once."""

    @linen.compact
    def __call__(self, tokens):
        causal = linen.make_causal_mask(tokens, dtype=bool)
        masks = causal & ~jnp.tri(tokens.shape[1], k=-3, dtype=bool), causal
        x = linen.Embed(VOCAB, WIDTH)(tokens)
        for index in range(4):
            x = Attention(name=f"layer_{index}")(x, mask=masks[index % 2])
        return linen.Dense(VOCAB)(x)


class Translator(linen.Module):
    @linen.compact
    def __call__(self, source, inputs):
        embed = linen.Embed(VOCAB, WIDTH)
        x = embed(source)
        for index in range(2):
            x = Attention(name=f"encoder_{index}")(x)
        memory, x = linen.LayerNorm()(x), embed(inputs)
        for index in range(3):
            x = Attention(name=f"cross_{index}")(Attention(name=f"own_{index}")(x), memory)
        return embed.attend(x)


def _language(model, *names):
    def loss(variables, batch, key):
        return cross_entropy(model.apply(variables, *map(batch.get, names)), batch["targets"])

    return Case(lambda key: model.init(key, *map(TOKENS.get, names)), loss, TOKENS)


def alternating():
    return _language(Alternating(), "inputs")


def translator():
    return _language(Translator(), "source", "inputs")


class ResNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        def normed(x, features, stride=1):
            x = linen.Conv(features, (3, 3), stride, use_bias=False)(x)
            return linen.BatchNorm(use_running_average=False, momentum=0.9)(x)

        for features in (8, 16):
            x = jnp.tanh(normed(x, features, 2))
            for _ in range(2):
                x = x + normed(jnp.tanh(normed(x, features // 2)), features)
        return linen.Dense(10)(x.mean((1, 2)))


def resnet():
    def loss(variables, batch, key):
        logits, updates = ResNet().apply(variables, batch["images"], mutable=["batch_stats"])
        penalty = sum(jnp.square(x).sum() for x in jax.tree.leaves(variables["params"]) if x.ndim > 1)
        return cross_entropy(logits, batch["labels"]) + 0.01 * penalty, updates

    return Case(lambda key: ResNet().init(key, IMAGES["images"]), loss, IMAGES)
