"""Every strategy that keeps the pins and the limits, and the reason when there is none."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from spmdplan.config.schema import Pins
from spmdplan.errors import InputError
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import (
    BATCH,
    COPY_AXES,
    EXPERT_AXES,
    GATHER_AXES,
    LAYERS,
    LENGTH,
    MESH_AXES,
    ROW_AXES,
    SHARING_AXES,
    axes_that_split,
)
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.remat_layers import stage_layers
from spmdplan.layout.rules import ceil_div, divisors, ways
from spmdplan.layout.strategy import MAX_VIRTUAL_STAGES, Offload, Strategy
from spmdplan.planner.search.limits import NO_LIMITS, Limits
from spmdplan.planner.search.pins import checked_pins, multiples_near
from spmdplan.planner.search.savings import Saving, savings_for

_MOST_CHUNK_COUNTS = 16  # which a stage of up to 72 layers stays within


class Sharing(NamedTuple):
    """Which axes split the rows, and the ZeRO stage."""

    sizes: dict[str, int]  # of the whole mesh
    zero: int

    def applied_to(self, strategy: Strategy) -> Strategy:
        return replace(strategy, sizes=self.sizes, zero=self.zero)


class Space:
    def __init__(
        self, graph: Graph, cluster: Cluster, pins: Pins, may_redraw: bool = False, limits: Limits = NO_LIMITS
    ) -> None:
        """With `may_redraw`, microbatches may each draw their own random numbers."""
        self._graph, self._devices = graph, cluster.devices
        self.cuts = graph.redrawing_cuts if may_redraw else graph.cuts
        self._rows, self._depths = graph.objective.rows, [stack.layers for stack in graph.objective.stacks]
        self._lengths = graph.lengths
        self._batchings: dict[tuple[int, int], dict[int, Sequence[int]]] = {}
        self._sharings: dict[tuple[object, ...], list[Sharing]] = {}
        self._refusals: dict[object, list[tuple[Strategy, str]]] = defaultdict(list)  # by the method that gave them
        self.pins, self.limits = checked_pins(graph, cluster.devices, pins), limits
        self._savings = savings_for(graph, cluster, self.pins, limits)
        self._schedule = self.pins.schedule or limits.schedule

    # The space is a tree, and each method gives a level. At first, one axis stands for all that only split rows.

    def shapes(self) -> list[Strategy]:
        """The ways to split the model: the sizes of the other axes, and sequence parallelism."""
        shapes = [_pooled(meshes[0]) for meshes in self._meshes.values()]
        if not shapes:
            self._raise_refusal(self.limits.mesh_refusal)
            pinned = " x ".join(f"parallel.{axis} = {size}" for axis, size in self.pins.sizes.items())
            used = math.prod(self.pins.sizes.values())
            raise InputError(
                f"{pinned} uses {used} of cluster.devices = {self._devices}, and this model cannot use "
                f"the free axes for the rest; free a pin, or use cluster.devices = {used}"
            )
        usable = [shape for shape in shapes if self.batching(shape)]
        if not usable:
            self._raise_refusal(self.limits.batching_refusal)
            raise InputError(self._why_no_batching(shapes))
        split = [own for shape in usable for own in self._splittings(shape)]
        if not split:
            self._raise_refusal(self.limits.splitting_refusal)
        return split

    @cached_property
    def mesh_count(self) -> int:
        return sum(len(own) for own in self._meshes.values() if self.batching(own[0]) and self._splittings(own[0]))

    @property
    def savings(self) -> Sequence[Saving]:
        """Fastest first."""
        return self._savings

    def batching(self, shape: Strategy) -> dict[int, Sequence[int]]:
        """The microbatch counts, each with the numbers of virtual stages that can take it."""
        key = shape.row_ways, shape.pp
        if key not in self._batchings:
            rows, spare = divmod(self._rows, shape.row_ways)
            allowed = [count for count in divisors(rows) if not self.cuts.refusal(BATCH, count)]
            counts = _options(self.pins.microbatches, allowed)
            chunks = _options(self.pins.virtual_stages, self._chunk_counts(shape.pp))
            options = {
                n: [v for v in chunks if v == 1 or n % shape.pp == 0] for n in counts if not spare and rows % n == 0
            }
            if self.limits is not NO_LIMITS:
                options = {n: [v for v in own if self._allows_batching(shape, n, v)] for n, own in options.items()}
            self._batchings[key] = {count: own for count, own in options.items() if own}
        return self._batchings[key]

    def sharings(self, shape: Strategy, microbatches: int) -> list[Sharing]:
        """The ways to share out the state."""
        # In a single pass ZeRO 1 already scatters the gradients, so ZeRO 2 would be the same.
        zero_levels = 2 if microbatches == shape.pp == 1 else 3
        key = shape.model_sizes, zero_levels
        if key not in self._sharings:
            self._sharings[key] = [
                Sharing(mesh.sizes, zero)
                for mesh in self._meshes[shape.model_sizes]
                for zero in self._zero_stages(mesh, zero_levels)
            ]
        return self._sharings[key]

    def __iter__(self) -> Iterator[tuple[Strategy, Saving]]:
        for node, sharings in self._branches(self.savings):
            yield from (_leaf(*node, sharing) for sharing in sharings)

    def sample(self, count: int, total: int, offload: Offload) -> Iterator[tuple[Strategy, Saving]]:
        """`count` of those with this offload, or all, each as likely as any other. They are the same every time.

        `total` is the size of the whole space.
        """
        savings = [saving for saving in self.savings if saving.offload == offload]
        total = total * len(savings) // len(self.savings)
        wanted, passed = sorted(random.Random(0).sample(range(total), min(count, total)), reverse=True), 0
        for node, sharings in self._branches(savings):
            passed += len(sharings)
            while wanted and wanted[-1] < passed:
                yield _leaf(*node, sharings[wanted.pop() - passed])

    def _branches(self, savings: Sequence[Saving]) -> Iterator[tuple[tuple[Strategy, Saving, int, int], list[Sharing]]]:
        for shape, saving in itertools.product(self.shapes(), savings):
            for count, chunks in self.batching(shape).items():
                yield from (((shape, saving, count, virtual), self.sharings(shape, count)) for virtual in chunks)

    @cached_property
    def _meshes(self) -> dict[tuple[int, ...], list[Strategy]]:
        """Every mesh, by its `model_sizes`."""
        meshes = defaultdict(list)
        for sizes in self._factorisations(self._devices, MESH_AXES):
            mesh = Strategy(dict(zip(MESH_AXES, sizes)))
            if self.limits is NO_LIMITS or self._zero_stages(mesh, 2):
                meshes[mesh.model_sizes].append(mesh)
        return meshes

    def _zero_stages(self, mesh: Strategy, levels: int) -> Sequence[int]:
        stages = _options(self.pins.zero, range(levels if mesh.active(COPY_AXES) else 1))
        if self.limits is NO_LIMITS:
            return stages
        return [zero for zero in stages if self._passes(self.limits.mesh_refusal, replace(mesh, zero=zero))]

    def _splittings(self, shape: Strategy) -> list[Strategy]:
        may_split = shape.tp > 1 and self._graph.may_split_sequence
        splits = _options(self.pins.sequence_parallel, [False, True] if may_split else [False])
        options = (replace(shape, sequence_parallel=split, schedule=self._schedule) for split in splits)
        return [own for own in options if self._passes(self.limits.splitting_refusal, own)]

    def _allows_batching(self, shape: Strategy, count: int, virtual: int) -> bool:
        strategy = replace(shape, microbatches=count, virtual_stages=virtual, schedule=self._schedule)
        return self._passes(self.limits.batching_refusal, strategy)

    def _passes(self, refusal: Callable[[Strategy], str | None], strategy: Strategy) -> bool:
        if reason := refusal(strategy):
            self._refusals[refusal].append((strategy, reason))
        return not reason

    def _raise_refusal(self, refusal: Callable[[Strategy], str | None]) -> None:
        """If it is the limits that left a level empty, the plainest strategy that they refused shows the cause best."""
        if refused := self._refusals[refusal]:
            raise InputError(min(refused, key=lambda pair: _intricacy(pair[0]))[1])

    def _factorisations(self, devices: int, axes: Sequence[str]) -> Iterator[tuple[int, ...]]:
        axis, *others = axes
        if not others:  # the last axis takes all that is left
            if self._can_use(axis, devices):
                yield (devices,)
            return
        for size in divisors(devices):
            if self._can_use(axis, size):
                yield from ((size, *rest) for rest in self._factorisations(devices // size, others))

    def _can_use(self, axis: str, size: int) -> bool:
        if (pinned := getattr(self.pins, axis)) is not None:
            return size == pinned
        if size > 1 and axis in axes_that_split(LENGTH):
            return all(length % size == 0 for length in self._lengths) and not self._graph.cuts.refusal(LENGTH, size)
        if size > 1 and axis in axes_that_split(LAYERS):
            return size <= max(self._depths, default=0) and not self._graph.layers_draw_with_rbg
        if size > 1 and axis in EXPERT_AXES:
            return not self._graph.ep_refusal and size <= max(self._graph.experts.counts)
        return True

    def _chunk_counts(self, pp: int) -> list[int]:
        if pp == 1 or not self._graph.may_interleave:
            return [1]
        counts = sorted({count for layers in self._depths for count in _chunk_counts(ceil_div(layers, pp))})
        pinned = self.pins.remat_layers
        if pinned and pinned < stage_layers(Strategy.of(pp=pp), self._graph.objective.stacks):
            return [count for count in counts if pinned % count == 0]  # any other would round the pin up
        return counts

    def _why_no_interleaving(self, shape: Strategy) -> str:
        pins, pp = self.pins, shape.pp
        given = f", not parallel.microbatches = {pins.microbatches}" if pins.microbatches else ""
        problem = f"parallel.virtual_stages = {pins.virtual_stages} needs microbatches in multiples of pp = {pp}{given}"
        if working := [str(count) for count in divisors(self._rows // shape.row_ways) if count % pp == 0]:
            return f"{problem}; use parallel.microbatches = {', '.join(working)}"
        batches = multiples_near(self._rows, [shape.row_ways * pp])
        return f"{problem}, and none divides the batch; use train.global_batch = {batches} with microbatches = {pp}"

    def _why_no_batching(self, shapes: list[Strategy]) -> str:
        count = self.pins.microbatches or 1
        for shape in shapes:
            if self._rows % (shape.row_ways * count) == 0:
                return self._why_no_interleaving(shape)
        units = sorted({shape.row_ways * count for shape in shapes})
        axes = self._graph.usable(ROW_AXES)
        return (
            f"train.global_batch = {self._rows} does not divide by {' x '.join(axes)} x microbatches = "
            f"{units[0]}; use {multiples_near(self._rows, units)}"
        )


class LeanSpace(Space):
    """Only the choices that take the least memory. It is enough to ask whether anything fits, and far smaller."""

    def shapes(self) -> list[Strategy]:
        by_mesh = {shape.model_sizes: shape for shape in super().shapes()}  # the last has sequence parallelism
        return list(by_mesh.values())

    @property
    def savings(self) -> Sequence[Saving]:
        every = super().savings
        return [own._replace(is_fitted=False) for own in every if own.remat == every[-1].remat]

    def batching(self, shape: Strategy) -> dict[int, Sequence[int]]:
        """The most microbatches, with interleaving and without, and the fewest, since one alone needs no sums."""
        every = super().batching(shape)
        counts, interleaved = list(every), [count for count, chunks in every.items() if len(chunks) > 1]
        return {count: every[count] for count in sorted({*counts[:1], *counts[-1:], *interleaved[-1:]})}

    def sharings(self, shape: Strategy, microbatches: int) -> list[Sharing]:
        """The most FSDP and the least, each with the highest ZeRO stage."""
        highest = list({tuple(own.sizes.values()): own for own in super().sharings(shape, microbatches)}.values())
        by_fsdp = sorted(highest, key=lambda own: ways(GATHER_AXES, own.sizes))
        return by_fsdp if len(by_fsdp) <= 2 else [by_fsdp[0], by_fsdp[-1]]


def may_redraw(graph: Graph, pins: Pins) -> bool:
    """Whether microbatches that each draw their own random numbers are a choice that is left, if nothing else fits."""
    return not pins.microbatches and graph.cuts.draws_for_whole_batch


@cache
def _chunk_counts(layers: int) -> list[int]:
    """For each depth of chunk, the fewest chunks that hold a stage's layers.

    A very deep stage has hundreds, which differ little. Of those, each doubling keeps the one that pads least.
    """
    counts = sorted({ceil_div(layers, depth) for depth in range(1, layers + 1)})
    if len(counts) <= _MOST_CHUNK_COUNTS:
        return counts
    doublings = itertools.groupby((count for count in counts if count <= MAX_VIRTUAL_STAGES), int.bit_length)
    return [min(own, key=lambda count: count * ceil_div(layers, count)) for _, own in doublings]


def _intricacy(strategy: Strategy) -> tuple[int, ...]:
    split = math.prod(strategy.model_sizes)
    return split, strategy.zero, len(strategy.active()), strategy.virtual_stages, strategy.microbatches


def _pooled(mesh: Strategy) -> Strategy:
    """The mesh with one axis in place of all those that only split rows."""
    return mesh.changed(**dict.fromkeys(SHARING_AXES, 1) | {SHARING_AXES[-1]: ways(SHARING_AXES, mesh.sizes)})


def _leaf(shape: Strategy, saving: Saving, count: int, virtual: int, sharing: Sharing) -> tuple[Strategy, Saving]:
    return sharing.applied_to(replace(shape, microbatches=count, virtual_stages=virtual)), saving


def _options(pinned: Any, free: Sequence[Any]) -> Sequence[Any]:
    return free if pinned is None else [pinned]
