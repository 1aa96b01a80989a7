"""When the planner recomputes only some layers, and when it offloads."""

import json
from pathlib import Path

import pytest

import spmdplan
from spmdplan.layout.remat_layers import layer_counts, remat_places, stage_layers
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.plan import layout_of
from spmdplan.planner.saved import SavedPlan
from support.tiny import PLAIN, preset

GIB = 2**30
ONE_CARD = preset("llama-3.1-8b", 1, 1)


def planned(tables, **overrides):
    return spmdplan.plan(tables, {key.replace("__", "."): value for key, value in overrides.items()}).to_dict()


@pytest.mark.parametrize(("pins", "whole"), [({"fsdp": 8, "microbatches": 1}, 32), ({"pp": 4, "fsdp": 2}, 8)])
def test_a_plan_that_just_misses_recomputes_as_few_layers_as_it_must(pins, whole):
    tables = preset("llama-3.1-8b", 8, 8 if whole == 32 else 16, 8192, virtual_stages=1, **{"microbatches": 8} | pins)
    roomy = planned(tables, cluster__memory_gib=200)
    assert (roomy["layout"]["remat"], roomy["layout"]["remat_layers"]) == ("none", whole)

    tables["cluster"]["memory_gib"] = (roomy["memory_bytes"]["peak"] / GIB - 1) / 0.92 / 0.96
    plan = planned(tables)
    count, remat = plan["layout"]["remat_layers"], plan["layout"]["remat"]
    assert plan["fits"] and remat != "none" and 0 < count <= 3
    assert not planned(tables, parallel__remat=remat, parallel__remat_layers=count - 1, parallel__offload="none")[
        "fits"
    ]

    pinned = planned(tables, parallel__remat=remat)
    assert pinned["layout"]["remat_layers"] == whole
    assert roomy["step_seconds"] < plan["step_seconds"] < pinned["step_seconds"]


class Stack:
    def __init__(self, layers, blocks=1):
        self.layers, self.blocks = layers, blocks


def test_a_count_is_rounded_up_to_whole_patterns_in_every_chunk():
    strategy, stacks = Strategy.of(pp=2, virtual_stages=2), [Stack(4), Stack(9, blocks=2)]
    assert stage_layers(strategy, stacks) == 2 + 2 * 6
    assert layer_counts(strategy, stacks) == [2, 6, 10, 14]
    places = {count: remat_places(strategy.changed(remat_layers=count), stacks) for count in (0, 1, 2, 3, 7, 14, None)}
    assert places == {0: [0, 0], 1: [1, 0], 2: [1, 0], 3: [1, 1], 7: [1, 2], 14: [1, 3], None: [1, 3]}


@pytest.mark.parametrize(
    ("pins", "note"),
    [
        ({"remat": "full", "remat_layers": 3}, "remat_layers = 3 is rounded up to 4"),
        ({"remat": "full", "remat_layers": 99}, "more than the 6 layers of a stage"),
        ({"remat_layers": 2}, "has no effect, since remat is none"),
    ],
)
def test_a_count_that_cannot_be_kept_as_it_is_gets_a_note(pins, note):
    plan = planned(preset("gpt2", 2, 2, 128, **PLAIN | {"pp": 2, "virtual_stages": 2, "microbatches": 2} | pins))
    assert any(note in own for own in plan["notes"])


def test_llama_8b_trains_in_full_on_one_h100_with_its_state_on_the_host():
    plan = spmdplan.plan(ONE_CARD)
    document, memory = plan.to_dict(), plan.to_dict()["memory_bytes"]
    assert plan.fits and document["layout"]["offload"] == "optimizer"
    assert memory["host"] == 12 * document["parameters"]
    assert memory["parameters"] + memory["optimizer"] < 100
    assert document["seconds"]["host"] > memory["host"] / 40e9
    assert "waiting on host" in str(plan) and "on its host" in plan._repr_html_()

    plan.save("plan.json")
    assert SavedPlan.read("plan.json").pins.offload == "optimizer"
    assert json.loads(Path("plan.json").read_text())["layout"] == document["layout"]


def test_a_host_that_cannot_hold_the_state_and_a_checkpoints_copy_is_not_used():
    free = planned(ONE_CARD, cluster__host_memory_gib=128)
    assert not free["fits"] and free["memory_bytes"]["optimizer"] > 59 * GIB
    pinned = planned(ONE_CARD, cluster__host_memory_gib=128, parallel__offload="optimizer")
    assert not pinned["fits"] and pinned["memory_bytes"]["peak"] < 70 * GIB
    larger = "use hosts with cluster.host_memory_gib = 200 for each device"
    assert larger in free["remedies"] and pinned["remedies"][-1] == larger
    assert planned(ONE_CARD, cluster__host_memory_gib=200)["fits"]


def test_a_pinned_count_keeps_the_planner_from_virtual_stages_that_would_round_it():
    tables = preset("llama-3.1-8b", 4, 8, 4096, pp=4, remat="full")
    assert planned(tables)["layout"]["virtual_stages"] % 2 == 0
    assert planned(tables, parallel__remat_layers=3)["layout"]["virtual_stages"] in (1, 3)


def test_offload_is_chosen_only_where_it_clearly_wins():
    tables = preset("llama-3.1-8b", 8, 16, 16384, fsdp=8, microbatches=1)
    slow, fast = (planned(tables, cluster__host_gb_per_second=rate) for rate in (10, 400))
    assert (slow["layout"]["offload"], fast["layout"]["offload"]) == ("none", "activations")
    assert fast["step_seconds"] < slow["step_seconds"] / 1.01
    assert planned(preset("llama-3.1-8b", 8, 8), cluster__host_gb_per_second=10**6)["layout"]["offload"] == "none"


def test_a_layout_that_is_pinned_whole_offloads_nothing_unless_it_says_so():
    plan = planned(preset("llama-3.1-8b", 1, 1, **PLAIN))
    assert not plan["fits"] and plan["layout"]["offload"] == "none"
    assert 'set parallel.offload = "optimizer"' in plan["remedies"]


def test_the_gpus_scheduler_may_use_all_of_a_card_that_the_plan_fills():
    full, roomy = (layout_of(spmdplan.plan(preset("llama-3.1-8b", count, 8))).compiler_options for count in (2, 8))
    assert full["xla_gpu_memory_limit_slop_factor"] > 100
    assert "xla_gpu_memory_limit_slop_factor" not in roomy


@pytest.mark.parametrize(
    "overrides", [{"parallel.offload": "both"}, {"parallel.remat": "full", "parallel.remat_layers": 2}]
)
def test_another_trainer_is_given_neither(overrides):
    with pytest.raises(spmdplan.InputError, match=f"{list(overrides)[-1]} cannot be given to Megatron"):
        spmdplan.plan(preset("llama-3.2-1b", 8, 8, fsdp=1, dp=8), overrides, trainer="megatron")
