import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import spmdplan
from spmdplan.config.load import load
from spmdplan.config.schema import Optimizer
from spmdplan.model.objective import Objective
from spmdplan.training.loop import Loop
from spmdplan.training.recipe import objective_of
from spmdplan.training.schedule import schedule_of
from support.runs import curve, lines_of
from support.tiny import PLAIN, ROOT, config


@pytest.mark.every_jax
def test_a_run_writes_its_plan_and_a_line_for_each_step(capsys):
    tables = config(optimizer={"lr": 0.01, "warmup_steps": 2}, cluster={"devices": 2})
    run = spmdplan.train(tables)
    assert lines_of("runs/run") == run.metrics
    assert json.loads(Path("runs/run/plan.json").read_text()) == run.plan.to_dict()
    assert (curve(run, "step"), curve(run, "tokens"), curve(run, "lr")) == (
        [1, 2, 3],
        [128, 256, 384],
        [0.005, 0.01, 0.01],
    )
    assert curve(run)[0] == pytest.approx(np.log(256), abs=0.1)
    assert min(curve(run, "grad_norm") + curve(run, "step_seconds")) > 0
    assert run.params()(np.zeros((1, 4), np.int32)).shape == (1, 4, 256)
    assert "Plan for llama" in (printed := capsys.readouterr().out) and "step 3/3  loss" in printed


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    return spmdplan.train(ROOT / "configs/gpt-one-device.toml", {"train.out": tmp_path_factory.mktemp("one")})


# In 16 bits each rounding errs by up to half a unit in the last place: 2^-9 of a value in bfloat16, and 2^-12 in
# float16. The loss averages hundreds of tokens whose errors differ in sign, so it must stay within that share of
# itself. The gradient's norm comes through about twice as many roundings, with less averaging, and gets four.
@pytest.mark.parametrize(
    ("name", "loss_tolerance", "norm_share"),
    [
        pytest.param("tp2", {"abs": 1e-5}, 1e-5, marks=pytest.mark.slow),
        pytest.param("dp2-tp2", {"abs": 1e-5}, 1e-5, marks=pytest.mark.slow),
        ("dp2-tp2-pp2", {"abs": 1e-5}, 1e-5),
        pytest.param("dp2-tp2-pp2-bf16", {"rel": 2**-9}, 4 * 2**-9, marks=pytest.mark.slow),
        pytest.param("dp2-tp2-pp2-fp16", {"rel": 2**-12}, 4 * 2**-12, marks=pytest.mark.slow),
        pytest.param("dp2-tp2-pp2-op-by-op", {"abs": 1e-5}, 1e-5, marks=pytest.mark.slow),
    ],
)
def test_a_shipped_layout_follows_the_curve_of_one_device(name, loss_tolerance, norm_share, one_device):
    run = spmdplan.train(ROOT / f"configs/gpt-{name}.toml")
    steps = 1 if "op-by-op" in name else 10
    assert curve(run) == pytest.approx(curve(one_device)[:steps], **loss_tolerance)
    assert curve(run, "grad_norm") == pytest.approx(curve(one_device, "grad_norm")[:steps], rel=norm_share)
    assert curve(one_device)[-1] < curve(one_device)[0] - 0.25


@pytest.mark.slow
def test_op_by_op_the_model_sees_values_and_padded_sizes_give_the_jitted_result(monkeypatch):
    tables = config(model={"vocab": 257, "layers": 1}, train={"steps": 2}, cluster={"devices": 2}, parallel={"tp": 2})
    jitted, seen, rotate = spmdplan.train(tables), [], spmdplan.nn.rotate

    def watched(x, *rest, **options):
        seen.append(not isinstance(jax.lax.stop_gradient(x), jax.core.Tracer))
        return rotate(x, *rest, **options)

    monkeypatch.setattr(spmdplan.nn, "rotate", watched)
    assert curve(spmdplan.train(tables, {"train.jit": False}, fresh=True)) == pytest.approx(curve(jitted), abs=1e-5)
    assert seen[-1]


def test_a_loss_that_is_not_finite_stops_the_run_and_leaves_valid_json():
    with pytest.raises(spmdplan.DivergedError, match="stopped being finite"):
        spmdplan.train(config(optimizer={"name": "sgd", "lr": 1e12, "clip_norm": 0}, train={"steps": 50}))
    assert None in lines_of("runs/run")[-1].values()


@pytest.mark.every_jax
def test_tensorboard_and_the_profiler_write_where_the_config_asks():
    spmdplan.train(config(train={"tensorboard": True, "profile_steps": [2, 3]}))
    [events] = Path("runs/run/tensorboard").iterdir()
    assert events.read_bytes().count(b"grad_norm") == 3
    assert list(Path("runs/run/profile").rglob("*.xplane.pb"))


def test_a_bad_id_past_the_checked_prefix_stops_the_run_and_the_steps_before_it_are_saved(monkeypatch):
    monkeypatch.setattr("spmdplan.data.stream.CHECKED_PREFIX", 256)
    ids = np.zeros(1024, "<u2")
    ids[4 * 128 + 5] = 999
    ids.tofile("a.bin")
    tables = config(data={"path": "a.bin", "shuffle": False}, train={"steps": 9})
    with pytest.raises(spmdplan.InputError, match=r"a\.bin: token id 999"):
        spmdplan.train(tables)
    assert len(lines_of("runs/run")) == 4
    assert Path("runs/run/checkpoints/4").is_dir()


@pytest.mark.parametrize(
    ("tables", "error"),
    [
        ({"data": {"path": "missing.txt"}}, "does not exist"),
        ({"train": {"out": "az://bucket/run"}}, "is a URL"),
        ({"model": {"vocab": 100}}, "use at least 256"),
        ({"cluster": {"device": "h100"}}, "is not attached"),
        ({"cluster": {"devices": 2}, "parallel": {"tp": 3}}, "parallel.tp = 2"),
        ({"cluster": {"memory_gib": 1e-5}, "parallel": PLAIN}, "does not fit"),
    ],
)
def test_bad_input_is_refused_before_anything_is_compiled_or_written(tables, error, monkeypatch):
    monkeypatch.delattr("spmdplan.job.Program")
    with pytest.raises(ValueError, match=error):
        spmdplan.train(config(**tables))
    assert not Path("runs").exists()


def test_the_next_step_is_queued_before_the_last_is_read():
    events = []
    recorder = SimpleNamespace(step=3, record=lambda metrics: events.append(f"read {metrics}"))
    saver = SimpleNamespace(**dict.fromkeys(["is_due", "prune_when_safe", "wait", "finish"], lambda *_: None))

    def step(state, batch):
        events.append(f"queue {batch}")
        return state, batch

    Loop(step, recorder, saver, lambda: lambda: 0, (), Path()).run(None, iter(range(3)), range(1, 4))
    assert events == ["queue 0", "queue 1", "read 0", "queue 2", "read 1", "read 2"]


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("cosine", [5, 10, 10, 8.828427, 6, 3.171573]),
        ("linear", [5, 10, 10, 8, 6, 4]),
        ("constant", [5, 10, 10, 10, 10, 10]),
    ],
)
def test_the_rate_warms_up_and_then_decays(decay, rates):
    table = Optimizer(lr=10, min_lr=2, warmup_steps=2, decay=decay)
    assert schedule_of(table, 6, np)(np.arange(6)) == pytest.approx(rates)
    assert schedule_of(table, 6)(np.arange(6)).tolist() == pytest.approx(rates)


def test_weight_decay_shrinks_matrices_and_no_bias_or_scale():
    objective = Objective(
        **objective_of(load(config(model={"family": "gpt"}, optimizer={"lr": 1, "weight_decay": 0.5})), "fp32")
    )
    ones = objective.tree({path: np.ones(shape.shape, "f4") for path, shape in objective.shapes.items()})
    updates, _ = objective.optimizer.update(jax.tree.map(np.zeros_like, ones), objective.optimizer.init(ones), ones)
    for path, update in objective.flat(updates).items():
        assert (update == (0 if path.endswith(("bias", "scale")) else -0.5)).all(), path
