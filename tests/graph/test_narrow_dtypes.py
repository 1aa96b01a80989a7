"""A literal zero is seen in every dtype, so a model in 16 bits may be cut wherever it may in 32."""

import jax
import jax.numpy as jnp
import optax
import pytest

from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import BATCH
from spmdplan.layout.cluster import Chip
from spmdplan.model.objective import Objective

pytestmark = pytest.mark.every_jax

FORMS = {
    "relu": lambda h, table, ids: jax.nn.relu(h),
    "leaky_relu": lambda h, table, ids: jax.nn.leaky_relu(h),
    "elu": lambda h, table, ids: jax.nn.elu(h),
    "clip": lambda h, table, ids: jnp.clip(h, -1, 1),
    "where": lambda h, table, ids: jnp.where(h > 0, h, 0),
    "pad and slice": lambda h, table, ids: jnp.pad(h, [(0, 0), (1, 1)])[:, 2:],
    "indexing": lambda h, table, ids: h * table[ids],
    "take": lambda h, table, ids: h * jnp.take(table, ids, axis=0),
    "take_along_axis": lambda h, table, ids: jnp.take_along_axis(h, ids[:, None], 1),
    "a table stored in 8 bits": lambda h, table, ids: (
        h * jax.lax.stop_gradient(table.astype(jnp.float8_e4m3fn))[ids].astype(h.dtype)
    ),
}


def limit(form, dtype):
    def loss(params, batch, key):
        weight, table = (params[name].astype(dtype) for name in ("weight", "table"))
        return jnp.square(form(batch["x"].astype(dtype) @ weight, table, batch["ids"]).astype("float32")).mean()

    def init(key):
        return {"weight": jnp.ones((4, 6)), "table": jnp.ones((5, 6))}

    batch = {"x": jax.ShapeDtypeStruct((8, 4), "float32"), "ids": jax.ShapeDtypeStruct((8,), "int32")}
    cuts = Graph(Objective(init, loss, optax.sgd(0.1), batch, None), Chip("cpu")).cuts
    cuts.try_cut(8, 1)
    return cuts.limit(BATCH)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("form", FORMS)
def test_selections_and_lookups_allow_microbatches(form, dtype):
    assert limit(FORMS[form], dtype) is None


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_a_gradient_that_is_rounded_to_8_bits_allows_none(dtype):
    assert limit(FORMS["where"], dtype).most_parts == 1
