import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import spmdplan
from spmdplan.api import job_of
from spmdplan.checks.shrink import shrink
from spmdplan.checks.verify import gradient_errors
from spmdplan.config.load import load
from spmdplan.layout.remat_layers import remat_places
from spmdplan.layout.strategy import Strategy
from spmdplan.ops.modes import current_mode
from spmdplan.planner.plan import layout_of
from spmdplan.runtime.gradients import GradientSums
from support.tiny import PLAIN, Tiny, config, pinned, preset

TABLES = config(model={"family": "gpt", "layers": 1}, cluster={"devices": 4}, parallel={"dp": 2, "tp": 2})


@pytest.mark.every_jax
def test_a_sound_layout_passes_in_float32_whatever_the_precision():
    result = spmdplan.verify(TABLES, {"train.precision": "bf16"})
    assert result.ok and result.worst_gradient_error < 1e-5
    assert result.to_dict()["shrunk"] == []


@pytest.mark.parametrize(("factor", "error"), [(1.001, 1e-3), (np.nan, np.inf)])
def test_a_wrong_scale_on_one_small_leaf_fails_though_the_loss_is_right(factor, error, monkeypatch):
    finish, leaf = GradientSums.finish, "layers.mlp.down_bias"
    monkeypatch.setattr(GradientSums, "finish", lambda self, sums: finish(self, sums | {leaf: sums[leaf] * factor}))
    result = spmdplan.verify(TABLES)
    assert not result.ok
    assert result.worst_gradient_error == pytest.approx(error, rel=0.01)
    assert result.to_dict()["loss_error"] < 1e-6
    assert [line.split()[0] for line in str(result).splitlines() if "FAILS" in line] == [leaf]


def test_a_loss_other_than_the_one_that_the_stages_add_up_to_is_refused():
    stages, tiny = spmdplan.nn.LANGUAGE_MODEL_STAGES, Tiny("llama")
    with pytest.raises(ValueError, match=r"pass stages\.loss"):
        spmdplan.parallelize(tiny.init, lambda *a: stages.loss(*a), optax.sgd(1), tiny.batch(), stages=stages)


def test_a_job_in_16_bits_is_refused_and_not_failed():
    with pytest.raises(ValueError, match="computes in bfloat16"):
        Tiny("llama", dtype="bfloat16").job(optax.sgd(1)).verify()


@pytest.mark.slow
def test_a_large_run_is_shrunk_with_every_axis_kept_and_says_how():
    result = spmdplan.verify(
        preset("llama-3.1-70b", 256, 512, dp=2, fsdp=4, tp=8, pp=4, sequence_parallel=True)
    ).to_dict()
    assert result["ok"]
    assert all(result["layout"][axis] > 1 for axis in ("dp", "fsdp", "tp", "pp"))
    assert "model.hidden from 8192 to 64" in result["shrunk"]
    assert "parallel.fsdp from 4 to 2" in result["shrunk"]
    assert Strategy.of(**result["layout"]).devices == 32


def test_a_shrunk_size_keeps_its_remainder_by_every_axis_that_a_rule_can_give_it():
    tables = preset("llama-2-7b", 4, 4, tp=2, fsdp=2)
    tables["model"] |= {"vocab": 32002, "ffn": 11010, "hidden": 4097, "head_dim": 128}
    sizes = shrink(load(tables), layout_of(spmdplan.plan(tables)), parameters=7 * 10**9)[0].model.sizes
    assert (sizes.vocab, sizes.ffn, sizes.hidden) == (514, 130, 65)


@pytest.mark.parametrize(("count", "places"), [(1, [1, 0]), (20, [1, 1]), (27, [1, 2])])
def test_a_shrunk_run_recomputes_all_some_or_none_of_each_stack_as_the_large_one_does(count, places):
    tables = preset("deepseek-v2-lite", 8, 8, **PLAIN | {"ep": 8, "remat": "full", "remat_layers": count})
    small = job_of(shrink(load(tables), layout_of(spmdplan.plan(tables)), parameters=10**10)[0])
    assert [stack.layers for stack in small._objective.stacks] == [1, 2]
    assert remat_places(layout_of(small.plan).strategy, small._objective.stacks) == places


def test_a_leaf_whose_true_gradient_is_zero_is_measured_against_the_whole():
    errors = gradient_errors({"a": [3, 4.5], "b": [1e-6]}, {"a": [3, 4], "b": [0]})
    assert errors == pytest.approx({"a": 0.1, "b": 1e-6 / 5e-4})


@pytest.mark.parametrize("fault", [0, 1e-5])
@pytest.mark.every_jax
def test_rounding_in_a_zero_gradient_passes_and_a_small_fault_in_it_does_not(fault):
    """The bias before a batch norm has no gradient. The fault is there only under the runtime."""

    def loss(params, x, key):
        y = jax.nn.standardize(x @ params["first"] + params["bias"], axis=0)
        return jnp.square(jnp.tanh(y).mean(1) - x[:, 0]).mean() + fault * bool(current_mode()) * params["bias"].mean()

    def init(key):
        return {"first": jax.random.normal(key, (4, 64)) / 2, "bias": jnp.zeros(64)}

    x = jax.random.normal(jax.random.key(0), (64, 4)) / 4
    result = spmdplan.parallelize(init, loss, optax.sgd(1), x, **pinned(dp=4)).verify().to_dict()
    assert (result["ok"], result["near_zero"]) == (not fault, ["bias"])
    assert result["points"] > 1


@pytest.mark.every_jax
def test_aux_that_pinned_microbatches_change_fails_by_name_though_the_gradients_are_right():
    def loss(scale, x, key):
        return (x * scale).mean(), {"rows": jnp.ones_like(x[:, 0]).sum(), "mean": x.mean(), "none": jnp.nan}

    x = np.arange(24.0).reshape(8, 3)
    result = spmdplan.parallelize(lambda key: jnp.ones(3), loss, optax.sgd(1), x, **pinned(microbatches=4)).verify()
    assert not result.ok and result.worst_gradient_error < 1e-6
    assert result.to_dict()["aux_errors"] == pytest.approx({"aux['rows']": 0.75, "aux['mean']": 0, "aux['none']": 0})
    assert [line.split()[0] for line in str(result).splitlines() if "FAILS" in line] == ["aux['rows']"]
