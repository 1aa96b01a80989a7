"""What a job offers besides its step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding

import spmdplan
from support import looped
from support.layouts import flat
from support.looped import KEY, X, job_of
from support.stock import Case

pytestmark = pytest.mark.every_jax


def arrays(model):
    return flat(jax.tree.map(lambda x: jax.random.key_data(x) if "key" in str(x.dtype) else x, model))


@pytest.fixture(scope="module")
def decoder():
    case = looped.decoder(3, rate=0.1)
    return case, job_of(case, optax.adam(1e-2), fsdp=2, tp=2, pp=2), jax.jit(case.init)(jax.random.key(11))


def test_init_takes_weights_from_the_host_or_from_devices_and_leaves_them_unharmed(decoder):
    case, job, model = decoder
    on_host = jax.tree.map(lambda x: x if "key" in str(x.dtype) else np.asarray(x), model)
    placed = jax.device_put(model, job.shardings)
    for given in (on_host, model, nnx.state(model), placed):
        state = job.init(KEY, params=given)
        np.testing.assert_equal(arrays(job.params(state)), arrays(model))
    job.step(state, case.batch)
    np.testing.assert_equal(arrays(placed), arrays(model))


def test_evaluate_gives_the_steps_loss_and_changes_nothing(decoder):
    case, job, model = decoder
    state = job.init(KEY, params=model)
    first, second = job.evaluate(state, case.batch), job.evaluate(state, case.batch)
    assert first == second
    assert first.keys() == {"loss"}
    assert first["loss"] == pytest.approx(float(case.loss(nnx.clone(model), case.batch, None)), rel=1e-5)
    assert first["loss"] == pytest.approx(float(job.step(state, case.batch)[1]["loss"]), rel=1e-6)


def test_shardings_are_those_of_params_and_leave_no_device_a_whole_matrix(decoder):
    _, job, model = decoder
    assert dict(job.mesh.shape) == {"pp": 2, "fsdp": 2, "tp": 2}
    for own, x in zip(jax.tree.leaves(job.shardings), jax.tree.leaves(job.params(job.init(KEY, model))), strict=True):
        assert own.mesh == job.mesh
        assert own.is_equivalent_to(x.sharding, x.ndim)
    assert np.prod(job.shardings.blocks[2].qkv.kernel.get_value().shard_shape((32, 96))) == 32 * 96 / 8


def small(init=None):
    def loss(params, x, key):
        y = x @ params["w"] + params["b"]
        return jnp.square(y).mean(), {"rows": y.sum((1, 2))}

    return Case(init or (lambda key: {"w": jax.random.normal(key, (8, 1030)), "b": jnp.ones(1030)}), loss, X)


def test_shardings_fit_the_models_own_shapes_and_serve_a_loop_of_ones_own():
    case = small()
    job, params = job_of(case, fsdp=8), case.init(KEY)
    bias = job.plan.to_dict()["shardings"]["b"]
    assert (bias["spec"], bias["padded_shape"], bias["unpadded_spec"]) == ([["fsdp"]], [1032], [[]])
    placed = jax.device_put(params, job.shardings)
    assert placed["w"].addressable_shards[0].data.shape == (1, 1030)
    gradient = jax.grad(lambda params: case.loss(params, X, None)[0])
    np.testing.assert_allclose(
        jax.jit(gradient, out_shardings=job.shardings)(placed)["w"], gradient(params)["w"], atol=1e-7
    )


def test_evaluate_gives_aux_for_the_whole_batch_from_weights_in_another_float():
    case, params = small(), {"w": np.full((8, 1030), 0.5, jnp.bfloat16), "b": np.ones(1030)}
    job = job_of(case, dp=2, microbatches=2)
    rows = job.evaluate(job.init(KEY, params=params), X)["aux"]["rows"]
    np.testing.assert_allclose(rows, 1030 * (X.sum(2) / 2 + 1).sum(1), rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda own: {"params": own}, "params has no b; its first array is params.b"),
        (lambda own: own | {"c": np.ones(1)}, "params has c, which init does not make"),
        (lambda own: own | {"w": own["w"].T}, r"w is float32\[1030, 8\] in params, and init makes float32\[8, 1030\]"),
        (lambda own: own | {"b": np.ones(1030, int)}, r"b is int64\[1030\] in params"),
        (lambda own: jax.eval_shape(lambda: own), "b in params is a ShapeDtypeStruct"),
    ],
)
def test_weights_that_are_not_like_inits_are_refused_by_name(change, words):
    with pytest.raises(spmdplan.InputError, match=words):
        job_of(small()).init(KEY, params=change(small().init(KEY)))


def test_an_array_with_no_entries_is_saved_and_restored():
    case = Case(lambda key: {"w": jnp.ones(8), "e": jnp.zeros((0, 3))}, lambda p, x, key: (x * p["w"]).mean(), X)
    job = job_of(case, optax.adam(0.1), fsdp=2)
    state, _ = job.step(job.init(KEY), X)
    job.save("saved", state)
    restored = job.restore("saved")
    np.testing.assert_equal(flat(restored), flat(state))
    assert job.step(restored, X)[0].step == 2


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_job_sets_the_callers_mesh_aside(kind):
    case = looped.plain(layers=2)
    with jax.set_mesh(jax.make_mesh((8,), ("x",), (kind,))):
        job = job_of(case, fsdp=2, tp=2)
        state, metrics = job.step(job.init(jax.random.key(3)), jnp.asarray(X))
        job.save("saved", state)
        state = job.init(jax.random.key(3), params=job.params(job.restore("saved")))
        assert float(job.evaluate(state, X)["loss"]) != float(metrics["loss"])
        assert isinstance(job.shardings["out"], NamedSharding)
        assert jax.sharding.get_abstract_mesh().axis_names == ("x",)
    assert metrics["loss"] == pytest.approx(float(case.loss(case.init(KEY), X, None)), rel=1e-5)


def test_names_that_do_not_fit_a_weight_or_each_other_are_dropped_with_a_note():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x):
            def named(*names):
                return linen.with_logical_partitioning(linen.initializers.lecun_normal(), names)

            x = linen.LayerNorm(scale_init=linen.with_logical_partitioning(linen.initializers.ones, ("embed",)))(x)
            x += linen.SelfAttention(4, kernel_init=named("embed", "kv"))(x)
            hidden = linen.gelu(linen.Dense(32, kernel_init=named("embed", "mlp"))(x))
            return x + linen.Dense(8, kernel_init=named("embed", "mlp"))(hidden)

    job = job_of(Case(lambda key: Layer().init(key, X), lambda v, x, key: Layer().apply(v, x).mean(), X), tp=2)
    second = job.plan.to_dict()["shardings"]["params.Dense_1.kernel"]
    assert (second["dimensions"], second["spec"]) == (["mlp", "embed"], [["tp"], []])
    assert "not one for each dimension: params.SelfAttention_0.key.kernel" in looped.notes(job)
    assert "mlp on dimension 1 of parameter params.Dense_1.kernel" in looped.notes(job)
