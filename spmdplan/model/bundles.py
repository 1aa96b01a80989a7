"""The user's weights, and the weights that the step holds in their place.

For most they are the same. Where blocks were found in the trace, the step holds one stack for the arrays of all the
layers, and a weight for each piece of a fused one. The user never sees those: not in `params`, in the optimizer or in
a checkpoint.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.rules import AxisSizes, Shape, Spec, even_spec
from spmdplan.model.tree import Weights
from spmdplan.passes.arrangement import Arrangement


@dataclass(frozen=True)
class Bundle:
    paths: tuple[str, ...]  # the user's arrays: one, or with `is_looped` one for each layer
    arrangement: Arrangement  # of each
    is_looped: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the step holds the user's array as it is."""
        return not self.is_looped and self.arrangement.is_plain

    @property
    def layers(self) -> int | None:
        return len(self.paths) if self.is_looped else self.arrangement.layers

    @cached_property
    def label(self) -> str:
        """Such as `blocks.{0..31}.qkv`."""
        if len(self.paths) == 1:
            return self.paths[0]
        if not (counted := counting(self.paths)):
            return f"{self.paths[0]} to {self.paths[-1]}"
        before, numbers, after = counted
        second = "" if numbers.step == 1 else f",{numbers[1]}"
        return f"{before}{{{numbers[0]}{second}..{numbers[-1]}}}{after}"

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the weights that the step holds."""
        if not (cut := self.arrangement.cut):
            return (self.label,)
        return tuple(f"{self.label}[{start}:{stop}]" for start, stop in itertools.pairwise(cut.edges))

    @property
    def shapes(self) -> list[Shape]:
        return [(self.layers, *shape) if self.layers else shape for shape in self.arrangement.layer_shapes]

    def held(self, arrays: Mapping[str, Any]) -> Weights:
        """From the user's arrays, by path. Layers stay in the model's order."""
        each = [self.arrangement.split(arrays[path]) for path in self.paths]
        return dict(zip(self.names, map(jnp.stack, zip(*each)) if self.is_looped else each[0], strict=True))

    def given(self, weights: Mapping[str, jax.Array]) -> Weights:
        """The reverse of `held`."""
        pieces = [weights[name] for name in self.names]
        each = zip(*map(jnp.unstack, pieces)) if self.is_looped else [pieces]
        return dict(zip(self.paths, map(self.arrangement.join, each), strict=True))

    def of_one_array(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        """Something for each dimension of a held weight, such as its spec, for those of one of the user's arrays."""
        if not self.layers:
            return tuple(entries)
        first, *own = entries
        at = self.arrangement.layer_dimension
        return tuple(own) if at is None else (*own[:at], first, *own[at:])

    def written_spec(self, stored: Spec, sizes: AxisSizes) -> Spec:
        """For the user's arrays, unpadded: one that divides them, and is as near to the stored one as can be."""
        return even_spec(self.arrangement.shape, self.of_one_array(stored), sizes, stored[0] if self.is_looped else ())


def counting(paths: Sequence[str]) -> tuple[str, range, str] | None:
    """If the paths differ only in a number that grows evenly: the text before it, its values, and the text after."""
    words = [re.split(r"([0-9]+)", path) for path in paths]
    varying = [at for at, column in enumerate(zip(*words)) if len(set(column)) > 1]
    if len(set(map(len, words))) > 1 or len(varying) != 1 or varying[0] % 2 == 0:
        return None
    [at] = varying
    found = [int(own[at]) for own in words]
    numbers = range(found[0], found[-1] + 1, max(found[1] - found[0], 1))
    return ("".join(words[0][:at]), numbers, "".join(words[0][at + 1 :])) if found == list(numbers) else None
