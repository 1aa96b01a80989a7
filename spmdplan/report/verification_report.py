"""Everything that a verification found, as typed values. `to_dict` gives the printed form of docs/verify.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from spmdplan.layout.strategy import Strategy

FORMAT = 1


@dataclass(frozen=True)
class VerificationReport:
    """Each error is relative to one device's result. One that is not finite is held as infinity."""

    strategy: Strategy
    tolerance: float
    loss_error: float
    gradient_errors: Mapping[str, float]  # by parameter
    state_errors: Mapping[str, float]  # by array that the loss updates
    aux_errors: Mapping[str, float]
    near_zero: tuple[str, ...]  # the parameters whose true gradient is about zero
    points: int  # at how many nearby weights the gradients were added up
    retries: int  # at how many weights before those they differed, as a near tie between two experts makes them
    caveat: str | None
    shrunk: tuple[str, ...] = ()  # a line for each setting that was made smaller

    @property
    def worst_gradient_error(self) -> float:
        return max(self.gradient_errors.values())

    @property
    def ok(self) -> bool:
        errors = self.loss_error, self.worst_gradient_error, *self.state_errors.values(), *self.aux_errors.values()
        return max(errors) <= self.tolerance

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "ok": self.ok,
            "worst_gradient_error": _finite_or_none(self.worst_gradient_error),
            "loss_error": _finite_or_none(self.loss_error),
            "tolerance": self.tolerance,
            "layout": self.strategy.to_dict(),
            "shrunk": list(self.shrunk),
            "caveat": self.caveat,
            "gradient_errors": {path: _finite_or_none(error) for path, error in self.gradient_errors.items()},
            "near_zero": list(self.near_zero),
            "points": self.points,
            "retries": self.retries,
            "state_errors": {path: _finite_or_none(error) for path, error in self.state_errors.items()},
            "aux_errors": {path: _finite_or_none(error) for path, error in self.aux_errors.items()},
        }


def _finite_or_none(error: float) -> float | None:
    return error if math.isfinite(error) else None
