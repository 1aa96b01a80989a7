"""Gemma 2 and Gemma 3's text model as Hugging Face stores them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from spmdplan import InputError
from spmdplan.nn import HubFormat, HubTensor

from .llama_hub import Layers, whole
from .mistral_hub import FULL, SLIDING, MistralOnHub, layer_types, window_sizes
from .qwen_hub import head_norms
from .rope_hub import rope_sizes, table_at

_GELU = "gelu_pytorch_tanh"


class GemmaOnHub(MistralOnHub):
    """`hidden_act` is left over from the first Gemma, and decides nothing."""

    keys: ClassVar[Mapping[str, str]] = {**MistralOnHub.keys, "query_scalar": "query_pre_attn_scalar"}
    caps: ClassVar[Mapping[str, str]] = {"logit_cap": "final_logit_softcapping"}  # null there is 0 here
    defaults: ClassVar[Mapping[str, Any]] = {
        **MistralOnHub.defaults,
        "num_hidden_layers": 26,
        "hidden_size": 2304,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "intermediate_size": 9216,
        "query_pre_attn_scalar": 256,
    }
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **{key: values for key, values in MistralOnHub.supported.items() if key != "hidden_act"},
        "hidden_activation": (_GELU, "gelu_new"),
        "use_bidirectional_attention": (False,),
    }

    def read(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return super().read(config) | {ours: config.get(theirs) or 0 for ours, theirs in self.caps.items()}

    def windows(self, config: Mapping[str, Any]) -> dict[str, Any]:
        sizes = window_sizes(config, config["sliding_window"], self.usual_pattern(config))
        if sizes["window"] is None and config.get("layer_types") is None:
            raise InputError("sliding_window = None is not supported, unless layer_types gives no layer a window")
        return sizes | {"window_pattern": sizes["window_pattern"] or "F"}

    def usual_pattern(self, config: Mapping[str, Any]) -> str:
        return "SF"

    def window_config(self, sizes: Any) -> dict[str, Any]:
        return {"sliding_window": sizes.window, "layer_types": layer_types(sizes)}

    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        caps = {theirs: getattr(sizes, ours) or None for ours, theirs in self.caps.items()}
        scalar = {"query_pre_attn_scalar": sizes.query_scalar or sizes.head_size}
        return super().config(sizes, seq_len) | caps | scalar | {"hidden_act": _GELU, "hidden_activation": _GELU}

    def attention(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        return [*super().attention(layers, sizes), layers.norm("post_attention_layernorm", "attention.out_norm")]

    def mlp(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        _, *matrices = super().mlp(layers, sizes)
        before = layers.norm("pre_feedforward_layernorm", "mlp.norm")
        return [before, *matrices, layers.norm("post_feedforward_layernorm", "mlp.out_norm")]


class Gemma2OnHub(GemmaOnHub):
    model_type, architecture = "gemma2", "Gemma2ForCausalLM"
    caps: ClassVar[Mapping[str, str]] = {**GemmaOnHub.caps, "attention_cap": "attn_logit_softcapping"}
    defaults: ClassVar[Mapping[str, Any]] = {
        **GemmaOnHub.defaults,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }


class Gemma3OnHub(GemmaOnHub):
    """transformers 5 has an entry in `rope_parameters` for each type of layer."""

    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {
        **GemmaOnHub.defaults,
        "vocab_size": 262208,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
    }
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {**GemmaOnHub.supported, "attn_logit_softcapping": ()}

    def read(self, config: Mapping[str, Any]) -> dict[str, Any]:
        by_type = table_at(config, "rope_parameters")
        if others := sorted(by_type.keys() - {FULL, SLIDING}):
            raise InputError(f"rope_parameters has {others[0]!r}, and may have only {FULL!r} and {SLIDING!r}")
        local = table_at(by_type, SLIDING)
        try:
            HubFormat.require(local, rope_type=("default",), type=("default",))
        except InputError as error:
            raise InputError(f"in the rope of {SLIDING}, {error}") from None
        theta = rope_sizes({"rope_parameters": local, "rope_theta": config["rope_local_base_freq"]})["rope_theta"]
        return super().read({**config, "rope_parameters": by_type.get(FULL)}) | {"rope_local_theta": theta}

    def usual_pattern(self, config: Mapping[str, Any]) -> str:
        return "S" * (whole(config, "sliding_window_pattern", 1) - 1) + "F"

    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        settings, types = super().config(sizes, seq_len), layer_types(sizes)
        local = {"rope_type": "default", "rope_theta": sizes.rope_local_theta}
        return settings | {
            "rope_parameters": {FULL: settings["rope_parameters"], SLIDING: local},
            "rope_local_base_freq": sizes.rope_local_theta,
            "sliding_window_pattern": [*types, FULL].index(FULL) + 1,
        }

    def attention(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        return [*super().attention(layers, sizes), *head_norms(layers)]
