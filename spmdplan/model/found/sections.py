"""Parts a program into an entry, stacks and an exit, around runs of like blocks, and lays out the stream between them.

The stream is a list of slots. All that one section makes and a later one reads has a slot: what each layer hands the
next, what all layers share, and small results of each layer, such as a side loss. What lies between two runs becomes a
stack of one layer, a *bridge*. Whatever needs no weights and no matmul is not sent, but made again where it is read.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spmdplan.layout.rules import Shape
from spmdplan.model.found.program import BATCH, STATE, WEIGHTS, FlatLoss
from spmdplan.model.found.rolling import Role, Rolled, roll
from spmdplan.passes.flat import Node, Unsure, Value, nodes_for
from spmdplan.passes.likeness import Likeness

_COSTLY = ("conv_general_dilated", "scan", "while")
_SMALL = 2**20  # entries that the stream may always take for a result of every layer
_SHARED_SHARE, _FEW_SHARED = 0.25, 2**14  # weights that all layers read are whole on every device, so they must be few

Blocks = Sequence[Sequence[Node]]


class Place(NamedTuple):
    slot: int
    layer: int | None = None  # where the slot holds a result of every layer


@dataclass
class Section:
    reads: dict[Value, Place] = field(default_factory=dict)
    writes: dict[int, Value] = field(default_factory=dict)  # by slot
    collects: dict[int, Value] = field(default_factory=dict)  # each goes into its layer's row of the slot
    rolled: Rolled | None = None  # None for the entry and the exit
    weights: list[Value] = field(default_factory=list)  # those that the entry or the exit reads


@dataclass
class Sections:
    entry: Section
    stacks: list[Section]
    exit: Section
    slots: list[tuple[Shape, Any]]


class SectionFinder:
    def __init__(self, program: FlatLoss, likeness: Likeness) -> None:
        self._program, self._likeness = program, likeness
        self._costly: set[Value] = set()
        for node in program.nodes:
            is_product = node.name == "dot_general" and node.params["dimension_numbers"][0][0]
            if is_product or node.name in _COSTLY or not self._costly.isdisjoint(node.inputs):
                self._costly.update(node.outputs)

    def is_made_once(self, value: Value) -> bool:
        is_work = value.sources & WEIGHTS or (value in self._costly and value.is_real)
        return bool(is_work and value.sources & BATCH and not value.sources & STATE)

    def rolled(self, blocks: Blocks) -> Rolled:
        return roll(blocks, self._program, self._likeness, lambda v: self.is_made_once(v) or v in self._program.parts)

    def sections(self, runs: Sequence[tuple[Blocks, Rolled]]) -> Sections:
        """The runs are in the program's order."""
        entry_nodes, bridge_nodes, exit_nodes = self._homes([blocks for blocks, _ in runs])
        starts = [first for _, rolled in runs for first, _ in rolled.handed.values() if not self.is_made_once(first)]
        entry_reads = self._leaves([*starts, *_outputs(entry_nodes)], entry_nodes)
        penalties = {value for own in self._program.penalties.values() for value in own}
        exit_reads = self._leaves(self._program.results, exit_nodes, penalties)
        if any(value.sources & STATE for value in entry_reads):
            raise Unsure("the layers' input depends on state that the loss changes")

        bridge_reads = [self._leaves(_outputs(nodes), nodes) for nodes in bridge_nodes]
        shared = (value for _, rolled in runs for value in rolled.shared.values())
        readers = Counter([*entry_reads, *exit_reads, *shared, *(value for own in bridge_reads for value in own)])

        def travels(value: Value) -> bool:
            return self.is_made_once(value) or (value in self._program.parts and readers[value] > 1)

        bridges = [roll([nodes], self._program, self._likeness, travels) for nodes in bridge_nodes]
        in_order = [own for pair in zip(bridges, (rolled for _, rolled in runs)) for own in pair]
        penalties.intersection_update(value for rolled in in_order for role in rolled.made for value in role)
        exit_reads = self._leaves(self._program.results, exit_nodes, penalties)
        sections = _Stream(in_order, [value for value in exit_reads if value.node]).laid_out()
        parts = self._program.parts
        sections.entry.weights = [v for v in (*entry_reads, *sections.entry.writes.values()) if v in parts]
        sections.exit.weights = [value for value in exit_reads if value in parts]
        self._check_shared_weights([rolled for _, rolled in runs], in_order)
        return sections

    def _homes(self, runs: Sequence[Blocks]) -> tuple[list[Node], list[list[Node]], list[Node]]:
        """The work that is in no run: the entry's, that of the bridge before each run, and the exit's."""
        run_of = {node: at for at, blocks in enumerate(runs) for block in blocks for node in block}
        after_a_run: set[Value] = set()
        for node in self._program.nodes:
            if node in run_of or not after_a_run.isdisjoint(node.inputs):
                after_a_run.update(node.outputs)
        first_reader: dict[Value, int] = {}
        entry, bridges, exit = list[Node](), [list[Node]() for _ in runs], list[Node]()
        for node in reversed(self._program.nodes):
            needed_by = run_of.get(node, min(first_reader.get(value, len(runs)) for value in node.outputs))
            for value in node.inputs:
                first_reader[value] = min(needed_by, first_reader.get(value, needed_by))
            if node not in run_of and any(map(self.is_made_once, node.outputs)):
                is_late = node.outputs[0] in after_a_run
                (exit if needed_by == len(runs) else bridges[needed_by] if is_late else entry).append(node)
        return entry[::-1], [nodes[::-1] for nodes in bridges], exit[::-1]

    def _leaves(self, wanted: Sequence[Value], own: Iterable[Node], given: Collection[Value] = ()) -> list[Value]:
        """The arguments, and the results of other sections, that a section with these nodes reads."""
        inside = set(own)

        def is_given(value: Value) -> bool:
            return value.node is None or value in given or (self.is_made_once(value) and value.node not in inside)

        read = (*wanted, *(value for node in nodes_for(wanted, is_given) for value in node.inputs))
        return list(dict.fromkeys(value for value in read if value.constant is None and is_given(value)))

    def _check_shared_weights(self, runs: Sequence[Rolled], every: Sequence[Rolled]) -> None:
        parts, own = self._program.parts, max(sum(value.size for value in rolled.weights) for rolled in runs)
        shared = {value: None for rolled in every for value in rolled.shared.values() if value in parts}
        if sum(value.size for value in shared) > max(_SHARED_SHARE * own, _FEW_SHARED):
            raise Unsure(f"several layers share {parts[max(shared, key=lambda value: value.size)].path}")


def _outputs(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.outputs]


class _Stream:
    """Gives out the slots. `stacks` has a bridge before each run. The first is empty, and the entry does its job."""

    def __init__(self, stacks: Sequence[Rolled], exit_reads: Sequence[Value]) -> None:
        self._stacks, self._exit_reads = stacks, exit_reads
        self._slots: list[tuple[Shape, Any]] = []
        self._places: dict[Value, Place] = {}
        self._last_read: dict[Value, int] = {}
        for at, rolled in enumerate(stacks):
            self._last_read |= dict.fromkeys((*rolled.shared.values(), *(v for v, _ in rolled.handed.values())), at)
        self._last_read |= dict.fromkeys(exit_reads, len(stacks))

    def laid_out(self) -> Sections:
        entry, later = Section(), {value for rolled in self._stacks for role in rolled.made for value in role}
        starts = {first for rolled in self._stacks for first, _ in rolled.handed.values()}
        for value in self._last_read:
            if value not in later or (value in starts and not value.sources & WEIGHTS):
                self._write(entry, value, value)
        sections = []
        for at in range(0, len(self._stacks), 2):
            bridge = self._bridge(at)
            run = self._run(at + 1, bridge if at else entry)
            sections += [bridge, run] if bridge.writes else [run]
        return Sections(entry, sections, Section({v: self._places[v] for v in self._exit_reads}), self._slots)

    def _bridge(self, at: int) -> Section:
        rolled = self._stacks[at]
        section = Section({given: self._places[value] for given, value in rolled.shared.items()}, rolled=rolled)
        done = (self._places[value] for value in rolled.shared.values() if self._last_read[value] == at)
        free = [place.slot for place in done if place.layer is None]
        for (value,), made in rolled.made.items():
            if value in self._last_read and value not in self._places:
                slot = next((slot for slot in free if self._slots[slot] == value.kind), None)
                free = [own for own in free if own != slot]
                self._write(section, value, made, slot)
        return section

    def _run(self, at: int, before: Section) -> Section:
        rolled = self._stacks[at]
        section = Section({given: self._places[value] for given, value in rolled.shared.items()}, rolled=rolled)
        for given, (first, role) in rolled.handed.items():
            slot, layer = self._places[first]
            is_read_again = self._last_read[first] > at or first in rolled.shared.values()
            if is_read_again or layer is not None or slot in section.writes:
                slot = self._copy(first, before)
            section.reads[given] = Place(slot)
            self._write(section, role[-1], rolled.made[role], slot)

        widest = max(given.size for given in rolled.handed)
        for role, made in rolled.made.items():
            wanted = [value for value in role if value in self._last_read and value not in self._places]
            if wanted == [role[-1]]:
                self._write(section, role[-1], made)
            elif wanted:
                self._collect(section, role, made, widest)
        return section

    def _copy(self, value: Value, before: Section) -> int:
        """A second slot with the value, which the section before fills."""
        place, slot = self._places[value], self._new_slot(value.shape, value)
        if place.slot in before.writes:
            before.writes[slot] = before.writes[place.slot]
        else:
            before.writes[slot] = given = Value(value.shape, value.dtype)
            before.reads[given] = place
        return slot

    def _write(self, section: Section, value: Value, made: Value, slot: int | None = None) -> None:
        _require_real(value)
        slot = self._new_slot(value.shape, value) if slot is None else slot
        section.writes[slot], self._places[value] = made, Place(slot)

    def _collect(self, section: Section, role: Role, made: Value, widest: int) -> None:
        if len(role) * made.size > max(2 * widest, _SMALL):
            raise Unsure(f"what follows the layers reads an array of shape {made.shape} from inside them")
        slot = self._new_slot((len(role), *made.shape), made)
        section.collects[slot] = made
        self._places = {value: Place(slot, layer) for layer, value in enumerate(role)} | self._places

    def _new_slot(self, shape: Shape, like: Value) -> int:
        _require_real(like)
        self._slots.append((shape, like.dtype))
        return len(self._slots) - 1


def _require_real(value: Value) -> None:
    if not value.is_real:
        raise Unsure(f"an array of {value.dtype}, which is not floating-point, passes between the layers")
