"""Mistral as Hugging Face stores it, and how config.json says which layers have a window."""

from collections.abc import Mapping
from typing import Any, ClassVar

from spmdplan import InputError

from .keys import pattern_of
from .llama_hub import LlamaOnHub, whole

SLIDING, FULL = "sliding_attention", "full_attention"


def window_sizes(config: Mapping[str, Any], window: Any, pattern: str) -> dict[str, Any]:
    """`pattern` holds unless the config has `layer_types`."""
    if (types := config.get("layer_types")) is not None:
        layers = whole(config, "num_hidden_layers", 1)
        if not isinstance(types, list) or len(types) != layers:
            raise InputError(f"layer_types must list a type for each of the {layers} layers")
        if others := [own for own in types if own not in (SLIDING, FULL)]:
            raise InputError(f"layer_types has {others[0]!r}, which is not supported")
        if SLIDING in types and window is None:
            raise InputError(f"layer_types has {SLIDING!r}, and the config switches on no sliding_window")
        pattern = pattern_of(["S" if own == SLIDING else "F" for own in types])
    return {"window": window, "window_pattern": pattern if window is not None else None}


def one_window(config: Mapping[str, Any], window: Any) -> dict[str, Any]:
    """For a family whose layers all have the window, or all lack it."""
    if window_sizes(config, window, "S")["window_pattern"] not in ("S", None):
        raise InputError(f"layer_types with {FULL!r} beside a sliding_window is not supported")
    return {"window": window}


def layer_types(sizes: Any) -> list[str]:
    return [SLIDING if kind.window else FULL for kind in sizes.layer_kinds]


class MistralOnHub(LlamaOnHub):
    model_type, architecture = "mistral", "MistralForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {
        **LlamaOnHub.defaults,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "vocab_size": 32000,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **{key: values for key, values in LlamaOnHub.supported.items() if key != "sliding_window"},
        "attention_dropout": (0,),
    }

    def read(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return super().read(config) | self.windows(config)

    def windows(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return window_sizes(config, config["sliding_window"], "S")

    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        return super().config(sizes, seq_len) | self.window_config(sizes)

    def window_config(self, sizes: Any) -> dict[str, Any]:
        """transformers loads a Mistral that has `layer_types` as its Ministral, so only a mixture lists them."""
        types = layer_types(sizes)
        window = {"sliding_window": sizes.window if SLIDING in types else None}
        return window | ({"layer_types": types} if len(set(types)) > 1 else {})
