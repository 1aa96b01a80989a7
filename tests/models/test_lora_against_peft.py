"""LoRA against PEFT: both kinds of export, and the steps that follow from an exported adapter."""

import jax
import numpy as np
import pytest

import spmdplan
from support.runs import curve
from support.theirs import (
    IDS,
    LENGTH,
    OLDER,
    RATE,
    ROWS,
    STEPS,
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


def tables_of(model_type, targets, **pins):
    """Each epoch is `STEPS` steps, so the steps after the first epoch take the batches that PyTorch is given."""
    pins = pinned(**pins)
    tables = config(
        data={"path": bare("a.bin", IDS), "seq_len": LENGTH, "shuffle": False},
        train={"steps": 2 * STEPS, "save_every": STEPS, "global_batch": ROWS},
        optimizer={"name": "sgd", "lr": RATE, "decay": "constant", "clip_norm": 0, "weight_decay": 0},
        lora={"rank": 3, "alpha": 20, "targets": targets},
        cluster=pins.pop("cluster"),
        parallel=pins,
    )
    unbalanced = {"balance_loss": 0} if model_type.startswith(("mixtral", "qwen3_moe", "deepseek")) else {}
    return tables | {"model": {"pretrained": saved_there(model_type, "base"), **unbalanced}}


def with_adapter(folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(loaded_there("base"), str(folder), is_trainable=True)


# The other families name their matrices as one of these does.
CASES = [(name, None) for name in (*OLDER, "gemma3_text", "deepseek_v3")] + [("mixtral", ["w1", "gate"])]


@pytest.mark.parametrize(("model_type", "targets"), CASES)
def test_both_exports_give_our_logits_there_and_peft_trains_on_as_we_do(model_type, targets):
    run = spmdplan.train(tables_of(model_type, targets, **(OLDER[model_type][1] if model_type == "llama" else {})))
    ours = jax.jit(lambda model: model(TOKENS))(run.params())
    base = logits_there(loaded_there("base"), TOKENS).detach().numpy()
    assert np.abs(ours - base).max() > 0.01 * np.abs(base).max()
    adapted = with_adapter(spmdplan.export(run.out, "adapter", adapter=True))
    for there in (adapted, loaded_there(spmdplan.export(run.out, "merged"))):
        assert_close(ours, logits_there(there, TOKENS).detach().numpy())

    # PEFT joins the adapters of an expert's gate and up into a larger one, which then trains otherwise.
    if "num_experts_per_tok" not in adapted.config.to_dict():
        wanted = trained_there(with_adapter(spmdplan.export(run.out, "half", adapter=True, step=STEPS)))
        errors = np.abs(np.array([curve(run), curve(run, "grad_norm")]).T[STEPS:] / wanted - 1).max(0)
        print(f"the loss differs by {errors[0]:.1e}, and the gradient's norm by {errors[1]:.1e}")
        assert errors.max() < 1e-4
