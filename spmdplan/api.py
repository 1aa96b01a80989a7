"""The public functions that plan and check."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from spmdplan.checks.audit import Audit
from spmdplan.checks.calibrate import SIMULATED, calibrated_text
from spmdplan.checks.kernels import try_kernels
from spmdplan.checks.shrink import MAX_DEVICES, shrink
from spmdplan.checks.verify import Verification, described
from spmdplan.config import paddle
from spmdplan.config.cluster import attached_devices, named_hardware, resolve_cluster, trial_cluster
from spmdplan.config.kinds import kinds_of, notes_on, own_kind
from spmdplan.config.load import Config, Source, load, naming
from spmdplan.config.question import Compared, Question
from spmdplan.config.schema import ClusterTable, Gradients, Pins, read_table
from spmdplan.data.given_paths import local_path
from spmdplan.errors import InputError
from spmdplan.graph.trace import Graph
from spmdplan.job import Job
from spmdplan.layout.axes import MESH_ORDERS
from spmdplan.layout.cluster import Chip, Cluster, Hardware
from spmdplan.layout.mesh import without_ambient_mesh
from spmdplan.model.objective import Objective
from spmdplan.model.stages import Stages
from spmdplan.peers.known import peer_for
from spmdplan.planner.finding import plan_own_model
from spmdplan.planner.plan import Plan, layout_of, make_plan, report_of, trace, with_report, without_garbage_collection
from spmdplan.planner.saved import SavedPlan
from spmdplan.planner.search.limits import NO_LIMITS, Limits
from spmdplan.planner.sizing import Sizing
from spmdplan.report.plan_report import ClusterDescription, PlanReport
from spmdplan.runtime import hosts, stalls
from spmdplan.training import preflight, recipe
from spmdplan.training.reading import as_planned

Overrides = Mapping[str, Any] | None
PathLike = str | os.PathLike[str]


def parallelize(
    init: Callable[[jax.Array], Any],
    loss: Callable[[Any, Any, jax.Array], Any],
    optimizer: Any,
    batch: Any,
    cluster: Mapping[str, Any] | None = None,
    stages: Stages | None = None,
    *,
    gradient_dtype: str = "fp32",
    **pins: Any,
) -> Job:
    """Plans the training of a model, and returns the job that runs the plan.

    `init(key)` returns the parameters, and `loss(params, batch, key)` a mean over the batch's rows or a
    `Weighted`. `optimizer` is an Optax transformation, and `batch` a pytree of arrays or shapes, rows first.
    `cluster` is the `[cluster]` table, `gradient_dtype` is as in `[train]`, and other keywords are `[parallel]` pins.
    """
    table = read_table("cluster", ClusterTable, cluster or {})
    pinned = read_table("parallel", Pins, pins)
    dtype = recipe.DTYPES[read_table("train", Gradients, {"gradient_dtype": gradient_dtype}).gradient_dtype]
    with without_ambient_mesh(), without_garbage_collection(), jax.disable_jit(False):
        try:
            written = Objective(init, loss, optimizer, batch, stages, dtype)
            objective, planned = plan_own_model(written, resolve_cluster(table), pinned)
        except RuntimeError as error:
            if "with_sharding_constraint requires" not in str(error):
                raise
            raise InputError(
                "the model gives with_sharding_constraint a PartitionSpec for a mesh of its own, and a job has its own "
                "mesh; take the constraint out, or give it a NamedSharding, which the plan then replaces"
            ) from error
    return Job(objective, table, planned, batch)


def plan(
    config: Source,
    overrides: Overrides = None,
    *,
    tokens: float | None = None,
    compare: Iterable[int | str] = (),
    deadline: float | None = None,
    trainer: str | None = None,
) -> Plan:
    """The best layout for a config, on any cluster. It needs no hardware, and no data.

    `tokens` is the whole run's budget, by default that of `train.steps`. `compare` holds other clusters, such as 64 or
    "h200:64". With a `deadline` in days, it finds the fewest devices of each kind that finish the budget in time.
    With `trainer`, it searches only what "maxtext", "megatron" or "torchtitan" can run, and the plan has `arguments`.
    """
    asked = read_table("plan", Question, {"tokens": tokens, "compare": compare, "deadline": deadline})
    with naming(config), without_garbage_collection():
        loaded = as_planned(load(config, overrides))
        sizing, table = _sizing(loaded, asked, trainer), loaded.cluster
        is_open = asked.deadline is not None and table.devices is None and named_hardware(table) is not None
        cluster = resolve_cluster(table.model_copy(update={"devices": 1}) if is_open else table)
        peer = None if trainer is None else peer_for(trainer, loaded, cluster.hardware)
        job_for = partial(job_of, loaded, limits=peer or NO_LIMITS)
        wants_own = is_open or (asked.deadline and not asked.compare)
        own = own_kind(table, cluster)
        kinds = kinds_of(table, cluster, [Compared(None, None)] * bool(wants_own) + list(asked.compare))
        job = None if is_open else job_for(cluster=cluster)
        rows, met = sizing.compared(kinds, asked.deadline)
        if job is None:  # the deadline chooses the count that the config leaves open
            assert met is not None
            count = met.answers[0].fewest or met.answers[0].fastest or min(8, cluster.hardware.devices_per_node)
            job = job_for(cluster=replace(cluster, devices=count))
        planned = peer.handed_over(job.plan) if peer else job.plan
        report = report_of(planned)
        report = replace(report, budget=sizing.budget(report, own.price_per_hour), comparison=rows, deadline=met)
        return with_report(planned, replace(report, notes=(*report.notes, *notes_on(table, own, kinds))))


def _sizing(config: Config, asked: Question, trainer: str | None) -> Sizing:
    per_step = config.train.global_batch * config.data.seq_len
    total = asked.tokens or (config.train.steps * per_step if config.train.steps else None)
    if asked.deadline is not None and total is None:
        raise InputError("a deadline needs a token budget; give one with --tokens, such as 1T, or set train.steps")
    graphs: dict[tuple[str, Chip], Graph] = {}

    def graph_for(hardware: Hardware) -> Graph:
        precision = recipe.precision_of(config, hardware)
        if (key := (precision, hardware.chip)) not in graphs:
            objective = _objective(recipe.objective_of(config, precision))
            graphs[key] = trace(objective, Cluster(hardware, 1), config.parallel)
        return graphs[key]

    def plan_for(graph: Graph, cluster: Cluster) -> PlanReport:
        limits = NO_LIMITS if trainer is None else peer_for(trainer, config, cluster.hardware)
        return report_of(make_plan(graph, cluster, config.parallel, with_remedies=False, limits=limits))

    return Sizing(graph_for, plan_for, config.parallel, total, per_step)


def verify(config: Source, overrides: Overrides = None) -> Verification:
    """Compares every gradient under the planned layout with one device's, on random tokens."""
    with naming(config), hosts.watching():
        hosts.require_same_software()
        stalls.doing("verifying")
        small, job, changes = hosts.together(lambda: _trial(as_planned(load(config, overrides))))
        preflight.require_same_config(small)
        return described(job.verify(recipe.trial_batch(small)), changes, is_fp8=small.train.precision == "fp8")


def _trial(config: Config) -> tuple[Config, Job, list[str]]:
    """The config made small enough to verify, its job, and a line for each change."""
    whole = job_of(config)
    layout = layout_of(whole.plan)
    table = trial_cluster(config.cluster, min(layout.strategy.devices, MAX_DEVICES))
    small, changes = shrink(replace(config, cluster=table), layout, report_of(whole.plan).parameters)
    if (devices := small.cluster.devices or 1) % jax.process_count():
        raise InputError(
            f"verify tries this layout on {devices} devices, which {jax.process_count()} hosts cannot share equally; "
            f"start it on a number of hosts that divides {devices}, or on one with --processes 1"
        )
    # Whatever devices the trial has, it orders its collectives and adds up its gradients as the planned ones would.
    trial = resolve_cluster(small.cluster)
    hardware = trial.hardware.model_copy(update={"orders_collectives": layout.pace is not None})
    job = job_of(small, "fp32", cluster=replace(trial, hardware=hardware, adds_in_matmuls=layout.adds_in_matmuls))
    try_kernels(whole._objective, job.mesh)
    return small, job, changes


def audit(config: Source, overrides: Overrides = None) -> Audit:
    """Compiles the planned step with the cluster's own compiler, and compares it with the plan."""
    with naming(config):
        return job_of(as_planned(load(config, overrides))).audit()


def calibrate(dest: PathLike, *, devices: int | None = None) -> Path:
    """Measures the attached devices, and writes a hardware file for `cluster.device`. CPU devices are simulated."""
    path = local_path(dest)
    if os.path.lexists(path):
        raise InputError(f"{path} already exists; give another name")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: {path.parent} is not a folder that can be written to")
    table = read_table("cluster", ClusterTable, {"devices": devices, "simulated_devices": devices or SIMULATED})
    text = calibrated_text(resolve_cluster(table), attached_devices(table))
    path.write_text(text, encoding="utf-8")
    return path


def convert(path: PathLike, *, devices: int | None = None) -> str:
    """A PaddleNLP pretraining JSON as the text of a config, with what was dropped in a comment."""
    return paddle.convert(local_path(path), devices)


@without_garbage_collection()
def job_of(
    config: Config,
    precision: str | None = None,
    saved: SavedPlan | None = None,
    cluster: Cluster | None = None,
    limits: Limits = NO_LIMITS,
) -> Job:
    """`parallelize` for a config, whose plan also says what the model is. `cluster` replaces the config's own."""
    cluster = cluster or resolve_cluster(config.cluster)
    precision = precision or recipe.precision_of(config, cluster.hardware)
    arguments = recipe.objective_of(config, precision)
    model = recipe.description_of(config, precision)
    if saved:
        saved.require_subject(model, ClusterDescription.of(cluster))
    objective = _objective(arguments)
    pins, orders = (saved.pins, [saved.mesh_order]) if saved else (config.parallel, MESH_ORDERS)
    graph = trace(objective, cluster, pins)
    if precision == "fp8" and not graph.scaled:
        raise InputError(
            'train.precision = "fp8" is for blocks that multiply by nn.project and nn.combine, and those of '
            f'{config.model.family} do not; use "bf16"'
        )
    planned = make_plan(graph, cluster, pins, orders, limits=limits)
    report = replace(report_of(planned), model=model)
    report = replace(report, notes=(*config.model.notes, *report.notes))
    if saved:
        saved.require_parameters(report)
        report = replace(report, notes=(*saved.placement_notes(report), *report.notes))
    return Job(objective, config.cluster, with_report(planned, report), arguments["batch"])


def _objective(arguments: Mapping[str, Any]) -> Objective:
    objective = Objective(**arguments)
    objective.is_family = True
    return objective
