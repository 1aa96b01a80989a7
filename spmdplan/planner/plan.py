"""A plan: the chosen layout, and the document that explains it."""

import contextlib
import copy
import gc
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from spmdplan.config.schema import Pins
from spmdplan.errors import DoesNotFitError
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import MESH_ORDERS, Axes
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.layout import Layout
from spmdplan.layout.route import Placement
from spmdplan.layout.rules import padded_shape
from spmdplan.layout.schedule import IDLE, Schedule
from spmdplan.layout.strategy import Strategy
from spmdplan.model.objective import Objective
from spmdplan.planner.cost.pricing import Price, Pricer
from spmdplan.planner.cost.timing import Links
from spmdplan.planner.explain.notes import notes
from spmdplan.planner.explain.reasons import what_bounds, why_it_lost
from spmdplan.planner.explain.remedies import remedies
from spmdplan.planner.explain.survey import MOST_CANDIDATES, Survey, timeline
from spmdplan.planner.saved import FORMAT, save
from spmdplan.planner.search.ranking import Search
from spmdplan.planner.search.space import Space
from spmdplan.report.html.markup import save_page
from spmdplan.report.html.plan import plan_html
from spmdplan.report.plan import misfit_text, plan_text, title


@dataclass(frozen=True, repr=False)
class Plan:
    """`to_dict()` is what `spmdplan plan --json` prints, and `str()` what it shows. A notebook draws it."""

    _layout: Layout
    _document: dict[str, Any]
    _survey: Survey = field(compare=False)

    @property
    def fits(self) -> bool:
        return self._document["fits"]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._document)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the small file that `train` takes as its `plan`."""
        save(self._document, Path(path).expanduser())

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes what a notebook shows, as one self-contained page."""
        save_page(Path(path).expanduser(), title(self._document), plan_html(self._document, self._survey.document()))

    def __repr__(self) -> str:
        return plan_text(self._document)

    def _repr_html_(self) -> str:
        return str(plan_html(self._document, self._survey.document()))


def layout_of(plan: Plan) -> Layout:
    return plan._layout


def with_entries(plan: Plan, **entries: Any) -> Plan:
    """The plan, with what only its caller knows: a config's model, a budget or a comparison."""
    return replace(plan, _document=plan._document | entries)


def require_fit(plan: Plan) -> None:
    if not plan.fits:
        raise DoesNotFitError(misfit_text(plan._document))


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Planning makes a million small objects and frees few. Python's collector would take a quarter of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collection()
def trace(objective: Objective, cluster: Cluster, pins: Pins) -> Graph:
    return Graph(objective, cluster.hardware.chip, pins.remat or "none")


@_without_collection()
def make_plan(
    graph: Graph, cluster: Cluster, pins: Pins, mesh_orders: Sequence[Axes] = MESH_ORDERS, with_remedies: bool = True
) -> Plan:
    objective, pricer = graph.objective, Pricer(graph, cluster, pins.rules, mesh_orders)
    while True:  # a cut that fails is left out of the next space
        space = Space(graph, cluster.devices, pins)
        ranking = Search(pricer, space).ranking()
        if pricer.try_cut(ranking.best.strategy):
            break

    def crossing(price: Price) -> Axes:
        return Links(cluster, price.strategy.sizes, price.mesh_order).crossing

    best = ranking.best
    layout = pricer.layout(best)
    device_seconds = best.step_seconds * cluster.devices
    collectives = sorted(pricer.collectives(best.strategy), key=lambda c: -c.bytes * c.count)
    document = {
        "format": FORMAT,
        "model": None,
        "cluster": cluster.description,
        "parameters": sum(math.prod(tensor.shape) for tensor in graph.parameters.values()),
        **_summary(best),
        "tokens_per_second_per_device": objective.rows * next(iter(graph.lengths), 1) / device_seconds,
        "unit": "tokens" if graph.lengths else "rows",
        "mfu": pricer.model_flops / device_seconds / pricer.peak_flops,
        "seconds": best.seconds,
        "bound": what_bounds(best, crossing(best)),
        "mesh_order": list(best.mesh_order),
        "crosses_network": list(crossing(best)),
        "pinned_rules": {name: list(axes) for name, axes in pins.rules.items()},
        "pinned": [key for key, value in pins if value not in (None, {})],
        "rules": {name: list(axes) for name, axes in layout.rules.pairs},
        "kernels": sorted(graph.attentions),
        "shardings": {path: _sharding(place, best.strategy) for path, place in layout.places.items()},
        "stages": _stages(best.strategy, sum(s.layers for s in objective.stacks)),
        "collectives": [collective._asdict() | {"axes": list(collective.axes)} for collective in collectives],
        "candidates": ranking.candidates,
        "alternatives": [
            _summary(price) | {"why": why_it_lost(price, best, crossing(price))} for price in ranking.alternatives
        ],
        "eliminated": ranking.eliminated,
        "budget": None,
        "comparison": [],
        "notes": notes(pricer, layout, pins),
        "remedies": remedies(pricer, pins, best) if with_remedies and not best.fits else [],
    }

    @_without_collection()
    def survey() -> dict[str, Any]:
        drawn = space.sample(MOST_CANDIDATES, ranking.candidates)
        prices = [_summary(pricer.price(strategy)) for strategy in drawn]
        return {"candidates": prices, "timeline": timeline(Schedule.of(best.strategy))}

    return Plan(layout, document, Survey(survey))


def _summary(price: Price) -> dict[str, Any]:
    return {
        "layout": price.strategy.to_dict(),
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
