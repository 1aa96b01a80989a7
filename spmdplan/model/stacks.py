"""A model's stacks, with their arrays known by path."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from spmdplan.errors import InputError
from spmdplan.model.parts import Aux, Block, Context, Stack, Stream
from spmdplan.model.tree import ModelTree, Weights

BlockFunction = Callable[[Weights, Stream, Any, Any], tuple[Stream, Aux]]  # the last two: the batch and keys


class HeldStack(Protocol):
    """A stack as the planner and the runtime take it, with one repeat of its pattern as a layer."""

    @property
    def layers(self) -> int: ...

    @property
    def blocks(self) -> int:
        """How many of the user's layers one repeat holds."""

    @property
    def paths(self) -> tuple[str, ...]: ...

    @property
    def layer_shapes(self) -> dict[str, jax.ShapeDtypeStruct]: ...

    def layer(self, wrapped: Callable[[BlockFunction], BlockFunction]) -> Callable[..., tuple[Stream, list[Aux]]]:
        """One repeat, as a function of one slice of the stack. `wrapped` is applied to each block, as remat must be."""

    def new_state(self, weights: Weights, aux: Sequence[Aux]) -> Weights:
        """The arrays that the blocks' `update` changes. Both arguments have all the layers, in the model's order."""


@dataclass(frozen=True)
class StackOfArrays:
    """A stack that the user has named."""

    stack: Stack
    tree: ModelTree
    block_paths: tuple[tuple[str, ...], ...]  # for each block, the path of each array that it picks
    layers: int

    @property
    def blocks(self) -> int:
        return len(self.stack.pattern)

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(path for own in self.block_paths for path in own))

    @property
    def layer_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = {path: self.tree.leaves[path].shape for path in self.paths}
        return {path: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for path, x in shapes.items()}

    def layer(self, wrapped: Callable[[BlockFunction], BlockFunction]) -> Callable[..., tuple[Stream, list[Aux]]]:
        blocks = [wrapped(self._function_of(block)) for block in self.stack.pattern]

        def run(weights: Weights, stream: Stream, batch: Any, keys: jax.Array) -> tuple[Stream, list[Aux]]:
            given = []
            for position, block in enumerate(blocks):
                stream, aux = block(weights, stream, batch, self.stack.keys_of(position, keys))
                given.append(aux)
            return stream, given

        return run

    def _function_of(self, block: Block) -> BlockFunction:
        def run(weights: Weights, stream: Stream, batch: Any, keys: jax.Array) -> tuple[Stream, Aux]:
            layer = block.layers(self.tree.model(self.tree.held_still(weights)))
            return block(layer, stream, Context(batch, keys))

        return run

    def new_state(self, weights: Weights, aux: Sequence[Aux]) -> Weights:
        def of_one_layer(layer: Weights, aux: Sequence[Aux]) -> Weights:
            changed: Weights = {}
            for block, paths, own in zip(self.stack.pattern, self.block_paths, aux):
                if block.update:
                    changed |= self._updated(block, paths, layer | changed, own.metrics)
            return changed

        if not any(block.update for block in self.stack.pattern):
            return {}
        return jax.vmap(of_one_layer)({path: weights[path] for path in self.paths}, aux)

    def _updated(self, block: Block, paths: Sequence[str], layer: Weights, metrics: Mapping[str, Any]) -> Weights:
        assert block.update is not None
        before = block.layers(self.tree.model(layer))
        structure: Any = jax.tree.structure(before)
        after, new_structure = jax.tree.flatten(block.update(before, metrics))
        if new_structure != structure:
            raise InputError(f"a block's update returns {new_structure}; it must return its layer, {structure}")
        changed = {path: x for path, x in zip(paths, after) if x is not layer[path]}
        for path, x in changed.items():
            if self.tree.leaves[path].is_trained:
                raise InputError(f"a block's update changes {path}, which is trained; return that array as it is")
            if jnp.shape(x) != layer[path].shape:
                raise InputError(f"a block's update gives {path} the shape {jnp.shape(x)}, not {layer[path].shape}")
        return {path: jnp.asarray(x, layer[path].dtype) for path, x in changed.items()}


def find_stacks(stacks: Sequence[Stack], tree: ModelTree) -> tuple[StackOfArrays, ...]:
    path_of = {id(leaf.shape): path for path, leaf in tree.leaves.items()}
    found: list[StackOfArrays] = []
    for stack in stacks:
        picked = [jax.tree.leaves(own) for own in stack.layers(tree.model({}))]
        depths = {leaf.shape[0] if id(leaf) in path_of and leaf.shape else 0 for own in picked for leaf in own}
        if len(depths) != 1 or depths == {0}:
            shapes = ", ".join(dict.fromkeys(str(getattr(leaf, "shape", leaf)) for own in picked for leaf in own))
            raise InputError(
                "stages.layers must pick parameters that all have the layer as their first dimension, and it picks "
                f"{shapes or 'none'}; make the layers with jax.vmap, or join them with jnp.stack in init"
            )
        block_paths = tuple(tuple(path_of[id(leaf)] for leaf in own) for own in picked)
        new = StackOfArrays(stack, tree, block_paths, depths.pop())
        if shared := [path for earlier in found for path in earlier.paths if path in new.paths]:
            raise InputError(f"two stacks pick {shared[0]}; a parameter may belong to only one")
        found.append(new)
    return tuple(found)
