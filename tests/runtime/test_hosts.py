"""Two real processes on loopback."""

import signal
import socket
from pathlib import Path

import jax
import pytest

import spmdplan
from spmdplan.runtime import hosts
from support.runs import curve, ended, has_steps, lines_of, saved_steps, start, wait_for
from support.tiny import PLAIN, config

TABLES = config(
    model={"layers": 3, "vocab": 257, "dropout": 0.1},
    train={"steps": 3, "out": "out"},
    optimizer={"decay": "constant", "lr": 0.01},
)
SHARED = TABLES | {"cluster": {"device": "cpu", "devices": 4}, "parallel": PLAIN | {"fsdp": 4}}
ENDLESS = "--set", "train.steps=1000000", "--set", "train.save_every=1000000"


@pytest.fixture
def pair():
    started = []

    def both(tables, *arguments, second=()):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            joining = "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2, "--process-id"
        for n, own in enumerate(((), second)):
            started.append(start(tables, *joining, n, *arguments, *own, name=f"host{n}"))
        return started[-2:]

    yield both
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    "pins", [{"fsdp": 4}, {"pp": 2, "tp": 2, "virtual_stages": 2, "microbatches": 2}], ids=["fsdp", "pp"]
)
def test_two_processes_match_one_and_one_resumes_what_they_saved(pins, pair):
    for process in pair(SHARED | {"parallel": PLAIN | pins}):
        ended(process, 0)
    assert curve(lines_of("out"), "step") == [1, 2, 3]
    assert not Path("cache/spmdplan/xla").exists()  # with which a second start could deadlock
    assert "step 3/3" in Path("host0.out").read_text() and "step" not in Path("host1.out").read_text()
    alone = spmdplan.train(TABLES, {"train.steps": 5, "train.out": "alone"})
    assert curve(spmdplan.train(TABLES, {"train.steps": 5})) == pytest.approx(curve(alone), abs=1e-5)


@pytest.mark.slow
def test_two_processes_train_experts_with_a_bias_in_a_pipeline_as_one_does(pair):
    model = {"family": "deepseek", "experts": 6, "experts_per_token": 2, "expert_ffn": 12, "dense_layers": 0}
    tables = {"model": TABLES["model"] | model}
    for process in pair(SHARED | tables | {"parallel": PLAIN | {"pp": 2, "ep": 2, "microbatches": 2}}):
        ended(process, 0)
    alone = spmdplan.train(TABLES | tables, {"train.out": "alone"})
    for key in ("loss", "balance_loss", "expert_load"):
        assert curve(lines_of("out"), key) == pytest.approx(curve(alone, key), abs=1e-5)


@pytest.mark.slow
def test_sigterm_to_one_stops_all_at_the_same_step_and_they_resume(pair):
    steps = 0
    for _ in range(2):
        first, second = pair(SHARED, *ENDLESS)
        wait_for(has_steps("out", steps + 3), first, second)
        second.terminate()
        messages = ended(first, 75), ended(second, 75)
        steps = saved_steps("out")[-1]
        assert curve(lines_of("out"), "step") == list(range(1, steps + 1))
        assert all(f"after step {steps}," in message for message in messages)


@pytest.mark.slow
def test_a_dead_peer_ends_the_other_with_its_cause(pair):
    first, second = pair(SHARED, *ENDLESS)
    wait_for(has_steps("out", 3), first, second)
    second.kill()
    ended(second, -signal.SIGKILL)
    assert "another host has ended or cannot be reached" in ended(first, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizer.lr=0.5", "optimizer.lr is 0.01 on host 0, and 0.5 on host 1"),
        ("data.path=missing.txt", "missing.txt does not exist"),
        ("train.stesp=1", "did you mean train.steps?"),
    ],
)
def test_hosts_that_differ_are_all_stopped_at_the_start(setting, message, pair):
    for process in pair(SHARED, second=("--set", setting)):
        assert message in ended(process, 2)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("environment", "is_launched"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, False),  # in a job's own shell, and not under srun
        ({"SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"KUBERNETES_SERVICE_HOST": "cluster.invalid"}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
    ],
)
def test_a_cluster_is_looked_for_only_where_a_launcher_has_started_several(environment, is_launched, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setattr("os.environ", environment | {"JAX_PLATFORMS": "cpu"})
    hosts.join()
    assert bool(calls) == is_launched
