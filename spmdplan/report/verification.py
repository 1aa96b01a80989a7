"""A verification as plain text."""

import math

from spmdplan.report.plan import layout_text
from spmdplan.report.units import one_line, printable
from spmdplan.report.verification_report import VerificationReport


def verification_text(result: VerificationReport) -> str:
    lines = [f"Gradients under {layout_text(result.strategy)}, against one device in float32"]
    lines += [f"  shrunk: {change}" for change in result.shrunk]

    errors = {**result.gradient_errors, **result.state_errors, **result.aux_errors}
    width = max(map(len, errors))
    for path, error in errors.items():
        line = f"  {one_line(path):<{width}}  {_number(error)}"
        if error > result.tolerance:
            line += "  FAILS"
            if path in result.near_zero:
                line += ", but its true gradient is about zero: this may be rounding"
        lines.append(line)

    if result.points > 1:
        lines.append(f"Summed over {result.points} nearby weights, to tell rounding from a fault.")
    if result.retries:
        lines.append(
            f"This is try {result.retries + 1}, at nearby weights, since rounding may change a token's experts."
        )
    if result.caveat:
        lines.append(f"Note: {result.caveat}")
    verdict = "ok" if result.ok else "FAILED"
    worst, loss = _number(result.worst_gradient_error), _number(result.loss_error)
    summary = f"{verdict}: worst gradient error {worst}, loss error {loss}, limit {result.tolerance:.0e}"
    others = [path for path, error in {**result.state_errors, **result.aux_errors}.items() if error > result.tolerance]
    lines.append(f"{summary}; {one_line(others[0])} differs" if others else summary)
    return printable("\n".join(lines))


def _number(error: float) -> str:
    return f"{error:.1e}" if math.isfinite(error) else "not finite"
