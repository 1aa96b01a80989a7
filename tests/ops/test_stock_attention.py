"""Models that call cuDNN's attention by themselves, on a machine that has no GPU."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.nn import dot_product_attention

import spmdplan
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Chip
from spmdplan.ops.modes import Sharded
from spmdplan.ops.stock_attention import StockAttention, with_stock_attention
from support.tiny import Tiny, pinned

pytestmark = pytest.mark.every_jax

ROWS, LENGTH, WIDTH, HEADS, SIZE, LAYERS = 8, 16, 24, 4, 8, 2
JAX = dot_product_attention.__globals__
CUDNN = partial(dot_product_attention, implementation="cudnn")


def masked(batch):
    return (batch["ids"][:, :, None] == batch["ids"][:, None, :])[:, None]


def with_residual(attend, q, k, v, layer, batch):
    out, log_total = attend(q, k, v, return_residual=True)
    return out * jnp.tanh(log_total)[..., None]


CALLS = {
    "plain": lambda attend, q, k, v, layer, batch: attend(q, k, v, scale=0.2),
    "causal": lambda attend, q, k, v, layer, batch: attend(q, k, v, is_causal=True),
    "cross": lambda attend, q, k, v, layer, batch: attend(q, k[:, :6], v[:, :6]),
    "window": lambda attend, q, k, v, layer, batch: attend(q, k, v, is_causal=True, local_window_size=3),
    "mask": lambda attend, q, k, v, layer, batch: attend(q, k, v, mask=masked(batch)),
    "bias": lambda attend, q, k, v, layer, batch: attend(q, k, v, bias=layer["bias"].astype(q.dtype)),
    "lengths": lambda attend, q, k, v, layer, batch: attend(q, k, v, key_value_seq_lengths=batch["lengths"]),
    "residual": with_residual,
    "all": lambda attend, q, k, v, layer, batch: attend(
        q, k, v, layer["bias"].astype(q.dtype), masked(batch), is_causal=True, query_seq_lengths=batch["lengths"]
    ),
}


def job_of(call, dtype="float32", heads=HEADS, kv_heads=HEADS, staged=True, length=LENGTH, **pins):
    def init(key):
        shapes = {name: (WIDTH, heads if name in "qo" else kv_heads, SIZE) for name in "qkvo"}
        shapes["bias"] = heads, length, length
        keys = dict(zip(shapes, jax.random.split(key, 5)))
        return {name: jax.random.normal(keys[name], (LAYERS, *shape)) / 5 for name, shape in shapes.items()}

    def block(layer, x, batch, keys):
        q, k, v = (jnp.einsum("bte,ehd->bthd", x, layer[name].astype(dtype)) for name in "qkv")
        return x + jnp.einsum("bthd,ehd->bte", call(CUDNN, q, k, v, layer, batch), layer["o"].astype(dtype))

    def head(params, x, batch):
        return jnp.square(x.astype("float32")).mean()

    rng = np.random.default_rng(0)
    batch = {
        "x": rng.normal(size=(ROWS, length, WIDTH)).astype("f4"),
        "ids": rng.integers(0, 2, (ROWS, length), np.int32),
        "lengths": rng.integers(1, length, ROWS, np.int32),
    }
    stages = spmdplan.Stages(lambda p: p, lambda p, batch, keys: batch["x"].astype(dtype), block, head)
    stages, loss = stages if staged else None, stages.loss
    return spmdplan.parallelize(init, loss, optax.sgd(0.1), batch, stages=stages, **pinned(**pins))


def gpu_plan(call, **options):
    return job_of(CALLS[call], "bfloat16", device="h100", **options).plan.to_dict()


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_it_is_planned_as_the_fused_kernel_split_by_head_and_in_microbatches(call, staged):
    plan = gpu_plan(call, kv_heads=2, staged=staged, tp=2, microbatches=4)
    assert [kernel[:15] for kernel in plan["kernels"]] == ["cudnn attention"]
    assert all(plan["shardings"][name]["compute_spec"][2] == ["tp"] for name in "qkvo")
    assert plan["rules"]["attention_heads"] == ["tp"]
    assert not [note for note in plan["notes"] if "does not depend" not in note]
    assert {own["kind"] for own in plan["collectives"]} == {"all-reduce"}


@pytest.mark.parametrize(
    ("options", "keys", "pairs"),
    [
        ({}, 64, 64 * 64),
        ({}, 16, 64 * 16),
        ({"is_causal": True}, 64, 64 * 64 / 2),
        ({"is_causal": True, "local_window_size": (7, 0)}, 64, 64 * 8 - 8 * 8 / 2),
    ],
)
def test_its_work_counts_only_the_scores_that_are_worked_out(options, keys, pairs):
    q, k = (jax.ShapeDtypeStruct((2, length, 3, 8), "bfloat16") for length in (64, keys))
    traced = jax.make_jaxpr(partial(StockAttention(1.0, **options).declared, Chip("gpu", "sm90")))(q, k, k)
    [kernel] = [own.params["kernel"] for own in equations(traced) if own.primitive.name == "spmdplan_kernel"]
    work = kernel.work({"b": 2, "t": 64, "s": keys, "h": 3, "d": 8}, 1)
    assert work.model_flops == work.attention_flops == 4 * 2 * 3 * pairs * 8


@pytest.mark.parametrize(("remat", "runs"), [("none", 2), ("selective", 2), ("full", 3)])
def test_the_plan_runs_it_again_only_under_full_remat(remat, runs):
    objective = job_of(CALLS["causal"], "bfloat16", device="h100")._objective
    [layer] = Graph(objective, Chip("gpu", "sm90"), remat).layers()
    assert sum(bool(op.kernel) for op in layer.ops) == runs


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("call", CALLS)
def test_its_plain_formula_is_that_of_jax(call, dtype):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, 8, heads, 8)).astype(dtype) for heads in (4, 2, 2))
    rest = {"bias": rng.integers(-2, 2, (4, 8, 8))}, {"ids": rng.integers(0, 2, (2, 8)), "lengths": np.int32([3, 8])}
    found = jax.jit(with_stock_attention(partial(CALLS[call], CUDNN)))(q, k, v, *rest)
    wanted = jax.jit(partial(CALLS[call], dot_product_attention))(*(x.astype("f4") for x in (q, k, v)), *rest)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, wanted, atol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("all", {"kv_heads": 2, "dp": 2, "tp": 2, "pp": 2, "microbatches": 2, "remat": "selective"}),
        ("all", {"heads": 6, "kv_heads": 2, "tp": 4, "fsdp": 2, "staged": False}),
        ("cross", {"kv_heads": 1, "tp": 2, "dp": 2, "microbatches": 2, "staged": False}),
        ("residual", {"heads": 3, "kv_heads": 3, "tp": 2, "remat": "full"}),
    ],
)
def test_on_simulated_devices_it_gives_one_devices_gradients(call, options):
    assert job_of(CALLS[call], **options).verify().ok


def test_a_models_own_vmap_over_rows_plans_and_verifies():
    assert job_of(lambda attend, q, k, v, layer, batch: jax.vmap(attend)(q, k, v), dp=2, tp=2).verify().ok


def linen_model(x):
    model = linen.MultiHeadDotProductAttention(HEADS, dtype=x.dtype, attention_fn=CUDNN)
    return lambda key: model.init(key, jnp.ones(x.shape, x.dtype)), lambda p, x, key: model.apply(p, x).mean(dtype="f4")


def nnx_model(x):
    def init(key):
        def attend(q, k, v, **_):
            return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")

        return nnx.MultiHeadAttention(HEADS, 32, dtype=x.dtype, attention_fn=attend, decode=False, rngs=nnx.Rngs(key))

    return init, lambda model, x, key: model(x).mean(dtype="f4")


@pytest.mark.parametrize("model", [linen_model, nnx_model])
def test_flax_reaches_it_through_attention_fn(model):
    x = jax.ShapeDtypeStruct((ROWS, LENGTH, 32), "bfloat16")
    plan = spmdplan.parallelize(*model(x), optax.sgd(0.1), x, **pinned("h100", tp=2, microbatches=2)).plan.to_dict()
    assert plan["kernels"] == ["cudnn attention"] and plan["rules"]["attention_heads"] == ["tp"]
    assert [note[:22] for note in plan["notes"]] == ["the model is planned a"]
    job = spmdplan.parallelize(*model(x), optax.sgd(0.1), x, **pinned(tp=2))
    assert np.isfinite(job.step(job.init(jax.random.key(0)), jnp.ones(x.shape, x.dtype))[1]["loss"])


def equations(program):
    for equation in getattr(program, "jaxpr", program).eqns:
        yield equation
        for value in jax.tree.leaves(list(equation.params.values()), is_leaf=lambda x: hasattr(x, "eqns")):
            yield from equations(value) if hasattr(value, "eqns") else ()


@pytest.fixture
def on_a_gpu(monkeypatch):
    """The step takes its devices for H100s, and JAX traces cuDNN as if it were installed."""
    monkeypatch.setattr(Sharded, "chip", Chip("gpu", "sm90"))
    checks = JAX["cudnn_dot_product_attention"].__globals__
    monkeypatch.setitem(checks, "check_cudnn_version", lambda: 91500)
    monkeypatch.setitem(checks, "check_is_flash_attention", lambda *_, **__: None)


@pytest.mark.parametrize(
    ("call", "remat"), [("window", "none"), ("lengths", "none"), ("all", "selective"), ("all", "full")]
)
def test_on_a_gpu_the_step_calls_cudnn_on_each_devices_heads_and_keeps_its_result(call, remat, on_a_gpu):
    program = job_of(CALLS[call], "bfloat16", dp=2, tp=2, pp=2, microbatches=2, remat=remat)._program
    traced = list(equations(program.jitted_step.trace(program.abstract_state, program.abstract_batch).jaxpr))
    forward, backward = (
        [own for own in traced if own.primitive.name.startswith(f"dot_product_attention_{way}")]
        for way in ("fwd", "bwd")
    )
    assert len(forward) == len(backward) * (2 if remat == "full" else 1) > 0
    assert {own.invars[0].aval.shape for own in forward} == {(2, LENGTH, HEADS // 2, SIZE)}
    wanted = {"window": ("CAUSAL", 4), "lengths": ("PADDING", None), "all": ("PADDING_CAUSAL", None)}[call]
    assert {(own.params["mask_type"].name, own.params["sliding_window_length"]) for own in forward} == {wanted}


def test_the_way_to_cudnn_gives_one_devices_gradients_where_the_formula_answers_for_it(monkeypatch):
    def formula(q, k, v, bias, mask, q_lengths, kv_lengths, *, scale, mask_type, **_):
        calls.append(mask_type.name)
        lengths = {"query_seq_lengths": q_lengths, "key_value_seq_lengths": kv_lengths}
        return dot_product_attention(q, k, v, bias, mask, scale=scale, is_causal=True, **lengths)

    calls = []
    monkeypatch.setitem(JAX, "cudnn_dot_product_attention", formula)
    monkeypatch.setattr("spmdplan.ops.stock_attention.choose_kernel", lambda *_: "cudnn")
    assert job_of(CALLS["all"], kv_heads=2, dp=2, tp=2, pp=2, microbatches=2, remat="selective").verify().ok
    assert set(calls) == {"PADDING_CAUSAL"}


@pytest.mark.parametrize(("call", "dp"), [("cross", 1), ("all", 2)])
def test_an_audit_for_an_absent_gpu_uses_the_stand_in(call, dp):
    audit = job_of(CALLS[call], "bfloat16", kv_heads=2, length=64, device="h100", dp=dp, tp=2).audit()
    assert audit.ok and any("same buffers for cuDNN" in own for own in audit.to_dict()["stand_ins"])


def test_what_cudnn_cannot_take_runs_by_the_formula_and_the_plan_says_so():
    plan = job_of(CALLS["causal"], "float32", device="h100").plan.to_dict()
    assert plan["kernels"] == ["unfused attention"]
    assert any("runs by the plain formula" in note for note in plan["notes"])


def test_a_traced_scale_is_refused():
    with pytest.raises(spmdplan.InputError, match="Python number as its scale"):
        job_of(lambda attend, q, k, v, layer, batch: attend(q, k, v, scale=layer["bias"].mean()))


def test_a_mask_that_cudnn_would_refuse_is_refused_in_planning():
    def call(attend, q, k, v, layer, batch):
        return attend(q, k, v, mask=batch["ids"][:, None, None] > 0)

    with pytest.raises(spmdplan.InputError, match=r"last two sizes are \(16, 16\), not \(1, 16\)"):
        job_of(call, "bfloat16", device="h100")


def test_our_own_attention_still_calls_cudnn_directly(on_a_gpu, monkeypatch):
    monkeypatch.delattr(StockAttention, "sharded")
    program = Tiny("llama", dtype="bfloat16").job(optax.sgd(0.1), tp=2)._program
    assert "dot_product_attention_fwd" in str(
        program.jitted_step.trace(program.abstract_state, program.abstract_batch).jaxpr
    )


def test_a_family_that_calls_it_verifies_under_sequence_parallelism_and_is_refused_cp(monkeypatch):
    monkeypatch.setattr(spmdplan.nn, "causal_attention", lambda q, k, v, positions, **_: CUDNN(q, k, v, is_causal=True))
    job = Tiny("llama").job(optax.sgd(0.1), tp=4, fsdp=2, sequence_parallel=True)
    assert job.plan.to_dict()["kernels"] == ["unfused attention"] and job.verify().ok
    with pytest.raises(spmdplan.InputError, match="mixes the entries of length"):
        Tiny("llama").job(optax.sgd(0.1), cp=2)


def test_outside_spmdplan_jax_is_as_it_was_even_for_a_function_that_was_traced_inside():
    before, attend, x = JAX["cudnn_dot_product_attention"], jax.jit(CUDNN), jnp.ones((1, 2, 1, 8), "bfloat16")
    with_stock_attention(attend)(x, x, x)
    assert JAX["cudnn_dot_product_attention"] is before
    with pytest.raises((RuntimeError, NotImplementedError)):
        attend(x, x, x)


def test_planning_it_starts_no_backend():
    script = (
        "import test_stock_attention as own\n"
        "for call in ('window', 'all'): own.gpu_plan(call, staged=False)\n"
        "x = own.jax.ShapeDtypeStruct((8, 16, 32), 'bfloat16')\n"
        "own.spmdplan.parallelize(*own.linen_model(x), own.optax.sgd(0.1), x, **own.pinned('h100'))\n"
    )
    paths = os.pathsep.join(map(str, Path(__file__).parents[:3]))
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"JAX_PLATFORMS": "none", "PYTHONPATH": paths}, check=True
    )
