"""A verification's document as plain text."""

from collections.abc import Mapping
from typing import Any

from spmdplan.report.plan import layout_text
from spmdplan.report.units import one_line, printable


def verification_text(result: Mapping[str, Any]) -> str:
    errors, tolerance = result["gradient_errors"] | result["state_errors"] | result["aux_errors"], result["tolerance"]
    width = max(map(len, errors))
    lines = [f"Gradients under {layout_text(result['layout'])}, against one device in float32"]
    lines += [f"  shrunk: {change}" for change in result["shrunk"]]
    for path, error in errors.items():
        fault = "  FAILS" + ", but its true gradient is about zero: this may be rounding" * (
            path in result["near_zero"]
        )
        lines.append(f"  {one_line(path):<{width}}  {_number(error)}" + fault * (error is None or error > tolerance))
    lines += [f"Summed over {result['points']} nearby weights, to tell rounding from a fault."] * (result["points"] > 1)
    lines += [f"Note: {result['caveat']}"] * bool(result["caveat"])
    verdict = "ok" if result["ok"] else "FAILED"
    worst, loss = _number(result["worst_gradient_error"]), _number(result["loss_error"])
    return printable(
        "\n".join([*lines, f"{verdict}: worst gradient error {worst}, loss error {loss}, limit {tolerance:.0e}"])
    )


def _number(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"
