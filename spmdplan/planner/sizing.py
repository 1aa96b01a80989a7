"""What a whole run costs, on this many devices and on others."""

import math
from collections.abc import Mapping
from typing import Any

from spmdplan.config.schema import Pins
from spmdplan.errors import InputError
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Cluster
from spmdplan.planner.plan import make_plan

_COMPARED = ("layout", "fits", "step_seconds", "tokens_per_second_per_device", "mfu", "memory_bytes")


def budget(plan: Mapping[str, Any], tokens: int | None, tokens_per_step: int) -> dict[str, Any] | None:
    """Steps alone: no start-up, checkpoint or failure is counted."""
    if tokens is None:
        return None
    steps = math.ceil(tokens / tokens_per_step)
    hours = steps * plan["step_seconds"] / 3600
    return {"tokens": tokens, "steps": steps, "days": hours / 24, "device_hours": hours * plan["cluster"]["devices"]}


def compared(graph: Graph, cluster: Cluster, pins: Pins, tokens: int | None, tokens_per_step: int) -> dict[str, Any]:
    """One row of a comparison: the best plan for the same batch and pins, or why there is none."""
    try:
        plan = make_plan(graph, cluster, pins, with_remedies=False).to_dict()
    except InputError as error:
        return {"devices": cluster.devices, "fits": False, "refused": str(error)}
    row = {"devices": cluster.devices, **{key: plan[key] for key in _COMPARED}}
    return row | {"budget": budget(plan, tokens, tokens_per_step)}
