"""A search under limits finds what a filter of the whole space would."""

from dataclasses import dataclass, replace
from functools import cache

import pytest

from spmdplan import InputError
from spmdplan.config.cluster import resolve_cluster
from spmdplan.config.load import load
from spmdplan.config.schema import Pins
from spmdplan.graph.trace import Graph
from spmdplan.model.objective import Objective
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.planner.plan import make_plan, report_of
from spmdplan.planner.search.limits import Limits
from spmdplan.planner.search.ranking import Search, merit
from spmdplan.planner.search.space import Space
from spmdplan.training.recipe import objective_of
from support.tiny import preset


@dataclass(frozen=True)
class Odd(Limits):
    """A limit at each level, none of which the best strategy keeps."""

    headroom: int = 0

    def mesh_refusal(self, strategy):
        return "no fsdp or ZeRO 2" if strategy.sizes["fsdp"] > 1 or strategy.zero == 2 else None

    def batching_refusal(self, strategy):
        return "two microbatches" if strategy.microbatches != 2 else None

    def splitting_refusal(self, strategy):
        return "no sequence parallelism" if strategy.sequence_parallel else None

    def headroom_bytes(self, price):
        return self.headroom // price.strategy.tp


@cache
def subject():
    loaded = load(preset("llama-3.1-8b", 8, 8))
    cluster = resolve_cluster(loaded.cluster)
    return Graph(Objective(**objective_of(loaded, "bf16")), cluster.hardware.chip), cluster


@pytest.mark.parametrize("gib", [0, 100, 1000])
def test_the_search_returns_the_best_of_the_strategies_that_the_limits_allow(gib):
    (graph, cluster), limits = subject(), Odd(gib * 2**30)
    pricer, space = Pricer(graph, cluster, {}), Space(graph, cluster, Pins(offload="none"), limits=limits)
    refusals = limits.mesh_refusal, limits.batching_refusal, limits.splitting_refusal
    allowed = [own for own in Space(graph, cluster, space.pins) if not any(refusal(own[0]) for refusal in refusals)]
    assert list(space) == allowed

    ranking = Search(pricer, space).ranking()
    prices = sorted((limits.with_headroom(saving.price(pricer, own)) for own, saving in allowed), key=merit)
    near = [own for own in prices if own.fits and own.step_seconds <= 1.01 * prices[0].step_seconds]
    assert ranking.best in (near or prices[:1])
    assert ranking.best.fits == (gib < 1000)
    assert ranking.candidates == len(allowed)


@pytest.mark.parametrize(
    ("pins", "reason"),
    [({"zero": 2}, "no fsdp or ZeRO 2"), ({"microbatches": 4}, "two micro"), ({"sequence_parallel": True}, "no seq")],
)
def test_a_pin_outside_the_limits_is_refused_with_their_reason(pins, reason):
    with pytest.raises(InputError, match=reason):
        make_plan(*subject(), Pins(**pins), limits=Odd())


def test_each_remedy_holds_under_the_limits():
    graph, cluster = subject()
    limits, pins = Odd(130 * 2**30), Pins(tp=2, cp=1, pp=1)
    free, *_, memory = report_of(make_plan(graph, cluster, pins, limits=limits)).remedies
    assert free == "free parallel.tp"
    assert make_plan(graph, cluster, Pins(cp=1, pp=1), limits=limits).fits
    larger = cluster.hardware.model_copy(update={"memory_gib": float(memory.split()[3])})
    assert make_plan(graph, replace(cluster, hardware=larger), pins, limits=limits).fits
