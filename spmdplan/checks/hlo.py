"""Finds the collectives of an XLA module, with the mesh axes and loop count of each."""

import ast
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from fractions import Fraction

import flax
import numpy as np
import optax

from spmdplan.checks.hlo_module import Computation, Instruction, Module, taken_share
from spmdplan.layout.axes import MESH_AXES, Axes
from spmdplan.ops import fused, modes, names
from spmdplan.report.audit_report import CompiledCollective

KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "ragged-all-to-all", "collective-permute")
# An op is traced to the caller of these files, whose line tells a reader more.
LIBRARIES = (modes.__file__, fused.__file__, names.__file__, *flax.__path__, *optax.__path__)


def collectives_in(text: str, mesh_shape: Mapping[str, int]) -> list[CompiledCollective]:
    """`text` is the module as the partitioner left it, before any back end rewrote its collectives."""
    module = Module(text)

    def read(op: Instruction, count: int) -> Iterator[CompiledCollective]:
        axes, members = group_of(op, mesh_shape)
        if not axes:
            return
        sizes: Counter[str] = Counter()
        for array in op.arrays:
            sizes[array.dtype] += array.bytes * (members if op.opcode == "reduce-scatter" else 1)
        source = next((place for place in module.stack(op) if not place.startswith(LIBRARIES)), "")
        for dtype, size in sizes.items():
            yield CompiledCollective(op.opcode, axes, dtype, size, count, source)

    def walk(computation: Computation, count: Fraction) -> Iterator[CompiledCollective]:
        for op in computation.values():
            if op.opcode in KINDS:
                yield from read(op, math.ceil(count))
            elif op.opcode == "while" and (trips := module.trips(op)):
                yield from walk(module.called(op, "body"), count * trips)
            elif op.opcode == "conditional":
                for branch in module.branches(op):
                    yield from walk(branch, count * taken_share(op))
            elif op.opcode in ("call", "fusion"):
                yield from walk(module.called(op, "(?:to_apply|calls)"), count)

    return list(walk(module.entry, Fraction(1)))


def group_of(collective: Instruction, mesh_shape: Mapping[str, int]) -> tuple[Axes, int]:
    """The mesh axes along which the devices of a group differ, and how many devices a group has."""
    groups = _groups(collective.line, math.prod(mesh_shape.values()))
    places = np.unravel_index(np.array(groups), tuple(mesh_shape.values()))
    crossed = {axis for axis, place in zip(mesh_shape, places) if (place != place[:, :1]).any()}
    ours = [axis for axis in MESH_AXES if axis in crossed]
    others = sorted(crossed - set(MESH_AXES))  # another program's mesh may name its axes otherwise
    return (*ours, *others), len(groups[0])


def _groups(line: str, devices: int) -> list[list[int]]:
    """Device ids by group, from any of XLA's spellings."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})?\}", line):
        groups = re.findall(r"\{(.*?)\}", listed[1] or "")
        return [[int(device) for device in group.split(",")] for group in groups] or [list(range(devices))]
    if iota := re.search(r"replica_groups=(\[[\d,]+\])<=(\S+?),? ", line):
        return _iota(iota[2]).reshape(ast.literal_eval(iota[1])).tolist()

    named = re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", line)
    assert named is not None, f"unknown spelling of replica groups: {line}"
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
    order = named[2] or f"[{devices}]"
    ids = (_iota(order) if order.startswith("[") else np.array(ast.literal_eval(order))).ravel()
    # Two devices share a group if they agree once the group's axes, or parts of axes, are zeroed.
    place = dict(zip(sizes, np.unravel_index(np.arange(devices), tuple(sizes.values()))))
    for name, before, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", named[3]):
        span = int(size or sizes[name])
        stride = sizes[name] // int(before or 1) // span
        place[name] = place[name] - place[name] // stride % span * stride
    leaders = np.ravel_multi_index(tuple(place.values()), tuple(sizes.values()))
    return ids[np.argsort(leaders, kind="stable")].reshape(len(np.unique(leaders)), -1).tolist()


def _iota(text: str) -> np.ndarray:
    """`[4,2]T(1,0)`: the device ids in that shape, transposed."""
    shape, _, order = text.partition("T")
    ids = np.arange(math.prod(ast.literal_eval(shape))).reshape(ast.literal_eval(shape))
    return ids.transpose(ast.literal_eval(order)) if order else ids
