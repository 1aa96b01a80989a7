import jax
import jax.numpy as jnp
import pytest

from spmdplan import InputError
from spmdplan.ops.declared import Kernel, Work


def call(x, signature="bm,me->be", **fields):
    kernel = Kernel("product", signature, lambda sizes, cp: Work(), **fields)
    return kernel([x, jnp.ones((3, 5))], [jax.ShapeDtypeStruct((2, 5), jnp.float32)])[0].sum()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"signature": "bm, me -> be"}, "one letter for each dimension"),
        ({"signature": "...m,me->...e"}, "one letter for each dimension"),
        ({"signature": "bm->be"}, "one letter for each dimension"),
        ({"signature": "bm,em->be"}, "gives m the sizes 3 and 5"),
        ({"whole": "z"}, "has no letter z"),
    ],
)
def test_a_kernel_whose_signature_does_not_fit_its_arrays_is_named(fields, message):
    with pytest.raises(InputError, match=f"kernel 'product'.*{message}"):
        jax.eval_shape(lambda x: call(x, **fields), jnp.ones((2, 3)))


@pytest.mark.every_jax
def test_a_kernel_that_is_differentiated_asks_for_a_backward_one():
    with pytest.raises(InputError, match="with_gradient"):
        jax.eval_shape(jax.grad(call), jnp.ones((2, 3)))
