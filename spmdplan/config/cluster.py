"""From the `[cluster]` table to a cluster to plan for, and to the attached devices that it means."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import jax

from spmdplan.config.schema import DEVICE_KEYS, ClusterTable
from spmdplan.errors import InputError
from spmdplan.layout.cluster import (
    GIB,
    Cluster,
    Hardware,
    find_hardware,
    is_on_pcie,
    known_hardware,
    nearest_hardware,
    once_recognised,
    recognise,
)
from spmdplan.layout.host_memory import allowed_bytes
from spmdplan.layout.mesh import (
    MAX_SIMULATED_DEVICES,
    Device,
    chip_of,
    chosen_gpu_pool,
    cpu_devices,
    first_devices,
    gpu_memory_limits,
    nodes_of,
    request_cpu_devices,
)

_STAND_INS = {"gpu": "a100", "tpu": "tpu-v6e"}
_STAND_INS_BY_ARCHITECTURE = {
    "sm86": "a10g",
    "sm89": "l40s",
    "sm90": "h100",
    "sm100": "b200",
    "sm103": "b200",
    "sm120": "rtx-5090",
}


def resolve_cluster(table: ClusterTable) -> Cluster:
    """The cluster to plan for. No JAX backend starts if the table names both the device and the count."""
    hardware = named_hardware(table)
    if hardware is None or table.devices is None:
        devices = attached_devices(table)
        hardware, count = hardware or _hardware_of(_own(devices)), len(devices)
        if in_node := _node_size(devices):
            hardware = hardware.model_copy(update={"devices_per_node": in_node})
        hardware = _on_this_host(hardware, devices, named_hardware(table))
    else:
        count = table.devices
    changes = table.model_dump(include=set(DEVICE_KEYS), exclude_none=True)
    if hardware.platform == "gpu" and named_hardware(table) and (fraction := chosen_gpu_pool()):
        changes["pool_fraction"] = fraction
    return Cluster(hardware.model_copy(update=changes), count)


def attached_cluster(table: ClusterTable) -> tuple[Cluster, list[str]]:
    """The cluster to train on, whose nodes or slices are the attached ones, and a note on each difference.

    A smaller node in the table or in the user's own file stands: they may know of slow links that JAX does not report.
    """
    cluster, devices, notes = resolve_cluster(table), attached_devices(table), []
    hardware, named, kind = cluster.hardware, named_hardware(table), devices[0].device_kind
    is_ours = named in known_hardware().values()
    in_node, planned = _node_size(devices), min(cluster.devices, hardware.devices_per_node)
    if in_node and (in_node < planned or (in_node > planned and is_ours and not table.devices_per_node)):
        noun = "slices" if hardware.platform == "tpu" else "nodes"
        notes.append(
            f"the attached devices are in {noun} of {in_node}, not {planned}, so the plan must be for those; "
            f"`spmdplan plan` makes it with cluster.devices_per_node = {in_node}"
        )
        cluster = replace(cluster, hardware=hardware.model_copy(update={"devices_per_node": in_node}))
    if is_ours and hardware.platform != "cpu" and recognise(kind) != named:
        notes.append(
            f'the attached {kind} is priced as {hardware.name}, which is another card; use cluster.device = "auto"'
        )
    if table.host_memory_gib is None:
        cluster = replace(cluster, hardware=_on_this_host(cluster.hardware, devices, named))
    return cluster, notes


def _on_this_host(hardware: Hardware, devices: list[Device], named: Hardware | None) -> Hardware:
    """With a device's share of the memory that the job may use, unless the user's own file gives less.

    A GPU's neighbours may be other processes'.
    """
    if hardware.platform == "cpu":
        return hardware
    sharing = sum(device.process_index == jax.process_index() for device in devices)
    if hardware.platform == "gpu":
        sharing = max(sharing, min(len(devices), hardware.devices_per_host or hardware.devices_per_node))
    share: float = max(1, allowed_bytes() // GIB // sharing)
    if named and named.host_memory_gib and named not in known_hardware().values():
        share = min(share, named.host_memory_gib)
    return hardware.model_copy(update={"host_memory_gib": share})


def _node_size(devices: list[Device]) -> int | None:
    """If the devices span nodes or slices: the most that are sure to share one, wherever a group starts."""
    nodes = nodes_of(devices)
    return math.gcd(*map(len, nodes)) if devices[0].platform != "cpu" and len(nodes) > 1 else None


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
    with gpu_memory_limits((hardware or known_hardware()[_STAND_INS["gpu"]]).pool_fraction):
        visible = jax.devices()
    platform, kind = visible[0].platform, visible[0].device_kind
    if hardware is None and platform == "cpu" and table.simulated_devices:
        visible = cpu_devices(table.simulated_devices)
    if hardware is not None:
        is_ours = hardware in known_hardware().values()
        own_kind = _own(visible).device_kind
        is_alike = hardware in (nearest_hardware(own_kind), once_recognised(own_kind))
        if hardware.platform != platform or (is_ours and not is_alike):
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
    """The hardware whose prices a device takes if it has no file of its own: the nearest by name, or of its age."""
    name = _STAND_INS_BY_ARCHITECTURE.get(chip_of(device).architecture or "", _STAND_INS.get(device.platform, "a100"))
    return nearest_hardware(device.device_kind) or known_hardware()[name]


def _hardware_of(device: Device) -> Hardware:
    kind = device.device_kind
    hardware = known_hardware()["cpu"] if device.platform == "cpu" else recognise(kind) or _borrowed(device)
    if pool_bytes := (device.memory_stats() or {}).get("bytes_limit"):
        hardware = hardware.model_copy(update={"memory_gib": pool_bytes / GIB / hardware.pool_fraction})
    before = once_recognised(kind)
    earlier_name = before.name if before else f"{kind}, priced as {_STAND_INS.get(device.platform, 'a100')}"
    return hardware if earlier_name == hardware.name else hardware.once_named(earlier_name)


def _borrowed(device: Device) -> Hardware:
    """An accelerator that has no hardware file borrows another's, and the plan's heading says so."""
    stand_in, chip = stand_in_for(device), chip_of(device)
    changes: dict[str, Any] = {
        "name": f"{device.device_kind}, priced as {stand_in.name}",
        "fused_attention": chip.platform == device.platform,
        "unchecked": tuple(dict.fromkeys(("half_tflops", "memory_gb_per_second", *stand_in.unchecked))),
    }
    if device.platform == "tpu":
        changes["compiler_options"] = {}  # they suit one generation
    else:
        changes["architecture"] = chip.architecture  # which decides the heads that cuDNN takes
    if is_on_pcie(device.device_kind) and not stand_in.pcie:
        card = known_hardware()["l40s" if stand_in.architecture == "sm80" else "h100-pcie"]  # PCIe 4, or 5
        changes |= card.model_dump(include={"pcie", "link_gb_per_second", "link_efficiency"})
        changes["name"] += " on PCIe"
    return stand_in.model_copy(update=changes)
