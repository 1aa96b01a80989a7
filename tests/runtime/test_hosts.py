"""Two real processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.errors import JaxRuntimeError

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
ENDLESS = SHARED | {"model": config()["model"], "train": TABLES["train"] | {"steps": 10**6, "save_every": 10**6}}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def pair():
    started = []

    def both(tables, *arguments, second=(), environment=None, command="train"):
        joining = "--coordinator", free_address(), "--processes", 2, "--process-id"
        for n, (own, more) in enumerate((((), {}), (second, environment or {}))):
            options = {"name": f"host{n}", "env": os.environ | more, "command": command}
            started.append(start(tables, *joining, n, *arguments, *own, **options))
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
        assert "Warning" not in ended(process, 0)
    assert "2 hosts on one machine have joined, with 4 devices in all" in Path("host0.out").read_text()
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
        first, second = pair(ENDLESS)
        wait_for(has_steps("out", steps + 3), first, second)
        second.terminate()
        messages = ended(first, 75), ended(second, 75)
        steps = saved_steps("out")[-1]
        assert curve(lines_of("out"), "step") == list(range(1, steps + 1))
        assert all(f"after step {steps}," in message for message in messages)


@pytest.mark.slow
def test_a_dead_peer_ends_the_other_with_its_cause(pair):
    first, second = pair(ENDLESS)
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


@pytest.mark.slow
def test_hosts_with_other_software_are_stopped_before_any_device_starts(pair):
    record = Path("other/tokenizers-0.1.dist-info/METADATA")
    record.parent.mkdir(parents=True)
    record.write_text("Name: tokenizers\nVersion: 0.1\n")
    for process in pair(SHARED, environment={"PYTHONPATH": os.pathsep.join(["other", *sys.path])}):
        assert f"and 0.1 on host 1 ({socket.gethostname()})" in ended(process, 2)
        assert "the hosts differ: tokenizers is " in process.errors()


@pytest.mark.slow
def test_a_host_that_freezes_is_named_with_what_it_did_and_the_others_end(pair):
    first, second = pair(ENDLESS, "--set", "train.stall_seconds=8")
    wait_for(has_steps("out", 3), first, second)
    second.send_signal(signal.SIGSTOP)
    last = ended(first, 1).splitlines()[-1]
    assert last.startswith(f"error: host 1 ({socket.gethostname()}) stalled, and has been silent")
    assert "; at its last word it was " in last and "train.stall_seconds = 8" in last


@pytest.mark.slow
def test_a_host_that_is_never_joined_says_so_and_exits():
    program = "from spmdplan.runtime import rendezvous as own; own._LEAST_JOINING_SECONDS = 1; own.join(%r, 2, 0, 1)"
    done = subprocess.run([sys.executable, "-c", program % free_address()], capture_output=True, text=True, timeout=600)
    assert done.returncode == 1 and "has waited 3 s for all 2 hosts to join at 127.0.0.1:" in done.stderr


@pytest.mark.slow
def test_verify_runs_across_hosts(pair):
    for process in pair(SHARED | {"model": TABLES["model"] | {"layers": 1}}, "--json", command="verify"):
        ended(process, 0)
    reports = [json.loads(Path(f"host{n}.out").read_text()) for n in range(2)]
    assert all(report["ok"] and report["layout"]["fsdp"] == 4 for report in reports)


OWN_MODEL = """
import sys, time
from pathlib import Path
import jax, jax.numpy as jnp, numpy as np, optax, pytest
from jax.experimental import multihost_utils
import spmdplan
from spmdplan.runtime import hosts
from spmdplan.runtime.cache import _is_shared

address, host = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address)
rng = np.random.default_rng(0)
batch = {"x": rng.normal(size=(8, 16)), "y": jnp.asarray(rng.normal(size=(8, 16)))}
init = lambda key: {"a": jax.random.normal(key, (16, 512)) / 4, "b": jnp.full((512, 16), 0.01)}
loss = lambda p, batch, key: ((jnp.tanh(batch["x"] @ p["a"]) @ p["b"] - batch["y"]) ** 2).mean()
multihost_utils.assert_equal = multihost_utils.process_allgather = None  # which would gather the batch

job = spmdplan.parallelize(init, loss, optax.sgd(0.1), batch, fsdp=2)
own = batch | {"x": np.where(np.arange(8)[:, None] // 4 == host, batch["x"], np.nan)}
_, metrics = job.step(job.init(jax.random.key(0)), own)
assert metrics["loss"].item() == pytest.approx(loss(init(jax.random.key(0)), batch, None).item(), rel=1e-5)
assert job.verify().ok

job = spmdplan.parallelize(init, loss, optax.sgd(0.1), batch, tp=2)
state, _ = job.step(job.init(jax.random.key(0)), batch)
with pytest.raises(spmdplan.InputError, match="hosts 0 and 1 both hold rows 0 to 7"):
    job.step(state, own)

for precision in ("highest", None):  # the hosts agree each time, though not with their earlier selves
    with jax.default_matmul_precision(precision):
        hosts.require_same_software()


def fail():
    if host:
        raise spmdplan.SpmdplanError("the server failed")


with pytest.raises(spmdplan.SpmdplanError, match="the server failed") as caught:
    hosts.together(fail)
assert caught.value.exit_code == 1

with pytest.raises(spmdplan.StoppedError), hosts.watching():
    if host == 0:
        time.sleep(0.5)
        Path("closed").touch()
    raise spmdplan.StoppedError("stopped")
assert Path("closed").exists()

assert _is_shared("same") and not _is_shared(f"own{host}") and not _is_shared("first" if host == 0 else None)
"""


@pytest.mark.slow
def test_in_a_users_program_each_host_places_its_own_rows_and_all_verify_fail_and_stop_together():
    address = free_address()
    commands = ([sys.executable, "-c", OWN_MODEL, address, host] for host in "01")
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        errors = [process.communicate(timeout=600)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], errors
    assert "not every host sees the compilation cache in own0" in errors[0]
    assert errors[0].count("the hosts were given different batches") == 1


@pytest.mark.parametrize(
    ("error", "is_lost"),
    [
        (ValueError("UNKNOWN: Gloo all-reduce failed: Connection closed by peer [10.0.0.2]:4"), True),
        (JaxRuntimeError("INTERNAL: NCCL operation failed: remote process exited or there was a network error"), True),
        (JaxRuntimeError("UNAVAILABLE: The following tasks are unhealthy (stopped sending heartbeats)"), True),
        (JaxRuntimeError("INTERNAL: NCCL operation failed: unhandled cuda error. Cuda failure 'out of memory'"), False),
        (JaxRuntimeError("NCCL operation failed: out of memory\nLast log entry: Connection closed by peer"), False),
        (JaxRuntimeError("INTERNAL: NCCL operation ncclCommInitRank failed: invalid usage"), False),
        (JaxRuntimeError("UNAVAILABLE: No cuDNN kernel for this shape"), False),
        (ValueError("UNAVAILABLE: CURL error: Connection refused, reading a bucket"), False),
    ],
)
def test_only_a_lost_connection_is_put_down_to_another_host(error, is_lost, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    with pytest.raises(spmdplan.HostLostError if is_lost else type(error)), hosts.watching():
        raise error
