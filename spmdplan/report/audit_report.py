"""Everything that an audit found, as typed values. Each `to_dict` gives the printed form of docs/audit.md."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from spmdplan.layout.axes import Axes
from spmdplan.layout.strategy import Strategy

FORMAT = 1


@dataclass(frozen=True)
class CompiledCollective:
    kind: str
    axes: Axes
    dtype: str
    bytes: int  # on one device: the larger of what goes in and what comes out
    count: int  # in each run of the module
    source: str  # the file and line that the collective comes from

    @property
    def step_bytes(self) -> int:
        return self.bytes * self.count

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"axes": list(self.axes)}


class TrafficGroup(NamedTuple):
    """The collectives whose bytes are added up and compared together."""

    kind: str
    axis: str
    dtype: str


@dataclass(frozen=True)
class Bytes:
    """One figure, as the plan gives it and as the compiler does."""

    planned: int
    compiled: int


class Cause(NamedTuple):
    """What a stretch of replayed time goes on: a kind of work, a transfer over mesh axes, or a wait for a transfer."""

    work: str | None = None  # "matmul", "attention", "fill", "other work" or "loop"
    axes: Axes = ()
    is_wait: bool = False

    def __str__(self) -> str:
        over = "+".join(self.axes)
        return self.work or (f"waiting on {over}" if self.is_wait else over)


@dataclass(frozen=True)
class Wait:
    """The collectives of one kind, set of axes and dtype."""

    kind: str
    axes: Axes
    dtype: str
    seconds: float  # on the links
    waiting: float  # the part of those seconds that no work hides

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"axes": list(self.axes)}


@dataclass(frozen=True)
class CostlyOp:
    op: str
    cause: Cause
    source: str
    count: int  # in each step
    seconds: float  # of all those runs

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"cause": str(self.cause)}


@dataclass(frozen=True)
class LaneSpan:
    op: str
    cause: Cause
    start: float
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"cause": str(self.cause)}


@dataclass(frozen=True)
class Lanes:
    """What the device and its links do during one layer, or during the whole step."""

    name: str  # "forward", "backward" or "step"
    seconds: float
    compute: tuple[LaneSpan, ...]
    communication: tuple[LaneSpan, ...]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "compute": [span.to_dict() for span in self.compute],
            "communication": [span.to_dict() for span in self.communication],
        }


@dataclass(frozen=True)
class Replay:
    """The time of a compiled step, and where that time goes. In each list, the largest come first."""

    seconds: float
    waiting: float
    causes: Mapping[Cause, float]
    waits: tuple[Wait, ...]
    ops: tuple[CostlyOp, ...]
    lanes: tuple[Lanes, ...]


@dataclass(frozen=True)
class AuditReport:
    compiler: str
    stand_ins: tuple[str, ...]
    strategy: Strategy
    peak: Bytes
    host: Bytes  # what a device keeps in its host's memory
    capacity_bytes: int
    all_traffic: Bytes
    traffic: Mapping[TrafficGroup, Bytes]
    collectives: tuple[CompiledCollective, ...]
    unplanned: tuple[CompiledCollective, ...]
    rematerializations: tuple[str, ...]  # XLA's log lines
    compiler_options: Mapping[str, Any]
    dropped_options: tuple[str, ...]
    planned_seconds: float
    replay: Replay | None  # None under the CPU's compiler

    @property
    def fits(self) -> bool:
        return self.peak.compiled <= self.capacity_bytes

    @property
    def ok(self) -> bool:
        return self.fits and not self.unplanned and not self.rematerializations

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "ok": self.ok,
            "compiler": self.compiler,
            "stand_ins": list(self.stand_ins),
            "layout": self.strategy.to_dict(),
            "memory_bytes": asdict(self.peak) | {"capacity": self.capacity_bytes},
            "host_bytes": asdict(self.host),
            "collective_bytes": asdict(self.all_traffic),
            "traffic": [group._asdict() | asdict(sent) for group, sent in self.traffic.items()],
            "collectives": [collective.to_dict() for collective in self.collectives],
            "unplanned": [collective.to_dict() for collective in self.unplanned],
            "rematerializations": list(self.rematerializations),
            "compiler_options": dict(self.compiler_options),
            "dropped_options": list(self.dropped_options),
            **self._times_dict(),
        }

    def _times_dict(self) -> dict[str, Any]:
        if (replay := self.replay) is None:
            return dict.fromkeys(("seconds", "causes", "waits", "ops", "lanes"))
        return {
            "seconds": {"planned": self.planned_seconds, "replayed": replay.seconds, "waiting": replay.waiting},
            "causes": {str(cause): seconds for cause, seconds in replay.causes.items()},
            "waits": [wait.to_dict() for wait in replay.waits],
            "ops": [op.to_dict() for op in replay.ops],
            "lanes": [lanes.to_dict() for lanes in replay.lanes],
        }
