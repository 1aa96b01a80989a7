"""DeepSeek-V2 and V3 as Hugging Face stores them."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from spmdplan import InputError
from spmdplan.nn import HubTensor

from .llama_hub import Layers, LlamaOnHub, whole
from .mistral_hub import MistralOnHub
from .mixtral_hub import expert_tensors
from .rope_hub import table_at

_V2, _V3 = "deepseek_v2", "deepseek_v3"
_PUBLISHERS_CLASS = r"(deepseek-ai/[\w.-]+--)?(configuration|modeling)_deepseek\.DeepseekV[23](Config|Model|For\w+)"
_DEFAULTS: dict[str, dict[str, Any]] = {
    _V2: {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "intermediate_size": 11008,
        "vocab_size": 102400,
        "first_k_dense_replace": 0,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1407,
        "routed_scaling_factor": 1.0,
    },
    _V3: {
        "num_hidden_layers": 61,
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "intermediate_size": 18432,
        "vocab_size": 129280,
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "rope_interleave": True,
        "num_nextn_predict_layers": 1,
    },
}
_SUPPORTED: dict[str, dict[str, tuple[Any, ...]]] = {
    _V2: {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
        "rope_interleave": (True,),
    },
    _V3: {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
}


def _model_type(config: Mapping[str, Any]) -> str:
    return _V2 if config.get("model_type") == _V2 else _V3


class DeepSeekOnHub(LlamaOnHub):
    """A `head_dim` in config.json is only the part that turns, so it is not read."""

    model_type = _V3
    keys: ClassVar[Mapping[str, str]] = {
        **{ours: theirs for ours, theirs in LlamaOnHub.keys.items() if ours != "kv_heads"},
        "head_dim": "qk_nope_head_dim",
        "rope_dim": "qk_rope_head_dim",
        "value_dim": "v_head_dim",
        "query_rank": "q_lora_rank",
        "kv_rank": "kv_lora_rank",
        "dense_layers": "first_k_dense_replace",
        "experts": "n_routed_experts",
        "shared_experts": "n_shared_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_ffn": "moe_intermediate_size",
        "expert_groups": "n_group",
        "groups_per_token": "topk_group",
        "expert_scale": "routed_scaling_factor",
        "normalize_chosen": "norm_topk_prob",
        "balance_loss": "aux_loss_alpha",
        "rope_interleaved": "rope_interleave",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        **LlamaOnHub.defaults,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
    }
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **MistralOnHub.supported,
        "sliding_window": (),
        "moe_layer_freq": (1,),
        "use_mla": (True,),
        "seq_aux": (True,),
    }

    @property
    def model_types(self) -> tuple[str, ...]:
        return _V3, _V2

    def model_type_of(self, sizes: Any) -> str:
        return _V3 if sizes.version == 3 else _V2

    def check_auto_map(self, config: Mapping[str, Any]) -> None:
        """The publisher's files name its own classes, which compute the same."""
        for name in table_at(config, "auto_map").values():
            if not re.fullmatch(_PUBLISHERS_CLASS, str(name)):
                raise InputError(f"auto_map names {name!r}, which is not DeepSeek's own class and is not supported")

    def completed(self, config: Mapping[str, Any]) -> dict[str, Any]:
        kind = _model_type(config)
        synonym = config.get("num_experts" if kind == _V2 else "num_local_experts")
        return {**self.defaults, **_DEFAULTS[kind], **({"n_routed_experts": synonym} if synonym else {}), **config}

    def read(self, config: Mapping[str, Any]) -> dict[str, Any]:
        kind = _model_type(config)
        self.require(config, num_key_value_heads=(config["num_attention_heads"],), **_SUPPORTED[kind])
        for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"):
            whole(config, key, 1)  # or a null would take the family's default
        sizes = super().read(config)
        if sizes.get("rope_type", "yarn") != "yarn":
            self.require(table_at(config, "rope_scaling") or config["rope_parameters"], mscale_all_dim=(0,))
        sizes |= {key: sizes[key] or 0 for key in ("query_rank", "shared_experts")}
        sizes |= {"dense_layers": min(whole(config, "first_k_dense_replace"), whole(config, "num_hidden_layers", 1))}
        if kind == _V3:
            sizes |= {key: sizes[key] or False for key in ("normalize_chosen", "rope_interleaved")}
        if not sizes["expert_groups"] or (kind == _V2 and config.get("topk_method") != "group_limited_greedy"):
            sizes |= {"expert_groups": 1, "groups_per_token": 1}
        return sizes | {"version": 2 if kind == _V2 else 3}

    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        if sizes.version == 2 and not sizes.rope_interleaved:
            raise InputError("Hugging Face's DeepSeek-V2 always turns neighbours, and this model's rope does not")
        by_group = "group_limited_greedy" if sizes.expert_groups > 1 else "greedy"
        return super().config(sizes, seq_len) | {
            "architectures": [f"DeepseekV{sizes.version}ForCausalLM"],
            "num_key_value_heads": sizes.heads,
            "head_dim": sizes.rope_dim,
            "qk_nope_head_dim": sizes.head_size,
            "q_lora_rank": sizes.query_rank or None,
            "intermediate_size": sizes.ffn or sizes.expert_ffn,
            "scoring_func": "sigmoid" if sizes.version == 3 else "softmax",
            "topk_method": "noaux_tc" if sizes.version == 3 else by_group,
            "moe_layer_freq": 1,
            "num_nextn_predict_layers": 0,
        }

    def attention(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        queries = [layers.linear("self_attn.q_proj", "attention.query")]
        if sizes.query_rank:
            queries = [
                layers.linear("self_attn.q_a_proj", "attention.query_latent"),
                layers.norm("self_attn.q_a_layernorm", "attention.query_norm"),
                layers.linear("self_attn.q_b_proj", "attention.query"),
            ]
        return [
            layers.norm("input_layernorm", "attention.norm"),
            *queries,
            layers.linear("self_attn.kv_a_proj_with_mqa", "attention.latent", "attention.rope_key"),
            layers.norm("self_attn.kv_a_layernorm", "attention.latent_norm"),
            layers.linear("self_attn.kv_b_proj", "attention.key_value"),
            layers.linear("self_attn.o_proj", "attention.out", inputs=2),
        ]

    def mlp(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        if not layers.place.kind.has_experts:
            return super().mlp(layers, sizes)
        names = ("gate", "up", "down") if sizes.shared_experts else ()
        shared = [layers.linear(f"mlp.shared_experts.{name}_proj", f"mlp.experts.shared_{name}") for name in names]
        bias = layers.tensor("mlp.gate.e_score_correction_bias", "mlp.experts.bias", is_float32=True)
        return [*expert_tensors(layers), *shared, *([bias] if sizes.version == 3 else [])]

    def skips(self, stored: str, config: Mapping[str, Any]) -> bool:
        """V3 stores the layers that predict further tokens after its own. A count of 0 leaves empty shared experts."""
        config = self.completed(config)
        further = config.get("num_mtp_layers") or config.get("num_nextn_predict_layers")
        layer = re.match(r"(?:model\.)?layers\.(\d+)\.", stored)
        if layer and isinstance(further, int) and 0 <= int(layer[1]) - config["num_hidden_layers"] < further:
            return True
        return super().skips(stored, config) or (".shared_experts." in stored and not config["n_shared_experts"])
