"""What a plan's pictures show beyond its report: the prices of candidates that lost, and the pipeline's timeline."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from spmdplan.report.plan_report import Candidate


class StageWork(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    ALTERNATING = auto()  # forward and backward in turn, in steps too small to draw


class StageSpan(NamedTuple):
    start: int
    end: int
    work: StageWork
    microbatch: int | None  # None if the span covers several


@dataclass(frozen=True)
class Timeline:
    """One step of a pipeline. The forward half of a tick takes one unit of time, and the backward half takes two."""

    length: int
    stages: tuple[tuple[StageSpan, ...], ...]


@dataclass(frozen=True)
class Survey:
    candidates: tuple[Candidate, ...]  # all of them, or a random sample
    timeline: Timeline | None  # None if there is no pipeline
