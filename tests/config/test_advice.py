"""Keys and names that people bring from elsewhere."""

import json
from pathlib import Path

import pytest

import spmdplan
from spmdplan.config.load import load
from support.tiny import config, preset


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("mixtral-8x7b", "model.num_local_experts", r"did you mean model\.experts\?"),
        ("mixtral-8x7b", "model.intermediate_size", r"did you mean model\.expert_ffn\?"),
        ("qwen3-8b", "model.rope_scaling", r"did you mean model\.rope_factor\?"),
        ("qwen3-8b", "model.experts", r"model\.experts is only for deepseek, mixtral, qwen3_moe"),
        ("mixtral-8x7b", "model.n_shared_experts", r"model\.shared_experts is only for deepseek"),
        ("mixtral-8x7b", "parallel.expert_model_parallel_size", r"did you mean parallel\.ep\?"),
        ("mixtral-8x7b", "train.balance_loss", r"did you mean model\.balance_loss\?"),
        ("mistral-7b", "model.layers", r"model\.config .* did you mean mistral-7b-v0\.3\?"),
    ],
)
def test_the_advice_names_what_was_meant(name, key, message):
    with pytest.raises(spmdplan.InputError, match=message):
        load(preset(name, 8, 8), {key: 4})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mixtral-8x7b", "ffn", 64),
        ("llama-2-7b", "rope_type", "yarn"),
        ("mistral-7b-v0.3", "window_pattern", "SF"),
    ],
)
def test_a_size_that_changes_nothing_is_noted(name, key, value):
    assert load(preset(name, 8, 8)).model.notes == ()
    [note] = load(preset(name, 8, 8), {f"model.{key}": value}).model.notes
    assert note.startswith(f"model.{key} has no effect")


def test_the_plan_shows_such_a_note():
    assert "model.rope_type has no effect, since rope_factor is 1" in str(
        spmdplan.plan(config(model={"rope_type": "yarn"}))
    )


def test_the_config_of_a_model_that_takes_pictures_gives_its_text_model():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "intermediate_size": 10240}
    Path("config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text, "vision_config": {}}))
    model = load(config() | {"model": {"config": "config.json"}}).model
    assert (model.family, model.sizes.layers, model.sizes.hidden) == ("gemma3", 34, 2560)


def test_a_balance_loss_that_is_not_by_sequence_is_refused():
    Path("config.json").write_text(json.dumps({"model_type": "deepseek_v2", "seq_aux": False}))
    with pytest.raises(spmdplan.InputError, match="seq_aux = False is not supported"):
        load(config() | {"model": {"config": "config.json"}})
