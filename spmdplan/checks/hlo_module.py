"""Reads the text of an XLA module: its computations, their instructions, and the source lines that made them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from spmdplan.ops.expert_kernels.room import OVERFLOW
from spmdplan.runtime.ticks import GATE

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(([^)]*)\)")
_ARRAY = re.compile(r"\b(pred|(bf|f|s|u|c)(\d+)(\w*))\[([\d,<=]*)\]")
_FAMILIES = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}


class Array(NamedTuple):
    dtype: str  # as JAX names it
    bits: int
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.ceil(math.prod(self.shape) * self.bits / 8)


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    opcode: str
    arrays: tuple[Array, ...]  # its results
    operands: tuple[str, ...]
    line: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    @property
    def is_on_host(self) -> bool:
        """Whether any of its results lies in the host's memory, which is XLA's space 5."""
        return "S(5)" in self.line.partition(f" {self.opcode}(")[0]

    @property
    def scope(self) -> str:
        """JAX's name for it, which holds the `named_scope`s that it was traced in."""
        return found[1] if (found := re.search(r'op_name="([^"]*)"', self.line)) else ""


Computation = dict[str, Instruction]  # in the order of the text, which in a compiled module is the order they run in


class Module:
    def __init__(self, text: str) -> None:
        self.entry: Computation = {}
        self._computations: dict[str, Computation] = {}
        current: Computation = {}
        for line in re.sub(r'=\{\n(".*)\n\}', r"={\1}", text).splitlines():  # a TPU kernel's attributes span lines
            if header := _HEADER.match(line):
                current = self._computations[header[2]] = {}
                self.entry = current if header[1] else self.entry
            elif found := _INSTRUCTION.match(line):
                name, result, opcode, operands = found.groups()
                names = tuple(re.findall(r"%([\w.\-]+)", operands))
                current[name] = Instruction(name, opcode, _arrays(result), names, line)
        self._frames = _frames(text)

    def called(self, op: Instruction, key: str) -> Computation:
        """The computation that an attribute such as `body` names. It is empty if there is no such attribute."""
        found = re.search(rf"\b{key}=\{{?%?([\w.\-]+)", op.line)
        return self._computations[found[1]] if found else {}

    def branches(self, op: Instruction) -> list[Computation]:
        lists = re.findall(r"branch_computations=\{([^}]*)|(?:true|false)_computation=([^,\s]+)", op.line)
        return [self._computations[name] for pair in lists for name in re.findall(r"[\w.\-]+", "".join(pair))]

    def parts(self, op: Instruction, where: Computation) -> Iterator[tuple[Instruction, Computation]]:
        """An instruction and all that it fuses or wraps, each with the computation that holds its operands."""
        yield op, where
        inside = self.called(op, "to_apply" if op.opcode == "call-start" else "(?:calls|called_computations)")
        for part in inside.values():
            yield from self.parts(part, inside)

    def trips(self, loop: Instruction) -> int:
        """A scan compares its counter with one constant. Any other loop is counted once.

        The experts are taken to have an even load, under which their overflow loops do not turn.
        """
        if loop.scope.endswith(f"{OVERFLOW}/while"):
            return 0
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.line):
            return int(known[1])
        condition = self.called(loop, "condition")
        parts = (part for op in condition.values() for part, _ in self.parts(op, condition))
        bounds = {found[1] for part in parts if (found := re.search(r"s32\[\]\S* constant\((\d+)\)", part.line))}
        return int(bounds.pop()) if len(bounds) == 1 else 1

    def stack(self, op: Instruction) -> tuple[str, ...]:
        """The `file:line` of each call that led to an instruction, innermost first."""
        frame = re.search(r"stack_frame_id=(\d+)", op.line)
        return self._frames.get(frame[1], ()) if frame else ()


def taken_share(conditional: Instruction) -> Fraction:
    """In how many of its loop's turns a `cond` runs. The pipeline's say so in their names. Others always run."""
    gate = re.search(rf"{GATE}(\d+)_of_(\d+)/cond$", conditional.scope)
    return Fraction(int(gate[1]), int(gate[2])) if gate else Fraction(1)


def _arrays(result: str) -> tuple[Array, ...]:
    found = []
    for name, family, bits, variant, sides in _ARRAY.findall(result):
        dtype = "bool" if name == "pred" else "_".join(filter(None, (_FAMILIES[family] + bits, variant)))
        found.append(Array(dtype, int(bits or 8), tuple(map(int, re.findall(r"\d+", sides)))))
    return tuple(found)


def _frames(text: str) -> dict[str, tuple[str, ...]]:
    files = dict(re.findall(r'^(\d+) "(.*)"$', text.partition("\nFunctionNames\n")[0], re.MULTILINE))
    locations = re.findall(r"^(\d+) \{file_name_id=(\d+) \S+ line=(\d+)", text, re.MULTILINE)
    places = {number: f"{files.get(file)}:{line}" for number, file, line in locations}
    stacks: dict[str, tuple[str, ...]] = {}
    for number, place, parent in re.findall(
        r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text, re.MULTILINE
    ):
        callers = stacks.get(str(int(parent) - 1), ())  # a parent is printed one higher than its own number
        stacks[number] = (places[place], *callers)
    return stacks
