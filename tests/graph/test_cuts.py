"""Where the batch is cut, and where the trace forbids it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import spmdplan
from spmdplan import nn
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Chip
from spmdplan.model.objective import Objective
from support import stock
from support.stock import with_derivative, with_residual
from support.tiny import Tiny, pinned

pytestmark = pytest.mark.every_jax

SGD = optax.sgd(1)


def recurrence(h, change=lambda x: x):
    """Its last state is not used, so the gradient of its carry starts as zeros."""
    return jax.lax.scan(lambda c, x: (change(y := jnp.tanh(c + x)), y), jnp.zeros(len(h)), h.T)[1].mean()


def with_side_loss(h):
    """The second input gets a gradient of its own, as a router's balancing loss does."""
    first = jax.custom_vjp(lambda x, side: x)
    first.defvjp(lambda x, side: (x, side), lambda side, dy: (dy, jnp.ones_like(side)))
    return first(h, jnp.square(h)).mean()


def doubled_until(limit, watch=lambda x: None):
    return jax.lax.while_loop(lambda x: x < limit, lambda x: watch(x) or 2 * x, 1.0)


def with_noise_from_rbg(h):
    keys = jax.vmap(lambda seed: jax.random.key(seed, impl="rbg"))(h[:, 0].astype(int))
    return (h * jax.vmap(jax.random.normal)(keys)[:, None]).mean()


def filled_beyond(dy):
    return dy.at[:, jnp.arange(1, 25)].get(mode="fill", fill_value=1)


def plus_counter(dy):
    return jax.lax.fori_loop(0, 3, lambda i, dy: dy + i.astype("f4"), dy)


TABLES = [jnp.full(24, 1.0 + n) for n in range(9)]
INDEPENDENT = {
    "recurrence": lambda h, key: recurrence(h),
    "relu and where": lambda h, key: jnp.where(h > 0.5, jax.nn.relu(h), 1 - h).mean(),
    "cond": lambda h, key: jax.lax.cond(jnp.ones(()) > 0, jnp.sin, jnp.ones_like, h).mean(),
    "remat of parts": lambda h, key: jax.checkpoint(lambda h: jnp.split(jnp.sin(h), 2, 1)[0][:, 1:])(h).mean(),
    "picked columns": lambda h, key: jnp.cumsum(h[:, jnp.array([3, 1, 3])], 1).mean(),
    "reversed gradient": lambda h, key: with_derivative(jnp.negative)(h).mean(),
    "squeezed column": lambda h, key: jnp.square(h[:, :1].squeeze(-1)).mean(),
    "mean": lambda h, key: h.mean(),
    "sum over rows": lambda h, key: h.sum() / len(h),
    "mean of row norms": lambda h, key: jnp.linalg.norm(h, axis=1).mean(),
    "two means": lambda h, key: h.mean() - 0.1 * jnp.square(h).mean(),
    "weighted": lambda h, key: spmdplan.Weighted(h.sum(), (h > 0).sum()),
    "weighted by size": lambda h, key: spmdplan.Weighted(h.sum(), h.size),
    "regularised": lambda h, key: h.mean() + 3,
    "aux of means and rows": lambda h, key: (h.mean(), {"share": (h > 0).mean(), "each": h.mean(0), "rows": h}),
    "aux that is a constant": lambda h, key: (h.mean(), 3),
    "squeezed rows": lambda h, key: jnp.square(h[:, :1].squeeze() - h[:, 1]).mean(),
    "weighted sum of sums": lambda h, key: spmdplan.Weighted(sum([h.sum(), 2 * jnp.sin(h).sum()]), (h > 0).sum()),
    "mean times the reciprocal": lambda h, key: h.sum() * (1 / len(h)),
    "mean of each column, mixed": lambda h, key: h.mean(0) @ jnp.arange(24.0),
    "gradient scaled by a constant": lambda h, key: optax.scale_gradient(h, 0.5).mean(),
    "gradient scaled by its own row": lambda h, key: with_residual(lambda dy, r: dy / abs(r).max(1)[:, None])(h).mean(),
    "loop that is not known": lambda h, key: (h * doubled_until(100)).mean(),
    "loop that prints": lambda h, key: (h * doubled_until(100, lambda x: jax.debug.print("{}", x))).mean(),
    "relu in bfloat16": lambda h, key: jax.nn.relu(h.astype("bfloat16"))[:, 1:].mean(),
    "barrier": lambda h, key: jnp.multiply(*jax.lax.optimization_barrier((h, h + 1))).mean(),
    "constant on a device": lambda h, key: (h * TABLES[0]).mean(),
    "picked by label": lambda h, key: jnp.take_along_axis(h, h.argmax(1)[:, None], 1).mean(),
    "rows merged": lambda h, key: jnp.square(h.reshape(-1, 4)).mean(),
}
COUPLED = {
    "regulariser over the rows": lambda h, key: (h.sum() + 3) / len(h),
    "scaled by the rows": lambda h, key: jnp.tanh(h / len(h)).mean(),
    "table made from the rows": lambda h, key: (h * np.linspace(0, len(h), 24)).mean(),
    "aux that is a largest": lambda h, key: (h.mean(), h.max()),
    "aux that is a count": lambda h, key: (h.mean(), (h > 0).sum()),
    "aux with its rows last": lambda h, key: (h.mean(), h.T),
    "clipped gradient": lambda h, key: with_derivative(lambda dy: dy / jnp.linalg.norm(dy))(h).mean(),
    "gradient with an offset": lambda h, key: with_derivative(lambda dy: dy + 0.01)(h).mean(),
    "gradient filled in": lambda h, key: with_derivative(lambda dy: dy.at[:, :2].set(1))(h).mean(),
    "gradient replaced": lambda h, key: with_derivative(jnp.ones_like)(h).mean(),
    "gradient of a side loss": lambda h, key: with_side_loss(h),
    "sorted gradient": lambda h, key: with_derivative(lambda dy: jax.lax.cummax(dy, 1))(h).mean(),
    "gradient in 8 bits": lambda h, key: with_derivative(lambda dy: dy.astype("float8_e5m2").astype("f4"))(h).mean(),
    "gradient clipped in a carry": lambda h, key: recurrence(h, with_derivative(lambda dy: jnp.clip(dy, -1, 1))),
    "centred gradient": lambda h, key: with_derivative(lambda dy: dy - dy.mean(0))(h).mean(),
    "bare squeeze": lambda h, key: jnp.cumsum(h.reshape(-1, 4, 6).squeeze(), 1).mean(),
    "sum": lambda h, key: h.sum(),
    "sum over a constant": lambda h, key: h.sum() / 8,
    "weighted by a constant": lambda h, key: spmdplan.Weighted(h.sum(), 8),
    "weighted with an offset": lambda h, key: spmdplan.Weighted(h.sum() + 1, (h > 0).sum()),
    "ratio": lambda h, key: h.sum() / (h > 0).sum(),
    "root of a mean": lambda h, key: jnp.sqrt(jnp.square(h).mean()),
    "batch norm": lambda h, key: jnp.square(h - h.mean(0)).mean(),
    "contrastive": lambda h, key: jax.nn.logsumexp(h @ h.T, 1).mean(),
    "largest": lambda h, key: h.max(0).mean(),
    "neighbours": lambda h, key: (h * jnp.roll(h, 1, 0)).mean(),
    "reversed": lambda h, key: (h * h[::-1]).mean(),
    "running sum": lambda h, key: jnp.cumsum(h, 0).mean(),
    "pairs": lambda h, key: jnp.square(h.reshape(-1, 2, 24).sum(1)).mean(),
    "by index": lambda h, key: (h * jnp.arange(len(h))[:, None]).mean(),
    "by a constant for each row": lambda h, key: (h * jnp.array([1.0, 2] * (len(h) // 2))[:, None]).mean(),
    "first row": lambda h, key: h[0].mean(),
    "loop over rows": lambda h, key: jax.lax.scan(lambda c, row: (c / 2 + row, c), h[0] * 0, h)[1].mean(),
    "gradient scaled by the rows": lambda h, key: optax.scale_gradient(h, len(h) ** -0.5).mean(),
    "shared gradient scaled by the rows": lambda h, key: optax.scale_gradient(h.mean(0), len(h)).mean(),
    "mean's gradient scaled by the rows": lambda h, key: optax.scale_gradient(h.mean(), len(h)),
    "gradient over the largest residual": lambda h, key: with_residual(lambda dy, r: dy / abs(r).max())(h).mean(),
    "gradient times a mean residual": lambda h, key: with_residual(lambda dy, r: dy * (r**2).mean(0))(h).mean(),
    "gradient by index": lambda h, key: with_derivative(lambda dy: dy * jnp.arange(len(dy))[:, None])(h).mean(),
    "gradient with noise": lambda h, key: with_residual(lambda dy, r: dy * jax.random.normal(r), key)(h).mean(),
    "gradient rounded": lambda h, key: with_derivative(lambda dy: jax.lax.reduce_precision(dy, 4, 3))(h).mean(),
    "gradient filled by a gather": lambda h, key: with_derivative(filled_beyond)(h).mean(),
    "gradient plus a counter": lambda h, key: with_derivative(plus_counter)(h).mean(),
    "noise from rbg keys": lambda h, key: with_noise_from_rbg(h),
    "rows counted by a sum": lambda h, key: h.mean() + 1 / jnp.ones_like(h[:, 0]).sum(),
    "rows counted by a loop": lambda h, key: (h * jax.lax.fori_loop(0, len(h), lambda i, c: c + 1, 0.0)).mean(),
    "rows counted in a loop that is not known": lambda h, key: (h * doubled_until(len(h))).mean(),
    "rows counted in a power": lambda h, key: (h ** len(h)).mean(),
    "rows counted in a slice": lambda h, key: h[:, len(h) : len(h) + 2].mean(),
    "rows counted in an integer": lambda h, key: (h * jnp.asarray(len(h) / 3).astype(int)).mean(),
    "constant on a device, by the rows": lambda h, key: (h * TABLES[len(h)]).mean(),
    "wiring by the rows": lambda h, key: jnp.subtract(*[jnp.sin(h), h][:: 1 if len(h) > 4 else -1]).mean(),
    "sign by the rows": lambda h, key: h.mean() if len(h) > 4 else -h.mean(),
    "damped below two rows": lambda h, key: h.mean() * min(1, len(h) / 2),
    "damped below four rows": lambda h, key: h.mean() * min(1, len(h) / 4),
    "aux that counts the rows": lambda h, key: (h.mean(), jnp.ones_like(h[:, 0]).sum()),
    "aux that is the rows' number": lambda h, key: (h.mean(), len(h)),
    "aux that loses its rows": lambda h, key: (h.mean(), h[:, 0].squeeze()),
    "random": lambda h, key: (h * jax.random.normal(key, h.shape[1:])).mean(),
}


def limit_at_single_rows(init, loss, batch):
    cuts = Graph(Objective(init, loss, SGD, batch, None), Chip("cpu")).cuts
    cuts.try_cut(8, 1)
    return cuts.limit("batch")


@pytest.mark.parametrize("name", [*INDEPENDENT, *COUPLED])
def test_rows_are_split_only_where_the_trace_shows_them_independent(name):
    def loss(params, x, key):
        return (INDEPENDENT | COUPLED)[name](jnp.tanh(x @ params["up"] + params["bias"]), key)

    limit = limit_at_single_rows(lambda key: {"up": jnp.zeros((6, 24)), "bias": jnp.zeros(24)}, loss, np.zeros((8, 6)))
    assert (limit is None) == (name in INDEPENDENT), limit


@pytest.mark.parametrize("model", [stock.gpt, stock.encoder_decoder])
def test_a_model_of_stock_layers_can_be_cut_to_single_rows(model):
    assert limit_at_single_rows(*model()) is None


def test_a_gradient_that_is_taken_from_some_rows_is_no_sum():
    shifted = jax.custom_vjp(lambda x, bias: x + bias)
    shifted.defvjp(lambda x, bias: (x + bias, None), lambda _, dy: (dy, dy.take(np.arange(2), 0, mode="clip").sum(0)))
    limit = limit_at_single_rows(lambda key: jnp.ones(3), lambda b, x, key: (shifted(x, b) * x).mean(), np.ones((8, 3)))
    assert limit.reason == "gather reduces over batch"


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="it cannot differentiate a function that makes a ref")
def test_what_passes_through_a_ref_is_not_seen_and_so_not_cut():
    def loss(scale, x, key):
        held = jax.new_ref(jnp.zeros(()))
        held[...] = float(len(x))
        return (x * scale * held[...]).mean()

    assert "reads state" in limit_at_single_rows(lambda key: jnp.ones(3), loss, np.ones((8, 3))).reason


def test_a_bfloat16_weight_that_a_stage_does_not_read_is_not_taken_for_one_that_it_moves():
    tiny, stages = Tiny("llama", dtype="bfloat16", tied=False), nn.LANGUAGE_MODEL_STAGES

    def init(key):
        return jax.tree.map(lambda x: x.astype("bfloat16"), tiny.init(key))

    job = spmdplan.parallelize(init, stages.loss, SGD, tiny.batch(), stages=stages, **pinned(cp=2, microbatches=2))
    assert "may change the result" not in str(job.plan)


def test_the_rows_keys_give_one_devices_dropout_where_the_default_keys_are_rbg():
    stages = spmdplan.Stages(
        lambda w: w, lambda w, x, keys: x, lambda w, h, x, keys: nn.dropout(h * w, 0.5, keys), lambda w, h, x: h.mean()
    )
    with jax.default_prng_impl("rbg"):
        x, pins = stock.IMAGES["images"], pinned(dp=2, pp=2, microbatches=2)
        job = spmdplan.parallelize(lambda key: jnp.ones((2, 3)), stages.loss, SGD, x, stages=stages, **pins)
        assert "may change the result" not in str(job.plan) and job.verify()


def wide_job(loss):
    """It fits only in four microbatches or more."""

    def init(key):
        return {"w": jax.random.normal(key, (8, 512)), "s": jnp.ones(())}

    x = np.random.default_rng(0).normal(size=(1024, 8)).astype("f4")
    cluster = {"device": "cpu", "devices": 1, "memory_gib": 0.002}
    return spmdplan.parallelize(init, lambda p, x, key: loss(jnp.tanh(x @ p["w"]), p["s"]), SGD, x, cluster=cluster)


@pytest.mark.parametrize(
    ("loss", "most", "note"),
    [
        (lambda h, s: (h * optax.scale_gradient(s, len(h) ** -0.5)).mean(), 1, "not cut into microbatches: a gradient"),
        (lambda h, s: (h * s).mean() * min(1, len(h) / 512), 2, "or more parts: the loss is not seen to be a mean"),
    ],
)
def test_a_cut_that_would_change_the_gradient_is_not_taken_even_to_fit(loss, most, note):
    plan = wide_job(loss).plan.to_dict()
    assert not plan["fits"] and plan["layout"]["microbatches"] == most
    assert any(note in line for line in plan["notes"])
    pin, change = plan["remedies"][:2]
    assert pin.startswith("pin parallel.microbatches = 4, which may change the result")
    assert "allows more microbatches" in change and note.partition(": ")[2] in change


def test_a_change_of_the_loss_is_no_remedy_where_microbatches_would_not_fit_either():
    cluster = {"device": "cpu", "devices": 1, "memory_gib": 0.002}
    x, init = np.ones((4, 2**20), "f4"), lambda key: jnp.ones(2**20)
    plan = spmdplan.parallelize(init, lambda w, x, key: (w * x).sum(), SGD, x, cluster=cluster).plan.to_dict()
    assert plan["remedies"] and not any("microbatches" in remedy for remedy in plan["remedies"])


def test_a_loss_that_changes_only_in_smaller_parts_is_cut_as_far_as_it_allows():
    job = wide_job(lambda h, s: (h * s).mean() * min(1, len(h) / 256))
    assert job.plan.fits and job.plan.to_dict()["layout"]["microbatches"] == 4
    assert job.verify()


@pytest.mark.parametrize("with_stages", [False, True])
def test_a_weight_that_only_a_custom_derivative_knows_of_gets_its_gradient(with_stages):
    """The gradient of `largest` is no sum over the rows, and `feedback` is read only on the way back."""
    watched = jax.custom_vjp(lambda h, largest, feedback: h)
    watched.defvjp(lambda h, _, feedback: (h, feedback), lambda feedback, dy: (dy * feedback, abs(dy).max(), None))

    def init(key):
        return {"w": jax.random.normal(key, (2, 3)), "largest": jnp.ones(()), "feedback": jnp.arange(3.0)}

    stages = spmdplan.Stages(
        lambda p: p["w"],
        lambda p, x, keys: x,
        lambda w, h, x, keys: h * w,
        lambda p, h, x: jnp.square(watched(h, p["largest"], p["feedback"])).mean(),
    )
    x, given = stock.IMAGES["images"], stages if with_stages else None
    job = spmdplan.parallelize(init, stages.loss, SGD, x, stages=given, **pinned(dp=2))
    assert "the batch is not cut into microbatches" in str(job.plan)
    assert job.verify()


def test_rows_and_length_are_compared_as_they_are_cut_together():
    """Either cut alone leaves 128 tokens in a part, and both leave 64."""
    tiny, stages = Tiny("llama", layers=1), nn.LANGUAGE_MODEL_STAGES
    damped = replace(stages, block=lambda w, x, b, k: w(x, k, None) * min(1, x.shape[0] * x.shape[1] / 128))

    def notes(**pins):
        return str(
            spmdplan.parallelize(tiny.init, damped.loss, SGD, tiny.batch(), stages=damped, **pinned(**pins)).plan
        )

    assert "may change the result" not in notes(microbatches=2) + notes(cp=2)
    assert "depends on the size of batch and length" in notes(microbatches=2, cp=2)


def test_cp_is_refused_for_an_embedding_that_pools_the_row():
    stages = spmdplan.Stages(
        lambda w: w,
        lambda w, x, keys: nn.named(x, "batch", "length", None).mean(1),
        lambda w, h, x, keys: jnp.tanh(h * w),
        lambda w, h, x: h.mean(),
    )
    with pytest.raises(ValueError, match="the embedding hands on a sum over length"):
        spmdplan.parallelize(lambda key: jnp.ones((2, 3)), stages.loss, SGD, np.ones((2, 4, 3)), None, stages, cp=2)


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda x: jnp.cumsum(x, 1), "cumsum mixes the entries of length"),
        (lambda x: x + jnp.arange(x.shape[1])[:, None], "iota depends on the index along length"),
        (lambda x: x + nn.positions(x.shape[1])[:, None] / x.shape[1], "the block computes with the size of length"),
        (lambda x: x * min(1, x.shape[1] / 8), "depends on the size of length"),
        (lambda x: optax.scale_gradient(x, x.shape[1]), "a gradient depends on the size of length"),
        (with_residual(lambda dy, x: dy * x.mean(1, keepdims=True)), "a sum over length feeds"),
    ],
)
def test_cp_is_refused_for_a_block_that_needs_its_whole_row(after, reason):
    stages, tiny = nn.LANGUAGE_MODEL_STAGES, Tiny("llama")
    mixing = spmdplan.Stages(stages.layers, stages.embed, lambda w, x, b, k: after(w(x, k, None)), stages.head)
    with pytest.raises(ValueError, match=reason):
        spmdplan.parallelize(tiny.init, mixing.loss, optax.sgd(1), tiny.batch(), stages=mixing, **pinned(cp=4))
