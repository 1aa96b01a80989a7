import json
import re
import tomllib
from pathlib import Path

import pytest

import spmdplan
from spmdplan.config.load import load
from support.tiny import ROOT

LLAMA = {
    "model_name_or_path": "meta-llama/Meta-Llama-3.1-8B",
    "continue_training": 0,
    "input_dir": "./data",
    "max_seq_length": 4096,
    "per_device_train_batch_size": 1,
    "sharding": "stage1",
    "bf16": True,
    "recompute": False,
    "recompute_granularity": "full",
    "learning_rate": 3e-5,
    "min_learning_rate": 3e-6,
    "warmup_steps": 30,
    "warmup_ratio": 0.01,
    "weight_decay": 0.01,
    "max_steps": 500,
    "to_static": 1,
    "use_fused_rope": True,
}


def converted(devices=None, **changes):
    Path("a.json").write_text(json.dumps(LLAMA | changes), encoding="utf-8-sig")
    return spmdplan.convert("a.json", devices=devices)


def test_the_published_run_becomes_the_shipped_config_and_what_is_dropped_is_listed():
    text = converted()
    ours, shipped = load(tomllib.loads(text)), load(ROOT / "configs/llama3.1-8b.toml")
    assert (ours.model, ours.optimizer, ours.train.global_batch) == (shipped.model, shipped.optimizer, 8)
    assert (ours.parallel.dp, ours.parallel.zero, ours.parallel.remat, ours.train.seed) == (8, 1, "none", 42)
    assert re.findall(r"#   (\w+) =", text) == ["to_static", "use_fused_rope", "warmup_ratio"]


def test_degrees_accumulation_mixtures_and_the_split_carry_over():
    degrees = {"tensor_parallel_degree": 2, "pipeline_parallel_degree": 4, "sharding_parallel_degree": 2}
    others = {"sharding": "stage3", "gradient_accumulation_steps": 8, "recompute": True, "warmup_steps": 0}
    others |= {"input_dir": "0.3 a 0.7 b", "split": "949,50,1", "pipeline_schedule_mode": "FThenB"}
    tables = tomllib.loads(converted(64, **degrees, **others))
    wanted = {"dp": 4, "fsdp": 2, "tp": 2, "pp": 4, "microbatches": 8, "remat": "full", "schedule": "gpipe"}
    assert wanted.items() < tables["parallel"].items()
    assert (tables["train"]["global_batch"], tables["optimizer"]["warmup_steps"]) == (64, 5)
    assert tables["data"]["path"] == [{"path": "a", "weight": 0.3}, {"path": "b", "weight": 0.7}]
    assert tables["data"]["eval_fraction"] == pytest.approx(0.051)


def test_a_number_too_long_for_python_is_refused():
    Path("a.json").write_text('{"seed": ' + "9" * 5000 + "}")
    with pytest.raises(spmdplan.InputError, match="is not valid JSON"):
        spmdplan.convert("a.json")


def test_users_text_cannot_add_keys():
    tables = tomllib.loads(converted(**{"x\n[evil]": "\n[evil]", "output_dir": '" [evil]'}))
    assert "evil" not in tables and tables["train"]["out"] == '" [evil]'


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_name_or_path": "qwen/qwen-7b"}, "model_name_or_path = 'qwen/qwen-7b' is none of"),
        ({"max_steps": None}, "a.json: max_steps is required"),
        ({"learning_rate": "fast"}, "learning_rate = 'fast'"),
        ({"devices": 12, "tensor_parallel_degree": 8}, "--devices 12 is no multiple"),
    ],
)
def test_what_cannot_be_converted_is_named(changes, message):
    with pytest.raises(spmdplan.InputError, match=re.escape(message)):
        converted(**changes)
