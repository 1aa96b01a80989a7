"""How a family tells where Hugging Face keeps its sizes and weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from spmdplan.errors import InputError
from spmdplan.layout.rules import Shape


@dataclass(frozen=True)
class HubTensor:
    """Parameters flattened to vectors or matrices, joined on their last side, and perhaps transposed."""

    name: str  # with {} for the layer, if the parameters are stacked
    paths: tuple[str, ...]
    row_dimensions: int = 0  # how many of a parameter's dimensions make a matrix's rows; 0 for a vector
    transposed: bool = False

    @property
    def is_stacked(self) -> bool:
        return "{}" in self.name

    def names(self, shapes: Mapping[str, Shape]) -> list[str]:
        """One for each layer. `shapes` holds the model's, by path."""
        return [self.name.format(layer) for layer in range(shapes[self.paths[0]][0] if self.is_stacked else 1)]

    def shape(self, shapes: Mapping[str, Shape]) -> Shape:
        flat = [self._flat(shapes[path][self.is_stacked :]) for path in self.paths]
        return (*flat[0][:-1], sum(shape[-1] for shape in flat))[:: -1 if self.transposed else 1]

    def part(self, path: str, stored: np.ndarray, shapes: Mapping[str, Shape]) -> np.ndarray:
        """One parameter, or one layer of it, from the tensor as it is stored."""
        widths = [self._flat(shapes[own][self.is_stacked :])[-1] for own in self.paths]
        parts = np.split(stored.T if self.transposed else stored, np.cumsum(widths)[:-1], axis=-1)
        return parts[self.paths.index(path)].reshape(shapes[path][self.is_stacked :])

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

    @abstractmethod
    def sizes(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The keys of `[model]` for a config.json. It refuses what the family cannot compute."""

    @abstractmethod
    def config(self, sizes: Any, seq_len: int) -> dict[str, Any]:
        """The entries of config.json that decide the mathematics."""

    @abstractmethod
    def tensors(self, sizes: Any) -> list[HubTensor]: ...

    @staticmethod
    def require(config: Mapping[str, Any], **supported: tuple[Any, ...]) -> None:
        """Each key may be absent or null, or have one of its values."""
        for key, values in supported.items():
            if config.get(key) is not None and config[key] not in values:
                raise InputError(f"{key} = {config[key]!r} is not supported")
