import json
import math
import pickle

import pytest

import spmdplan
from spmdplan.planner.plan import report_of
from spmdplan.planner.search.ranking import TIE
from support.tiny import AXES, PLAIN, config, preset

GIB = 2**30


def planned(*arguments, **keywords):
    return spmdplan.plan(preset(*arguments, **keywords)).to_dict()


@pytest.fixture(scope="module")
def plan():
    return planned("llama-3.1-8b", 16, 32)


def test_the_document_is_json_and_adds_up(plan):
    assert json.loads(json.dumps(plan, allow_nan=False)) == plan
    memory = dict(plan["memory_bytes"])
    peak, reserve, capacity = (memory.pop(key) for key in ("peak", "reserve", "capacity"))
    assert peak == sum(memory.values())
    assert plan["fits"] and peak + reserve <= capacity < 80 * GIB
    assert plan["step_seconds"] == pytest.approx(sum(plan["seconds"].values()))
    assert plan["tokens_per_second_per_device"] == pytest.approx(32 * 4096 / 16 / plan["step_seconds"])
    assert math.prod(plan["layout"][axis] for axis in AXES) == 16
    assert all(c["why"] and c["axes"] and c["bytes"] * c["count"] > 0 for c in plan["collectives"])


def test_a_plan_survives_pickling_and_changes_to_its_printed_form():
    plan = spmdplan.plan(config(cluster={"devices": 2}), compare=[3, 4])
    printed = json.dumps(plan.to_dict())

    def empty(value):
        if isinstance(value, dict | list):
            for part in value.values() if isinstance(value, dict) else value:
                empty(part)
            value.clear()

    empty(plan.to_dict())
    copy = pickle.loads(pickle.dumps(plan))
    assert report_of(copy) == report_of(plan)
    assert json.dumps(copy.to_dict()) == printed


def test_mfu_counts_causal_flops_as_the_textbook_does(plan):
    per_token = 6 * (plan["parameters"] - 128256 * 4096) + 6 * 32 * 4096 * 4096
    assert plan["mfu"] == pytest.approx(per_token * plan["tokens_per_second_per_device"] / 989e12, rel=1e-4)


def test_runners_up_are_slower_and_differ_in_their_mesh(plan):
    everyone = [plan, *plan["alternatives"]]
    best, *others = (p["step_seconds"] for p in everyone)
    assert others == sorted(others) and best <= others[0] * (1 + TIE)  # a near tie goes to the one with more room
    assert len({tuple(p["layout"][axis] for axis in AXES) for p in everyone}) == 6


def test_the_text_shows_specs_memory_time_and_runners_up():
    text = str(spmdplan.plan(preset("llama-3.1-8b", 8, 8, tp=2, fsdp=4)))
    for part in ("[layers, embed/fsdp, mlp/tp]", "optimizer", "waiting on tp", "Runners-up", "cudnn attention"):
        assert part in text


@pytest.mark.parametrize(
    "pins",
    [
        {"tp": 4},
        {"zero": 2, "dp": 2},
        {"remat": "full", "microbatches": 2},
        {"sequence_parallel": True, "tp": 2},
        {"pp": 2, "schedule": "gpipe"},
    ],
)
def test_pins_are_kept_in_the_winner_and_the_runners_up(pins):
    plan = planned("llama-3.2-1b", 8, 16, **pins)
    for choice in (plan, *plan["alternatives"]):
        assert pins.items() <= choice["layout"].items()


def test_pinned_rules_are_kept_and_the_rest_are_chosen():
    plan = planned("llama-3.2-1b", 8, 8, tp=2, fsdp=4, rules={"heads": [], "mlp": "tp", "vocab": ["tp", "fsdp"]})
    axes = {
        (name, tuple(axes)) for own in plan["shardings"].values() for name, axes in zip(own["dimensions"], own["spec"])
    }
    assert {pair for pair in axes if pair[0] in ("heads", "mlp", "vocab")} == {
        ("heads", ()),
        ("mlp", ("tp",)),
        ("vocab", ("tp", "fsdp")),
    }
    assert ("embed", ("fsdp",)) in axes


def test_remat_trades_memory_for_time():
    none, selective, full = (
        planned("llama-3.1-8b", 8, 8, **PLAIN | {"fsdp": 8, "remat": r}) for r in ("none", "selective", "full")
    )
    token_bytes = 32 * 4096 * 2  # layers x length x bfloat16
    kept = 4096 + (4096 + 2 * 1024) + 4096 + 4096  # the input, q k v, attention's result and its projection
    for plan, width in ((none, kept + 2 * 14336), (selective, kept), (full, 4096)):
        assert plan["memory_bytes"]["activations"] == pytest.approx(token_bytes * width, rel=0.04)
    assert none["step_seconds"] < selective["step_seconds"] < full["step_seconds"]


def test_each_zero_stage_shards_what_it_says():
    plans = [planned("llama-3.2-1b", 8, 16, **PLAIN | {"dp": 8, "zero": z, "microbatches": 2}) for z in range(3)]
    kinds = ("parameters", "optimizer", "gradients", "weight_copies")
    per_parameter = [[round(plan["memory_bytes"][kind] / plan["parameters"], 3) for kind in kinds] for plan in plans]
    assert per_parameter == [[4, 8, 4, 2], [0.5, 1, 4, 2], [0.5, 1, 0.5, 2]]


def test_awkward_sizes_are_named_and_priced():
    odd, even = (
        spmdplan.plan(preset("gpt2-xl", 4, 4, 1024, tp=4), {"model.heads": n, "model.head_dim": 64}).to_dict()
        for n in (25, 28)
    )
    assert "heads is padded from 25 to 28 to split 4 ways over tp" in odd["notes"]
    assert "vocab is padded from 50257 to 50260 to split 4 ways over tp" in odd["notes"]
    assert odd["step_seconds"] == pytest.approx(even["step_seconds"])
    assert odd["mfu"] < even["mfu"]
    assert any(
        "kv_heads = 8 does not divide by tp = 16" in note for note in planned("llama-3.1-8b", 16, 4, tp=16)["notes"]
    )


@pytest.mark.parametrize("devices", [3, 6, 12])
def test_any_device_count_gets_a_plan_whether_or_not_it_divides_the_batch(devices):
    assert all(planned("gpt2", devices, rows, 1024)["fits"] for rows in (8, 24))


def test_a_pin_with_no_effect_is_accepted_and_said_to_have_none():
    plan = spmdplan.plan(config(parallel={"zero": 1, "sequence_parallel": True, "virtual_stages": 2})).to_dict()
    assert plan["layout"]["zero"] == 1
    assert sum("has no effect" in note for note in plan["notes"]) == 3


def test_a_pinned_layout_that_does_not_fit_comes_back_priced_with_a_remedy():
    plan = planned("llama-3.1-8b", 8, 8, **PLAIN | {"dp": 8})
    assert not plan["fits"]
    assert PLAIN.items() - {("dp", 1)} <= plan["layout"].items()
    assert plan["remedies"][0] == "free parallel.zero"


def test_when_nothing_fits_the_smallest_comes_back_with_a_device_count_that_does():
    plan = planned("llama-3.1-70b", 4, 8)
    assert not plan["fits"]
    assert all(plan["memory_bytes"]["peak"] <= other["memory_bytes"]["peak"] for other in plan["alternatives"])
    assert planned("llama-3.1-70b", int(plan["remedies"][0].split()[-1]), 8)["fits"]


@pytest.mark.slow
def test_a_pipeline_is_chosen_for_a_large_model_over_a_slow_network():
    plan = planned("llama-3.1-70b", 32, 128, cluster={"network_gbit": 25})
    assert plan["fits"] and plan["layout"]["pp"] > 1
    assert plan["layout"]["tp"] <= 8


def test_no_pipeline_or_cp_is_chosen_where_the_network_is_fast_and_rows_are_short(plan):
    assert (plan["layout"]["pp"], plan["layout"]["cp"], plan["seconds"]["bubble"]) == (1, 1, 0)


def test_cp_is_chosen_for_a_long_sequence():
    plan = planned("llama-3.1-8b", 32, 1, length=262144)
    assert plan["fits"] and plan["layout"]["cp"] > 1


@pytest.mark.parametrize(("device", "schedule"), [("h100", "gpipe"), ("tpu-v5p", "1f1b")])
def test_the_bubble_and_the_empty_places_are_priced(device, schedule):
    """Under 1F1B a GPU's bubble has a further term, which tests/runtime/test_in_place.py holds."""

    def bubble(layers, **pins):
        config = preset(
            "llama-3.1-8b", 4, 8, device=device, **PLAIN | {"pp": 4, "microbatches": 8, "schedule": schedule} | pins
        )
        plan = spmdplan.plan(config, {"model.layers": layers}).to_dict()
        return plan["seconds"]["bubble"], plan

    (eight, _), (seven, plan), (interleaved, _) = bubble(8), bubble(7), bubble(8, virtual_stages=2)
    assert plan["stages"] == [[0, 1], [2, 3], [4, 5], [6]]
    assert seven / eight == pytest.approx((3 * 2 + 8 / 4) / (3 * 2))
    assert interleaved == pytest.approx(eight / 2)
    assert plan["shardings"]["tokens"]["spec"] == plan["shardings"]["head"]["spec"] == [["pp"], []]


def test_the_capacity_is_the_pool_that_the_user_has_chosen(monkeypatch):
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    assert planned("gpt2", 1, 1, 1024)["memory_bytes"]["capacity"] == pytest.approx(79.2 * GIB / 2)


@pytest.mark.parametrize(("device", "copied"), [("h100", 8192 + 28672), ("tpu-v5p", 0)])
def test_fsdp_copies_only_the_stacks_that_a_gpu_reorders_to_gather(device, copied):
    """Under tp, those are the two row-split weights, whose last dimension fsdp takes."""
    plan = spmdplan.plan(preset("llama-3.1-70b", 32, 8, device=device, **PLAIN | {"fsdp": 8, "tp": 4})).to_dict()
    assert plan["memory_bytes"]["weight_copies"] == 80 * copied * 8192 * 2 // 32
