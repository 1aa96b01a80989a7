"""What is to be trained, in the one form that the planner traces and the runtime runs."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from spmdplan.errors import InputError
from spmdplan.layout.axes import LAYERS
from spmdplan.layout.rules import Names
from spmdplan.model.keys import row_keys
from spmdplan.model.loss import split_aux
from spmdplan.model.stages import Stages, loss_of_rows
from spmdplan.model.tree import ModelTree, abstract_key, is_key
from spmdplan.passes.jaxprs import passed_through

Weights = dict[str, jax.Array]  # by parameter path


class SideResults(NamedTuple):
    """What a loss gives besides its value."""

    aux: Any
    updated: Weights  # the new values of the carried arrays that it changes


class Objective:
    """A user's model, loss, optimizer and batch, with the model seen as a flat mapping from paths.

    Its floating-point arrays that the loss does not change are weights, and are placed by the layout. Those that
    are not `trained` are frozen. All else is `carried` from step to step, whole on every device.
    """

    def __init__(
        self,
        init: Callable[[jax.Array], Any],
        loss: Callable[[Any, Any, jax.Array], Any],
        optimizer: Any,
        batch: Any,
        stages: Stages | None,
        gradient_dtype: jax.typing.DTypeLike = jnp.float32,
    ) -> None:
        _check_arguments(init, loss, optimizer, stages)
        self.loss, self.optimizer, self.stages = loss, optimizer, stages
        self.gradient_dtype = jnp.dtype(gradient_dtype)  # in which gradients cross devices
        self.batch = _abstract_batch(batch)
        self.rows: int = jax.tree.leaves(self.batch)[0].shape[0]
        self._tree_of_model = form = ModelTree(init)
        self.trained = form.trained
        self.settings = form.settings
        changed = self._changed_paths() if stages is None else ()
        self.updated = tuple(path for path in changed if not form.leaves[path].is_trained)
        self.overwritten = tuple(path for path in changed if form.leaves[path].is_trained)  # which is not kept
        every = {path: leaf.shape for path, leaf in form.leaves.items()}
        self.carried = {p: x for p, x in every.items() if p in self.updated or not _is_real(x)}
        self.shapes = {path: x for path, x in every.items() if path not in self.carried}
        self.frozen = tuple(path for path in self.shapes if not form.leaves[path].is_trained)
        self.stacked = self._stacked_paths()
        self.layers = self.shapes[self.stacked[0]].shape[0] if self.stacked else 0
        self.names = {path: self._names(path) for path in self.shapes if form.leaves[path].annotation}
        if stages is not None:
            self._require_no_state(stages)

    def _changed_paths(self) -> tuple[str, ...]:
        paths = [
            path
            for path, leaf in self._tree_of_model.leaves.items()
            if self._tree_of_model.is_nnx or not leaf.is_trained
        ]
        return self._changed_by(lambda *given: self._run(*given, wanted=paths)[1].updated, paths, {})

    def _require_no_state(self, stages: Stages) -> None:
        def run(arrays: Weights, batch: Any, key: jax.Array) -> Weights:
            model, keys = self.params(arrays), row_keys(key, self.rows)
            stages.head(model, stages.block(stages.layers(model), stages.embed(model, batch, keys), batch, keys), batch)
            return self._tree_of_model.arrays(model)

        unfit = [path for path in self.frozen if self._tree_of_model.leaves[path].in_collection]
        _refuse_with_stages(unfit or self._changed_by(run, self.frozen, self.layer_shapes))

    def _changed_by(self, run: Callable[..., Weights], paths: Sequence[str], shapes: dict[str, Any]) -> tuple[str, ...]:
        """Traces `run(arrays, batch, key)`, which returns arrays by path, to see which it leaves as they were."""
        if not paths:
            return ()
        arrays = {path: leaf.shape for path, leaf in self._tree_of_model.leaves.items()} | shapes
        traced = jax.make_jaxpr(lambda *given: list(map(run(*given).get, paths)))(arrays, self.batch, abstract_key())
        given = sorted(arrays)
        return tuple(path for path, at in zip(paths, passed_through(traced), strict=True) if at != given.index(path))

    @property
    def layer_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {p: jax.ShapeDtypeStruct(self.shapes[p].shape[1:], self.shapes[p].dtype) for p in self.stacked}

    def _stacked_paths(self) -> tuple[str, ...]:
        if self.stages is None:
            return ()
        _refuse_with_stages(list(self.carried))
        path_of = {id(shape): path for path, shape in self.shapes.items()}
        found = [path_of.get(id(leaf)) for leaf in jax.tree.leaves(self.stages.layers(self.params({})))]
        paths = tuple(dict.fromkeys(path for path in found if path is not None))
        depths = {self.shapes[path].shape[:1] for path in paths}
        if None in found or len(depths) != 1 or depths == {()}:
            raise InputError("stages.layers must pick parameters that all have the layer as their first dimension")
        return paths

    def _names(self, path: str) -> Names:
        given, shape = self._tree_of_model.leaves[path].annotation, self.shapes[path].shape
        names = tuple(given) if isinstance(given, tuple | list | jax.sharding.PartitionSpec) else (given,)
        if path in self.stacked and len(names) == len(shape) - 1:  # named as one layer, and then stacked
            names = (LAYERS, *names)
        if len(names) != len(shape) or not all(isinstance(name, str | None) for name in names):
            raise InputError(
                f"parameter {path} of shape {shape} has the names {given}; give each dimension one name, or None. "
                "A dimension that Flax's vmap or scan adds is named by its transform_metadata or metadata_params"
            )
        return names

    def with_batch(self, leaves: Iterable[jax.ShapeDtypeStruct]) -> "Objective":
        other = copy.copy(self)
        other.batch = jax.tree.unflatten(jax.tree.structure(self.batch), leaves)
        other.rows = jax.tree.leaves(other.batch)[0].shape[0]
        return other

    def initial(self, key: jax.Array) -> tuple[Weights, Weights]:
        """The weights, and the carried arrays."""
        arrays = self._tree_of_model.initial(key)
        return {path: arrays[path] for path in self.shapes}, {path: arrays[path] for path in self.carried}

    def flat(self, tree: Any) -> Weights:
        return dict(zip(self.trained, jax.tree.leaves(tree), strict=True))

    def tree(self, weights: Mapping[str, Any]) -> Any:
        """The pytree that the optimizer sees. A parameter that is not given is left abstract."""
        return self._tree_of_model.trained_tree(weights)

    def params(self, arrays: Mapping[str, Any]) -> Any:
        """The kind of object that the user's `init` returned."""
        return self._tree_of_model.model(arrays)

    def owners(self, optimizer_state: Any, shapes: Mapping[str, Any]) -> list[str | None]:
        """For each leaf of an optimizer's state, the parameter whose moment it is, if it is one."""

        def owner(key_path: tuple[Any, ...], leaf: Any) -> str | None:
            paths = (self._tree_of_model.trained_at.get(key_path[start:]) for start in range(len(key_path) + 1))
            return next((path for path in paths if path and shapes[path].shape == leaf.shape), None)

        return [owner(*item) for item in jax.tree.leaves_with_path(optimizer_state)]

    # The parts of the loss, as functions of flat weights.

    def whole(self, weights: Weights, carried: Weights, batch: Any, key: jax.Array) -> tuple[Any, SideResults]:
        loss, (aux, updated) = self._run(self._held_still(weights) | carried, batch, key, wanted=self.updated)
        for path, x in updated.items():
            if np.shape(x) != (shape := self.carried[path].shape):
                raise InputError(f"the loss changes {path} from shape {shape} to {np.shape(x)}; it must keep it")
        try:
            aux = jax.tree.map(jnp.asarray, aux)
        except TypeError as error:
            raise InputError(f"the aux of (loss, aux) must hold only arrays and numbers: {error}") from None
        return loss, SideResults(aux, {path: jnp.asarray(x, self.carried[path].dtype) for path, x in updated.items()})

    def _run(self, arrays: Weights, batch: Any, key: jax.Array, *, wanted: Iterable[str]) -> tuple[Any, SideResults]:
        model = self.params(arrays)
        loss, aux = split_aux(self.loss(model, batch, key))
        returned, aux = self._tree_of_model.updates_in(aux)
        after = self._tree_of_model.arrays(model) | returned
        return loss, SideResults(aux, {path: after[path] for path in wanted})

    def staged(self, weights: Weights, carried: Weights, batch: Any, keys: jax.Array) -> tuple[Any, SideResults]:
        assert self.stages is not None
        return loss_of_rows(self.stages, self.params(self._held_still(weights)), batch, keys), SideResults(None, {})

    def embed(self, weights: Weights, batch: Any, keys: jax.Array) -> jax.Array:
        return self._part(lambda stages, model: stages.embed(model, batch, keys), weights)

    def block(self, weights: Weights, x: jax.Array, batch: Any, keys: jax.Array) -> jax.Array:
        y = self._part(lambda stages, model: stages.block(stages.layers(model), x, batch, keys), weights)
        if not isinstance(y, jax.Array) or (y.shape, y.dtype) != (x.shape, x.dtype):
            made = f"{y.dtype}{y.shape}" if isinstance(y, jax.Array) else f"a {type(y).__name__}"
            raise InputError(f"stages.block turns {x.dtype}{x.shape} into {made}; it must keep the shape and dtype")
        return y

    def head(self, weights: Weights, x: jax.Array, batch: Any) -> tuple[Any, SideResults]:
        loss, aux = split_aux(self._part(lambda stages, model: stages.head(model, x, batch), weights))
        if jax.tree.leaves(aux):
            raise InputError("stages.head returns (loss, aux), and the stages have no way to hand aux on; drop it")
        return loss, SideResults(None, {})

    def _part(self, part: Callable[[Stages, Any], Any], weights: Weights) -> Any:
        assert self.stages is not None
        try:
            return part(self.stages, self.params(self._held_still(weights)))
        except (TypeError, AttributeError, ValueError) as error:
            if "ShapeDtypeStruct" not in str(error):  # which stands in for each parameter that is out of its reach
                raise
            raise InputError("stages.embed and stages.head must not use the stack that stages.layers picks") from error

    def _held_still(self, weights: Weights) -> Weights:
        return weights | {path: jax.lax.stop_gradient(weights[path]) for path in self.frozen if path in weights}


def _is_real(shape: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(shape.dtype, jnp.floating)


def _refuse_with_stages(paths: Sequence[str]) -> None:
    if paths:
        raise InputError(
            f"{paths[0]} is state that is not trained, and `stages` can hold only frozen floating-point weights. "
            "Draw random numbers from the keys that each stage is given, or leave `stages` out"
        )


def _check_arguments(init: Any, loss: Any, optimizer: Any, stages: Any) -> None:
    if not callable(init) or isinstance(init, nnx.Module | linen.Module):
        raise InputError(f"init must be a function from a random key to the model, not a {type(init).__name__}")
    if not callable(loss):
        raise InputError(f"loss must be a function of (params, batch, key), not a {type(loss).__name__}")
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise InputError(f"optimizer must be an Optax transformation, such as optax.adamw(1e-3), not {optimizer!r}")
    if stages is not None and not isinstance(stages, Stages):
        raise InputError(f"stages must be a spmdplan.Stages, not {stages!r}; the number of stages is pp")
    if stages is not None and loss != stages.loss:
        raise InputError(
            "with `stages`, it is they that are trained, and anything else in `loss` would be lost; "
            "pass stages.loss as the loss, and put any other term in stages.head"
        )


def _abstract_batch(batch: Any) -> Any:
    leaves = {f"batch{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(batch)}
    rows = {np.shape(leaf)[:1] for leaf in leaves.values()}
    if len(rows) != 1 or rows & {(), (0,)}:
        shapes = ", ".join(f"{name} is {np.shape(leaf)}" for name, leaf in list(leaves.items())[:8]) or "it has none"
        raise InputError(f"the batch's arrays must all have its rows first; {shapes}")
    for name, leaf in leaves.items():
        is_array = isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
        if not is_array or getattr(leaf.dtype, "kind", "") in set("OSUMm"):
            raise InputError(f"the batch must hold NumPy or JAX arrays of numbers, and {name} is none")
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype if is_key(x) else jax.dtypes.canonicalize_dtype(x.dtype)), batch
    )
