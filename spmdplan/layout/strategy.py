"""A strategy: the size of each mesh axis, and the other choices that `[parallel]` can pin."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

from spmdplan.layout.axes import AXIS_NAMES, COPY_AXES, MESH_AXES, ROW_AXES, SHARING_AXES, Axes
from spmdplan.layout.rules import ways

Remat = Literal["none", "selective", "full"]
ScheduleName = Literal["1f1b", "gpipe"]
Offload = Literal["none", "optimizer", "activations", "both"]

STATE_OFFLOADS, ACTIVATION_OFFLOADS = ("optimizer", "both"), ("activations", "both")

MAX_VIRTUAL_STAGES = 1024


@dataclass(frozen=True)
class Strategy:
    sizes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(MESH_AXES, 1), hash=False)  # in mesh order
    zero: int = 0
    sequence_parallel: bool = False
    microbatches: int = 1
    remat: Remat = "none"
    schedule: ScheduleName = "1f1b"
    virtual_stages: int = 1
    remat_layers: int | None = None  # how many of a stage's layers follow `remat`; None for all
    offload: Offload = "none"
    stage_layers: int | None = field(default=None, compare=False)  # no choice: how many "all" is, once that is known

    @classmethod
    def of(cls, **choices: Any) -> "Strategy":
        """From keys of `[parallel]`, such as `Strategy.of(tp=2, zero=1)`. Any other axis has size 1."""
        return cls().changed(**choices)

    def changed(self, **choices: Any) -> "Strategy":
        sizes = {axis: choices.pop(axis, size) for axis, size in self.sizes.items()}
        return replace(self, sizes=sizes, **choices)

    def to_dict(self) -> dict[str, Any]:
        """By the keys of `[parallel]`."""
        others = {own.name: getattr(self, own.name) for own in fields(self) if own.compare and own.name != "sizes"}
        if self.remat_layers is None:
            others["remat_layers"] = self.stage_layers
        return {axis: self.sizes[axis] for axis in AXIS_NAMES} | others

    def active(self, axes: Iterable[str] = MESH_AXES) -> Axes:
        """Those of the axes that split anything. Specs, rules and the Mesh name no others."""
        return tuple([axis for axis in axes if self.sizes[axis] > 1])

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def row_ways(self) -> int:
        """Among how many devices the batch's rows are shared out."""
        return ways(ROW_AXES, self.sizes)

    @cached_property
    def model_sizes(self) -> tuple[int, ...]:
        """The sizes of the axes that do more than split rows. With them, a device's work depends only on its rows."""
        return tuple([size for axis, size in self.sizes.items() if axis not in SHARING_AXES])

    @property
    def zero_axes(self) -> Axes:
        """The axes over which ZeRO shards the master weights and moments."""
        return self.active(COPY_AXES) if self.zero else ()

    # Tensor, context, pipeline and expert parallelism each have a mechanism of their own, which reads its size here.

    @property
    def tp(self) -> int:
        return self.sizes["tp"]

    @property
    def cp(self) -> int:
        return self.sizes["cp"]

    @property
    def pp(self) -> int:
        return self.sizes["pp"]

    @property
    def ep(self) -> int:
        return self.sizes["ep"]

    @property
    def chunks(self) -> int:
        """The runs of layers that a stage holds of each stack. One stage has nothing to interleave."""
        return self.virtual_stages if self.pp > 1 else 1

    @property
    def offloads_state(self) -> bool:
        """Whether the trained weights' master copies and their moments wait in the host's memory."""
        return self.offload in STATE_OFFLOADS

    @property
    def offloads_activations(self) -> bool:
        """Whether what the layers that follow `remat` keep waits there."""
        return self.offload in ACTIVATION_OFFLOADS

    def runs_of(self, following: int, depth: int) -> list[tuple[range, Remat, bool]]:
        """The loops over a chunk's places, if so many follow `remat`: each with its policy, and whether it offloads."""
        if self.remat == "none" and not self.offloads_activations:
            following = 0
        runs: list[tuple[range, Remat, bool]] = [
            (range(following), self.remat, self.offloads_activations),
            (range(following, depth), "none", False),
        ]
        return [run for run in runs if run[0]]

    @property
    def is_one_pass(self) -> bool:
        """Whether a step runs forward once and backward once, so that no gradient is added to an earlier one."""
        return self.microbatches == self.pp == 1
