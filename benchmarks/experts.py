"""Mixtures of experts: the plan beside a real compiler's memory, collectives and schedule. No hardware is needed.

python benchmarks/experts.py h100        # needs the cuda extra
python benchmarks/experts.py tpu-v5p     # needs the tpu extra
"""

import sys

import harness
from audits import SP, Case, audited

FULL, SELECTIVE = {"remat": "full"}, {"remat": "selective"}
CASES: list[Case] = [
    ("mixtral-8x7b", 4096, 64, {"fsdp": 8, "ep": 2, "zero": 1} | FULL),
    ("mixtral-8x7b", 4096, 256, {"fsdp": 64} | SELECTIVE),
    ("mixtral-8x7b", 4096, 64, {"pp": 4, "ep": 8, "zero": 1, "microbatches": 8} | SELECTIVE),
    ("mixtral-8x7b", 4096, 32, {"fsdp": 4, "tp": 2, "ep": 4}),
    ("qwen3-30b-a3b", 4096, 1024, {"fsdp": 16, "microbatches": 4} | FULL),
    ("qwen3-30b-a3b", 4096, 256, {"dp": 2, "ep": 8, "zero": 1, "microbatches": 4} | FULL),
    ("qwen3-30b-a3b", 4096, 64, {"fsdp": 4, "tp": 2, "ep": 4} | SP | SELECTIVE),
    ("qwen3-30b-a3b", 4096, 32, {"fsdp": 4, "ep": 8}),
]


def main(device: str) -> None:
    harness.heading("jax", hardware=f"compiled for {device}")
    columns = "peak, planned / compiled GiB", "unplanned", "replayed, s", "waiting", "planned against replayed"
    harness.table("model", "batch", "layout", *columns)
    for case in CASES:
        cells, audit = audited(device, case)
        planned, compiled = (audit["memory_bytes"][key] / 2**30 for key in ("planned", "compiled"))
        peak, seconds = f"{planned:.1f} / {compiled:.1f}, {planned / compiled - 1:+.1%}", audit["seconds"]
        replayed = seconds["replayed"]
        times = f"{replayed:.2f}", f"{seconds['waiting'] / replayed:.0%}", f"{seconds['planned'] / replayed - 1:+.0%}"
        harness.row(*cells, peak, len(audit["unplanned"]), *times)


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else sys.exit(__doc__)
