"""What the plan takes the compiler to hold in memory, and to read in a loop."""

import jax
import jax.numpy as jnp
import pytest

from support.looped import job_of
from support.stock import Case

ROWS, WIDE = 1024, 2**16


def arrays_held(function):
    """How many arrays of ROWS x WIDE floats a device holds at its peak."""
    x = jax.ShapeDtypeStruct((ROWS, 8), "f4")
    case = Case(lambda key: jnp.ones((8, WIDE)), lambda w, x, key: function(x @ w, x).mean(), x)
    return job_of(case, device="h100").plan.to_dict()["memory_bytes"]["peak"] / (4 * ROWS * WIDE)


def test_the_gradient_of_a_lookup_is_scattered_into_its_zeros_in_place():
    held = arrays_held(lambda y, x: jnp.take_along_axis(y, x[:, :1].astype(int), 1))
    assert held == pytest.approx(1, abs=0.1)


def test_a_cheap_function_of_what_the_backward_pass_keeps_is_not_kept_too():
    assert arrays_held(lambda y, x: y * (1 - y)) == pytest.approx(arrays_held(lambda y, x: y * y), abs=0.1)


def test_the_time_of_a_scan_over_the_sequence_grows_with_its_length_and_not_with_its_square():
    def loss(params, x, key):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h * params + x),) * 2, x[:, 0], x.swapaxes(0, 1))[1].mean()

    def seconds(length):
        case = Case(lambda key: jnp.ones(4096), loss, jax.ShapeDtypeStruct((64, length, 4096), "f4"))
        return job_of(case, device="h100").plan.to_dict()["step_seconds"]

    assert seconds(2048) / seconds(512) == pytest.approx(4, rel=0.05)
