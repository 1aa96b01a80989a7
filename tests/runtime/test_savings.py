"""Remat by layer and offload change where values wait, and never what they are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import spmdplan
from spmdplan.layout import host_memory
from support import mixed
from support.layouts import check_layout
from support.runs import curve, leaves, saved_steps
from support.tiny import PLAIN, Tiny, config, hardware_file, pinned


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    """So that tiny arrays too go through the loop, and most end in a shorter slice."""
    monkeypatch.setattr(host_memory, "SLICE_ENTRIES", 160)


def in_host_memory(tree):
    return [x.sharding.memory_kind == "pinned_host" for x in jax.tree.leaves(tree) if x.ndim]


@pytest.mark.slow
def test_one_pass_brings_each_padded_layer_from_the_host_in_order():
    pins = {"dp": 2, "tp": 2, "zero": 1, "remat": "selective", "remat_layers": 2, "offload": "both"}
    check_layout(Tiny("gpt", layers=3, vocab=67, ffn=49), device=hardware_file(orders_collectives=True), **pins)


@pytest.mark.every_jax
def test_a_pipeline_recomputes_and_offloads_some_layers_of_each_chunk():
    pins = {"pp": 2, "virtual_stages": 2, "microbatches": 2, "fsdp": 2, "remat": "full", "remat_layers": 4}
    check_layout(Tiny("llama", layers=11), offload="both", **pins)


@pytest.mark.slow
def test_several_stacks_with_state_take_both_savings():
    pins = pinned(pp=2, microbatches=2, remat="full", remat_layers=3, offload="both")
    job = spmdplan.parallelize(
        mixed.Mixed, mixed.PARTS.loss, optax.adam(0.1), mixed.batch(), stages=mixed.PARTS, **pins
    )
    assert job.verify().ok
    state, _ = job.step(job.init(jax.random.key(0)), mixed.batch())
    assert np.any(job.params(state).router.bias[...] != mixed.Mixed(jax.random.key(0)).router.bias[...])


def looped(key):
    keys = jax.random.split(key, 4)
    layers = [{"in": jax.random.normal(own, (7, 50)) / 3, "out": jnp.full((50, 7), 0.02)} for own in keys[:3]]
    return {"layers": layers, "table": jax.random.normal(keys[3], (151, 7)), "gain": jnp.float32(1)}


def looped_loss(params, batch, key):
    x = params["table"][batch]
    for layer in params["layers"]:
        x = x + jnp.tanh(x @ layer["in"]) @ layer["out"]
    return jnp.square(params["gain"] * x).mean()


@pytest.mark.parametrize(
    ("optimizer", "is_whole"),
    [
        pytest.param(optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, eps=0, mu_dtype="bfloat16")), False),
        pytest.param(optax.lamb(0.01), True),
        pytest.param(optax.apply_if_finite(optax.sgd(0.1, 0.9), 2), False, marks=pytest.mark.slow),
    ],
)
def test_any_optimizer_gives_the_same_state_from_the_hosts_memory(optimizer, is_whole):
    batch, states = np.arange(152, dtype=np.int32).reshape(4, 38) % 151, {}
    for offload in ("none", "optimizer"):
        job = spmdplan.parallelize(looped, looped_loss, optimizer, batch, **pinned(fsdp=2, offload=offload))
        state = job.init(jax.random.key(0))
        for _ in range(2):
            state, _ = job.step(state, batch)
        states[offload] = leaves((state.params, state.optimizer))
    assert all(in_host_memory(state.params))
    assert all(np.isfinite(x.astype(np.float32)).all() for x in states["optimizer"])  # the padding too, where 0 / 0 is
    for ours, plain in zip(states["optimizer"], states["none"], strict=True):
        np.testing.assert_allclose(ours.astype(np.float32), plain.astype(np.float32), rtol=1e-5, atol=1e-7)
    assert any("reads whole weights" in note for note in job.plan.to_dict()["notes"]) == is_whole


def test_an_offloaded_optimizer_keeps_its_callbacks_and_may_leave_some_state_unread():
    seen = []
    logging = optax.stateless(lambda updates, _: (jax.debug.callback(seen.append, updates["c"]), updates)[1])
    shapes = {"a": (151, 7), "b": (7, 131), "c": (1,), "d": (1, 7), "e": ()}
    job = spmdplan.parallelize(
        lambda key: {name: jnp.ones(shape) / 3 for name, shape in shapes.items()},
        lambda p, batch, key: jnp.square(jnp.tanh(p["a"][batch] * p["d"] @ p["b"]) * p["c"] * p["e"]).mean(),
        optax.chain(logging, optax.adafactor(0.01)),
        batch := np.zeros((2, 3), np.int32),
        **pinned(offload="optimizer"),
    )
    state = job.init(jax.random.key(0))
    for _ in range(2):
        state, _ = job.step(state, batch)
    jax.effects_barrier()
    assert len(seen) == 2 and seen[0] > seen[1] > 0


@pytest.mark.every_jax
def test_op_by_op_a_layer_comes_from_the_host():
    pins = PLAIN | {"offload": "both"}
    tables = config(model={"layers": 1}, data={"synthetic": True}, train={"steps": 1, "jit": False}, parallel=pins)
    assert curve(spmdplan.train(tables)) == pytest.approx([np.log(256)], abs=0.1)


def test_an_offloaded_job_starts_from_weights_evaluates_saves_and_runs_op_by_op():
    batch, weights = np.zeros((2, 3), np.int32), looped(jax.random.key(1))
    job = spmdplan.parallelize(looped, looped_loss, optax.adam(0.1), batch, **pinned(offload="both"))
    state = job.init(jax.random.key(0), params=weights)
    assert all(in_host_memory((state.params, state.optimizer)))
    assert float(job.evaluate(state, batch)["loss"]) == pytest.approx(float(looped_loss(weights, batch, None)))
    job.save("saved", state)
    with jax.disable_jit():
        eager, _ = job.step(state, batch)
    jitted, _ = job.step(job.restore("saved"), batch)
    for ours, theirs in zip(leaves(job.params(eager)), leaves(job.params(jitted)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param({"optimizer.name": "muon", "train.precision": "fp16"}, marks=pytest.mark.slow),
    ],
)
def test_a_run_may_go_in_and_out_of_offload_at_any_checkpoint(changes):
    tables = config(data={"synthetic": True}, train={"steps": 4, "save_every": 1, "keep": 4})
    tables["optimizer"] = {"lr": 0.01, "decay": "constant"}
    plain = spmdplan.train(tables, changes | {"train.out": "plain"})
    for steps, offload in ((1, "none"), (3, "both"), (4, "none")):
        run = spmdplan.train(
            tables, changes | {"train.out": "mixed", "train.steps": steps, "parallel.offload": offload}
        )
    assert saved_steps("mixed") == [1, 2, 3, 4]
    assert curve(run) == pytest.approx(curve(plain), rel=1e-6)
    for ours, theirs in zip(leaves(run.params()), leaves(plain.params()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
