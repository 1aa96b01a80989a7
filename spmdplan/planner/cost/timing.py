"""How long one kernel or one collective takes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from spmdplan.layout.axes import MESH_AXES, Axes
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.rules import AxisSizes, ways
from spmdplan.planner.cost.collectives import Collective

_PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1}  # of the whole buffer round a ring


def memory_seconds(cluster: Cluster, moved_bytes: float) -> float:
    return moved_bytes * cluster.sharing / (cluster.hardware.memory_gb_per_second * 1e9)


def host_seconds(cluster: Cluster, moved_bytes: float) -> float:
    """Between a device and its host's memory, either way."""
    return moved_bytes * cluster.sharing / (cluster.hardware.host_gb_per_second * 1e9)


def launch_seconds(cluster: Cluster) -> float:
    return cluster.hardware.launch_microseconds * 1e-6 * cluster.sharing


def peak_flops(cluster: Cluster, itemsize: int) -> float:
    hardware = cluster.hardware
    speedup = hardware.fp8_speedup if itemsize == 1 and hardware.has_fp8 else 1
    return speedup * (hardware.half_tflops if itemsize <= 2 else hardware.float32_tflops) * 1e12 / cluster.sharing


def matmul_seconds(cluster: Cluster, itemsize: int, count: Any, m: Any, n: Any, k: Any) -> Any:
    """Each side pays for a ramp as well as for its size, so small and thin matmuls run far below the peak.

    The sides are numbers, or arrays of them.
    """
    ramp = cluster.hardware.matmul_ramp
    flops = 2 * count * m * n * k * (1 + ramp / m + ramp / n + ramp / k)
    return flops / (peak_flops(cluster, itemsize) * cluster.hardware.matmul_efficiency)


def attention_seconds(cluster: Cluster, itemsize: int, flops: float) -> float:
    return flops / (peak_flops(cluster, itemsize) * cluster.hardware.attention_efficiency)


class Links:
    """The cluster's two levels, as the groups of one mesh meet them: the node or slice, and the network."""

    def __init__(self, cluster: Cluster, sizes: AxisSizes, order: Axes = MESH_AXES) -> None:
        self._cluster, self._sizes, self.order = cluster, sizes, order
        self._rates: dict[tuple[str, Axes], tuple[float, float]] = {}
        self.in_node = self._members_in_node()  # of a group along each axis

    @cached_property
    def crossing(self) -> Axes:
        """The axes that cross the network."""
        return tuple(axis for axis in self.order if self.in_node[axis] < self._sizes[axis])

    @cached_property
    def paired(self) -> Axes:
        """The axis whose groups are the pairs of neighbours that have a link of their own, if there is one."""
        innermost = [axis for axis in self.order if self._sizes[axis] > 1][-1:]
        has_pairs = self._cluster.hardware.pair_gb_per_second is not None
        return tuple(axis for axis in innermost if has_pairs and self._sizes[axis] == self.in_node[axis] == 2)

    @cached_property
    def merged_bytes(self) -> float:
        """The compiler merges like collectives on weights or gradients into one call, up to this size."""
        limit = self._cluster.hardware.compiler_options.get("xla_gpu_all_gather_combine_threshold_bytes")
        return limit if isinstance(limit, int) else math.inf

    def seconds(self, kind: str, axes: Axes, size_bytes: float, calls: float = 1) -> float:
        """For `calls` collectives that together carry `size_bytes`."""
        if (kind, axes) not in self._rates:
            self._rates[kind, axes] = self._rate(kind, axes)
        latency, seconds_per_byte = self._rates[kind, axes]
        return calls * latency + size_bytes * seconds_per_byte

    def _members_in_node(self) -> dict[str, int]:
        node = self._cluster.hardware.devices_per_node
        members, stride = {}, 1
        for axis in reversed(self.order):
            size = self._sizes[axis]
            inside = self._cluster.devices <= node or node % (stride * size) == 0
            # A group that does not tile the node straddles two somewhere, and all wait for that one.
            members[axis] = size if inside else max(1, min(size - 1, node // stride))
            stride *= size
        return members

    def _rate(self, kind: str, axes: Axes) -> tuple[float, float]:
        hardware, sharing = self._cluster.hardware, self._cluster.sharing
        members, near = ways(axes, self._sizes), ways(axes, self.in_node)
        nodes = math.ceil(members / near)
        link = hardware.link_gb_per_second * 1e9 * hardware.link_efficiency / sharing
        network = hardware.network_gbit * 1e9 / 8 * hardware.network_efficiency
        is_pair = near == 2 and any(axis in self.paired for axis in axes)
        if hardware.pcie:  # a card's traffic to the network goes through the same slot
            network = min(network, link)
        if is_pair and hardware.pair_gb_per_second:
            link = hardware.pair_gb_per_second * 1e9
        hops = near - 1.0
        if hardware.torus_dimensions and near > 1 and kind != "collective-permute":
            chips = min(self._cluster.devices, hardware.devices_per_node)
            spanned = max(1.0, hardware.torus_dimensions * math.log(near) / math.log(chips))
            wraps = chips % (hardware.torus_wrap_chips * hardware.devices_per_chip) == 0
            fills_ring = wraps and near**hardware.torus_dimensions >= chips
            link *= spanned * (2 if fills_ring else 1)
            hops = spanned * (near ** (1 / spanned) - 1)

        if kind == "collective-permute":
            hops, far_hops, per_byte = 1, float(nodes > 1), 1 / (network if nodes > 1 else link)
        elif kind == "all-to-all":
            far_hops = float(nodes > 1)
            # With no NVSwitch, all that one half of a node sends to the other shares a single link.
            sent = max(near - 1, near**2 // 4) if hardware.pcie else near - 1
            per_byte = max(sent / members / link, (members - near) / members / network)
        else:  # A group has the network links of all its members in a node.
            passes = _PASSES[kind]
            hops, far_hops = passes * hops, passes * math.log2(nodes)
            if hardware.platform == "gpu" and passes == 1 and near > 1:  # NCCL has no tree for these, only one ring
                hops, far_hops = nodes * hops, nodes - 1
            per_byte = passes * max((near - 1) / near / link, (nodes - 1) / nodes / (near * network))
        microseconds = hops * hardware.link_hop_microseconds + far_hops * hardware.network_hop_microseconds
        return (hardware.collective_microseconds * sharing + microseconds) * 1e-6, per_byte


class BestLinks(Links):
    """A bound on several orders of one mesh: each collective has the order that suits it best."""

    def __init__(self, options: Sequence[Links]) -> None:
        self._options, self._rates, self.order = options, {}, ()

    def _rate(self, kind: str, axes: Axes) -> tuple[float, float]:
        latencies, costs = zip(*(links._rate(kind, axes) for links in self._options))
        return min(latencies), min(costs)


def by_weaving(cluster: Cluster, collectives: Iterable[Collective]) -> tuple[list[Collective], list[Collective]]:
    """Of those on activations: the ones that are waited for, and the ones that may hide.

    A TPU's compiler runs a gather or a scatter over tp as a ring, and works on each piece as the next is sent.
    """
    waited, woven = list[Collective](), list[Collective]()
    for own in collectives:
        is_ring = own.axes == ("tp",) and own.kind in ("all-gather", "reduce-scatter")
        (woven if is_ring and cluster.hardware.weaves_collectives else waited).append(own)
    return waited, woven


def seconds_by_axis(links: Links, collectives: Iterable[Collective], merged: float = 0) -> dict[str, float]:
    """A group's time is shared among its axes. Like collectives of fewer bytes than `merged` share a call."""
    totals: dict[tuple[str, Axes, bool], list[int]] = {}
    for kind, axes, _, size, count, _ in collectives:
        total = totals.setdefault((kind, axes, size < merged), [0, 0])
        total[0] += size * count
        total[1] = max(total[1], count) if size < merged else total[1] + count
    seconds: dict[str, float] = defaultdict(float)
    for (kind, axes, _), (size, calls) in totals.items():
        for axis in axes:
            seconds[axis] += links.seconds(kind, axes, size, calls) / len(axes)
    return seconds
