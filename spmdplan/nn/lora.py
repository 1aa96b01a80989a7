"""Turns a family's model into one that is tuned with LoRA. Hugging Face's names say which matrices get adapters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import jax
from flax import nnx

from spmdplan.errors import InputError, suggest
from spmdplan.layout.axes import LAYERS
from spmdplan.model.parts import ModelParts, Stack
from spmdplan.model.stages import Stages
from spmdplan.nn.adapters import RANK, Adapted, Frozen
from spmdplan.nn.experts import ROUTER
from spmdplan.nn.hub import HubTensor
from spmdplan.nn.parameters import Scope, names_of

EVERY_MATRIX = "all-linear"  # PEFT's word for the default
BASE, FIRST, SECOND = ".base", ".lora_a", ".lora_b"  # what an adapted weight's arrays add to its path


@dataclass(frozen=True)
class Adapters:
    """One adapter for each of Hugging Face's matrices. Where that is several parameters, they share a first factor."""

    rank: int
    scale: float
    targets: tuple[str, ...] | None
    matrices: tuple[HubTensor, ...]  # all those of the blocks

    @classmethod
    def of(cls, build: Any, sizes: Any, rank: int, scale: float, targets: Sequence[str] | None) -> "Adapters":
        if build.hub is None:
            raise InputError(f"lora.rank: {build.__name__} does not name its matrices; give the class a `hub`")
        matrices = tuple(own for own in build.hub.tensors(sizes) if own.is_stacked and own.row_dimensions)
        for target in (given := tuple(own for own in targets or () if own != EVERY_MATRIX)):
            if not any(is_named(own, target) for own in matrices):
                known = dict.fromkeys(map(short_name, matrices))
                raise InputError(
                    f"lora.targets: {target!r} is no matrix of this model's blocks; {suggest(target, known)}"
                )
        return cls(rank, scale, given if given and EVERY_MATRIX not in (targets or ()) else None, matrices)

    def chosen(self, model: Any) -> list[HubTensor]:
        """`model` may be abstract, and adapted already."""
        if self.targets:
            return [own for own in self.matrices if any(is_named(own, target) for target in self.targets)]
        return [own for own in self.matrices if ROUTER not in _names_with_stack(_at(model, own.paths[0]))]

    def added_to(self, model: Any, key: jax.Array, dtype: jax.typing.DTypeLike) -> Any:
        """Changes the model in place. Its own parameters are frozen in `dtype`, and it computes what it did before."""
        frozen: dict[int, Frozen] = {}  # a parameter that two modules share stays one
        for _, module in list(nnx.iter_graph(model)):
            for name, own in list(vars(module).items()) if isinstance(module, nnx.Pytree) else ():
                if isinstance(own, nnx.Param):
                    made = Frozen(own.get_value().astype(dtype), **own.get_metadata())
                    setattr(module, name, frozen.setdefault(id(own), made))
        if left := [path for path, own in nnx.iter_graph(model) if isinstance(own, nnx.Param)]:
            raise InputError(f"lora.rank: {'.'.join(map(str, left[0]))} cannot be frozen; make it a module's attribute")
        for tensor in self.chosen(model):
            self._adapt(model, tensor, Scope(key))
        return model

    def _adapt(self, model: Any, tensor: HubTensor, scope: Scope) -> None:
        """As in PEFT, the second factor starts at zero, and the first has a variance of a third over its inputs."""
        start, end, first = tensor.depth, tensor.depth + tensor.row_dimensions, None
        for path in tensor.paths:
            base = _at(model, path)
            names = _names_with_stack(base)
            sizes = list(zip(names or (f"axis{at}" for at in range(base.ndim)), base.shape))
            if first is None:
                spread = (3 * math.prod(base.shape[start:end])) ** -0.5
                first = scope.normal(path + FIRST, spread, **dict([*sizes[:end], (RANK, self.rank)]))
                first = first if names else _unnamed(first)
            second = scope.constant(0, **dict([*sizes[:start], (RANK, self.rank), *sizes[end:]]))
            second = second if names else _unnamed(second)
            parent, _, name = path.rpartition(".")
            setattr(_at(model, parent), name, Adapted(base, first, second, self.scale, (end - start, base.ndim - end)))


def is_named(tensor: HubTensor, target: str) -> bool:
    """As in PEFT, a target is the end of a module's name."""
    return module_of(tensor).endswith(f".{target}")


def module_of(tensor: HubTensor) -> str:
    return tensor.name.removesuffix(".weight")


def short_name(tensor: HubTensor) -> str:
    return module_of(tensor).rpartition(".")[2]


def first_factor(tensor: HubTensor) -> str:
    """Its path. An array that several modules share goes by the first of their names."""
    return min(tensor.paths) + FIRST


def base_paths(shapes: Mapping[str, Any]) -> dict[str, str]:
    """For each array of an adapted model that is no adapter, its path in the plain model."""
    return {
        path: path.removesuffix(BASE) if path.removesuffix(BASE) + SECOND in shapes else path
        for path in shapes
        if not path.endswith((FIRST, SECOND))
    }


def without_updates(parts: ModelParts | Stages) -> ModelParts | Stages:
    """An adapter cannot hold a change to the base, so state such as a router's bias stays as it is."""
    if isinstance(parts, Stages):
        return parts
    stacks = (Stack(tuple(replace(block, update=None) for block in stack.pattern)) for stack in parts.stacks)
    return replace(parts, stacks=tuple(stacks))


def _at(model: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), model)


def _names_with_stack(weight: Any) -> tuple[str, ...]:
    """A matrix may have been named as one layer, and then stacked. A stock layer's has no names."""
    names = tuple(weight.get_metadata().get("out_sharding") or ())
    names = names if len(names) == weight.ndim else (LAYERS, *names)
    return names if len(names) == weight.ndim and all(names) else ()


def _unnamed(factor: nnx.Param) -> nnx.Param:
    """Only its rank is named. The planner finds the other names, as it does those of its base."""
    names = tuple(name if name == RANK else None for name in names_of(factor))
    return nnx.Param(factor.get_value(), out_sharding=names, eager_sharding=False)
