"""Experts on a mesh. Each of the faults that other trainers' users have reported with them is ruled out here."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from spmdplan.checks.audit import over_plan
from spmdplan.checks.verify import gradient_errors
from spmdplan.ops import experts as operation
from spmdplan.ops.expert_kernels.exchange import Exchange
from spmdplan.ops.remat import CHOICES, MATMUL, WIDE_MATMUL
from spmdplan.ops.routing import Choice
from support.experts import TinyExperts
from support.layouts import RECORDER, assert_planned, compiled_step, printed_traffic
from support.tiny import hardware_file

slow = pytest.mark.slow

TINY = TinyExperts()
EIGHT = replace(TINY, experts=8)
SKEWED = replace(TINY, favoured=(0, 1))  # under ep = 2 or 4, one device gets every token and the others none
BALANCE_ALONE = replace(TINY, cross_entropy=0.0, balance=1.0, layers=3)
DROPPING = replace(EIGHT, options=(("capacity_factor", 0.8),))
RICH = replace(
    EIGHT,
    options=(("scores", "sigmoid"), ("groups", 4), ("groups_per_token", 2), ("shared_ffn", 10), ("bias", True)),
)


@cache
def reference(tiny):
    """The loss, the gradients, the blocks' aux and the next bias on one device, by autodiff of the plain formula."""
    objective = tiny.job(RECORDER)._objective

    def mean(weights):
        (total, weight), side_results = objective.whole(weights, {}, tiny.batch(), jax.random.key(0))
        return total / weight, side_results

    return jax.jit(lambda key: jax.value_and_grad(mean, has_aux=True)(objective.initial(key)[0]))(jax.random.key(7))


def check(tiny, **pins):
    """Holds one step's raw gradients against one device's, and its collectives against the plan."""
    job, ((loss, (aux, updated)), gradients) = tiny.job(RECORDER, **pins), reference(tiny)
    step, collectives, rematerializations = compiled_step(job)
    state, metrics = step(job.init(jax.random.key(7)), job._placed(tiny.batch()))

    assert float(metrics["loss"]) == pytest.approx(float(loss), rel=2e-6)
    found = job._program.weights(state._replace(params=state.params | job._objective.flat(state.optimizer)))
    errors = gradient_errors(found, {path: gradients[path] for path in job._objective.trained})
    assert {path: error for path, error in errors.items() if not error < 1e-5} == {}
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), metrics["aux"], aux)
    for path, bias in updated.items():
        np.testing.assert_allclose(found[path], bias, atol=1e-6)

    # Whatever is run again, each real token is counted once for each of its choices.
    counts = metrics["aux"]["stacks"][0][0].metrics["load"] * tiny.rows * tiny.length * tiny.per_token / tiny.experts
    np.testing.assert_allclose(counts.sum(-1), tiny.batch()["real"].sum() * tiny.per_token, rtol=1e-6)
    assert rematerializations == []
    plan = job.plan.to_dict()
    if pins.get("pp", 1) > 1:  # The stages gather the blocks' metrics, a few hundred bytes that a plan does not list.
        assert over_plan(printed_traffic(plan["collectives"]), printed_traffic(collectives)) == set()
        plan["collectives"], collectives = (
            [c for c in own if c["kind"] != "all-gather"] for own in (plan["collectives"], collectives)
        )
    assert_planned(plan, collectives)
    return job.plan.to_dict()


def cases(*rows):
    return pytest.mark.parametrize(
        ("tiny", "pins"), [pytest.param(tiny, pins, marks=marks, id=str(pins)) for tiny, pins, *marks in rows]
    )


@cases(
    (TINY, {"ep": 4, "remat": "full"}, slow),  # which 6 experts do not divide
    (TINY, {"ep": 2, "dp": 2, "tp": 2, "zero": 1, "microbatches": 2}, slow),
    (TINY, {"fsdp": 2, "remat": "selective"}, slow),
    (RICH, {"ep": 2, "fsdp": 2, "tp": 2, "sequence_parallel": True}),
    (TINY, {"ep": 8, "zero": 2}, slow),  # more devices than experts
    (replace(TINY, ffn=13, length=31), {"ep": 4, "tp": 2, "sequence_parallel": True}, slow),
    (replace(TINY, layers=5), {"ep": 2, "pp": 2, "virtual_stages": 2, "microbatches": 2, "zero": 2, "dp": 2}, slow),
    (
        replace(TINY, per_token=1),
        {"ep": 3, "rules": {"experts": ["ep", "tp"]}, "tp": 4, "sequence_parallel": True},
        slow,
    ),
)
@pytest.mark.every_jax
def test_raw_gradients_counts_and_the_bias_are_those_of_one_device(tiny, pins):
    check(replace(tiny, rows=6) if pins.get("ep") == 3 else tiny, **pins)


@cases(
    (BALANCE_ALONE, {"tp": 2, "sequence_parallel": True, "cp": 2, "pp": 2, "microbatches": 4}, slow),
    (BALANCE_ALONE, {"tp": 2, "microbatches": 8, "remat": "full"}),
)
def test_the_balance_loss_alone_gives_the_router_one_gradient_however_uneven_rows_are_cut(tiny, pins):
    assert np.abs(reference(tiny)[1]["layers.experts.router"]).max() > 1e-3
    check(tiny, **pins)


@pytest.mark.slow
def test_a_capacity_drops_the_same_tokens_where_rows_are_split():
    assert reference(DROPPING)[0][0] != reference(replace(DROPPING, options=()))[0][0]
    plan = check(DROPPING, ep=2, cp=2, tp=2, sequence_parallel=True)
    assert plan["rules"]["experts"] == ["ep", "tp"]


@pytest.mark.parametrize(("kernel", "ep"), [("batched", 4), ("interpreted", 2), pytest.param("batched", 1, marks=slow)])
@pytest.mark.every_jax
def test_one_device_may_get_every_token_while_the_unused_rows_hold_nan(kernel, ep, monkeypatch):
    def poisoned(self, rows, places):
        is_used = places.entries < places.of_choices.size
        return self._swapped(jnp.where(is_used[:, None], places.spread(rows), jnp.nan))

    monkeypatch.setattr(Exchange, "send_rows", poisoned)
    monkeypatch.setattr(operation, "choose_kernel", lambda chip, dtype: kernel)
    assert not reference(SKEWED)[0][1].aux["stacks"][0][0].metrics["load"][:, 2:].any()
    check(SKEWED, ep=ep)


@cases((SKEWED, {"fsdp": 2}), (RICH, {"tp": 2, "sequence_parallel": True}, slow))
def test_where_collectives_are_ordered_a_block_runs_on_two_halves_with_the_same_result(tiny, pins):
    pins = pins | {"ep": 2, "device": hardware_file(orders_collectives=True)}
    assert tiny.job(RECORDER, **pins).plan._layout.block_parts == 2
    check(tiny, **pins)


@slow
def test_op_by_op_gives_the_jitted_step():
    job = TINY.job(optax.sgd(0.1), ep=4)
    with jax.disable_jit():
        _, metrics = job.step(job.init(jax.random.key(7)), TINY.batch())
    (loss, _), gradients = reference(TINY)
    assert float(metrics["loss"]) == pytest.approx(float(loss), rel=2e-6)
    assert float(metrics["grad_norm"]) == pytest.approx(float(optax.tree.norm(gradients)), rel=1e-5)


@slow
def test_evaluating_changes_no_state_and_the_bias_resumes_on_another_mesh_as_on_one_device():
    def stepped(job, state, seeds, evaluates=False):
        for seed in seeds:
            if evaluates:
                job.evaluate(state, TINY.batch(99))
            state, _ = job.step(state, TINY.batch(seed))
        return state

    alone, first = TINY.job(optax.adam(0.01)), TINY.job(optax.adam(0.01), ep=4, tp=2, sequence_parallel=True)
    wanted = alone.params(stepped(alone, alone.init(jax.random.key(7)), range(5))).layers.experts
    first.save("saved", stepped(first, first.init(jax.random.key(7)), range(3), evaluates=True))
    found = alone.params(stepped(alone, alone.restore("saved"), range(3, 5))).layers.experts
    assert np.abs(wanted.bias.get_value()).max() > 0.03
    np.testing.assert_allclose(found.bias.get_value(), wanted.bias.get_value(), atol=1e-7)
    np.testing.assert_allclose(found.gate.get_value(), wanted.gate.get_value(), atol=1e-4)


@slow
def test_verify_passes_a_tie_that_rounding_breaks_otherwise_and_fails_a_wrong_choice(monkeypatch):
    class Tied(TinyExperts):
        def init(self, key):
            model = super().init(key)
            router = model.layers.experts.router
            router.set_value(router.get_value().at[..., 1].set(router.get_value()[..., 0]))
            return model

    for nudge, ok in ((1e-6, True), (0.5, False)):
        monkeypatch.setattr(Choice, "sharded", lambda self, mode, x, by=nudge: self.reference(x.at[..., 1].add(by)))
        result = Tied(options=(), layers=1).job(optax.sgd(0.1)).verify().to_dict()
        assert (result["ok"], result["retries"] > 0) == (ok, True)


def test_an_idle_stage_routes_nothing(monkeypatch):
    """Its rows are all alike, and would all go to the same experts, round after round."""
    most, first_round = [], Exchange.first_round

    def watched(self, choices):
        lineup = first_round(self, choices)
        jax.debug.callback(lambda lengths: most.append(int(lengths.sum())), lineup.queues.lengths)
        return lineup

    monkeypatch.setattr(Exchange, "first_round", watched)
    tiny = replace(TINY, layers=1, rows=4)
    job = tiny.job(optax.sgd(0.1), ep=2, pp=2)
    jax.block_until_ready(job.evaluate(job.init(jax.random.key(7)), tiny.batch()))
    assert sum(most) == tiny.batch()["real"].sum() * tiny.per_token


@pytest.mark.parametrize(("remat", "matmuls"), [("none", 9), ("selective", 11), ("full", 11)])
@pytest.mark.every_jax
def test_remat_keeps_what_its_policy_names_and_always_the_choices(remat, matmuls):
    """A name that fell out of a policy would show as more grouped matmuls, or as a second choice of experts."""
    program = TINY.job(RECORDER, ep=2, remat=remat)._program
    text = str(jax.make_jaxpr(program._step)(program.abstract_state, program.abstract_batch))
    assert all(f"name={name}" in text for name in (CHOICES, MATMUL, WIDE_MATMUL))
    lines = program.lowered().as_text().splitlines()
    assert sum("top_k" in line for line in lines) == 1
    assert sum("dot_general" in line and "tensor<3x" in line for line in lines) == matmuls  # 3 experts on a device
