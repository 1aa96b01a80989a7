"""Times that no layout on a number of devices can beat. They need no search, so thousands of counts can be asked."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

from spmdplan.config.schema import Pins
from spmdplan.layout.axes import ROW_AXES, SHARING_AXES
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.rules import ceil_div, divisors
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost.collectives import ROW_PARTS
from spmdplan.planner.cost.pricing import Pricer
from spmdplan.planner.cost.segments import SegmentPrice
from spmdplan.planner.cost.timing import Links, by_weaving, seconds_by_axis

WIDEST_TP = 64  # a count that can be made up only with a wider one is not one that the batch allows
_SLACK = 1 - 1e-9  # so that rounding cannot lift a bound above the price that it bounds

_Probes = list[list[SegmentPrice]]  # without sequence parallelism and with it: a layer of each stack


class LeastStep:
    """Each bound is tighter than the one before, and takes longer. None counts the traffic of weights or gradients."""

    def __init__(self, pricer: Pricer, pins: Pins, may_offload: bool) -> None:
        graph, hardware = pricer.graph, pricer.cluster.hardware
        self._pricer, self._pins, self._batch = pricer, pins, graph.objective.rows
        self._depths = [stack.layers for stack in graph.objective.stacks]
        rate = pricer.peak_flops * max(hardware.matmul_efficiency, hardware.attention_efficiency)
        self._work_seconds = pricer.model_flops / (rate * (max(1, hardware.fp8_speedup) if graph.scaled else 1))
        self._exit_seconds = pricer.segment(graph.exit, Strategy()).model_flops / rate
        self._least_to_hold = pricer.least_state_bytes(may_offload) / pricer.room_bytes
        self._probes, self._row_splits = cache(self._probe), cache(self._splits_of_rows)

    def fewest(self, seconds: float) -> float:
        """No fewer devices do the step's arithmetic in this time, and hold its state."""
        return max(self._work_seconds / seconds, self._least_to_hold) * _SLACK

    def compute_seconds(self, devices: int) -> float:
        """With the padding and bubbles of tp and pp. It is infinite if no mesh is allowed or holds the state."""
        best = math.inf
        for tp, pp, others in self._model_splits(devices) if devices >= self.fewest(math.inf) else ():
            for _, microbatches in self._row_splits(others)[:1]:
                best = min(best, self._compute_seconds(tp, pp, microbatches) / others)
        return max(best + self._exit_seconds / devices, self._work_seconds / devices) * _SLACK

    def may_take(self, devices: int, seconds: float) -> bool:
        """Whether some mesh is this fast, once the layers also wait for their activations' collectives."""
        allowed, cluster = (
            seconds / _SLACK - self._exit_seconds / devices,
            Cluster(self._pricer.cluster.hardware, devices),
        )

        @cache
        def layer_seconds(tp: int, cp: int, ep: int) -> list[float]:
            # These three axes are the innermost in every order of the mesh.
            links = Links(
                cluster, Strategy.of(tp=tp, cp=cp, ep=ep, **{SHARING_AXES[0]: devices // (tp * cp * ep)}).sizes
            )
            return [min(_with_waits(price, cluster, links) for price in own) for own in zip(*self._probes(tp, cp, ep))]

        return any(
            self._stacks_seconds(layer_seconds(tp, others // ways, ep), pp, microbatches) / ways <= allowed
            for tp, pp, others in self._model_splits(devices)
            for ways, microbatches in self._row_splits(others)
            if self._compute_seconds(tp, pp, microbatches) / others <= allowed
            for ep in self._expert_splits(ways)
        )

    def _compute_seconds(self, tp: int, pp: int, microbatches: int) -> float:
        least = [min(price.seconds for price in own) for own in zip(*self._probes(tp, 1, 1))]
        return self._stacks_seconds(least, pp, microbatches)

    def _stacks_seconds(self, layer_seconds: Sequence[float], pp: int, microbatches: int) -> float:
        """Interleaving needs microbatches in multiples of pp, and at best leaves a bubble one layer deep."""
        total = 0.0
        for layers, seconds in zip(self._depths, layer_seconds):
            on_a_stage = ceil_div(layers, pp)
            total += seconds * (on_a_stage + (pp - 1) * (on_a_stage if microbatches % pp else 1) / microbatches)
        return total

    def _model_splits(self, devices: int) -> Iterator[tuple[int, int, int]]:
        """tp, pp, and the devices that they leave."""
        pins, factors, deepest = self._pins, divisors(devices), max(self._depths, default=1)
        stage_counts = [pins.pp] if pins.pp else [size for size in factors if size <= deepest]
        for tp in [pins.tp] if pins.tp else [size for size in factors if size <= WIDEST_TP]:
            yield from ((tp, pp, devices // (tp * pp)) for pp in stage_counts if devices % (tp * pp) == 0)

    def _splits_of_rows(self, devices: int) -> list[tuple[int, int]]:
        """How many of these may split rows while cp has the rest, fewest first, each with the most microbatches."""
        pins, graph, splits = self._pins, self._pricer.graph, []
        pinned = math.prod(pins.sizes.get(axis, 1) for axis in ROW_AXES)
        is_free = any(axis not in pins.sizes for axis in graph.usable(ROW_AXES))
        for ways in divisors(math.gcd(devices, self._batch)):
            cp, rows = devices // ways, self._batch // ways
            keeps_pins = (ways % pinned == 0 if is_free else ways == pinned) and pins.cp in (None, cp)
            if keeps_pins and rows % (pins.microbatches or 1) == 0 and all(n % cp == 0 for n in graph.lengths):
                splits.append((ways, pins.microbatches or rows))
        return splits

    def _expert_splits(self, ways: int) -> list[int]:
        graph, pinned = self._pricer.graph, self._pins.ep
        most = 1 if graph.ep_refusal else max(graph.experts.counts, default=1)
        return [pinned] if pinned and not graph.ep_refusal else [size for size in divisors(ways) if size <= most]

    def _probe(self, tp: int, cp: int, ep: int) -> _Probes:
        """On the whole batch at once. No smaller part of it costs less for each token."""
        pricer, pins = self._pricer, self._pins
        may_split = tp > 1 and (pricer.graph.may_split_sequence or pins.sequence_parallel)
        return [
            [
                pricer.segment(layer, Strategy.of(tp=tp, cp=cp, ep=ep, sequence_parallel=split), parts=1)
                for layer in pricer.graph.layers(pins.remat if pins.remat and pins.remat_layers is None else "none")
            ]
            for split in ([False, True] if may_split else [False])
        ]


def _with_waits(price: SegmentPrice, cluster: Cluster, links: Links) -> float:
    own = (collective for collective in price.collectives if ROW_PARTS not in collective.axes)
    return price.seconds + sum(seconds_by_axis(links, by_weaving(cluster, own)[0]).values())
