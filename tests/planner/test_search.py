from dataclasses import replace

import optax
import pytest

from spmdplan.config.cluster import resolve_cluster
from spmdplan.config.load import load
from spmdplan.config.schema import ClusterTable, Pins
from spmdplan.graph.trace import Graph
from spmdplan.model.objective import Objective
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.planner.search.ranking import Search, burden, merit
from spmdplan.planner.search.space import LeanSpace, Space
from spmdplan.training.recipe import objective_of
from support import mixed
from support.tiny import config, preset

ON_DEVICE = {"offload": "none"}


@pytest.mark.parametrize(
    "tables",
    [
        preset("llama-3.1-8b", 16, 16),
        preset("llama-3.1-8b", 16, 8, device="a100-40", cluster={"network_gbit": 10, "devices_per_node": 4}),
        preset("gpt2", 16, 16, 1024, cluster={"network_gbit": 10})
        | {"train": {"global_batch": 16, "gradient_dtype": "bf16"}},
        preset("llama-3.1-70b", 4, 4),
        preset("llama-3.2-1b", 4, 4, device="h100-nvl"),
        preset("llama-3.2-1b", 8, 2, length=65536, device="tpu-v5e"),
        preset("gpt2-xl", 12, 12, length=1024, cluster={"memory_gib": 4}),
        preset("gpt2", 16, 16, length=1024, rules={"embed": [], "mlp": "tp"}, cluster={"network_gbit": 1}),
        preset("mixtral-8x7b", 16, 16, cluster={"network_gbit": 25, "devices_per_node": 4}, cp=1, virtual_stages=1),
        pytest.param(preset("qwen3-30b-a3b", 16, 8, device="tpu-v5p"), marks=pytest.mark.slow),
        pytest.param(preset("deepseek-v2-lite", 12, 12, cluster={"memory_gib": 30}), marks=pytest.mark.slow),
        config(cluster={"devices": 6}, train={"global_batch": 12}),
    ],
)
def test_pruning_returns_what_full_enumeration_does(tables):
    loaded = load(tables)
    cluster = resolve_cluster(loaded.cluster)
    check_pruning(Objective(**objective_of(loaded, "bf16")), cluster, loaded.parallel.model_copy(update=ON_DEVICE))


def short_of_memory(gib, name="llama-3.2-1b", devices=4, rows=8, host=100, link=40, precision="bf16", **pins):
    cluster = {"memory_gib": gib, "host_memory_gib": host, "host_gb_per_second": link}
    tables = preset(name, devices, rows, cluster=cluster, **{"cp": 1} | pins)
    return tables | {"train": tables["train"] | {"precision": precision}}


@pytest.mark.parametrize(
    "tables",
    [
        short_of_memory(12),
        short_of_memory(9, link=400, precision="fp8"),
        short_of_memory(5.5),
        short_of_memory(4, host=8),
        short_of_memory(9, remat="selective", remat_layers=3),
        short_of_memory(9, offload="activations"),
        short_of_memory(20, "gemma-3-1b", rows=4, link=200),
    ],
)
def test_no_bound_on_a_saving_of_memory_loses_a_better_plan(tables):
    loaded = load(tables)
    check_pruning(Objective(**objective_of(loaded, "bf16")), resolve_cluster(loaded.cluster), loaded.parallel)


def test_pruning_loses_nothing_for_a_model_with_several_stacks():
    objective = Objective(mixed.Mixed, mixed.PARTS.loss, optax.adam(0.1), mixed.batch(), mixed.PARTS)
    table = ClusterTable(device="h100", devices=8, devices_per_node=2, network_gbit=0.001)
    check_pruning(objective, resolve_cluster(table), Pins())


def check_pruning(objective, cluster, pins):
    graph = Graph(objective, cluster.hardware.chip)
    pricer, space = Pricer(graph, cluster, pins.rules), Space(graph, cluster, pins)
    ranking = Search(pricer, space).ranking()

    everything = sorted((saving.price(pricer, own) for own, saving in space), key=merit)
    fastest, best, leaders = everything[0], ranking.best, {}
    near = [price for price in everything if price.fits and price.step_seconds <= 1.01 * fastest.step_seconds]
    assert best in (near or everything)
    assert burden(best) == min(map(burden, near)) if near else merit(best) == merit(fastest)
    if best.strategy.remat_layers and pins.remat_layers is None:
        fewer = (replace(best.strategy, remat_layers=count) for count in range(best.strategy.remat_layers))
        assert not any(price.fits and price.step_seconds < best.step_seconds for price in map(pricer.price, fewer))
    for price in everything:
        leaders.setdefault(tuple(price.strategy.sizes.values()), merit(price))
    if leaders[own := tuple(best.strategy.sizes.values())] == merit(best):
        del leaders[own]
    assert list(map(merit, ranking.alternatives)) == list(leaders.values())[:5]
    assert ranking.candidates == len(everything)
    if len(everything) < 2500:
        for _, _, branch in Search(pricer, space)._heap:
            best_under(branch)

    # The remedies look only at the leanest choices, among which the smallest strategy must be.
    lean = LeanSpace(graph, cluster, pins)
    least = min(price.memory_bytes["peak"] for price in everything)
    assert min(saving.price(pricer, own).memory_bytes["peak"] for own, saving in lean) == pytest.approx(least, rel=0.01)
    assert bool(Search(pricer, lean).any_that_fits()) == fastest.fits


def best_under(branch):
    """Opens the whole tree, and holds each bound against the best price below it."""
    if branch.children is None:
        return merit(branch.floor)
    best = min(map(best_under, branch.children()))
    assert merit(branch.floor) <= best, branch.floor.strategy
    return best


@pytest.mark.parametrize("layers", [1260, 65536])
def test_a_very_deep_model_has_few_counts_of_virtual_stages_and_each_can_be_pinned(layers):
    loaded = load(config(model={"layers": layers}, cluster={"devices": 2}))
    cluster = resolve_cluster(loaded.cluster)
    graph = Graph(Objective(**objective_of(loaded, "fp32")), cluster.hardware.chip)
    counts = {strategy.virtual_stages for strategy, _ in Space(graph, cluster, loaded.parallel)}
    assert {1, 2} <= counts
    assert len(counts) <= 11
    assert Pins(virtual_stages=max(counts)).virtual_stages >= 256
