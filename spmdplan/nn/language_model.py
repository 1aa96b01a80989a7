"""What `model.family` names: a causal language model that a config can build."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Protocol, Self

import jax
from flax import nnx

from spmdplan.errors import InputError, nearest_values
from spmdplan.layout.rules import divisors
from spmdplan.model.loss import Weighted
from spmdplan.model.parts import Aux, Block, Context, ModelParts, Stack
from spmdplan.model.stages import Stages, parts_of
from spmdplan.nn.hub import HubFormat
from spmdplan.nn.loss import cross_entropy, logits, with_z_loss
from spmdplan.nn.stacks import Kinds, Stacks, block_at, patterns_in, places_of

Update = Callable[[Any, Mapping[str, jax.Array]], Any]


class Reduced(Protocol):
    def __call__(self, size: int, target: int, multiple: int = 1) -> int:
        """A size near `target` that the devices pad as they pad `size`, and that `multiple` still divides."""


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

    def idle_keys(self) -> dict[str, str]:
        """The keys that change nothing beside the others, each with the reason. A plan names any that was given."""
        return {}

    def require_divisor(self, key: str, of: str) -> None:
        part, whole = getattr(self, key), getattr(self, of)
        if part is not None and whole % part:
            working = nearest_values(part, divisors(whole))
            raise InputError(f"model.{key} = {part} does not divide model.{of} = {whole}; use {working}")

    @property
    def layer_kinds(self) -> Kinds:
        """Any value for each layer. Layers with equal values must differ only in their weights."""
        return (None,) * self.layers

    # How `verify` makes a model small.

    def with_layer_kinds(self, kinds: Any) -> Self:
        """Sizes whose `layer_kinds` are these, which are its own with fewer repeats of each pattern."""
        return replace(self, layers=len(kinds))

    def narrowed(self, reduced: Reduced) -> Self:
        """The same model with few parameters in each layer. Head counts stay."""
        return replace(
            self,
            hidden=reduced(self.hidden, 64),
            head_dim=min(self.head_size, 8),
            ffn=self.ffn and reduced(self.ffn, 128),
            vocab=reduced(self.vocab, 512),
        )

    def for_shorter_rows(self, share: float) -> Self:
        """The same model for rows that are cut to this share of their length."""
        return self


class LanguageModel(nnx.Module, ABC):
    """A model whose `layers` is one block with stacked parameters, called as `layers(x, keys, positions)`.

    Its batch holds `[batch, length]` arrays: `inputs`, `targets`, and if some targets do not count, `mask`.
    Where documents are kept apart it has `positions`, each token's place in its own; otherwise that is None.

    Where its sizes have several `layer_kinds`, `stacks.stacked` makes its `layers`. A block that has side losses or
    metrics returns them in an `Aux`, after the stream.
    """

    sizes_type: ClassVar[type[Sizes]]
    presets: ClassVar[Mapping[str, Sizes]] = {}
    hub: ClassVar[HubFormat | None] = None  # how Hugging Face stores it
    layers: Any
    logit_soft_cap: float | None = None  # if set, each logit x becomes cap * tanh(x / cap)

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
        return logits(*self.unembed(self.stream(tokens)), self.logit_soft_cap)

    def stream(self, tokens: jax.Array) -> jax.Array:
        """The last block's result, with no dropout."""

        def repeat(x: jax.Array, blocks: list[Any]) -> tuple[jax.Array, None]:
            for block in blocks:
                x, _ = _with_aux(block(x, None, None))
            return x, None

        x = self.embed(tokens, None, None)
        for pattern in patterns_in(self):
            x, _ = jax.lax.scan(repeat, x, pattern)
        return x

    @classmethod
    def stages_for(cls, sizes: Any) -> ModelParts:
        """The `stages` of `parallelize` for a model of these sizes."""
        stacks = (
            Stack(tuple(Block(partial(block_at, at), _apply, cls.state_update(sizes, at.kind)) for at in pattern))
            for pattern in places_of(sizes.layer_kinds)
        )
        return replace(parts_of(LANGUAGE_MODEL_STAGES), stacks=tuple(stacks), exit=_exit)

    @classmethod
    def state_update(cls, sizes: Any, kind: Hashable) -> Update | None:
        """If blocks of this kind have state: a function from one and its metrics of a step to the block after it."""
        return None


def _with_aux(result: Any) -> tuple[Any, Aux]:
    has_aux = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Aux)
    return result if has_aux else (result, Aux())


def _apply(layer: Any, x: Any, context: Context) -> tuple[Any, Aux]:
    return _with_aux(layer(x, context.keys, context.batch.get("positions")))


def _head(model: LanguageModel, x: jax.Array, batch: Mapping[str, jax.Array]) -> Weighted:
    return cross_entropy(*model.unembed(x), batch["targets"], batch.get("mask"), soft_cap=model.logit_soft_cap)


def _exit(model: LanguageModel, x: jax.Array, context: Context, z_loss: float = 0.0) -> Any:
    if not z_loss:
        return _head(model, x, context.batch)
    targets, mask = context.batch["targets"], context.batch.get("mask")
    return with_z_loss(*model.unembed(x), targets, mask, model.logit_soft_cap, z_loss)


def add_z_loss(parts: ModelParts, z_loss: float) -> ModelParts:
    if getattr(parts, "exit", None) is not _exit:
        raise InputError(
            "train.z_loss is added to the usual cross-entropy, and this family has its own loss; remove it"
        )
    return replace(parts, exit=partial(_exit, z_loss=z_loss))


def _lone_stack(model: LanguageModel) -> Any:
    if isinstance(model.layers, Stacks):
        raise _not_plain("has layers of several kinds")
    return model.layers


def _plain_block(layer: Any, x: Any, batch: Mapping[str, jax.Array], keys: jax.Array) -> Any:
    x, aux = _apply(layer, x, Context(batch, keys))
    if aux.losses or aux.metrics:
        raise _not_plain("has blocks that give side losses or metrics")
    return x


def _not_plain(problem: str) -> InputError:
    return InputError(f"this model {problem}; in place of LANGUAGE_MODEL_STAGES, use its class's stages_for(sizes)")


LANGUAGE_MODEL_STAGES = Stages(
    layers=_lone_stack,
    embed=lambda model, batch, keys: model.embed(batch["inputs"], keys, batch.get("positions")),
    block=_plain_block,
    head=_head,
)
