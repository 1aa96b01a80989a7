"""From a traced loss to its sections, and to the bundles in which the step holds their weights."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spmdplan.layout.rules import Shape
from spmdplan.model.bundles import Bundle, counting
from spmdplan.model.found.pieces import with_pieces
from spmdplan.model.found.program import BATCH, WEIGHTS, Arguments, FlatLoss, WeightPart, flat_loss
from spmdplan.model.found.repeats import Repeats, Run
from spmdplan.model.found.rolling import Rolled
from spmdplan.model.found.sections import Blocks, Section, SectionFinder, Sections
from spmdplan.passes.arrangement import Arrangement
from spmdplan.passes.flat import Node, Unsure
from spmdplan.passes.jaxprs import ELEMENTWISE, Jaxpr
from spmdplan.passes.likeness import Likeness

_MOST_RUNS = 6
_LEAST_SHARE = 0.05  # of the largest run's matmuls: a smaller run is not worth its slots in the stream
_NOTHING_REPEATS = "no two layers in a row are alike"


class Traced(NamedTuple):
    """A loss, whose arguments are all the model's arrays by path, the batch and a key."""

    jaxpr: Jaxpr
    arguments: Arguments
    wanted: Sequence[int]  # which of its results count


@dataclass(frozen=True)
class Found:
    program: FlatLoss
    sections: Sections
    bundles: tuple[Bundle, ...]  # of all the weights, in the model's order
    stack_bundles: tuple[tuple[Bundle, ...], ...]  # of each stack
    entry_share: float  # of the matmuls
    doubt: str | None  # why there is no stack, if there is none

    @property
    def outline(self) -> object:
        """All that must be the same at another size of the batch, for the step to use both."""
        path_of = {value: path for path, value in self.program.arguments.arrays.items()}
        rolled = [stack.rolled for stack in self.sections.stacks if stack.rolled]
        stacks = [
            (own.layers, len(own.keys), [list(map(path_of.get, r)) for r in own.fixed.values()]) for own in rolled
        ]
        return self.stack_bundles, self.bundles, stacks, tuple((len(s), d) for s, d in self.sections.slots)


class _Candidate(NamedTuple):
    run: Run
    blocks: Blocks
    rolled: Rolled
    work: float
    bundles: tuple[Bundle, ...]

    @property
    def is_scanned(self) -> bool:
        """Whether the user has stacked its weights."""
        return not all(bundle.is_looped for bundle in self.bundles)


def find(traced: Traced, kind_of: Callable[[str], Hashable], cuts_fused: bool) -> Found:
    """`kind_of` is as for `Repeats`. With no stack, the result is only an exit, and `doubt` says why."""
    doubts: list[str] = []
    for by_index in (False, True):
        try:
            if found := _Finder(traced, kind_of, cuts_fused, doubts).with_stacks(by_index):
                return found
        except Unsure as doubt:
            doubts.append(str(doubt))
    return _Finder(traced, kind_of, cuts_fused, doubts).without_stacks()


def blocks_in_a_repeat(bundles: Sequence[Bundle]) -> int:
    """How many of the user's layers one repeat holds, as far as their paths show."""
    counted = [counting(bundle.paths) if len(bundle.paths) > 1 else None for bundle in bundles]
    series = [own for own in counted if own]
    if len(series) < len(bundles) or len({before for before, _, _ in series}) != 1:
        return 1
    firsts = {numbers.start for _, numbers, _ in series}
    return len(firsts) if {numbers.step for _, numbers, _ in series} == {len(firsts)} else 1


class _Finder:
    def __init__(self, traced: Traced, kind_of: Callable[[str], Hashable], cuts_fused: bool, doubts: list[str]) -> None:
        self._traced, self._kind_of, self._cuts_fused, self._doubts = traced, kind_of, cuts_fused, doubts
        self._shapes = {path: x.shape for path, x in traced.arguments.arrays.items() if x.sources == WEIGHTS}

    def without_stacks(self) -> Found:
        program, doubt = self._program(False, set(self._shapes)), next(iter(self._doubts), _NOTHING_REPEATS)
        if program.rematted:  # with no stack, the planner has no remat to put in its place
            raise Unsure(doubt)
        likeness = Likeness()
        for node in program.nodes:
            likeness.of_node(node)  # which refuses a derivative that cannot be run again
        read = [value for node in program.nodes for value in node.inputs if value in program.parts]
        sections = Sections(
            Section(), [], Section(weights=read + [v for v in program.results if v in program.parts]), []
        )
        return self._found(program, sections, 0, doubt)

    def with_stacks(self, by_index: bool) -> Found | None:
        kept_whole: set[str] = set()
        while True:
            program = self._program(by_index, kept_whole)
            if by_index and not program.sliced:
                return None
            likeness = Likeness()
            repeats, section_finder = Repeats(program, likeness, self._kind_of), SectionFinder(program, likeness)
            runs = sorted(
                self._runs(program, repeats, section_finder, 0, len(repeats.nodes)), key=lambda own: -own.work
            )
            runs = [own for own in runs if own.is_scanned or own.work >= _LEAST_SHARE * runs[0].work][:_MOST_RUNS]
            stacked = {path for own in runs for bundle in own.bundles for path in bundle.paths}
            # Outside the stacks, a loop or a checkpoint stays as the user wrote it.
            outside = program.sliced.union(*filter(stacked.isdisjoint, program.rematted)) - stacked
            if not runs or outside <= kept_whole:
                break
            kept_whole |= outside

        for count in dict.fromkeys([len(runs), 1] if runs else []):  # all of them, or else the largest alone
            chosen = sorted(runs[:count], key=lambda own: own.run)
            try:
                sections = section_finder.sections([(own.blocks, own.rolled) for own in chosen])
                share = _work(repeats.nodes[: chosen[0].run.start]) / (_work(repeats.nodes) or 1)
                return self._found(program, sections, share, None)
            except Unsure as doubt:
                self._doubts.insert(0, str(doubt))
        return None

    def _program(self, by_index: bool, kept_whole: set[str]) -> FlatLoss:
        program = flat_loss(*self._traced, by_index, kept_whole)
        return with_pieces(program) if self._cuts_fused else program

    def _runs(
        self, program: FlatLoss, repeats: Repeats, section_finder: SectionFinder, start: int, stop: int
    ) -> Iterator[_Candidate]:
        """The best run in a span, and then those on either side of it."""
        for run in repeats.proposals(start, stop):
            blocks = repeats.blocks(run)
            try:
                rolled = section_finder.rolled(blocks)
                bundles = self._stack_bundles(program, rolled)
                if not bundles:
                    raise Unsure("the layers that are alike have no weights of their own")
            except Unsure as doubt:
                self._doubts.append(str(doubt))
                continue
            if not rolled.is_chain:  # such as the projections of a query, a key and a value
                continue
            yield _Candidate(run, blocks, rolled, run.repeats * _work(blocks[0]), bundles)
            yield from self._runs(program, repeats, section_finder, start, run.start)
            yield from self._runs(program, repeats, section_finder, run.stop, stop)
            return

    def _stack_bundles(self, program: FlatLoss, rolled: Rolled) -> tuple[Bundle, ...]:
        roles = ([program.parts[value] for value in role] for role in rolled.weights.values())
        bundles = tuple(dict.fromkeys(map(self._stack_bundle, roles)))
        _by_path(bundles)
        return bundles

    def _stack_bundle(self, role: Sequence[WeightPart]) -> Bundle:
        first = role[0]
        shape, cut = self._shapes[first.path], first.piece[0] if first.piece else None
        if len({(self._kind_of(part.path), part.piece) for part in role}) > 1:
            raise Unsure(f"{first.path} is not held or trained as its peers in the other layers are")
        if not any(part.layer for part in role):
            return Bundle(tuple(part.path for part in role), Arrangement(shape, cut=cut), is_looped=True)
        at = first.layer[0] if first.layer else 0
        if list(role) != [first._replace(layer=(at, layer)) for layer in range(shape[at])]:
            raise Unsure(f"the layers do not take the slices of {first.path} one each, in order")
        return Bundle((first.path,), Arrangement(shape, at, cut))

    def _found(self, program: FlatLoss, sections: Sections, entry_share: float, doubt: str | None) -> Found:
        by_stack = tuple(self._stack_bundles(program, stack.rolled) for stack in sections.stacks if stack.rolled)
        bundles = _by_path([bundle for own in by_stack for bundle in own])
        unstacked = {}
        for part in (program.parts[value] for value in (*sections.entry.weights, *sections.exit.weights)):
            if part.path in bundles or part.layer:
                raise Unsure(f"{part.path} is read outside its layer too")
            unstacked[part.path] = part.piece[0] if part.piece else None
        every = (
            bundles.get(path) or Bundle((path,), Arrangement(shape, cut=unstacked.get(path)))
            for path, shape in self._shapes.items()
        )
        return Found(program, sections, tuple({id(own): own for own in every}.values()), by_stack, entry_share, doubt)


def _by_path(bundles: Sequence[Bundle]) -> Mapping[str, Bundle]:
    found: dict[str, Bundle] = {}
    for bundle in bundles:
        for path in bundle.paths:
            if path in found:
                raise Unsure(f"some layers share {path}")
            found[path] = bundle
    return found


def _work(nodes: Sequence[Node]) -> float:
    """About the multiplications of their matmuls with weights."""

    def rows(shape: Shape) -> int:
        return math.prod(shape[:-1])

    total = 0.0
    for node in nodes:
        activations = [value for value in node.inputs if value.sources & BATCH and value.is_real]
        if activations and node.name not in ELEMENTWISE and node.name != "concatenate":
            weights = sum(value.size for value in node.inputs if value.sources == WEIGHTS)
            total += weights * min(rows(value.shape) for value in (activations[0], node.outputs[0]))
    return total
