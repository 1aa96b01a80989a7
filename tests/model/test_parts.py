"""A model with several stacks, a pattern, a pytree stream and blocks that give aux trains as on one device."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import spmdplan
from spmdplan.checks.verify import gradient_errors
from spmdplan.model.keys import embedding_keys, fold_keys, layer_keys, row_keys
from spmdplan.model.parts import Aux, Block, Context, Stack
from support import mixed
from support.layouts import RECORDER, assert_planned, compiled_step, flat
from support.mixed import PARTS, Mixed
from support.tiny import hardware_file, pinned

BATCH = mixed.batch()


def job_of(parts=PARTS, optimizer=RECORDER, **pins):
    return spmdplan.parallelize(Mixed, parts.loss, optimizer, BATCH, stages=parts, **pinned(**pins))


def by_hand(model, key):
    """The loss, written out layer by layer with none of the code that runs `ModelParts`."""

    def layer(stack, index):
        return jax.tree.map(lambda x: x[index], stack)

    keys, given = row_keys(key, mixed.ROWS), []
    stream = mixed.entry(model, Context(BATCH, embedding_keys(keys)))
    for index in range(mixed.DENSE_LAYERS):
        stream, _ = mixed.dense(layer(model.dense, index), stream, Context(BATCH, layer_keys(keys, index)))
    for index in range(mixed.REPEATS):
        own = layer_keys(keys, mixed.DENSE_LAYERS + index)
        stream, first = mixed.attend(layer(model.attention, index), stream, Context(BATCH, fold_keys(own, 0)))
        stream, second = mixed.route(layer(model.router, index), stream, Context(BATCH, fold_keys(own, 1)))
        given.append([first, second])
    (total, weight), aux = mixed.exit(model, stream, Context(BATCH, keys))
    side = sum(first.losses["size"] + second.losses["peak"] for first, second in given)
    return total / weight + side, {
        "exit": aux,
        "stacks": [[Aux({}, {})], jax.tree.map(lambda *x: jnp.stack(x), *given)],
    }


@cache
def one_device(key_data):
    model = jax.jit(Mixed)(jax.random.key(7))
    key = jax.random.fold_in(jax.random.wrap_key_data(jnp.array(key_data, jnp.uint32)), 0)
    (loss, aux), gradients = jax.jit(jax.value_and_grad(by_hand, has_aux=True))(model, key)
    bias = 0.1 * np.tanh(20 * (1 / mixed.SLOTS - aux["stacks"][1][1].metrics["load"]))
    return float(loss), flat(aux), flat(nnx.state(gradients, nnx.Param)), bias


def check_step(job, state, metrics):
    loss, aux, gradients, bias = one_device(tuple(state.key.tolist()))
    assert float(metrics["loss"]) == pytest.approx(loss, rel=1e-6)
    assert flat(metrics["aux"]).keys() == aux.keys()
    for path, found in flat(metrics["aux"]).items():
        np.testing.assert_allclose(found, aux[path], rtol=1e-5, atol=1e-6, err_msg=path)
    recorded = job.params(state._replace(params=state.params | job._objective.flat(state.optimizer)))
    assert max(gradient_errors(flat(nnx.state(recorded, nnx.Param)), gradients).values()) < 1e-5
    np.testing.assert_allclose(job.params(state).router.bias.get_value(), bias, atol=1e-6)


@pytest.mark.parametrize(
    "pins",
    [
        pytest.param({"fsdp": 2, "tp": 2, "pp": 2, "microbatches": 4, "remat": "full"}, marks=pytest.mark.every_jax),
        pytest.param(
            {"dp": 2, "zero": 1, "pp": 2, "virtual_stages": 2, "microbatches": 4, "remat": "selective"},
            marks=pytest.mark.slow,
        ),
        {"pp": 3, "schedule": "gpipe", "microbatches": 2},
        {"dp": 2, "fsdp": 2, "zero": 1},
    ],
    ids=str,
)
def test_its_step_is_one_devices_and_sends_what_the_plan_says(pins):
    job = job_of(**pins)
    step, collectives, rematerializations = compiled_step(job)
    check_step(job, *step(job.init(jax.random.key(7)), job._placed(BATCH)))
    assert job.plan.to_dict()["layout"]["microbatches"] == pins.get("microbatches", 1)
    assert not any("not cut" in note or "may change" in note for note in job.plan.to_dict()["notes"])
    assert rematerializations == []
    assert_planned(job.plan.to_dict(), collectives)


def test_on_a_gpu_the_matmuls_of_a_stack_add_to_their_totals(any_device_is_a_cpu):
    """A side loss gives an idle stage a gradient too, which must be cleared from them."""
    job = job_of(device="h100", pp=2, microbatches=8)
    added = {path.split(".")[0] for path, route in job._program.layout.routes.items() if route.adds_in_matmul}
    assert added == {"attention", "router"}  # a stage has only one of the dense layers
    check_step(job, *job.step(job.init(jax.random.key(7)), BATCH))


@pytest.mark.slow
def test_its_blocks_may_run_in_halves_with_their_collectives_ordered():
    job = job_of(device=hardware_file(orders_collectives=True), tp=2, microbatches=2)
    assert job._program.layout.block_parts == 2
    check_step(job, *job.step(job.init(jax.random.key(7)), BATCH))


@pytest.mark.slow
def test_verify_compares_its_aux_and_its_state_under_context_parallelism():
    parts = replace(PARTS, exit=lambda *given: mixed.exit(*given)[0])
    result = job_of(parts, cp=2, microbatches=2).verify().to_dict()
    assert result["ok"]
    assert (list(result["state_errors"]), len(result["aux_errors"])) == (["router.bias"], 3)


def test_its_plan_lists_the_blocks_of_each_stage_and_the_state():
    plan = job_of(pp=2, microbatches=2).plan.to_dict()
    assert plan["stages"] == [[0, 2, 3, 4, 5], [1, 6, 7]]
    assert "updated by their blocks and not by the optimizer: router.bias" in plan["notes"]


def with_router(apply=mixed.route, update=mixed.balance):
    return replace(PARTS, stacks=(Stack((Block(lambda model: model.router, apply, update),)),))


def giving(aux_of):
    def apply(layer, stream, context):
        stream, aux = mixed.route(layer, stream, context)
        return stream, aux_of(stream, aux)

    return with_router(apply)


@pytest.mark.parametrize(
    "aux_of",
    [
        lambda stream, aux: aux._replace(losses={"of_the_batch": jnp.square(aux.metrics["load"]).sum()}),
        lambda stream, aux: aux._replace(losses={"sum": jnp.square(stream["x"]).sum()}),
        lambda stream, aux: aux._replace(metrics=aux.metrics | {"largest": stream["x"].max()}),
    ],
)
def test_the_batch_is_not_cut_where_a_blocks_aux_is_not_a_mean_over_rows(aux_of):
    notes = job_of(giving(aux_of), dp=2).plan.to_dict()["notes"]
    assert any("the batch is not cut" in note for note in notes)


def changing_a_weight(layer, metrics):
    layer.scores.set_value(layer.scores.get_value() + 1)
    return layer


def weighed_by_the_stream(model, stream, context):
    return spmdplan.Weighted(jnp.square(stream["x"]).sum(), (stream["x"] > 0).sum())


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (with_router(update=changing_a_weight), "changes router.scores, which is trained"),
        (giving(lambda stream, aux: aux._replace(losses={"each": stream["x"].mean((1, 2))})), "return its mean"),
        (giving(lambda stream, aux: Aux(metrics=aux.metrics | {"each": stream["x"].mean((1, 2))})), "each row"),
        (with_router(lambda layer, stream, context: (stream["x"], Aux()), None), "must keep the shape"),
        (with_router(lambda layer, stream, context: stream, None), "must return the stream and an Aux"),
        (
            replace(PARTS, stacks=PARTS.stacks[:1], entry=lambda *given: mixed.entry(*given) | {"gain": jnp.ones(5)}),
            "rows first",
        ),
        (replace(PARTS, exit=lambda model, *_: jnp.square(model.router.scores[...]).sum()), "reads router.scores"),
        (replace(PARTS, stacks=PARTS.stacks + PARTS.stacks[:1]), "two stacks pick dense"),
        (replace(with_router(), exit=weighed_by_the_stream), "must not depend on the stream"),
    ],
)
def test_parts_that_cannot_be_trained_exactly_are_refused(parts, message):
    with pytest.raises(spmdplan.InputError, match=message):
        job_of(parts)


def test_op_by_op_a_block_with_no_aux_still_updates_its_state():
    def count(layer, metrics):
        return layer | {"state": {"steps": layer["state"]["steps"] + 1}}

    block = Block(lambda model: model, lambda layer, x, context: (x * layer["params"]["gain"], Aux()), count)
    parts = replace(
        PARTS, entry=lambda _, context: context.batch, stacks=(Stack((block,)),), exit=lambda _, x, c: x.mean()
    )
    model, x = {"params": {"gain": jnp.ones((2, 3))}, "state": {"steps": jnp.zeros(2)}}, jnp.ones((4, 3))
    job = spmdplan.parallelize(lambda key: model, parts.loss, optax.sgd(0.1), x, stages=parts, **pinned())
    state = job.init(jax.random.key(0))
    with jax.disable_jit():
        state, _ = job.step(state, x)
    assert job.params(state)["state"]["steps"].tolist() == [1, 1]


def with_second_leaf(head):
    """The second leaf of the stream comes from a weight, and no block uses it. The entry casts every weight."""

    def embed(params, batch, keys):
        params = jax.tree.map(lambda x: x.astype(batch.dtype), params)
        return batch, batch - params["mean"]

    stages = spmdplan.Stages(lambda p: p["stack"], embed, lambda w, x, batch, keys: (x[0] @ w, x[1]), head)
    params = {"mean": jnp.ones(3), "stack": jnp.ones((2, 3, 3)), "out": jnp.ones(3)}
    return spmdplan.parallelize(
        lambda key: params, stages.loss, optax.adamw(0.1), jnp.ones((4, 3)), stages=stages, **pinned()
    )


def test_a_weight_that_reaches_only_an_unused_leaf_of_the_stream_is_noted():
    job = with_second_leaf(lambda params, x, batch: (x[0] @ params["out"]).mean())
    assert any(note.endswith("decay changes: mean") for note in job.plan.to_dict()["notes"])
    assert job.verify().ok


def test_state_that_reaches_the_heads_aux_through_the_stream_is_not_trained_in_silence():
    with pytest.raises(spmdplan.InputError, match="mean looks like state"):
        with_second_leaf(lambda params, x, batch: (x[0].mean(), x[1].mean(0)))


@pytest.mark.every_jax
def test_the_head_of_stages_may_return_aux():
    def head(params, x, batch):
        errors = jnp.square(x.sum(-1) - batch["y"])
        return errors.mean(), {"errors": errors, "size": jnp.abs(x).mean()}

    stages = spmdplan.Stages(
        layers=lambda params: params["stack"],
        embed=lambda params, batch, keys: batch["x"],
        block=lambda weight, x, batch, keys: jnp.tanh(x @ weight),
        head=head,
    )

    def init(key):
        return {"stack": jax.random.normal(key, (3, 8, 8)) / 3}

    rng = np.random.default_rng(0)
    batch = {"x": rng.normal(size=(16, 8)).astype("f4"), "y": rng.normal(size=16).astype("f4")}
    job = spmdplan.parallelize(
        init, stages.loss, optax.sgd(0.1), batch, stages=stages, **pinned(dp=2, pp=2, microbatches=4)
    )
    _, metrics = job.step(job.init(jax.random.key(0)), batch)
    _, expected = stages.loss(init(jax.random.key(0)), batch, jax.random.key(0))
    for name in ("errors", "size"):
        np.testing.assert_allclose(metrics["aux"][name], expected[name], rtol=1e-5, atol=1e-6)
