"""Everything that a plan says, as typed values.

The text, the pictures, the checks and the saved file all read these attributes. Each `to_dict` gives only the printed
form that docs/planner.md describes, and no code reads a plan back from that form.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from spmdplan.layout.axes import Axes
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.rules import Shape, Spec
from spmdplan.layout.strategy import Strategy
from spmdplan.report.comparison_report import Budget, Deadline, DeviceKind

FORMAT = 1


@dataclass(frozen=True)
class LoraDescription:
    rank: int
    alpha: float
    targets: tuple[str, ...] | None  # None for every matrix of the blocks but a router

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"targets": self.targets and list(self.targets)}


@dataclass(frozen=True)
class ModelDescription:
    """The model and the batch that a config asks for."""

    family: str
    preset: str | None
    pretrained: str | None
    sizes: Mapping[str, Any]  # by key of `[model]`; each family has keys of its own
    overridden: tuple[str, ...]  # the sizes that differ from those of the preset or of `config`
    seq_len: int
    global_batch: int
    mask_documents: bool
    precision: str
    gradient_dtype: str
    config: str | None = None
    revision: str | None = None  # the commit of `pretrained` or `config`, if that is on the hub
    lora: LoraDescription | None = None

    def to_dict(self) -> dict[str, Any]:
        copies = {"sizes": copy.deepcopy(dict(self.sizes)), "overridden": list(self.overridden)}
        return vars(self) | copies | {"lora": self.lora and self.lora.to_dict()}


@dataclass(frozen=True)
class ClusterDescription:
    device: str
    devices: int
    devices_per_node: int
    platform: str
    former_name: str | None  # under which a plan for this hardware may have been saved

    @classmethod
    def of(cls, cluster: Cluster) -> "ClusterDescription":
        hardware = cluster.hardware
        in_node = min(cluster.devices, hardware.devices_per_node)
        return cls(hardware.name, cluster.devices, in_node, hardware.platform, hardware.former_name)

    def to_dict(self) -> dict[str, Any]:
        return {"device": self.device, "devices": self.devices, "devices_per_node": self.devices_per_node}


@dataclass(frozen=True)
class Memory:
    """Bytes on each device."""

    peak: int
    reserve: int  # the part of the capacity that is kept free for fragmentation and the runtime
    capacity: int
    by_kind: Mapping[str, int]  # such as parameters and activations, which add up to the peak
    host: int = 0  # what it keeps in its host's memory, which is no part of the peak
    host_needed: int = 0  # that, a checkpoint's copy of the state, and the system's share
    host_excess: int = 0  # by how much that memory is too small

    @property
    def spare(self) -> int:
        """Below zero if the plan does not fit."""
        return self.capacity - self.reserve - self.peak

    def to_dict(self) -> dict[str, int]:
        return {
            "peak": self.peak,
            "reserve": self.reserve,
            "capacity": self.capacity,
            **self.by_kind,
            "host": self.host,
        }


@dataclass(frozen=True)
class Candidate:
    """A strategy and its price."""

    strategy: Strategy
    fits: bool
    step_seconds: float
    memory: Memory

    def to_dict(self) -> dict[str, Any]:
        return {
            "layout": self.strategy.to_dict(),
            "fits": self.fits,
            "step_seconds": self.step_seconds,
            "memory_bytes": self.memory.to_dict(),
        }


@dataclass(frozen=True)
class Alternative:
    """A runner-up, and why it lost."""

    candidate: Candidate
    why: str

    def to_dict(self) -> dict[str, Any]:
        return self.candidate.to_dict() | {"why": self.why}


@dataclass(frozen=True)
class Sharding:
    """How one parameter is split, or the same parameter of every layer."""

    paths: tuple[str, ...]
    dimensions: tuple[str, ...]
    spec: Spec  # of the master copy
    compute_spec: Spec  # while the model uses the parameter
    unpadded_spec: Spec  # one that divides its own shape
    shape: Shape
    padded_shape: Shape
    pieces: tuple[int, ...]  # the sizes of a fused weight's pieces, each of which is split by itself

    def to_dict(self) -> dict[str, Any]:
        return {
            "dimensions": list(self.dimensions),
            "spec": [list(axes) for axes in self.spec],
            "compute_spec": [list(axes) for axes in self.compute_spec],
            "unpadded_spec": [list(axes) for axes in self.unpadded_spec],
            "shape": list(self.shape),
            "padded_shape": list(self.padded_shape),
            "pieces": list(self.pieces),
        }


@dataclass(frozen=True)
class StackDescription:
    layers: int
    period: int  # after how many layers its pattern repeats
    found: bool  # whether it came from the trace

    def to_dict(self) -> dict[str, Any]:
        return {"layers": self.layers, "found": self.found}


@dataclass(frozen=True)
class PlannedCollective:
    kind: str
    axes: Axes
    dtype: str
    bytes: int  # on one device: the larger of what goes in and what comes out
    count: int  # in each step
    why: str

    @property
    def step_bytes(self) -> int:
        return self.bytes * self.count

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"axes": list(self.axes)}


@dataclass(frozen=True)
class ComparedCount:
    """A row of a comparison: the best plan for another cluster."""

    kind: DeviceKind
    devices: int
    best: Candidate
    tokens_per_second_per_device: float
    mfu: float
    budget: Budget | None

    def meets(self, deadline: Deadline) -> bool:
        return self.best.fits and self.budget is not None and self.budget.days <= deadline.latest_days

    def to_dict(self, deadline: Deadline | None) -> dict[str, Any]:
        return {
            **self.kind.to_dict(),
            "devices": self.devices,
            "layout": self.best.strategy.to_dict(),
            "fits": self.best.fits,
            "step_seconds": self.best.step_seconds,
            "tokens_per_second_per_device": self.tokens_per_second_per_device,
            "mfu": self.mfu,
            "memory_bytes": self.best.memory.to_dict(),
            "spare_bytes": self.best.memory.spare,
            "budget": self.budget.to_dict() if self.budget else None,
            "meets_deadline": self.meets(deadline) if deadline else None,
        }


@dataclass(frozen=True)
class RefusedCount:
    """A row of a comparison: a cluster on which no layout keeps the pins and divides the batch."""

    kind: DeviceKind
    devices: int
    reason: str

    def to_dict(self, deadline: Deadline | None) -> dict[str, Any]:
        refusal = {"fits": False, "refused": self.reason, "meets_deadline": False if deadline else None}
        return {**self.kind.to_dict(), "devices": self.devices, **refusal}


@dataclass(frozen=True)
class PlanReport:
    cluster: ClusterDescription
    parameters: int  # their count, unpadded
    active_parameters: int  # those that one token uses: all but the experts that it does not choose

    strategy: Strategy
    mesh_order: Axes  # outermost first
    crosses_network: Axes
    pinned: tuple[str, ...]  # the keys of `[parallel]` that were given
    pinned_rules: Mapping[str, Axes]
    rules: Mapping[str, Axes]
    shardings: Mapping[str, Sharding]  # by parameter, or by a label for those of all the layers
    stacks: tuple[StackDescription, ...]
    stages: tuple[tuple[int, ...], ...]  # the layers on each pipeline stage
    collectives: tuple[PlannedCollective, ...]  # those that send the most come first

    fits: bool
    memory: Memory
    step_seconds: float
    seconds: Mapping[str, float]  # by cause: "compute", "bubble", each mesh axis, and "host"
    tokens_per_second_per_device: float
    unit: Literal["tokens", "rows"]  # what that rate counts
    mfu: float

    candidates: int  # how many strategies keep the pins
    alternatives: tuple[Alternative, ...]

    # These are words for people. They may change in any release, so no code decides anything from them.
    bound: str
    kernels: tuple[str, ...]
    eliminated: Mapping[str, int]  # how many candidates lost by each cause
    notes: tuple[str, ...]
    remedies: tuple[str, ...] = ()

    # The planner does not know these, so its caller adds them.
    model: ModelDescription | None = None
    budget: Budget | None = None
    comparison: tuple[ComparedCount | RefusedCount, ...] = ()
    deadline: Deadline | None = None

    @property
    def chosen(self) -> Candidate:
        return Candidate(self.strategy, self.fits, self.step_seconds, self.memory)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "model": self.model.to_dict() if self.model else None,
            "cluster": self.cluster.to_dict(),
            "parameters": self.parameters,
            "active_parameters": self.active_parameters,
            **self.chosen.to_dict(),
            "tokens_per_second_per_device": self.tokens_per_second_per_device,
            "unit": self.unit,
            "mfu": self.mfu,
            "seconds": dict(self.seconds),
            "bound": self.bound,
            "mesh_order": list(self.mesh_order),
            "crosses_network": list(self.crosses_network),
            "pinned_rules": {name: list(axes) for name, axes in self.pinned_rules.items()},
            "pinned": list(self.pinned),
            "rules": {name: list(axes) for name, axes in self.rules.items()},
            "kernels": list(self.kernels),
            "shardings": {path: own.to_dict() for own in self.shardings.values() for path in own.paths},
            "stacks": [stack.to_dict() for stack in self.stacks],
            "stages": [list(layers) for layers in self.stages],
            "collectives": [collective.to_dict() for collective in self.collectives],
            "candidates": self.candidates,
            "alternatives": [alternative.to_dict() for alternative in self.alternatives],
            "eliminated": dict(self.eliminated),
            "budget": self.budget.to_dict() if self.budget else None,
            "comparison": [row.to_dict(self.deadline) for row in self.comparison],
            "deadline": self.deadline.to_dict() if self.deadline else None,
            "notes": list(self.notes),
            "remedies": list(self.remedies),
        }
