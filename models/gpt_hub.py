"""GPT-2 as Hugging Face stores it: matrices as `[in, out]`, with query, key and value in one."""

from collections.abc import Mapping
from typing import Any

from spmdplan import InputError
from spmdplan.nn import HubFormat, HubTensor

_KEYS = {
    "layers": "n_layer",
    "hidden": "n_embd",
    "heads": "n_head",
    "ffn": "n_inner",
    "vocab": "vocab_size",
    "positions": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
}


class GPTOnHub(HubFormat):
    model_type, prefix, tied_table = "gpt2", "transformer.", "transformer.wte.weight"
    ignored = r".*\.attn\.(masked_)?bias"  # causal masks

    def sizes(self, config: Mapping[str, Any]) -> dict[str, Any]:
        self.require(
            config,
            activation_function=("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            scale_attn_weights=(True,),
            scale_attn_by_inverse_layer_idx=(False,),
            add_cross_attention=(False,),
        )
        sizes = {ours: config.get(theirs) for ours, theirs in _KEYS.items()}
        return sizes | {"ffn": sizes["ffn"] or 4 * (sizes["hidden"] or 1), "positions": sizes["positions"] or 1024}

    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        if sizes.head_size * sizes.heads != sizes.hidden:
            raise InputError(
                f"Hugging Face's GPT-2 has no head_dim, and this model's {sizes.head_size} is not hidden / heads"
            )
        return {theirs: getattr(sizes, ours) for ours, theirs in _KEYS.items()} | {
            "architectures": ["GPT2LMHeadModel"],
            "activation_function": "gelu_new",
            "attn_pdrop": 0.0,
            "embd_pdrop": sizes.dropout,
            "resid_pdrop": sizes.dropout,
        }

    def tensors(self, sizes: Any) -> list[HubTensor]:
        def linear(theirs: str, *ours: str, inputs: int = 1) -> list[HubTensor]:
            name, paths = f"transformer.h.{{}}.{theirs}", tuple(f"layers.{path}" for path in ours)
            return [
                HubTensor(f"{name}.weight", paths, inputs),
                HubTensor(f"{name}.bias", tuple(f"{p}_bias" for p in paths)),
            ]

        def norm(theirs: str, ours: str) -> list[HubTensor]:
            name = f"transformer.{theirs}"
            return [HubTensor(f"{name}.weight", (f"{ours}.scale",)), HubTensor(f"{name}.bias", (f"{ours}.bias",))]

        head = [] if sizes.tie_embeddings else [HubTensor(self.tied_head, ("head",), 1)]
        return [
            HubTensor(self.tied_table, ("tokens",), 1),
            HubTensor("transformer.wpe.weight", ("positions",), 1),
            *norm("h.{}.ln_1", "layers.attention.norm"),
            *linear("attn.c_attn", "attention.query", "attention.key", "attention.value"),
            *linear("attn.c_proj", "attention.out", inputs=2),
            *norm("h.{}.ln_2", "layers.mlp.norm"),
            *linear("mlp.c_fc", "mlp.up"),
            *linear("mlp.c_proj", "mlp.down"),
            *norm("ln_f", "norm"),
            *head,
        ]
