"""Holds a layout's gradients against those of the plain loss on one device."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from spmdplan.checks.result import Result
from spmdplan.layout.layout import Layout
from spmdplan.model.loss import as_weighted
from spmdplan.model.objective import Objective, SideResults
from spmdplan.model.tree import Weights, is_key
from spmdplan.report.verification import verification_text
from spmdplan.runtime.step import Program

FORMAT = 1
TOLERANCE = 1e-4
_FLOOR = 1e-4  # of the whole gradient's norm: a leaf whose true gradient is zero has only rounding to compare
_NOISE, _NEARBY = 0.02, 1e-3
_MOST_POINTS = 100


class Verification(Result):
    """`to_dict()` is what `spmdplan verify --json` prints. It is true if the check passed."""

    @property
    def worst_gradient_error(self) -> float:
        worst = self._document["worst_gradient_error"]
        return math.inf if worst is None else worst

    def __repr__(self) -> str:
        return verification_text(self._document)


def gradient_errors(gradients: Mapping[str, Any], reference: Mapping[str, Any]) -> dict[str, float]:
    """Each leaf's `|g - r| / max(|r|, 1e-4 |r_all|)`, in L2 norms."""
    norms, floor = _norms(reference)
    return {
        path: float(np.linalg.norm(np.asarray(gradients[path], np.float64) - np.asarray(r, np.float64)))
        / max(norms[path], floor)
        for path, r in reference.items()
    }


def _norms(reference: Mapping[str, Any]) -> tuple[dict[str, float], float]:
    norms = {path: float(np.linalg.norm(np.asarray(r, np.float64))) for path, r in reference.items()}
    return norms, max(_FLOOR * math.hypot(*norms.values()), float(np.finfo(np.float64).tiny))


def _near_zero(reference: Mapping[str, Any]) -> list[str]:
    norms, floor = _norms(reference)
    return [path for path, norm in norms.items() if norm < floor]


def _fails_only_near_zero(gradients: Mapping[str, Any], reference: Mapping[str, Any]) -> bool:
    """If so, both sides add gradients at nearby weights: a fault grows with their number, rounding with its root."""
    failing = {path for path, error in gradient_errors(gradients, reference).items() if not error <= TOLERANCE}
    return bool(failing) and failing <= set(_near_zero(reference))


def verify_program(objective: Objective, layout: Layout, program: Program, batch: Any) -> Verification:
    """The reference shares no kernel, constraint or schedule with the program: it is `jax.grad` of the loss."""

    def mean_loss(weights: Weights, carried: Weights, batch: Any, key: jax.Array) -> tuple[jax.Array, SideResults]:
        result, extras = objective.whole(weights, carried, batch, key)
        loss = as_weighted(result)
        return loss.sum / loss.weight, extras

    with jax.default_device(program.mesh.devices.flat[0]), jax.default_matmul_precision("highest"):
        weights, carried = jax.jit(objective.initial)(jax.random.key(0))
        rest, plain = (
            (carried, jax.device_get(batch), jax.random.key(1)),
            jax.jit(jax.value_and_grad(mean_loss, has_aux=True)),
        )
        points = _trial_points(jax.device_get(weights))
        first = next(points)
        (true_loss, true_extras), reference = plain(first, *rest)
        loss, gradients, extras = program.gradients(first, *rest)
        sums = [
            {path: np.asarray(own[path], np.float64) for path in objective.trained} for own in (gradients, reference)
        ]
        count = 1
        while count < _MOST_POINTS and _fails_only_near_zero(*sums):
            near, count = next(points), count + 1
            for total, own in zip(sums, (program.gradients(near, *rest)[1], plain(near, *rest)[1])):
                total |= {path: x + np.asarray(own[path]) for path, x in total.items()}
    errors = gradient_errors(*sums)
    state_errors = gradient_errors(*map(_raw, (extras.updated, true_extras.updated)))
    aux_errors = _aux_errors(extras.aux, true_extras.aux)
    worst = float(np.max(list(errors.values())))  # unlike the built-in, it does not drop a NaN
    loss_error = abs(float(loss) - float(true_loss)) / max(abs(float(true_loss)), 1.0)
    return Verification(
        {
            "format": FORMAT,
            "ok": all(
                error <= TOLERANCE for error in (worst, loss_error, *state_errors.values(), *aux_errors.values())
            ),
            "worst_gradient_error": _finite(worst),
            "loss_error": _finite(loss_error),
            "tolerance": TOLERANCE,
            "layout": layout.strategy.to_dict(),
            "shrunk": [],
            "caveat": layout.caveat,
            "gradient_errors": {path: _finite(error) for path, error in errors.items()},
            "near_zero": _near_zero(sums[1]),
            "points": count,
            "state_errors": {path: _finite(error) for path, error in state_errors.items()},
            "aux_errors": {path: _finite(error) for path, error in aux_errors.items()},
        }
    )


def _aux_errors(aux: Any, reference: Any) -> dict[str, float]:
    """Each leaf's `|a - r| / max(|r|, 1)`, as for the loss. Entries that are not finite must be so on both sides."""

    def by_path(tree: Any) -> dict[str, np.ndarray]:
        leaves = {f"aux{jax.tree_util.keystr(path)}": x for path, x in jax.tree.leaves_with_path(tree)}
        return {path: np.asarray(x, np.complex128) for path, x in _raw(leaves).items()}

    def error(found: np.ndarray, wanted: np.ndarray) -> float:
        finite = np.isfinite(wanted)
        if found.shape != wanted.shape or not np.array_equal(np.isfinite(found), finite):
            return math.inf
        return float(np.linalg.norm(found[finite] - wanted[finite]) / np.maximum(np.linalg.norm(wanted[finite]), 1))

    found = by_path(aux)
    return {path: error(found[path], wanted) for path, wanted in by_path(reference).items()}


def _raw(state: Weights) -> dict[str, Any]:
    """Each array as floats of about one size, so that none sets the floor for another."""
    return {path: np.asarray(jax.random.key_data(x)) / 2**32 if is_key(x) else x for path, x in state.items()}


def _trial_points(weights: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """The initial weights, with noise on those that start constant: a zero bias added twice is still zero.

    Those that follow differ from them just enough to round otherwise.
    """
    rng = np.random.default_rng(0)
    first = {
        path: (x + rng.normal(0, _NOISE, x.shape)).astype(x.dtype) if x.size and (x == x.flat[0]).all() else x
        for path, x in weights.items()
    }
    yield first
    while True:
        yield {path: (x * rng.normal(1, _NEARBY, x.shape)).astype(x.dtype) for path, x in first.items()}


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
