"""Replays a compiled step in the order that its compiler scheduled it. One lane computes, and others transfer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spmdplan.checks.hlo import LIBRARIES
from spmdplan.checks.hlo_module import Computation, Instruction, Module, taken_share
from spmdplan.checks.op_times import FREE, OpTimes, Transfer
from spmdplan.layout.axes import Axes
from spmdplan.layout.cluster import Cluster
from spmdplan.ops.attention_kernels.blockwise import mean_turns
from spmdplan.report.audit_report import Cause, CostlyOp, Lanes, LaneSpan, Replay, Wait
from spmdplan.runtime.layers import PASSES

MOST_OPS = 20
_LEAST_DRAWN = 0.002  # of a picture's time
_PACKAGE = Path(__file__).parents[1]
_CALLED_BY_MODELS = (str(_PACKAGE / "nn"), str(_PACKAGE / "ops"))


class Span(NamedTuple):
    """A stretch of one lane."""

    start: float
    seconds: float
    op: Instruction
    cause: Cause
    transfer: Transfer | None = None  # what is sent, or waited for

    @property
    def lane(self) -> str | None:
        return self.transfer.lane if self.transfer else None


@dataclass
class Turn:
    """One run of a computation. Its times count from its own start."""

    seconds: float = 0
    compute: list[Span] = field(default_factory=list)  # with the waits
    links: list[Span] = field(default_factory=list)
    inner: list[tuple[Span, float, "Turn"]] = field(default_factory=list)  # each loop or call, its runs, and one run

    def all(self, runs: float = 1) -> Iterator[tuple["Turn", float]]:
        """This turn and those inside it, each with how often it runs."""
        yield self, runs
        for _, count, turn in self.inner:
            yield from turn.all(runs * count)

    @property
    def uses_links(self) -> bool:
        return any(turn.links for turn, _ in self.all())


def replay(text: str, cluster: Cluster, mesh_shape: Mapping[str, int]) -> Replay:
    """The seconds of a compiled module's step, and where they go. `mesh_shape` has the axes, outermost first."""
    module = Module(text)
    step = _Player(module, OpTimes(module, cluster, mesh_shape)).turn(module.entry)
    causes: dict[Cause, float] = defaultdict(float)
    for turn, runs in step.all():
        for span in turn.compute:
            causes[span.cause] += runs * span.seconds
    waits = _waits(step)
    return Replay(
        seconds=step.seconds,
        waiting=sum((wait.waiting for wait in waits), 0.0),
        causes={cause: causes[cause] for cause in sorted(causes, key=lambda cause: -causes[cause]) if causes[cause]},
        waits=waits,
        ops=_costliest_ops(module, step),
        lanes=_lanes(step),
    )


def _waits(step: Turn) -> tuple[Wait, ...]:
    """Those that are waited for longest come first."""

    def totals(lane: Callable[[Turn], list[Span]]) -> dict[tuple[str, Axes, str], float]:
        seconds: dict[tuple[str, Axes, str], float] = defaultdict(float)
        for turn, runs in step.all():
            for span in lane(turn):
                if transfer := span.transfer:
                    seconds[transfer.kind, transfer.axes, transfer.dtype] += runs * span.seconds
        return seconds

    sent, waited = totals(lambda turn: turn.links), totals(lambda turn: turn.compute)
    waits = (Wait(*key, seconds, waiting=waited.get(key, 0)) for key, seconds in sent.items())
    return tuple(sorted(waits, key=lambda wait: (-wait.waiting, -wait.seconds)))


def _costliest_ops(module: Module, step: Turn) -> tuple[CostlyOp, ...]:
    """Ops with the same name, cause and source line are counted together."""
    seconds: dict[tuple[str, Cause, str], float] = defaultdict(float)
    counts: dict[tuple[str, Cause, str], float] = defaultdict(float)
    for turn, runs in step.all():
        for span in turn.compute:
            key = _name(span), span.cause, _source(module, span.op)
            seconds[key] += runs * span.seconds
            counts[key] += runs
    costliest = sorted(seconds, key=lambda key: -seconds[key])[:MOST_OPS]
    return tuple(CostlyOp(*key, round(counts[key]), seconds[key]) for key in costliest)


class _Player:
    def __init__(self, module: Module, times: OpTimes) -> None:
        self._module, self._times = module, times

    def turn(self, computation: Computation) -> Turn:
        turn = Turn()
        flying: dict[str, Span] = {}  # the transfers under way, by the name of each value that stands for one
        for op in computation.values():
            carried = next((flying[name] for name in op.operands if name in flying), None)
            if op.opcode in ("while", "call", "conditional"):
                self._enter(turn, op)
            elif op.opcode.endswith("-done") or op.name.startswith("async-collective-done"):
                _wait(turn, carried)
            elif op.opcode in FREE or (carried and "calls=%async_collective_fusion" in op.line):
                if op.opcode not in FREE:  # a TPU weaves a part of the transfer into this work
                    self._work(turn, op, computation)
                if carried:
                    flying[op.name] = carried
            elif op.opcode.endswith("-start") and not op.operands:
                continue  # a SparseCore's kernel begins at its update, which brings its operands
            elif transfer := self._times.transfer(_started(op, computation), computation):
                start = max(turn.seconds, _links_free(turn, transfer.lane))
                span = Span(start, transfer.seconds, op, Cause(axes=transfer.axes), transfer)
                turn.links.append(span)
                if _is_asynchronous(op):
                    flying[op.name] = span
                else:
                    _wait(turn, span)
            elif not op.opcode.endswith(("-start", "-update")) or op.opcode == "fusion-start":
                self._work(turn, op, computation)  # a TPU's asynchronous copies and slices take no time from compute
        return turn

    def _work(self, turn: Turn, op: Instruction, computation: Computation) -> None:
        seconds, cause = self._times.work(op, computation)
        turn.compute.append(Span(turn.seconds, seconds, op, Cause(cause)))
        turn.seconds += seconds

    def _enter(self, turn: Turn, op: Instruction) -> None:
        """Plays a loop, a call or a `cond`. A `cond` takes its longest branch."""
        module = self._module
        if op.opcode == "conditional":
            branches = map(self.turn, module.branches(op))
            runs, inner = float(taken_share(op)), max(branches, key=lambda branch: branch.seconds)
        elif op.opcode == "while":
            runs = mean_turns(op.scope) or module.trips(op)
            inner = self.turn(module.called(op, "body") if runs else {})
        else:
            runs, inner = 1, self.turn(module.called(op, "to_apply"))
        for span in {span.lane: span for span in turn.links}.values() if inner.uses_links else ():
            _wait(turn, span)
        turn.inner.append((Span(turn.seconds, runs * inner.seconds, op, Cause("loop")), runs, inner))
        turn.seconds += runs * inner.seconds


def _started(op: Instruction, computation: Computation) -> Instruction:
    return computation[op.operands[0]] if op.opcode.endswith("-update") else op


def _is_asynchronous(op: Instruction) -> bool:
    is_start = op.opcode.endswith(("-start", "-update")) or op.name.startswith("async-collective-start")
    return is_start and '"is_sync":true' not in op.line


def _links_free(turn: Turn, lane: str) -> float:
    return next((span.start + span.seconds for span in reversed(turn.links) if span.lane == lane), 0)


def _wait(turn: Turn, sending: Span | None) -> None:
    """Each part of the wait is put down to the transfer that holds the links then, which may be an earlier one."""
    if sending is None:
        return
    for span in turn.links[: turn.links.index(sending) + 1]:
        if span.lane == sending.lane and (end := span.start + span.seconds) > turn.seconds:
            cause = Cause(axes=span.cause.axes, is_wait=True)
            turn.compute.append(span._replace(start=turn.seconds, seconds=end - turn.seconds, cause=cause))
            turn.seconds = end


def _name(span: Span) -> str:
    """What the op does, its largest result, and the pass over the layers that it belongs to."""
    op = span.op
    if span.transfer:
        name = span.transfer.kind
    elif span.cause.work in ("matmul", "attention"):
        name = span.cause.work
    else:
        name = op.scope.rpartition("/")[2] or op.opcode
    if op.arrays and span.cause.work != "attention":
        largest = max(op.arrays, key=lambda array: array.bytes)
        name += f" to {largest.dtype}{[side for side in largest.shape if side > 1]}"
    passes = [word for word, mark in PASSES.items() if mark in op.scope]
    return ", ".join([name, *passes])


def _source(module: Module, op: Instruction) -> str:
    """The model's own line if the op has one, and otherwise the line of spmdplan that made it."""
    places = [place for place in module.stack(op) if not place.startswith(LIBRARIES)]
    caller = next((place for place in places if not place.startswith(_CALLED_BY_MODELS)), "")
    is_model = caller and not Path(caller).is_relative_to(_PACKAGE)
    return caller if is_model else next(iter(places), "")


def _lanes(step: Turn) -> tuple[Lanes, ...]:
    """One turn of each pass's loop over layers. A step with no such loop is drawn whole."""
    loops = [(span.op.scope, inner) for turn, _ in step.all() for span, _, inner in turn.inner]
    layers = {name: inner for name, mark in PASSES.items() for scope, inner in loops if scope.endswith(f"{mark}/while")}
    return tuple(_lanes_of(name, turn) for name, turn in (layers or {"step": step}).items())


def _lanes_of(name: str, turn: Turn) -> Lanes:
    def drawn(lane: Iterable[Span]) -> tuple[LaneSpan, ...]:
        visible = [span for span in lane if span.seconds >= _LEAST_DRAWN * turn.seconds]
        visible.sort(key=lambda span: span.start)
        return tuple(LaneSpan(_name(span), span.cause, span.start, span.seconds) for span in visible)

    inner_loops = [span for span, _, _ in turn.inner]
    return Lanes(name, turn.seconds, compute=drawn(turn.compute + inner_loops), communication=drawn(turn.links))
