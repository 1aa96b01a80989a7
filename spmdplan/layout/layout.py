"""A layout: what the planner returns and the runtime takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from spmdplan.layout.axes import Axes
from spmdplan.layout.cluster import Options
from spmdplan.layout.route import Placement, Route
from spmdplan.layout.rules import Names, Rules
from spmdplan.layout.strategy import Strategy


@dataclass(frozen=True)
class Pace:
    """How fast a device works and sends: enough to decide which matmul each collective runs beside."""

    flops_per_second: float
    attention_flops_per_second: float
    call_seconds: Mapping[str, float]  # by mesh axis: a gather's latency
    byte_seconds: Mapping[str, float]  # by mesh axis: its time for each byte of its result


@dataclass(frozen=True)
class Layout:
    strategy: Strategy
    mesh_order: Axes  # outermost first: the first axes are the ones that cross the network
    rules: Rules  # for activations, and for weights while they compute
    routes: Mapping[str, Route]  # by parameter
    replica_axes: Axes  # those along which each device differentiates its own part of the batch
    gradient_dtype: str  # in which the replicas' gradients cross devices
    pace: Pace | None  # None where the compiler is left to order a layer's collectives
    block_parts: int  # 2 if a block runs on each half of its rows, so that one's work hides the other's traffic
    batch_dimensions: tuple[Names, ...]  # of each leaf of the batch
    stream_dimensions: tuple[Names, ...]  # of each leaf of what one block hands the next
    # Under sequence parallelism in a model that does not name its activations: the sizes that a sequence may have.
    unnamed_sequences: frozenset[int]
    entry_reads: tuple[str, ...]  # the parameters that the model's entry uses
    exit_reads: tuple[str, ...]
    block_reads: tuple[str, ...]  # the leaves of the batch that its blocks use
    exit_gives_aux: bool
    blocks_give_aux: bool
    attention_kernels: frozenset[str]  # such as "cudnn"
    masks_documents: bool  # whether every attention keeps a row's documents apart
    chooses_experts: bool  # so that rounding can send a token elsewhere
    narrow_dtypes: tuple[str, ...]  # the 16-bit floats in which the backward pass computes
    groups_convolutions: bool  # whether the step has a grouped one: the model's own, or any in a pipeline
    has_linear_backward: bool  # as autodiff's is; a custom derivative may clip
    caveat: str | None  # why the microbatches may change the result
    redraws: bool  # whether the planner chose them, knowing that only their random draws differ
    compiler_options: Options  # the hardware file's

    @cached_property
    def places(self) -> dict[str, Placement]:
        return {path: route.place for path, route in self.routes.items()}

    @property
    def adds_in_matmuls(self) -> bool:
        return any(route.adds_in_matmul for route in self.routes.values())

    @property
    def is_exact(self) -> bool:
        """Whether the step is shown to give one device's result, for the random numbers that it draws."""
        return self.caveat is None or self.redraws

    @property
    def loss_scaling(self) -> bool:
        """A derivative that is not linear would see the scale, and give another result."""
        return "float16" in self.narrow_dtypes and self.has_linear_backward
