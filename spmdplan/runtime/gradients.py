"""Carries out the sums of each weight's route, from one replica's gradient to the whole batch's."""

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import Axes
from spmdplan.layout.route import Route, Sum, When
from spmdplan.layout.rules import Spec, padded_shape, ways
from spmdplan.model.tree import Weights
from spmdplan.runtime.own_pieces import put_together
from spmdplan.runtime.replicas import Replicas
from spmdplan.runtime.weights import values_of


class GradientSums:
    """Keeps a float32 total for each trained weight.

    Where a route's last sum waits for the end of the step, the total has a dimension for that sum's replicas. It comes
    first, or in a stack after the layers.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._replicas, self._mode, self._layout = replicas, replicas.mode, replicas.layout
        self._routes = {path: route for path, route in self._layout.routes.items() if route.place.trained}

    def zeros(self) -> Weights:
        sums = {}
        for path, route in self._routes.items():
            shape = list(route.place.arranged_shape(self._layout.strategy))
            if last := route.last_sum:
                shape.insert(route.place.first_own_dimension, ways(last.axes, self._mode.mesh.shape))
            sums[path] = self._mode.pin(jnp.zeros(shape, jnp.float32), self.spec(path))
        return sums

    def spec(self, path: str) -> Spec:
        """That of a weight's total."""
        route = self._routes[path]
        if last := route.last_sum:
            at = route.place.first_own_dimension
            return (*last.source[:at], last.axes, *last.source[at:])
        return route.place.stored

    def reduced(self, path: str, gradient: jax.Array, stack: Spec) -> jax.Array:
        """One use's gradient, as `[*stack, replicas, *weight]`, summed as far as it must be to join its total."""
        route = self._routes[path]
        gradient, replicas = put_together(self._mode, self._replicas.axes, values_of(gradient), route.place, stack)
        own = slice(route.place.first_own_dimension, None)

        def pinned(x: jax.Array, spec: Spec) -> jax.Array:
            return self._mode.pin(x, (*stack, replicas, *spec[own]) if replicas else (*stack, *spec[own]))

        gradient = pinned(gradient.astype(jnp.float32), route.place.compute)
        for leg in route.sums:
            gradient = pinned(gradient, leg.source)
            if leg.when is When.STEP:
                return gradient
            gradient = self._summed(gradient, leg, stack, replicas, own)
            replicas = tuple(axis for axis in replicas if axis not in leg.axes)
        # By way of the held spec, so that any sum that is left to the compiler is a scatter too.
        return pinned(pinned(gradient, route.place.held) if route.unreplicated_axes else gradient, route.place.stored)

    def add(self, sums: Weights, gradients: Weights) -> Weights:
        """Adds whole parameters' gradients, which have the replicas first."""
        added = dict(sums)
        for path, gradient in gradients.items():
            if route := self._routes.get(path):
                if route.place.stacked and self._replicas.axes:
                    gradient = values_of(gradient).swapaxes(0, 1)
                added[path] += self.reduced(path, gradient, route.place.held[: route.place.first_own_dimension])
        return added

    def finish(self, sums: Weights) -> Weights:
        """Runs the sums that wait for the end of the step."""

        def finished(x: jax.Array, route: Route) -> jax.Array:
            if last := route.last_sum:
                at = route.place.first_own_dimension
                x = self._summed(x, last, last.source[:at], last.axes, slice(at, None))
            return self._mode.pin(x, route.place.stored)

        return {path: finished(x, self._routes[path]) for path, x in sums.items()}

    def _summed(self, x: jax.Array, leg: Sum, stack: Spec, replicas: Axes, own: slice) -> jax.Array:
        """Adds up `[*stack, replicas, *weight]` over a leg's axes. The replicas' dimension goes with their last axis.

        A scatter is written out. The partitioner would write an all-reduce and a slice, which not all compilers join.
        """
        mode, at, before, after = self._mode, len(stack), leg.source[own], leg.target[own]
        left = tuple(axis for axis in replicas if axis not in leg.axes)

        def local(piece: jax.Array) -> list[jax.Array]:
            piece = piece.astype(leg.dtype)
            if leg.is_scatter:
                dimension = next(index for index, (old, new) in enumerate(zip(before, after)) if old != new)
                piece = jax.lax.psum_scatter(piece, leg.axes, scatter_dimension=at + 1 + dimension, tiled=True)
            else:
                piece = jax.lax.psum(piece, leg.axes)
            return [piece if left else piece.squeeze(at)]

        result = after if leg.is_scatter else before
        if left:
            spec, shape = (*stack, left, *result), (*x.shape[:at], ways(left, mode.mesh.shape), *x.shape[at + 1 :])
        else:
            spec, shape = (*stack, *result), (*x.shape[:at], *x.shape[at + 1 :])
        # Padded as a whole. Padding each piece of a dimension that is already split would leave zeros in its middle.
        given = (*stack, replicas, *before)
        x = mode.pad(x, given, padded_shape(x.shape, (*stack, replicas, *after), mode.mesh.shape))
        [total] = mode.per_device(local, [(x, given)], [spec])
        return mode.unpad(total, shape, spec).astype(jnp.float32)
