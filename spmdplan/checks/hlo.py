"""Reads the collectives of a partitioned XLA module, with the mesh axes and loop count of each."""

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from spmdplan.layout.rules import Axes
from spmdplan.runtime.pipeline import GATE

_DTYPES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "s32": "int32",
    "u32": "uint32",
    "pred": "bool",
}
_HEADER = re.compile(r"^(ENTRY )?%?([\w.\-]+) \(.*\{$")
_COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(")
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")


@dataclass(frozen=True)
class Compiled:
    kind: str
    axes: Axes
    dtype: str
    bytes: int  # on one device: the larger of what goes in and what comes out
    count: int  # in each run of the module
    operation: str  # the name stack of the JAX operation that it serves


def collectives_in(text: str, mesh_shape: Mapping[str, int]) -> list[Compiled]:
    """`text` is the module as the partitioner left it, before any back end rewrote its collectives."""
    computations: dict[str, list[str]] = defaultdict(list)
    entry = current = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = header[2]
            entry = current if header[1] else entry
        elif line.startswith(" "):
            computations[current].append(line)

    def walk(name: str, count: Fraction) -> Iterator[Compiled]:
        for line in computations[name]:
            if found := _COLLECTIVE.search(line):
                yield from _read(line, found[1], found[2], math.ceil(count), mesh_shape)
            elif loop := re.search(r"condition=%?([\w.\-]+), body=%?([\w.\-]+)", line):
                yield from walk(loop[2], count * _trip_count(computations[loop[1]]))
            elif branches := re.search(r"branch_computations=\{(.*?)\}", line):
                gate = re.search(rf"{GATE}(\d+)_of_(\d+)/cond\"", line)
                share = Fraction(int(gate[1]), int(gate[2])) if gate else 1
                for branch in branches[1].split(", "):
                    yield from walk(branch.lstrip("%"), count * share)
            elif call := re.search(r" (?:call|fusion)\(.*(?:to_apply|calls)=%?([\w.\-]+)", line):
                yield from walk(call[1], count)

    return list(walk(entry, Fraction(1)))


def _trip_count(condition: list[str]) -> int:
    """A scan compares its counter with one constant. Any other loop is counted once."""
    bounds = [found[1] for line in condition if (found := re.search(r"s32\[\]\S* constant\((\d+)\)", line))]
    return int(bounds[0]) if len(bounds) == 1 else 1


def _read(line: str, result: str, kind: str, count: int, mesh_shape: Mapping[str, int]) -> Iterator[Compiled]:
    groups = _groups(line, math.prod(mesh_shape.values()))
    places = np.unravel_index(np.array(groups), tuple(mesh_shape.values()))
    axes = tuple(axis for axis, place in zip(mesh_shape, places) if (place != place[:, :1]).any())
    if not axes:
        return
    sizes: dict[str, int] = defaultdict(int)
    for letters, bits, shape in _ARRAY.findall(result):
        elements = math.prod(int(size) for size in shape.split(",") if size)
        sizes[_DTYPES.get(letters + bits, letters + bits)] += elements * int(bits or 8) // 8
    operation = re.search(r'op_name="(.*?)"', line)
    for dtype, size in sizes.items():
        whole = size * len(groups[0]) if kind == "reduce-scatter" else size
        yield Compiled(kind, axes, dtype, whole, count, operation[1] if operation else "")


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
