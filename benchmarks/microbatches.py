"""What it gains that an H100's matmuls add up the microbatches' gradients, by the compiler's schedule.

python benchmarks/microbatches.py    # needs the cuda extra, and JAX 0.11.2 or later
"""

from unittest.mock import patch

import harness
from audits import SP, Case, audited

CASES: list[Case] = [
    ("llama-3.1-8b", 4096, 32, {"dp": 8, "zero": 1, "microbatches": 4, "remat": "selective"}),
    ("llama-3.1-8b", 4096, 32, {"dp": 4, "tp": 2, "zero": 1, "microbatches": 8} | SP),
    ("llama-3.1-8b", 4096, 32, {"dp": 2, "pp": 4, "zero": 1, "microbatches": 16}),
    ("llama-3.1-70b", 4096, 16, {"tp": 4, "pp": 8, "microbatches": 16, "remat": "selective"} | SP),
    ("llama-3.2-1b", 4096, 32, {"dp": 4, "microbatches": 4}),
]


def main() -> None:
    harness.heading("jax", hardware="compiled for h100")
    harness.table("model", "batch", "layout", "replayed s, in a pass / in the matmul", "gain")
    for case in CASES:
        with (
            patch("spmdplan.planner.layouts.COMPILER_FUSES_SLICES", False),
            patch("spmdplan.runtime.in_place.COMPILER_FUSES_SLICES", False),
        ):
            apart = audited("h100", case)[1]["seconds"]["replayed"]
        cells, audit = audited("h100", case)
        fused = audit["seconds"]["replayed"]
        harness.row(*cells, f"{apart:.3f} / {fused:.3f}", f"{apart / fused:.2f}")


if __name__ == "__main__":
    main()
