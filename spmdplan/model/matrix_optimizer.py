"""An optimizer that needs some weights' matrices whole, and says which, so that a layout can bring them together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.layout.matrices import Matrices
from spmdplan.model.tree import Weights

OfMatrix = Callable[[jax.Array], jax.Array]  # from one matrix to another of its shape, and from zeros to zeros
EachMatrix = Callable[[OfMatrix, Weights, Mapping[str, Matrices]], Weights]


def on_one_device(function: OfMatrix, arrays: Weights, matrices: Mapping[str, Matrices]) -> Weights:
    """Applies a function to each matrix of each array."""

    def apply(x: jax.Array, own: Matrices) -> jax.Array:
        last = range(-len(own.dimensions), 0)
        moved = jnp.moveaxis(x, own.dimensions, last)
        results = jax.lax.map(function, moved.reshape(-1, *own.sides(x.shape)))
        return jnp.moveaxis(results.reshape(moved.shape), last, own.dimensions)

    return {path: apply(x, matrices[path]) for path, x in arrays.items()}


@dataclass(frozen=True)
class MatrixOptimizer:
    """It has the `init` and `update` of the Optax transformation that `build` makes."""

    build: Callable[[EachMatrix], Any]
    matrices_in: Callable[[Any], dict[str, Matrices]]  # by path, from the tree that the optimizer sees
    matmuls: Callable[[int, int], list[tuple[int, int, int, int]]]  # for a matrix of these sides: count, m, n and k
    each_matrix: EachMatrix = on_one_device

    def init(self, params: Any) -> Any:
        return self.build(self.each_matrix).init(params)

    def update(self, updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return self.build(self.each_matrix).update(updates, state, params)

    def using(self, each_matrix: EachMatrix) -> "MatrixOptimizer":
        return replace(self, each_matrix=each_matrix)
