"""Plans a user's model, with the blocks that are found in its trace where that is safe and helps."""

import copy

from spmdplan.config.schema import Pins
from spmdplan.errors import InputError
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import ROW_AXES
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.rules import ways
from spmdplan.model.found.objective import FoundObjective
from spmdplan.model.objective import Objective
from spmdplan.passes.flat import Unsure
from spmdplan.planner.cost.rules import RuleBook
from spmdplan.planner.plan import Plan, layout_of, make_plan, report_of, trace

_HEAVY_ENTRY = 0.2  # of the matmuls. The step runs the entry twice, which a model with no stack is spared.
_CLEARLY_FASTER = 0.9
_TOY_MFU = 0.05  # below this, a step's time is mostly that of launching kernels, which says nothing of a real size


def plan_own_model(written: Objective, cluster: Cluster, pins: Pins) -> tuple[Objective, Plan]:
    """The plan, and the objective that it is for."""

    def as_written(doubt: str | None) -> tuple[Objective, Plan]:
        objective = copy.copy(written)
        objective.doubt = doubt
        return objective, make_plan(trace(objective, cluster, pins), cluster, pins)

    if written.is_staged:
        return as_written(None)
    try:
        found = FoundObjective(written, cuts_fused=cluster.devices > 1 and pins.tp != 1)
        is_plain = not (found.stacks or found.had_constraints) and all(bundle.is_plain for bundle in found.bundles)
        graph, doubt = None if is_plain else trace(found, cluster, pins), found.doubt
    except Exception as error:  # Whatever the model raises, it raises again as it is written.
        graph, doubt = None, _reason(error)
    if graph is None:
        return as_written(doubt)

    try:
        plan = make_plan(graph, cluster, pins)
    except InputError as error:  # A pinned rule may name a dimension of a single layer.
        if not pins.rules:
            raise
        try:
            return as_written("the pinned rules name dimensions of single layers")
        except InputError:
            raise error from None
    try:
        layout = layout_of(plan)
        replicas = ways((axis for axis in layout.replica_axes if axis in ROW_AXES), layout.strategy.sizes)
        found.require_part(replicas * layout.strategy.microbatches)
    except Exception as error:
        return as_written(_reason(error))

    if _may_gain_as_written(found, graph, pins) or not (found.stacks or found.had_constraints or plan.fits):
        try:
            other = as_written(found.doubt or "it is faster with its layers left as they are")
        except InputError:  # a pin needs the stack
            return found, plan
        mine, theirs = report_of(plan), report_of(other[1])
        is_faster = theirs.step_seconds < _CLEARLY_FASTER * mine.step_seconds
        if theirs.fits and (not mine.fits or (is_faster and (theirs.mfu > _TOY_MFU or (pins.tp or 1) > 1))):
            return other
    return found, plan


def _may_gain_as_written(found: FoundObjective, graph: Graph, pins: Pins) -> bool:
    """A block of one matmul leaves tp nothing to split, where two such layers would split by column and then by row."""
    if not found.stacks or found.had_constraints or (pins.pp or 1) > 1 or pins.remat not in (None, "none"):
        return False
    book = RuleBook(graph, pins.rules)
    return found.entry_share > _HEAVY_ENTRY or (pins.tp != 1 and book.in_block.isdisjoint(book.splittable))


def _reason(error: Exception) -> str:
    if isinstance(error, Unsure):
        return str(error)
    return (
        f"its trace could not be taken apart ({type(error).__name__}: {next(iter(str(error).splitlines()), '')[:200]})"
    )
