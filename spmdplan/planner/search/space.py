"""Every strategy that keeps the pins, and the reason when there is none."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple, get_args

from spmdplan.config.schema import Pins
from spmdplan.errors import InputError, nearest_values, suggest
from spmdplan.graph.optimizer import treats_layers_alike
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import (
    BATCH,
    COMPUTE_AXES,
    COPY_AXES,
    GATHER_AXES,
    LAYERS,
    LENGTH,
    MESH_AXES,
    ROW_AXES,
    axes_that_split,
)
from spmdplan.layout.rules import ceil_div, divisors, ways
from spmdplan.layout.strategy import MAX_VIRTUAL_STAGES, Remat, Strategy
from spmdplan.planner.cost.placement import dimensions_of

_MOST_CHUNK_COUNTS = 16  # which a stage of up to 72 layers stays within
_NEEDS_STAGES = "needs the model's embedding, block and head; pass `stages` to parallelize"


class Sharing(NamedTuple):
    """The last choice of a strategy: which axes split the rows, and the ZeRO stage."""

    sizes: dict[str, int]  # of the whole mesh
    zero: int

    def applied_to(self, strategy: Strategy) -> Strategy:
        return replace(strategy, sizes=self.sizes, zero=self.zero)


class Space:
    def __init__(self, graph: Graph, devices: int, pins: Pins) -> None:
        self._graph, self._devices = graph, devices
        self._rows, self._depths = graph.objective.rows, [stack.layers for stack in graph.objective.stacks]
        self._lengths = graph.lengths
        self._batchings: dict[tuple[int, int], dict[int, Sequence[int]]] = {}
        self._sharings: dict[tuple[object, ...], list[Sharing]] = {}
        self.pins = pins = self._with_implied(pins)
        self._check_model(pins)
        self._check_devices(pins)

    # The space is a tree, and each method gives a level. Until the last, one axis stands for all that split rows.

    def shapes(self) -> list[Strategy]:
        """The ways to split the model: the sizes of the other axes, and sequence parallelism."""
        shapes = [_pooled(meshes[0]) for meshes in self._meshes.values()]
        if not shapes:
            pinned = " x ".join(f"parallel.{axis} = {size}" for axis, size in self.pins.sizes.items())
            used = math.prod(self.pins.sizes.values())
            raise InputError(
                f"{pinned} uses {used} of cluster.devices = {self._devices}, and this model cannot use "
                f"the free axes for the rest; free a pin, or use cluster.devices = {used}"
            )
        usable = [shape for shape in shapes if self.batching(shape)]
        if not usable:
            raise InputError(self._why_no_batching(shapes))
        # GPipe is not tried unless pinned: it takes 1F1B's time, in more memory.
        may_split_rows = bool(self._lengths) and self._graph.names_length
        return [
            replace(shape, sequence_parallel=split, schedule=self.pins.schedule or "1f1b")
            for shape in usable
            for split in _options(
                self.pins.sequence_parallel, [False, True] if shape.tp > 1 and may_split_rows else [False]
            )
        ]

    @cached_property
    def mesh_count(self) -> int:
        return sum(len(self._meshes[model_sizes]) for model_sizes in {shape.model_sizes for shape in self.shapes()})

    @property
    def remats(self) -> Sequence[Remat]:
        """Fastest first."""
        return _options(self.pins.remat, get_args(Remat) if self._graph.stream else ["none"])

    def batching(self, shape: Strategy) -> dict[int, Sequence[int]]:
        """The microbatch counts, each with the numbers of virtual stages that can take it."""
        key = shape.row_ways, shape.pp
        if key not in self._batchings:
            rows, spare = divmod(self._rows, shape.row_ways)
            allowed = [count for count in divisors(rows) if not self._graph.cuts.refusal(BATCH, count)]
            counts = _options(self.pins.microbatches, allowed)
            chunks = _options(self.pins.virtual_stages, self._chunk_counts(shape.pp))
            options = {
                n: [v for v in chunks if v == 1 or n % shape.pp == 0] for n in counts if not spare and rows % n == 0
            }
            self._batchings[key] = {count: own for count, own in options.items() if own}
        return self._batchings[key]

    def sharings(self, shape: Strategy, microbatches: int) -> list[Sharing]:
        """The ways to share out the state."""
        stages = 2 if microbatches == shape.pp == 1 else 3  # ZeRO 1 already scatters a lone microbatch's gradients
        key = shape.model_sizes, stages
        if key not in self._sharings:
            self._sharings[key] = [
                Sharing(mesh.sizes, zero)
                for mesh in self._meshes[shape.model_sizes]
                for zero in _options(self.pins.zero, range(stages if mesh.active(COPY_AXES) else 1))
            ]
        return self._sharings[key]

    def __iter__(self) -> Iterator[Strategy]:
        for node, sharings in self._twigs():
            yield from (_leaf(*node, sharing) for sharing in sharings)

    def sample(self, count: int, total: int) -> Iterator[Strategy]:
        """`count` of the `total` strategies, or all, each as likely as any other. They are the same every time."""
        wanted, passed = sorted(random.Random(0).sample(range(total), min(count, total)), reverse=True), 0
        for node, sharings in self._twigs():
            passed += len(sharings)
            while wanted and wanted[-1] < passed:
                yield _leaf(*node, sharings[wanted.pop() - passed])

    def _twigs(self) -> Iterator[tuple[tuple[Strategy, Remat, int, int], list[Sharing]]]:
        for shape, remat in itertools.product(self.shapes(), self.remats):
            for count, chunks in self.batching(shape).items():
                yield from (((shape, remat, count, virtual), self.sharings(shape, count)) for virtual in chunks)

    @cached_property
    def _meshes(self) -> dict[tuple[int, ...], list[Strategy]]:
        """Every mesh, by its `model_sizes`."""
        meshes = defaultdict(list)
        for sizes in self._factorisations(self._devices, MESH_AXES):
            mesh = Strategy(dict(zip(MESH_AXES, sizes)))
            meshes[mesh.model_sizes].append(mesh)
        return meshes

    def _factorisations(self, devices: int, axes: Sequence[str]) -> Iterator[tuple[int, ...]]:
        if not axes:
            if devices == 1:
                yield ()
            return
        pinned = getattr(self.pins, axes[0])
        for size in divisors(devices):
            if size == pinned or (pinned is None and self._can_use(axes[0], size)):
                yield from ((size, *rest) for rest in self._factorisations(devices // size, axes[1:]))

    def _can_use(self, axis: str, size: int) -> bool:
        if size > 1 and axis in axes_that_split(LENGTH):
            return all(length % size == 0 for length in self._lengths) and not self._graph.cuts.refusal(LENGTH, size)
        return size == 1 or axis not in axes_that_split(LAYERS) or size <= max(self._depths, default=0)

    def _chunk_counts(self, pp: int) -> list[int]:
        if pp == 1 or not self._may_interleave:
            return [1]
        return sorted({count for layers in self._depths for count in _chunk_counts(ceil_div(layers, pp))})

    @cached_property
    def _may_interleave(self) -> bool:
        return treats_layers_alike(self._graph.objective)

    def _why_no_interleaving(self, shape: Strategy) -> str:
        pins, pp = self.pins, shape.pp
        given = f", not parallel.microbatches = {pins.microbatches}" if pins.microbatches else ""
        problem = f"parallel.virtual_stages = {pins.virtual_stages} needs microbatches in multiples of pp = {pp}{given}"
        if working := [str(count) for count in divisors(self._rows // shape.row_ways) if count % pp == 0]:
            return f"{problem}; use parallel.microbatches = {', '.join(working)}"
        batches = _multiples_near(self._rows, [shape.row_ways * pp])
        return f"{problem}, and none divides the batch; use train.global_batch = {batches} with microbatches = {pp}"

    def _why_no_batching(self, shapes: list[Strategy]) -> str:
        count = self.pins.microbatches or 1
        for shape in shapes:
            if self._rows % (shape.row_ways * count) == 0:
                return self._why_no_interleaving(shape)
        units = sorted({shape.row_ways * count for shape in shapes})
        return (
            f"train.global_batch = {self._rows} does not divide by {' x '.join(ROW_AXES)} x microbatches = "
            f"{units[0]}; use {_multiples_near(self._rows, units)}"
        )

    def _with_implied(self, pins: Pins) -> Pins:
        """Checks the pinned rules. One on the batch, the length or the layers is a statement about mesh axes."""
        graph = self._graph
        stacks = {dimensions_of(graph, path)[0] for path in graph.objective.stacked}
        known = {BATCH, *(name for path in graph.parameters for name in dimensions_of(graph, path))}
        if self._lengths:
            known.add(LENGTH)
        in_block = {name for path in graph.objective.stacked for name in dimensions_of(graph, path)}
        in_block.update(name for leaf in graph.stream for name in leaf.names if name)
        implied: dict[str, tuple[Any, str]] = {}
        for name, axes in pins.rules.items():
            key = f"parallel.rules.{name}"
            if name not in known:
                raise InputError(f"{key} names no logical axis of this model; {suggest(name, sorted(known))}")
            own = axes_that_split(LAYERS if name in stacks else name)
            by_rules = axes_that_split(None)
            if own:
                allowed = own + by_rules if name == LENGTH else own
            else:
                allowed = (by_rules if name in in_block else COMPUTE_AXES) + GATHER_AXES
            if not set(axes) <= set(allowed):
                raise InputError(f"{key} = {list(axes)} cannot be run; use {', '.join(allowed)} or []")
            implied |= {axis: (1, key) for axis in own if axis not in axes}
            if name == LENGTH:
                implied["sequence_parallel"] = any(axis in by_rules for axis in axes), key
        for field, (value, key) in implied.items():
            if getattr(pins, field) not in (None, value):
                raise InputError(f"{key} contradicts parallel.{field}; remove one of them")
        return pins.model_copy(update={field: value for field, (value, _) in implied.items()})

    def _check_model(self, pins: Pins) -> None:
        if not self._depths and (pins.pp or 1) > 1:
            raise InputError(f"parallel.pp = {pins.pp}: a pipeline {_NEEDS_STAGES}")
        if not self._depths and pins.remat not in (None, "none"):
            raise InputError(f"parallel.remat = {pins.remat!r} {_NEEDS_STAGES}")
        if pins.sequence_parallel and pins.tp != 1 and not self._graph.names_length:
            raise InputError("parallel.sequence_parallel needs activations that spmdplan.nn.named gives a `length`")
        if pins.cp and pins.cp > 1:
            if reason := self._graph.cuts.refusal(LENGTH, pins.cp):
                raise InputError(f"parallel.cp = {pins.cp} cannot split this model's rows: {reason}")
            if length := next((length for length in self._lengths if length % pins.cp), None):
                working = _multiples_near(length, [pins.cp])
                raise InputError(f"data.seq_len = {length} does not divide by parallel.cp = {pins.cp}; use {working}")
        if (pins.virtual_stages or 1) > 1 and pins.pp != 1 and self._depths and not self._may_interleave:
            raise InputError(
                f"parallel.virtual_stages = {pins.virtual_stages} reorders the stack of layers, and this optimizer's "
                "update depends on the stack's order or depth; use 1"
            )

    def _check_devices(self, pins: Pins) -> None:
        pinned = pins.sizes
        product, is_whole = math.prod(pinned.values()), len(pinned) == len(MESH_AXES)
        if product == self._devices or (self._devices % product == 0 and not is_whole):
            return
        fixes = []
        for axis, size in pinned.items():
            room, spare = divmod(self._devices, product // size)
            if not spare and (size > 1 or product < self._devices):
                fixes.append(f"parallel.{axis} = {nearest_values(size, [room] if is_whole else divisors(room))}")
        shown = " x ".join(f"parallel.{axis} = {size}" for axis, size in pinned.items())
        devices = product if is_whole else _multiples_near(self._devices, [product])
        raise InputError(
            f"{shown} needs {'' if is_whole else 'a multiple of '}{product} devices, but cluster.devices = "
            f"{self._devices}; use {', or '.join([*fixes[:3], f'cluster.devices = {devices}'])}"
        )


class LeanSpace(Space):
    """Only the choices that take the least memory. It is enough to ask whether anything fits, and far smaller."""

    def shapes(self) -> list[Strategy]:
        by_mesh = {shape.model_sizes: shape for shape in super().shapes()}  # the last has sequence parallelism
        return list(by_mesh.values())

    @property
    def remats(self) -> Sequence[Remat]:
        return super().remats[-1:]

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


def _pooled(mesh: Strategy) -> Strategy:
    """The mesh with all its ways to split rows on one axis."""
    return mesh.changed(**dict.fromkeys(ROW_AXES, 1) | {ROW_AXES[-1]: mesh.row_ways})


def _leaf(shape: Strategy, remat: Remat, count: int, virtual: int, sharing: Sharing) -> Strategy:
    return sharing.applied_to(replace(shape, remat=remat, microbatches=count, virtual_stages=virtual))


def _options(pinned: Any, free: Sequence[Any]) -> Sequence[Any]:
    return free if pinned is None else [pinned]


def _multiples_near(value: int, units: Sequence[int]) -> str:
    return nearest_values(value, [n * unit for unit in units for n in (value // unit, value // unit + 1) if n])
