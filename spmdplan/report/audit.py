"""An audit's document as plain text."""

from collections.abc import Mapping
from typing import Any

from spmdplan.report.plan import layout_text
from spmdplan.report.units import printable, size, table

_MOST_LISTED = 10


def audit_text(audit: Mapping[str, Any]) -> str:
    memory = audit["memory_bytes"]
    lines = [f"Audit of {layout_text(audit['layout'])}, by the {audit['compiler']} compiler"]
    lines += [f"  standing in: {stand_in}" for stand_in in audit["stand_ins"]]
    pairs = [("peak memory", memory), ("all collectives", audit["collective_bytes"])]
    pairs += [(f"  {t['kind']} over {t['axis']}, {t['dtype']}", t) for t in audit["traffic"]]
    rows = [(name, size(pair["planned"]), size(pair["compiled"]), _difference(pair)) for name, pair in pairs]
    lines += table("", [("on each device, in each step", "planned", "compiled", ""), *rows], "<>>>")
    unplanned = [
        (c["kind"], "+".join(c["axes"]), c["dtype"], f"{c['count']} x {size(c['bytes'])}", c["source"])
        for c in audit["unplanned"][:_MOST_LISTED]
    ]
    lines += table("\nThe largest collectives of the kinds that pass their plan", unplanned, "<<<><")
    lines += table("\nInvoluntary rematerializations", [(line[:300],) for line in audit["rematerializations"]], "<")
    if memory["compiled"] > memory["capacity"]:
        lines.append(f"\nThe compiled peak is more than the {size(memory['capacity'])} that a device has.")
    return printable("\n".join([*lines, "", "ok" if audit["ok"] else "FAILED"]))


def _difference(pair: Mapping[str, int]) -> str:
    return f"{pair['planned'] / pair['compiled'] - 1:+.1%}" if min(pair["planned"], pair["compiled"]) >= 1024 else ""
