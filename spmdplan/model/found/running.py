"""Runs the sections that were found, as the entry, the layers and the exit that the step calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.model.found.finder import Found, blocks_in_a_repeat
from spmdplan.model.found.program import FIXED
from spmdplan.model.found.sections import Section
from spmdplan.model.keys import Given, Keying
from spmdplan.model.parts import Aux, Stream
from spmdplan.model.stacks import BlockFunction
from spmdplan.model.tree import Weights
from spmdplan.passes.arrangement import Interleaving
from spmdplan.passes.flat import Value, evaluate
from spmdplan.passes.lanes import LaneRunner


class Draws(NamedTuple):
    """One microbatch's randomness. It is worked out ahead, as a pipeline runs several microbatches at once."""

    key: jax.Array
    counters: Weights  # NNX's counts of draws, as the microbatch finds them
    layer_keys: list[list[jax.Array]]  # for each stack and each of its draws, the key of every layer


class SectionRunner:
    """For one size of the batch. `updated` has the program's result for each carried array that the loss changes."""

    def __init__(self, found: Found, updated: Mapping[str, Value], counters: Sequence[str]) -> None:
        self.found, self._sections, self._arguments = found, found.sections, found.program.arguments
        self._next_counters = {path: updated[path] for path in counters}
        self._bundles = {path: bundle for bundle in found.bundles for path in bundle.paths}
        self._path_of = {value: path for path, value in self._arguments.arrays.items()}

    def entry(self, weights: Weights, batch: Any, keys: Given) -> Stream:
        section, (key, counters) = self._sections.entry, keys.random
        given = self._given(section, weights, None, batch) | self._carried(counters | keys.fixed)
        made = evaluate(list(section.writes.values()), given | {self._arguments.key: key})
        written = dict(zip(section.writes, made))
        return [written[at] if at in written else jnp.zeros(*kind) for at, kind in enumerate(self._sections.slots)]

    def layer(self, stack: int, weights: Weights, stream: Stream, batch: Any, keys: Given) -> Stream:
        section = self._sections.stacks[stack]
        rolled, (layer, fixed) = section.rolled, keys.fixed
        assert rolled is not None
        given = self._given(section, weights, stream, batch) | {rolled.layer: layer}
        given |= {value: weights[self._name(role[0])] for value, role in rolled.weights.items()}
        given |= dict(zip((*rolled.keys, *rolled.fixed), (*keys.random, *fixed), strict=True))
        made = evaluate([*section.writes.values(), *section.collects.values()], given)
        stream = list(stream)
        for slot, x in zip((*section.writes, *section.collects), made):
            stream[slot] = (
                x if slot in section.writes else jax.lax.dynamic_update_index_in_dim(stream[slot], x, layer, 0)
            )
        return stream

    def exit(self, weights: Weights, carried: Weights, stream: Stream, batch: Any, key: jax.Array) -> list[jax.Array]:
        """The program's results."""
        given = self._given(self._sections.exit, weights, stream, batch) | self._carried(carried)
        return evaluate(self.found.program.results, given | {self._arguments.key: key})

    def draws(self, key: jax.Array, counters: Weights, fixed: Weights) -> tuple[Weights, Draws]:
        """The counters that the next microbatch finds, and this one's draws."""
        runner = LaneRunner([], self._carried(counters | fixed) | {self._arguments.key: key}, Interleaving())
        roles = (stack.rolled.keys.values() for stack in self._sections.stacks if stack.rolled)
        layer_keys = [[runner.get(role) for role in own] for own in roles]
        after = {path: jnp.asarray(runner.get(v), counters[path].dtype) for path, v in self._next_counters.items()}
        return after, Draws(key, counters, layer_keys)

    def fixed_arrays(self, carried: Weights) -> Weights:
        return {path: x for path, x in carried.items() if self._arguments.arrays[path].sources == FIXED}

    def fixed_roles(self, stack: int) -> list[list[str]]:
        rolled = self._sections.stacks[stack].rolled
        return [[self._path_of[value] for value in role] for role in rolled.fixed.values()] if rolled else []

    def _given(self, section: Section, weights: Weights, stream: Stream, batch: Any) -> dict[Value, Any]:
        given = dict(zip(self._arguments.batch, jax.tree.leaves(batch), strict=True))
        for value in section.weights:  # the step gives an end only the weights that its results depend on
            name = self._name(value)
            given[value] = weights[name] if name in weights else jnp.zeros(*value.kind)
        for value, (slot, layer) in section.reads.items():
            given[value] = stream[slot] if layer is None else stream[slot][layer]
        return given

    def _carried(self, carried: Weights) -> dict[Value, Any]:
        return {self._arguments.arrays[path]: x for path, x in carried.items()}

    def _name(self, weight: Value) -> str:
        part = self.found.program.parts[weight]
        return self._bundles[part.path].names[part.piece[1] if part.piece else 0]


class FoundKeying(Keying):
    """Each part draws from the very keys that the user's code derives for it."""

    def __init__(self, runner: SectionRunner, carried: Weights, counters: Sequence[str]) -> None:
        self._runner, self._fixed = runner, runner.fixed_arrays(carried)
        self._counters = {path: carried[path] for path in counters}
        self._tables = [
            [jnp.stack([carried[path] for path in (role if len(set(role)) > 1 else role[:1])]) for role in roles]
            for roles in map(runner.fixed_roles, range(len(runner.found.sections.stacks)))
        ]

    def for_microbatches(self, keys: jax.Array) -> Draws:
        return jax.lax.scan(lambda counts, key: self._runner.draws(key, counts, self._fixed), self._counters, keys)[1]

    def entry(self, keys: Draws) -> Given:
        return Given((keys.key, keys.counters), self._fixed)

    def layer(self, keys: Draws, stack: int, layer: jax.Array) -> Given:
        def own(tables: list[jax.Array]) -> list[jax.Array]:  # an index past the end takes the last
            return [jax.lax.dynamic_index_in_dim(table, layer, keepdims=False) for table in tables]

        return Given(own(keys.layer_keys[stack]), (layer, own(self._tables[stack])))

    def exit(self, keys: Draws) -> jax.Array:
        return keys.key


@dataclass(frozen=True)
class FoundStack:
    """One stack, in the form that the planner and the runtime take."""

    run: Callable[[Weights, Stream, Any, Given], Stream]
    layer_shapes: dict[str, jax.ShapeDtypeStruct]
    layers: int
    blocks: int  # the user's layers in one repeat; none in a bridge

    @classmethod
    def of(cls, found: Found, index: int, shapes: Mapping[str, Any], run: Callable[..., Stream]) -> "FoundStack":
        bundles, rolled = found.stack_bundles[index], found.sections.stacks[index].rolled
        assert rolled is not None
        held = {name: shapes[name] for bundle in bundles for name in bundle.names}
        of_layer = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in held.items()}
        return cls(run, of_layer, rolled.layers, blocks_in_a_repeat(bundles) if rolled.layers > 1 else 0)

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.layer_shapes)

    def layer(self, wrapped: Callable[[BlockFunction], BlockFunction]) -> Callable[..., tuple[Stream, list[Aux]]]:
        block = wrapped(lambda *arguments: (self.run(*arguments), Aux({}, {})))

        def run(*arguments: Any) -> tuple[Stream, list[Aux]]:
            stream, aux = block(*arguments)
            return stream, [aux]

        return run

    def new_state(self, weights: Weights, aux: Sequence[Aux]) -> Weights:
        return {}
