"""Small models of each family, made and trained in transformers."""

import json

import numpy as np
import pytest

VOCAB, ROWS, LENGTH, STEPS, RATE = 101, 4, 24, 3, 0.05
IDS = np.random.default_rng(0).integers(0, VOCAB, STEPS * ROWS * LENGTH + 1, np.int32)
TOKENS = IDS[: 2 * LENGTH].reshape(2, LENGTH)

COMMON = {"hidden_size": 36, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 50}
COMMON |= {"vocab_size": VOCAB, "num_hidden_layers": 3, "head_dim": 8, "rms_norm_eps": 1e-3, "pad_token_id": None}
LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "factor": 5.0, "rope_theta": 30.0, "original_max_position_embeddings": 40, "beta_fast": 4}
LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 14, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 7}
LATENT |= {"first_k_dense_replace": 1, "num_experts_per_tok": 3, "moe_intermediate_size": 11}
LATENT |= {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}

# For each model_type: the arguments of its config, and the layout under which it is trained here.
THEIRS = {
    "mistral": ({"sliding_window": 7, "rope_parameters": LINEAR}, {"tp": 2, "cp": 2}),
    "qwen2": (
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "rope_parameters": YARN},
        {"tp": 4, "sequence_parallel": True},
    ),
    "qwen3": ({"tie_word_embeddings": True}, {"fsdp": 2, "tp": 2, "remat": "full"}),
    "gemma2": (
        {"num_hidden_layers": 5, "sliding_window": 5, "query_pre_attn_scalar": 3}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        {"tp": 2, "dp": 2},
    ),
    "gemma3_text": (
        {"num_hidden_layers": 5, "sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 11}
        | {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 20.0}}},
        {"tp": 2, "fsdp": 2},
    ),
    "mixtral": ({"num_local_experts": 5, "sliding_window": 9}, {"ep": 2, "pp": 2, "microbatches": 2}),
    "qwen3_moe": (
        {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 11, "mlp_only_layers": [2]},
        {"ep": 2, "fsdp": 2, "tp": 2},
    ),
    "deepseek_v2": (
        LATENT
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
        | {"rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7}},
        {"ep": 2, "cp": 2},
    ),
    "deepseek_v3": (
        LATENT | {"q_lora_rank": 17, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        {"ep": 4, "tp": 2, "sequence_parallel": True},
    ),
}

OLDER = {
    "llama": ({}, {"fsdp": 2, "tp": 2, "pp": 2, "microbatches": 2}),
    "gpt2": ({"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, {"tp": 2}),
}


def from_the_hub(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name


def assert_close(ours, wanted):
    error = np.abs(np.asarray(ours) - wanted).max() / np.abs(wanted).max()
    print(f"logits differ by {error:.1e} of their scale")
    assert error < 1e-4


def logits_there(model, tokens):
    import torch

    return model(torch.tensor(tokens).long()).logits


def loaded_there(source):
    import torch
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def saved_there(model_type, folder, **options):
    """Every norm and bias is moved off its first value, and so is DeepSeek's bias, which is no parameter."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = json.loads(
        json.dumps(COMMON | (THEIRS | OLDER)[model_type][0])
    )  # since transformers changes what it is given
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    for tensor in model.state_dict().values():
        tensor.add_(0.2 * torch.randn_like(tensor))
    model.save_pretrained(folder, **options)
    return folder


def trained_there(model):
    """The loss and the gradient's norm at each step."""
    import torch

    trained = [own for own in model.parameters() if own.requires_grad]
    optimizer, steps = torch.optim.SGD(trained, RATE), []
    for inputs, targets in zip(IDS[:-1].reshape(STEPS, ROWS, LENGTH), IDS[1:].reshape(STEPS, -1)):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            logits_there(model, inputs).flatten(0, 1), torch.tensor(targets).long()
        )
        loss.backward()
        steps.append((loss.item(), torch.nn.utils.get_total_norm([own.grad for own in trained]).item()))
        optimizer.step()
    return np.array(steps)
