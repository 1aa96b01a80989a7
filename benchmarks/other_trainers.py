"""Gives the arguments of `plan --for` to each trainer's own code, and compares what it understood with the plan.

    python benchmarks/other_trainers.py megatron .venv-torch/bin/python
    python benchmarks/other_trainers.py maxtext .venv-maxtext/bin/python [--stand-in]

Each needs an environment on Python 3.12: `pip install megatron-core==0.21.0 torchtitan==0.3.0 omegaconf` for those
two, and for MaxText the one of maxtext_peer.py. `--stand-in` is for a MaxText that has jax[cuda13] and no libtpu.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from maxtext_peer import ENVIRONMENT

import spmdplan
from spmdplan.checks import targets
from spmdplan.layout.cluster import GIB, Cluster, find_hardware
from spmdplan.planner.plan import report_of
from spmdplan.report.plan import layout_text

_RANKED = {"preset": "deepseek-v2-lite", "query_rank": 768}
# The preset or the model, the device, the devices, the rows, their length, and the pins.
_BOTH = [
    ("llama-3.1-8b", "h100", 8, 64, 8192, {}),
    ("llama-3.1-8b", "h100", 16, 4, 65536, {"cp": 4}),
    ("llama-3.1-8b", "h100", 16, 32, 4096, {"dp": 2, "fsdp": 4, "tp": 2, "sequence_parallel": False}),
    ("llama-3.1-70b", "h100", 64, 128, 4096, {"pp": 4, "tp": 4}),
    ("qwen3-0.6b", "a100", 8, 64, 2048, {"remat": "selective"}),
    ("qwen3-30b-a3b", "h100", 64, 256, 4096, {"tp": 2, "ep": 4}),
]
CASES = {
    "torchtitan": [*_BOTH, ("qwen3-32b", "h100", 64, 128, 4096, {"pp": 2, "schedule": "gpipe"})],
    "megatron": [
        *_BOTH,
        ("llama-3.1-405b", "h100", 1024, 1024, 8192, {"pp": 16}),
        ("mixtral-8x7b", "h100", 64, 256, 4096, {}),
        ("qwen2.5-7b", "a100", 8, 32, 4096, {"zero": 2, "dp": 8}),
        ("gpt2-medium", "a100", 8, 64, 1024, {"tp": 2}),
        (_RANKED, "h100", 16, 64, 4096, {}),
        (_RANKED, "h100", 32, 128, 4096, {"pp": 4, "tp": 2, "virtual_stages": 2, "remat": "selective"}),
        ("deepseek-v3", "h100", 1024, 4096, 4096, {"pp": 16, "ep": 64}),
    ],
    "maxtext": [
        ("llama-3.1-8b", "tpu-v5p", 16, 16, 4096, {}),
        ("llama-3.1-8b", "tpu-v5p", 16, 256, 8192, {}),
        ("llama-3.1-8b", "tpu-v6e", 16, 16, 4096, {}),
        ("llama-3.1-8b", "tpu-v6e", 16, 64, 8192, {}),
        ("llama-3.1-70b", "tpu-v5p", 64, 64, 8192, {}),
        ("llama-3.1-70b", "tpu-v5p", 16, 16, 4096, {}),
        ("mixtral-8x7b", "tpu-v5p", 32, 64, 4096, {}),
        ("qwen3-30b-a3b", "tpu-v5p", 32, 64, 4096, {"ep": 8}),
        ("qwen3-0.6b", "tpu-v6e", 8, 64, 2048, {"dp": 8, "zero": 1}),
        ("qwen2.5-7b", "tpu-v5p", 16, 32, 4096, {"tp": 4}),
        ("llama-3.1-8b", "tpu-v5p", 16, 64, 4096, {"pp": 4}),
        ("llama-3.1-8b", "tpu-v5p", 16, 4, 32768, {"cp": 4}),
        # Those of tpu_memory.py, which the TPU's compiler has measured.
        ("llama-3.1-8b", "tpu-v5p", 16, 16, 4096, {"fsdp": 16, "remat": "full"}),
        (
            "llama-3.1-8b",
            "tpu-v5p",
            16,
            128,
            4096,
            {"fsdp": 4, "pp": 4, "microbatches": 32, "virtual_stages": 1, "remat": "full"},
        ),
        ("gemma-2-9b", "tpu-v5p", 16, 32, 8192, {}),
        ("deepseek-v2-lite", "tpu-v5p", 16, 64, 4096, {}),
        ("gemma-3-1b", "tpu-v6e", 8, 64, 4096, {}),
        ("deepseek-v3", "tpu-v5p", 256, 256, 4096, {}),
        ("gemma-2-9b", "tpu-v5p", 16, 16, 8192, {"remat": "full"}),
    ],
}


def gpu_target() -> str:
    """The description of an absent GPU that `audit` gives to the compiler."""
    with mock.patch.object(targets.topologies, "get_topology_desc") as describe:
        targets._gpu(Cluster(find_hardware("b200"), 8))
    return describe.call_args.kwargs["target_config"]


def check(trainer: str, python: str, stand_in: bool, case: Any) -> bool:
    preset, device, devices, rows, length, pins = case
    with tempfile.TemporaryDirectory() as out:
        tables = {
            "model": {"preset": preset} if isinstance(preset, str) else preset,
            "data": {"seq_len": length, "synthetic": True},
            "train": {"global_batch": rows, "steps": 1000, "out": out},
            "optimizer": {"warmup_steps": 30, "decay": "wsd"},
            "cluster": {"device": device, "devices": devices},
            "parallel": pins,
        }
        plan = spmdplan.plan(tables, trainer=trainer)
        report, task = report_of(plan), {"trainer": trainer, "arguments": plan.arguments, "devices": devices}
        print(f"{preset} on {devices} x {device}, {rows} x {length}: {layout_text(report.strategy)}", flush=True)
        if not plan.fits:
            print("  DOES NOT FIT")
            return False
        if trainer == "maxtext":
            topology = f"{device.removeprefix('tpu-')}-{devices * (2 if device == 'tpu-v5p' else 1)}"
            task["arguments"] += [f"compile_topology={topology}", "compile_topology_num_slices=1", "jax_cache_dir="]
            task |= {"gpu_target": gpu_target()} if stand_in else {}
        worker = [python, str(Path(__file__).with_name("other_trainers_worker.py")), json.dumps(task)]
        offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        done = subprocess.run(
            [*offline, *worker], env=os.environ | ENVIRONMENT, capture_output=True, text=True, cwd=out
        )
    if done.returncode:
        print(f"  REFUSED\n{done.stderr[-2000:]}")
        return False
    theirs, memory = json.loads(done.stdout.splitlines()[-1]), report.memory
    peak = theirs.pop("peak_bytes", 0)
    ours = {"global_batch": rows, "microbatches": report.strategy.microbatches, "parameters": report.parameters}
    print("  the same batch, microbatches and parameters" if theirs == ours else f"  DIFFERS: {theirs}, not {ours}")
    if peak:
        sizes = {"compiled": peak, "ours": memory.peak, "with the reserve": memory.peak + memory.reserve}
        print(
            "  GiB:",
            ", ".join(f"{name} {size / GIB:.1f}" for name, size in sizes.items()),
            f"of {memory.capacity / GIB:.1f}",
        )
    return theirs == ours and peak <= memory.capacity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trainer", choices=CASES)
    parser.add_argument("python", type=os.path.abspath, help="that of the trainer's environment")
    parser.add_argument("--stand-in", action="store_true", help="compile MaxText's step for a GPU, and not a TPU")
    parser.add_argument("--cases", type=int, nargs="+", help="only these, counted from 0")
    args = parser.parse_args()
    cases = [case for at, case in enumerate(CASES[args.trainer]) if not args.cases or at in args.cases]
    sys.exit(sum(not check(args.trainer, args.python, args.stand_in, case) for case in cases))


if __name__ == "__main__":
    main()
