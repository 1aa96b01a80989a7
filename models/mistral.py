"""Mistral (Jiang et al., 2023): Llama in which a token may see only a sliding window of the tokens before it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from spmdplan import nn

from .keys import letters, pattern_of, repeated
from .llama import Kind, Llama, LlamaSizes
from .mistral_hub import MistralOnHub

WindowPattern = Annotated[str, letters(S="a sliding window", F="full attention")]


@dataclass(frozen=True, kw_only=True)
class WindowSizes(LlamaSizes):
    window: int | None = None  # how many tokens each one sees, itself among them

    @property
    def layer_kinds(self) -> tuple[Kind, ...]:
        return (Kind(self.window),) * self.layers

    def for_shorter_rows(self, share: float) -> Self:
        return replace(self, window=self.window and math.ceil(self.window * share))


@dataclass(frozen=True, kw_only=True)
class MistralSizes(WindowSizes):
    window_pattern: WindowPattern = "S"  # which layers have the window

    @property
    def layer_kinds(self) -> tuple[Kind, ...]:
        return tuple(Kind(self.window if own == "S" else None) for own in repeated(self.window_pattern, self.layers))

    def idle_keys(self) -> dict[str, str]:
        idle = (
            {"window": f"window_pattern = {self.window_pattern!r} has no S"} if "S" not in self.window_pattern else {}
        )
        return super().idle_keys() | (idle if self.window else {"window_pattern": "window is not set"})

    def with_layer_kinds(self, kinds: Sequence[Kind]) -> Self:
        sizes = replace(self, layers=len(kinds))
        if sizes.layer_kinds == tuple(kinds):
            return sizes
        return replace(sizes, window_pattern=pattern_of(["S" if kind.window else "F" for kind in kinds]))


class Mistral(Llama):
    sizes_type = MistralSizes
    hub = MistralOnHub()
    presets: ClassVar[Mapping[str, nn.Sizes]] = {
        "mistral-7b-v0.3": MistralSizes(
            layers=32, hidden=4096, heads=32, kv_heads=8, ffn=14336, vocab=32768, rope_theta=1e6
        ),
    }
