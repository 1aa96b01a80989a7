"""One compiled step of a layout, and all that is checked on it."""

from collections import Counter
from functools import cache
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from spmdplan.checks.audit import compile_and_read, traffic
from spmdplan.checks.verify import gradient_errors
from spmdplan.nn import LANGUAGE_MODEL_STAGES

CLIP_NORM = 0.05

# It leaves the parameters alone, and keeps the gradient as its state.
RECORDER = optax.GradientTransformation(
    lambda params: jax.tree.map(jnp.zeros_like, params),
    lambda gradients, state, params: (jax.tree.map(jnp.zeros_like, gradients), gradients),
)


def flat(tree):
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def recorded(job, state, gradients):
    """RECORDER's state, in the model's own shapes."""
    return flat(job.params(state._replace(params=job._objective.flat(gradients))))


def compiled_step(job):
    """Its collectives come in their printed form, as those of `plan.to_dict()` do."""
    compiled = compile_and_read(job._program.lowered(), job._program.mesh)
    return compiled._replace(collectives=[collective.to_dict() for collective in compiled.collectives])


def printed_traffic(collectives):
    return traffic(SimpleNamespace(**c, step_bytes=c["bytes"] * c["count"]) for c in collectives)


@cache
def reference(tiny, key_data):
    """The initial weights, loss and gradient on one device, by plain autodiff of the plain kernels."""

    def mean(model):
        total, weight = LANGUAGE_MODEL_STAGES.loss(model, tiny.batch(), key)
        return total / weight

    key = jax.random.fold_in(jax.random.wrap_key_data(jnp.array(key_data, jnp.uint32)), 0)
    model = jax.jit(tiny.init)(jax.random.key(7))
    loss, gradients = jax.jit(jax.value_and_grad(mean))(model)
    return flat(model), float(loss), flat(gradients)


def check_layout(tiny, priced_roughly=False, device="cpu", **pins):
    """Holds one step of a layout against one device, and against its plan. Returns the compiled collectives."""
    job = tiny.job(optax.chain(optax.clip_by_global_norm(CLIP_NORM), RECORDER), device=device, **pins)
    plan = job.plan.to_dict()
    assert {key: plan["layout"][key] for key in pins if key != "rules"} == {
        k: v for k, v in pins.items() if k != "rules"
    }
    state = job.init(jax.random.key(7))
    weights, loss, gradients = reference(tiny, tuple(state.key.tolist()))
    np.testing.assert_equal(flat(job.params(state)), weights)

    for kind, tree in (("parameters", state.params), ("optimizer", state.optimizer)):
        held = Counter(dict.fromkeys(job.mesh.devices.flat, 0))
        for leaf in (leaf for leaf in jax.tree.leaves(tree) if leaf.sharding.memory_kind == "device"):
            held.update({shard.device: shard.data.nbytes for shard in leaf.addressable_shards})
        assert list(held.values()) == [plan["memory_bytes"][kind]] * plan["cluster"]["devices"]

    step, collectives, rematerializations = compiled_step(job)
    state, metrics = step(state, job._placed(tiny.batch()))
    norm = np.sqrt(sum(np.square(g, dtype=np.float64).sum() for g in gradients.values()))
    assert norm > 2 * CLIP_NORM
    assert float(metrics["loss"]) == pytest.approx(loss, rel=1e-6)
    assert float(metrics["grad_norm"]) == pytest.approx(norm, rel=1e-5)
    clipped = {path: g * CLIP_NORM / norm for path, g in gradients.items()}
    errors = gradient_errors(recorded(job, state, state.optimizer[1]), clipped)
    assert {path: error for path, error in errors.items() if not error < 1e-5} == {}

    assert rematerializations == []
    if not priced_roughly:
        assert_planned(plan, collectives)
    return collectives


def assert_planned(plan, collectives):
    """The plan sums the scalars of the loss and the norm in one line, where XLA has one for each leaf."""
    planned, compiled = printed_traffic(plan["collectives"]), printed_traffic(collectives)
    for key in planned.keys() | compiled.keys():
        assert planned[key] == pytest.approx(compiled[key], rel=0.02, abs=256), key
