"""What is to be trained, in the one form that the planner traces and the runtime runs."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from spmdplan.errors import InputError
from spmdplan.layout.rules import Names
from spmdplan.nn.loss import Weighted
from spmdplan.nn.staged import Stages

Weights = dict[str, jax.Array]  # by parameter path


def abstract_key() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key(0))


class Objective:
    """A user's model, loss, optimizer and batch, with the parameters seen as a flat mapping from paths."""

    def __init__(
        self,
        init: Callable[[jax.Array], Any],
        loss: Callable[[Any, Any, jax.Array], Any],
        optimizer: Any,
        batch: Any,
        stages: Stages | None,
    ) -> None:
        if stages is not None and loss != stages.loss:
            raise InputError(
                "with `stages`, it is they that are trained, and anything else in `loss` would be lost; "
                "pass stages.loss as the loss, and put any other term in stages.head"
            )
        self._init, self.loss, self.optimizer, self.stages = init, loss, optimizer, stages
        self.batch = _abstract_batch(batch)
        self.rows: int = jax.tree.leaves(self.batch)[0].shape[0]
        self._graph: nnx.GraphDef | None = None
        tree = jax.eval_shape(self._initial_tree, abstract_key())
        leaves, self._structure = jax.tree.flatten_with_path(tree)
        self._key_paths = {key_path: _path(key_path, self._graph is not None) for key_path, _ in leaves}
        self.shapes: dict[str, jax.ShapeDtypeStruct] = {
            self._key_paths[key_path]: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for key_path, leaf in leaves
        }
        _check_parameters(self.shapes, len(leaves))
        self.names: dict[str, Names] = _declared_names(tree, self.shapes) if self._graph else {}
        self.stacked = self._stacked_paths()
        self.layers = self.shapes[self.stacked[0]].shape[0] if self.stacked else 0

    def _initial_tree(self, key: jax.Array) -> Any:
        params = self._init(key)
        if isinstance(params, Mapping) and "params" in params and "batch_stats" in params:
            raise InputError("batch_stats is state that is not trained, and only parameters are supported")
        if not isinstance(params, nnx.Module):
            return params
        # Splitting, unlike flattening, keeps a parameter that two modules share as one.
        self._graph, state, *others = nnx.split(params, nnx.Param, ...)
        if untrained := [".".join(map(str, path)) for path, _ in nnx.to_flat_state(others[0])]:
            raise InputError(f"{untrained[0]} is state that is not an nnx.Param, and only those are supported")
        return state

    def _stacked_paths(self) -> tuple[str, ...]:
        if self.stages is None:
            return ()
        path_of = {id(shape): path for path, shape in self.shapes.items()}
        found = [path_of.get(id(leaf)) for leaf in jax.tree.leaves(self.stages.layers(self.params({})))]
        paths = tuple(dict.fromkeys(path for path in found if path is not None))
        depths = {self.shapes[path].shape[:1] for path in paths}
        if None in found or len(depths) != 1 or depths == {()}:
            raise InputError("stages.layers must pick parameters that all have the layer as their first dimension")
        return paths

    def with_batch(self, leaves: Iterable[jax.ShapeDtypeStruct]) -> "Objective":
        other = copy.copy(self)
        other.batch = jax.tree.unflatten(jax.tree.structure(self.batch), leaves)
        other.rows = jax.tree.leaves(other.batch)[0].shape[0]
        return other

    def initial(self, key: jax.Array) -> Weights:
        return self.flat(self._initial_tree(key))

    def flat(self, tree: Any) -> Weights:
        return dict(zip(self.shapes, jax.tree.leaves(tree), strict=True))

    def tree(self, weights: Mapping[str, Any]) -> Any:
        """The pytree that the optimizer sees. A parameter that is not given is left abstract."""
        return jax.tree.unflatten(self._structure, [weights.get(path, shape) for path, shape in self.shapes.items()])

    def params(self, weights: Mapping[str, Any]) -> Any:
        """The kind of object that the user's `init` returned."""
        tree = self.tree(weights)
        return tree if self._graph is None else nnx.merge(self._graph, tree)

    def owners(self, optimizer_state: Any, shapes: Mapping[str, Any]) -> list[str | None]:
        """For each leaf of an optimizer's state, the parameter whose moment it is, if it is one."""

        def owner(key_path: tuple[Any, ...], leaf: Any) -> str | None:
            paths = (self._key_paths.get(key_path[start:]) for start in range(len(key_path) + 1))
            return next((path for path in paths if path and shapes[path].shape == leaf.shape), None)

        return [owner(*item) for item in jax.tree.leaves_with_path(optimizer_state)]

    # The parts of the loss, as functions of flat weights.

    def whole(self, weights: Weights, batch: Any, key: jax.Array) -> Any:
        return self.loss(self.params(weights), batch, key)

    def staged(self, weights: Weights, batch: Any, keys: jax.Array) -> Any:
        assert self.stages is not None
        return self.stages.loss_of_rows(self.params(weights), batch, keys)

    def embed(self, weights: Weights, batch: Any, keys: jax.Array) -> jax.Array:
        assert self.stages is not None
        return self.stages.embed(self.params(weights), batch, keys)

    def block(self, weights: Weights, x: jax.Array, batch: Any, keys: jax.Array) -> jax.Array:
        assert self.stages is not None
        y = self.stages.block(self.stages.layers(self.params(weights)), x, batch, keys)
        if (y.shape, y.dtype) != (x.shape, x.dtype):
            raise InputError(f"stages.block turns {x.dtype}{x.shape} into {y.dtype}{y.shape}; it must keep both")
        return y

    def head(self, weights: Weights, x: jax.Array, batch: Any) -> Any:
        assert self.stages is not None
        return self.stages.head(self.params(weights), x, batch)


def as_weighted(result: Any, mean_weight: float = 1) -> Weighted:
    """Any form of a loss as a float32 sum and weight. A mean is given `mean_weight`."""
    if isinstance(result, tuple) and not isinstance(result, Weighted):
        result = result[0]  # (loss, aux)
    total, weight = (
        result if isinstance(result, Weighted) else (jnp.asarray(result, jnp.float32) * mean_weight, mean_weight)
    )
    if np.shape(total) or np.shape(weight):
        raise InputError(f"the loss has shape {np.shape(total) or np.shape(weight)}; return a scalar mean or Weighted")
    return Weighted(jnp.asarray(total, jnp.float32), jax.lax.stop_gradient(jnp.asarray(weight, jnp.float32)))


def _abstract_batch(batch: Any) -> Any:
    leaves = jax.tree.leaves(batch)
    rows = {np.shape(leaf)[:1] for leaf in leaves}
    if len(rows) != 1 or rows & {(), (0,)}:
        shapes = ", ".join(str(np.shape(leaf)) for leaf in leaves) or "none"
        raise InputError(f"the batch's arrays must all have its rows first; their shapes are {shapes}")
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), batch)


def _path(key_path: tuple[Any, ...], in_variable: bool) -> str:
    return jax.tree_util.keystr(key_path[:-1] if in_variable else key_path, simple=True, separator=".") or "params"


def _check_parameters(shapes: Mapping[str, jax.ShapeDtypeStruct], leaves: int) -> None:
    if not shapes or len(shapes) != leaves:
        raise InputError("init must return at least one parameter, and no two with the same dotted path")
    for path, shape in shapes.items():
        if not jnp.issubdtype(shape.dtype, jnp.floating):
            raise InputError(f"parameter {path} is {shape.dtype}, and only floating-point ones can be trained")


def _declared_names(state: Any, shapes: Mapping[str, Any]) -> dict[str, Names]:
    variables = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    names = {}
    for (path, shape), variable in zip(shapes.items(), variables, strict=True):
        if declared := variable.get_metadata().get("out_sharding"):
            if len(declared) != shape.ndim or not all(isinstance(name, str | None) for name in declared):
                raise InputError(f"parameter {path} of shape {shape.shape} has the names {declared}; give one each")
            names[path] = tuple(declared)
    return names
