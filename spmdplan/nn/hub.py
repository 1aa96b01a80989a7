"""How a family tells where Hugging Face keeps its sizes and weights."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from spmdplan.errors import InputError
from spmdplan.layout.rules import Shape


class Fused(NamedTuple):
    """Another way to store a layer's experts: one tensor with the experts first, whose matrices may be joined."""

    name: str  # with {} for the layer
    part: int = 0  # which of the equal parts of each matrix's rows
    parts: int = 1


@dataclass(frozen=True)
class HubTensor:
    """Parameters flattened to vectors or matrices, joined on their last side, and perhaps transposed."""

    name: str  # with {} for the layer, if the parameters are stacked, and then {} for the expert, if they have those
    paths: tuple[str, ...]
    row_dimensions: int = 0  # how many of a parameter's dimensions make a matrix's rows; 0 for a vector
    transposed: bool = False
    layers: Sequence[int] | None = None  # the numbers of a stack's layers, if it does not hold them all
    fused: Fused | None = None
    is_float32: bool = False  # in an export of any dtype

    @property
    def is_stacked(self) -> bool:
        return "{}" in self.name

    @property
    def depth(self) -> int:
        """How many of a parameter's first dimensions pick one of its tensors."""
        return self.name.count("{}")

    def indices(self, shapes: Mapping[str, Shape]) -> list[tuple[int, ...]]:
        """Where each of its tensors lies in the parameters. `shapes` holds the model's, by path."""
        return list(itertools.product(*map(range, shapes[self.paths[0]][: self.depth])))

    def name_at(self, *index: int) -> str:
        return self.name.format(*((self.layer_at(index[0]), *index[1:]) if index else ()))

    def layer_at(self, place: int) -> int:
        return place if self.layers is None else self.layers[place]

    def names(self, shapes: Mapping[str, Shape]) -> list[str]:
        return [self.name_at(*index) for index in self.indices(shapes)]

    def shape(self, shapes: Mapping[str, Shape]) -> Shape:
        flat = [self._flat(shapes[path][self.depth :]) for path in self.paths]
        return (*flat[0][:-1], sum(shape[-1] for shape in flat))[:: -1 if self.transposed else 1]

    def part(self, path: str, stored: np.ndarray, shapes: Mapping[str, Shape]) -> np.ndarray:
        """One parameter, or one layer or expert of it, from the tensor as it is stored."""
        widths = [self._flat(shapes[own][self.depth :])[-1] for own in self.paths]
        parts = np.split(stored.T if self.transposed else stored, np.cumsum(widths)[:-1], axis=-1)
        return parts[self.paths.index(path)].reshape(shapes[path][self.depth :])

    def joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        flat = [part.reshape(self._flat(part.shape)) for part in parts]
        whole = np.concatenate(flat, axis=-1) if len(flat) > 1 else flat[0]
        return whole.T if self.transposed else whole

    def _flat(self, shape: Shape) -> Shape:
        columns = math.prod(shape[self.row_dimensions :])
        return (math.prod(shape[: self.row_dimensions]), columns) if self.row_dimensions else (columns,)


class HubFormat(ABC):
    model_type: ClassVar[str]
    prefix: ClassVar[str]  # that names have, but lack in a file saved from the bare model
    ignored: ClassVar[str]  # a pattern for stored tensors that are not weights
    tied_head: ClassVar[str] = "lm_head.weight"  # which a tied model's file may hold as a copy of `tied_table`
    tied_table: ClassVar[str]

    @property
    def model_types(self) -> tuple[str, ...]:
        """Every `model_type` that `sizes` reads."""
        return (self.model_type,)

    def check_auto_map(self, config: Mapping[str, Any]) -> None:
        """An `auto_map` names code of the model's own, which may compute anything. A family may accept one it knows."""
        self.require(config, auto_map=({},))

    @abstractmethod
    def sizes(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The keys of `[model]` for a config.json. It refuses what the family cannot compute."""

    @abstractmethod
    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        """The entries of config.json that decide the mathematics."""

    @abstractmethod
    def tensors(self, sizes: Any) -> list[HubTensor]: ...

    def key_for(self, theirs: str) -> str | None:
        """The key of `[model]` for one of config.json, for a user who has written the one in place of the other."""
        return None

    def model_type_of(self, sizes: Any) -> str:
        return self.model_type

    def renamed(self, stored: str) -> str:
        """The name in `tensors` of a stored tensor, for a family whose files differ in that."""
        return stored

    def skips(self, stored: str, config: Mapping[str, Any]) -> bool:
        """Whether a stored tensor for which the model has no place may be left unread."""
        return bool(re.fullmatch(self.ignored, stored))

    @staticmethod
    def require(config: Mapping[str, Any], **supported: tuple[Any, ...]) -> None:
        """Each key may be absent or null, or have one of its values."""
        for key, values in supported.items():
            if config.get(key) is not None and config[key] not in values:
                raise InputError(f"{key} = {config[key]!r} is not supported")
