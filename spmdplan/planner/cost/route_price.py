"""What one parameter's route costs on a device. The exact price and the search's bounds both come from here."""

import math
from collections.abc import Iterator
from functools import cache

import jax.numpy as jnp

from spmdplan.layout.host_memory import slice_rows
from spmdplan.layout.route import Move, Route, Sum, When
from spmdplan.layout.rules import Spec, added_axes, axes_of, local_shape, ways
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost.collectives import Collective

SUM_BYTES = 4  # gradient sums are float32
ADDING_PASSES = 3


@cache
def itemsize_of(dtype: str) -> int:
    return jnp.dtype(dtype).itemsize


class RoutePrice:
    def __init__(self, path: str, route: Route, strategy: Strategy) -> None:
        self._path, self._route, self._sizes = path, route, strategy.sizes
        place = route.place
        shape, first = place.arranged_shape(strategy), place.first_own_dimension
        # For a stack, these count one layer.
        self._elements: dict[Spec, int] = {
            spec: math.prod(local_shape(shape, spec, self._sizes)[first:])
            for spec in {place.compute, place.held, place.stored}
        }
        self._stored_shape = local_shape(shape, place.stored, self._sizes)
        self._layers = self._stored_shape[0] if place.stacked else 1
        # A layer is fetched for its forward pass and again for its backward. All else runs both on one copy.
        self._fetches = 2 if place.stacked else 1

        held, compute_itemsize = self._elements[place.held], itemsize_of(place.compute_dtype)
        summed = self._elements[place.held if route.last_sum else place.stored] if place.trained else 0
        self.stored_elements = self._layers * self._elements[place.stored]
        self.master_bytes = self.stored_elements * itemsize_of(place.dtype)
        self.gradient_bytes = self._layers * summed * SUM_BYTES
        self.copy_bytes = self._layers * held * compute_itemsize if route.is_copied else 0

        # A gradient is read and written to its sum. To be added to an earlier one, the sum is read too.
        passes = 2 if strategy.is_one_pass else ADDING_PASSES
        is_direct = not place.stacked and all(own.when is When.STEP for own in route.sums)
        if route.adds_in_matmul or (is_direct and not route.unreplicated_axes):
            passes = 0  # With no slice to copy and no collective between, it is added to the sum as it is made.
        self.added_in_matmul_bytes = summed * SUM_BYTES * route.adds_in_matmul
        fetching = self._fetches * held * (itemsize_of(route.held_dtype) + compute_itemsize)
        if not (route.moves[-1].axes or place.is_scaled or route.held_dtype != place.compute_dtype):
            fetching = 0  # its matmul reads it where it lies
        self.handling_bytes = fetching + passes * summed * SUM_BYTES  # memory traffic for each use

    @property
    def first_use_bytes(self) -> int:
        """What the forward pass of one layer brings from the host."""
        route = self._route
        return self.master_bytes // self._layers if route.place.on_host and route.move(When.FIRST_USE) else 0

    @property
    def slice_elements(self) -> int:
        """Of the part of an offloaded weight that crosses to the device at once."""
        shape = self._stored_shape
        return slice_rows(shape) * math.prod(shape[1:])

    @property
    def fetched_bytes(self) -> int:
        """A layer is copied out of its stack, and a gather makes a copy. While one layer runs, the next is gathered."""
        place, fetch = self._route.place, self._route.moves[-1]
        copies = int(place.stacked) + int(bool(fetch.axes))
        return copies * self._elements[fetch.target] * itemsize_of(fetch.dtype)

    @property
    def gathered_alone_bytes(self) -> int:
        """The same where no other layer's gather is under way: the copy of a device's piece, and its gather."""
        fetch = self._route.moves[-1]
        pieces = self._elements[fetch.source] * self._route.place.stacked + self._elements[fetch.target] * bool(
            fetch.axes
        )
        return pieces * itemsize_of(fetch.dtype)

    @property
    def made_gradient_bytes(self) -> int:
        """Of one use's gradient, before any sum over devices."""
        return self._elements[self._route.place.compute] * SUM_BYTES * self._route.place.trained

    def gathers(self, *when: When, user: str = "the model") -> Iterator[Collective]:
        """For one use of the weight, or with `When.STEP` for the step. The one nearest to the model comes first."""
        for move in reversed(self._route.moves):
            if move.axes and move.when in when:
                size = self._sent_bytes(move, move.source, move.target)
                if move.when is When.USE:
                    count, why = self._fetches, f"gathers {self._path} for {user}"
                else:
                    count, why = 1, f"gathers the updated {self._path} (ZeRO)"
                yield Collective("all-gather", move.axes, move.dtype, size, count, why)

    def scalings(self, when: When) -> Iterator[Collective]:
        """The pieces of a layer agree on its largest entry."""
        place = self._route.place
        is_due = place.is_scaled and self._route.moves[0].when is when
        if is_due and (axes := axes_of(place.stored[place.first_own_dimension :])):
            size = SUM_BYTES * (self._layers if when is When.STEP else 1)
            yield Collective("all-reduce", axes, "float32", size, 1, f"finds the scale of {self._path}")

    def sums(self, when: When) -> Iterator[Collective]:
        for own in self._route.sums:
            if own.when is when:
                kind = "reduce-scatter" if own.is_scatter else "all-reduce"
                size = self._sent_bytes(own, own.target, own.source)
                yield Collective(kind, own.axes, own.dtype, size, 1, f"sums the gradient of {self._path}")

    def _sent_bytes(self, leg: Move | Sum, split: Spec, whole: Spec) -> int:
        """The pieces under the finer spec, put together with their padding."""
        layers = self._layers if leg.when is When.STEP else 1
        return layers * self._elements[split] * ways(added_axes(whole, split), self._sizes) * itemsize_of(leg.dtype)
