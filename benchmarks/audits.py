"""What the benchmarks that compile for absent hardware share: from a case to its audit."""

import math
import sys
from typing import Any

import harness

import spmdplan
from spmdplan.layout.axes import MESH_AXES
from spmdplan.report.plan import layout_text

SP = {"sequence_parallel": True}

# The preset, the sequence length, the batch, and a layout whose axes multiply to the device count.
Case = tuple[str, int, int, dict[str, Any]]


def audited(device: str, case: Case, precision: str = "bf16") -> tuple[tuple[str, str, str], dict[str, Any]]:
    """The cells that name a case in a table, and its audit by the device's own compiler."""
    preset, length, rows, pins = case
    config = {
        "model": {"preset": preset},
        "data": {"seq_len": length},
        "train": {"global_batch": rows, "precision": precision},
        "cluster": {"device": device, "devices": math.prod(pins.get(axis, 1) for axis in MESH_AXES)},
        "parallel": harness.PLAIN | pins,
    }
    result = spmdplan.audit(config)
    audit = result.to_dict()
    if audit["compiler"] == "cpu":
        sys.exit(f"this needs an accelerator's compiler; standing in: {'; '.join(audit['stand_ins'])}")
    return (preset, f"{rows} x {length}", layout_text(result._report.strategy)), audit
