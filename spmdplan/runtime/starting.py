"""A first state from weights that the user already has."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from spmdplan.layout.mesh import sharding
from spmdplan.model.tree import Weights, is_key
from spmdplan.runtime.program import Program
from spmdplan.runtime.state import State


def state_from(program: Program, key: jax.Array, arrays: Mapping[str, Any]) -> State:
    """`arrays` are by the user's paths. A device is sent only its own piece of each, and none is changed or donated."""
    objective, written, whole = program.objective, program.written, sharding(program.mesh, ())
    stored: Weights = {}
    for bundle in objective.bundles:
        placed = {path: _placed(arrays[path], written.arrays[path]) for path in bundle.paths}
        stored |= written.to_stored(bundle, placed)
    carried = {
        path: _placed(arrays[path], jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole))
        for path, x in objective.carried.items()
    }
    return program.init_from_weights(key, stored, carried)


def _placed(x: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if is_key(x):
        data = jax.random.key_data(x)
        placed = _placed(data, jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=like.sharding))
        return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(x))
    # Each host reads only its own pieces of an array that it has to itself, which may be a mapped file.
    if isinstance(x, np.ndarray) or (jax.process_count() > 1 and x.is_fully_addressable):
        return jax.make_array_from_callback(like.shape, like.sharding, lambda piece: np.array(x[piece], like.dtype))
    x = jax.device_put(x, like.sharding)
    return x if x.dtype == like.dtype else x.astype(like.dtype)
