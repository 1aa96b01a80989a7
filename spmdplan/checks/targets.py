"""Devices to compile for that need not be there: a TPU's through libtpu, and an NVIDIA GPU's through its plugin."""

import glob
import importlib.util
import math
import os
from dataclasses import dataclass
from importlib.metadata import entry_points

import jax
from jax.experimental import topologies

from spmdplan.errors import InputError
from spmdplan.layout.cluster import GIB, Cluster
from spmdplan.layout.mesh import MAX_SIMULATED_DEVICES, Device, cpu_devices
from spmdplan.layout.rules import ceil_div

_COMPILERS = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}
_GPU_TARGET = """
platform_name: "CUDA"
device_description_str: "{name}"
runtime_version {{ major: 13 }}  # without one, fp8 matmuls are widened
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {threads}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared_per_core}
  core_count: {cores} fpus_per_core: {fpus} clock_rate_ghz: {clock} l2_cache_size: {l2}
  device_memory_size: {memory} memory_bandwidth: {bandwidth}
  cuda_compute_capability {{ major: {major} minor: {minor} }}
}}
"""
# By architecture: cores, GHz and MiB of L2; and in a core, FPUs, threads and KiB of shared memory.
_GPUS = {
    "sm80": (108, 1.41, 40, 64, 2048, 164),
    "sm86": (80, 1.71, 6, 128, 1536, 100),
    "sm89": (142, 2.52, 96, 128, 1536, 100),
    "sm90": (132, 1.98, 50, 128, 2048, 228),
    "sm100": (148, 1.97, 126, 128, 2048, 228),
    "sm120": (170, 2.41, 96, 128, 1536, 100),
}


@dataclass(frozen=True)
class Target:
    devices: list[Device]
    stand_ins: tuple[str, ...] = ()
    has_cudnn: bool = True

    @property
    def compiler(self) -> str:
        return _COMPILERS[self.devices[0].platform]


def absent_target(cluster: Cluster) -> Target:
    """The cluster's own compiler if it is installed, and else the CPU's."""
    hardware = cluster.hardware
    extra = _COMPILERS[hardware.platform]
    if hardware.platform == "cpu":
        return _simulated(cluster)
    if not _is_installed(extra):
        remedy = f'in a clone, pip install ".[{extra}]" adds that'
        return _simulated(cluster, f"the CPU compiler for the {extra} one; {remedy}")
    if hardware.architecture is None:
        return _simulated(cluster, f"the CPU compiler, since the hardware file of {hardware.name} has no architecture")
    has_accelerator = any(map(glob.glob, ("/dev/nvidia*", "/dev/accel*", "/dev/vfio/[0-9]*")))
    if jax.config.jax_platforms is None and not has_accelerator:  # type: ignore[attr-defined]
        jax.config.update("jax_platforms", "cpu")  # or JAX would try to start the plugin's own backend, and fail
    return _tpu(cluster) if hardware.platform == "tpu" else _gpu(cluster)


def _is_installed(extra: str) -> bool:
    if extra == "tpu":
        return importlib.util.find_spec("libtpu") is not None
    return any("cuda" in point.name for point in entry_points(group="jax_plugins"))


def _simulated(cluster: Cluster, stand_in: str | None = None) -> Target:
    if cluster.devices > MAX_SIMULATED_DEVICES:
        reason = f", for {stand_in}" if stand_in else ""
        raise InputError(
            f"cluster.devices = {cluster.devices} is over the {MAX_SIMULATED_DEVICES} that can be simulated{reason}"
        )
    return Target(cpu_devices(cluster.devices), (stand_in,) if stand_in else ())


def _tpu(cluster: Cluster) -> Target:
    hardware = cluster.hardware
    shape = [2, 2, 1][: hardware.torus_dimensions]
    while math.prod(shape) * hardware.devices_per_chip < cluster.devices:
        shortest = [index for index, side in enumerate(shape) if side == min(shape)]
        shape[shortest[-1]] *= 2
    chips = math.prod(shape)
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu asks a cloud metadata server
    counted = chips * (2 if hardware.torus_dimensions == 3 else 1)  # these are named by their cores
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", f"{hardware.architecture}-{counted}")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    name = f"{hardware.architecture}:{'x'.join(map(str, shape))}"
    devices = topologies.get_topology_desc(name, "tpu").devices
    stand_ins = []
    if chips * hardware.devices_per_chip != cluster.devices:
        noun = "chips" if hardware.devices_per_chip == 1 else "devices"
        stand_ins.append(f"the first {cluster.devices} {noun} of a {name} slice")
    if cluster.devices > hardware.devices_per_node:
        stand_ins.append("one slice for several")
    return Target(list(devices[: cluster.devices]), tuple(stand_ins))


def _gpu(cluster: Cluster) -> Target:
    hardware = cluster.hardware
    if hardware.architecture not in _GPUS:
        raise InputError(f"{hardware.name}: architecture = {hardware.architecture!r} is not one of {', '.join(_GPUS)}")
    cores, clock, l2, fpus, threads, shared = _GPUS[hardware.architecture]
    major, minor = divmod(int(hardware.architecture.removeprefix("sm")), 10)
    config = _GPU_TARGET.format(
        name=hardware.architecture,
        major=major,
        minor=minor,
        threads=threads,
        cores=cores,
        fpus=fpus,
        clock=clock,
        l2=l2 * 2**20,
        shared=(shared - 1) * 2**10,
        shared_per_core=shared * 2**10,
        memory=int((hardware.memory_gib or 80) * GIB),
        bandwidth=int(hardware.memory_gb_per_second * 1e9),
    )
    in_node = min(cluster.devices, hardware.devices_per_node)
    topology = f"{ceil_div(cluster.devices, in_node)}x1x{in_node}"
    devices = topologies.get_topology_desc("", "cuda", target_config=config, topology=topology).devices
    return Target(list(devices[: cluster.devices]), has_cudnn=False)
