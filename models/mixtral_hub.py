"""Mixtral as Hugging Face stores it, with the names of experts' tensors."""

from collections.abc import Mapping
from typing import Any, ClassVar

from spmdplan.nn import HubTensor
from spmdplan.nn.hub import Fused

from .llama_hub import Layers
from .mistral_hub import MistralOnHub, one_window


def expert_tensors(
    layers: Layers, module: str = "mlp", names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> list[HubTensor]:
    """A file has a tensor for each expert, or else two for a layer's experts, with each gate above its up."""
    joined, down = (f"model.layers.{{}}.{module}.experts.{name}_proj" for name in ("gate_up", "down"))
    fused = {"gate": Fused(joined, 0, 2), "up": Fused(joined, 1, 2), "down": Fused(down)}
    return [
        layers.norm("post_attention_layernorm", "mlp.norm"),
        layers.linear(f"{module}.gate", "mlp.experts.router"),
        *(
            layers.linear(f"{module}.experts.{{}}.{theirs}", f"mlp.experts.{ours}", fused=fused[ours])
            for ours, theirs in zip(fused, names)
        ),
    ]


class MixtralOnHub(MistralOnHub):
    model_type, architecture = "mixtral", "MixtralForCausalLM"
    keys: ClassVar[Mapping[str, str]] = {
        **{ours: theirs for ours, theirs in MistralOnHub.keys.items() if ours != "ffn"},
        "experts": "num_local_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_ffn": "intermediate_size",
        "balance_loss": "router_aux_loss_coef",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        **MistralOnHub.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    }
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {**MistralOnHub.supported, "router_jitter_noise": (0,)}

    def completed(self, config: Mapping[str, Any]) -> dict[str, Any]:
        config = super().completed(config)
        return {"num_local_experts": config["num_experts"]} | config

    def windows(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return one_window(config, config["sliding_window"])

    def mlp(self, layers: Layers, sizes: Any) -> list[HubTensor]:
        return expert_tensors(layers, "block_sparse_moe", ("w1", "w3", "w2"))

    def renamed(self, stored: str) -> str:
        return stored.replace(".mlp.", ".block_sparse_moe.")
