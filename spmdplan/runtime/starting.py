"""A first state from weights that the user already has."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from spmdplan.layout.mesh import sharding
from spmdplan.model.tree import Weights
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
    return program.init_from_weights(jax.device_put(key, whole), stored, carried)


def _placed(x: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(x, np.ndarray):  # It may be a mapped file, of which each host then reads only its own pieces.
        return jax.make_array_from_callback(like.shape, like.sharding, lambda piece: np.array(x[piece], like.dtype))
    x = jax.device_put(x, like.sharding)
    return x if x.dtype == like.dtype else x.astype(like.dtype)
