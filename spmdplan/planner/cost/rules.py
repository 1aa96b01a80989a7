"""Chooses the rules: which logical names tp and pp split. It goes by the traced program, never by a name."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property

from spmdplan.graph.ops import Op
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import (
    BATCH,
    COMPUTE_AXES,
    DATA_AXES,
    EXPERT_AXES,
    EXPERTS,
    LENGTH,
    ROW_AXES,
    Axes,
    axes_that_split,
)
from spmdplan.layout.rules import Rules
from spmdplan.layout.strategy import Strategy


class RuleBook:
    def __init__(self, graph: Graph, pinned: Mapping[str, Axes]) -> None:
        self._graph = graph
        self.pinned = {name: axes for name, axes in pinned.items() if name not in (BATCH, LENGTH)}
        stacked = set(graph.objective.stacked)
        self._partners: dict[str, set[str]] = defaultdict(set)  # the names that share a weight with each
        for path, tensor in graph.parameters.items():
            for name in (names := set(filter(None, tensor.names[1:] if path in stacked else tensor.names))):
                self._partners[name] |= names
        self.in_block = {name for path in stacked for name in graph.parameters[path].names[1:] if name}
        self._ops = [op for segment in graph.segments for op in segment.ops]

    @cached_property
    def groups(self) -> dict[str, tuple[str, int, int]]:
        """Names like kv_heads, each of whose entries serves several of another name's: that name, and both sizes."""
        found = {}
        for op in self._ops:
            if op.kernel and op.kernel.groups and set(op.kernel.groups) <= op.names.keys():
                follower, leader = op.kernel.groups
                if op.names[follower] != op.names[leader]:
                    found[op.names[follower]] = op.names[leader], op.sizes[follower], op.sizes[leader]
        return found

    @cached_property
    def needed_whole(self) -> dict[str, str]:
        """For each name that an operation cannot take split, the first such operation's primitive."""
        return {name: op.primitive for op in reversed(self._ops) for name in op.unsplittable()}

    @cached_property
    def splittable(self) -> list[str]:
        """The names for tp to split: those with the least traffic for their work, and at most one of each weight."""
        stream = (name for leaf in self._graph.stream for name in leaf.names)
        given = (name for tensor in self._graph.batch for name in tensor.names)
        blocked = {BATCH, LENGTH, *self._graph.sequence, *stream, *given, *self.pinned, *self.needed_whole}
        blocked |= {EXPERTS} if self._graph.experts.counts else set()  # `rules` decides for each mesh
        work: dict[str, float] = defaultdict(float)
        traffic: Counter[str] = Counter()
        for op in self._ops:
            for name in set(op.names.values()):
                work[name] += _multiplications(op)
                traffic[name] += op.count * sum(math.prod(t.shape) for t in op.outputs if name not in t.names)
        names = sorted(name for name in self._partners.keys() - blocked if work[name])
        taken = [name for name, axes in self.pinned.items() if "tp" in axes]
        chosen: list[str] = []
        for name in sorted(names, key=lambda name: traffic[name] / work[name]):
            if self._partners[name].isdisjoint(taken + chosen):
                chosen.append(name)
        return chosen

    @cached_property
    def _grains(self) -> dict[str, int]:
        """For each name that a reshape merges or parts: what a split must divide, for the pieces to line up."""
        grains: dict[str, int] = {}
        for op in self._ops:
            if op.primitive == "reshape":
                before, after = (dict(zip(labels, tensor.shape)) for tensor, labels in op.labelled())
                for label, name in op.names.items():
                    if before[label] != after[label]:
                        grains[name] = math.gcd(grains.get(name, 0), before[label], after[label])
        return grains

    def rules(self, strategy: Strategy) -> Rules:
        """Pins come first and `length` last, so sequence parallelism splits only what tp leaves whole."""
        pairs = [(BATCH, strategy.active(ROW_AXES))]
        if self._graph.experts.counts:
            pairs.append((EXPERTS, strategy.active(EXPERT_AXES)))
        for name, axes in self.pinned.items():
            pairs.append((name, strategy.active(axis for axis in COMPUTE_AXES if axis in axes)))
        # The stages of a pipeline share the work outside the blocks, so they split its dimensions too.
        in_blocks, outside = strategy.active(axes_that_split(None)), strategy.active(COMPUTE_AXES)
        left_whole = self._partners[EXPERTS] if self._keeps_experts_whole(strategy) else ()
        pairs += [(EXPERTS, in_blocks)] if left_whole else []
        for name in self.splittable:
            if name not in left_whole and self._keeps_in_step(name, strategy.tp):
                pairs.append((name, in_blocks if name in self.in_block else outside))
        by_length = strategy.active(axes_that_split(LENGTH))
        pairs.append((LENGTH, by_length + in_blocks if strategy.sequence_parallel else by_length))
        if strategy.sequence_parallel:
            pairs += [(name, in_blocks) for name in self._graph.sequence if name not in (LENGTH, *self.pinned)]
        merged: dict[str, Axes] = {}
        for name, axes in pairs:
            merged[name] = merged.get(name, ()) + axes
        return Rules(tuple((name, axes) for name, axes in merged.items() if axes))

    def weight_rules(self, strategy: Strategy) -> Rules:
        """Without the splits of the data, which a weight with a dimension of the same name does not take."""
        kept = (
            (name, tuple(a for a in axes if name == EXPERTS or a not in DATA_AXES))
            for name, axes in self.rules(strategy).pairs
        )
        return Rules(tuple((name, axes) for name, axes in kept if axes))

    def _keeps_experts_whole(self, strategy: Strategy) -> bool:
        """Under sequence parallelism each device has tokens of its own, so tp can share out the experts as ep does.

        That sends less than splitting each expert would, and leaves its matmuls wide.
        """
        experts = self._graph.experts
        if not strategy.sequence_parallel or strategy.tp == 1 or self._graph.ep_refusal:
            return False
        is_pinned = EXPERTS in self.pinned or any("tp" in self.pinned.get(name, ()) for name in self._partners[EXPERTS])
        return not is_pinned and all(count % (strategy.ep * strategy.tp) == 0 for count in experts.counts)

    def _keeps_in_step(self, name: str, tp: int) -> bool:
        if name not in self.groups:
            return self._grains.get(name, tp) % tp == 0
        leader, size, leader_size = self.groups[name]
        is_split = leader in self.splittable or "tp" in self.pinned.get(leader, ())
        return is_split and in_step(size, leader_size, tp)


def in_step(size: int, leader_size: int, ways: int) -> bool:
    """Whether each device holds just the entries of a grouped dimension that its piece of the leader reads."""
    return size == leader_size or size % ways == 0


def _multiplications(op: Op) -> float:
    if op.kernel:
        return op.count * op.kernel.work(op.sizes, 1).model_flops / 2
    return op.count * op.window * math.prod(op.sizes.values()) if op.kind == "matmul" else 0
