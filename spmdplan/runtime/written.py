"""Moves weights, and moments of them, between the form in which they are stored and the user's own arrays."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import jax

from spmdplan.layout.layout import Layout
from spmdplan.layout.mesh import sharding
from spmdplan.model.bundles import Bundle
from spmdplan.model.objective import Objective
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Sharded
from spmdplan.runtime.state import StateLayout


class WrittenForm:
    """It converts one bundle at a time, so that neither direction needs much room beyond the state's own."""

    def __init__(self, objective: Objective, layout: Layout, mode: Sharded, state_layout: StateLayout) -> None:
        self._mode, self._state_layout = mode, state_layout
        self._specs = {
            bundle: bundle.written_spec(layout.places[bundle.names[0]].stored, layout.strategy.sizes)
            for bundle in objective.bundles
        }
        # The user's shapes, each with a sharding that divides it.
        self.arrays = {
            path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mode.mesh, spec))
            for bundle, spec in self._specs.items()
            for path, x in ((path, objective.written.shapes[path]) for path in bundle.paths)
        }
        self._jitted = cache(self._jit)

    def is_as_stored(self, bundle: Bundle) -> bool:
        layout, name = self._state_layout, bundle.names[0]
        return bundle.is_plain and not layout.is_rearranged(name) and not layout.is_offloaded(name)

    def from_stored(self, bundle: Bundle, stored: Weights) -> Weights:
        """By the user's paths, from the arrays by the bundle's names."""
        return self._jitted(bundle)[0](stored)

    def to_stored(self, bundle: Bundle, arrays: Weights) -> Weights:
        """The result is new, and shares no memory with what is given."""
        return jax.block_until_ready(self._jitted(bundle)[1](arrays))

    def given(self, bundle: Bundle, stored: Weights) -> Weights:
        """`from_stored`, for use inside a jit."""
        held = {
            name: self._across_stages(bundle, self._state_layout.to_model(name, stored[name])) for name in bundle.names
        }
        return bundle.given(held)

    def _stored(self, bundle: Bundle, arrays: Mapping[str, Any]) -> Weights:
        held = bundle.held(arrays).items()
        return {name: self._state_layout.from_model(name, self._across_stages(bundle, x)) for name, x in held}

    def _across_stages(self, bundle: Bundle, stack: jax.Array) -> jax.Array:
        """A layer's own array lies on all the stages. The stack is split so first, or each would be gathered whole."""
        return self._mode.pin(stack, ((), *self._specs[bundle])) if bundle.is_looped else stack

    def _jit(self, bundle: Bundle) -> tuple[Callable[[Weights], Weights], Callable[[Weights], Weights]]:
        written = {path: self.arrays[path].sharding for path in bundle.paths}
        stored = {name: self._state_layout.sharding_of(name) for name in bundle.names}
        return (
            jax.jit(partial(self.given, bundle), out_shardings=written),
            jax.jit(partial(self._stored, bundle), out_shardings=stored),
        )
