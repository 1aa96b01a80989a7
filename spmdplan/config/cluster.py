"""From the `[cluster]` table to a cluster to plan for, and to the attached devices that it means."""

import contextlib
from typing import Any

import jax

from spmdplan.config.schema import ClusterTable
from spmdplan.errors import InputError
from spmdplan.layout.cluster import GIB, Cluster, Hardware, find_hardware, known_hardware, recognise
from spmdplan.layout.mesh import (
    MAX_SIMULATED_DEVICES,
    Device,
    chip_of,
    chosen_gpu_pool,
    cpu_devices,
    first_devices,
    gpu_pool,
    nodes_of,
    request_cpu_devices,
)

_STAND_INS = {"gpu": "a100", "tpu": "tpu-v6e"}


def resolve_cluster(table: ClusterTable) -> Cluster:
    """The cluster to plan for. No JAX backend starts if the table names both the device and the count."""
    hardware = named_hardware(table)
    if hardware is None or table.devices is None:
        devices = attached_devices(table)
        hardware, count = hardware or _hardware_of(_own(devices)), len(devices)
        if hardware.platform != "cpu" and len(nodes := nodes_of(devices)) > 1:
            hardware = hardware.model_copy(update={"devices_per_node": len(nodes[0])})
    else:
        count = table.devices
    changes = table.model_dump(include={"devices_per_node", "network_gbit", "memory_gib"}, exclude_none=True)
    if hardware.platform == "gpu" and named_hardware(table) and (fraction := chosen_gpu_pool()):
        changes["pool_fraction"] = fraction
    return Cluster(hardware.model_copy(update=changes), count)


def attached_devices(table: ClusterTable) -> list[Device]:
    """The devices to run on. Refuses hardware that is not attached."""
    hardware = named_hardware(table)
    if hardware is not None and hardware.platform == "cpu":
        if table.devices is not None and table.devices > MAX_SIMULATED_DEVICES:
            raise InputError(
                f"cluster.devices = {table.devices} is too many to simulate; use at most {MAX_SIMULATED_DEVICES}"
            )
        return cpu_devices(table.devices) if table.devices else jax.devices("cpu")

    if hardware is None and table.simulated_devices:
        request_cpu_devices(table.simulated_devices)
    with gpu_pool((hardware or known_hardware()[_STAND_INS["gpu"]]).pool_fraction):
        visible = jax.devices()
    platform, kind = visible[0].platform, visible[0].device_kind
    if hardware is None and platform == "cpu" and table.simulated_devices:
        visible = cpu_devices(table.simulated_devices)
    if hardware is not None:
        is_ours = hardware in known_hardware().values()
        if hardware.platform != platform or (is_ours and _hardware_of(_own(visible)).name != hardware.name):
            advice = 'to run here, use "auto" or "cpu"; to plan for it, give cluster.devices'
            raise InputError(
                f"cluster.device = {table.device!r} is not attached (this has {len(visible)} x {kind}); {advice}"
            )
    if table.devices is not None and table.devices > len(visible):
        simulated = ', or set cluster.device = "cpu" to simulate them' if platform == "cpu" else ""
        raise InputError(f"cluster.devices = {table.devices} is more than are visible; use {len(visible)}{simulated}")
    return first_devices(visible, table.devices)


def trial_cluster(table: ClusterTable, wanted: int) -> ClusterTable:
    """Up to `wanted` devices on which a layout can be tried: those attached, or else simulated ones."""
    hardware = named_hardware(table)
    request_cpu_devices(wanted)
    if hardware is None or hardware.platform != "cpu":
        with contextlib.suppress(InputError):
            devices = attached_devices(table)
            if devices[0].platform != "cpu":
                return ClusterTable(device=table.device, devices=min(wanted, len(devices)))
    return ClusterTable(device="cpu", devices=min(wanted, len(jax.devices("cpu"))))


def available_cluster(table: ClusterTable) -> ClusterTable:
    """This cluster if it is attached, and otherwise whatever is."""
    try:
        attached_devices(table)
    except InputError:
        return ClusterTable()
    return table


def _own(devices: list[Device]) -> Device:
    """One of this process's devices, since only those report their memory."""
    return next(device for device in devices if device.process_index == jax.process_index())


def named_hardware(table: ClusterTable) -> Hardware | None:
    return None if table.device.strip().lower() == "auto" else find_hardware(table.device)


def stand_in_for(device: Device) -> Hardware:
    """The hardware whose prices a device takes if it has no file of its own."""
    return known_hardware()[_STAND_INS.get(device.platform, "a100")]


def _hardware_of(device: Device) -> Hardware:
    """An accelerator that has no hardware file borrows another's, and the plan's heading says so."""
    hardware = known_hardware()["cpu"] if device.platform == "cpu" else recognise(device.device_kind)
    if hardware is None:
        stand_in = stand_in_for(device)
        name, chip = f"{device.device_kind}, priced as {stand_in.name}", chip_of(device)
        changes: dict[str, Any] = {"name": name, "fused_attention": chip.platform == device.platform}
        if device.platform == "tpu":
            changes["compiler_options"] = {}  # they suit one generation
        else:
            changes["architecture"] = chip.architecture  # which decides the heads that cuDNN takes
        hardware = stand_in.model_copy(update=changes)
    if pool_bytes := (device.memory_stats() or {}).get("bytes_limit"):
        hardware = hardware.model_copy(update={"memory_gib": pool_bytes / GIB / hardware.pool_fraction})
    return hardware
