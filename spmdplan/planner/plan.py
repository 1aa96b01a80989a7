"""A plan: the chosen layout, and the report that explains it."""

import contextlib
import gc
import math
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from markupsafe import Markup

from spmdplan.config.schema import Pins
from spmdplan.data.given_paths import local_path
from spmdplan.errors import DoesNotFitError
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import MESH_ORDERS, Axes
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.layout import Layout
from spmdplan.layout.rules import padded_shape
from spmdplan.layout.schedule import IDLE, Schedule
from spmdplan.layout.strategy import Strategy
from spmdplan.model.bundles import Bundle
from spmdplan.model.objective import Objective
from spmdplan.model.stacks import HeldStack
from spmdplan.planner.cost.pricing import Price, Pricer
from spmdplan.planner.cost.timing import Links
from spmdplan.planner.explain.notes import notes
from spmdplan.planner.explain.reasons import what_bounds, why_it_lost
from spmdplan.planner.explain.remedies import remedies
from spmdplan.planner.explain.survey import MOST_CANDIDATES, LazySurvey, timeline
from spmdplan.planner.layouts import layout_for
from spmdplan.planner.saved import save
from spmdplan.planner.search.limits import NO_LIMITS, Limits
from spmdplan.planner.search.ranking import Ranking, Search
from spmdplan.planner.search.space import Space, may_redraw
from spmdplan.report.html.markup import fragment, save_page, section, tag
from spmdplan.report.html.plan import plan_html
from spmdplan.report.plan import misfit_text, plan_text, title
from spmdplan.report.plan_report import (
    Alternative,
    Candidate,
    ClusterDescription,
    Memory,
    PlannedCollective,
    PlanReport,
    Sharding,
    StackDescription,
)
from spmdplan.report.survey import Survey


@dataclass(frozen=True, repr=False)
class Plan:
    """`to_dict()` is what `spmdplan plan --json` prints, and `str()` what it shows. A notebook draws it."""

    _layout: Layout
    _report: PlanReport
    _survey: LazySurvey = field(compare=False)
    _trainer: str | None = None
    _arguments: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return self._report.fits

    @property
    def arguments(self) -> list[str]:
        """Those that make another trainer run this plan, if it was made for one and fits. They are not quoted."""
        return list(self._arguments)

    def to_dict(self) -> dict[str, Any]:
        theirs = {"trainer": self._trainer, "arguments": self.arguments} if self._trainer else {}
        return self._report.to_dict() | theirs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the small file that `train` takes as its `plan`."""
        save(self._report, local_path(path))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes what a notebook shows, as one self-contained page."""
        save_page(local_path(path), title(self._report), self._page())

    def __repr__(self) -> str:
        return plan_text(self._report)

    def _repr_html_(self) -> str:
        return str(self._page())

    def _page(self) -> Markup:
        page = plan_html(self._report, self._survey.get())
        if not self._arguments:
            return page
        return page + fragment(section(f"Arguments for {self._trainer}", tag("code", shlex.join(self._arguments))))


def layout_of(plan: Plan) -> Layout:
    return plan._layout


def report_of(plan: Plan) -> PlanReport:
    return plan._report


def with_report(plan: Plan, report: PlanReport) -> Plan:
    """The same plan under a fuller report, for a caller that knows the config's model, a budget or a comparison."""
    return replace(plan, _report=report)


def for_trainer(plan: Plan, trainer: str, arguments: Sequence[str], notes: Sequence[str]) -> Plan:
    report = replace(plan._report, notes=(*notes, *plan._report.notes))
    return replace(plan, _report=report, _trainer=trainer, _arguments=tuple(arguments))


def require_fit(plan: Plan) -> None:
    if not plan.fits:
        raise DoesNotFitError(misfit_text(plan._report))


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Planning makes a million small objects and frees few. The collector would take a quarter of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@without_garbage_collection()
def trace(objective: Objective, cluster: Cluster, pins: Pins) -> Graph:
    return Graph(objective, cluster.hardware.chip, pins.remat or "none")


@without_garbage_collection()
def make_plan(
    graph: Graph,
    cluster: Cluster,
    pins: Pins,
    mesh_orders: Sequence[Axes] = MESH_ORDERS,
    with_remedies: bool = True,
    limits: Limits = NO_LIMITS,
) -> Plan:
    pricer = Pricer(graph, cluster, pins.rules, [order for order in mesh_orders if limits.allows_order(order)])
    space, ranking = _search(pricer, pins, limits, may_redraw=False)
    if not ranking.best.fits and may_redraw(graph, pins):
        space, ranking = _search(pricer, pins, limits, may_redraw=True)

    best = ranking.best
    layout = layout_for(pricer, best, pins)
    report = _report(pricer, pins, ranking, layout)
    if with_remedies and not best.fits:
        report = replace(report, remedies=tuple(remedies(pricer, pins, best, limits)))

    @without_garbage_collection()
    def survey() -> Survey:
        sample = space.sample(MOST_CANDIDATES, ranking.candidates, best.strategy.offload)
        candidates = tuple(_candidate(limits.with_headroom(saving.price(pricer, own))) for own, saving in sample)
        return Survey(candidates, timeline(Schedule.of(best.strategy)))

    return Plan(layout, report, LazySurvey(survey))


def _search(pricer: Pricer, pins: Pins, limits: Limits, may_redraw: bool) -> tuple[Space, Ranking]:
    while True:  # if the winner's cut of the batch fails its check, the next space leaves that cut out
        space = Space(pricer.graph, pricer.cluster, pins, may_redraw, limits)
        ranking = Search(pricer, space).ranking()
        if pricer.try_cut(ranking.best.strategy, space.cuts):
            return space, ranking


def _report(pricer: Pricer, pins: Pins, ranking: Ranking, layout: Layout) -> PlanReport:
    graph, cluster, best = pricer.graph, pricer.cluster, ranking.best
    objective = graph.objective
    device_seconds = best.step_seconds * cluster.devices
    parameters = sum(math.prod(t.shape) for path, t in graph.parameters.items() if path not in objective.block_state)

    def crossing(price: Price) -> Axes:
        return Links(cluster, price.strategy.sizes, price.mesh_order).crossing

    return PlanReport(
        cluster=ClusterDescription.of(cluster),
        parameters=parameters,
        active_parameters=parameters - graph.experts.idle_parameters,
        strategy=best.strategy,
        mesh_order=best.mesh_order,
        crosses_network=crossing(best),
        pinned=tuple(key for key, value in pins if value not in (None, {})),
        pinned_rules=dict(pins.rules),
        rules=dict(layout.rules.pairs),
        shardings={own.label: _sharding(own, layout) for own in objective.bundles},
        stacks=tuple(_stack(own, objective.is_found) for own in objective.stacks if own.blocks),
        stages=_stages(best.strategy, objective.stacks),
        collectives=_collectives(pricer, best.strategy),
        fits=best.fits,
        memory=_memory(best),
        step_seconds=best.step_seconds,
        seconds=best.seconds,
        tokens_per_second_per_device=objective.rows * max(graph.sequence.values(), default=1) / device_seconds,
        unit="tokens" if graph.sequence else "rows",
        mfu=pricer.model_flops / device_seconds / pricer.peak_flops,
        candidates=ranking.candidates,
        alternatives=tuple(
            Alternative(_candidate(price), why_it_lost(price, best, crossing(price))) for price in ranking.alternatives
        ),
        bound=what_bounds(best, crossing(best)),
        kernels=tuple(sorted(graph.attentions)),
        eliminated=ranking.eliminated,
        notes=tuple(notes(pricer, layout, pins)),
    )


def _candidate(price: Price) -> Candidate:
    return Candidate(price.strategy, price.fits, price.step_seconds, _memory(price))


def _memory(price: Price) -> Memory:
    by_kind = dict(price.memory_bytes)
    peak, reserve, capacity = by_kind.pop("peak"), by_kind.pop("reserve"), by_kind.pop("capacity")
    return Memory(peak, reserve, capacity, by_kind, price.host_bytes, price.host_needed, price.host_excess)


def _collectives(pricer: Pricer, strategy: Strategy) -> tuple[PlannedCollective, ...]:
    found = (PlannedCollective(c.kind, c.axes, c.dtype, c.bytes, c.count, c.why) for c in pricer.collectives(strategy))
    return tuple(sorted(found, key=lambda collective: -collective.step_bytes))


def _sharding(bundle: Bundle, layout: Layout) -> Sharding:
    """Of each of the user's arrays in the bundle. The pieces of a fused one are described by the first."""
    strategy, places, cut = layout.strategy, [layout.places[name] for name in bundle.names], bundle.arrangement.cut
    padded = [padded_shape(own.arranged_shape(strategy), own.stored, strategy.sizes) for own in places]
    joined = list(padded[0])
    if cut:
        at = cut.dimension + places[0].first_own_dimension
        joined[at] = sum(shape[at] for shape in padded)
    return Sharding(
        paths=bundle.paths,
        dimensions=bundle.of_one_array(places[0].dimensions),
        spec=bundle.of_one_array(places[0].stored),
        compute_spec=bundle.of_one_array(places[0].compute),
        unpadded_spec=bundle.written_spec(places[0].stored, strategy.sizes),
        shape=bundle.arrangement.shape,
        padded_shape=bundle.of_one_array(joined),
        pieces=tuple(cut.sizes) if cut else (),
    )


def _stack(stack: HeldStack, is_found: bool) -> StackDescription:
    return StackDescription(stack.layers * stack.blocks, stack.blocks, is_found)


def _stages(strategy: Strategy, stacks: Sequence[HeldStack]) -> tuple[tuple[int, ...], ...]:
    """The blocks that each stage holds, counted from 0 through all the stacks."""
    stages: list[list[int]] = [[] for _ in range(strategy.pp if stacks else 0)]
    blocks_before = 0
    for stack in stacks:
        period = stack.blocks
        for held, places in zip(stages, Schedule.of(strategy).layer_table(stack.layers)):
            repeats = places[places != IDLE].tolist()
            held += [blocks_before + repeat * period + position for repeat in repeats for position in range(period)]
        blocks_before += stack.layers * period
    return tuple(map(tuple, stages))
