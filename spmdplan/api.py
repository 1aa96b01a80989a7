"""The public functions."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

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
from spmdplan.planner.plan import Plan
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
    return Job(Objective(init, loss, optimizer, batch, stages), *tables, example=batch)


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
        job._require_fit()
        with start_run(loaded.out, job.plan.to_dict()) as file, contextlib.closing(feed):
            print("Compiling.", flush=True)
            use_compilation_cache()
            state = job.init(jax.random.key(np.uint32(loaded.train.seed)))
            job._compile()
            tokens = loaded.train.global_batch * loaded.data.seq_len
            with progress(steps, tokens) as show:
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
        table, available = trial_cluster(loaded.cluster, min(strategy.devices, MAX_DEVICES))
        small, changes = shrink(loaded, strategy, planned["parameters"], available)
        table = table.model_copy(
            update={"devices": Strategy(**small.parallel.model_dump(exclude={"rules"})).devices}
        )
        job = Job(recipe.objective_of(small, "fp32"), table, small.parallel)
        return job._verify(recipe.trial_batch(small), changes)


def _job(config: Config) -> Job:
    """`parallelize`, for a config."""
    precision = recipe.precision_of(config, resolve_cluster(config.cluster).hardware.platform)
    objective, model = recipe.objective_of(config, precision), recipe.description_of(config, precision)
    return Job(objective, config.cluster, config.parallel, model=model, eager=not config.train.jit)
