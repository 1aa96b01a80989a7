from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import spmdplan
from spmdplan.graph.flatten import flatten, needed, tensor_of
from spmdplan.planner.plan import make_plan
from spmdplan.runtime.layers import Layers
from support.layouts import check_layout, flat
from support.tiny import Tiny, pinned
from support.unfinite import own_model

UNEVEN = Tiny("gpt", layers=7, vocab=67)  # with a tied table, and dropout on


def named(pins):
    return ",".join(f"{key}={value}" for key, value in pins.items()) if isinstance(pins, dict) else None


@pytest.mark.parametrize(
    ("tiny", "pins"),
    [
        pytest.param(UNEVEN, {"pp": 4, "microbatches": 8}, marks=pytest.mark.slow),
        (UNEVEN, {"pp": 4, "microbatches": 2, "remat": "full"}),
        pytest.param(UNEVEN, {"pp": 3, "microbatches": 4, "schedule": "gpipe", "tp": 2}, marks=pytest.mark.slow),
        (UNEVEN, {"pp": 2, "microbatches": 4, "virtual_stages": 3, "fsdp": 2, "remat": "selective"}),
        (UNEVEN, {"pp": 2, "microbatches": 2, "virtual_stages": 2, "schedule": "gpipe", "dp": 2, "zero": 2}),
        (Tiny("llama"), {"pp": 4, "microbatches": 1}),
        pytest.param(
            Tiny("llama", layers=5, tied=True),
            dict.fromkeys(("dp", "fsdp", "tp", "cp", "pp", "microbatches", "virtual_stages"), 2)
            | {"zero": 1, "sequence_parallel": True},
            marks=pytest.mark.every_jax,
        ),
    ],
    ids=named,
)
def test_a_pipeline_changes_no_weight_or_gradient(tiny, pins):
    check_layout(tiny, **pins)


@pytest.mark.parametrize(
    ("tiny", "pins"),
    [
        (Tiny("gpt"), {"cp": 2, "dp": 2, "zero": 2, "microbatches": 2, "remat": "full"}),
        (Tiny("llama"), {"cp": 4, "zero": 1}),
        pytest.param(Tiny("llama"), {"cp": 8, "remat": "selective"}, marks=pytest.mark.every_jax),
        (Tiny("llama", heads=9, kv_heads=3, vocab=67, rows=12), {"cp": 2, "tp": 2, "sequence_parallel": True}),
    ],
    ids=named,
)
def test_context_parallelism_changes_no_weight_or_gradient(tiny, pins):
    check_layout(tiny, **pins)


def test_gradients_cross_cp_once_a_step():
    collectives = check_layout(Tiny("llama"), cp=2, microbatches=8)
    assert {c["count"] for c in collectives if c["kind"] == "all-reduce"} == {1}


@pytest.mark.parametrize(
    "pins", [{"pp": 16, "microbatches": 2}, {"pp": 4, "virtual_stages": 5, "microbatches": 4}], ids=named
)
def test_any_staged_model_runs_126_layers_once_each_and_in_order(pins):
    job, _ = own_model(126, 8, optax.sgd(0.1), **pins)
    assert job.verify().worst_gradient_error < 1e-5
    assert sorted(layer for stage in job.plan.to_dict()["stages"] for layer in stage) == list(range(126))


@pytest.mark.every_jax
def test_an_optimizer_that_averages_over_the_stack_never_sees_an_empty_place():
    results = []
    for pins in ({}, {"pp": 2, "microbatches": 2}):
        job, batch = own_model(3, 8, optax.adafactor(0.1, min_dim_size_to_factor=32), **pins)
        results.append(flat(job.params(job.step(job.init(jax.random.key(0)), batch)[0])))
    for path, expected in results[0].items():
        np.testing.assert_allclose(results[1][path], expected, atol=1e-5)
    with pytest.raises(ValueError, match="virtual_stages = 2 reorders the stack"):
        own_model(3, 8, optax.adafactor(0.1), pp=2, virtual_stages=2, microbatches=2)


def temporary_bytes(schedule, microbatches):
    tiny = Tiny("llama", layers=4, hidden=64, ffn=256, length=64, rows=2 * microbatches)
    job = tiny.job(optax.sgd(0.1), pp=4, microbatches=microbatches, schedule=schedule)
    return job._program.lowered().compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_temporary_memory_is_flat_in_the_microbatch_count_under_1f1b():
    assert temporary_bytes("1f1b", 64) == pytest.approx(temporary_bytes("1f1b", 8), rel=0.05)


@pytest.mark.slow
def test_temporary_memory_grows_with_the_microbatch_count_under_gpipe():
    assert temporary_bytes("gpipe", 64) > 3 * temporary_bytes("gpipe", 8)


def operations(job):
    """The step's live operations, each with the number of times that the loops around it run it."""
    program = job._program
    arguments = program.abstract_state, program.abstract_batch
    ops = []
    outputs = flatten(
        jax.make_jaxpr(program.jitted_step)(*arguments), list(map(tensor_of, jax.tree.leaves(arguments))), ops
    )
    return needed(ops, outputs)


@pytest.mark.parametrize("virtual_stages", [1, 2])
@pytest.mark.every_jax
def test_the_program_does_not_grow_with_layers_or_microbatches(virtual_stages):
    def lines(layers, microbatches):
        job, _ = own_model(
            layers, 2 * microbatches, optax.sgd(0.1), pp=2, microbatches=microbatches, virtual_stages=virtual_stages
        )
        return job._program.lowered().as_text().count("\n")

    assert lines(80, 64) == lines(8, 8)


@pytest.mark.parametrize(("remat", "passes"), [("none", 3), ("selective", 3 + 2 / 3), ("full", 3 + 2 / 3)])
@pytest.mark.every_jax
def test_the_remat_policy_decides_which_matmuls_run_twice(remat, passes):
    """Counted on the feed-forward's matmuls, which alone have a side of 48. The last is never run twice."""
    job = Tiny("llama").job(optax.sgd(0.1), pp=2, microbatches=4, remat=remat)
    matmuls = [op for op in operations(job) if op.kind == "matmul" and 48 in op.sizes.values()]
    assert sum(op.count for op in matmuls) == pytest.approx(passes * 3 * (4 + 1))


@pytest.mark.parametrize("remat", ["none", "selective", "full"])
@pytest.mark.every_jax
def test_the_ring_holds_what_the_plan_says_and_no_weight(remat, monkeypatch):
    rings = []
    empty_rings = Layers.empty_rings
    monkeypatch.setattr(Layers, "empty_rings", lambda self: rings.append(empty_rings(self)) or rings[-1])
    sizes = {}
    for tiny in (Tiny("llama", dtype="bfloat16"), Tiny("llama", dtype="bfloat16", rows=32)):
        job = tiny.job(optax.sgd(0.1), pp=2, microbatches=4, remat=remat)
        job._program.lowered()
        sizes[tiny.rows] = sum(x.size * x.dtype.itemsize for x in rings[-1][0].residuals) / 2
    # A weight would not grow with the rows. The plan's figure also has the batch and three streams in it.
    assert sizes[32] == pytest.approx(2 * sizes[16], rel=0.005)
    others = 32 * 16 * 9 + 3 * 8 * 16 * 32 * 2
    assert sizes[32] == pytest.approx(job.plan.to_dict()["memory_bytes"]["activations"] - others, rel=0.005)


def test_the_embedding_and_the_head_run_once_a_microbatch_when_interleaved():
    calls = {"embed": 0, "head": 0}
    stages = spmdplan.nn.LANGUAGE_MODEL_STAGES

    def counted(name):
        def part(*arguments):
            jax.debug.callback(lambda: calls.update({name: calls[name] + 1}))
            return getattr(stages, name)(*arguments)

        return part

    tiny, watched = Tiny("gpt", layers=4), replace(stages, embed=counted("embed"), head=counted("head"))
    pins = pinned(pp=2, virtual_stages=2, microbatches=4)
    job = spmdplan.parallelize(tiny.init, watched.loss, optax.sgd(0.1), tiny.batch(), stages=watched, **pins)
    jax.block_until_ready(job.step(job.init(jax.random.key(0)), tiny.batch()))
    jax.effects_barrier()
    assert calls == {"embed": 2 * 4, "head": 4}  # the embedding's backward pass starts from the tokens again


@pytest.mark.slow
def test_a_mesh_with_pp_inside_the_node_changes_no_result(monkeypatch):
    order = ("dp", "fsdp", "pp", "cp", "tp")
    monkeypatch.setattr("spmdplan.api.make_plan", lambda *given: make_plan(*given, [order]))
    check_layout(Tiny("gpt"), dp=2, fsdp=2, pp=2, tp=2, zero=1, microbatches=2)
