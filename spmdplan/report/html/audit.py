"""An audit as pictures: each planned figure beside the compiled one, and the lanes of a layer."""

from markupsafe import Markup

from spmdplan.report import audit as words
from spmdplan.report.audit_report import AuditReport, Bytes, Cause, Lanes, Replay
from spmdplan.report.html import charts
from spmdplan.report.html.charts import AXIS_COLOURS, BLUE, FAINT, FULL, GREY, ORANGE, RED, legend, rectangle, svg
from spmdplan.report.html.markup import caption, fragment, section, table, tag
from spmdplan.report.units import duration

_BAR_WIDTH = 240
_LABEL_WIDTH, _LANE_HEIGHT = 110, 24
_WORK_COLOURS = {"matmul": BLUE, "attention": "#3f6fb5", "other work": GREY, "fill": "#c9b458", "loop": "#7fa6a3"}
_LANE_TITLES = {
    "forward": "One layer, forward",
    "backward": "One layer, backward",
    "step": "The whole step",
}


def audit_html(audit: AuditReport) -> Markup:
    unplanned = table(("kind", "axes", "dtype", "size", "from"), words.unplanned_rows(audit), "<<<><")
    return fragment(
        tag("h2", f"{words.title(audit)}: {words.verdict(audit)}"),
        *(caption(f"Standing in: {stand_in}") for stand_in in audit.stand_ins),
        *map(_alert, words.dropped_options(audit.dropped_options)),
        _figures(audit),
        caption("Traffic is unplanned once it passes its plan by 10%, by 1% of all traffic, and by 4 KiB."),
        *map(_alert, words.rematerializations(audit)),
        None if audit.fits else _alert(words.overflow(audit)),
        section(words.UNPLANNED, unplanned) if audit.unplanned else None,
        *(_times(audit, audit.replay) if audit.replay else [caption(words.NO_REPLAY)]),
    )


def _alert(text: str) -> Markup:
    return tag("p", text, class_="alert")


def _figures(audit: AuditReport) -> Markup:
    """Each memory has a scale of its own, and all the traffic shares another."""
    traffic = [audit.all_traffic, *audit.traffic.values()]
    most_sent = max(map(_larger, traffic))
    held = [audit.peak, audit.host] if audit.host.planned else [audit.peak]
    bars = [*(_bars(own, _larger(own)) for own in held), *(_bars(sent, most_sent) for sent in traffic)]
    rows = [(*row, bar) for row, bar in zip(words.figure_rows(audit), bars)]
    return table((*words.COLUMNS, legend({"planned": BLUE, "compiled": ORANGE})), rows, "<>>><")


def _larger(figure: Bytes) -> int:
    return max(figure.planned, figure.compiled, 1)


def _bars(figure: Bytes, full_bytes: int) -> Markup:
    planned = rectangle(0, 0, _BAR_WIDTH * figure.planned / full_bytes, 8, BLUE, "planned")
    compiled = rectangle(0, 9, _BAR_WIDTH * figure.compiled / full_bytes, 8, ORANGE, "compiled")
    picture = svg(_BAR_WIDTH, 17, "planned beside compiled", planned, compiled)
    return tag("div", picture, style=f"width: {_BAR_WIDTH}px")


def _times(audit: AuditReport, replay: Replay) -> list[Markup | None]:
    causes, waits = words.shown_causes(replay), words.wait_rows(replay)
    parts = [(f"{cause} {duration(spent)}", spent, _colour(cause)) for cause, spent in causes.items()]
    bar = charts.stacked_bar("replayed time by cause", parts, limit=("planned", audit.planned_seconds))
    return [
        section(words.CAUSES, tag("p", words.time_summary(audit, replay)), bar),
        *map(_lanes, replay.lanes),
        section(words.WAITS, table(words.WAIT_COLUMNS, waits, "<<<>>")) if waits else None,
        section(words.OPS, table(words.OP_COLUMNS, words.op_rows(replay), ">><<<")),
    ]


def _lanes(lanes: Lanes) -> Markup:
    scale = (FULL - _LABEL_WIDTH) / (lanes.seconds or 1)
    shapes = []
    for row, (label, spans) in enumerate({"compute": lanes.compute, "communication": lanes.communication}.items()):
        top = row * (_LANE_HEIGHT + 6)
        shapes.append(charts.text(0, top + 16, label))
        shapes.append(rectangle(_LABEL_WIDTH, top, FULL - _LABEL_WIDTH, _LANE_HEIGHT, FAINT))
        for span in spans:
            left, width = _LABEL_WIDTH + span.start * scale, max(span.seconds * scale - 0.5, 0.5)
            tip = f"{span.cause}: {span.op}, {duration(span.seconds)}"
            shapes.append(rectangle(left, top, width, _LANE_HEIGHT, _colour(span.cause), tip))
    keys = {str(span.cause): _colour(span.cause) for span in (*lanes.compute, *lanes.communication)}
    title = f"{_LANE_TITLES[lanes.name]}: {duration(lanes.seconds)}"
    return section(title, svg(FULL, 2 * _LANE_HEIGHT + 6, title, *shapes), legend(keys))


def _colour(cause: Cause) -> str:
    """A transfer takes the colour of its first mesh axis."""
    if cause.work:
        return _WORK_COLOURS[cause.work]
    return RED if cause.is_wait else AXIS_COLOURS[cause.axes[0]]
