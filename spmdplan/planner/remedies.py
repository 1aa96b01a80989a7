"""When nothing fits: the changes that would make it."""

import contextlib

from spmdplan.config.schema import Pins
from spmdplan.errors import InputError
from spmdplan.layout.cluster import GIB, Cluster
from spmdplan.layout.rules import MESH_AXES
from spmdplan.planner.pricing import Price, Pricer
from spmdplan.planner.search import Search
from spmdplan.planner.space import Space

_MOST_DOUBLINGS = 10


def remedies(pricer: Pricer, pins: Pins, nearest: Price) -> list[str]:
    """Each is checked by finding a strategy that fits under it."""
    cluster, memory = pricer.cluster, nearest.memory_bytes
    pinned = [key for key, value in pins if value is not None and key != "rules"]
    found = [f"free parallel.{key}" for key in pinned if _fits(pricer, _freed(pins, [key]))]
    if not found and len(pinned) > 1 and _fits(pricer, _freed(pins, pinned)):
        found.append("free the pins in [parallel]")

    if cluster.hardware.memory_gib is not None:  # else more devices only share the same host
        held = [axis for axis in MESH_AXES if axis in pinned]
        freed = f", with {', '.join(held)} free" if held else ""
        # With the state split perfectly and nothing else in memory, it would take this many.
        least = sum(pricer.whole_state_bytes.values()) / memory["capacity"]
        for devices in (cluster.devices << doublings for doublings in range(1, _MOST_DOUBLINGS + 1)):
            if devices >= least and _fits(
                Pricer(pricer.graph, Cluster(cluster.hardware, devices), pins.rules), _freed(pins, held)
            ):
                found.append(f"use cluster.devices = {devices}{freed}")
                break
    needed = memory["peak"] / (1 - memory["reserve"] / memory["capacity"]) / cluster.hardware.pool_fraction
    return [*found, f"use devices with {needed * 1.005 / GIB:.3g} GiB of memory".replace("e+0", "e")]


def _freed(pins: Pins, keys: list[str]) -> Pins:
    return pins.model_copy(update=dict.fromkeys(keys))


def _fits(pricer: Pricer, pins: Pins) -> bool:
    with contextlib.suppress(InputError):
        return Search(pricer, Space(pricer.graph, pricer.cluster.devices, pins)).anything_fits()
    return False
