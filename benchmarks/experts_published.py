"""Predicted tokens/s for mixtures of experts, beside runs that others have published.

python benchmarks/experts_published.py RUNS.csv

A dotted column is a config key. The others are `source`, `micro_batch`, `sharding` (zero1 or fsdp), `recompute`,
`tokens_per_second_per_device` and `note`. A run's `ep` counts all the devices that share out its experts, tp's too.
"""

import csv
import math
import re
import statistics
import sys
from typing import Any

import harness

import spmdplan

Run = dict[str, str]


def config_of(run: Run) -> dict[str, Any]:
    """The job, with its layout left free."""
    capacity = re.search(r"capacity (\d\.\d+)", run["note"])
    return {
        "model": {"preset": run["model.preset"], "capacity_factor": capacity and capacity[1]},
        "data": {"seq_len": run["data.seq_len"]},
        "train": {"global_batch": run["train.global_batch"]},
        "cluster": {"device": run["cluster.device"], "devices": run["cluster.devices"]},
    }


def pins_of(run: Run) -> dict[str, Any]:
    """The nearest of our layouts. Here tp shares out experts too, but cp does not."""
    tp, cp, pp, chunks, spread = (int(run[f"parallel.{key}"]) for key in ("tp", "cp", "pp", "virtual_stages", "ep"))
    by_rows = int(run["cluster.devices"]) // (tp * cp * pp)
    ep, is_fsdp = math.gcd(max(spread // tp, 1), by_rows), run["sharding"] == "fsdp"
    microbatches = int(run["train.global_batch"]) // (by_rows * int(run["micro_batch"]))
    return {
        **{"dp": 1, "fsdp": 1, "fsdp" if is_fsdp else "dp": by_rows // ep, "tp": tp, "cp": cp, "pp": pp, "ep": ep},
        "zero": 2 if is_fsdp else 1,
        "sequence_parallel": tp > 1,
        "microbatches": microbatches,
        "virtual_stages": chunks if microbatches % pp == 0 else 1,
        "remat": run["recompute"] or "none",
    }


def main(path: str) -> None:
    harness.heading("jax")
    harness.table("source", "model", "length", "cluster", "published", "at its layout", "fits", "at our best")
    errors, ratios = [], []
    with open(path, newline="", encoding="utf-8") as file:
        for run in csv.DictReader(file):
            cluster, published = (
                f"{run['cluster.devices']} x {run['cluster.device']}",
                run["tokens_per_second_per_device"],
            )
            cells = run["source"], run["model.preset"], run["data.seq_len"], cluster, published
            try:
                pinned, free = (
                    spmdplan.plan(config_of(run) | {"parallel": pins}).to_dict() for pins in (pins_of(run), {})
                )
            except spmdplan.InputError as error:
                harness.row(*cells, f"refused: {str(error).partition(';')[0]}", "", "")
                continue
            errors.append(pinned["tokens_per_second_per_device"] / float(published) - 1)
            ratios += [free["tokens_per_second_per_device"] / float(published)] if free["fits"] else []
            harness.row(*cells, f"{errors[-1]:+.0%}", pinned["fits"], f"{ratios[-1]:.2f}" if free["fits"] else "no fit")
    print(f"\n{len(errors)} runs at their own layouts: median error {statistics.median(errors):+.0%}", end=", ")
    print(f"median size {statistics.median(map(abs, errors)):.0%}, from {min(errors):+.0%} to {max(errors):+.0%}")
    print(f"at our best: median {statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else sys.exit(__doc__)
