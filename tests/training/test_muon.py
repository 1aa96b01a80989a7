import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import spmdplan
from spmdplan.api import job_of
from spmdplan.checks.audit import compile_and_read, traffic
from spmdplan.config.cluster import resolve_cluster
from spmdplan.config.load import load
from spmdplan.config.schema import Optimizer
from spmdplan.graph.trace import Graph
from spmdplan.model.matrix_optimizer import on_one_device
from spmdplan.model.objective import Objective
from spmdplan.nn import Scope
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.planner.plan import report_of
from spmdplan.planner.search.ranking import Search, merit
from spmdplan.planner.search.space import Space
from spmdplan.training.muon import matrices_in
from spmdplan.training.optimizer import optimizer_of
from spmdplan.training.recipe import objective_of
from support.tiny import PLAIN, config, preset

MUON = {"optimizer": {"name": "muon"}}


def test_each_layer_expert_and_adapter_gets_the_update_that_optax_gives_a_plain_matrix():
    top = Scope(jax.random.key(0))
    layer = top.stack("layers", 2)
    # Beside each weight: the matrices that it holds, or None if it takes AdamW.
    weights = {
        "query": (layer.normal("a", 1, embed=8, heads=3, head_dim=4), (2, 8, 12)),
        "out": (layer.normal("b", 1, heads=3, head_dim=4, embed=8), (2, 12, 8)),
        "up": (layer.normal("c", 1, experts=2, embed=8, expert_mlp=12), (4, 8, 12)),
        "lora_a": (layer.normal("d", 1, heads=3, head_dim=4, lora=8), (2, 12, 8)),
        "lora_b": (layer.normal("e", 1, lora=8, heads=3, head_dim=4), (2, 8, 12)),
        "router": (layer.normal("f", 1, embed=8, router=2), None),
        "query_bias": (layer.normal("g", 1, heads=3, head_dim=4), None),
        "tokens": (top.normal("h", 1, vocab=9, embed=8), None),
    }
    in_layers = {name: own for name, (own, _) in weights.items() if name != "tokens"}
    params = nnx.State({"layers": in_layers, "tokens": weights["tokens"][0]})

    def unstacked(state):
        arrays = {name: own[...] for name, own in {**state["layers"], "tokens": state["tokens"]}.items()}
        return {
            name: list(x.reshape(weights[name][1])) if weights[name][1] else x.ravel() for name, x in arrays.items()
        }

    def trained(optimizer, params):
        def step(carried, number):
            params, state = carried
            updates, state = optimizer.update(jax.tree.map(lambda x: jnp.sin(number * x), params), state, params)
            return (optax.apply_updates(params, updates), state), None

        return jax.jit(lambda params: jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(1, 4)))(params)[
            0
        ][0]

    table = Optimizer(name="muon", lr=0.1, decay="constant", clip_norm=0, weight_decay=0)
    theirs = optax.contrib.muon(0.1, consistent_rms=0.2, adam_b1=table.b1, adam_b2=table.b2)
    found, wanted = unstacked(trained(optimizer_of(table, 3), params)), trained(theirs, unstacked(params))
    for name in weights:
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["gpt2", "qwen2.5-7b", "gemma-3-1b", "deepseek-v3"])
def test_the_matrices_are_the_weights_of_the_blocks_linear_layers(name):
    objective = Objective(**objective_of(load(preset(name, 1, 1, length=16) | MUON), "fp32"))
    matrices = matrices_in(objective.tree({}))
    others = {path.rpartition(".")[2] for path in objective.trained if path not in matrices}
    assert all(own.endswith(("bias", "scale", "offset")) for own in others - {"tokens", "head", "positions", "router"})
    for path, own in matrices.items():
        rows, columns = ([objective.names[path][at] for at in side] for side in own)
        assert {*rows, *columns} == set(objective.names[path]) - {"layers", "experts"}
        assert {"heads", "kv_heads"}.isdisjoint(side[0] for side in (rows, columns) if len(side) == 1)


AWKWARD = {"family": "gpt", "layers": 7, "hidden": 42, "heads": 3, "ffn": 51}
EXPERTS = {"family": "mixtral", "layers": 3, "experts": 6, "experts_per_token": 2, "expert_ffn": 48}


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("model", "devices", "pins"),
    [
        (AWKWARD, 16, {"fsdp": 4, "tp": 2, "pp": 2, "virtual_stages": 3, "microbatches": 2}),
        (AWKWARD, 12, {"dp": 6, "cp": 2}),
        (EXPERTS, 8, {"dp": 2, "ep": 2, "tp": 2, "zero": 1}),
        (EXPERTS, 8, {"dp": 2, "ep": 2, "tp": 2}),
    ],
)
def test_under_any_layout_each_matrix_is_met_whole_once_with_the_planned_traffic(model, devices, pins):
    tables = config(
        model=model, train={"global_batch": 24}, cluster={"devices": devices}, parallel=PLAIN | pins, **MUON
    )
    job = job_of(load(tables))
    held, matrices = job._program.state_layout, matrices_in(job._objective.tree({}))
    rng = np.random.default_rng(0)
    arrays = {path: rng.integers(-9, 9, held.shapes[path].shape).astype(np.float32) for path in matrices}

    def mixed(x):  # exact, and it shows a wrong place, a wrong side, and a second turn
        return x[::-1] + 2 * x[:, ::-1] + x[0] * x.shape[0]

    mode, specs = held._mode, {path: place.stored for path, place in job._program.layout.places.items()}

    def padded(arrays):
        return {path: mode.pad(x, specs[path]) for path, x in arrays.items()}

    def as_in_a_step(stored):
        arrays = {path: mode.unpad(x, held.shapes[path].shape, specs[path]) for path, x in stored.items()}
        return padded(held.optimizer.each_matrix(mixed, arrays, matrices))

    stored, wanted = jax.jit(lambda own: (padded(own), padded(on_one_device(mixed, own, matrices))))(arrays)
    run, collectives, _ = compile_and_read(jax.jit(as_in_a_step).lower(stored), job.mesh)
    np.testing.assert_equal(jax.device_get(run(stored)), jax.device_get(wanted))
    planned = traffic(own for own in report_of(job.plan).collectives if "optimizer" in own.why)
    assert planned and traffic(collectives) == planned


def test_a_plan_counts_one_moment_and_shares_the_iterations_among_the_devices():
    def added(devices):
        tables = preset("llama-3.2-1b", devices, devices, **PLAIN | {"fsdp": devices})
        adam, muon = (spmdplan.plan(tables | more).to_dict() for more in ({}, MUON))
        saved = adam["memory_bytes"]["optimizer"] - muon["memory_bytes"]["optimizer"]
        return saved, muon["seconds"]["compute"] - adam["seconds"]["compute"]

    sides = [(2048, 2048), (512, 2048)] * 2 + [(2048, 8192)] * 3
    (saved, alone), (_, shared) = added(1), added(8)
    assert saved == pytest.approx(4 * 16 * sum(m * n for m, n in sides), abs=8)
    at_peak = 16 * sum(5 * (4 * m * m * n + 2 * m**3) for m, n in sides) / 495e12
    assert at_peak < alone < 3 * at_peak
    assert shared == pytest.approx(alone / 8)


def test_the_search_finds_the_fastest_layout_with_muons_cost_in_its_bounds():
    loaded = load(preset("llama-3.2-1b", 8, 8, length=512, cp=1, virtual_stages=1, offload="none") | MUON)
    cluster = resolve_cluster(loaded.cluster)
    graph = Graph(Objective(**objective_of(loaded, "bf16")), cluster.hardware.chip)
    pricer, space = Pricer(graph, cluster, {}), Space(graph, cluster, loaded.parallel)
    ranking, fastest = Search(pricer, space).ranking(), {}
    for price in sorted((saving.price(pricer, own) for own, saving in space), key=merit):
        fastest.setdefault(tuple(price.strategy.sizes.values()), price.step_seconds)
    found = sorted(price.step_seconds for price in (ranking.best, *ranking.alternatives))
    assert found[-1] <= list(fastest.values())[len(found) - 1]
