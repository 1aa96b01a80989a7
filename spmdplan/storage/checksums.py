"""Checksums of a checkpoint's arrays and description. docs/runs.md gives the formula.

An array's checksum is a sum over its entries. Each device sums its own piece, and the total is the same in any layout.
"""

import json
import math
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

VERSION = 1
_BLOCK_WORDS = 2**16  # on the host, so that the temporaries stay in the cache


def on_devices(x: jax.Array, by_layer: bool) -> list[int]:
    """One checksum for the array, or with `by_layer` one for each layer. Every host must make this call."""
    mesh = x.sharding.mesh if isinstance(x.sharding, NamedSharding) and x.sharding.mesh.size > 1 else None
    return _of_first_replica(x, by_layer, mesh).tolist()


def on_host(x: np.ndarray) -> int:
    x = np.ascontiguousarray(x, np.float32 if x.itemsize == 1 else None)
    words = x.reshape(-1).view(np.uint16 if x.itemsize == 2 else np.uint32)
    total = 0
    for start in range(0, len(words), _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS]
        places = np.arange(len(block), dtype=np.uint32) + np.uint32(start % 2**32)
        total += int(_mixed(block.astype(np.uint32), places).sum(dtype=np.uint32))
    return total % 2**32


def of_description(about: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(json.loads(json.dumps(about)), sort_keys=True).encode())  # as it is read back


@partial(jax.jit, static_argnums=(1, 2))
def _of_first_replica(x: jax.Array, by_layer: bool, mesh: Mesh | None) -> jax.Array:
    """The checksums of the replica that is saved. On a GPU, replicas may come to differ in their last bits."""
    if mesh is None:
        return _sums(x, by_layer)

    def from_first_device(sums: jax.Array) -> jax.Array:
        return jax.lax.psum(jnp.where(jax.lax.axis_index(mesh.axis_names) == 0, sums, 0), mesh.axis_names)

    whole = PartitionSpec()
    return jax.shard_map(from_first_device, mesh=mesh, in_specs=whole, out_specs=whole)(_sums(x, by_layer))


def _sums(x: jax.Array, by_layer: bool) -> jax.Array:
    """Nothing is reshaped, since that could move the array between devices."""
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], -1)
    x = x.astype(jnp.float32) if x.itemsize == 1 else x
    words = jax.lax.bitcast_convert_type(x, jnp.uint16 if x.itemsize == 2 else jnp.uint32).astype(jnp.uint32)
    axes = range(1 if by_layer else 0, words.ndim)
    places = jnp.uint32(0)
    for axis in axes:
        stride = np.uint32(math.prod(words.shape[axis + 1 :]) % 2**32)
        places += stride * jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    return jnp.atleast_1d(_mixed(words, places).sum(axes, jnp.uint32))


def _mixed(words: Any, places: Any) -> Any:
    """Each step can be undone, so a change to one word always changes the sum. The constants are MurmurHash3's."""
    x = words + places * np.uint32(0x9E3779B1)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
