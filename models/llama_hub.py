"""Llama as Hugging Face stores it."""

from collections.abc import Mapping
from typing import Any

from spmdplan import InputError
from spmdplan.nn import HubFormat, HubTensor

_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_SCALING = {
    "rope_factor": "factor",
    "rope_low_frequency_factor": "low_freq_factor",
    "rope_high_frequency_factor": "high_freq_factor",
    "rope_original_length": "original_max_position_embeddings",
}


class LlamaOnHub(HubFormat):
    """transformers 4 writes `rope_theta` and `rope_scaling`, and 5 `rope_parameters`. Both are read and written."""

    model_type, prefix, tied_table = "llama", "model.", "model.embed_tokens.weight"
    ignored = r".*\.rotary_emb\.inv_freq"

    def sizes(self, config: Mapping[str, Any]) -> dict[str, Any]:
        rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
        rope["rope_type"] = rope.get("rope_type") or rope.get("type")
        self.require(config, hidden_act=("silu",), attention_bias=(False,), mlp_bias=(False,), sliding_window=())
        self.require(
            {**config, **rope}, rope_type=("default", "llama3"), partial_rotary_factor=(1,), rope_interleaved=(False,)
        )
        sizes = {ours: config.get(theirs) for ours, theirs in _KEYS.items()}
        sizes |= {
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "rope_theta": rope.get("rope_theta", config.get("rope_theta")),
        }
        if rope["rope_type"] == "llama3":
            if missing := [key for key in _SCALING.values() if rope.get(key) is None]:
                raise InputError(f"its llama3 rope scaling has no {missing[0]}")
            sizes |= {ours: rope[theirs] for ours, theirs in _SCALING.items()}
        return sizes

    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        is_scaled = sizes.rope_factor != 1
        scaled_length = int(sizes.rope_original_length * sizes.rope_factor) if is_scaled else 0
        scaling = {"rope_type": "llama3"} | {theirs: getattr(sizes, ours) for ours, theirs in _SCALING.items()}
        return {theirs: getattr(sizes, ours) for ours, theirs in _KEYS.items()} | {
            "architectures": ["LlamaForCausalLM"],
            "head_dim": sizes.head_size,
            "hidden_act": "silu",
            "max_position_embeddings": max(seq_len, scaled_length),
            "rope_theta": sizes.rope_theta,
            "rope_scaling": scaling | {"rope_theta": sizes.rope_theta} if is_scaled else None,
            "rope_parameters": {"rope_theta": sizes.rope_theta} | (scaling if is_scaled else {"rope_type": "default"}),
        }

    def tensors(self, sizes: Any) -> list[HubTensor]:
        def linear(theirs: str, ours: str, inputs: int = 1) -> HubTensor:
            return HubTensor(f"model.layers.{{}}.{theirs}_proj.weight", (f"layers.{ours}",), inputs, transposed=True)

        head = [] if sizes.tie_embeddings else [HubTensor(self.tied_head, ("head",), 1)]
        return [
            HubTensor(self.tied_table, ("tokens",), 1),
            HubTensor("model.layers.{}.input_layernorm.weight", ("layers.attention.norm.scale",)),
            *(linear(f"self_attn.{name[0]}", f"attention.{name}") for name in ("query", "key", "value")),
            linear("self_attn.o", "attention.out", inputs=2),
            HubTensor("model.layers.{}.post_attention_layernorm.weight", ("layers.mlp.norm.scale",)),
            *(linear(f"mlp.{name}", f"mlp.{name}") for name in ("gate", "up", "down")),
            HubTensor("model.norm.weight", ("norm.scale",)),
            *head,
        ]
