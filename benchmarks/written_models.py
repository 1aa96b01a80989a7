"""Models as people write them, each with a twin that is staged by hand. `MODELS[name]("real")` or `("tiny")` gives one.

A twin restacks its model's own initial weights, so without dropout the two give the same loss from the same key. It has
a weight for each part of a fused one, and names the stream's dimensions. It uses no fused kernel that its model lacks.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import written_decoders as decoders
import written_encoders as encoders
from flax import nnx
from jax import Array
from written_decoders import Sizes, Tree, attend, causal_mask, cross_entropy, rotary_tables

from spmdplan import Stages
from spmdplan.model.parts import Aux, Block, Context, ModelParts, Stack
from spmdplan.nn import dropout, fold_keys, named

Size = Literal["real", "tiny"]


@dataclass(frozen=True)
class Model:
    init: Callable[[Array], Tree]
    loss: Callable[[Tree, Tree, Array], Array]
    batch: Tree  # shapes at the real size, and arrays at the tiny one
    twin_init: Callable[[Array], Tree]
    stages: Stages | ModelParts  # the twin's loss is `stages.loss`
    devices: int = 64


def _batch(s: Sizes, **fields: tuple[int | None, ...]) -> Tree:
    """Each field is the bound of its integers, or None for floats, and then the shape of one row."""
    rng = np.random.default_rng(0)

    def leaf(bound: int | None, *row: int) -> Any:
        shape, dtype = (s.rows, *row), np.int32 if bound else np.float32
        if s.rows > TINY.rows:
            return jax.ShapeDtypeStruct(shape, dtype)
        return (rng.integers(0, bound, shape) if bound else rng.normal(size=shape)).astype(dtype)

    return {name: leaf(*field) for name, field in fields.items()}


def _text(s: Sizes) -> Tree:
    return _batch(s, inputs=(s.vocab, s.length), targets=(s.vocab, s.length))


def _stream(x: Array) -> Array:
    return named(x, "batch", "length", "embed")


def _stacked(layers: Iterable[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)


def _unfused(layer: Tree, name: str, parts: Iterable[str]) -> Tree:
    """A layer whose dense `name` is cut into one for each part."""
    rest, parts = dict(layer), list(parts)
    cut = {kind: jnp.split(weight, len(parts), axis=-1) for kind, weight in rest.pop(name).items()}
    return rest | {part: {kind: cut[kind][index] for kind in cut} for index, part in enumerate(parts)}


def _linen(model: nn.Module, batch: Tree, stages: Stages | ModelParts, restack: Callable[[Tree], Tree]) -> Model:
    def init(key: Array) -> Tree:
        return model.init(key, jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape[1:]), leaf.dtype), batch))

    def loss(variables: Tree, batch: Tree, key: Array) -> Array:
        return model.apply(variables, batch)

    return Model(init, loss, batch, lambda key: restack(init(key)["params"]), stages)


def _looped(model: nn.Module, batch: Tree, block: Callable, group: Callable = list, ends: Any = None) -> Model:
    """For a Linen model with `embed`, `layers` and `loss`. `group` turns the list of its layers into the twin's.

    The twin takes `embed` and `loss` from the module `ends`, by default the model itself.
    """
    ends = ends or model

    def restack(params: Tree) -> Tree:
        layers = [params.pop(f"layers_{index}") for index in range(model.sizes.layers)]
        return {"params": params | {"stack": _stacked(group(layers))}}

    def embed(variables: Tree, batch: Tree, keys: Array) -> Tree:
        return jax.tree.map(lambda x: _stream(x) if x.ndim == 3 else x, ends.apply(variables, batch, method="embed"))

    stages = Stages(
        lambda variables: variables["params"]["stack"],
        embed,
        lambda layer, x, batch, keys: block(layer, x),
        partial(ends.apply, method="loss"),
    )
    return _linen(model, batch, stages, restack)


def llama(s: Sizes) -> Model:
    def block(layer: Tree, x: Array) -> Array:
        return decoders.LlamaBlock(s).apply({"params": layer}, _stream(x), *rotary_tables(s), causal_mask(s.length))

    return _looped(decoders.Llama(s), _text(s), block)


def gemma(s: Sizes) -> Model:
    def pair(layers: Tree, x: Array) -> Array:
        for name, mask in {"local": decoders.window_mask(s.length, s.window), "global": causal_mask(s.length)}.items():
            x = decoders.GemmaBlock(s).apply({"params": layers[name]}, _stream(x), *rotary_tables(s), mask)
        return x

    def pairs(layers: list[Tree]) -> list[Tree]:
        return [{"local": even, "global": odd} for even, odd in zip(layers[::2], layers[1::2])]

    return _looped(decoders.Gemma(s), _text(s), pair, pairs)


def gpt(s: Sizes) -> Model:
    def init(key: Array) -> decoders.Gpt:
        return decoders.Gpt(s, nnx.Rngs(key))

    def twin_init(key: Array) -> Tree:
        params = nnx.to_pure_dict(nnx.state(init(key), nnx.Param))
        return params | {"blocks": _stacked(_unfused(params["blocks"][i], "qkv", "qkv") for i in range(s.layers))}

    def dense(weights: Tree, x: Array) -> Array:
        return x @ weights["kernel"].astype(s.dtype) + weights["bias"].astype(s.dtype)

    def norm(weights: Tree, x: Array) -> Array:
        return nn.LayerNorm(dtype=s.dtype).apply({"params": weights}, x)

    def embed(params: Tree, batch: Tree, keys: Array) -> Array:
        tokens, positions = (params[name]["embedding"].astype(s.dtype) for name in ("tokens", "positions"))
        return _stream(dropout(jnp.take(tokens, batch["tokens"][:, :-1], axis=0) + positions, s.dropout, keys))

    def block(layer: Tree, x: Array, batch: Tree, keys: Array) -> Array:
        y = norm(layer["attention_norm"], _stream(x))
        q, k, v = (dense(layer[name], y).reshape(*x.shape[:2], s.heads, -1) for name in "qkv")
        y = dense(layer["out"], attend(q, k, v, causal_mask(s.length)).reshape(x.shape))
        x = x + dropout(y, s.dropout, fold_keys(keys, 0))
        y = dense(layer["down"], nn.gelu(dense(layer["up"], norm(layer["mlp_norm"], x))))
        return x + dropout(y, s.dropout, fold_keys(keys, 1))

    def head(params: Tree, x: Array, batch: Tree) -> Array:
        logits = norm(params["norm"], x) @ params["tokens"]["embedding"].astype(s.dtype).T
        return cross_entropy(logits, batch["tokens"][:, 1:]).mean()

    stages = Stages(lambda params: params["blocks"], embed, block, head)
    return Model(init, decoders.gpt_loss, _batch(s, tokens=(s.vocab, s.length + 1)), twin_init, stages)


def scanned(s: Sizes) -> Model:
    stages = Stages(
        lambda params: params["layers"],
        lambda params, batch, keys: _stream(params["tokens"].astype(s.dtype)[batch["inputs"]]),
        lambda layer, x, batch, keys: decoders.scanned_block(layer, _stream(x), *rotary_tables(s)),
        decoders.scanned_head,
    )
    init = partial(decoders.scanned_init, s)
    return Model(init, partial(decoders.scanned_loss, s), _text(s), init, stages)


def t5(s: Sizes) -> Model:
    """A block sees only its own weights, so the twin's stream holds a copy for each row of those that layers share."""
    model = encoders.T5(s)

    def restack(params: Tree) -> Tree:
        for side in ("encoder", "decoder"):
            params[f"{side}_stack"] = _stacked(params.pop(f"{side}_{index}") for index in range(s.layers))
        return params

    def entry(params: Tree, context: Context) -> Tree:
        x, y = model.apply({"params": params}, context.batch, method="embed")
        shared = {name: params[name] for name in ("encoder_bias", "decoder_bias", "encoder_norm")}
        return {"x": _stream(x), "y": y} | jax.tree.map(lambda w: jnp.broadcast_to(w, (len(x), *w.shape)), shared)

    def encode(layer: Tree, stream: Tree, context: Context) -> tuple[Tree, Aux]:
        bias = stream["encoder_bias"].astype(s.dtype)[:, :, encoders.distance_buckets(s.length, both_ways=True)]
        given = _stream(stream["x"]), encoders.padding_mask(context.batch), bias
        return stream | {"x": encoders.T5EncoderBlock(s).apply({"params": layer}, *given)}, Aux()

    def decode(layer: Tree, stream: Tree, context: Context) -> tuple[Tree, Aux]:
        bias = stream["decoder_bias"].astype(s.dtype)[:, :, encoders.distance_buckets(s.target_length, both_ways=False)]
        memory = decoders.rms_norm(stream["x"], stream["encoder_norm"]["scale"][:, None])
        given = stream["y"], memory, causal_mask(s.target_length), encoders.padding_mask(context.batch), bias
        return stream | {"y": encoders.T5DecoderBlock(s).apply({"params": layer}, *given)}, Aux()

    parts = ModelParts(
        entry=entry,
        stacks=(
            Stack((Block(lambda params: params["encoder_stack"], encode),)),
            Stack((Block(lambda params: params["decoder_stack"], decode),)),
        ),
        exit=lambda params, stream, context: model.apply({"params": params}, stream["y"], context.batch, method="loss"),
    )
    target = (s.vocab, s.target_length)
    return _linen(model, _batch(s, inputs=(s.vocab, s.length), decoder_inputs=target, targets=target), parts, restack)


class _UnfusedVitBlock(encoders.VitBlock):
    @nn.nowrap
    def project(self, x: Array) -> tuple[Array, ...]:
        s = self.sizes
        return tuple(nn.Dense(s.hidden, dtype=s.dtype, name=n)(x).reshape(*x.shape[:2], s.heads, -1) for n in "qkv")


class _BroadcastVit(encoders.Vit):
    def class_tokens(self, rows: int) -> Array:
        """A broadcast shows more plainly than a tile that the rows are independent, which microbatches need."""
        return jnp.broadcast_to(self.class_token.astype(self.sizes.dtype), (rows, 1, self.sizes.hidden))


def vit(s: Sizes) -> Model:
    return _looped(
        encoders.Vit(s),
        _batch(s, images=(None, s.length, s.length, 3), labels=(s.vocab,)),
        lambda layer, x: _UnfusedVitBlock(s).apply({"params": layer}, _stream(x)),
        lambda layers: [_unfused(layer, "qkv", "qkv") for layer in layers],
        _BroadcastVit(s),
    )


_MODULATIONS = ("shift", "scale", "gate", "mlp_shift", "mlp_scale", "mlp_gate")


class _UnfusedDitBlock(encoders.DitBlock):
    @nn.nowrap
    def modulations(self, condition: Array) -> list[Array]:
        active = nn.silu(condition)
        return [nn.Dense(self.sizes.hidden, dtype=self.sizes.dtype, name=name)(active) for name in _MODULATIONS]


def dit(s: Sizes) -> Model:
    image = (None, s.length, s.length, encoders.LATENT_CHANNELS)
    return _looped(
        encoders.Dit(s),
        _batch(s, latents=image, noise=image, timesteps=(encoders.TIMESTEPS,), labels=(s.vocab,)),
        lambda layer, stream: (_UnfusedDitBlock(s).apply({"params": layer}, _stream(stream[0]), stream[1]), stream[1]),
        lambda layers: [_unfused(layer, "modulation", _MODULATIONS) for layer in layers],
    )


def _sized(build: Callable[[Sizes], Model], real: Sizes, **tiny: Any) -> Callable[[Size], Model]:
    return lambda size: build({"real": real, "tiny": replace(TINY, **tiny)}[size])


TINY = Sizes(layers=4, hidden=32, heads=4, head_dim=8, ffn=48, vocab=64, rows=8, length=12, dtype=jnp.float32)
_8B = Sizes(layers=32, hidden=4096, heads=32, kv_heads=8, head_dim=128, ffn=14336, vocab=128256, rows=256, length=4096)
_70B = replace(_8B, layers=80, hidden=8192, heads=64, ffn=28672)
_GPT = Sizes(layers=48, hidden=1600, heads=25, head_dim=64, ffn=6400, vocab=50257, rows=512, length=1024)
_GEMMA = replace(_8B, layers=42, hidden=3584, heads=16, head_dim=256, vocab=256000, rows=128, length=8192, window=4096)
_T5 = Sizes(layers=24, hidden=4096, heads=64, head_dim=64, ffn=10240, vocab=32128, rows=2048, length=512)
_VIT = Sizes(layers=48, hidden=1664, heads=16, head_dim=104, ffn=8192, vocab=1000, rows=4096, length=224, patch=14)
_DIT = Sizes(layers=32, hidden=3072, heads=24, head_dim=128, ffn=12288, vocab=1000, rows=512, length=64, patch=2)

MODELS: dict[str, Callable[[Size], Model]] = {
    "llama-8b": _sized(llama, _8B, kv_heads=2),
    "llama-70b": _sized(llama, _70B, kv_heads=2, layers=6),
    "gpt-1.5b": _sized(gpt, _GPT),
    "gpt-1.5b-dropout": _sized(gpt, replace(_GPT, dropout=0.1), dropout=0.1),
    "scanned-70b": _sized(scanned, replace(_70B, vocab=32000), kv_heads=2),
    "gemma-9b": _sized(gemma, _GEMMA, kv_heads=2, layers=8, window=5),
    "t5-11b": _sized(t5, replace(_T5, target_length=114), target_length=6),
    "vit-2b": _sized(vit, _VIT, patch=4),
    "dit-5b": _sized(dit, _DIT, patch=2),
}
