"""Attention with a window, a scale, a soft cap, and values of another size than the queries."""

import re
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import spmdplan
from spmdplan import nn
from spmdplan.data.batches import positions_in_documents
from spmdplan.ops.attention import attention_work
from spmdplan.ops.attention_kernels.blockwise import blockwise, mean_turns
from spmdplan.ops.attention_kernels.cudnn import cudnn, cudnn_flops, stand_in
from spmdplan.ops.attention_kernels.plain import Scoring, plain, worked_pairs
from spmdplan.ops.attention_kernels.splash import splash, splash_call
from spmdplan.ops.declared import Attention
from spmdplan.passes.tasks import _inside
from support.layouts import check_layout
from support.tiny import Tiny, config, pinned

ATTEND = nn.causal_attention


def heads(length, widths=(16, 16, 8)):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(1, length, count, width)).astype("f4") for count, width in zip((2, 1, 1), widths)]


def both_ways(attend, *arrays):
    out, pullback = jax.vjp(attend, *arrays)
    return out, *pullback(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))


def test_scores_are_scaled_then_capped_and_a_window_includes_the_token_itself():
    q, k, v = heads(7)
    out = jax.jit(partial(ATTEND, window=3, scale=0.7, soft_cap=2))(q, k, v)
    for token in range(7):
        seen = slice(max(token - 2, 0), token + 1)
        weights = np.exp(2 * np.tanh(0.7 * q[0, token] @ k[0, seen, 0].T / 2))
        np.testing.assert_allclose(out[0, token], weights @ v[0, seen, 0] / weights.sum(1, keepdims=True), atol=1e-6)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("kernel", "scoring", "widths"),
    [
        (blockwise, Scoring(103, 0.2, 1.5), (16, 16, 8)),  # one token more than reaches back a single block
        (partial(splash, interpret=True), Scoring(103, 0.2, 1.5), (16, 16, 8)),
        (cudnn, Scoring(103, 0.2), (16, 16, 8)),
        (cudnn, Scoring(None, 1e-6), (8, 8, 16)),
    ],
)
def test_a_kernel_matches_the_plain_formula_in_value_and_gradient(kernel, scoring, widths, monkeypatch):
    attend = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation, **rest: attend(*x, **rest))
    starts = jnp.asarray(np.where(np.arange(301) < 40, 0, 40)[None])
    got, wanted = (
        jax.jit(partial(both_ways, partial(own, starts=starts, scoring=scoring)))(*heads(301, widths))
        for own in (kernel, plain)
    )
    for own, other in zip(got, wanted, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-5, strict=True)


def test_neither_pass_of_the_blockwise_kernel_reads_a_block_outside_the_window():
    q, k, v = heads(384)
    v[:, :128] = np.nan  # which a masked score would not hide
    out, dq, *_ = jax.jit(partial(both_ways, partial(blockwise, scoring=Scoring(129))))(q, k, v)
    assert np.isfinite(out[:, 256:]).all() and np.isfinite(dq[:, 256:]).all()


@pytest.mark.every_jax
def test_the_blockwise_kernels_compiled_loops_tell_a_replay_how_many_turns_they_take():
    text = jax.jit(partial(both_ways, partial(blockwise, scoring=Scoring(129)))).lower(*heads(384)).compile().as_text()
    turns = map(mean_turns, re.findall(r' while\(.*op_name="([^"]*)"', text))
    assert list(filter(None, turns)) == [5 / 3] * 2


@pytest.mark.parametrize("kernel", [plain, blockwise])
def test_a_window_as_long_as_the_row_is_no_window(kernel):
    first, second = (jax.make_jaxpr(partial(kernel, scoring=Scoring(window)))(*heads(9)) for window in (9, None))
    assert str(first) == str(second)


@pytest.mark.parametrize("window", [1, 2, 8, 9, 10, 30, 63, 64, 99])
def test_the_blocks_that_are_priced_are_those_with_a_visible_pair(window):
    visible = np.tri(64, dtype=bool) & ~np.tri(64, k=-window, dtype=bool)
    assert worked_pairs(64, window, 8) == min(visible.reshape(8, 8, 8, 8).any((1, 3)).sum() * 64, 64**2 / 2)


@pytest.mark.every_jax
@pytest.mark.parametrize("kernel", [cudnn, stand_in])
def test_the_price_and_the_step_count_cudnns_padded_tiles_and_mfu_only_visible_pairs(kernel, monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
    arrays = [x.astype(jnp.bfloat16) for x in heads(1024)]
    step = jax.make_jaxpr(jax.jit(partial(both_ways, partial(kernel, scoring=Scoring(128)))))(*arrays)
    sizes = {"b": 1, "l": 512, "h": 4, "d": 16}
    forward, backward = (
        attention_work(Attention("cudnn", False), 2, 2, back, sizes, 2, 128, (16, 8)) for back in (False, True)
    )
    counted = sum(map(cudnn_flops, _inside(step.eqns[0])))
    assert counted == forward.attention_flops + backward.attention_flops == 7 * 2 * 2 * 15 * 128**2 * 16
    assert forward.model_flops == 2 * 2 * (1024 * 128 - 128**2 / 2) * (16 + 8) == sum(backward.gradient_flops) / 2


@pytest.mark.every_jax
def test_splash_lowers_for_a_tpu_and_each_of_its_calls_names_its_window_and_widths():
    step = jax.jit(partial(both_ways, partial(splash, scoring=Scoring(200, 0.1, 50.0))))
    lowered = step.trace(*(x.astype(jnp.bfloat16) for x in heads(1024, (192, 192, 128)))).lower(
        lowering_platforms=("tpu",)
    )
    text = lowered.as_text(debug_info=True)
    assert text.count("@tpu_custom_call") == 3
    scopes = set(re.findall(r'"([^"]*jit\(_splash_attention\))"', text))
    assert any("transpose" in scope for scope in scopes) and set(map(splash_call, scopes)) == {(200, 192, 128)}


@dataclass(frozen=True)
class Windowed(Tiny):
    def batch(self):
        opens = np.random.default_rng(1).random((self.rows, self.length)) < 0.1
        return super().batch() | {"positions": positions_in_documents(opens)}


def test_under_tp_and_cp_a_window_longer_than_a_devices_part_has_one_devices_gradients(monkeypatch):
    def attend(q, k, v, positions, **_):
        q, k = (jnp.concatenate([x, x[..., :4] ** 2], -1) for x in (q, k))
        return ATTEND(q, k, v, positions, window=9, scale=0.5, soft_cap=2)

    monkeypatch.setattr(nn, "causal_attention", attend)
    check_layout(Windowed("llama"), cp=2, tp=2, remat="selective")


def test_a_window_and_narrower_values_lower_the_price_of_a_capped_layer():
    def moved(window, value_size):
        sizes = {"b": 1, "l": 8192, "h": 4, "d": 256, "e": value_size}
        return attention_work(Attention("blockwise", False, True), 2, 2, True, sizes, 1, window).moved_bytes

    assert moved(512, 256) / moved(None, 256) == pytest.approx(31 / 128)  # in blocks of 512
    assert moved(None, 128) < moved(None, 256) == moved(8192, 256)


def test_a_plan_for_a_gpu_says_that_the_cap_rules_out_cudnn(monkeypatch):
    monkeypatch.setattr(nn, "causal_attention", partial(ATTEND, soft_cap=50))
    plan = spmdplan.plan(config(cluster={"device": "h100"})).to_dict()
    assert plan["kernels"] == ["blockwise attention"] and any("soft cap" in note for note in plan["notes"])


@pytest.mark.parametrize(
    ("option", "values", "layers"), [("window", (3, 3), [2]), ("window", (3, 4), []), ("scale", (1, 2), [])]
)
def test_layers_are_found_alike_only_if_their_options_are_equal(option, values, layers):
    def loss(params, x, key):
        for weight, value in zip(params, values):
            own = (x @ weight).reshape(*x.shape[:2], 2, 4)
            x = x + ATTEND(own, own, own, **{option: value}).reshape(x.shape)
        return jnp.square(x).mean()

    job = spmdplan.parallelize(
        lambda key: list(jax.random.normal(key, (2, 8, 8))), loss, optax.sgd(1), np.ones((2, 6, 8), "f4"), **pinned()
    )
    assert [stack["layers"] for stack in job.plan.to_dict()["stacks"] if stack["found"]] == layers


@pytest.mark.parametrize(
    "options", [{"window": 0}, {"window": 2.5}, {"window": True}, {"scale": float("nan")}, {"soft_cap": 0}]
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(spmdplan.InputError, match=f"causal_attention: {next(iter(options))} = "):
        ATTEND(*heads(4), **options)


def test_keys_of_another_size_than_the_queries_are_refused():
    with pytest.raises(spmdplan.InputError, match="have the shapes"):
        ATTEND(*heads(4, (8, 16, 8)))
