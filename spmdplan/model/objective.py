"""What is to be trained, in the one form that the planner traces and the runtime runs."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from spmdplan.errors import InputError
from spmdplan.layout.axes import LAYERS
from spmdplan.layout.rules import Names
from spmdplan.model.arguments import abstract_batch, checked_parts, plannable_init
from spmdplan.model.bundles import Bundle
from spmdplan.model.keys import Keying, RowKeying, row_keys
from spmdplan.model.loss import as_weighted, split_aux
from spmdplan.model.parts import Aux, Context, ModelParts, Stream, all_aux, described
from spmdplan.model.stacks import HeldStack, find_stacks
from spmdplan.model.stages import Stages
from spmdplan.model.tree import ModelTree, Weights, abstract_key
from spmdplan.ops.modes import Recording, use_mode
from spmdplan.passes.arrangement import Arrangement, Interleaving
from spmdplan.passes.jaxprs import Jaxpr, passed_through


class SideResults(NamedTuple):
    """What a loss gives besides its value."""

    aux: Any
    updated: Weights  # the new values of the state that it changes


class Objective:
    """A user's model, loss, optimizer and batch, with the model seen as a flat mapping from paths to arrays.

    Floating-point arrays that the loss does not change are weights, and the layout places them. A weight is either
    `trained` or `frozen`, and a block's state is among the frozen. All other arrays are `carried` from step to step,
    whole on every device.
    """

    is_found = False  # whether its parts and weights come from its trace, as in `found/`
    is_family = False  # whether it is a config's, whose optimizers are known, so that no trace need examine them
    doubt: str | None = None  # why no blocks were found, if they were looked for

    def __init__(
        self,
        init: Callable[[jax.Array], Any],
        loss: Callable[[Any, Any, jax.Array], Any],
        optimizer: Any,
        batch: Any,
        stages: Stages | ModelParts | None,
        gradient_dtype: jax.typing.DTypeLike = jnp.float32,
    ) -> None:
        self._parts, self.optimizer = checked_parts(init, loss, optimizer, stages), optimizer
        self.is_staged = bool(self._parts.stacks)  # if so, each row has a key, and nothing is carried
        self.gradient_dtype = jnp.dtype(gradient_dtype)  # in which gradients cross devices
        self.batch = abstract_batch(batch)
        self.rows: int = jax.tree.leaves(self.batch)[0].shape[0]

        self._tree = tree = ModelTree(plannable_init(init))
        self.trained, self.settings, self._trained_at = tree.trained, tree.settings, tree.trained_at
        self._recordings: dict[Hashable, tuple[Jaxpr, Any]] = {}
        changed = () if self.is_staged else self._changed_by_the_loss()
        self.updated = tuple(path for path in changed if not tree.leaves[path].is_trained)
        self.overwritten = tuple(path for path in changed if tree.leaves[path].is_trained)  # such writes are lost
        self.counters = tuple(path for path in self.updated if tree.leaves[path].is_rng)  # these count random draws
        every = {path: leaf.shape for path, leaf in tree.leaves.items()}
        self.carried = {path: x for path, x in every.items() if path in self.updated or not _is_real(x)}
        self.shapes = {path: x for path, x in every.items() if path not in self.carried}
        self.frozen = tuple(path for path in self.shapes if not tree.leaves[path].is_trained)

        if self.is_staged:
            _refuse_with_stages(list(self.carried))
        self.stacks: tuple[HeldStack, ...] = find_stacks(self._parts.stacks, tree)
        self.stacked = tuple(path for stack in self.stacks for path in stack.paths)
        self.bundles = tuple(
            Bundle((path,), Arrangement(x.shape, 0 if path in self.stacked else None))
            for path, x in self.shapes.items()
        )
        annotated = {path: self._names(path) for path in self.shapes if tree.leaves[path].annotation}
        self.names = {path: names for path, names in annotated.items() if names is not None}
        self.misnamed = tuple(path for path in annotated if path not in self.names)
        self.block_state = self._changed_by_updates()
        if self.is_staged:
            self._refuse_state_that_would_be_lost()

    # The model in its own form.

    @property
    def written(self) -> "Objective":
        """The objective whose weights are the user's own arrays."""
        return self

    def held(self, arrays: Mapping[str, Any]) -> Weights:
        """This objective's weights, from the user's."""
        return {name: x for bundle in self.bundles for name, x in bundle.held(arrays).items()}

    def given(self, weights: Mapping[str, Any]) -> Weights:
        """The user's arrays, from any of this objective's weights."""
        return {path: x for own in self.bundles if own.names[0] in weights for path, x in own.given(weights).items()}

    def arrays_of(self, params: Any) -> dict[str, Any]:
        """The user's weights and carried arrays, from something like what `init` returns."""
        return self._tree.given_arrays(params)

    def initial(self, key: jax.Array) -> tuple[Weights, Weights]:
        """The weights and the carried arrays."""
        arrays = self._tree.initial(key)
        return {path: arrays[path] for path in self.shapes}, {path: arrays[path] for path in self.carried}

    def flat(self, tree: Any) -> Weights:
        return dict(zip(self.trained, jax.tree.leaves(tree), strict=True))

    def tree(self, weights: Mapping[str, Any]) -> Any:
        """The pytree that the optimizer sees. A parameter that is not given is left abstract."""
        return self._tree.trained_tree(weights)

    def params(self, arrays: Mapping[str, Any], others: Any = None) -> Any:
        """The kind of object that the user's `init` returned, from the user's arrays."""
        return self._tree.model(arrays, others)

    # The optimizer.

    def optimizer_in(self, order: Interleaving, whole: Callable[[jax.Array], jax.Array]) -> Any:
        """The optimizer for `tree`, whose stacks are in that order. `whole` puts a small array on every device."""
        return self.optimizer

    def optimizer_shapes(self, shapes: Mapping[str, Any]) -> Any:
        """Those of its state, for weights of the given shapes."""
        try:
            return jax.eval_shape(self.optimizer.init, self.tree(shapes))
        except (TypeError, ValueError) as error:
            seen = ", ".join(self.trained[:3])
            raise InputError(f"the optimizer cannot start on the trained arrays ({seen} and so on): {error}") from error

    def moment_names(self, state: Any) -> list[str]:
        """A moment is named after its parameter, without the key under which Flax holds a variable's array."""
        names = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(state))
        return [
            name.removesuffix(".value") if name.endswith(f"{path}.value") else name
            for name, path in zip(names, self.owners(state, self.shapes))
        ]

    def stored_moment_names(self) -> list[tuple[str, ...]]:
        """For each leaf of the optimizer's state, the names of the leaves of the user's optimizer that it holds."""
        return [(name,) for name in self.moment_names(self.optimizer_shapes(self.shapes))]

    def owners(self, optimizer_state: Any, shapes: Mapping[str, Any]) -> list[str | None]:
        """For each leaf of an optimizer's state, the parameter whose moment it is, if it is one."""

        def owner(key_path: tuple[Any, ...], leaf: Any) -> str | None:
            paths = (self._trained_at.get(key_path[start:]) for start in range(len(key_path) + 1))
            return next((path for path in paths if path and shapes[path].shape == leaf.shape), None)

        return [owner(*item) for item in jax.tree.leaves_with_path(optimizer_state)]

    # The parts of the loss, as functions of flat weights. Each stack has its own in `stacks`.

    def entry(self, weights: Weights, batch: Any, keys: Any) -> Stream:
        assert self._parts.entry is not None
        stream = self._parts.entry(self.params(self._all_weights(weights)), Context(batch, keys))
        for path, x in jax.tree.leaves_with_path(stream) or [((), stream)]:
            if not (isinstance(x, jax.Array) and x.ndim and _is_real(x)):
                raise InputError(
                    "stages.embed must return one floating-point array, or a pytree of them, with the batch's rows "
                    f"first; stream{jax.tree_util.keystr(path)} is {described(x)}. Integers belong in the batch"
                )
        leaves, rows = jax.tree.leaves(stream), len(jax.tree.leaves(batch)[0])
        if len(leaves) > 1 and (shapes := [x.shape for x in leaves if len(x) % rows]):
            raise InputError(
                f"the stream holds an array of shape {shapes[0]}, which does not have the batch's {rows} rows first; "
                "broadcast it along the rows"
            )
        return stream

    def exit(
        self, weights: Weights, carried: Weights, stream: Stream, batch: Any, keys: jax.Array
    ) -> tuple[Any, SideResults]:
        arrays, context = self._all_weights(weights) | carried, Context(batch, keys)
        if self.is_staged:
            loss, aux = split_aux(self._parts.exit(self.params(arrays), stream, context))
            return loss, SideResults(_as_arrays(aux), {})
        loss, (aux, updated) = self._run_with_state(arrays, context, self.updated)
        return loss, self._side_results(aux, updated)

    def _side_results(self, aux: Any, updated: Weights) -> SideResults:
        for path, x in updated.items():
            if np.shape(x) != (shape := self.carried[path].shape):
                raise InputError(f"the loss changes {path} from shape {shape} to {np.shape(x)}; it must keep it")
        updated = {path: jnp.asarray(x, self.carried[path].dtype) for path, x in updated.items()}
        return SideResults(_as_arrays(aux), updated)

    def _all_weights(self, weights: Weights) -> Weights:
        """The step gives an end only the weights that it reads. It may still cast the others, so those are zeros."""
        unread = {path: jnp.zeros(x.shape, x.dtype) for path, x in self.shapes.items() if path not in weights}
        return self._tree.held_still(weights) | unread

    def new_block_state(self, weights: Weights, block_aux: Sequence[Sequence[Aux]]) -> Weights:
        states = (stack.new_state(weights, aux) for stack, aux in zip(self.stacks, block_aux))
        return {path: x for state in states for path, x in state.items()}

    def whole(self, weights: Weights, carried: Weights, batch: Any, key: jax.Array) -> tuple[Any, SideResults]:
        """All the parts in one plain function: the reference for the step."""
        if not self.is_staged:
            return self.exit(weights, carried, None, batch, key)
        context = Context(batch, row_keys(key, len(jax.tree.leaves(batch)[0])))
        loss, exit_aux, block_aux = self._parts.run(self.params(self._tree.held_still(weights)), context)
        return loss, SideResults(all_aux(_as_arrays(exit_aux), block_aux), self.new_block_state(weights, block_aux))

    def exit_aux_shapes(self) -> Any:
        """Those of the exit's aux on the whole batch."""

        def aux(weights: Weights, carried: Weights, batch: Any, key: jax.Array) -> Any:
            keys = self.keys(key)
            stream = self.entry(weights, batch, keys) if self.stacks else None  # no block changes its shapes
            return self.exit(weights, carried, stream, batch, keys)[1].aux

        return jax.eval_shape(aux, *self._abstract_arguments)

    def keys(self, key: jax.Array) -> jax.Array:
        """What the parts take as their keys, for the whole batch."""
        return row_keys(key, self.rows) if self.is_staged else key

    def keying(self, carried: Weights, batch: Any) -> Keying:
        """`batch` has the shapes of the part of the batch on which the model will be called."""
        return RowKeying([stack.layers for stack in self.stacks]) if self.stacks else Keying()

    @property
    def _abstract_arguments(self) -> tuple[Any, ...]:
        return self.shapes, self.carried, self.batch, abstract_key()

    # Other objectives that train the same model.

    def with_batch(self, leaves: Iterable[jax.ShapeDtypeStruct]) -> "Objective":
        other = copy.copy(self)
        other.batch = jax.tree.unflatten(jax.tree.structure(self.batch), leaves)
        other.rows = jax.tree.leaves(other.batch)[0].shape[0]
        return other

    def as_one_part(self) -> "Objective":
        """A staged model as only an exit, which loops over its layers in Python. No block may have aux or state."""
        other, parts = copy.copy(self), self._parts
        other._parts = ModelParts(exit=lambda params, stream, context: parts.run(params, context, eager=True)[:2])
        other.stacks, other.stacked = (), ()
        return other

    # What is found out about the model, once.

    def _run_with_state(self, arrays: Weights, context: Context, wanted: Iterable[str]) -> tuple[Any, SideResults]:
        """The loss of a model with no stages, and the `wanted` arrays as that loss leaves or returns them."""
        model = self.params(arrays)
        loss, aux = split_aux(self._parts.exit(model, None, context))
        returned, aux = self._tree.updates_in(aux)
        after = self._tree.arrays(model) | returned
        return loss, SideResults(aux, {path: after[path] for path in wanted})

    def _changed_by_the_loss(self) -> tuple[str, ...]:
        if not (paths := self._changeable):
            return ()
        try:
            jaxpr = self.recording(self.batch)[0]
        except NotImplementedError:  # a fused operation under the model's own vmap or grad cannot be recorded
            jaxpr = self._trace(self.batch)[0]
        origins = dict(zip(sorted(paths), passed_through(jaxpr)[-len(paths) :]))
        places = {path: at for at, path in enumerate(sorted(self._tree.leaves))}
        return tuple(path for path in paths if origins[path] != places[path])

    @property
    def _changeable(self) -> list[str]:
        return [path for path, leaf in self._tree.leaves.items() if self._tree.is_nnx or not leaf.is_trained]

    def recording(self, batch: Any) -> tuple[Jaxpr, Any]:
        """The jaxpr of a loss with no stages, from all the model's arrays, a batch and a key, and its results' shapes.

        Those are the loss and `SideResults`, with every array that it might change.
        """
        if (key := tuple(x.shape for x in jax.tree.leaves(batch))) not in self._recordings:
            with use_mode(Recording()):
                self._recordings[key] = self._trace(batch)
        return self._recordings[key]

    def forget_traces(self) -> None:
        """A trace holds what the loss read from around it, and JAX's settings. So each program must make its own."""
        self._recordings.clear()

    def _trace(self, batch: Any) -> tuple[Jaxpr, Any]:
        def run(arrays: Weights, batch: Any, key: jax.Array) -> tuple[Any, SideResults]:
            loss, (aux, updated) = self._run_with_state(arrays, Context(batch, key), self._changeable)
            as_weighted(loss)  # which refuses a loss of the wrong form
            return loss, SideResults(_as_arrays(aux), updated)

        arrays = {path: leaf.shape for path, leaf in self._tree.leaves.items()}
        return jax.make_jaxpr(run, return_shape=True)(arrays, batch, abstract_key())

    def _changed_by_updates(self) -> tuple[str, ...]:
        """The paths that the blocks' `update` changes."""
        if not any(block.update for stack in self._parts.stacks for block in stack.pattern):
            return ()
        return tuple(jax.eval_shape(lambda *given: self.whole(*given)[1].updated, *self._abstract_arguments))

    def _refuse_state_that_would_be_lost(self) -> None:
        """In a staged model, only a block's `update` may change state."""

        def run(arrays: Weights, batch: Any, key: jax.Array) -> Weights:
            assert self._parts.entry is not None
            model, context = self.params(arrays), Context(batch, self.keys(key))
            stream = self._parts.entry(model, context)
            for block in (block for stack in self._parts.stacks for block in stack.pattern):
                stream, _ = block(block.layers(model), stream, context)
            self._parts.exit(model, stream, context)
            return self._tree.arrays(model)

        in_collections = [path for path in self.frozen if self._tree.leaves[path].in_collection]
        _refuse_with_stages([path for path in in_collections if path not in self.block_state])
        one_layer = {path: shape for stack in self.stacks for path, shape in stack.layer_shapes.items()}
        _refuse_with_stages(self._changed_by(run, self.frozen, one_layer))

    def _changed_by(self, run: Callable[..., Weights], paths: Sequence[str], shapes: dict[str, Any]) -> tuple[str, ...]:
        """Traces `run(arrays, batch, key)`, which returns arrays by path, and lists the paths that it changes."""
        if not paths:
            return ()
        arrays = {path: leaf.shape for path, leaf in self._tree.leaves.items()} | shapes
        traced = jax.make_jaxpr(lambda *given: list(map(run(*given).get, paths)))(arrays, self.batch, abstract_key())
        given = sorted(arrays)
        return tuple(path for path, at in zip(paths, passed_through(traced), strict=True) if at != given.index(path))

    def _names(self, path: str) -> Names | None:
        """None if they do not fit its dimensions, as when one initializer names weights of several ranks."""
        given, shape = self._tree.leaves[path].annotation, self.shapes[path].shape
        names = tuple(given) if isinstance(given, tuple | list | jax.sharding.PartitionSpec) else (given,)
        if path in self.stacked and len(names) == len(shape) - 1:  # named as one layer, and then stacked
            names = (LAYERS, *names)
        return names if len(names) == len(shape) and all(isinstance(name, str | None) for name in names) else None


def takes_extra_arguments(optimizer: Any) -> bool:
    """Whether its update takes the loss, and a function that gives it."""
    return isinstance(optimizer, optax.GradientTransformationExtraArgs | optax.MultiSteps)


def _as_arrays(aux: Any) -> Any:
    try:
        return jax.tree.map(jnp.asarray, aux)
    except TypeError as error:
        raise InputError(f"the aux of (loss, aux) must hold only arrays and numbers: {error}") from None


def _is_real(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _refuse_with_stages(paths: Sequence[str]) -> None:
    if paths:
        raise InputError(
            f"{paths[0]} is state that is not trained, and `stages` can hold only frozen floating-point weights. "
            "Draw random numbers from the keys that each stage is given, or leave `stages` out"
        )
