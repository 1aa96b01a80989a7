import pytest

import spmdplan
from support.tiny import config, preset


def test_the_plan_says_what_bounds_it_and_why_others_lost():
    plan = spmdplan.plan(preset("llama-3.1-8b", 16, 16, cluster={"network_gbit": 2}))
    document = plan.to_dict()
    assert document["bound"].startswith("The step is bound by waiting on") and "across the network" in document["bound"]
    assert {"memory", "tp", "dp and fsdp"} <= document["eliminated"].keys()
    assert all(other["why"] in str(plan) for other in document["alternatives"])


def test_every_candidate_is_counted_and_all_but_the_winner_lose_to_some_cause():
    """Two devices and four rows, counted by hand. A device's rows can be cut into any count that divides them."""
    pins = {"cp": 1, "pp": 1}
    document = spmdplan.plan(config(cluster={"devices": 2}, train={"global_batch": 4}, parallel=pins)).to_dict()
    dp = 2 + 3  # ZeRO 0 or 1 with one microbatch, and ZeRO 2 as well with two
    fsdp = 2  # one microbatch or two
    tp = 3 * 2  # one, two or four microbatches, with or without sequence parallelism
    remat_policies = 3
    assert document["candidates"] == (dp + fsdp + tp) * remat_policies == 39
    assert sum(document["eliminated"].values()) == 38


def test_a_runner_up_that_recomputes_is_said_to():
    pins = {"fsdp": 8, "microbatches": 1}
    reasons = {
        o["layout"]["remat"]: o["why"]
        for o in spmdplan.plan(preset("llama-3.2-1b", 8, 8, **pins)).to_dict()["alternatives"]
    }
    assert all("repeating forward work" in reasons[remat] for remat in ("selective", "full"))


@pytest.mark.parametrize(("microbatches", "crossing"), [(64, ["dp"]), (2, ["pp"])])
def test_the_axis_that_sends_least_is_the_one_that_crosses_the_network(microbatches, crossing):
    pins = {"dp": 2, "pp": 2, "tp": 4, "microbatches": microbatches, "virtual_stages": 1, "zero": 1}
    tables = preset("llama-3.2-1b", 16, 2 * microbatches, cluster={"network_gbit": 25}, **pins)
    document = spmdplan.plan(tables).to_dict()
    assert document["crosses_network"] == crossing == document["mesh_order"][:1]


def test_each_remedy_fits_when_it_is_taken():
    tables = preset("llama-3.1-8b", 8, 8, length=65536, fsdp=8, remat="none", offload="none")
    remedies = spmdplan.plan(tables).to_dict()["remedies"]
    assert "free parallel.remat" in remedies
    [length] = [int(text.split()[-1]) for text in remedies if "data.seq_len" in text]
    assert [spmdplan.plan(tables, {"data.seq_len": n}).fits for n in (length, 2 * length)] == [True, False]


def test_a_budget_gives_days_and_device_hours_for_each_count_compared():
    plan = spmdplan.plan(
        preset("llama-3.1-8b", 24, 96, cluster={"memory_gib": 60}, tp=2, offload="none"),
        tokens="1.5T",
        compare=[96, 24, 2, 7],
    )
    document = plan.to_dict()
    seconds = 1.5e12 / (24 * document["tokens_per_second_per_device"])
    assert document["budget"]["days"] == pytest.approx(seconds / 86400, rel=1e-6)
    assert document["budget"]["device_hours"] == pytest.approx(24 * seconds / 3600, rel=1e-6)
    two, seven, same, more = document["comparison"]
    assert not two["fits"] and "needs a multiple of 2 devices" in seven["refused"]
    assert same["budget"] == document["budget"]
    assert same["budget"]["days"] / 4.2 < more["budget"]["days"] < same["budget"]["days"] / 3
    assert min(same["mfu"], more["mfu"]) > 0.4
    assert "does not fit" in str(plan).partition("other device counts")[2]


@pytest.mark.parametrize("question", [{"tokens": "many"}, {"tokens": 0}, {"tokens": float("nan")}, {"compare": "8,x"}])
def test_a_bad_budget_or_count_is_refused(question):
    with pytest.raises(spmdplan.InputError, match=next(iter(question))):
        spmdplan.plan(preset("gpt2", 8, 8, length=1024), **question)


def test_the_devices_advised_are_the_fewest_whole_nodes_that_fit():
    plans = {n: spmdplan.plan(preset("llama-3.1-70b", n, 512, 8192, offload="none")) for n in (7, 8, 16, 24)}
    assert all("use cluster.devices = 24" in plans[count].to_dict()["remedies"] for count in (7, 8))
    assert [plans[count].fits for count in (16, 24)] == [False, True]


def test_a_plan_that_is_under_1_percent_faster_loses_to_one_with_more_free_memory():
    plan = spmdplan.plan(preset("llama-3.1-70b", 256, 512, length=8192)).to_dict()
    fastest = plan["alternatives"][0]
    assert fastest["step_seconds"] < plan["step_seconds"] <= 1.01 * fastest["step_seconds"]
    assert plan["memory_bytes"]["peak"] < fastest["memory_bytes"]["peak"]
    assert "less memory free" in fastest["why"] and "a near tie, on free memory" in plan["eliminated"]
