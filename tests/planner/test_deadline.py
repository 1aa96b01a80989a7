import math
from functools import cache

import pytest

import spmdplan
from spmdplan.config.load import load
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Cluster, find_hardware
from spmdplan.layout.counts import counts_of
from spmdplan.model.objective import Objective
from spmdplan.planner.cost.least_step import LeastStep
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.planner.deadline import fewest_devices
from spmdplan.planner.plan import make_plan, report_of
from spmdplan.training.recipe import objective_of
from support.tiny import config, preset

SMALL = config(cluster={"device": "h100"}, parallel={"cp": 1, "pp": 1, "remat": "none"})


def planner(tables):
    loaded = load(tables)
    hardware, pins = find_hardware(loaded.cluster.device), loaded.parallel
    graph = Graph(Objective(**objective_of(loaded, "bf16")), hardware.chip, pins.remat or "none")

    @cache
    def step_seconds(devices):
        try:
            plan = report_of(make_plan(graph, Cluster(hardware, devices), pins, with_remedies=False))
        except spmdplan.InputError:
            return math.inf
        return plan.step_seconds if plan.fits else math.inf

    return graph, hardware, pins, step_seconds


@pytest.mark.parametrize(
    ("tables", "most"),
    [
        (preset("llama-3.2-1b", 1, 16, remat="none", cp=1), 40),
        pytest.param(preset("llama-3.1-8b", 1, 24, device="h100-nvl", tp=2), 64, marks=pytest.mark.slow),
        pytest.param(preset("mixtral-8x7b", 1, 32, device="tpu-v5p", cp=1, pp=1), 320, marks=pytest.mark.slow),
    ],
)
def test_the_count_found_is_the_least_of_all_that_planning_each_would_give(tables, most):
    graph, hardware, pins, step_seconds = planner(tables)
    times = {count: step_seconds(count) for count in counts_of(hardware) if count <= most}
    fitting = {count: seconds for count, seconds in times.items() if seconds < math.inf}
    assert list(fitting.values()) != sorted(fitting.values(), reverse=True)  # or bisection would do

    bound = LeastStep(Pricer(graph, Cluster(hardware, 1), pins.rules), pins, may_offload=True)
    for count, seconds in fitting.items():
        assert (
            bound.fewest(seconds) <= count
            and bound.compute_seconds(count) <= seconds
            and bound.may_take(count, seconds)
        )
    for limit in list(fitting.values())[-5:]:
        answer = fewest_devices(graph, hardware, pins, limit, step_seconds)
        assert (answer.fewest, answer.untried) == (min(count for count in times if times[count] <= limit), 0)


def test_a_planner_that_refuses_a_count_is_given_the_next_that_is_in_time():
    graph, hardware, pins, step_seconds = planner(preset("gpt2", 1, 8, 1024, cp=1, pp=1, tp=1, remat="none"))
    limit = step_seconds(2)
    assert fewest_devices(graph, hardware, pins, limit, lambda n: math.inf if n == 2 else step_seconds(n)).fewest == 4


@pytest.mark.slow
def test_a_config_with_no_count_is_planned_for_the_one_that_its_deadline_needs():
    tables = preset("gpt2", 4, 16, 1024, cp=1, pp=1, remat="none")
    days = spmdplan.plan(tables, tokens="1T").to_dict()["budget"]["days"]
    plan = spmdplan.plan(tables, {"cluster.devices": None}, tokens="1T", deadline=days)
    document = plan.to_dict()
    [row], [answer] = document["comparison"], document["deadline"]["answers"]
    assert document["cluster"]["devices"] == row["devices"] == answer["fewest"] == 4 and row["meets_deadline"]
    assert "The fewest h100 that finish within" in str(plan) and "met, at risk" in str(plan)


def test_a_deadline_that_no_count_meets_gives_the_fastest():
    plan = spmdplan.plan(SMALL, tokens="1T", deadline=1)
    [row], [answer] = plan.to_dict()["comparison"], plan.to_dict()["deadline"]["answers"]
    assert (answer["fewest"], answer["fastest"], row["meets_deadline"]) == (None, row["devices"], False)
    assert "No count of h100 up to" in str(plan) and f"the fastest found is {row['devices']}," in str(plan)


def test_a_kind_on_which_nothing_fits_says_so():
    plan = spmdplan.plan(SMALL, {"cluster.memory_gib": 1e-9}, deadline=1)
    assert "No count of h100 up to 131,072 has a layout that keeps the pins and fits" in str(plan)
    assert "No count of h100" in plan._repr_html_()


def test_a_deadline_with_no_budget_is_refused():
    with pytest.raises(spmdplan.InputError, match="a deadline needs a token budget"):
        spmdplan.plan(SMALL, {"train.steps": None}, deadline=30)
