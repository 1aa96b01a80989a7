"""FSDP and ZeRO keep a tiny array whole sooner than pad it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import spmdplan
from spmdplan.config.cluster import resolve_cluster
from spmdplan.config.schema import ClusterTable, Pins
from spmdplan.graph.trace import Graph
from spmdplan.model.objective import Objective
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.planner.search.bounds import Bounds
from spmdplan.planner.search.space import Space
from support.tiny import hardware_file, pinned

SHAPES = {"odd": (3,), "ten": (10,), "even": (16,), "scalar": (), "large": (33, 35)}
STAGES = spmdplan.Stages(
    lambda p: p["layers"],
    lambda p, x, keys: x,
    lambda weight, x, batch, keys: jnp.tanh(x @ weight.astype(x.dtype)),
    lambda p, x, batch: jnp.square(x).astype("float32").mean(),
)


def stack(key):
    return {"layers": jax.random.normal(key, (4, 31, 31)) / 6}


@pytest.mark.parametrize("pins", [{"fsdp": 8}, {"dp": 8, "zero": 1}, {"dp": 8, "zero": 2, "microbatches": 2}])
def test_only_a_large_array_is_padded_and_only_it_has_a_note(pins):
    def init(key):
        return {name: jax.random.normal(key, shape) for name, shape in SHAPES.items()}

    def loss(params, x, key):
        return sum(jnp.sin(x[:, None] * leaf.ravel()).mean() for leaf in params.values())

    job = spmdplan.parallelize(init, loss, optax.adam(0.1), np.arange(16, dtype="f4") / 16, **pinned(**pins))
    plan = job.plan.to_dict()
    assert {name for name, own in plan["shardings"].items() if any(own["spec"])} == {"even", "large"}
    assert {name for name, own in plan["shardings"].items() if own["shape"] != own["padded_shape"]} == {"large"}
    assert [note.split(" is ")[1][:20] for note in plan["notes"][1:]] == ["padded from 35 to 40"]
    assert job.verify().ok


def test_a_stack_is_tiny_if_one_layer_is():
    x = np.random.default_rng(0).normal(size=(8, 31)).astype("f4")
    pins = pinned(fsdp=2, dp=2, pp=2, zero=1, microbatches=2)
    job = spmdplan.parallelize(stack, STAGES.loss, optax.adam(0.1), x, stages=STAGES, **pins)
    assert not any(job.plan.to_dict()["shardings"]["layers"]["spec"][1:])
    assert job.verify().ok


def test_no_bound_is_above_the_price_where_every_weight_stays_whole():
    slow_but_hidden = hardware_file("h100", link_gb_per_second=0.01, overlap=1.0)
    cluster = resolve_cluster(ClusterTable(device=slow_but_hidden, devices=4))
    objective = Objective(
        stack, STAGES.loss, optax.adam(0.1), jax.ShapeDtypeStruct((16, 2**20, 31), "bfloat16"), STAGES
    )
    graph = Graph(objective, cluster.hardware.chip)
    pricer, space = Pricer(graph, cluster, {}), Space(graph, cluster, Pins(tp=1, remat="none", offload="none"))
    bounds = Bounds(pricer, space)
    for strategy, _ in space:
        price = pricer.price(strategy)
        for state, bound in bounds.prices(strategy, bounds.for_schedule(strategy)):
            if state.sharing.applied_to(strategy) == strategy:
                assert state.state_bytes <= price.memory_bytes["peak"]
                assert bound.step_seconds <= price.step_seconds
                assert bound.memory_bytes["peak"] <= price.memory_bytes["peak"]
