"""Finds the matmuls, attention and collectives in a layer's program, before the partitioner has written the last.

It reads them off the sharding constraints. Whatever it misses is left to the compiler, and no result depends on it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from spmdplan.layout.layout import Pace
from spmdplan.layout.rules import AxisSizes, Spec, axes_of, ways
from spmdplan.ops.attention_kernels.cudnn import cudnn_flops
from spmdplan.passes.jaxprs import Equation, inlined, opened
from spmdplan.passes.rounds import Task

PIN, UPDATE = "sharding_constraint", "dynamic_update_slice"
_VIEWS = (PIN, "transpose", "name", "reshape", "broadcast_in_dim")
_IN_PLACE = ["add", UPDATE]
_PASSES = {"psum": 2, "reduce_scatter": 1, "all_to_all": 1}  # the times that each sends its operand
_LEAST_SHARE = 0.01  # of the largest transfer's bytes; XLA merges smaller ones, which a barrier would prevent
_MERGED_SHARE = 0.5  # XLA merges matmuls of one input, which pays if one is this much smaller than the other


@dataclass
class Found:
    """A task, with the equations that do its work and the values that are ready when it ends."""

    seconds: float
    is_transfer: bool
    needs: set[int]
    equations: list[Equation] = field(default_factory=list)
    results: list[Var] = field(default_factory=list)

    @property
    def task(self) -> Task:
        return Task(self.seconds, self.is_transfer, frozenset(self.needs))


class Fetch(NamedTuple):
    """A slice that comes from the host's memory for the next layer, so that no task waits for it."""

    size: int
    indices: list[Var]  # it cannot start before these are made
    result: Var


class Tasks:
    def __init__(self, equations: Sequence[Equation], results: Sequence[Any], pace: Pace, sizes: AxisSizes) -> None:
        self._pace, self._sizes = pace, sizes
        self._specs = _known_specs(equations)
        self._uses = Counter(id(atom) for atoms in (results, *(e.invars for e in equations)) for atom in atoms)
        self._user = {id(atom): equation for equation in equations for atom in equation.invars}
        self.found: list[Found] = []
        self.after: dict[Var, frozenset[int]] = {}  # for each value, the last tasks that it comes from
        sent = [self._sent(equation) for equation in equations]
        least = _LEAST_SHARE * max((size for axes, size in sent if axes), default=0)
        for equation, (axes, size) in zip(equations, sent):
            self._visit(equation, self._transfer_seconds(axes, size) if axes and size >= least else 0)
        small = (equation for equation, (axes, size) in zip(equations, sent) if axes and size < least)
        self.small_sums = [equation for equation in small if equation.primitive.name == "shard_map"]
        self.fetches = list(_fetches(equations, self.found))

    def _visit(self, equation: Equation, transfer_seconds: float) -> None:
        needs = {task for atom in equation.invars if isinstance(atom, Var) for task in self.after.get(atom, ())}
        if seconds := self._work_seconds(equation):
            index = self._work(equation, seconds, needs)
            self.found[index].results += [] if transfer_seconds else map(self._added_in_place, equation.outvars)
            needs = {index}
        if transfer_seconds:
            results = list(map(self._settled, equation.outvars))
            self.found.append(Found(transfer_seconds, True, needs, [] if seconds else [equation], results))
            needs = {len(self.found) - 1}
        self.after.update(dict.fromkeys(equation.outvars, frozenset(needs)))

    def _work(self, equation: Equation, seconds: float, needs: set[int]) -> int:
        """The position of the task that takes this equation: a new one, unless XLA would merge it with an earlier."""
        for index, other in enumerate(self.found):
            if other.is_transfer or other.equations[0].invars[0] is not equation.invars[0]:
                continue
            if seconds < _MERGED_SHARE * other.seconds and all(need < index for need in needs):
                other.seconds, other.needs = other.seconds + seconds, other.needs | needs
                other.equations.append(equation)
                return index
        self.found.append(Found(seconds, False, needs, [equation]))
        return len(self.found) - 1

    def _added_in_place(self, var: Var) -> Var:
        """The updated array, if the value is only added to a slice of one. A barrier between would part the two."""
        last, steps = var, list[str]()
        while self._uses[id(last)] == 1 and (user := self._user.get(id(last))) and len(steps) < len(_IN_PLACE):
            steps += [] if user.primitive.name in _VIEWS else [user.primitive.name]
            last = user.outvars[0]
        return last if steps == _IN_PLACE else var

    def _settled(self, var: Var) -> Var:
        """The value after the constraints that follow it, which decide whether a sum is scattered."""
        while self._uses[id(var)] == 1 and (user := self._user.get(id(var))) and not self._sent(user)[0]:
            if user.primitive.name not in (PIN, "transpose", "name"):
                break
            [var] = user.outvars
        return var

    def _work_seconds(self, equation: Equation) -> float:
        pace = self._pace
        if equation.primitive.name == "shard_map":
            inside = _inside(equation)
            matmuls, attention = sum(map(_matmul_flops, inside)), sum(map(cudnn_flops, inside))
            return matmuls / pace.flops_per_second + attention / pace.attention_flops_per_second
        flops = _matmul_flops(equation)
        return flops and flops / self._ways(self._split_axes(equation)) / pace.flops_per_second

    def _sent(self, equation: Equation) -> tuple[set[str], float]:
        """The axes that an equation communicates over, and the bytes of a gather that takes as long."""
        name, inputs = equation.primitive.name, equation.invars
        if name == "shard_map":
            sends = [e for e in _inside(equation) if e.primitive.name in _PASSES]
            axes = set(jax.tree.leaves([e.params.get("axes") or e.params["axis_name"] for e in sends]))
            return axes, sum(_PASSES[e.primitive.name] * _bytes(e.invars[0]) for e in sends)
        if name == PIN:
            kept = set(axes_of(self._spec(equation.outvars[0])))
            return set(axes_of(self._spec(inputs[0]))) - kept, _bytes(inputs[0]) / self._ways(kept)
        if name == "dot_general":
            contracted = zip(inputs, equation.params["dimension_numbers"][0])
        elif name == "reduce_sum":
            contracted = zip(inputs, [equation.params["axes"]])
        else:
            return set(), 0
        axes = {axis for atom, sides in contracted for side in sides for axis in self._spec(atom)[side]}
        if not axes:
            return axes, 0
        passes = 1 if axes <= set(axes_of(self._spec(self._settled(equation.outvars[0])))) else 2
        return axes, passes * _bytes(equation.outvars[0]) / self._ways(self._split_axes(equation) - axes)

    def _transfer_seconds(self, axes: set[str], size: float) -> float:
        pace = self._pace
        return max(pace.call_seconds.get(axis, 0) + size * pace.byte_seconds.get(axis, 0) for axis in axes)

    def _spec(self, atom: Any) -> Spec:
        return self._specs.get(id(atom), ((),) * atom.aval.ndim)

    def _split_axes(self, equation: Equation) -> set[str]:
        return {axis for atom in equation.invars for axis in axes_of(self._spec(atom))}

    def _ways(self, axes: Iterable[str]) -> int:
        return ways(axes, self._sizes)


def _fetches(equations: Sequence[Equation], found: Sequence[Found]) -> Iterator[Fetch]:
    needed = {id(var) for task in found for var in task.results}
    for equation in reversed(equations):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    indices: dict[int, list[Var]] = {}  # for each slice that is still on the host
    for equation in equations:
        near = [atom for atom in equation.invars if isinstance(atom, Var) and not _is_far(atom)]
        if any(map(_is_far, equation.invars)):
            [result], own = equation.outvars, indices.get(id(equation.invars[0]), near)
            if _is_far(result):
                indices[id(result)] = own
            elif id(result) not in needed:
                yield Fetch(_bytes(result), own, result)


def _is_far(atom: Any) -> bool:
    return atom.aval.memory_space == jax.memory.Space.Host


def _known_specs(equations: Sequence[Equation]) -> dict[int, Spec]:
    """By each value's id. A spec comes from a constraint or a `shard_map`, and passes through a cast."""
    specs: dict[int, Spec] = {}
    for equation in equations:
        name = equation.primitive.name
        if name in (PIN, "shard_map"):
            stated = [equation.params["sharding"].spec] if name == PIN else equation.params["out_specs"]
            specs |= {id(var): _as_spec(own, var.aval.ndim) for var, own in zip(equation.outvars, stated)}
        elif name in ("convert_element_type", "name", "reduce_precision") and id(equation.invars[0]) in specs:
            specs[id(equation.outvars[0])] = specs[id(equation.invars[0])]
    return specs


def _as_spec(stated: Iterable[Any], rank: int) -> Spec:
    spec = tuple((own,) if isinstance(own, str) else own if isinstance(own, tuple) else () for own in stated)
    return spec + ((),) * (rank - len(spec))


def _inside(equation: Equation) -> list[Equation]:
    """Of a `shard_map`. A kernel that keeps `vmap` out is a call too, though not one that may be inlined."""

    def equations(program: Any) -> Iterator[Equation]:
        for inner in opened(inlined(program)).eqns:
            yield from equations(inner.params["call"]) if inner.primitive.name == "custom_vmap_call" else [inner]

    return list(equations(equation.params["jaxpr"]))


def _matmul_flops(dot: Equation) -> float:
    if dot.primitive.name != "dot_general":
        return 0
    left = dot.invars[0].aval.shape
    return 2 * dot.outvars[0].aval.size * math.prod(left[side] for side in dot.params["dimension_numbers"][0][0])


def _bytes(atom: Any) -> int:
    return atom.aval.size * atom.aval.dtype.itemsize
