import jax
import jax.numpy as jnp
import optax
import pytest

import spmdplan
from spmdplan import nn
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Chip
from spmdplan.model.objective import Objective
from support.tiny import Tiny, pinned

pytestmark = pytest.mark.every_jax

X = jax.ShapeDtypeStruct((8, 6), jnp.float32)


def init(key):
    return {"up": jnp.zeros((6, 24)), "bias": jnp.zeros(24), "down": jnp.zeros((24, 4))}


def hidden(params, x):
    return jnp.tanh(x @ params["up"] + params["bias"])


def graph(loss):
    return Graph(Objective(init, loss, optax.sgd(1), X, None), Chip("cpu"))


def test_one_name_completes_all_that_is_tied_to_it():
    def loss(params, x, key):
        h = nn.named(hidden(params, x), "batch", "mlp").reshape(8, 4, 6).transpose(1, 0, 2)
        return jnp.einsum("hbd,hdo->bo", h, params["down"].reshape(4, 6, 4)).mean()

    names = {path: tensor.names for path, tensor in graph(loss).parameters.items()}
    assert (names["up"][1], names["bias"][0], names["down"][0]) == ("mlp",) * 3
    assert len({names["up"][0], names["down"][1], "mlp", "batch"}) == 4


def test_two_names_for_one_class_are_refused():
    def loss(params, x, key):
        return (nn.named(hidden(params, x), "batch", "mlp") * nn.named(params["bias"], "width")).mean()

    with pytest.raises(
        ValueError, match=r"dimension 1 of an activation of shape \(8, 24\), named mlp, to .* named width"
    ):
        graph(loss)


def test_a_model_with_no_names_gets_the_column_then_row_split():
    job = spmdplan.parallelize(
        init, lambda p, x, key: jnp.square(hidden(p, x) @ p["down"]).mean(), optax.sgd(1), X, **pinned(tp=2)
    )
    specs = {path: own["spec"] for path, own in job.plan.to_dict()["shardings"].items()}
    assert specs == {"up": [[], ["tp"]], "bias": [["tp"]], "down": [["tp"], []]}


@pytest.mark.parametrize("family", ["gpt", "llama"])
def test_depth_costs_the_trace_nothing_and_tokens_meet_only_in_attention(family):
    shallow, deep = (Graph(Tiny(family, layers=n).job(optax.sgd(1))._objective, Chip("cpu")) for n in (2, 500))
    assert [len(s.ops) for s in shallow.segments] == [len(s.ops) for s in deep.segments]
    assert deep.cuts.limit("batch") is deep.cuts.limit("length") is None
    assert deep.cuts.try_cut(16, 1) and deep.cuts.try_cut(16, 4)
    assert all(op.understood for segment in deep.segments for op in segment.ops)
