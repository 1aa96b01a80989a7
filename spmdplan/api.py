"""The public functions."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from spmdplan.checks.audit import Audit
from spmdplan.checks.shrink import MAX_DEVICES, shrink
from spmdplan.checks.verify import Verification
from spmdplan.config.cluster import attached_devices, resolve_cluster, trial_cluster
from spmdplan.config.load import Config, Source, load, naming
from spmdplan.config.schema import ClusterTable, Pins, read_table
from spmdplan.errors import InputError
from spmdplan.job import Job
from spmdplan.layout.layout import Strategy
from spmdplan.nn.objective import Objective
from spmdplan.nn.staged import Stages
from spmdplan.planner.plan import Plan, described, require_fit
from spmdplan.report.progress import progress
from spmdplan.report.units import printable
from spmdplan.runtime.cache import use_compilation_cache
from spmdplan.training import recipe
from spmdplan.training.feed import open_feed
from spmdplan.training.folder import start_run
from spmdplan.training.loop import Recorder, run_steps

Overrides = Mapping[str, Any] | None


@dataclass(frozen=True)
class Run:
    """A finished run."""

    out: Path
    plan: Plan = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    _params: Callable[[], Any] = field(repr=False)

    def params(self) -> Any:
        """The trained model."""
        return self._params()


def parallelize(
    init: Callable[[jax.Array], Any],
    loss: Callable[[Any, Any, jax.Array], Any],
    optimizer: Any,
    batch: Any,
    cluster: Mapping[str, Any] | None = None,
    stages: Stages | None = None,
    **pins: Any,
) -> Job:
    """Plans the training of a model, and returns the job that runs the plan.

    `init(key)` returns the parameters, and `loss(params, batch, key)` a mean over the batch's rows or a
    `Weighted`. `optimizer` is an Optax transformation, and `batch` a pytree of arrays or shapes, rows first.
    `cluster` is the `[cluster]` table, and other keywords are `[parallel]` pins.
    """
    tables = read_table("cluster", ClusterTable, cluster or {}), read_table("parallel", Pins, pins)
    return Job(Objective(init, loss, optimizer, batch, stages), *tables, batch)


def plan(config: Source, overrides: Overrides = None) -> Plan:
    """The best layout for a config, on any cluster. It needs no hardware, and reads no data."""
    with naming(config):
        return _job(load(config, overrides)).plan


def train(config: Source, overrides: Overrides = None) -> Run:
    """Plans, prints the plan, and trains."""
    with naming(config):
        loaded = load(config, overrides)
        if (steps := loaded.train.steps) is None:
            raise InputError("train.steps is required")
        attached_devices(loaded.cluster)
        feed = open_feed(loaded, steps)
        job = _job(loaded)
        print(job.plan, end="\n\n", flush=True)
        require_fit(job.plan)
        with start_run(loaded.out, job.plan.to_dict()) as file, contextlib.closing(feed):
            print("Compiling.", flush=True)
            use_compilation_cache()
            state = job.init(jax.random.key(np.uint32(loaded.train.seed)))
            if loaded.train.jit:
                job._program.compile()
            tokens = loaded.train.global_batch * loaded.data.seq_len
            with progress(steps, tokens) as show, jax.disable_jit(not loaded.train.jit):
                recorder = Recorder(file, recipe.schedule_of(loaded.optimizer, steps, np), tokens, show)
                state = run_steps(job.step, state, feed, recorder)
    print(printable(f"The metrics and the plan are in {loaded.out}. No checkpoint is written."))
    return Run(loaded.out, job.plan, recorder.lines, lambda: job.params(state))


def verify(config: Source, overrides: Overrides = None) -> Verification:
    """Compares every gradient under the planned layout with one device's, on random tokens."""
    with naming(config):
        loaded = load(config, overrides)
        planned = _job(loaded).plan.to_dict()
        strategy = Strategy(**planned["layout"])
        cluster = trial_cluster(loaded.cluster, min(strategy.devices, MAX_DEVICES))
        small, changes = shrink(replace(loaded, cluster=cluster), strategy, planned["parameters"])
        result = _job(small, "fp32").verify(recipe.trial_batch(small))
        return Verification(result.to_dict() | {"shrunk": changes})


def audit(config: Source, overrides: Overrides = None) -> Audit:
    """Compiles the planned step with the cluster's own compiler, and compares it with the plan."""
    with naming(config):
        return _job(load(config, overrides)).audit()


def _job(config: Config, precision: str | None = None) -> Job:
    precision = precision or recipe.precision_of(config, resolve_cluster(config.cluster).hardware.platform)
    tables = {"cluster": config.cluster.model_dump(), **config.parallel.model_dump()}
    job = parallelize(**recipe.objective_of(config, precision), **tables)
    job.plan = described(job.plan, recipe.description_of(config, precision))
    return job
