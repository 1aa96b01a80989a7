"""Remat by layer, offload and fp8: the plan beside a real compiler's memory and schedule. No hardware is needed.

python benchmarks/savings.py memory    # needs the cuda extra
python benchmarks/savings.py fp8
"""

import sys

import harness
from audits import SP, Case, audited

FULL, OPTIMIZER = {"remat": "full"}, {"offload": "optimizer"}
MEMORY: list[Case] = [
    ("llama-3.1-8b", 8192, 8, {"fsdp": 8, "remat_layers": 12} | FULL),
    ("llama-3.1-70b", 8192, 32, {"fsdp": 32, "remat_layers": 65} | FULL),
    ("llama-3.1-8b", 4096, 1, OPTIMIZER),
    ("llama-3.1-8b", 4096, 32, {"microbatches": 32} | OPTIMIZER),
    ("llama-3.1-70b", 4096, 8, {"fsdp": 8, "remat_layers": 65} | FULL | OPTIMIZER),
    ("llama-3.1-8b", 32768, 8, {"fsdp": 8, "offload": "activations"} | FULL),
    ("llama-3.1-8b", 8192, 8, {"fsdp": 8, "remat": "selective", "offload": "activations"}),
    ("llama-3.1-8b", 4096, 16, {"fsdp": 2, "pp": 4, "microbatches": 8, "remat_layers": 4, "offload": "both"} | FULL),
]
FP8: list[Case] = [
    ("llama-3.1-8b", 8192, 8, {"fsdp": 8}),
    ("llama-3.1-70b", 8192, 128, {"fsdp": 64} | FULL),
    ("llama-3.1-70b", 8192, 32, {"tp": 4, "pp": 8, "microbatches": 32, "remat": "selective"} | SP),
]


def memory() -> None:
    harness.table("model", "batch", "layout", "device, GiB", "host, GiB", "seconds", "waiting on the host")
    for case in MEMORY:
        cells, audit = audited("h100", case)
        held = (audit[key] for key in ("memory_bytes", "host_bytes"))
        sizes = (f"{own['planned'] / 2**30:.1f} / {own['compiled'] / 2**30:.1f}" for own in held)
        planned, replayed = audit["seconds"]["planned"], audit["seconds"]["replayed"]
        waiting = audit["causes"].get("waiting on host", 0) / replayed
        harness.row(*cells, *sizes, f"{planned:.2f} / {replayed:.2f}", f"{waiting:.0%}")


def fp8() -> None:
    harness.table("model", "batch", "layout", "fp8's peak, planned / compiled GiB", "planned gain", "replayed gain")
    for case in FP8:
        (cells, wide), (_, narrow) = (audited("h100", case, precision) for precision in ("bf16", "fp8"))
        peak = " / ".join(f"{narrow['memory_bytes'][key] / 2**30:.1f}" for key in ("planned", "compiled"))
        gains = (f"{wide['seconds'][key] / narrow['seconds'][key]:.2f}" for key in ("planned", "replayed"))
        harness.row(*cells, peak, *gains)


if __name__ == "__main__":
    if sys.argv[1:] not in (["memory"], ["fp8"]):
        sys.exit(__doc__)
    harness.heading("jax", hardware="compiled for h100")
    memory() if sys.argv[1] == "memory" else fp8()
