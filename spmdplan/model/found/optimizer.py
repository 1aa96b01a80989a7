"""The user's optimizer, on weights that the step holds in bundles.

It is traced on the user's own tree, so it sees the paths, shapes and layers that it would see on one device.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import optax

from spmdplan.model.bundles import Bundle
from spmdplan.model.found.bundled_run import BundledRun
from spmdplan.model.objective import Objective, takes_extra_arguments
from spmdplan.model.tree import Weights
from spmdplan.passes.arrangement import Interleaving
from spmdplan.passes.flat import Value


class BundledState(NamedTuple):
    moments: list[Weights]  # each weight's first moment, its second, and so on, by the names of the held weights
    others: list[Any]  # as the optimizer has them


class StateShape:
    """The state of the user's optimizer, with each leaf known as a moment of a weight, or as something else."""

    def __init__(self, written: Objective) -> None:
        self.tree = written.optimizer_shapes(written.shapes)
        self.names = written.moment_names(self.tree)
        self.leaves = jax.tree.leaves(self.tree)
        self.moments: dict[str, list[int]] = {path: [] for path in written.shapes}  # places among the leaves
        self.others: list[int] = []
        for index, owner in enumerate(written.owners(self.tree, written.shapes)):
            (self.moments[owner] if owner else self.others).append(index)

    def dtypes(self, path: str) -> tuple[Any, ...]:
        return tuple(self.leaves[index].dtype for index in self.moments[path])


class BundledOptimizer:
    def __init__(self, written: Objective, state: StateShape, bundles: Sequence[Bundle]) -> None:
        self._written, self._state = written, state
        trained = set(written.trained)
        self._bundles = [bundle for bundle in bundles if bundle.paths[0] in trained]
        slots = max((len(state.moments[own.paths[0]]) for own in self._bundles), default=0)
        # For each slot of the moments: the bundles that have one, each with its leaves in the user's state.
        self._slots = [
            {
                bundle: {path: state.moments[path][slot] for path in bundle.paths}
                for bundle in self._bundles
                if slot < len(state.moments[bundle.paths[0]])
            }
            for slot in range(slots)
        ]

    def shapes(self, held: Mapping[str, Any]) -> BundledState:
        """Those of the state, for held weights of the given shapes."""
        return self._state_of(
            lambda name, at: jax.ShapeDtypeStruct(held[name].shape, self._state.leaves[at[0]].dtype),
            self._state.leaves.__getitem__,
        )

    def stored_names(self) -> list[tuple[str, ...]]:
        """For each leaf of the state, the names of the user's leaves that it holds."""
        names = self._state.names
        tree = self._state_of(lambda _, at: tuple(names[index] for index in at), lambda index: (names[index],))
        return jax.tree.leaves(tree, is_leaf=lambda node: type(node) is tuple)

    def _state_of(self, moment: Callable[[str, list[int]], Any], other: Callable[[int], Any]) -> BundledState:
        moments = [
            {name: moment(name, list(places.values())) for bundle, places in slot.items() for name in bundle.names}
            for slot in self._slots
        ]
        return BundledState(moments, list(map(other, self._state.others)))

    def transformation(self, order: Interleaving, whole: Callable[[jax.Array], jax.Array]) -> Any:
        """On stacks in that order. `whole` is as for `LaneRunner`."""
        written, shapes = self._written, self._written.tree({})

        def init(weights: Weights) -> BundledState:
            run = BundledRun(written.optimizer.init, (shapes,), order)
            run.give(self._by_path(run.inputs), weights, self._bundles)
            return self._taken(run.started(whole), run.results)

        def update(gradients: Weights, state: BundledState, weights: Weights, **more: Any) -> tuple[Weights, Any]:
            def value_fn(tree: Any) -> jax.Array:
                arrays = written.flat(tree)
                held = ((own, own.held(arrays)) for own in self._bundles)
                return more["value_fn"](
                    {k: order.applied(x) if b.layers else x for b, own in held for k, x in own.items()}
                )

            def users(gradients: Any, weights: Any, state: Any) -> Any:
                extra = {"value": more["value"], "grad": gradients, "value_fn": value_fn}
                extra = extra if takes_extra_arguments(written.optimizer) else {}
                updates, state = written.optimizer.update(gradients, state, weights, **extra)
                return list(written.flat(updates).values()), state

            run, count = BundledRun(users, (shapes, shapes, self._state.tree), order), len(written.trained)
            run.give(self._by_path(run.inputs), gradients, self._bundles)
            run.give(self._by_path(run.inputs[count:]), weights, self._bundles)
            for slot, moments in zip(self._slots, state.moments):
                run.give(_picked(slot, run.inputs[2 * count :]), moments, list(slot))
            run.given |= {run.inputs[2 * count + index]: x for index, x in zip(self._state.others, state.others)}
            run.started(whole)
            return run.take(self._by_path(run.results), self._bundles), self._taken(run, run.results[count:])

        return optax.GradientTransformationExtraArgs(init, update)

    def _by_path(self, values: Sequence[Value]) -> dict[str, Value]:
        return dict(zip(self._written.trained, values))

    def _taken(self, run: BundledRun, leaves: Sequence[Value]) -> BundledState:
        moments = [run.take(_picked(slot, leaves), list(slot)) for slot in self._slots]
        return BundledState(moments, [run.single(leaves[index]) for index in self._state.others])


def _picked(slot: Mapping[Bundle, Mapping[str, int]], leaves: Sequence[Value]) -> dict[str, Value]:
    return {path: leaves[index] for places in slot.values() for path, index in places.items()}
