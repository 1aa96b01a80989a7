"""MFU counts the forward pass, and of the backward pass only what leads to a trained weight's gradient."""

import jax
import jax.numpy as jnp
import optax
import pytest

import spmdplan
from spmdplan.config.cluster import resolve_cluster
from spmdplan.config.load import load
from spmdplan.config.schema import ClusterTable
from spmdplan.graph.trace import Graph
from spmdplan.layout.strategy import Strategy
from spmdplan.model.objective import Objective
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.training.recipe import objective_of
from support.tiny import preset

pytestmark = pytest.mark.every_jax

ROWS, WIDTH, LAYERS = 16, 8, 3
MATMUL = 2 * ROWS * WIDTH * WIDTH
H100 = {"device": "h100", "devices": 1}
frozen = jax.lax.stop_gradient


def pricer_of(objective, remat="none"):
    cluster = resolve_cluster(ClusterTable(**H100))
    return Pricer(Graph(objective, cluster.hardware.chip, remat), cluster, {})


def model_flops(shapes, loss, stages=None, x=(ROWS, WIDTH), remat="none"):
    def init(key):
        return {name: jnp.ones(shape) for name, shape in shapes.items()}

    batch = jax.ShapeDtypeStruct(x, "float32")
    return pricer_of(Objective(init, loss, optax.sgd(0.1), batch, stages), remat).model_flops


@pytest.mark.parametrize(
    ("model", "backward_matmuls"),
    [
        (lambda a, b, x: x @ a @ b, 3),
        (lambda a, b, x: x @ frozen(a) @ b, 1),
        (lambda a, b, x: frozen(x @ a) @ b, 1),
        (lambda a, b, x: x @ a @ frozen(b), 2),
        (jax.checkpoint(lambda a, b, x: jnp.tanh(x @ a) @ b), 3),
    ],
)
def test_only_the_gradients_that_are_needed_count(model, backward_matmuls):
    flops = model_flops(dict.fromkeys("ab", (WIDTH, WIDTH)), lambda p, x, key: jnp.tanh(model(**p, x=x)).mean())
    assert flops == (2 + backward_matmuls) * MATMUL


@pytest.mark.parametrize("remat", ["none", "full"])
@pytest.mark.parametrize(
    ("entry", "layer", "backward_matmuls"),
    [
        (jnp.copy, jnp.copy, 2 * LAYERS),
        (frozen, jnp.copy, 2 * LAYERS - 1),
        (jnp.copy, frozen, LAYERS),
        (frozen, frozen, 0),
    ],
)
def test_the_stream_has_a_gradient_only_after_a_trained_weight(entry, layer, backward_matmuls, remat):
    stages = spmdplan.Stages(
        lambda p: p["layers"],
        lambda p, x, keys: x * entry(p["first"]),
        lambda weight, x, batch, keys: jnp.tanh(x @ layer(weight)),
        lambda p, x, batch: (x * p["last"]).mean(),
    )
    shapes = {"first": (WIDTH,), "layers": (LAYERS, WIDTH, WIDTH), "last": (WIDTH,)}
    assert model_flops(shapes, stages.loss, stages, remat=remat) == (LAYERS + backward_matmuls) * MATMUL


def test_each_gradient_of_a_strided_convolution_counts_as_its_forward_pass():
    def loss(p, x, key):
        return jnp.tanh(jax.lax.conv(x * p["gain"], p["kernel"], (2, 2), "SAME")).mean()

    forward = 2 * ROWS * (5 * 4 * 4) * (3 * 2 * 2)
    assert model_flops({"gain": (), "kernel": (5, 3, 2, 2)}, loss, x=(ROWS, 3, 8, 8)) == 3 * forward


def test_a_frozen_layer_under_a_small_head_stays_below_the_peak():
    def init(key):
        return {"body": jnp.ones((8192, 8192), "bfloat16"), "head": jnp.ones((8192, 8), "bfloat16")}

    def loss(p, x, key):
        return jnp.square(x @ frozen(p["body"]) @ p["head"]).astype("float32").mean()

    job = spmdplan.parallelize(init, loss, optax.sgd(0.1), jax.ShapeDtypeStruct((65536, 8192), "bfloat16"), H100)
    assert 0.5 < job.plan.to_dict()["mfu"] < 0.8


@pytest.mark.parametrize("name", ["gpt2", "llama-3.1-8b"])
def test_a_preset_counts_three_forward_passes(name):
    pricer = pricer_of(Objective(**objective_of(load(preset(name, 1, 4, 1024)), "bf16")))
    entry, layer, exit = (pricer.segment(segment, Strategy()).model_flops for segment in pricer.graph.segments)
    assert pricer.model_flops == 3 * (entry + pricer.graph.objective.stacks[0].layers * layer + exit)
