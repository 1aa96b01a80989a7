"""The attached devices, and the Mesh that a strategy makes of them."""

import contextlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from spmdplan.errors import InputError
from spmdplan.layout.axes import MESH_AXES, ROW_AXES, Axes
from spmdplan.layout.cluster import GIB, Chip, machine_bytes
from spmdplan.layout.rules import Spec
from spmdplan.layout.strategy import Strategy

Device = Any  # jax.Device is not a type that checkers can follow

MAX_SIMULATED_DEVICES = 1024
_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # 64 by default, less than an offloaded 8B model takes


def simulate(count: int) -> None:
    """Makes `count` CPU devices. Call it before JAX first computes anything; after that, only for as many or fewer."""
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= MAX_SIMULATED_DEVICES:
        raise InputError(f"cannot simulate {count!r} devices; use 1 to {MAX_SIMULATED_DEVICES}")
    if not _set_cpu_devices(int(count)):
        cpu_devices(count)


def cpu_devices(count: int) -> list[Device]:
    request_cpu_devices(count)
    devices = jax.devices("cpu")
    if len(devices) < count:
        raise InputError(
            f"{count} simulated devices are wanted, but JAX has already started with {len(devices)}; "
            f"restart the kernel or process, and call spmdplan.simulate({count}) first"
        )
    return first_devices(devices, count)


def first_devices(visible: Sequence[Device], count: int | None) -> list[Device]:
    """The first `count` devices, or all of them. Each process gives an equal share."""
    hosts = defaultdict(list)
    for device in visible:
        hosts[device.process_index].append(device)
    share, spare = divmod(count or len(visible), len(hosts))
    if spare or any(len(own) < share for own in hosts.values()):
        each = min(map(len, hosts.values()))
        raise InputError(
            f"{count or len(visible)} devices cannot be shared out equally among {len(hosts)} processes, of which one "
            f"has {each}; cluster.devices, or simulated_devices, must be a multiple of {len(hosts)}"
        )
    return [device for host in sorted(hosts) for device in hosts[host][:share]]


def request_cpu_devices(count: int) -> None:
    """Asks for at least this many CPU devices, and never for fewer than the user has."""
    flagged = re.findall(r"xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    _set_cpu_devices(max(count, jax.config.jax_num_cpu_devices, *map(int, flagged)))  # type: ignore[attr-defined]


def _set_cpu_devices(count: int) -> bool:
    """Returns False if the backend has started, after which the count cannot change."""
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        return False
    return True


def chosen_gpu_pool() -> float | None:
    """The share of a card that the environment gives JAX's pool, if it says."""
    for variable in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(variable):
            if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
                raise InputError(f"{variable}={text} is not a share of a card; use one such as 0.9")
            return float(text)
    return None


@contextlib.contextmanager
def gpu_memory_limits(fraction: float) -> Iterator[None]:
    """If JAX starts inside this block, its pool is this share of a card, and it may pin all of the host's memory.

    The user's own settings stand. The environment is put back afterwards, so that no later plan or child process takes
    ours for the user's.
    """
    settings = {} if chosen_gpu_pool() is not None else {"XLA_CLIENT_MEM_FRACTION": str(fraction)}
    if _PINNED_LIMIT not in os.environ:
        settings[_PINNED_LIMIT] = str(math.ceil(machine_bytes() / GIB))
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]


@contextlib.contextmanager
def without_ambient_mesh() -> Iterator[None]:
    """Sets aside a mesh that the caller has entered with `jax.set_mesh`, since a job has its own."""
    if jax.sharding.get_abstract_mesh().empty:
        yield
        return
    try:
        aside: Any = jax.set_mesh(None)  # type: ignore[arg-type]
    except ValueError:  # inside the caller's jit, only the abstract mesh can be changed
        aside = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with aside:
        yield


def chip_of(device: Device) -> Chip:
    """A GPU that is not NVIDIA's, or is older than Ampere, runs the plain kernels."""
    if device.platform != "gpu":
        return Chip(device.platform)
    capability = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return Chip("gpu", f"sm{capability[1]}{capability[2]}") if capability and int(capability[1]) >= 8 else Chip("cpu")


def nodes_of(devices: Sequence[Device]) -> list[list[Device]]:
    """The devices, grouped by the NVLink domain or TPU slice that JAX reports."""
    nodes = defaultdict(list)
    for device in devices:
        nodes[getattr(device, "slice_index", 0)].append(device)
    return list(nodes.values())


def build_mesh(strategy: Strategy, devices: Sequence[Device], order: Axes = MESH_AXES) -> Mesh:
    """The last axes of `order` stay inside a node, as the planner priced them."""
    axes = strategy.active(order) or ROW_AXES[:1]  # one device still needs an axis
    shape = tuple(strategy.sizes[axis] for axis in axes)
    return Mesh(_arrange(shape, nodes_of(devices)), axes, axis_types=(AxisType.Auto,) * len(axes))


def _arrange(shape: tuple[int, ...], nodes: list[list[Device]]) -> np.ndarray:
    devices = [device for node in nodes for device in node]
    if devices[0].platform == "tpu":
        room, inside = len(nodes[0]), list[int]()
        for size in reversed(shape):
            inside.insert(0, math.gcd(size, room))
            room //= inside[0]
        # If these chips are not whole slices, their own order is correct too, only slower.
        with contextlib.suppress(AssertionError, NotImplementedError, ValueError):
            if len(nodes) == 1:
                return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
            across = [size // near for size, near in zip(shape, inside)]
            return mesh_utils.create_hybrid_device_mesh(inside, across, devices, allow_split_physical_axes=True)
    return np.array(devices).reshape(shape)


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def sharding(mesh: Mesh, spec: Spec) -> NamedSharding:
    return NamedSharding(mesh, partition_spec(spec))
