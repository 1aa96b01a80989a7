"""Llama as Hugging Face stores it, with all that the later families keep of that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from spmdplan import InputError
from spmdplan.nn import HubFormat, HubTensor
from spmdplan.nn.stacks import Place, places_of

from .rope_hub import rope_config, rope_sizes


@dataclass(frozen=True)
class Layers:
    """Names the tensors of the layers that one block holds."""

    place: Place

    def tensor(self, theirs: str, *ours: str, **options: Any) -> HubTensor:
        paths = tuple(f"{self.place.path}.{path}" for path in ours)
        return HubTensor(f"model.layers.{{}}.{theirs}", paths, layers=self.place.layers, **options)

    def linear(self, theirs: str, *ours: str, inputs: int = 1, **options: Any) -> HubTensor:
        return self.tensor(f"{theirs}.weight", *ours, row_dimensions=inputs, transposed=True, **options)

    def norm(self, theirs: str, ours: str) -> HubTensor:
        return self.tensor(f"{theirs}.weight", f"{ours}.scale")


def whole(config: Mapping[str, Any], key: str, least: int = 0) -> int:
    """An entry that is needed for a sum or a loop, before `[model]` has checked it."""
    if type(value := config.get(key)) is not int or not least <= value <= 2**16:
        raise InputError(f"{key} = {value!r} must be a whole number from {least} to {2**16}")
    return value


class LlamaOnHub(HubFormat):
    model_type, prefix, tied_table = "llama", "model.", "model.embed_tokens.weight"
    ignored = r".*\.rotary_emb\.inv_freq"
    architecture: ClassVar[str] = "LlamaForCausalLM"
    # The keys of `[model]` that config.json has under another name.
    keys: ClassVar[Mapping[str, str]] = {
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
    # What transformers takes for a key that is absent.
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
    # The keys that would change the mathematics, with the values that do not.
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu",),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "is_causal": (True,),
        "per_layer_config": ({},),
        "sliding_window": (),
    }

    def sizes(self, config: Mapping[str, Any]) -> dict[str, Any]:
        self.require(config, **self.supported)
        return self.read(self.completed(config))

    def key_for(self, theirs: str) -> str | None:
        others = {"num_experts": "experts", "sliding_window": "window", "rope_scaling": "rope_factor"}
        return ({name: ours for ours, name in self.keys.items()} | others).get(theirs)

    def completed(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **config}

    def read(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """`sizes`, from a config that has all its defaults."""
        return {ours: config.get(theirs) for ours, theirs in self.keys.items()} | rope_sizes(config)

    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        settings = {theirs: getattr(sizes, ours) for ours, theirs in self.keys.items()} | rope_config(sizes, seq_len)
        return settings | {"architectures": [self.architecture], "head_dim": sizes.head_size, "hidden_act": "silu"}

    def tensors(self, sizes: Any) -> list[HubTensor]:
        blocks = [Layers(place) for pattern in places_of(sizes.layer_kinds) for place in pattern]
        head = [] if sizes.tie_embeddings else [HubTensor(self.tied_head, ("head",), 1)]
        return [
            HubTensor(self.tied_table, ("tokens",), 1),
            *(tensor for own in blocks for tensor in (*self.attention(own, sizes), *self.mlp(own, sizes))),
            HubTensor("model.norm.weight", ("norm.scale",)),
            *head,
        ]

    def attention(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        return [
            layers.norm("input_layernorm", "attention.norm"),
            *(layers.linear(f"self_attn.{name[0]}_proj", f"attention.{name}") for name in ("query", "key", "value")),
            layers.linear("self_attn.o_proj", "attention.out", inputs=2),
        ]

    def mlp(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        matrices = (layers.linear(f"mlp.{name}_proj", f"mlp.{name}") for name in ("gate", "up", "down"))
        return [layers.norm("post_attention_layernorm", "mlp.norm"), *matrices]
