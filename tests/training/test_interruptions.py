"""What befalls a run from outside, with the command in a process of its own."""

import resource
import signal
from pathlib import Path

import pytest

import spmdplan
from support.runs import curve, ended, has_steps, lines_of, saved_steps, start, wait_for
from support.tiny import config

pytestmark = pytest.mark.slow

ENDLESS = config(train={"steps": 10**6}, optimizer={"decay": "constant", "lr": 0.01})
LONG = config(
    data={"eval_fraction": 0.002},
    train={"steps": 10**6, "eval_every": 2},
    optimizer={"name": "muon", "decay": "wsd", "decay_steps": 2, "lr": 0.01},
)


def assert_resumes_as_if_never_stopped(tables=ENDLESS):
    steps = {"train.steps": saved_steps("runs/run")[-1] + 2}
    resumed, whole = spmdplan.train(tables, steps), spmdplan.train(tables, steps | {"train.out": "whole"})
    assert [line.get("eval_loss") for line in resumed.metrics] == [line.get("eval_loss") for line in whole.metrics]
    assert curve(resumed, "step") == curve(whole, "step")
    assert curve(resumed) == curve(whole)


def test_sigterm_saves_the_last_step_and_exits_75():
    process = start(ENDLESS)
    wait_for(has_steps("runs/run", 3), process)
    process.terminate()
    assert "SIGTERM stopped the run" in ended(process, 75)
    assert saved_steps("runs/run")[-1] == len(lines_of("runs/run"))
    assert_resumes_as_if_never_stopped()


def test_sigkill_in_the_middle_of_a_save_loses_nothing_that_was_saved():
    newest = 0
    for _ in range(3):
        process = start(LONG, "--set", "train.save_every=1", "--set", "train.keep=1")
        wait_for(lambda after=newest: max(saved_steps("runs/run"), default=0) > after + 1, process)
        newest = saved_steps("runs/run")[-1]
        wait_for(lambda: list(Path("runs/run/checkpoints").glob("*tmp*")), process)
        process.kill()
        ended(process, -signal.SIGKILL)
        assert saved_steps("runs/run")[-1] >= newest
    assert_resumes_as_if_never_stopped(LONG)


def test_lora_on_chats_is_killed_and_resumes_as_if_never_stopped():
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    Path("chat.jinja").write_text(turns + "{{ 'assistant:' if add_generation_prompt }}")
    Path("a.jsonl").write_text("".join(f'{{"prompt": "{n}", "completion": "{n * n}"}}\n' for n in range(200)))
    data = {"path": "a.jsonl", "chat_template": "chat.jinja", "seq_len": 64, "eval_fraction": 0.1}
    train = {"steps": 10**6, "save_every": 2, "eval_every": 2, "z_loss": 0.01}
    tables = config(data=data, train=train, optimizer=ENDLESS["optimizer"], lora={"rank": 2, "targets": "v_proj"})
    process = start(tables)
    wait_for(lambda: saved_steps("runs/run"), process)
    process.kill()
    ended(process, -signal.SIGKILL)
    assert_resumes_as_if_never_stopped(tables)


def test_a_disk_that_takes_no_more_is_reported_and_leaves_the_last_good_step():
    spmdplan.train(ENDLESS, {"train.steps": 2})
    process = start(ENDLESS, "--set", "train.save_every=2", "--set", "train.keep=1")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
    assert "checkpoints/4: File too large. Earlier checkpoints are unharmed" in ended(process, 1)
    assert saved_steps("runs/run") == [2]
    assert_resumes_as_if_never_stopped()
