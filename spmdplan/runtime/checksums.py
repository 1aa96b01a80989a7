"""Checksums of a checkpoint's arrays and description. docs/runs.md gives the formula.

An array's is a sum over its entries, so each device works out that of its own piece, and no layout shows in it.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

VERSION = 1
_BLOCK_WORDS = 2**16  # on the host, so that the temporaries stay in the cache


def on_devices(x: jax.Array, by_layer: bool) -> list[int]:
    """One for the array, or one for each entry of its first dimension. Every host must call it."""
    whole = NamedSharding(x.sharding.mesh, PartitionSpec()) if isinstance(x.sharding, NamedSharding) else None
    return jax.jit(_sums, static_argnums=1, out_shardings=whole)(x, by_layer).tolist()


def on_host(x: np.ndarray) -> int:
    x = np.ascontiguousarray(x, np.float32 if x.itemsize == 1 else None)
    words, total = x.reshape(-1).view(np.uint16 if x.itemsize == 2 else np.uint32), 0
    for start in range(0, len(words), _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS]
        places = np.arange(len(block), dtype=np.uint32) + np.uint32(start % 2**32)
        total += int(_mixed(block.astype(np.uint32), places).sum(dtype=np.uint32))
    return total % 2**32


def of_description(about: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(json.loads(json.dumps(about)), sort_keys=True).encode())  # as it is read back


def _sums(x: jax.Array, by_layer: bool) -> jax.Array:
    """Nothing is reshaped, since that could move the array between devices."""
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], -1)
    x = x.astype(jnp.float32) if x.itemsize == 1 else x
    words = jax.lax.bitcast_convert_type(x, jnp.uint16 if x.itemsize == 2 else jnp.uint32).astype(jnp.uint32)
    axes, places = range(by_layer, words.ndim), jnp.uint32(0)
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
