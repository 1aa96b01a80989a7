"""A fused weight is split by head, however the model cuts its product."""

import jax
import jax.numpy as jnp
import optax
import pytest

from support.layouts import printed_traffic
from support.looped import X, assert_trains_as_on_one_device, job_of, notes
from support.stock import Case

pytestmark = pytest.mark.every_jax


def by_head(*parts):
    return [x.reshape(*x.shape[:2], -1, 2) for x in parts]


CUTS = {
    "split": (24, lambda y: by_head(*jnp.split(y, 3, -1))),
    "slices": (24, lambda y: by_head(y[..., :8], y[..., 8:16], y[..., 16:])),
    "grouped queries": (32, lambda y: by_head(*jnp.split(y, [16, 24], -1))),
    "heads first": (24, lambda y: jnp.split(*by_head(y), 3, 2)),
    "indexed": (24, lambda y: [y[:, :, at] for y in [y.reshape(*y.shape[:2], 3, 4, 2)] for at in range(3)]),
    "unpacked": (24, lambda y: list(y.reshape(*y.shape[:2], 3, 4, 2).transpose(2, 0, 1, 3, 4))),
}


def attention(cut, also=lambda params, y: 0):
    width, parts = CUTS[cut]

    def init(key):
        shapes = {"qkv": (8, width), "bias": (width,), "out": (width - 16, 8)}
        return {name: jax.random.normal(key, shape) / 3 for name, shape in shapes.items()}

    def loss(params, x, key):
        y = x @ params["qkv"] + params["bias"]
        mixed = jax.nn.dot_product_attention(*parts(y)).reshape(*x.shape[:2], -1)
        return jnp.square(mixed @ params["out"] - x).mean() + also(params, y)

    return Case(init, loss, X)


@pytest.mark.parametrize("cut", CUTS)
def test_each_piece_is_split_by_head_and_the_layer_needs_one_reduction(cut):
    plan = job_of(attention(cut), tp=4).plan.to_dict()
    specs = {path: own["spec"] for path, own in plan["shardings"].items()}
    assert specs == {"qkv": [[], ["tp"]], "bias": [["tp"]], "out": [["tp"], []]}
    assert [(c["kind"], c["bytes"]) for c in plan["collectives"] if c["bytes"] > 12] == [("all-reduce", X.nbytes)]


@pytest.mark.parametrize("cut", ["grouped queries", "unpacked"])
def test_pieces_train_as_the_whole_weight_does_and_the_update_moves_none_of_them(cut):
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.add_decayed_weights(0.1), optax.sgd(1, momentum=0.9))
    job, _ = assert_trains_as_on_one_device(attention(cut), optimizer, steps=2, tp=4)
    planned, compiled = (printed_traffic(own.to_dict()["collectives"]).total() for own in (job.plan, job.audit()))
    assert planned == pytest.approx(compiled, abs=64)


def test_a_product_that_is_also_read_whole_stays_whole_and_the_plan_says_why():
    job = job_of(attention("split", lambda params, y: jnp.square(y).mean()), tp=4)
    assert "left whole over tp, since the model's split needs a dimension whole: out, qkv" in notes(job)
