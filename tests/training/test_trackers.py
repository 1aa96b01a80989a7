import json
import shutil
import sys
import threading
from pathlib import Path
from unittest.mock import MagicMock

import pytest

import spmdplan
from spmdplan.storage.run_folder import Folder
from spmdplan.training import trackers
from support.runs import curve, ended, saved_steps, start
from support.tiny import config

TABLES = config(train={"wandb": "tests"})


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(Path.cwd()))


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", mock := MagicMock())
    return mock


def tracked(steps=3):
    tracker = trackers.Tracker("W&B", lambda: trackers.weights_and_biases("tests", Folder(Path()), {}))
    for step in range(1, steps + 1):
        tracker({"step": step, "loss": 1.0})
    tracker.close()


def test_a_resume_goes_on_in_one_wandb_run_and_a_broken_tensorboard_stops_neither(wandb, capsys):
    spmdplan.train(TABLES)
    shutil.rmtree("runs/run/tensorboard", ignore_errors=True)
    Path("runs/run/tensorboard").write_text("not a folder")
    run = spmdplan.train(TABLES, {"train.steps": 4, "train.tensorboard": True})
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (first["project"], first["id"], second["config"]["train"]["steps"]) == ("tests", second["id"], 4)
    logged = [(call.kwargs["step"], call.args[0]["loss"]) for call in wandb.init.return_value.log.call_args_list]
    assert logged == list(enumerate(curve(run), 1))
    printed = capsys.readouterr()
    assert printed.err.count("Warning") == printed.err.count("TensorBoard has failed (FileExistsError") == 1
    assert "train.steps was 3, so the learning rate jumps" in printed.out


def test_a_moved_run_keeps_its_wandb_id_and_a_copy_or_a_fresh_start_gets_another():
    Path("a").mkdir()
    Path("a/plan.json").write_text("{}")
    first = Folder(Path("a")).wandb_id()
    moved = Folder(Path("a").rename("b"))
    assert moved.wandb_id() == first
    assert Folder(shutil.copytree(Path("b"), Path("c"))).wandb_id() != first == moved.wandb_id()
    moved.begin(0, {}, "", None)
    assert moved.wandb_id() != first


@pytest.mark.parametrize("hangs", [False, True], ids=["raises", "hangs"])
@pytest.mark.parametrize("where", ["init", "log", "finish"])
def test_a_trackers_failure_is_said_once_and_raises_nothing(where, hangs, wandb, capsys, monkeypatch):
    released = threading.Event()
    failing = wandb.init if where == "init" else getattr(wandb.init.return_value, where)
    failing.side_effect = (lambda *_, **__: released.wait() and MagicMock()) if hangs else OSError("no route")
    if hangs:
        monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 0.05)
    tracked()
    released.set()
    [warning] = capsys.readouterr().err.splitlines()
    assert ("did not finish" if hangs else "OSError: no route") in warning


def test_with_no_login_wandb_is_never_asked_to_prompt(wandb, capsys):
    wandb.setup.return_value.settings.mode, wandb.login.return_value = "online", False
    tracked()
    assert wandb.login.call_args.kwargs["prompt"] is False and not wandb.init.called
    assert "run `wandb login`" in capsys.readouterr().err


def test_a_missing_extra_is_refused_before_anything_is_written(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(spmdplan.InputError, match=r"pip install 'spmdplan\[wandb\]'"):
        spmdplan.train(TABLES)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_wandb_itself_stores_the_config_and_each_step_offline():
    assert "Warning" not in ended(start(TABLES), 0)
    name = json.loads(Path("runs/run/wandb-run.json").read_text())["id"]
    [stored] = Path("runs/run/wandb").glob(f"offline-run-*/run-{name}.wandb")
    assert stored.read_bytes().count(b"grad_norm") >= 3 and b"global_batch" in stored.read_bytes()
    assert saved_steps("runs/run") == [3]
