"""Arrays that wait in the host's memory, and the slices in which they cross to the device."""

import math
import os
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from spmdplan.layout.cluster import machine_bytes
from spmdplan.layout.mesh import partition_spec
from spmdplan.layout.rules import Shape, Spec

_HOST, _DEVICE = "pinned_host", "device"
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # of control groups, in versions 2 and 1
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


def allowed_bytes(root: Path = Path("/")) -> int:
    """The host's memory, or less if a container or Slurm has put this process in a control group with a limit."""
    limits, listing = [machine_bytes()], root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if name := _LIMIT_FILES.get(controllers):
            for folder in (Path(group), *Path(group).parents):
                path = root / "sys/fs/cgroup" / controllers / folder.relative_to("/") / name
                if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits)


def slice_rows(shape: Shape) -> int:
    """How many entries of its first dimension a device's piece sends at once. In a large stack that is one layer."""
    return max(1, min(shape[0], SLICE_ENTRIES // max(1, math.prod(shape[1:]))))


def _moved(x: jax.Array, space: Any, kind: str) -> jax.Array:
    return jax.device_put(x, space if isinstance(x, jax.core.Tracer) else x.sharding.with_memory_kind(kind))
