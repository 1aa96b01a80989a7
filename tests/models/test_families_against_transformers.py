"""The families after Llama against transformers, each direction on its own, at sizes that divide by nothing."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import spmdplan
from spmdplan.api import job_of
from spmdplan.config.load import load
from spmdplan.storage.portable import Portable
from spmdplan.storage.pretrained import Pretrained
from support.runs import curve
from support.theirs import (
    IDS,
    LENGTH,
    RATE,
    ROWS,
    STEPS,
    THEIRS,
    TOKENS,
    assert_close,
    loaded_there,
    logits_there,
    saved_there,
    trained_there,
)
from support.tiny import config, pinned
from support.tokens import bare

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ODD = {"layers": 2, "hidden": 36, "heads": 3, "ffn": 50, "vocab": 257}
STRETCHED = {"rope_theta": 30, "rope_factor": 4, "rope_original_length": 40, "rope_beta_fast": 4}
EXPERTS = {"experts": 6, "experts_per_token": 2, "expert_ffn": 11}
OURS = {
    "llama": {"rope_type": "yarn", "rope_attention_factor": 1.3, **STRETCHED},
    "mistral": {"kv_heads": 1, "window": 7, "rope_type": "linear", "rope_factor": 3},
    "qwen2": {"window": 5, "window_pattern": "SF", **STRETCHED},
    "qwen3": {"head_dim": 8, "tie_embeddings": True},
    "gemma2": {"window": 5, "query_scalar": 3, "attention_cap": 2, "logit_cap": 3},
    "gemma3": {"window": 5, "window_pattern": "SF", "rope_local_theta": 20, **STRETCHED},
    "mixtral": {"ffn": None, **EXPERTS},
    "qwen3_moe": {"expert_pattern": "DE", "window": 9, **EXPERTS},
    "deepseek": {"expert_groups": 3, "rope_mscale": 0.9, "rope_mscale_all_dim": 0.7, **EXPERTS, **STRETCHED},
    "deepseek 2": {"version": 2, "ffn": None, **EXPERTS},
}


def logits_here(model, tokens):
    return jax.jit(lambda model: model(tokens))(model)


def loaded_here(source):
    loaded = load(config() | {"model": {"pretrained": source}})
    job = job_of(loaded)
    pretrained = Pretrained(loaded.model, {path: own.shape for path, own in job._objective.shapes.items()})
    return job._objective.params(Portable(job._program).unpadded_params(pretrained.sharded)), pretrained.fingerprint()


@pytest.mark.parametrize("model_type", THEIRS)
def test_a_model_made_there_has_its_logits_here_and_trains_as_in_pytorch_under_a_mixed_layout(model_type):
    there = loaded_there(saved_there(model_type, "hub"))
    assert_close(logits_here(loaded_here("hub")[0], TOKENS), logits_there(there, TOKENS).detach().numpy())

    pins = pinned(**THEIRS[model_type][1])
    tables = config(
        data={"path": bare("a.bin", IDS), "seq_len": LENGTH, "shuffle": False},
        train={"steps": STEPS, "global_batch": ROWS},
        optimizer={"name": "sgd", "lr": RATE, "decay": "constant", "clip_norm": 0, "weight_decay": 0},
        cluster=pins.pop("cluster"),
        parallel=pins,
    )
    unbalanced = {"balance_loss": 0} if "num_experts_per_tok" in there.config.to_dict() else {}
    run = spmdplan.train(tables | {"model": {"pretrained": "hub", **unbalanced}})
    errors = np.abs(np.array([curve(run), curve(run, "grad_norm")]).T / trained_there(there) - 1).max(0)
    print(f"the loss differs by {errors[0]:.1e}, and the gradient's norm by {errors[1]:.1e}")
    assert errors.max() < 1e-4


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3"])
def test_experts_that_are_stored_together_are_read_as_those_stored_apart(model_type):
    apart, together = saved_there(model_type, "apart"), saved_there(model_type, "together", save_original_format=False)
    assert b"gate_up_proj" in Path(together, "model.safetensors").read_bytes()
    (first, first_print), (second, second_print) = loaded_here(apart), loaded_here(together)
    assert first_print == second_print and all(map(np.array_equal, *map(jax.tree.leaves, (first, second))))


@pytest.mark.parametrize("name", OURS)
def test_a_model_trained_here_has_the_same_logits_there_under_either_spelling_of_its_config(name):
    model = {"family": name.split()[0], **ODD, **OURS[name]}
    run = spmdplan.train(config(model=model, data={"seq_len": LENGTH}, optimizer={"lr": 0.1}))
    ours, path = logits_here(run.params(), TOKENS), spmdplan.export(run.out, "hub") / "config.json"
    settings = json.loads(path.read_text())
    for left_out in (["rope_parameters"], ["rope_theta", "rope_scaling", "rope_local_base_freq"], []):
        path.write_text(json.dumps({key: value for key, value in settings.items() if key not in left_out}))
        assert_close(ours, logits_there(loaded_there("hub"), TOKENS).detach().numpy())


@pytest.mark.parametrize("name", ["gemma2", "deepseek"])
def test_a_run_is_evaluated_and_sampled_as_transformers_would(name):
    model = {"family": name, **ODD, **OURS[name]}
    run = spmdplan.train(config(model=model, data={"seq_len": LENGTH}, optimizer={"lr": 0.1}))
    there = loaded_there(spmdplan.export(run.out, "hub"))

    log_chances = logits_there(there, TOKENS[:1]).log_softmax(-1)[0, range(LENGTH), IDS[1 : LENGTH + 1].tolist()]
    found = spmdplan.evaluate(run.out, {"data.eval_path": bare("held.bin", IDS[: LENGTH + 1])})
    assert found.loss == pytest.approx(-log_chances.mean().item(), rel=1e-5)

    ids = list(b"The")
    for _ in range(8):
        ids.append(logits_there(there, [ids])[0, -1, :256].argmax().item())
    assert spmdplan.sample(run.out, "The", tokens=8, temperature=0) == bytes(ids).decode(errors="replace")
