"""Runs a function of the user's arrays, such as `init` or the optimizer's update, on the step's bundles."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.model.bundles import Bundle
from spmdplan.model.objective import Objective
from spmdplan.model.tree import Weights
from spmdplan.passes.arrangement import Interleaving
from spmdplan.passes.flat import Value
from spmdplan.passes.lanes import BranchlessFlattener, LaneRunner, Pieces, Wanted, joined, pieces_of


def bundled_initial(written: Objective, bundles: Sequence[Bundle], key: jax.Array) -> tuple[Weights, Weights]:
    """The values of the user's `init`, with the layers that it makes alike made all at once."""
    run = BundledRun(lambda key: [own[path] for own in written.initial(key) for path in own], (key,), Interleaving())
    run.given[run.inputs[0]] = key
    values = dict(zip((*written.shapes, *written.carried), run.started(lambda x: x).results))
    return run.take(values, bundles), {path: run.single(values[path]) for path in written.carried}


class BundledRun:
    """A function of the user's arrays, traced, and then run on bundles."""

    def __init__(self, function: Callable[..., Any], shapes: tuple[Any, ...], order: Interleaving) -> None:
        jaxpr, flattener = jax.make_jaxpr(function)(*shapes), BranchlessFlattener()
        self.inputs = [Value(x.shape, x.dtype) for x in jax.tree.leaves(shapes)]
        self.results = flattener.flatten(jaxpr, self.inputs)
        self.given: dict[Wanted, Any] = {}
        self._nodes, self._order = flattener.nodes, order

    def give(self, values: Mapping[str, Value], held: Weights, bundles: Sequence[Bundle]) -> None:
        for bundle, wanted in self._wanted(values, bundles):
            pieces, arrangement = [held[name] for name in bundle.names], replace(bundle.arrangement, order=self._order)
            self.given[wanted] = pieces[0] if arrangement.is_plain else Pieces(pieces, arrangement)

    def started(self, whole: Callable[[jax.Array], jax.Array]) -> "BundledRun":
        self._runner = LaneRunner(self._nodes, self.given, self._order, whole)
        for node in self._nodes:
            if node.equation and node.equation.effects:
                self._runner.run(node)
        return self

    def take(self, values: Mapping[str, Value], bundles: Sequence[Bundle]) -> Weights:
        held = {}
        for bundle, wanted in self._wanted(values, bundles):
            made, dtype = self._runner.get(wanted), values[bundle.paths[0]].dtype
            pieces = pieces_of(made, replace(bundle.arrangement, order=self._order))
            for name, piece in zip(bundle.names, pieces, strict=True):
                piece = jnp.asarray(piece, dtype)
                held[name] = self._order.emptied(piece, bundle.layers) if bundle.layers else piece
        return held

    def single(self, value: Value) -> jax.Array:
        return jnp.asarray(joined(self._runner.get(value)), value.dtype)

    def _wanted(self, values: Mapping[str, Value], bundles: Sequence[Bundle]) -> Iterator[tuple[Bundle, Wanted]]:
        for bundle in bundles:
            lanes = tuple(values[path] for path in bundle.paths)
            yield bundle, lanes if bundle.is_looped else lanes[0]
