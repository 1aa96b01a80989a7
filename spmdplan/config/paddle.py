"""Turns a PaddleNLP pretraining JSON into a config. docs/paddlenlp.md lists what each key becomes."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ConfigDict

from spmdplan.config.load import load
from spmdplan.config.model import presets
from spmdplan.config.schema import Devices, Steps, Table, read_table
from spmdplan.config.values import Amount, Flag, Share, Size, Text, Whole
from spmdplan.data.hub import read_json
from spmdplan.errors import InputError
from spmdplan.report.units import one_line

_NODE = 8  # the devices taken where neither the user nor the degrees ask for more
_SCHEDULES = {"1F1B": "1f1b", "VPP": "1f1b", "FThenB": "gpipe"}


class _Arguments(Table):
    """The keys that mean something here, with PaddleNLP's defaults. A degree of -1 means that it is not set."""

    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    model_name_or_path: Text
    continue_training: Flag = False
    num_hidden_layers: Size | None = None
    input_dir: Text | None = None
    split: Text | None = None
    output_dir: Text | None = None
    max_seq_length: Size
    per_device_train_batch_size: Size
    gradient_accumulation_steps: Size = 1
    tensor_parallel_degree: Whole = 1
    pipeline_parallel_degree: Whole = 1
    context_parallel_degree: Whole = 1
    sep_parallel_degree: Whole = 1
    sharding_parallel_degree: Whole = -1
    virtual_pp_degree: Whole = 1
    pipeline_schedule_mode: Text = "1F1B"
    sequence_parallel: Flag = False
    sharding: str = ""
    bf16: Flag = False
    fp16: Flag = False
    recompute: Flag = False
    recompute_granularity: Text = "full"
    learning_rate: Amount
    min_learning_rate: Amount = 1e-5
    lr_scheduler_type: Text = "linear"
    warmup_steps: Steps = 0
    warmup_ratio: Share = 0.0
    weight_decay: Amount = 0.0
    max_grad_norm: Amount = 1.0
    adam_beta1: Share = 0.9
    adam_beta2: Share = 0.999
    adam_epsilon: Amount = 1e-8
    max_steps: Size
    seed: Whole = 42
    save_steps: Steps | None = None
    save_total_limit: Size | None = None


class _Launch(Table):
    devices: Devices | None = None


def convert(path: Path, devices: int | None = None) -> str:
    """`devices` is the number that the launcher would give, which the JSON does not hold."""
    given = read_json(path)
    devices = read_table("convert", _Launch, {"devices": devices}).devices
    try:
        own = read_table("", _Arguments, given)
        tables = _tables(own, devices)
        if not own.continue_training:  # checking a pretrained model would download its config
            load(tables)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    dropped = [key for key in given if key not in _Arguments.model_fields]
    if own.warmup_steps and "warmup_ratio" in given:
        dropped.append("warmup_ratio")
    notes = [
        f"Converted from {path.name}, for {tables['cluster']['devices']} devices. The batch is for that many;",
        "`spmdplan convert --devices N` gives it for another number. To plan without them, set cluster.device.",
    ]
    if dropped:
        notes += ["", "Dropped:", *(f"  {key} = {given[key]!r:.80}" for key in dropped)]
    heading = "".join(f"# {one_line(note)}".rstrip() + "\n" for note in notes)
    return f"{heading}\n{tomli_w.dumps(tables)}"


def _tables(own: _Arguments, devices: int | None) -> dict[str, Any]:
    parallel = _parallel(own, devices)
    ways = parallel["dp"] * parallel["fsdp"]
    tables = {
        "model": _model(own),
        "data": {"seq_len": own.max_seq_length, "path": _path(own.input_dir), "eval_fraction": _held_out(own.split)},
        "train": {
            "steps": own.max_steps,
            "global_batch": own.per_device_train_batch_size * own.gradient_accumulation_steps * ways,
            "precision": "bf16" if own.bf16 else "fp16" if own.fp16 else "fp32",
            "seed": own.seed,
            "out": own.output_dir,
            "save_every": own.save_steps,
            "keep": own.save_total_limit,
        },
        "optimizer": {
            "lr": own.learning_rate,
            "min_lr": min(own.min_learning_rate, own.learning_rate),
            "warmup_steps": own.warmup_steps or round(own.warmup_ratio * own.max_steps),
            "decay": own.lr_scheduler_type,
            "b1": own.adam_beta1,
            "b2": own.adam_beta2,
            "eps": own.adam_epsilon,
            "weight_decay": own.weight_decay,
            "clip_norm": own.max_grad_norm,
        },
        "cluster": {"devices": ways * parallel["tp"] * parallel["cp"] * parallel["pp"]},
        "parallel": parallel,
    }
    return {name: {key: value for key, value in table.items() if value is not None} for name, table in tables.items()}


def _model(own: _Arguments) -> Mapping[str, Any]:
    if own.continue_training:
        if own.num_hidden_layers:
            raise InputError("num_hidden_layers cannot cut a pretrained model; remove it, or continue_training")
        return {"pretrained": own.model_name_or_path}
    name = re.sub(r"^meta-|-(en|hf|instruct|chat)\b", "", Path(own.model_name_or_path).name.lower())
    if name not in presets():
        raise InputError(f"model_name_or_path = {own.model_name_or_path!r} is none of {', '.join(presets())}")
    return {"preset": name, "layers": own.num_hidden_layers}


def _parallel(own: _Arguments, devices: int | None) -> dict[str, Any]:
    tp, pp = max(own.tensor_parallel_degree, 1), max(own.pipeline_parallel_degree, 1)
    cp = max(own.context_parallel_degree, 1) * max(own.sep_parallel_degree, 1)
    stage = int(found[1]) if (found := re.search(r"stage([123])", own.sharding)) else 0
    if own.sharding.strip() not in ("", f"stage{stage}"):
        raise InputError(f"sharding = {own.sharding!r} is not supported; use stage1, stage2 or stage3")
    if own.pipeline_schedule_mode not in _SCHEDULES:
        raise InputError(f"pipeline_schedule_mode = {own.pipeline_schedule_mode!r} is none of {', '.join(_SCHEDULES)}")
    least = tp * pp * cp * max(own.sharding_parallel_degree, 1)
    devices = devices or math.lcm(least, _NODE)
    if devices % least:
        raise InputError(f"its degrees multiply to {least}, and --devices {devices} is no multiple of that")
    ways = devices // (tp * pp * cp)
    sharding_degree = own.sharding_parallel_degree if own.sharding_parallel_degree > 0 else ways
    fsdp = sharding_degree if stage == 3 else 1
    remat = "full" if own.recompute_granularity == "full" else "selective"
    return {
        **{"dp": ways // fsdp, "fsdp": fsdp, "tp": tp, "cp": cp, "pp": pp, "zero": 0 if stage == 3 else stage},
        "sequence_parallel": own.sequence_parallel,
        "microbatches": own.gradient_accumulation_steps,
        "remat": remat if own.recompute else "none",
        "schedule": _SCHEDULES[own.pipeline_schedule_mode] if pp > 1 else None,
        "virtual_stages": max(own.virtual_pp_degree, 1) if pp > 1 else None,
    }


def _path(input_dir: str | None) -> Any:
    """PaddleNLP's `input_dir` holds one path, or weights and paths in turn."""
    words = (input_dir or "").split()
    if words and len(words) % 2 == 0 and all(re.fullmatch(r"\d*\.?\d+", word) for word in words[::2]):
        return [{"path": path, "weight": float(weight)} for weight, path in zip(words[::2], words[1::2])]
    return input_dir


def _held_out(split: str | None) -> float | None:
    """The shares for validation and test together."""
    if split is None:
        return None
    if not re.fullmatch(r"\d*\.?\d+( *[,/] *\d*\.?\d+){0,2}", split.strip()) or not re.search("[1-9]", split):
        raise InputError(f'split = {split!r} must be up to three shares, such as "949,50,1"')
    shares = [float(share) for share in re.split("[,/]", split)]
    return sum(shares[1:]) / sum(shares) or None
