"""The mesh axes, as one table. The pins, the mesh, the search, the reports and `verify` all read it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

Axes = tuple[str, ...]

# The logical names that mean something outside a model: a batch's rows, a row's tokens, and a stack's layers.
BATCH, LENGTH, LAYERS = "batch", "length", "layers"
EXPERTS = "experts"  # likewise, in a model whose experts are those of `spmdplan.nn`
HOST = "host"  # no mesh axis, but time is counted against it as against one: each device's link to its host's memory


class Holding(Enum):
    """What the devices along an axis hold of a weight."""

    COPY = auto()  # each has all of it, and ZeRO may share out its master copy and its moments
    PIECE = auto()  # each stores a piece, and the pieces are gathered for every use
    OWN_PART = auto()  # each computes with its own part, so nothing is gathered


@dataclass(frozen=True)
class Axis:
    name: str
    splits: str | None  # the logical name that it splits, or None if the planner picks names from the model's
    holds: Holding
    # Its place in the mesh, from the outermost. An axis that sends more often, or hides less of it, belongs further in.
    depth: int
    # A logical name of weights, of which each device along the axis computes with its own part, whatever it `holds`.
    shares_out: str | None = None


AXES = (
    Axis("dp", splits=BATCH, holds=Holding.COPY, depth=1),
    Axis("fsdp", splits=BATCH, holds=Holding.PIECE, depth=2),
    Axis("tp", splits=None, holds=Holding.OWN_PART, depth=5),
    Axis("cp", splits=LENGTH, holds=Holding.COPY, depth=4),
    Axis("pp", splits=LAYERS, holds=Holding.OWN_PART, depth=0),
    Axis("ep", splits=BATCH, holds=Holding.COPY, depth=3, shares_out=EXPERTS),
)


def _in_mesh_order(is_wanted: Callable[[Axis], bool]) -> Axes:
    return tuple(axis.name for axis in sorted(AXES, key=lambda axis: axis.depth) if is_wanted(axis))


@cache
def axes_that_split(name: str | None) -> Axes:
    return _in_mesh_order(lambda axis: axis.splits == name)


AXIS_NAMES = tuple(axis.name for axis in AXES)  # in the order that people read them
MESH_AXES = _in_mesh_order(lambda axis: True)
ROW_AXES = axes_that_split(BATCH)
EXPERT_AXES = _in_mesh_order(lambda axis: axis.shares_out == EXPERTS)
# These only split rows. A device's work is the same whichever does, and they differ in how they share out the state.
SHARING_AXES = tuple(axis for axis in ROW_AXES if axis not in EXPERT_AXES)
# Along these, devices see other tokens. The step numbers its replicas in this order, so the length's axis comes last.
DATA_AXES = ROW_AXES + axes_that_split(LENGTH)
COPY_AXES = _in_mesh_order(lambda axis: axis.holds is Holding.COPY)
GATHER_AXES = _in_mesh_order(lambda axis: axis.holds is Holding.PIECE)
COMPUTE_AXES = _in_mesh_order(lambda axis: axis.holds is Holding.OWN_PART)


def _mesh_orders() -> tuple[Axes, ...]:
    """Where a pipeline belongs among the axes that split rows depends on the microbatches, so each place is priced."""
    pipeline = axes_that_split(LAYERS)
    others = tuple(axis for axis in MESH_AXES if axis not in pipeline)
    return tuple((*others[:at], *pipeline, *others[at:]) for at in range(len(SHARING_AXES) + 1))


MESH_ORDERS = _mesh_orders()  # outermost first: neighbours on the last axis are neighbours in the machine
