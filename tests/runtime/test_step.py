from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import spmdplan
from spmdplan.runtime.loss_scale import GROWTH_INTERVAL, next_loss_scale
from support.layouts import flat
from support.tiny import Tiny, hardware_file, pinned

pytestmark = pytest.mark.every_jax

RNG = np.random.default_rng(0)
BATCH = {"x": RNG.normal(size=(16, 6)).astype("f4"), "y": RNG.normal(size=(16, 6)).astype("f4")}


def init(key):
    first, second = jax.random.split(key)
    return {"up": jax.random.normal(first, (6, 10)), "down": jax.random.normal(second, (10, 6)) / 3}


def predict(params, batch):
    return jnp.tanh(batch["x"] @ params["up"]) @ params["down"]


def squares(params, batch, key):
    return jnp.mean((predict(params, batch) - batch["y"]) ** 2)


def contrastive(params, batch, key):
    return -jnp.trace(jax.nn.log_softmax(predict(params, batch) @ batch["y"].T)) / len(batch["y"])


def weighted(params, batch, key):
    mask = batch["y"] > 0.5
    return spmdplan.Weighted((predict(params, batch) ** 2 * mask).sum(), mask.sum())


@pytest.mark.parametrize(
    ("loss", "pins"),
    [
        (squares, pinned(dp=2, fsdp=2, tp=3, zero=1, microbatches=2)),
        (lambda *arguments: (squares(*arguments), {"aux": 1.0}), pinned(dp=2, zero=2, microbatches=4)),
        (weighted, pinned(dp=4, microbatches=2)),
        (contrastive, {"cluster": {"devices": 8}}),
        (contrastive, pinned(dp=4, zero=1)),
    ],
)
def test_a_plain_pytree_follows_one_device_under_any_optimizer(loss, pins):
    optimizer = optax.chain(optax.clip_by_block_rms(0.01), optax.lamb(0.05))  # both would notice padding
    job = spmdplan.parallelize(init, loss, optimizer, BATCH, **pins)
    state, params = job.init(jax.random.key(1)), init(jax.random.key(1))
    moments = optimizer.init(params)

    def mean(params):
        value = loss(params, BATCH, None)
        return value.sum / value.weight if isinstance(value, spmdplan.Weighted) else jax.tree.leaves(value)[0]

    for _ in range(3):
        state, metrics = job.step(state, BATCH)
        value, gradients = jax.value_and_grad(mean)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        params = optax.apply_updates(params, updates)
        assert float(metrics["loss"]) == pytest.approx(float(value), rel=1e-5)
        assert float(metrics["grad_norm"]) == pytest.approx(float(optax.tree.norm(gradients)), rel=1e-5)
    for name, x in job.params(state).items():
        np.testing.assert_allclose(x, params[name], atol=1e-5)


def test_a_parameter_that_two_modules_share_stays_one():
    class Shared(nnx.Module):
        def __init__(self, key):
            self.first = nnx.Linear(6, 6, rngs=nnx.Rngs(key))
            self.second = self.first

    def loss(model, batch, key):
        return jnp.mean((model.second(jnp.tanh(model.first(batch["x"]))) - batch["y"]) ** 2)

    job = spmdplan.parallelize(Shared, loss, optax.adam(0.1), BATCH, **pinned(fsdp=2))
    model = job.params(job.step(job.init(jax.random.key(0)), BATCH)[0])
    assert job.plan.to_dict()["parameters"] == 42
    assert model.first is model.second


def test_the_state_is_donated_and_a_batch_of_another_shape_is_refused_first():
    job = spmdplan.parallelize(init, squares, optax.adam(0.1), BATCH, **pinned(fsdp=2))
    state = job.init(jax.random.PRNGKey(0))
    with pytest.raises(
        ValueError, match=r"batch\['x'\] is float32\[8, 6\], but the job was planned for float32\[16, 6\]"
    ):
        job.step(state, BATCH | {"x": BATCH["x"][:8]})
    job.step(state, BATCH)
    assert all(x.is_deleted() for x in jax.tree.leaves((state.params, state.optimizer)))


def test_a_job_with_compiler_options_runs_inside_a_users_own_scan(monkeypatch):
    options = {"xla_backend_optimization_level": 1}
    monkeypatch.setattr("spmdplan.runtime.program.init_options", lambda mesh: options)
    pins = pinned(hardware_file(compiler_options=options), fsdp=2)
    job, key = spmdplan.parallelize(init, squares, optax.sgd(0.1), BATCH, **pins), jax.random.key(0)
    assert job._program.options == options
    state, metrics = jax.jit(lambda key: jax.lax.scan(lambda s, _: job.step(s, BATCH), job.init(key), length=2))(key)
    second = job.step(job.step(job.init(key), BATCH)[0], BATCH)[1]
    assert state.step == 2
    assert float(metrics["loss"][1]) == pytest.approx(float(second["loss"]), rel=1e-6)


def test_dropout_differs_from_step_to_step():
    tiny = Tiny("gpt", layers=1)
    job = tiny.job(optax.sgd(0.0))
    state, first = job.step(job.init(jax.random.key(0)), tiny.batch())
    assert job.step(state, tiny.batch())[1]["loss"] != first["loss"]


def test_a_batch_in_which_no_target_counts_gives_the_optimizer_a_gradient_of_zero():
    """AdamW still decays the weights, as it would on one device."""
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    job = spmdplan.parallelize(init, weighted, optimizer, BATCH, **pinned())
    state, metrics = job.step(job.init(jax.random.key(0)), BATCH | {"y": 0 * BATCH["y"]})
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)
    before = flat(jax.jit(init)(jax.random.key(0)))
    for path, after in flat(job.params(state)).items():
        np.testing.assert_allclose(after, before[path] * (1 - 0.1 * 0.5), rtol=1e-6)


def test_an_overflow_in_float16_skips_the_update_and_halves_the_scale():
    tiny = Tiny("llama", layers=1, dtype="float16")
    job = tiny.job(optax.adam(0.1), pp=2, microbatches=2)
    state = job.init(jax.random.key(0))
    before, usual = flat((state.params, state.optimizer)), float(state.loss_scale)
    state, metrics = job.step(state._replace(loss_scale=state.loss_scale * 2.0**20), tiny.batch())
    assert metrics["skipped"]
    assert state.loss_scale == usual * 2.0**19
    np.testing.assert_equal(flat((state.params, state.optimizer)), before)
    state, metrics = job.step(state._replace(loss_scale=state.loss_scale / 2.0**19), tiny.batch())
    assert not metrics["skipped"]
    assert state.optimizer[0].count == 1


def test_the_loss_scale_doubles_after_a_steady_run():
    assert next_loss_scale(8.0, GROWTH_INTERVAL - 2, jnp.bool(True)) == (8, GROWTH_INTERVAL - 1)
    assert next_loss_scale(8.0, GROWTH_INTERVAL - 1, jnp.bool(True)) == (16, 0)
    assert next_loss_scale(1.0, 5, jnp.bool(False)) == (1, 0)


def test_a_job_restores_on_another_layout_what_one_saved_and_overwrites_only_checkpoints():
    first, second, plain = (
        spmdplan.parallelize(init, squares, optimizer, BATCH, **pinned(**pins))
        for optimizer, pins in ((optax.adam(0.1), {"fsdp": 4}), (optax.adam(0.1), {"tp": 3}), (optax.sgd(1), {}))
    )
    state = first.init(jax.random.key(0))
    first.save("saved", state)
    Path("saved/notes.txt").write_text("mine")
    first.save("saved", state := first.step(state, BATCH)[0])
    assert Path("saved/notes.txt").read_text() == "mine"
    restored = second.step(second.restore("saved"), BATCH)[0]
    for path, wanted in flat(first.params(state := first.step(state, BATCH)[0])).items():
        np.testing.assert_allclose(flat(second.params(restored))[path], wanted, atol=1e-5)
    with pytest.raises(spmdplan.InputError, match="another model or optimizer"):
        plain.restore("saved")
    with pytest.raises(spmdplan.InputError, match="exists and is not a checkpoint"):
        first.save(".", state)
