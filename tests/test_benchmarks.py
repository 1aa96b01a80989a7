import subprocess
import sys

import pytest

from support.tiny import ROOT


@pytest.mark.slow
def test_the_benchmarks_encoder_and_decoder_is_found_at_its_real_size_and_plans_like_its_twin():
    command = [sys.executable, ROOT / "benchmarks/own_models.py", "--only", "t5-11b"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, _, found, _, _, fits, twin_fits, ratio = (cell.strip() for cell in done.stdout.splitlines()[-1].split("|")[1:-1])
    assert (found, fits, twin_fits) == ("24 + 24", "yes", "yes")
    assert float(ratio) <= 1.1


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_a_tiny_size():
    pytest.importorskip("transformers")
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--tiny", "--rounds", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    firsts = {line.split("|")[1].strip() for line in done.stdout.splitlines() if line.startswith("| ")}
    assert {"blockwise", "plain", "remat full", "Llama 3.2 1B", "one card's share, with no communication"} <= firsts
