"""What a whole run costs, on this many devices and on others."""

import math

from spmdplan.config.schema import Pins
from spmdplan.errors import InputError
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Cluster
from spmdplan.planner.plan import make_plan, report_of
from spmdplan.report.plan_report import Budget, ComparedCount, PlanReport, RefusedCount


def budget(plan: PlanReport, tokens: int | None, tokens_per_step: int) -> Budget | None:
    """Only the steps are counted, and no start-up, checkpoint or failure."""
    if tokens is None:
        return None
    steps = math.ceil(tokens / tokens_per_step)
    hours = steps * plan.step_seconds / 3600
    return Budget(tokens, steps, days=hours / 24, device_hours=hours * plan.cluster.devices)


def compared(
    graph: Graph, cluster: Cluster, pins: Pins, tokens: int | None, tokens_per_step: int
) -> ComparedCount | RefusedCount:
    """One row of a comparison: the best plan for the same batch and pins, or why there is none."""
    try:
        plan = report_of(make_plan(graph, cluster, pins, with_remedies=False))
    except InputError as error:
        return RefusedCount(cluster.devices, str(error))
    whole_run = budget(plan, tokens, tokens_per_step)
    return ComparedCount(cluster.devices, plan.chosen, plan.tokens_per_second_per_device, plan.mfu, whole_run)
