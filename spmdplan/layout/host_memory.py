"""Arrays that wait in the host's memory, and the slices in which they cross to the device."""

import math
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from spmdplan.layout.mesh import partition_spec
from spmdplan.layout.rules import Shape, Spec

_HOST, _DEVICE = "pinned_host", "device"
SLICE_ENTRIES = 2**23  # enough that a transfer's latency is small beside its time


def host_sharding(mesh: Mesh, spec: Spec) -> NamedSharding:
    """A device that is only compiled for has no memories, and its mesh drops the kind. An abstract mesh keeps it."""
    own = NamedSharding(mesh, partition_spec(spec), memory_kind=_HOST)
    return own if own.memory_kind else NamedSharding(mesh.abstract_mesh, own.spec, memory_kind=_HOST)


def is_on_host(x: Any) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host


def to_host(x: jax.Array) -> jax.Array:
    """Inside a jit or outside one. The array keeps its split."""
    return _moved(x, jax.memory.Space.Host, _HOST)


def to_device(x: jax.Array) -> jax.Array:
    return _moved(x, jax.memory.Space.Device, _DEVICE) if is_on_host(x) else x


def slice_rows(shape: Shape) -> int:
    """How many entries of its first dimension a device's piece sends at once. In a large stack that is one layer."""
    return max(1, min(shape[0], SLICE_ENTRIES // max(1, math.prod(shape[1:]))))


def _moved(x: jax.Array, space: Any, kind: str) -> jax.Array:
    return jax.device_put(x, space if isinstance(x, jax.core.Tracer) else x.sharding.with_memory_kind(kind))
