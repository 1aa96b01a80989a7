"""What the planner needs to know of an optimizer: its state, its matmuls, and whether layers may be reordered."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from spmdplan.graph.flatten import flatten, tensor_of
from spmdplan.graph.ops import Op
from spmdplan.layout.matrices import Matrices
from spmdplan.model.matrix_optimizer import MatrixOptimizer
from spmdplan.model.objective import Objective, takes_extra_arguments
from spmdplan.passes.arrangement import Interleaving
from spmdplan.passes.streaming import Streamed


@dataclass(frozen=True)
class OptimizerState:
    bytes_per_element: Mapping[str, int]  # of the moments of each parameter
    other_bytes: int  # whole on every device


def optimizer_state(objective: Objective) -> OptimizerState:
    state = objective.optimizer_shapes(objective.shapes)
    moments: Counter[str] = Counter()
    other = 0
    for leaf, owner in zip(map(tensor_of, jax.tree.leaves(state)), objective.owners(state, objective.shapes)):
        if owner is None:
            other += math.prod(leaf.shape) * leaf.itemsize
        else:
            moments[owner] += leaf.itemsize
    return OptimizerState(moments, other)


def works_in_slices(objective: Objective) -> bool:
    """Whether an offloaded update never needs a whole weight or moment on the device, as a norm of one would.

    No optimizer of a config does. What Muon makes whole takes the place of the gradient.
    """
    if objective.is_family:
        return True
    optimizer = objective.optimizer_in(Interleaving(1, 1), lambda x: x)
    params, state = objective.tree(objective.shapes), objective.optimizer_shapes(objective.shapes)

    def update(params: Any, state: Any, gradients: Any) -> Any:
        more = {"value": jnp.float32(0), "grad": gradients, "value_fn": optax.tree.sum}
        updates, state = optimizer.update(gradients, state, params, **more if takes_extra_arguments(optimizer) else {})
        return optax.apply_updates(params, updates), state

    paths = [*objective.trained, *objective.owners(state, objective.shapes)]
    far = {at: path for at, path in enumerate(paths) if path and objective.shapes[path].shape}
    return not Streamed(jax.make_jaxpr(update)(params, state, params), far).makes_whole


@dataclass(frozen=True)
class MatrixWork:
    """What the optimizer does with each of a weight's matrices."""

    matrices: Matrices
    count: int
    sides: tuple[int, int]
    matmuls: list[tuple[int, int, int, int]]  # count, m, n and k


def matrix_work(objective: Objective) -> dict[str, MatrixWork]:
    """By path. It is empty for an optimizer that does not declare any, which is taken to work entry by entry."""
    optimizer, work = objective.optimizer, {}
    if isinstance(optimizer, MatrixOptimizer):
        for path, own in optimizer.matrices_in(objective.tree({})).items():
            shape = objective.shapes[path].shape
            work[path] = MatrixWork(own, own.count(shape), own.sides(shape), optimizer.matmuls(*own.sides(shape)))
    return work


def treats_layers_alike(objective: Objective) -> bool:
    """Whether the update is the same on a stack that is reordered and has empty places, as interleaving's is.

    A mean over the stack, or a rate for each layer, makes the traces at two depths differ or fail.
    Layers that the user has not stacked are apart in the optimizer's eyes, in whatever order the step holds them.
    """
    if objective.is_family:  # as each of a config's optimizers does
        return True
    if isinstance(objective.optimizer, MatrixOptimizer):  # which takes one matrix at a time
        return True
    if all(bundle.arrangement.layers is None for bundle in objective.bundles):
        return True
    try:
        shallow, deep = (_update_at(objective, extra) for extra in (1, 2))
    except (TypeError, ValueError):
        return False

    def outline(ops: list[Op]) -> list[Any]:
        return [(op.primitive, [tensor.value for tensor in op.inputs]) for op in ops]

    by_index = any(op.positional or op.whole or not op.understood for op in shallow)
    return outline(shallow) == outline(deep) and not by_index


def _update_at(objective: Objective, more_layers: int) -> list[Op]:
    deeper = {}
    for bundle in objective.bundles:
        x, at = objective.written.shapes[bundle.paths[0]], bundle.arrangement.layer_dimension
        if at is not None:
            shape = (*x.shape[:at], x.shape[at] + more_layers, *x.shape[at + 1 :])
            deeper[bundle.paths[0]] = jax.ShapeDtypeStruct(shape, x.dtype)
    params = objective.written.tree(deeper)
    arguments = params, jax.eval_shape(objective.optimizer.init, params), params
    ops: list[Op] = []
    flatten(
        jax.make_jaxpr(objective.optimizer.update)(*arguments), list(map(tensor_of, jax.tree.leaves(arguments))), ops
    )
    return ops
