"""An objective whose parts were found in its trace, and whose weights are held in bundles."""

import copy
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import jax

from spmdplan.layout.axes import LAYERS
from spmdplan.layout.rules import Names
from spmdplan.model.bundles import Bundle
from spmdplan.model.found.bundled_run import bundled_initial
from spmdplan.model.found.finder import Traced, find
from spmdplan.model.found.optimizer import BundledOptimizer, StateShape
from spmdplan.model.found.program import BATCH, FIXED, RANDOM, REAL_BATCH, STATE, WEIGHTS, Arguments
from spmdplan.model.found.running import FoundKeying, FoundStack, SectionRunner
from spmdplan.model.keys import Given, Keying
from spmdplan.model.objective import Objective, SideResults
from spmdplan.model.parts import Stream
from spmdplan.model.tree import Weights, abstract_key
from spmdplan.passes.arrangement import Interleaving
from spmdplan.passes.flat import Unsure, Value


class FoundObjective(Objective):
    """It trains just what `written` does. Its weights go by the names in `bundles`.

    A model is Python, so a part of the batch has a trace of its own, and its parts are found anew in that.
    """

    is_found = True

    def __init__(self, written: Objective, cuts_fused: bool) -> None:
        vars(self).update(vars(written))
        self._written, self._cuts_fused, self._state = written, cuts_fused, StateShape(written)
        self._runners: dict[Hashable, tuple[SectionRunner, Any]] = {}
        self._is_one_part, self._outline = False, None
        found = self._runner(written.batch).found
        self._outline, self.entry_share, self.doubt = found.outline, found.entry_share, found.doubt

        self.had_constraints = found.program.had_constraints
        self._aux_shapes = written.recording(written.batch)[1][1].aux

        self.bundles = found.bundles
        self.shapes, self.names, trained = {}, {}, dict[str, bool]()
        for bundle in self.bundles:
            first = bundle.paths[0]
            for name, shape in zip(bundle.names, bundle.shapes):
                self.shapes[name] = jax.ShapeDtypeStruct(shape, written.shapes[first].dtype)
                trained[name] = first not in written.frozen
                if first in written.names:
                    self.names[name] = _held_names(bundle, written.names[first])
        self.trained = tuple(sorted(name for name in trained if trained[name]))
        self.frozen = tuple(name for name in trained if not trained[name])
        self._trained_at = {(jax.tree_util.DictKey(name),): name for name in self.trained}
        self.stacks = tuple(
            FoundStack.of(found, index, self.shapes, partial(self._layer, index))
            for index in range(len(found.stack_bundles))
        )
        self.stacked = tuple(path for stack in self.stacks for path in stack.paths)
        self._optimizer = BundledOptimizer(written, self._state, self.bundles)

    @property
    def written(self) -> Objective:
        return self._written

    def initial(self, key: jax.Array) -> tuple[Weights, Weights]:
        return bundled_initial(self._written, self.bundles, key)

    def tree(self, weights: Mapping[str, Any]) -> Any:
        return {name: weights.get(name, self.shapes[name]) for name in self.trained}

    def optimizer_in(self, order: Interleaving, whole: Callable[[jax.Array], jax.Array]) -> Any:
        return self._optimizer.transformation(order, whole)

    def optimizer_shapes(self, shapes: Mapping[str, Any]) -> Any:
        return self._optimizer.shapes(shapes)

    def stored_moment_names(self) -> list[tuple[str, ...]]:
        return self._optimizer.stored_names()

    def keying(self, carried: Weights, batch: Any) -> Keying:
        return FoundKeying(self._runner(batch), carried, self.counters) if self.stacks else Keying()

    def entry(self, weights: Weights, batch: Any, keys: Given) -> Stream:
        return self._runner(batch).entry(self._held_still(weights), batch, keys)

    def _layer(self, stack: int, weights: Weights, stream: Stream, batch: Any, keys: Given) -> Stream:
        return self._runner(batch).layer(stack, self._held_still(weights), stream, batch, keys)

    def exit(
        self, weights: Weights, carried: Weights, stream: Stream, batch: Any, keys: jax.Array
    ) -> tuple[Any, SideResults]:
        if self._is_one_part:
            return self.whole(weights, carried, batch, keys)
        runner, structure = self._traced(batch)
        loss, (aux, updated) = jax.tree.unflatten(
            structure, runner.exit(self._held_still(weights), carried, stream, batch, keys)
        )
        return loss, self._side_results(aux, updated)

    def whole(self, weights: Weights, carried: Weights, batch: Any, key: jax.Array) -> tuple[Any, SideResults]:
        return self._written.whole(self.given(weights), carried, batch, key)

    def exit_aux_shapes(self) -> Any:
        return self._aux_shapes

    def forget_traces(self) -> None:
        super().forget_traces()
        self._runners.clear()

    def as_one_part(self) -> Objective:
        other = copy.copy(self)
        other._is_one_part, other.stacks, other.stacked = True, (), ()
        return other

    def require_part(self, parts: int) -> None:
        """Raises `Unsure` unless the same blocks are found in one of that many parts of the batch."""
        self._runner(jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(x) // parts, *x.shape[1:]), x.dtype), self.batch))

    def _held_still(self, weights: Weights) -> Weights:
        return weights | {name: jax.lax.stop_gradient(weights[name]) for name in self.frozen if name in weights}

    def _runner(self, batch: Any) -> SectionRunner:
        return self._traced(batch)[0]

    def _traced(self, batch: Any) -> tuple[SectionRunner, Any]:
        """The parts for a batch of these shapes, and the structure of the loss's results."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
        key = tuple(x.shape for x in jax.tree.leaves(shapes))
        if key not in self._runners:
            jaxpr, results = self._written.recording(shapes)
            leaves, structure = jax.tree.flatten(results)
            loss, (aux, arrays) = jax.tree.unflatten(structure, range(len(leaves)))
            wanted, structure = jax.tree.flatten((loss, (aux, {path: arrays[path] for path in self.updated})))
            found = find(Traced(jaxpr, self._arguments(shapes), wanted), self._kind_of, self._cuts_fused)
            if self._outline not in (None, found.outline):
                raise Unsure("traced again, as it is for a part of the batch, the loss has other layers")
            updated = jax.tree.unflatten(structure, found.program.results)[1][1]
            if odd := [path for path in self.counters if updated[path].sources & ~(RANDOM | FIXED)]:
                raise Unsure(f"{odd[0]} depends on the data")
            self._runners[key] = SectionRunner(found, updated, self.counters), structure
        return self._runners[key]

    def _arguments(self, batch: Any) -> Arguments:
        def value(x: Any, sources: int) -> Value:
            return Value(x.shape, x.dtype, sources=sources)

        sources = dict.fromkeys(self.updated, STATE) | dict.fromkeys(self.counters, RANDOM)
        arrays = {path: value(x, WEIGHTS) for path, x in self._written.shapes.items()}
        arrays |= {path: value(x, sources.get(path, FIXED)) for path, x in self.carried.items()}
        leaves = [value(x, BATCH) for x in jax.tree.leaves(batch)]
        for leaf in leaves:
            leaf.sources |= REAL_BATCH if leaf.is_real else 0
        return Arguments(arrays, leaves, value(abstract_key(), RANDOM))

    def _kind_of(self, path: str) -> Hashable:
        x, is_trained = self._written.shapes[path], self._tree.leaves[path].is_trained
        return x.shape, x.dtype, is_trained, self._written.names.get(path), self._state.dtypes(path)


def _held_names(bundle: Bundle, names: Names) -> Names:
    at = bundle.arrangement.layer_dimension
    own = tuple(name for index, name in enumerate(names) if index != at)
    return (LAYERS, *own) if bundle.layers else own
