"""Holds a layout's gradients against those of the plain loss on one device."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from spmdplan.layout.layout import Layout
from spmdplan.layout.mesh import sharding
from spmdplan.model.keys import microbatch_keys
from spmdplan.model.loss import Weighted, as_weighted
from spmdplan.model.objective import Objective, SideResults
from spmdplan.model.tree import Weights, is_key
from spmdplan.report.verification import verification_text
from spmdplan.report.verification_report import VerificationReport
from spmdplan.runtime import hosts
from spmdplan.runtime.joining import whole_batch_aux
from spmdplan.runtime.program import Program

TOLERANCE = 1e-4
_FLOOR = 1e-4  # of the whole gradient's norm: a leaf whose true gradient is zero has only rounding to compare
_NOISE = 0.02  # the spread of what is added to a weight that starts constant
_NEARBY = 1e-3  # how far, as a share of each weight, a further trial point lies from the first
_MOST_POINTS = 100
_MOST_TIES = 8  # points in a row at which a difference may be put down to a near tie between experts
_FP8_CAVEAT = (
    "fp8's scales are checked, on their way through the layout and in all three matmuls, but in float32. Its rounding "
    "to 8 bits is not checked, nor are the device's fp8 kernels, nor whether the model trains as well as in bf16"
)


@dataclass(frozen=True, repr=False)
class Verification:
    """`to_dict()` is what `spmdplan verify --json` prints. A verification is true if the check passed."""

    _report: VerificationReport

    @property
    def ok(self) -> bool:
        return self._report.ok

    @property
    def worst_gradient_error(self) -> float:
        return self._report.worst_gradient_error

    def to_dict(self) -> dict[str, Any]:
        return self._report.to_dict()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return verification_text(self._report)


def described(verification: Verification, changes: Iterable[str], is_fp8: bool) -> Verification:
    """The same result, which also lists how the run was made smaller, and says what was left out."""
    report = verification._report
    caveat = "; ".join(filter(None, (report.caveat, _FP8_CAVEAT if is_fp8 else None))) or None
    return Verification(replace(report, shrunk=tuple(changes), caveat=caveat))


def gradient_errors(gradients: Mapping[str, Any], reference: Mapping[str, Any]) -> dict[str, float]:
    """Each leaf's `|g - r| / max(|r|, 1e-4 |r_all|)`, in L2 norms."""
    norms, floor = _norms(reference)
    return {
        path: float(np.linalg.norm(np.asarray(gradients[path], np.float64) - np.asarray(r, np.float64)))
        / max(norms[path], floor)
        for path, r in reference.items()
    }


def _norms(reference: Mapping[str, Any]) -> tuple[dict[str, float], float]:
    """Each leaf's norm, and the floor under which a norm counts as zero."""
    norms = {path: float(np.linalg.norm(np.asarray(r, np.float64))) for path, r in reference.items()}
    return norms, max(_FLOOR * math.hypot(*norms.values()), float(np.finfo(np.float64).tiny))


def _near_zero(reference: Mapping[str, Any]) -> list[str]:
    norms, floor = _norms(reference)
    return [path for path, norm in norms.items() if norm < floor]


def _failing(gradients: Mapping[str, Any], reference: Mapping[str, Any]) -> set[str]:
    return {path for path, error in gradient_errors(gradients, reference).items() if not error <= TOLERANCE}


def _fails_only_near_zero(gradients: Mapping[str, Any], reference: Mapping[str, Any]) -> bool:
    failing = _failing(gradients, reference)
    return bool(failing) and failing <= set(_near_zero(reference))


def verify_program(objective: Objective, layout: Layout, program: Program, batch: Any) -> Verification:
    """The reference shares no kernel, constraint or schedule with the program: it is `jax.grad` of the loss.

    That is the loss as the user wrote it, and not the blocks that were found in it.
    """
    objective = objective.written

    def mean_loss(weights: Weights, carried: Weights, batch: Any, key: jax.Array) -> tuple[jax.Array, SideResults]:
        whole = partial(_by_microbatch, objective, layout) if layout.redraws else objective.whole
        result, extras = whole(weights, carried, batch, key)
        loss = as_weighted(result)
        return loss.sum / loss.weight, extras

    def trained(gradients: Weights) -> dict[str, np.ndarray]:
        return {path: np.asarray(gradients[path], np.float64) for path in objective.trained}

    plain = jax.jit(jax.value_and_grad(mean_loss, has_aux=True))
    with jax.default_device(program.mesh.local_devices[0]), jax.default_matmul_precision("highest"):
        weights, carried = jax.jit(objective.initial)(jax.random.key(0))
        inputs = carried, jax.device_get(_whole(batch, program.mesh)), jax.random.key(1)
        points = _trial_points(jax.device_get(weights))
        # Rounding may break a near tie between two experts either way. Nearby it is gone, and a fault is not.
        for retries in range(_MOST_TIES if layout.chooses_experts else 1):  # noqa: B007
            point = next(points)
            (true_loss, true_extras), true_gradients = plain(point, *inputs)
            loss, gradients, extras = _whole(program.gradients(point, *inputs), program.mesh)
            found, wanted = trained(gradients), trained(true_gradients)
            if all(_on_each_host(_failing(found, wanted) <= set(_near_zero(wanted)), program.mesh)):
                break

        # Summed over nearby weights, a fault grows with the number of points, and rounding only with its root.
        point_count = 1
        while point_count < _MOST_POINTS and any(_on_each_host(_fails_only_near_zero(found, wanted), program.mesh)):
            nearby = next(points)
            found = _added(found, trained(_whole(program.gradients(nearby, *inputs)[1], program.mesh)))
            wanted = _added(wanted, trained(plain(nearby, *inputs)[1]))
            point_count += 1

    report = VerificationReport(
        strategy=layout.strategy,
        tolerance=TOLERANCE,
        loss_error=_nan_as_infinity(abs(float(loss) - float(true_loss)) / max(abs(float(true_loss)), 1.0)),
        gradient_errors=_comparable(gradient_errors(found, wanted)),
        state_errors=_comparable(gradient_errors(_raw(extras.updated), _raw(true_extras.updated))),
        aux_errors=_comparable(_aux_errors(extras.aux, true_extras.aux)),
        near_zero=tuple(_near_zero(wanted)),
        points=point_count,
        retries=retries,
        caveat=layout.caveat,
    )
    return Verification(report)


def _whole(tree: Any, mesh: Mesh) -> Any:
    """Arrays that lie on several hosts, as each host's own copy."""
    if not mesh.is_multi_process:
        return tree
    return jax.tree.map(lambda x: x.addressable_data(0), jax.jit(lambda x: x, out_shardings=sharding(mesh, ()))(tree))


def _on_each_host(finding: bool, mesh: Mesh) -> list[bool]:
    """Each host has its own reference, which may round otherwise, and all must take the same next step."""
    return hosts.exchanged(finding) if mesh.is_multi_process else [finding]


def _by_microbatch(
    objective: Objective, layout: Layout, weights: Weights, carried: Weights, batch: Any, key: jax.Array
) -> tuple[Weighted, SideResults]:
    """The plain loss on one microbatch after another, each with the key that the step gives it."""
    count = layout.strategy.microbatches

    def microbatch(carried: Weights, given: tuple[Any, jax.Array]) -> tuple[Weights, Any]:
        loss, (aux, updated) = objective.whole(weights, carried, *given)
        return carried | updated, (as_weighted(loss), aux)

    parts = jax.tree.map(lambda x: jnp.stack([x[first::count] for first in range(count)]), batch)
    carried, (losses, aux) = jax.lax.scan(microbatch, carried, (parts, microbatch_keys(key, count)))
    aux = whole_batch_aux(aux, objective.exit_aux_shapes(), layout)
    return jax.tree.map(jnp.sum, losses), SideResults(aux, {path: carried[path] for path in objective.updated})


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
    """Turns random keys into floats below 1, so that a key does not set the floor for the other arrays."""
    return {path: np.asarray(jax.random.key_data(x)) / 2**32 if is_key(x) else x for path, x in state.items()}


def _trial_points(weights: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """The initial weights, with noise on those that start constant: a zero bias added twice is still zero.

    The points that follow differ from the first just enough to round otherwise.
    """
    rng = np.random.default_rng(0)
    first = {
        path: (x + rng.normal(0, _NOISE, x.shape)).astype(x.dtype) if x.size and (x == x.flat[0]).all() else x
        for path, x in weights.items()
    }
    yield first
    while True:
        yield {path: (x * rng.normal(1, _NEARBY, x.shape)).astype(x.dtype) for path, x in first.items()}


def _added(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {path: x + second[path] for path, x in first.items()}


def _comparable(errors: Mapping[str, float]) -> dict[str, float]:
    return {path: _nan_as_infinity(error) for path, error in errors.items()}


def _nan_as_infinity(error: float) -> float:
    """`max` can drop a NaN, and no limit is below one, so a NaN would pass unseen."""
    return math.inf if math.isnan(error) else error
