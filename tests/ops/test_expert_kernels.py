"""The experts at real sizes, compiled and never run, and their queues."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spmdplan
from spmdplan import nn
from spmdplan.ops import experts as operation
from spmdplan.ops.expert_kernels.queues import Queues
from support.tiny import pinned

pytestmark = pytest.mark.every_jax

SIZES = {"mixtral-8x7b": (4096, 14336, 8, 2), "qwen3-30b-a3b": (2048, 768, 128, 8), "deepseek-v3": (7168, 2048, 256, 8)}
LENGTH = 4096


def one_layer(name, ep):
    """A row on each device. The gradient of the input is needed too, as in a model."""
    hidden = SIZES[name][0]

    def init(key):
        scope = nn.Scope(key)
        return nn.RMSNorm(scope, hidden, 1e-5), nn.Experts(scope, *SIZES[name])

    def loss(model, x, key):
        return jnp.square(model[1](model[0](x))[0].astype(jnp.float32)).mean()

    batch = jax.ShapeDtypeStruct((ep, LENGTH, hidden), jnp.bfloat16)
    return spmdplan.parallelize(init, loss, optax.sgd(0.1), batch, **pinned(ep=ep))


@pytest.mark.parametrize(
    ("name", "ep"),
    [
        ("qwen3-30b-a3b", 8),
        *(pytest.param(name, ep, marks=pytest.mark.slow) for name in SIZES for ep in (1, 4)),
        pytest.param("mixtral-8x7b", 8, marks=pytest.mark.slow),
    ],
)
def test_a_device_compiles_to_at_most_1_3_times_its_useful_flops_and_holds_only_its_own_experts(name, ep):
    """The compiler's count includes one turn of each overflow loop, and the router."""
    hidden, ffn, experts, per_token = SIZES[name]
    compiled = one_layer(name, ep)._program.lowered().compile()
    ratio = compiled.cost_analysis()["flops"] / (18 * LENGTH * per_token * hidden * ffn)
    print(f"{name}, ep {ep}: {ratio:.3f}")
    assert 1 <= ratio <= 1.3

    memory, own_weights, own_rows = compiled.memory_analysis(), 12 * hidden * ffn * experts // ep, LENGTH * per_token
    assert memory.argument_size_in_bytes < 1.01 * own_weights + 4 * LENGTH * hidden
    # Copies and gradients of its weights, and a few float32 arrays with a row for each of its own tokens' choices.
    assert memory.temp_size_in_bytes < 3 * own_weights + 8 * 4 * own_rows * (hidden + ffn)


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", pytest.param("mixtral-8x7b", marks=pytest.mark.slow)])
def test_the_step_lowers_for_a_tpu_with_megablox(name, monkeypatch):
    monkeypatch.setattr(operation, "choose_kernel", lambda chip, dtype: "megablox")
    program = one_layer(name, 4)._program
    traced = program.jitted_step.trace(program.abstract_state, program.abstract_batch)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@jax.jit
def _buffers(keys):
    queues = Queues.of(keys, 3)
    return [queues.side_by_side(first, 4) for first in (0, 4, 8)], [queues.end_to_end(16)]


@settings(max_examples=30)
@given(st.lists(st.integers(-1, 2), min_size=12, max_size=12))
def test_every_choice_has_exactly_one_place_and_that_place_holds_it(keys):
    keys = np.reshape(keys, (6, 2))
    for buffers in _buffers(keys):
        found = np.zeros(keys.shape, int)
        for entries, places in jax.device_get(buffers):
            is_inside = places < len(entries)
            assert entries[places[is_inside]].tolist() == np.flatnonzero(is_inside).tolist()
            assert (entries < keys.size).sum() == is_inside.sum()
            found += is_inside
        np.testing.assert_equal(found, keys >= 0)
