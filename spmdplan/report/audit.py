"""An audit as plain text. The pictures of an audit take their words from here too."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from spmdplan.report.audit_report import AuditReport, Bytes, Cause, Replay
from spmdplan.report.plan import layout_text
from spmdplan.report.units import Row, duration, printable, size, table

COLUMNS = "on each device, in each step", "planned", "compiled", "plan is off by"
UNPLANNED = "The largest collectives of the kinds that pass their plan"
CAUSES = "Where the replayed time goes"
WAITS = "Time on the links, and how much of it the step waits for"
WAIT_COLUMNS = "collective", "over", "dtype", "on the links", "waited for"
OPS = "The costliest ops"
OP_COLUMNS = "time", "runs", "cause", "op", "from"
NO_REPLAY = "No time is replayed, since the CPU's compiler does not schedule communication beside compute."
_MOST_LISTED = 10
_LONGEST_LOG_LINE = 300
_LEAST_SHARE = 0.0005  # of the step; less would be shown as 0.0%


def audit_text(audit: AuditReport) -> str:
    lines = [title(audit), *(f"  standing in: {stand_in}" for stand_in in audit.stand_ins)]
    lines += [f"  {line}" for line in dropped_options(audit.dropped_options)]
    lines += table("", [COLUMNS, *figure_rows(audit)], "<>>>")
    lines.append("")
    lines += _time_lines(audit, audit.replay) if audit.replay else [NO_REPLAY]
    lines += table(f"\n{UNPLANNED}", unplanned_rows(audit), "<<<><")
    lines += table("\nInvoluntary rematerializations", [(line,) for line in rematerializations(audit)], "<")
    if not audit.fits:
        lines += ["", overflow(audit)]
    return printable("\n".join([*lines, "", verdict(audit)]))


def _time_lines(audit: AuditReport, replay: Replay) -> Iterator[str]:
    yield time_summary(audit, replay)
    causes = shown_causes(replay).items()
    rows = [(str(cause), duration(spent), f"{spent / replay.seconds:.1%}") for cause, spent in causes]
    yield from table(f"\n{CAUSES}", rows, "<>>")
    if waits := wait_rows(replay):
        yield from table(f"\n{WAITS}", [WAIT_COLUMNS, *waits], "<<<>>")
    yield from table(f"\n{OPS}", [OP_COLUMNS, *op_rows(replay)], ">><<<")


def title(audit: AuditReport) -> str:
    return f"Audit of {layout_text(audit.strategy)}, by the {audit.compiler} compiler"


def verdict(audit: AuditReport) -> str:
    return "ok" if audit.ok else "FAILED"


def figure_rows(audit: AuditReport) -> list[Row]:
    figures = [("peak memory", audit.peak)] + [("offloaded to the host", audit.host)] * bool(audit.host.planned)
    figures += [("all collectives", audit.all_traffic)]
    figures += [(f"  {group.kind} over {group.axis}, {group.dtype}", sent) for group, sent in audit.traffic.items()]
    return [(name, size(figure.planned), size(figure.compiled), _difference(figure)) for name, figure in figures]


def dropped_options(names: Iterable[str]) -> list[str]:
    return [f"dropped the option {name}: this compiler does not know it, or not with that value" for name in names]


def time_summary(audit: AuditReport, replay: Replay) -> str:
    planned, replayed, waiting = audit.planned_seconds, replay.seconds, replay.waiting
    summary = (
        f"A step is planned at {duration(planned)} and replayed at {duration(replayed)}, so the plan is off by "
        f"{planned / replayed - 1:+z.1%}. It waits for {duration(waiting)} ({waiting / replayed:.1%}). Nothing was run."
    )
    if audit.strategy.pp > 1:
        summary += " An idle stage computes too, so the pipeline's bubble is counted as work."
    return summary


def shown_causes(replay: Replay) -> dict[Cause, float]:
    return {cause: spent for cause, spent in replay.causes.items() if spent >= _LEAST_SHARE * replay.seconds}


def wait_rows(replay: Replay) -> list[Row]:
    return [
        (wait.kind, "+".join(wait.axes), wait.dtype, duration(wait.seconds), duration(wait.waiting))
        for wait in replay.waits
        if wait.seconds >= _LEAST_SHARE * replay.seconds
    ]


def op_rows(replay: Replay) -> list[Row]:
    """A source's path is cut down to its last folder and its file."""
    return [
        (duration(op.seconds), f"{op.count:,}", str(op.cause), op.op, "/".join(Path(op.source).parts[-2:]))
        for op in replay.ops[:_MOST_LISTED]
    ]


def unplanned_rows(audit: AuditReport) -> list[Row]:
    return [
        (c.kind, "+".join(c.axes), c.dtype, f"{c.count} x {size(c.bytes)}", c.source)
        for c in audit.unplanned[:_MOST_LISTED]
    ]


def rematerializations(audit: AuditReport) -> list[str]:
    return [line[:_LONGEST_LOG_LINE] for line in audit.rematerializations]


def overflow(audit: AuditReport) -> str:
    text = f"The compiled peak is more than the {size(audit.capacity_bytes)} that a device has."
    if audit.compiler == "cpu" and audit.stand_ins:
        text += " But the CPU's compiler widens 16-bit floats, so the cluster's own may need much less."
    return text


def _difference(figure: Bytes) -> str:
    if min(figure.planned, figure.compiled) < 1024:
        return ""
    return f"{figure.planned / figure.compiled - 1:+z.1%}"
