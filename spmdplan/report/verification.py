"""A verification's document as plain text."""

from collections.abc import Mapping
from typing import Any

from spmdplan.report.plan import layout_text
from spmdplan.report.units import printable


def verification_text(result: Mapping[str, Any]) -> str:
    errors, tolerance = result["gradient_errors"], result["tolerance"]
    width = max(map(len, errors))
    lines = [f"Gradients under {layout_text(result['layout'])}, against one device in float32"]
    lines += [f"  shrunk: {change}" for change in result["shrunk"]]
    for path, error in errors.items():
        lines.append(f"  {path:<{width}}  {_number(error)}" + "  FAILS" * (error is None or error > tolerance))
    verdict = "ok" if result["ok"] else "FAILED"
    worst, loss = _number(result["worst_gradient_error"]), _number(result["loss_error"])
    return printable(
        "\n".join([*lines, f"{verdict}: worst gradient error {worst}, loss error {loss}, limit {tolerance:.0e}"])
    )


def _number(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"
