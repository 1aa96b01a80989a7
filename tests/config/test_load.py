import re
from pathlib import Path

import pytest

import spmdplan
from spmdplan.config.load import load, parse_setting
from support.tiny import ROOT, config

EXAMPLE = (ROOT / "llama.toml").read_text()


@pytest.mark.parametrize(
    "path", [ROOT / "llama.toml", *sorted((ROOT / "configs").glob("*.toml"))], ids=lambda p: p.name
)
def test_every_shipped_config_plans(path):
    overrides = {"cluster.device": "a100"} if "medium" in path.name else {}
    overrides |= {"model.preset": "gpt2"} if "pretrained =" in path.read_text() else {}  # to download nothing
    assert spmdplan.plan(path, overrides).fits


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_mark_and_crlf_change_nothing(encoding):
    Path("llama.toml").write_bytes(EXAMPLE.replace("\n", "\r\n").encode(encoding))
    assert load("llama.toml") == load(ROOT / "llama.toml")


def test_values_read_as_their_writer_meant():
    loaded = load(
        config(
            optimizer={"lr": "3e-4", "name": "AdamW"},
            train={"steps": 1e4, "global_batch": "8", "precision": "bfloat16"},
            cluster={"device": "H100"},
            parallel={"schedule": "1F1B", "sequence_parallel": "True", "rules": {"mlp": "TP"}},
        )
    )
    assert (loaded.optimizer.lr, loaded.optimizer.name, loaded.train.precision) == (3e-4, "adamw", "bf16")
    assert (repr(loaded.train.steps), loaded.train.global_batch) == ("10000", 8)
    assert (loaded.parallel.schedule, loaded.parallel.sequence_parallel, loaded.parallel.rules) == (
        "1f1b",
        True,
        {"mlp": ("tp",)},
    )
    assert spmdplan.plan(config(cluster={"device": "H100"})).to_dict()["cluster"]["device"] == "h100"


def test_paths_in_a_file_start_at_its_folder_and_overrides_at_the_working_one():
    Path("deep").mkdir()
    Path("deep/a.toml").write_text(EXAMPLE.replace("# path", "path").replace("# out", "out"))
    loaded = load("deep/a.toml")
    assert (loaded.data.path[0].path, loaded.out) == (("deep/corpus.txt",), Path("deep/runs/llama"))
    loaded = load("deep/a.toml", {"data.path": "here.txt", "train.out": None})
    assert (loaded.data.path[0].path, loaded.out) == (("here.txt",), Path("runs/a"))


def test_sizes_beside_a_preset_override_it_but_setting_a_preset_drops_the_files():
    tables = config() | {"model": {"preset": "gpt2", "layers": 2}}
    assert "layers 2 (overridden), hidden 768" in str(spmdplan.plan(tables))
    assert load(config(), {"model.preset": "gpt2"}).model.sizes.layers == 12
    assert load(config(), {"model.layers": 5, "model.preset": "gpt2"}).model.sizes.layers == 5


def test_overrides_leave_the_callers_dict_alone():
    tables = config()
    load(tables, {"model.layers": 9, "train.steps": None})
    assert tables == config()


@pytest.mark.parametrize(
    ("text", "value"), [("3", 3), ("h100", "h100"), ("[]", []), ("false", False), ("a=b.txt", "a=b.txt")]
)
def test_a_setting_is_toml_or_else_a_bare_string(text, value):
    assert parse_setting(f"table.key={text}") == ("table.key", value)


EIGHT = {"cluster.devices": 8}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.layer": 2, "model.layers": None}, "model.layer is not a key; did you mean model.layers?"),
        ({"train.lr": 0.1}, "train.lr is not a key; did you mean optimizer.lr?"),
        ({"paralel.tp": 2}, "paralel is not a table; did you mean parallel?"),
        ({"train.stepz": None}, "train.stepz is not a key; did you mean train.steps?"),
        ({"data.seq_len": None}, "data.seq_len is required"),
        ({"train.steps": 2.5}, "train.steps = 2.5 is not a whole number; use 2 or 3"),
        ({"train.steps": True}, "train.steps = true is not a number"),
        ({"optimizer.lr": float("nan")}, "optimizer.lr = nan is not a finite number"),
        ({"optimizer.min_lr": 1}, "optimizer.min_lr = 1.0 is above optimizer.lr"),
        ({"model.layers": 0}, "model.layers = 0 is too small; use at least 1"),
        ({"model.hidden": 10**12}, "model.hidden = 1000000000000 is too large"),
        ({"model.heads": 5}, "model.heads = 5 does not divide model.hidden = 32; use 4 or 8"),
        ({"model.kv_heads": 3}, "model.kv_heads = 3 does not divide model.heads = 4; use 2 or 4"),
        ({"model.family": "lama"}, "did you mean llama?"),
        ({"model.preset": "llama-3-8b"}, "did you mean llama-3.1-8b?"),
        ({"model.preset": "gpt2", "model.family": "llama"}, "is of model.family = 'gpt'"),
        ({"model.preset": "gpt2", "data.seq_len": 2048}, "more than the model's 1024 learned positions"),
        ({"cluster.device": "h1000"}, "did you mean h100?"),
        ({"parallel.remat": "ful"}, "parallel.remat = 'ful' is not known; did you mean full?"),
        ({"parallel.zero": 3}, "is called fsdp here"),
        (
            {"parallel.rules.haeds": "tp"},
            "parallel.rules.haeds names no logical axis of this model; did you mean heads?",
        ),
        ({"parallel.rules.mlp": "tpp"}, "parallel.rules.mlp = 'tpp' is not known; did you mean tp?"),
        ({"parallel.rules.mlp": "dp"}, "parallel.rules.mlp = ['dp'] cannot be run; use tp, fsdp or []"),
        (EIGHT | {"parallel.tp": 3}, "but cluster.devices = 8; use parallel.tp = 2 or 4"),
        (
            EIGHT | {"parallel.tp": 4, "parallel.dp": 4},
            "use parallel.dp = 2, or parallel.tp = 2, or cluster.devices = 16",
        ),
        (
            EIGHT | {"parallel.dp": 8, "train.global_batch": 30},
            "train.global_batch = 30 does not divide by dp x fsdp x microbatches = 8; use 24 or 32",
        ),
        (
            EIGHT | {"parallel.cp": 8, "data.seq_len": 20},
            "data.seq_len = 20 does not divide by parallel.cp = 8; use 16 or 24",
        ),
        (
            {"cluster.devices": 4, "parallel.pp": 4, "parallel.virtual_stages": 2, "parallel.microbatches": 2},
            "multiples of pp = 4, not parallel.microbatches = 2; use parallel.microbatches = 4, 8",
        ),
    ],
)
def test_a_mistake_is_named_with_the_nearest_value_that_works(overrides, message):
    with pytest.raises(spmdplan.InputError, match=re.escape(message)):
        spmdplan.plan(config(), overrides)


def test_a_mistake_in_a_file_names_the_file_and_the_line():
    Path("bad.toml").write_text("[model]\nfamily = \u201cllama\u201d\n", encoding="utf-8")
    with pytest.raises(spmdplan.InputError, match=r"^bad\.toml: .*line 2.*curly quotes"):
        spmdplan.plan("bad.toml")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.path = " + "[" * 5000 + "]" * 5000, "use at most 32 levels"),
        ("data.path = " + "[" * 100 + "]" * 100, "use at most 32 levels"),
        ("a." * 1500 + "a = 1", "use at most 32 levels"),
        ("model.family = 0x" + "f" * 5000, "'model.family' is too large; use at most 4000 digits"),
    ],
    ids=["5000 brackets", "100 brackets", "1500 dots", "5000 digits"],
)
def test_a_setting_beyond_a_limit_is_refused_with_the_limit_in_a_file_too(setting, message):
    Path("a.toml").write_text(setting)
    for read in (lambda: load("a.toml"), lambda: load(config(), dict([parse_setting(setting)]))):
        with pytest.raises(spmdplan.InputError, match=message):
            read()


@pytest.mark.parametrize("tokens", ["9" * 400, "9" * 400 + "T", "9" * 305 + ".5T"], ids=["plain", "T", "decimal T"])
def test_a_budget_beyond_the_limit_is_refused_with_the_limit(tokens):
    with pytest.raises(spmdplan.InputError, match=f"is too large; use at most {10**18}"):
        spmdplan.plan(config(), tokens=tokens)
