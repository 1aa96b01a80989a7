"""On a GPU, the matmul that makes a layer's gradient adds it to the total. A CPU runs that step here."""

import re

import optax
import pytest

import spmdplan
from spmdplan.api import _trial
from spmdplan.checks.targets import _is_installed
from spmdplan.config.load import load
from spmdplan.layout.route import COMPILER_FUSES_SLICES
from spmdplan.planner.plan import layout_of
from spmdplan.runtime.in_place import added_to_layer
from support.layouts import check_layout
from support.tiny import PLAIN, Tiny, pinned, preset
from support.unfinite import own_model

SP = {"sequence_parallel": True}


def layout(rows=16, length=4096, device="h100", precision="bf16", **pins):
    pins = pinned(device, **pins)
    tables = preset("llama-3.1-8b", pins.pop("cluster")["devices"], rows, length, device, **pins)
    return layout_of(spmdplan.plan(tables | {"train": tables["train"] | {"precision": precision}}))


def added(layout):
    return [path for path, route in layout.routes.items() if route.adds_in_matmul]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"dp": 2, "zero": 1, "microbatches": 2}, 7),
        ({"pp": 2, "microbatches": 4}, 7),
        ({"tp": 16, "microbatches": 16}, 5),  # the keys and values stay whole, and each device has a term of theirs
        ({"dp": 2, "zero": 1}, 0),
        ({"dp": 2, "zero": 2, "microbatches": 2}, 0),
        ({"fsdp": 2, "microbatches": 2}, 0),
        ({"pp": 2, "microbatches": 4, "virtual_stages": 2}, 0),
        ({"pp": 2, "microbatches": 4, "schedule": "gpipe"}, 0),
        ({"pp": 32, "microbatches": 4}, 0),
        ({"microbatches": 2, "precision": "fp8"}, 0),
        ({"microbatches": 2, "device": "tpu-v5p"}, 0),
    ],
    ids=str,
)
def test_only_a_gradient_that_goes_straight_to_an_earlier_total_is_added_by_its_matmul(settings, count):
    planned = layout(**settings)
    assert len(added(planned)) == count
    assert ("xla_gpu_dot_merger_threshold_mb" in planned.compiler_options) == (count > 0 and COMPILER_FUSES_SLICES)


def test_a_plan_says_that_it_needs_a_new_jax():
    notes = [spmdplan.plan(preset("llama-3.2-1b", 1, 2, microbatches=count)).to_dict()["notes"] for count in (1, 2)]
    assert [any("JAX 0.11.2" in note for note in own) for own in notes] == [False, True]


def test_it_spares_three_passes_in_a_steady_tick_and_clears_in_two_while_the_stages_start():
    def seconds(schedule):
        pins = PLAIN | {"pp": 4, "microbatches": 8, "schedule": schedule}
        return spmdplan.plan(preset("llama-3.1-8b", 4, 8, **pins)).to_dict()["step_seconds"]

    one_pass = 8 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) * 4 / 3350e9  # over a stage's totals
    assert seconds("gpipe") - seconds("1f1b") == pytest.approx((3 * 8 - 2 * 3) * one_pass)


@pytest.mark.parametrize(("name", "tables"), [("mixtral-8x7b", {}), ("llama-3.1-8b", {"lora": {"rank": 16}})])
def test_it_is_left_off_where_most_of_the_work_is_in_other_matmuls(name, tables):
    assert added(layout_of(spmdplan.plan(preset(name, 1, 2, **PLAIN | {"microbatches": 2}) | tables))) == []


@pytest.mark.parametrize(("length", "parts"), [(512, 1), (8192, 2)])
def test_verify_tries_the_way_that_the_planned_gpus_would_take(length, parts):
    pins = PLAIN | SP | {"tp": 4, "pp": 2, "microbatches": 8}
    _, job, _ = _trial(load(preset("llama-3.1-8b", 8, 16, length, **pins)))
    assert (layout_of(job.plan).block_parts, len(added(layout_of(job.plan)))) == (parts, 7 * (parts == 1))


def test_a_block_runs_in_halves_only_where_they_hide_more_than_they_add():
    short, long = (layout(length=length, tp=4, microbatches=8, **SP) for length in (512, 8192))
    assert [(own.block_parts, len(added(own))) for own in (short, long)] == [(1, 7), (2, 0)]
    # At this length, it takes the copies that halves of a single row spare to tip the balance.
    assert [layout(length=2048, tp=4, microbatches=8, sequence_parallel=on).block_parts for on in (False, True)] == [
        1,
        2,
    ]
    assert layout(length=512, tp=4, fsdp=2, microbatches=4, **SP).block_parts == 2


@pytest.mark.every_jax
def test_it_changes_no_gradient_in_an_ordered_pipeline_with_an_empty_place(any_device_is_a_cpu, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "spmdplan.runtime.layers.added_to_layer", lambda *given: seen.append(0) or added_to_layer(*given)
    )
    pins = {"dp": 2, "zero": 1, "tp": 2, "pp": 2, "microbatches": 4, "remat": "full", "remat_layers": 1}
    check_layout(Tiny("llama", layers=3, rows=8, ffn=49), device="h100", **pins, **SP)
    assert len(seen) == 2 * 7  # in the steady ticks' two loops


def test_what_an_empty_place_adds_is_lost_even_if_it_is_not_finite(any_device_is_a_cpu):
    job, _ = own_model(7, 8, optax.sgd(0.1), device="h100", pp=4, microbatches=2)
    assert added(layout_of(job.plan)) == ["stack"]
    assert job.verify().worst_gradient_error < 1e-5


@pytest.mark.slow
@pytest.mark.skipif(not (_is_installed("cuda") and COMPILER_FUSES_SLICES), reason="needs the cuda extra, and a new JAX")
def test_the_gpus_compiler_gives_cublas_each_total_in_place(tmp_path):
    pins = pinned("h100", dp=2, zero=1, tp=2, pp=2, microbatches=4, **SP)
    tables = preset("llama-3.2-1b", pins.pop("cluster")["devices"], 8, 1024, **pins)
    spmdplan.audit(tables).save_hlo(tmp_path / "step.hlo")
    bodies = re.findall(r"^%dynamic-slice-fusion.*?^\}", (tmp_path / "step.hlo").read_text(), re.DOTALL | re.MULTILINE)
    assert sum('"beta":1' in body and bool(re.search(r"f32\S* dynamic-update-slice", body)) for body in bodies) == 7
