"""The command and the package, each in a process of its own."""

import gc
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from spmdplan import cli
from support.runs import contents
from support.tiny import ROOT

SMALL = ["--set", "model.layers=1", "--set", "data.seq_len=16", "--set", "cluster.simulated_devices=2"]


def run(*command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def spmdplan(command, *arguments, code=0):
    return run(sys.executable, "-m", "spmdplan", command, "--config", ROOT / "llama.toml", *arguments, code=code)


def test_init_writes_the_example_and_overwrites_nothing():
    run(sys.executable, "-m", "spmdplan", "init")
    assert Path("llama.toml").read_text() == (ROOT / "llama.toml").read_text()
    Path("mine.toml").write_text("mine")
    assert "already exists" in run(sys.executable, "-m", "spmdplan", "init", "mine", code=2).stderr
    assert Path("mine.toml").read_text() == "mine"


def test_a_plan_that_does_not_fit_is_printed_as_one_json_document_and_exits_3():
    done = spmdplan(
        "plan",
        "--json",
        "--set",
        "model.preset=llama-3.1-70b",
        "--set",
        "cluster.device=H100",
        "--set",
        "cluster.devices=2",
        code=3,
    )
    assert json.loads(done.stdout)["fits"] is False
    assert "use cluster.devices = " in done.stderr


def test_bad_input_exits_2_and_names_the_file_and_the_key():
    done = spmdplan("train", "--set", "train.stesp=3", code=2)
    assert done.stdout == ""
    assert done.stderr.endswith("llama.toml: train.stesp is not a key; did you mean train.steps?\n")


@pytest.fixture
def stderr_of(monkeypatch, capsys):
    """Of a command that is refused, run in this process."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    thresholds, records = gc.get_threshold(), logging.getLogRecordFactory()

    def refused(*arguments):
        monkeypatch.setattr(sys, "argv", ["spmdplan", *arguments])
        with pytest.raises(SystemExit, match="2"):
            cli.main()
        return capsys.readouterr().err

    yield refused
    gc.set_threshold(*thresholds)
    logging.setLogRecordFactory(records)


def test_control_characters_in_a_name_are_spelt_out_in_errors_usage_errors_and_logs(stderr_of, caplog):
    name = "a\nb\x1b[31m\u202ec"
    printed = [stderr_of(*command) for command in (["eval", name], ["init", "x", name], [f"--{name}"])]
    logging.getLogger("absl").warning("cannot read %s", name)
    for text in (*printed, caplog.text):
        assert re.search(r"a\\(n|x0a)b\\x1b\[31m\\u202ec", text)


def test_a_name_that_is_too_long_exits_2_with_the_limit(stderr_of):
    assert "255 bytes" in stderr_of("eval", "x" * 5000)


def test_verify_prints_one_json_document():
    result = json.loads(spmdplan("verify", "--json", *SMALL, "--set", "parallel.tp=2").stdout)
    assert result["ok"] and result["worst_gradient_error"] < 1e-5


@pytest.mark.slow
def test_train_is_quiet_on_stderr_and_a_second_start_finds_its_program_cached(usual_compiler):
    for _ in range(2):
        done = spmdplan("train", *SMALL, "--fresh", "--set", "train.steps=2", "--unset", "optimizer.min_lr")
        assert done.stderr == ""
        assert len(list(Path("cache/spmdplan/xla").glob("jit__step*"))) == 1


@pytest.mark.every_jax
def test_neither_the_import_nor_a_plan_spoils_a_later_simulate():
    script = f"""
import os, sys
before = dict(os.environ)
import spmdplan
assert "jax" not in sys.modules and dict(os.environ) == before
for device in ("h100", "cpu"):
    spmdplan.plan({str(ROOT / "llama.toml")!r}, overrides={{"cluster.device": device, "cluster.devices": 4}})
import jax
spmdplan.simulate(4)
spmdplan.simulate(6)
spmdplan.plan({str(ROOT / "llama.toml")!r}, overrides={{"cluster.simulated_devices": 2}})
spmdplan.simulate(6)
spmdplan.simulate(2)
print(jax.device_count())
try:
    spmdplan.simulate(7)
except ValueError as error:
    print(error)
"""
    printed = run(sys.executable, "-c", script).stdout
    assert printed.startswith("6\n") and "restart the kernel" in printed


def installed(package, environment):
    """Its files in a new environment, but for those that say where it came from."""
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    pip = sys.executable, "-m", "pip", "--python", f"{environment}/bin/python"
    run(*pip, "install", "--no-deps", "--no-compile", package)
    site = next(Path(environment, "lib").glob("*/site-packages"))
    # The dependencies are borrowed. A path in a .pth file does not bring the checkout's editable hook with it.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    files = {path.relative_to(site): data for path, data in contents(site).items()}
    return {path: data for path, data in files.items() if path.name not in ("RECORD", "direct_url.json")}


@pytest.mark.slow
def test_a_wheel_and_git_install_the_same_and_it_trains_the_example_outside_the_checkout(usual_compiler, tmp_path):
    copy = tmp_path / "copy"
    for name in ("spmdplan", "models"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test"],
    ):
        run("git", *command, cwd=copy)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", copy)
    assert installed(*Path("dist").glob("*.whl"), "other") == installed(f"git+{copy.as_uri()}", "env")
    shutil.rmtree(copy)

    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run("other/bin/spmdplan", "init", env=clean)
    assert "on 8 x cpu" in run("env/bin/spmdplan", "train", "--config", "llama.toml", env=clean).stdout
    losses = [json.loads(line)["loss"] for line in Path("runs/llama/metrics.jsonl").read_text().splitlines()]
    assert losses[0] == pytest.approx(5.5, abs=0.15)
    assert max(losses[-10:]) < 2.8
