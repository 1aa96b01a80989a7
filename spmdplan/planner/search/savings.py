"""The choices that trade time for memory: the remat policy, how many layers follow it, and what is offloaded."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

from spmdplan.config.schema import Pins
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.remat_layers import layer_counts
from spmdplan.layout.strategy import ACTIVATION_OFFLOADS, STATE_OFFLOADS, Offload, Remat, Strategy
from spmdplan.planner.cost.pricing import Price, Pricer
from spmdplan.planner.search.limits import NO_LIMITS, Limits


class Saving(NamedTuple):
    remat: Remat
    offload: Offload
    layers: int | None  # that follow it; None for all
    is_fitted: bool  # if so, only as many follow it as must

    def applied_to(self, strategy: Strategy) -> Strategy:
        return replace(strategy, remat=self.remat, remat_layers=self.layers, offload=self.offload)

    def price(self, pricer: Pricer, strategy: Strategy) -> Price:
        """A fitted one takes the fewest layers that make room. It takes all if none need to, or if even all do not."""
        strategy = self.applied_to(strategy)

        def has_room(layers: int) -> bool:
            return pricer.peak_bytes(replace(strategy, remat_layers=layers)) <= pricer.room_bytes

        if self.is_fitted and not has_room(0):
            counts = layer_counts(strategy, pricer.graph.objective.stacks)[:-1]
            if counts and has_room(counts[-1]):
                strategy = replace(strategy, remat_layers=counts[bisect.bisect(counts, False, key=has_room)])
        return pricer.price(strategy)


def savings_for(graph: Graph, cluster: Cluster, pins: Pins, limits: Limits) -> list[Saving]:
    """All that the pins allow. The first is the fastest, and the last takes the least memory."""
    remats: Sequence[Remat] = [pins.remat] if pins.remat else get_args(Remat) if graph.stream else ["none"]
    takes_all = pins.remat or pins.offload in ACTIVATION_OFFLOADS or not limits.remats_by_layer
    savings = []
    for offload, remat in itertools.product(offloads_for(graph, cluster, pins, limits), remats):
        saves_by_layer = remat != "none" or offload in ACTIVATION_OFFLOADS
        is_fitted = saves_by_layer and not takes_all and pins.remat_layers is None
        savings.append(Saving(remat, offload, pins.remat_layers, is_fitted))
    return savings


def offloads_for(graph: Graph, cluster: Cluster, pins: Pins, limits: Limits) -> list[Offload]:
    if pins.offload:
        return [pins.offload]
    if not may_offload(cluster, limits) or is_pinned_whole(pins, cluster.devices):
        return ["none"]
    return list(get_args(Offload)) if graph.stream else ["none", "optimizer"]


def may_offload(cluster: Cluster, limits: Limits) -> bool:
    """A CPU's devices have no memory but the host's."""
    return limits.offloads and cluster.host_capacity_bytes is not None and cluster.hardware.platform != "cpu"


def may_offload_state(cluster: Cluster, pins: Pins, limits: Limits = NO_LIMITS) -> bool:
    """On any number of such devices."""
    return pins.offload in STATE_OFFLOADS if pins.offload else may_offload(cluster, limits)


def is_pinned_whole(pins: Pins, devices: int) -> bool:
    """Such a layout is run as it is written, with no offload unless it asks for one."""
    others = pins.zero, pins.sequence_parallel, pins.microbatches, pins.remat
    return Strategy.of(**pins.sizes).devices == devices and None not in others
