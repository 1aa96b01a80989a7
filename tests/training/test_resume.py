import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import spmdplan
from spmdplan.config.load import load
from spmdplan.storage.checkpoint import Reader
from spmdplan.storage.run_folder import Folder
from spmdplan.training.metrics import Recorder
from support.runs import contents, curve, flip_a_bit, leaves, lines_of, saved_steps
from support.tiny import PLAIN, config
from support.tokens import bare

# No size here divides by the axes that split it.
AWKWARD = config(
    model={"family": "gpt", "layers": 7, "hidden": 24, "heads": 3, "ffn": 50, "vocab": 257, "dropout": 0.1},
    train={"steps": 6, "global_batch": 12, "save_every": 3},
    optimizer={"lr": 0.01},
)
FIRST = {"dp": 2, "tp": 2, "pp": 2, "virtual_stages": 2, "microbatches": 2, "zero": 1}


def on(devices, **pins):
    return {"cluster.devices": devices, "parallel": PLAIN | pins}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return spmdplan.train(AWKWARD, on(8, **FIRST) | {"train.out": tmp_path_factory.mktemp("whole")})


@pytest.fixture
def moved(whole):
    """The run as a crash in step 6 would leave it, in another place."""
    shutil.copytree(whole.out, "runs/run")
    Path("runs/run/checkpoints/6").rename("runs/run/checkpoints/6.orbax-checkpoint-tmp")
    os.truncate("runs/run/metrics.jsonl", os.path.getsize("runs/run/metrics.jsonl") - 9)


def test_on_the_same_layout_a_resumed_run_is_identical_to_the_bit(whole, moved):
    run = spmdplan.train(AWKWARD, on(8, **FIRST))
    for key in ("step", "loss", "grad_norm", "lr", "tokens"):
        assert curve(run, key) == curve(whole, key)
    assert all(map(np.array_equal, leaves(run.params()), leaves(whole.params())))
    assert sorted(os.listdir("runs/run/checkpoints")) == ["3", "6"]


@pytest.mark.parametrize(
    "layout",
    [
        on(1),
        pytest.param(on(3, fsdp=3), marks=pytest.mark.slow),
        pytest.param(on(6, tp=2, pp=3, virtual_stages=3, microbatches=3), marks=pytest.mark.slow),
    ],
    ids=["1", "3", "6"],
)
def test_on_another_layout_the_curve_carries_on(layout, whole, moved):
    run = spmdplan.train(AWKWARD, layout)
    assert curve(run) == pytest.approx(curve(whole), abs=1e-5)
    assert curve(run, "grad_norm") == pytest.approx(curve(whole, "grad_norm"), rel=1e-4)


def test_a_checkpoint_holds_the_models_own_shapes_and_order(whole):
    reader, model = Reader(whole.out / "checkpoints/6"), whole.params()
    assert np.array_equal(reader.read("params.tokens"), model.tokens[...])
    assert np.array_equal(reader.read("params.layers.mlp.up"), model.layers.mlp.up[...])
    assert reader.shape("optimizer.adam.mu.layers.mlp.up") == (7, 24, 50)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.ffn", 64),
        ("model.dropout", 0),
        ("data.seq_len", 8),
        ("data.shuffle", False),
        ("data.path", "other.bin"),
        ("data.eval_fraction", 0.1),
        ("train.global_batch", 4),
        ("train.seed", 1),
        ("optimizer.lr", 0.02),
    ],
)
def test_another_run_in_the_same_folder_is_refused_by_name_and_changes_nothing(key, value, moved):
    bare("other.bin", range(200))
    before = contents("runs")
    with pytest.raises(spmdplan.InputError, match=f"{re.escape(key)}.*--fresh"):
        spmdplan.train(AWKWARD, on(1) | {key: value})
    assert contents("runs") == before


def test_a_damaged_checkpoint_is_named_and_nothing_is_changed(moved):
    """The file is found by its contents, since the largest may be an earlier index that nothing reads."""
    row = Reader(Path("runs/run/checkpoints/3")).read("params.tokens")[100, :3].tobytes()
    [path] = [path for path, data in contents("runs/run/checkpoints/3").items() if row in data]
    os.truncate(path, 100)
    before = contents("runs")
    with pytest.raises(spmdplan.InputError, match=r"checkpoints/3 is damaged: \S+ cannot be read \(out of range\)"):
        spmdplan.train(AWKWARD, on(1))
    assert contents("runs") == before


@pytest.mark.every_jax
def test_a_checkpoint_with_a_changed_bit_is_refused_with_a_command_that_leads_to_the_one_before():
    tables = config(train={"save_every": 1, "out": "it's [1]\\/../it's [1]\\"})
    Path("it's [1]\\").mkdir()
    whole = spmdplan.train(tables)
    table = np.asarray(whole.params().tokens[...]).tobytes()
    [(path, data)] = [(path, data) for path, data in contents(whole.out / "checkpoints/3").items() if table in data]
    flip_a_bit(path, data.index(table) + 100)
    (whole.out / "checkpoints/3.damaged").mkdir()
    before = contents(".")
    for use in (
        lambda: spmdplan.export(whole.out, "hub"),
        lambda: spmdplan.sample(whole.out, overrides={"data.tokenizer": "bytes"}),
        lambda: spmdplan.train(tables, {"train.steps": 4}),
    ):
        with pytest.raises(spmdplan.InputError, match=r"3 is damaged: params\.tokens .* --step 2") as refusal:
            use()
    assert contents(".") == before
    subprocess.run(str(refusal.value).partition("run: ")[2], shell=True, check=True)
    assert curve(spmdplan.train(tables)) == curve(whole)
    assert sorted(os.listdir(whole.out / "checkpoints")) == ["1", "2", "3", "3.damaged", "3.damaged-2"]


def test_a_finished_run_says_so_more_steps_extend_it_and_fresh_moves_it_aside(capsys):
    tables = config(data={"path": bare("a.bin", range(200))}, train={"save_every": 1, "keep": 2})
    first = spmdplan.train(tables)
    Path("runs/run/notes.txt").write_text("mine")
    assert saved_steps("runs/run") == [2, 3]
    assert load("runs/run/resolved-config.toml").tables() == load(tables).tables()

    before, again = contents("runs"), spmdplan.train(tables)
    assert "is finished" in capsys.readouterr().out and contents("runs") == before
    assert all(map(np.array_equal, leaves(again.params()), leaves(first.params())))

    Path("a.bin").rename("moved.bin")
    longer = spmdplan.train(tables, {"train.steps": 5, "data.path": "moved.bin"})
    assert longer.metrics[:3] == first.metrics and curve(longer, "step") == [1, 2, 3, 4, 5]

    spmdplan.train(tables, {"data.path": "moved.bin", "train.save_every": 0}, fresh=True)
    assert (saved_steps("runs/run"), saved_steps("runs/run.earlier-1")) == ([], [4, 5])
    assert lines_of("runs/run.earlier-1") == longer.metrics
    assert Path("runs/run/notes.txt").read_text() == "mine"


def test_a_moved_runs_own_config_means_the_new_place(moved):
    assert load("runs/run/resolved-config.toml").out.resolve() == Path("runs/run").resolve()


def test_a_users_folder_that_has_a_runs_name_is_neither_moved_nor_written_to():
    Path("mine/tokenizer").mkdir(parents=True)
    Path("mine/tokenizer/tokenizer.json").write_text("mine")
    with pytest.raises(spmdplan.InputError, match="mine/tokenizer is not a run's"):
        spmdplan.train(config(train={"out": "mine"}))
    assert list(contents(".").values()) == [b"mine"]


def test_a_second_live_run_in_a_folder_is_refused():
    with Folder(Path("runs/run")).locked(True), pytest.raises(spmdplan.InputError, match="another run is writing"):
        spmdplan.train(config(), fresh=True)


@pytest.mark.parametrize(
    ("number", "save_every", "code", "saved"), [(signal.SIGINT, 1000, 75, [3]), (signal.SIGTERM, 0, 143, [])]
)
@pytest.mark.every_jax
def test_a_signal_stops_the_run_after_the_step_that_is_under_way(number, save_every, code, saved, monkeypatch):
    record, before = Recorder.record, signal.getsignal(number)

    def interrupted(self, metrics):
        record(self, metrics)
        if self.step == 2:
            signal.raise_signal(number)

    monkeypatch.setattr(Recorder, "record", interrupted)
    with pytest.raises(spmdplan.StoppedError, match="after step 3") as stop:
        spmdplan.train(config(train={"steps": 9, "save_every": save_every}))
    assert (stop.value.exit_code, saved_steps("runs/run"), len(lines_of("runs/run"))) == (code, saved, 3)
    assert signal.getsignal(number) == before


def test_a_run_that_diverges_keeps_a_checkpoint_from_which_a_step_was_finite():
    optimizer = {"name": "sgd", "lr": 1e6, "clip_norm": 0}
    with pytest.raises(spmdplan.DivergedError):
        spmdplan.train(config(optimizer=optimizer, train={"steps": 50, "save_every": 1, "keep": 1}))
    steps = saved_steps("runs/run")
    assert lines_of("runs/run")[steps[0]]["loss"] is not None
    assert np.isfinite(Reader(Path(f"runs/run/checkpoints/{steps[-1]}")).read("params.tokens")).all()


@pytest.mark.parametrize("out", ["run", "run [1]", "a\\b"])
@pytest.mark.every_jax
def test_a_checkpoint_of_format_1_resumes_to_the_losses_that_its_run_had(out):
    """It has no checksums. Under the other two names it is as a save there once left it."""
    shutil.unpack_archive(Path(__file__).with_name("run-format-1.zip"), ".")
    stored, checkpoint = curve(lines_of("run")), Path("run").rename(out) / "checkpoints/2"
    if out != "run":
        (checkpoint / "manifest.ocdbt").unlink()
        shutil.rmtree(checkpoint / "d")
    if "\\" in out:
        os.renames(checkpoint / "ocdbt.process_0", "a/b/checkpoints/2.orbax-checkpoint-tmp/ocdbt.process_0")
    assert curve(spmdplan.train("run.toml", {"train.out": out})) == pytest.approx(stored, abs=1e-5)
    assert saved_steps(out) == [2, 4]
