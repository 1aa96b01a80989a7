"""The predicted beside the measured order of layouts on 8 simulated devices, after calibrating this machine.

python benchmarks/cpu_order.py
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import harness
import jax
import numpy as np
import optax
from scipy.stats import spearmanr

import spmdplan
from spmdplan.nn import LANGUAGE_MODEL_STAGES as STAGES
from spmdplan.planner.plan import report_of
from spmdplan.report.plan import layout_text
from spmdplan_models.llama import Llama, LlamaSizes

SIZES = LlamaSizes(layers=4, hidden=256, heads=8, ffn=768, vocab=1024)
ROWS, LENGTH, ROUNDS = 16, 128, 7
LAYOUTS: list[dict[str, Any]] = [
    {"dp": 8},
    {"dp": 8, "zero": 1},
    {"fsdp": 8},
    {"fsdp": 8, "microbatches": 2, "remat": "full"},
    {"tp": 8},
    {"dp": 2, "fsdp": 2, "tp": 2},
    {"dp": 2, "tp": 2, "pp": 2, "microbatches": 4},
    {"dp": 2, "pp": 4, "microbatches": 2},
    {"fsdp": 4, "cp": 2},
]


def main(hardware: Path) -> None:
    tokens = np.random.default_rng(0).integers(0, SIZES.vocab, (ROWS, LENGTH), np.int32)
    batch, cluster = {"inputs": tokens, "targets": tokens}, {"device": str(hardware), "devices": 8}
    model = lambda key: Llama(SIZES, key), STAGES.loss, optax.adamw(1e-3)
    jobs = [spmdplan.parallelize(*model, batch, cluster, STAGES, **harness.PLAIN | pins) for pins in LAYOUTS]
    states, times = [job.init(jax.random.key(0)) for job in jobs], [[] for _ in jobs]
    for _ in range(ROUNDS + 1):  # in turns, so that a busy moment falls on all alike; the first compiles
        for index, job in enumerate(jobs):
            start = time.perf_counter()
            states[index] = jax.block_until_ready(job.step(states[index], batch)[0])
            times[index].append(time.perf_counter() - start)

    plans, measured = [report_of(job.plan) for job in jobs], [statistics.median(own[1:]) for own in times]
    predicted = [plan.step_seconds for plan in plans]
    harness.heading("jax")
    harness.table("layout", "predicted ms", "its place", "measured ms", "its place")
    for plan, guess, truth in sorted(zip(plans, predicted, measured), key=lambda row: row[1]):
        places = sorted(predicted).index(guess) + 1, sorted(measured).index(truth) + 1
        print(f"| {layout_text(plan.strategy)} | {guess * 1e3:.0f} | {places[0]} | {truth * 1e3:.0f} | {places[1]} |")
    print(f"\nrank correlation {spearmanr(predicted, measured).statistic:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(spmdplan.calibrate(Path(folder, "here.toml")))
