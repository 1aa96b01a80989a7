"""A sharding planner and trainer on stock JAX. Importing it starts no backend and sets no flag."""

import importlib
from typing import TYPE_CHECKING, Any

from spmdplan.errors import DivergedError, DoesNotFitError, InputError

if TYPE_CHECKING:
    from spmdplan import nn
    from spmdplan.api import Run, audit, calibrate, parallelize, plan, train, verify
    from spmdplan.checks.audit import Audit
    from spmdplan.checks.verify import Verification
    from spmdplan.job import Job
    from spmdplan.layout.mesh import simulate
    from spmdplan.nn.loss import Weighted
    from spmdplan.nn.staged import Stages
    from spmdplan.planner.plan import Plan

__all__ = [
    "Audit",
    "DivergedError",
    "DoesNotFitError",
    "InputError",
    "Job",
    "Plan",
    "Run",
    "Stages",
    "Verification",
    "Weighted",
    "audit",
    "calibrate",
    "nn",
    "parallelize",
    "plan",
    "simulate",
    "train",
    "verify",
]

# Loaded on first use, so that `spmdplan --help` need not wait for JAX.
_HOMES = {
    **dict.fromkeys(("Run", "audit", "calibrate", "parallelize", "plan", "train", "verify"), "api"),
    "Audit": "checks.audit",
    "Job": "job",
    "Plan": "planner.plan",
    "Stages": "nn.staged",
    "Verification": "checks.verify",
    "Weighted": "nn.loss",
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
