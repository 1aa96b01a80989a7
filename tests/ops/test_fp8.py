import jax
import jax.numpy as jnp
import numpy as np
import pytest

import spmdplan
from spmdplan.api import job_of
from spmdplan.checks.verify import gradient_errors
from spmdplan.config.load import load
from spmdplan.ops import fp8
from spmdplan.ops.projection import Product, Projection
from spmdplan.training.recipe import trial_batch
from support.layouts import compiled_step, printed_traffic
from support.runs import curve
from support.tiny import PLAIN, config, preset

PRODUCTS = (
    Product(("batch", "length"), ("embed",), ("heads", "head_dim")),
    Product(("batch", "length"), ("embed",), ("mlp",)),
)
FP8 = {"train.precision": "fp8"}


def operands(spread):
    """Tokens whose sizes differ by up to 2 ** spread either way, and weights far from 1."""
    rng = np.random.default_rng(0)

    def by_token(*sides):
        sizes = np.exp2(rng.uniform(-spread, spread, (4, 8, *[1] * len(sides))))
        return jnp.asarray(rng.normal(size=(4, 8, *sides)) * sizes, jnp.bfloat16)

    weights = [
        jnp.asarray(rng.normal(0, std, shape), jnp.float32) for std, shape in ((1e-4, (64, 2, 8)), (30, (64, 48)))
    ]
    return by_token(64), weights, [by_token(2, 8), by_token(48)]


def both_ways(op, x, weights, dys):
    results, pullback = jax.vjp(op(PRODUCTS), x, weights)
    dx, dweights = pullback(dys)
    return [[np.asarray(own, np.float64) for own in group] for group in ([*results, dx], dweights)]


def test_each_token_keeps_fp8s_precision_whatever_its_size_beside_the_others():
    ours, exact = (both_ways(op, *operands(20)) for op in (fp8.ScaledProjection, Projection))
    for found, wanted in zip(ours[0], exact[0]):
        errors = np.linalg.norm((found - wanted).reshape(32, -1), axis=1) / np.linalg.norm(
            wanted.reshape(32, -1), axis=1
        )
        assert 0.01 < errors.min() < errors.max() < 0.12  # an entry is rounded by up to 1/16, or in a gradient by 1/8
    assert max(gradient_errors(dict(enumerate(ours[1])), dict(enumerate(exact[1]))).values()) < 0.12


def test_rows_give_the_same_results_and_gradients_alone_as_together():
    x, weights, dys = operands(6)
    together = both_ways(fp8.ScaledProjection, x, weights, dys)
    alone = [
        both_ways(fp8.ScaledProjection, x[[row], ...], weights, [dy[[row], ...] for dy in dys]) for row in range(4)
    ]
    for at, result in enumerate(together[0]):
        np.testing.assert_array_equal(np.concatenate([row[0][at] for row in alone]), result)
    for at, gradient in enumerate(together[1]):
        assert np.linalg.norm(sum(row[1][at] for row in alone) - gradient) < 1e-6 * np.linalg.norm(gradient)


@pytest.mark.parametrize(("value", "is_finite"), [(0, True), (3e38, True), (np.inf, False), (np.nan, False)])
def test_no_finite_weight_overflows_and_no_other_is_hidden(value, is_finite):
    weight = fp8.scaled_weight(jnp.zeros((2, 4)).at[1, 2].set(value), fp8.VALUES, stacked=1)
    restored = weight.values.astype(jnp.float32) * weight.scale[:, None]
    assert np.isfinite(restored).all(1).tolist() == [True, is_finite]


@pytest.mark.every_jax
def test_a_layout_gathers_weights_in_fp8_and_rounds_as_one_device_does():
    pins = PLAIN | {"fsdp": 2, "pp": 2, "microbatches": 2, "offload": "optimizer"}
    tables = [config(cluster={"devices": 4}, parallel=pins), config(parallel=PLAIN)]
    jobs, batch = [job_of(load(own, FP8)) for own in tables], trial_batch(load(tables[0]))
    step, collectives, _ = compiled_step(jobs[0])
    _, split = step(jobs[0].init(jax.random.key(0)), jobs[0]._placed(batch))
    _, whole = jobs[1].step(jobs[1].init(jax.random.key(0)), batch)
    assert float(split["loss"]) == pytest.approx(float(whole["loss"]), rel=1e-4)  # the head sums in bf16
    assert float(split["grad_norm"]) == pytest.approx(float(whole["grad_norm"]), rel=2e-3)

    key = "all-gather", "fsdp", "float8_e4m3fn"
    assert printed_traffic(collectives)[key] == printed_traffic(jobs[0].plan.to_dict()["collectives"])[key] > 0


@pytest.mark.slow
def test_verify_checks_the_scales_and_says_that_it_leaves_out_the_rounding(monkeypatch):
    tables = config(cluster={"devices": 4}, parallel=PLAIN | {"dp": 2, "zero": 1, "tp": 2, "sequence_parallel": True})
    verification = spmdplan.verify(tables, FP8)
    assert verification.ok
    assert "rounding to 8 bits is not checked" in str(verification)

    def one_scale_off(x, dtype, stacked):
        weight = fp8.scaled_weight(x, dtype, stacked)
        return fp8.Scaled(weight.values, weight.scale.at[1].multiply(2))

    monkeypatch.setattr("spmdplan.runtime.weights.scaled_weight", one_scale_off)
    assert not spmdplan.verify(config(parallel=PLAIN), FP8).ok


@pytest.mark.parametrize("device", ["a100", "tpu-v5p"])
def test_hardware_with_no_fp8_says_so(device):
    with pytest.raises(spmdplan.InputError, match=f'{device} has no fp8.*use "bf16"'):
        spmdplan.plan(preset("gpt2", 8, 8, 1024, device), FP8)


def test_the_plan_is_faster_and_may_still_cut_the_batch():
    tables = preset("llama-3.1-8b", 8, 32, 8192, fsdp=8, remat="none")
    narrow, wide = (spmdplan.plan(tables, own).to_dict() for own in (FP8, {}))
    assert narrow["layout"]["microbatches"] > 1
    assert 1.2 < wide["step_seconds"] / narrow["step_seconds"] < 1.5
    assert narrow["mfu"] * narrow["step_seconds"] == pytest.approx(wide["mfu"] * wide["step_seconds"])


@pytest.mark.slow
def test_a_few_hundred_steps_end_within_a_hundredth_of_bf16s_loss():
    tables = config(data={"seq_len": 32}, train={"steps": 200, "save_every": 0}, optimizer={"lr": 3e-3})
    narrow, wide = (
        curve(spmdplan.train(tables, {"train.precision": own, "train.out": own})) for own in ("fp8", "bf16")
    )
    assert narrow != wide
    assert np.mean(wide[-20:]) < 0.6 * wide[0]
    assert np.mean(narrow[-20:]) == pytest.approx(np.mean(wide[-20:]), rel=0.01)
