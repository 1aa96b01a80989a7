"""What `init` may return: annotations, state that is not trained, and aux."""

from collections import namedtuple
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import spmdplan
from support.layouts import flat
from support.tiny import pinned

pytestmark = pytest.mark.every_jax

X = np.random.default_rng(0).normal(size=(8, 6)).astype("f4")
SGD, KEY = optax.sgd(0.1), jax.random.key(0)


def squares(model, x, key):
    return jnp.square(model(x)).mean()


def two_layers(key, up=None, down=None):
    def linear(inputs, outputs, names):
        start = nnx.initializers.lecun_normal()
        return nnx.Linear(
            inputs, outputs, kernel_init=nnx.with_partitioning(start, names) if names else start, rngs=rngs
        )

    rngs = nnx.Rngs(key)
    return nnx.Sequential(linear(6, 24, up), nnx.gelu, linear(24, 6, down))


def dimensions(job):
    shardings = job.plan.to_dict()["shardings"].items()
    return {path: list(zip(own["dimensions"], own["spec"])) for path, own in shardings}


def test_one_nnx_annotation_completes_its_partners_under_the_users_names():
    job = spmdplan.parallelize(lambda key: two_layers(key, ("in", "axis0")), squares, SGD, X, **pinned(tp=2))
    found, wide = dimensions(job), ("axis0", ["tp"])
    assert found["layers.0.kernel"] == [("in", []), wide]
    assert (found["layers.0.bias"], found["layers.2.kernel"]) == ([wide], [wide, ("axis1", [])])
    assert job.params(job.init(KEY)).layers[0].kernel.out_sharding == ("in", "axis0")


def test_linen_annotations_are_honoured_can_be_pinned_and_come_back_boxed():
    named = linen.with_logical_partitioning(linen.initializers.lecun_normal(), ("model", "wide"))
    model = linen.Sequential([linen.Dense(24, kernel_init=named), linen.gelu, linen.Dense(6)])
    pins = pinned(tp=2, fsdp=2, rules={"wide": "fsdp", "model": "tp"})
    job = spmdplan.parallelize(lambda key: model.init(key, X), lambda v, x, _: model.apply(v, x).var(), SGD, X, **pins)
    assert dimensions(job)["params.layers_0.kernel"] == [("model", ["tp"]), ("wide", ["fsdp"])]
    assert dimensions(job)["params.layers_2.kernel"][0] == ("wide", ["fsdp"])
    assert job.params(job.step(job.init(KEY), X)[0])["params"]["layers_0"]["kernel"].names == ("model", "wide")


def test_of_two_names_for_one_dimension_the_later_is_dropped_with_a_note():
    job = spmdplan.parallelize(lambda key: two_layers(key, (None, "mlp"), ("ffn", None)), squares, SGD, X)
    assert dimensions(job)["layers.2.kernel"][0][0] == "mlp"
    assert "ffn on dimension 0 of parameter layers.2.kernel" in str(job.plan)


def test_an_activation_that_contradicts_a_parameters_name_is_reported_with_both_places():
    def loss(model, x, key):
        return spmdplan.nn.named(model.layers[0](x), "batch", "ffn").mean()

    with pytest.raises(ValueError, match="give both one name") as caught:
        spmdplan.parallelize(lambda key: two_layers(key, (None, "mlp")), loss, SGD, X)
    assert "dimension 1 of parameter layers.0.kernel, named mlp" in str(caught.value)
    assert "dimension 1 of an activation of shape" in str(caught.value)


def test_nnx_statistics_and_rng_counters_follow_one_device_and_survive_a_checkpoint():
    def init(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Linear(6, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    optimizer = optax.adamw(0.1, eps=0.1)
    first, second = (spmdplan.parallelize(init, squares, optimizer, X, **pinned(**p)) for p in ({"dp": 4}, {"tp": 2}))
    first.save("saved", first.step(first.init(KEY), X)[0])
    trained = second.params(second.step(second.restore("saved"), X)[0])

    model = init(KEY)
    stock_optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    for _ in range(2):
        stock_optimizer.update(model, nnx.grad(squares)(model, X, None))
    assert trained.layers[2].rngs.count[...] == 2
    wanted, found = (flat(nnx.state(own, nnx.Not(nnx.RngKey))) for own in (model, trained))
    for path, x in wanted.items():
        np.testing.assert_allclose(found[path], x, atol=1e-5, err_msg=path)


class Normed(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(use_running_average=False)(linen.Dense(4)(x))


def normed_job(returned, nest=lambda tree: tree, own=lambda tree: tree):
    def loss(variables, x, key):
        y, updates = Normed().apply(own(variables), x, mutable=["batch_stats"])
        return returned(jnp.sin(y).mean(), updates)

    return spmdplan.parallelize(lambda key: nest(Normed().init(key, X)), loss, optax.adamw(0.1), X, **pinned(dp=4))


@pytest.mark.parametrize("aux", [lambda own: own, lambda own: {"stats": own["batch_stats"], "one": 1.0}])
def test_linen_statistics_are_taken_from_aux_and_not_from_the_optimizer(aux):
    job = normed_job(lambda loss, updates: (loss, aux(updates)))
    state, metrics = job.step(job.init(KEY), X)
    updates = Normed().apply(Normed().init(KEY, X), X, mutable=["batch_stats"])[1]
    for path, x in flat(updates["batch_stats"]).items():
        np.testing.assert_allclose(flat(job.params(state)["batch_stats"])[path], x, atol=1e-6)
    assert metrics.get("aux") in (None, {"one": 1})


@pytest.mark.parametrize("nesting", [(), (lambda tree: {"tower": tree}, lambda tree: tree["tower"])])
def test_linen_statistics_that_the_loss_drops_are_refused_by_name(nesting):
    with pytest.raises(ValueError, match=r"batch_stats\.BatchNorm_0\.mean is state that is not trained"):
        normed_job(lambda loss, updates: loss, *nesting)


class Frozen(nnx.Variable):
    pass


class Adapted(nnx.Module):
    def __init__(self, key, layers=()):
        self.base = Frozen(jax.random.normal(key, (*layers, 6, 6)))
        self.scale = nnx.Param(jnp.ones((*layers, 6)))

    def __call__(self, x):
        return nnx.remat(lambda own, x: jnp.tanh(x @ own.base[...]) * own.scale[...])(self, x)


def staged(block=lambda layer, x, batch, keys: layer(x)):
    return spmdplan.Stages(lambda model: model, lambda model, x, keys: x, block, lambda model, y, x: (y * x).mean())


@pytest.mark.parametrize("stages", [None, staged()])
def test_frozen_weights_are_sharded_and_get_no_gradient_decay_or_moments(stages):
    pins = pinned(dp=2, fsdp=2, zero=1, microbatches=2, pp=2 if stages else 1)
    init, loss = (lambda key: Adapted(key, (2,)), stages.loss) if stages else (Adapted, squares)
    job = spmdplan.parallelize(init, loss, optax.adamw(0.1, weight_decay=0.5), X, stages=stages, **pins)
    plan, before = job.plan.to_dict(), job.params(state := job.init(KEY))
    after = job.params(job.step(state, X)[0])
    np.testing.assert_array_equal(after.base[...], before.base[...])
    assert (after.scale[...] != 1).all()
    assert ["fsdp"] in plan["shardings"]["base"]["spec"]
    assert "not trained, and kept as they start: base" in plan["notes"]
    assert not [c for c in plan["collectives"] if "gradient of base" in c["why"]]
    assert list(job.verify().to_dict()["gradient_errors"]) == ["scale"]
    assert job.verify()


def test_stages_refuse_state_that_changes_by_name():
    def drifting(layer, x, batch, keys):
        layer.base[...] += 1
        return layer(x)

    stages = staged(drifting)
    with pytest.raises(ValueError, match="base is state that is not trained"):
        spmdplan.parallelize(lambda key: Adapted(key, (2,)), stages.loss, SGD, X, stages=stages)
    with pytest.raises(ValueError, match=r"layers\.0\.rngs\.count is state that is not trained"):
        spmdplan.parallelize(
            lambda key: nnx.Sequential(nnx.Dropout(0.1, rngs=nnx.Rngs(key)), Adapted(key)),
            stages.loss,
            SGD,
            X,
            stages=stages,
        )


@pytest.mark.parametrize("with_module", [False, True])
def test_a_pytree_may_hold_integers_functions_and_modules(with_module):
    def init(key):
        layer = two_layers(key) if with_module else jnp.sin
        return {"layer": layer, "scale": jnp.ones(()), "order": jnp.arange(6)[::-1], "end": jnp.tanh}

    def loss(params, x, key):
        return params["end"](params["layer"](x[:, params["order"]]) * params["scale"]).mean()

    job = spmdplan.parallelize(init, loss, SGD, X, **pinned(dp=2))
    params = job.params(job.step(job.init(KEY), X)[0])
    assert params["end"] is jnp.tanh
    assert params["scale"] != 1
    np.testing.assert_array_equal(params["order"], [5, 4, 3, 2, 1, 0])


@pytest.mark.parametrize("pins", [pinned(), pinned(dp=2, fsdp=2, microbatches=2)])
def test_aux_is_that_of_the_whole_batch_on_any_layout(pins):
    def loss(model, x, key):
        y = model(x)
        return jnp.square(y).mean(), {"share": (y > 0).mean(), "rows": y}

    job = spmdplan.parallelize(two_layers, loss, SGD, X, **pins)
    aux = job.step(job.init(KEY), X)[1]["aux"]
    for name, x in loss(two_layers(KEY), X, None)[1].items():
        np.testing.assert_allclose(aux[name], x, atol=1e-6)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_losss_own_randomness_is_the_same_on_every_mesh(microbatches):
    def loss(model, x, key):
        return jnp.square(model(x + jax.random.normal(key, x.shape))).mean()

    meshes = {}, {"dp": 2, "fsdp": 2, "tp": 2}
    jobs = [spmdplan.parallelize(two_layers, loss, SGD, X, **pinned(microbatches=microbatches, **m)) for m in meshes]
    one, many = (float(job.step(job.init(KEY), X)[1]["grad_norm"]) for job in jobs)
    assert many == pytest.approx(one, rel=1e-5)
    assert any("draws random numbers" in note for note in jobs[1].plan.to_dict()["notes"])


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(0.01, min_dim_size_to_factor=2),
        optax.MultiSteps(optax.polyak_sgd(), 2),
        optax.polyak_sgd(),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
        optax.noisy_sgd(0.1, key=jax.random.key(3)),
    ],
)
def test_optimizers_with_factored_state_keys_or_a_line_search_follow_one_device(optimizer):
    def init(key):
        return {"up": jax.random.normal(key, (6, 10)), "down": jax.random.normal(key, (10, 2))}

    def loss(params, x=X, key=None):
        return jnp.square(jnp.tanh(x @ params["up"]) @ params["down"]).mean()

    @jax.jit
    def step(params, moments):
        value, grad = jax.value_and_grad(loss)(params)
        updates, moments = optimizer.update(grad, moments, params, value=value, grad=grad, value_fn=lambda p: loss(p))
        return optax.apply_updates(params, updates), moments

    job = spmdplan.parallelize(init, loss, optimizer, X, **pinned(fsdp=2, tp=2))
    job.save("saved", job.step(job.init(KEY), X)[0])
    found = job.params(job.step(job.restore("saved"), X)[0])
    for name, x in step(*step(init(KEY), optimizer.init(init(KEY))))[0].items():
        np.testing.assert_allclose(found[name], x, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init": two_layers(KEY)}, "init must be a function"),
        ({"init": lambda key: {}}, "at least one floating-point parameter"),
        ({"optimizer": optax.adam}, "optimizer must be an Optax transformation"),
        ({"loss": lambda model, x, key: model(x)}, r"the loss has shape \(8, 6\)"),
        ({"loss": lambda model, x, key: {"loss": 0.0}}, "the loss is a dict"),
        ({"batch": np.array(["a", "b"])}, "arrays of numbers"),
        ({"stages": 4}, "the number of stages is pp"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(changes, message):
    with pytest.raises(spmdplan.InputError, match=message):
        spmdplan.parallelize(**{"init": two_layers, "loss": squares, "optimizer": SGD, "batch": X} | changes)


def test_a_donated_state_is_refused():
    job = spmdplan.parallelize(Adapted, squares, SGD, X, **pinned())
    job.step(state := job.init(KEY), X)
    with pytest.raises(spmdplan.InputError, match="was donated"):
        job.step(state, X)


def test_a_counter_that_starts_as_a_python_integer_counts():
    def loss(params, x, key):
        params["count"].set_value(params["count"].get_value() + 1)
        return (x * params["scale"]).mean()

    job = spmdplan.parallelize(lambda key: {"scale": 1.0, "count": nnx.Variable(0)}, loss, SGD, X, **pinned())
    params = job.params(job.step(job.step(job.init(KEY), X)[0], X)[0])
    assert params["count"].get_value() == 2
    assert params["scale"] == pytest.approx(1 - 0.2 * X.mean())


def adds_state(model, x, key):
    model.layers[0].seen = nnx.BatchStat(x.mean(0))
    return squares(model, x, key)


def returns_an_average(params, x, key):
    return (x * params[0]).mean(), 0.9 * params[1] + 0.1 * x.mean(0)


Variables = namedtuple("Variables", ["params", "batch_stats"])
ONES = np.ones(6, "f4")


@pytest.mark.parametrize(
    ("init", "loss", "message"),
    [
        (two_layers, adds_state, r"the loss adds layers\.0\.seen"),
        (lambda key: (ONES, ONES), returns_an_average, "1 looks like state"),
        (lambda key: Variables(ONES, {"mean": ONES}), lambda v, x, key: v.params.sum(), r"batch_stats\.mean is state"),
        (
            lambda key: {"params": {"w": ONES}, "constants": {"scale": 2.0}},
            lambda v, x, key: (v["params"]["w"].sum() * v["constants"]["scale"], {"scale": x.mean()}),
            r"constants\.scale is state",
        ),
    ],
)
def test_state_that_would_be_lost_trained_or_mistaken_is_refused_by_name(init, loss, message):
    with pytest.raises(spmdplan.InputError, match=message):
        spmdplan.parallelize(init, loss, SGD, X, **pinned())


def test_an_nnx_module_may_hold_bare_arrays_and_spectral_norms():
    class Holder(nnx.Module):
        def __init__(self, key):
            rngs = nnx.Rngs(key)
            self.table, self.seen = jnp.arange(6.0), jnp.zeros(6)
            self.layer = nnx.SpectralNorm(nnx.Linear(6, 6, rngs=rngs), update_stats=True, rngs=rngs)

        def __call__(self, x):
            self.seen += x.mean(0)
            return self.layer(x + self.table)

    job = spmdplan.parallelize(Holder, squares, optax.adamw(0.1), X, **pinned(fsdp=2))
    model = job.params(job.step(job.init(KEY), X)[0])
    np.testing.assert_array_equal(model.table, np.arange(6))
    np.testing.assert_allclose(model.seen, X.mean(0), atol=1e-6)
    assert any("is not kept: layer.layer_instance.kernel" in note for note in job.plan.to_dict()["notes"])


def test_a_head_that_uses_the_stack_is_refused():
    stages = replace(staged(), head=lambda model, y, x: y.mean() + (model.scale[...] ** 2).sum())
    with pytest.raises(spmdplan.InputError, match="must not use the stack"):
        spmdplan.parallelize(lambda key: Adapted(key, (2,)), stages.loss, SGD, X, stages=stages, **pinned())
