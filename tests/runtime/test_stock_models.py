"""Models from stock Flax layers: how they are split, and that the split changes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import spmdplan
from support import stock
from support.layouts import printed_traffic
from support.tiny import Tiny, config, pinned

pytestmark = pytest.mark.every_jax


def job_of(case, **pins):
    return spmdplan.parallelize(case.init, case.loss, optax.adamw(1e-3), case.batch, **pinned(**pins))


def tp_dimensions(job):
    shardings = job.plan.to_dict()["shardings"].items()
    return {path: own["spec"].index(["tp"]) for path, own in shardings if ["tp"] in own["spec"]}


def on_activations(collectives):
    return sum(c["count"] for c in collectives if c["bytes"] >= stock.ROWS * stock.LENGTH * stock.WIDTH * 4)


def test_a_gpt_with_no_annotations_gets_megatrons_split_and_as_many_collectives_as_ours():
    job = job_of(stock.gpt(), tp=4)
    columns = {
        f"attention.{name}.{part}": at
        for name in ("query", "key", "value")
        for part, at in (("kernel", 1), ("bias", 0))
    }
    block = columns | {"attention.out.kernel": 0, "up.kernel": 1, "up.bias": 0, "down.kernel": 0}
    assert tp_dimensions(job) == {"tokens.embedding": 0} | {f"blocks.0.{path}": at for path, at in block.items()}

    def planned(job):
        return on_activations(job.plan.to_dict()["collectives"])

    ours = [Tiny("gpt", layers, rows=stock.ROWS, length=stock.LENGTH).job(optax.sgd(1), tp=4) for layers in (1, 2)]
    assert planned(job_of(stock.gpt(layers=2), tp=4)) - planned(job) == planned(ours[1]) - planned(ours[0]) == 4
    assert on_activations(job.audit().to_dict()["collectives"]) == planned(job)


@pytest.mark.parametrize(
    "model",
    [
        stock.conv_net,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (stock.vision_transformer, stock.encoder_decoder)),
    ],
)
def test_verify_and_audit_pass_on_a_users_model(model):
    job = job_of(model(), dp=2, fsdp=2, tp=2, zero=1)
    assert tp_dimensions(job)
    assert not [note for note in job.plan.to_dict()["notes"] if "not known" in note]
    assert job.verify()
    audit = job.audit().to_dict()
    assert audit["ok"]
    assert audit["collective_bytes"]["planned"] == pytest.approx(audit["collective_bytes"]["compiled"], rel=0.02)


@jax.custom_vjp
def squashed(x):
    return jnp.tanh(x)


squashed.defvjp(lambda x: (jnp.tanh(x), x), lambda x, dy: (dy / jnp.cosh(x) ** 2,))

WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() < 1e9, f, jnp.sin, x),
    "scan": lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "concatenate": lambda f: lambda x: f(jnp.concatenate([x, x], 1))[:, :3],
    "gather": lambda f: lambda x: f(x[:, jnp.array([2, 0, 1])]),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_names_and_partial_sums_are_followed_through(wrapper):
    def init(key):
        shapes = {"first": (4, 16), "gate": (16, 64), "up": (16, 64), "down": (4, 16, 16)}
        return {name: jax.random.normal(key, shape) / len(name) for name, shape in shapes.items()}

    def loss(params, x, key):
        def layer(x):
            hidden = (squashed(x @ params["gate"]) * (x @ params["up"])).reshape(*x.shape[:2], 4, 16)
            return jnp.einsum("blhd,hde->ble", hidden, params["down"]) / 8

        return jnp.square(WRAPPERS[wrapper](layer)(jax.nn.standardize(x @ params["first"]))).mean()

    job = job_of(stock.Case(init, loss, stock.RNG.normal(size=(8, 3, 4)).astype("f4")), tp=2)
    assert tp_dimensions(job) == {"gate": 1, "up": 1, "down": 0}
    assert job.verify()
    planned, compiled = (printed_traffic(own.to_dict()["collectives"]).total() for own in (job.plan, job.audit()))
    assert planned == pytest.approx(compiled, abs=64)


def test_an_operation_that_is_not_known_is_named_and_keeps_the_result_right():
    def loss(model, batch, key):
        return jnp.abs(jnp.fft.rfft(model(batch["images"].reshape(8, 6, 32)))).mean()

    job = job_of(stock.Case(lambda key: nnx.Linear(32, 16, rngs=nnx.Rngs(key)), loss, stock.IMAGES), dp=2, tp=2)
    plan = job.plan.to_dict()
    assert any("not known to the planner" in note and "fft" in note for note in plan["notes"])
    assert any(c["kind"] == "all-gather" and "fft needs" in c["why"] for c in plan["collectives"])
    assert job.verify()


def test_a_stack_of_convolutions_runs_as_a_pipeline():
    def init(key):
        return {
            "mix": jax.random.normal(key, (2, 3, 3, 3, 3)) / 5,
            "depthwise": jax.random.normal(key, (2, 3, 3, 1, 3)),
        }

    def block(layer, x, batch, keys):
        for name, groups in (("mix", 1), ("depthwise", 3)):
            x = jax.lax.conv_general_dilated(
                x, layer[name], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups
            )
        return jnp.tanh(x)

    stages = spmdplan.Stages(lambda p: p, lambda p, x, keys: x, block, lambda p, y, x: jnp.square(y - x).mean())
    pins = pinned(dp=2, tp=2, pp=2, microbatches=2)
    assert spmdplan.parallelize(init, stages.loss, optax.sgd(1), stock.IMAGES["images"], stages=stages, **pins).verify()


def test_convolutions_whose_window_does_not_slide_are_right_in_a_pipeline():
    # Each is a weight's shape, the padding and the groups: 1 x 1, 1 x 1 by groups, over the whole image, and back.
    kinds = [
        ((1, 1, 3, 8), "SAME", 1),
        ((1, 1, 4, 6), "SAME", 2),
        ((8, 8, 6, 4), "VALID", 1),
        ((8, 8, 4, 3), [(7, 7)] * 2, 1),
    ]

    def block(layer, x, batch, keys):
        for weight, (_, padding, groups) in zip(layer, kinds):
            x = jax.lax.conv_general_dilated(x, weight, (1, 1), padding, None, None, ("NHWC", "HWIO", "NHWC"), groups)
        return jnp.tanh(x)

    def init(key):
        return [jax.random.normal(key, (2, *shape)) / np.prod(shape[:3]) ** 0.5 for shape, _, _ in kinds]

    stages = spmdplan.Stages(lambda p: p, lambda p, x, keys: x, block, lambda p, y, x: jnp.square(y - x).mean())
    pins = pinned(dp=2, pp=2)
    assert spmdplan.parallelize(init, stages.loss, optax.sgd(1), stock.IMAGES["images"], stages=stages, **pins).verify()


@pytest.mark.slow
def test_a_users_family_trains_from_a_config_in_a_pipeline_as_on_one_device():
    model = {"family": "support.stock:Family"}
    split = config(model=model, cluster={"devices": 4}, parallel={"tp": 2, "pp": 2}, train={"out": "split"})
    one, two = (spmdplan.train(own).metrics for own in (config(model=model), split))
    np.testing.assert_allclose([line["loss"] for line in two], [line["loss"] for line in one], rtol=1e-5)
    assert spmdplan.plan(split).to_dict()["shardings"]["layers.up.kernel"]["spec"] == [["pp"], [], ["tp"]]
    assert spmdplan.audit(split)


def test_a_pipeline_without_the_protocol_is_refused():
    with pytest.raises(ValueError, match="a pipeline needs the model's embedding, block and head"):
        job_of(stock.conv_net(), pp=2)
    with pytest.raises(ValueError, match="does not follow the stage protocol"):
        spmdplan.plan(config(model={"family": "support.stock:GPT"}))


def test_document_masks_are_refused_for_a_family_whose_block_ignores_the_positions():
    with pytest.raises(ValueError, match="does not give its attention the positions"):
        spmdplan.train(config(model={"family": "support.stock:Family"}, data={"mask_documents": True}))


def test_partial_sums_are_not_joined_across_a_cast_that_changes_them():
    def loss(params, x, key):
        first, second = ((jnp.tanh(x @ up) @ down).astype(jnp.int32).astype(jnp.float32) for up, down in params[1:])
        return jnp.square((first + second) * params[0] - x).mean()

    def init(key):
        return [
            jnp.ones(3),
            *((jax.random.normal(k, (3, 16)), jax.random.normal(k, (16, 3))) for k in jax.random.split(key)),
        ]

    job = job_of(stock.Case(init, loss, stock.IMAGES["images"]), tp=2)
    assert tp_dimensions(job) == {"1.0": 1, "1.1": 0, "2.0": 1, "2.1": 0}
    assert job.verify()


@pytest.mark.parametrize("change", [lambda dy: jnp.clip(dy, -0.05, 0.05), lambda dy: dy + 0.01], ids=["clips", "adds"])
def test_a_derivative_that_is_not_linear_sees_the_gradient_of_the_true_mean(change):
    def loss(scale, x, key):
        return spmdplan.Weighted(jnp.square(stock.with_derivative(change)(x * scale)).sum(), 10.0)

    assert job_of(stock.Case(lambda key: jnp.ones(3), loss, stock.IMAGES["images"]), dp=2).verify()


def test_a_derivative_that_clips_in_float16_sees_no_loss_scale():
    def loss(scale, x, key):
        return stock.with_derivative(lambda dy: jnp.clip(dy, -0.25, 0.25))((x * scale).astype("f2")).astype("f4").mean()

    x = jnp.ones((2, 1))
    job = spmdplan.parallelize(lambda key: jnp.ones(1), loss, optax.sgd(1), x, cluster={"devices": 1})
    assert job.step(job.init(jax.random.key(0)), x)[1]["grad_norm"] == 0.5
    assert "the loss is not scaled" in str(job.plan)
