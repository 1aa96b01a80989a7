"""What `model.family` names: a causal language model that a config can build."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
from flax import nnx

from spmdplan.errors import InputError, nearest_values
from spmdplan.layout.rules import divisors
from spmdplan.model.loss import Weighted
from spmdplan.model.stages import Stages
from spmdplan.nn.hub import HubFormat
from spmdplan.nn.loss import cross_entropy, logits


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The keys of `[model]` that every family has. A family adds its own in a subclass."""

    layers: int
    hidden: int
    heads: int
    ffn: int
    vocab: int
    head_dim: int | None = None
    dropout: float = 0.0

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden // self.heads

    def checked(self, seq_len: int) -> Self:
        """These sizes with their defaults filled in for rows of `seq_len`, or an error that names the key."""
        if self.head_dim is None:
            self.require_divisor("heads", "hidden")
        if self.dropout >= 1:
            raise InputError(f"model.dropout = {self.dropout} drops everything; use a share below 1, such as 0.1")
        return self

    def require_divisor(self, key: str, of: str) -> None:
        part, whole = getattr(self, key), getattr(self, of)
        if part is not None and whole % part:
            working = nearest_values(part, divisors(whole))
            raise InputError(f"model.{key} = {part} does not divide model.{of} = {whole}; use {working}")


class LanguageModel(nnx.Module, ABC):
    """A model whose `layers` is one block with stacked parameters, called as `layers(x, keys, positions)`.

    Its batch holds `[batch, length]` arrays: `inputs`, `targets`, and if some targets do not count, `mask`.
    Where documents are kept apart it has `positions`, each token's place in its own; otherwise that is None.
    """

    sizes_type: ClassVar[type[Sizes]]
    presets: ClassVar[Mapping[str, Sizes]] = {}
    hub: ClassVar[HubFormat | None] = None  # how Hugging Face stores it
    layers: Any

    @abstractmethod
    def __init__(self, sizes: Any, key: jax.Array, dtype: jax.typing.DTypeLike) -> None:
        """`dtype` is the compute dtype. Parameters are float32."""

    @abstractmethod
    def embed(self, tokens: jax.Array, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        """The stream that enters the first block."""

    @abstractmethod
    def unembed(self, x: jax.Array) -> tuple[jax.Array, nnx.Param]:
        """The last block's result made ready for the output table, and that `[vocab, embed]` table."""

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Float32 logits for `[batch, length]` tokens, with no dropout."""
        return logits(*self.unembed(self.stream(tokens)))

    def stream(self, tokens: jax.Array) -> jax.Array:
        """The last block's result, with no dropout."""
        x = self.embed(tokens, None, None)
        return jax.lax.scan(lambda x, layer: (layer(x, None, None), None), x, self.layers)[0]


def _head(model: LanguageModel, x: jax.Array, batch: Mapping[str, jax.Array]) -> Weighted:
    return cross_entropy(*model.unembed(x), batch["targets"], batch.get("mask"))


LANGUAGE_MODEL_STAGES = Stages(
    layers=lambda model: model.layers,
    embed=lambda model, batch, keys: model.embed(batch["inputs"], keys, batch.get("positions")),
    block=lambda layer, x, batch, keys: layer(x, keys, batch.get("positions")),
    head=_head,
)
