"""Qwen2, Qwen3 and Qwen3-MoE as Hugging Face stores them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from spmdplan import InputError
from spmdplan.nn import HubTensor

from .keys import pattern_of
from .llama_hub import Layers, whole
from .mistral_hub import SLIDING, MistralOnHub, layer_types, one_window, window_sizes
from .mixtral_hub import expert_tensors


def head_norms(layers: Layers) -> list[HubTensor]:
    return [layers.norm(f"self_attn.{name[0]}_norm", f"attention.{name}_norm") for name in ("query", "key")]


def _window(config: Mapping[str, Any]) -> Any:
    return config["sliding_window"] if config.get("use_sliding_window") else None


class QwenOnHub(MistralOnHub):
    defaults: ClassVar[Mapping[str, Any]] = {
        **MistralOnHub.defaults,
        "num_key_value_heads": 32,
        "intermediate_size": 22016,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "max_window_layers": 28,
    }

    def windows(self, config: Mapping[str, Any]) -> dict[str, Any]:
        if (window := _window(config)) is None:
            return window_sizes(config, None, "F")
        first, layers = whole(config, "max_window_layers"), whole(config, "num_hidden_layers", 1)
        return window_sizes(config, window, pattern_of(["S" if at >= first else "F" for at in range(layers)]))

    def window_config(self, sizes: Any) -> dict[str, Any]:
        types = layer_types(sizes)
        return {
            "use_sliding_window": SLIDING in types,
            "sliding_window": sizes.window,
            "max_window_layers": types.index(SLIDING) if SLIDING in types else sizes.layers,
            "layer_types": types,
        }


class Qwen2OnHub(QwenOnHub):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"
    # Its biases are there whatever `attention_bias` says.
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **QwenOnHub.supported,
        "attention_bias": (True, False),
        "use_mrope": (False,),
        "dual_chunk_attention_config": (),
    }

    def attention(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        names = "query", "key", "value"
        biases = (layers.tensor(f"self_attn.{name[0]}_proj.bias", f"attention.{name}_bias") for name in names)
        return [*super().attention(layers, sizes), *biases]


class Qwen3OnHub(QwenOnHub):
    model_type, architecture = "qwen3", "Qwen3ForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {**QwenOnHub.defaults, "head_dim": 128}

    def attention(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        return [*super().attention(layers, sizes), *head_norms(layers)]


class Qwen3MoEOnHub(Qwen3OnHub):
    """transformers 4 writes `num_experts`, and 5 `num_local_experts`."""

    model_type, architecture = "qwen3_moe", "Qwen3MoeForCausalLM"
    keys: ClassVar[Mapping[str, str]] = {
        **Qwen3OnHub.keys,
        "experts": "num_local_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_ffn": "moe_intermediate_size",
        "normalize_chosen": "norm_topk_prob",
        "balance_loss": "router_aux_loss_coef",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        **QwenOnHub.defaults,
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "router_aux_loss_coef": 0.001,
        "decoder_sparse_step": 1,
    }

    def completed(self, config: Mapping[str, Any]) -> dict[str, Any]:
        config = super().completed(config)
        return {"num_local_experts": config["num_experts"]} | config

    def read(self, config: Mapping[str, Any]) -> dict[str, Any]:
        step, dense = whole(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise InputError(f"mlp_only_layers = {dense!r} must be a list of layers")
        layers = range(whole(config, "num_hidden_layers", 1))
        pattern = pattern_of(["D" if (at + 1) % step or at in dense else "E" for at in layers])
        return super().read(config) | {"expert_pattern": pattern, "normalize_chosen": config["norm_topk_prob"] or False}

    def windows(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return one_window(config, _window(config))

    def window_config(self, sizes: Any) -> dict[str, Any]:
        return {"use_sliding_window": sizes.window is not None, "sliding_window": sizes.window}

    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        return super().config(sizes, seq_len) | {
            "num_experts": sizes.experts,
            "intermediate_size": sizes.ffn or sizes.expert_ffn,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [at for at, kind in enumerate(sizes.layer_kinds) if not kind.has_experts],
        }

    def mlp(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        return expert_tensors(layers) if layers.place.kind.has_experts else super().mlp(layers, sizes)
