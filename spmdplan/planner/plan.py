"""A plan: the chosen layout, and the document that explains it."""

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from spmdplan.config.schema import Pins
from spmdplan.errors import DoesNotFitError
from spmdplan.graph.trace import Graph
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.layout import Layout, Placement, Strategy
from spmdplan.layout.rules import LENGTH, padded_shape
from spmdplan.layout.schedule import IDLE, Schedule
from spmdplan.nn.objective import Objective
from spmdplan.planner.notes import notes
from spmdplan.planner.pricing import Price, Pricer
from spmdplan.planner.remedies import remedies
from spmdplan.planner.search import Search
from spmdplan.planner.space import Space
from spmdplan.report.plan import misfit_text, plan_text

FORMAT = 1


@dataclass(frozen=True, repr=False)
class Plan:
    """`to_dict()` is what `spmdplan plan --json` prints, and `str()` what it shows."""

    _layout: Layout
    _document: dict[str, Any]

    @property
    def fits(self) -> bool:
        return self._document["fits"]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._document)

    def __repr__(self) -> str:
        return plan_text(self._document)


def layout_of(plan: Plan) -> Layout:
    return plan._layout


def described(plan: Plan, model: Mapping[str, Any]) -> Plan:
    """The plan, with what a config says of its model."""
    return Plan(plan._layout, plan._document | {"model": dict(model)})


def require_fit(plan: Plan) -> None:
    if not plan.fits:
        raise DoesNotFitError(misfit_text(plan._document))


def make_plan(objective: Objective, cluster: Cluster, pins: Pins) -> Plan:
    graph = Graph(
        objective, cluster.hardware.platform if cluster.hardware.fused_attention else "cpu", pins.remat or "none"
    )
    space = Space(graph, cluster.devices, pins)
    pricer = Pricer(graph, cluster, pins.rules)
    ranking = Search(pricer, space).ranking()
    best = ranking.best
    layout = pricer.layout(best.strategy)
    lengths = (size for t in graph.batch for name, size in zip(t.names, t.shape) if name == LENGTH)
    device_seconds = best.step_seconds * cluster.devices
    collectives = sorted(pricer.collectives(best.strategy), key=lambda c: -c.bytes * c.count)
    document = {
        "format": FORMAT,
        "model": None,
        "cluster": {"device": cluster.hardware.name, "devices": cluster.devices},
        "parameters": sum(math.prod(tensor.shape) for tensor in graph.parameters.values()),
        **_summary(best),
        "tokens_per_second_per_device": objective.rows * next(lengths, 1) / device_seconds,
        "mfu": pricer.model_flops / device_seconds / pricer.peak_flops,
        "seconds": best.seconds,
        "pinned": [key for key, value in pins if value not in (None, {})],
        "rules": {name: list(axes) for name, axes in layout.rules.pairs},
        "kernels": sorted(
            {op.kernel.name for s in graph.segments for op in s.forward if op.kernel and op.kernel.spans}
        ),
        "shardings": {path: _sharding(place, best.strategy) for path, place in layout.parameters.items()},
        "stages": _stages(best.strategy, objective.layers),
        "collectives": [collective._asdict() | {"axes": list(collective.axes)} for collective in collectives],
        "candidates": ranking.candidates,
        "alternatives": [_summary(price) for price in ranking.alternatives],
        "notes": notes(pricer, layout, pins),
        "remedies": [] if best.fits else remedies(pricer, pins, best),
    }
    return Plan(layout, document)


def _summary(price: Price) -> dict[str, Any]:
    return {
        "layout": asdict(price.strategy),
        "fits": price.fits,
        "step_seconds": price.step_seconds,
        "memory_bytes": price.memory_bytes,
    }


def _sharding(place: Placement, strategy: Strategy) -> dict[str, Any]:
    return {
        "dimensions": list(place.dimensions),
        "spec": [list(axes) for axes in place.stored],
        "compute_spec": [list(axes) for axes in place.compute],
        "shape": list(place.shape),
        "padded_shape": list(padded_shape(place.arranged_shape(strategy), place.stored, strategy.sizes)),
    }


def _stages(strategy: Strategy, layers: int) -> list[list[int]]:
    """The layers that each stage holds, counted from 0."""
    if not layers:
        return []
    return [[int(layer) for layer in own.flat if layer != IDLE] for own in Schedule.of(strategy).layer_table(layers)]
