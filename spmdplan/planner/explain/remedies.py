"""When nothing fits: the changes that would make it."""

import bisect
import contextlib
import math
from dataclasses import replace
from typing import get_args

from spmdplan.config.schema import Pins
from spmdplan.errors import InputError
from spmdplan.layout.axes import BATCH, LENGTH
from spmdplan.layout.cluster import GIB
from spmdplan.layout.rules import ceil_div, divisors
from spmdplan.layout.strategy import Offload
from spmdplan.planner.cost.pricing import Price, Pricer
from spmdplan.planner.search.limits import NO_LIMITS, Limits
from spmdplan.planner.search.ranking import Search
from spmdplan.planner.search.savings import is_pinned_whole, may_offload, may_offload_state
from spmdplan.planner.search.space import LeanSpace, may_redraw

_MOST_DOUBLINGS = 10
_MOST_TRIES, _MOST_BETWEEN, _MOST_COUNTS = 12, 4, 24  # each is a search
_ENDLESS_GIB = 10**9
_SHORTEST = 128  # a shorter row is no remedy that anyone would take


def remedies(pricer: Pricer, pins: Pins, nearest: Price, limits: Limits = NO_LIMITS) -> list[str]:
    """Each is checked by finding a strategy that fits under it."""
    cluster, memory = pricer.cluster, nearest.memory_bytes
    pinned, offloading = [key for key, value in pins if value is not None and key != "rules"], []
    if not pins.offload and may_offload(cluster, limits) and is_pinned_whole(pins, cluster.devices):
        options = (pins.model_copy(update={"offload": offload}) for offload in get_args(Offload)[1:])
        offloading = [f'set parallel.offload = "{own.offload}"' for own in options if _fits(pricer, own, limits)][:1]
        pins = pins.model_copy(update={"offload": "none"})
    found = [f"free parallel.{key}" for key in pinned if _fits(pricer, _freed(pins, [key]), limits)]
    if not found and len(pinned) > 1 and _fits(pricer, _freed(pins, pinned), limits):
        found.append("free the pins in [parallel]")
    found += offloading
    if obstacle := _obstacle_to_microbatches(pricer, pins, limits):
        count, reason = obstacle
        found.insert(0, f"pin parallel.microbatches = {count}, which may change the result ({reason})")
        found.append(f"change the loss so that it allows more microbatches ({reason}; see docs/your-model.md)")

    if cluster.hardware.memory_gib is not None:  # else more devices only share the same host
        held = list(pins.sizes)
        freed = f", with {', '.join(held)} free" if held else ""
        # With the state split perfectly and nothing else in memory, it would take this many.
        least = pricer.least_state_bytes(may_offload_state(cluster, pins, limits)) / memory["capacity"]
        if devices := _least_devices(pricer, _freed(pins, held), limits, least):
            found.append(f"use cluster.devices = {devices}{freed}")
    if length := _shorter_length(pricer, pins, limits):
        found.append(f"use data.seq_len = {length}")
    if needed := _larger_host(pricer, pins, limits):
        found.append(f"use hosts with cluster.host_memory_gib = {math.ceil(needed / GIB)} for each device")
    if needed and nearest.host_excess:
        return found
    usable = pricer.room_bytes / memory["capacity"] * cluster.hardware.pool_fraction
    gib = (memory["peak"] + limits.headroom_bytes(nearest)) / usable * 1.005 / GIB
    hosts = f", and cluster.host_memory_gib = {math.ceil(nearest.host_needed / GIB)}" if nearest.host_excess else ""
    return [*found, f"use devices with {gib:.3g} GiB of memory{hosts}".replace("e+0", "e")]


def _larger_host(pricer: Pricer, pins: Pins, limits: Limits) -> int | None:
    """The bytes of a host's memory with which something fits. Activations may take many, so they come last."""
    cluster = pricer.cluster
    if pins.offload == "none" or not may_offload(cluster, limits):
        return None
    roomy = replace(cluster, hardware=cluster.hardware.model_copy(update={"host_memory_gib": _ENDLESS_GIB}))
    pricer = Pricer(pricer.graph, roomy, pins.rules)
    if (price := _fitting(pricer, pins, limits)) and not pins.offload:
        price = _fitting(pricer, pins.model_copy(update={"offload": "optimizer"}), limits) or price
    return price.host_needed if price else None


def _obstacle_to_microbatches(pricer: Pricer, pins: Pins, limits: Limits) -> tuple[int, str] | None:
    """The fewest microbatches that would fit, and why the batch is not cut so. A pinned count is always priced."""
    graph = pricer.graph
    cuts = graph.redrawing_cuts if may_redraw(graph, pins) else graph.cuts
    if pins.microbatches or not (limit := cuts.limit(BATCH)):
        return None
    finer = [count for count in divisors(graph.objective.rows) if count > limit.most_parts]
    tries = finer[:: ceil_div(len(finer), _MOST_COUNTS) or 1]
    fitting = (count for count in tries if _fits(pricer, pins.model_copy(update={"microbatches": count}), limits))
    return (count, limit.reason) if (count := next(fitting, 0)) else None


def _least_devices(pricer: Pricer, pins: Pins, limits: Limits, least: float) -> int | None:
    """In whole nodes once there is more than one. It tries steps of a half and a third, then the nodes between."""
    cluster, node = pricer.cluster, pricer.cluster.hardware.devices_per_node

    def fits(devices: int) -> bool:
        return devices >= least and _fits(pricer.with_devices(devices), pins, limits)

    starts = cluster.devices, node, 2 ** (cluster.devices.bit_length() - 1)
    counts = {start * factor * 2**n // 2 for start in starts for n in range(_MOST_DOUBLINGS) for factor in (2, 3)}
    failed = cluster.devices
    whole = sorted(count for count in counts if count > failed and (count <= node or count % node == 0))
    failed = max([failed, *(count for count in whole if count < least)])
    for count in [count for count in whole if count > failed][:_MOST_TRIES]:
        if fits(count):
            between = range(failed // node * node + node, count, node)
            return next(filter(fits, between if len(between) <= _MOST_BETWEEN else ()), count)
        failed = count
    return None


def _shorter_length(pricer: Pricer, pins: Pins, limits: Limits) -> int | None:
    """The longest half, quarter and so on of the rows that fits. Each is traced, so it is found by bisection."""
    graph, cluster = pricer.graph, pricer.cluster
    least = pricer.least_state_bytes(may_offload_state(cluster, pins, limits))
    if least > cluster.devices * pricer.room_bytes or not graph.lengths:
        return None
    lengths = [length for n in range(1, _MOST_DOUBLINGS) if (length := graph.lengths[0] >> n) >= _SHORTEST]

    def fits(length: int) -> bool:
        shorter = graph.resized(lambda name, size: length if name == LENGTH else size)
        return shorter is not None and _fits(Pricer(shorter, cluster, pins.rules), pins, limits.for_length(length))

    at = bisect.bisect_left(lengths, True, key=fits)
    return lengths[at] if at < len(lengths) else None


def _freed(pins: Pins, keys: list[str]) -> Pins:
    return pins.model_copy(update=dict.fromkeys(keys))


def _fits(pricer: Pricer, pins: Pins, limits: Limits) -> bool:
    return _fitting(pricer, pins, limits) is not None


def _fitting(pricer: Pricer, pins: Pins, limits: Limits) -> Price | None:
    with contextlib.suppress(InputError):
        while True:
            space = LeanSpace(pricer.graph, pricer.cluster, pins, may_redraw(pricer.graph, pins), limits)
            price = Search(pricer, space).any_that_fits()
            if not price or pricer.try_cut(price.strategy, space.cuts):
                return price
    return None
