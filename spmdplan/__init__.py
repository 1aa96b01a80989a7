"""A sharding planner and trainer on stock JAX. Importing it starts no backend and sets no flag."""

import importlib
from typing import TYPE_CHECKING, Any

from spmdplan.errors import DivergedError, DoesNotFitError, HostLostError, InputError, SpmdplanError, StoppedError

if TYPE_CHECKING:
    from spmdplan import nn
    from spmdplan.api import audit, calibrate, convert, parallelize, plan, verify
    from spmdplan.checks.audit import Audit
    from spmdplan.checks.verify import Verification
    from spmdplan.job import Job
    from spmdplan.layout.mesh import simulate
    from spmdplan.model.loss import Weighted
    from spmdplan.model.stages import Stages
    from spmdplan.planner.plan import Plan
    from spmdplan.runs import Run, evaluate, export, sample, tokenize, train
    from spmdplan.training.evaluate import Evaluation

__all__ = [
    "Audit",
    "DivergedError",
    "DoesNotFitError",
    "Evaluation",
    "HostLostError",
    "InputError",
    "Job",
    "Plan",
    "Run",
    "SpmdplanError",
    "Stages",
    "StoppedError",
    "Verification",
    "Weighted",
    "audit",
    "calibrate",
    "convert",
    "evaluate",
    "export",
    "nn",
    "parallelize",
    "plan",
    "sample",
    "simulate",
    "tokenize",
    "train",
    "verify",
]

# Loaded on first use, so that `spmdplan --help` need not wait for JAX.
_HOMES = {
    **dict.fromkeys(("audit", "calibrate", "convert", "parallelize", "plan", "verify"), "api"),
    **dict.fromkeys(("Run", "evaluate", "export", "sample", "tokenize", "train"), "runs"),
    "Audit": "checks.audit",
    "Evaluation": "training.evaluate",
    "Job": "job",
    "Plan": "planner.plan",
    "Stages": "model.stages",
    "Verification": "checks.verify",
    "Weighted": "model.loss",
    "simulate": "layout.mesh",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("spmdplan.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'spmdplan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"spmdplan.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
