"""Takes what a user's `init` returns apart into arrays by path, and puts it together again."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.core import FrozenDict, meta

from spmdplan.errors import InputError

KeyPath = tuple[Any, ...]
Weights = dict[str, jax.Array]  # by parameter path


class Leaf(NamedTuple):
    shape: jax.ShapeDtypeStruct
    is_trained: bool
    annotation: Any  # Flax's logical names, as they were given
    in_collection: int  # of a Linen collection other than `params`: how many keys lead from that to it
    is_rng: bool  # whether it is the key or the count of an NNX random stream


def abstract_key() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key(0))


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


class ModelTree:
    """An NNX module, Linen variables or any pytree. Leaves that are not arrays are kept as they are."""

    def __init__(self, init: Callable[[jax.Array], Any]) -> None:
        self._init = init
        self._graph: nnx.GraphDef | None = None
        self.leaves: dict[str, Leaf] = {}
        self.settings: list[str] = []  # attributes that are Python floats, such as a rate of dropout
        jax.eval_shape(self._learn, abstract_key())
        marks = self._tree({path: path if leaf.is_trained else _GONE for path, leaf in self.leaves.items()}, _GONE)
        marked, self._trained_structure = jax.tree.flatten_with_path(_pruned(marks))
        self.trained_at: dict[KeyPath, str] = dict(marked)
        self.trained = tuple(self.trained_at.values())
        if not self.trained:
            raise InputError("init must return at least one floating-point parameter to train")

    def _made(self, key: jax.Array) -> Any:
        nnx.register_data_type(type(key))  # a module takes an array as data, but a traced one as a constant
        with nnx.use_eager_sharding(False):  # or an annotated parameter would look for mesh axes of those names
            model = self._init(key)
        # That choice stays in each variable, and would make its tree unlike that of the user's own call of `init`.
        for box in jax.tree.leaves(model, is_leaf=_is_box):
            if isinstance(box, nnx.Variable) and not box.get_metadata().get("out_sharding"):
                box.set_metadata(eager_sharding=nnx.using_eager_sharding())
        return model

    def _learn(self, key: jax.Array) -> None:
        model = self._made(key)
        parts = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module | nnx.Variable))
        # Splitting, unlike flattening, keeps a parameter that two modules share as one.
        self._graph, tree = nnx.split(model) if any(isinstance(p, nnx.Module) for p in parts) else (None, model)
        self._structure = jax.tree.structure(tree)
        self._slots: list[tuple[str | None, Any]] = []  # each leaf's path, or else its constant value
        collections, outside = list(_collections(tree, ())), set(map(id, parts))
        for key_path, box, path, x in _entries(tree):
            depth = next((len(key_path) - len(at) for at in collections if key_path[: len(at)] == at), 0)
            if isinstance(box, nnx.Variable):
                depth = 0
            is_state = isinstance(x, int | float) and (depth or _is_box(box))
            is_entry = isinstance(x, float) and not (key_path and hasattr(key_path[-1], "name"))  # and no attribute
            if not (is_state or is_entry or isinstance(x, jax.Array | np.ndarray | np.generic)):
                self._slots.append((None, x))
                if isinstance(x, float):
                    self.settings.append(path)
                continue
            if path in self.leaves:
                raise InputError(f"init returns two arrays with the dotted path {path}; rename one")
            x, is_outside = jnp.asarray(x), id(x) in outside
            if isinstance(box, nnx.Variable):
                is_trained, annotation = isinstance(box, nnx.Param), box.get_metadata().get("out_sharding")
            else:  # As in NNX itself, a module's bare array is no parameter.
                is_trained = not depth and (self._graph is None or is_outside)
                annotation = box.names if isinstance(box, meta.Partitioned) else None
            if is_trained and jnp.issubdtype(x.dtype, jnp.complexfloating):
                raise InputError(f"parameter {path} is {x.dtype}; hold its real and imaginary parts apart")
            is_trained &= jnp.issubdtype(x.dtype, jnp.floating)
            shape, is_rng = jax.ShapeDtypeStruct(x.shape, x.dtype), isinstance(box, nnx.RngState)
            self.leaves[path] = Leaf(shape, is_trained, annotation, depth, is_rng)
            self._slots.append((path, None))

    @property
    def is_nnx(self) -> bool:
        return self._graph is not None

    def initial(self, key: jax.Array) -> dict[str, jax.Array]:
        arrays = self.arrays(self._made(key))
        return {path: jnp.asarray(arrays[path], leaf.shape.dtype) for path, leaf in self.leaves.items()}

    def arrays(self, model: Any) -> dict[str, Any]:
        """What a model holds now, which a loss may have changed."""
        arrays = {}
        for _, box, path, x in _entries(model if self._graph is None else nnx.split(model)[1]):
            arrays[path] = x
            is_new = isinstance(box, nnx.Variable) and path not in self.leaves and isinstance(x, jax.Array)
            if is_new and not isinstance(box, nnx.Intermediate) and not isinstance(box.get_value(), tuple):  # not sown
                raise InputError(f"the loss adds {path} to the model, where it would be lost; make it in init")
        return arrays

    def given_arrays(self, model: Any) -> dict[str, Any]:
        """The arrays of something like `init`'s result, each checked against the one that `init` makes."""
        parts = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module | nnx.Variable))
        tree = nnx.split(model)[1] if any(isinstance(part, nnx.Module) for part in parts) else model
        given = {path: x for _, _, path, x in _entries(tree)}
        if missing := [path for path in self.leaves if path not in given]:
            has = f"its first array is {next(iter(given))}" if given else "it has no arrays"
            raise InputError(f"params has no {missing[0]}; {has}, and it must be like what init returns")
        is_array = jax.Array | np.ndarray
        if extra := [path for path, x in given.items() if path not in self.leaves and isinstance(x, is_array)]:
            raise InputError(f"params has {extra[0]}, which init does not make")
        for path, leaf in self.leaves.items():
            x, wanted = given[path], leaf.shape
            if not isinstance(x, is_array | np.generic | int | float):
                raise InputError(f"{path} in params is a {type(x).__name__}; give a NumPy or JAX array")
            x = given[path] = x if isinstance(x, jax.Array) else np.asarray(x)
            kinds = (jnp.floating, jnp.integer, jnp.bool, jnp.complexfloating)
            is_alike = x.dtype == wanted.dtype or any(
                jnp.issubdtype(x.dtype, kind) and jnp.issubdtype(wanted.dtype, kind) for kind in kinds
            )
            if x.shape != wanted.shape or not is_alike:
                found, made = f"{x.dtype}{list(x.shape)}", f"{wanted.dtype}{list(wanted.shape)}"
                raise InputError(f"{path} is {found} in params, and init makes {made}")
        return {path: given[path] for path in self.leaves}

    def model(self, arrays: Mapping[str, Any], others: Any = None) -> Any:
        """The kind of object that `init` returned. An array that is not given is left abstract.

        `others` takes the place of every leaf that is not an array.
        """
        tree = self._tree(arrays, others)
        return tree if self._graph is None else nnx.merge(self._graph, tree)

    def held_still(self, weights: Weights) -> Weights:
        """The same weights, with no gradient into those that are not trained."""
        frozen = [path for path, leaf in self.leaves.items() if path in weights and not leaf.is_trained]
        return weights | {path: jax.lax.stop_gradient(weights[path]) for path in frozen}

    def trained_tree(self, arrays: Mapping[str, Any]) -> Any:
        """The pytree that the optimizer sees: the model without what is not trained."""
        leaves = [arrays.get(path, self.leaves[path].shape) for path in self.trained]
        return jax.tree.unflatten(self._trained_structure, leaves)

    def _tree(self, arrays: Mapping[str, Any], static: Any = None) -> Any:
        leaves = [arrays.get(path, self.leaves[path].shape) if path else static or own for path, own in self._slots]
        return jax.tree.unflatten(self._structure, leaves)

    def updates_in(self, aux: Any) -> tuple[dict[str, Any], Any]:
        """The new values of Linen's collections, found in a loss's `aux` by their names, and the rest of it."""
        offered = [(path.split("."), x) for _, _, path, x in _entries(aux)]
        taken: dict[int, str] = {}
        for path, leaf in self.leaves.items():
            if not leaf.in_collection:
                continue
            keys = path.split(".")
            shared = [_shared_ending(keys, own) if np.shape(x) == leaf.shape.shape else 0 for own, x in offered]
            best = max(shared, default=0)
            if best < max(leaf.in_collection, 2) or shared.count(best) > 1 or shared.index(best) in taken:
                name = keys[-leaf.in_collection - 1]
                raise InputError(
                    f"{path} is state that is not trained, and the loss does not return its new value. Return "
                    f"(loss, updates) with the updates of apply(..., mutable=[{name!r}]), nested as init nests them; "
                    f"to keep {name} as it is, return it unchanged; to train it, put it under params"
                )
            taken[shared.index(best)] = path
        if not taken:
            return {}, aux
        rest = [_GONE if index in taken else x for index, (_, x) in enumerate(offered)]
        updates = {path: offered[index][1] for index, path in taken.items()}
        return updates, _pruned(jax.tree.unflatten(jax.tree.structure(aux), rest))


_GONE = object()


def _is_box(node: Any) -> bool:
    return isinstance(node, nnx.Variable | meta.AxisMetadata)


def _dotted(key_path: KeyPath) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator=".") or "params"


def _entries(tree: Any) -> Iterator[tuple[KeyPath, Any, str, Any]]:
    """For each leaf: the place of Flax's box around it, that box, its dotted path without the box, and the leaf."""
    for key_path, box in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        inside = jax.tree.leaves_with_path(box)
        for inner, x in inside:
            yield key_path, box, _dotted(key_path + inner if len(inside) > 1 else key_path), x


def _collections(node: Any, at: KeyPath) -> Iterator[KeyPath]:
    """The places of Linen's collections other than `params`, at any depth."""
    if _is_box(node) or not jax.tree.leaves(node) or jax.tree.leaves(node)[0] is node:
        return
    is_linen = isinstance(node, dict | FrozenDict) and isinstance(node.get("params"), Mapping)
    for (key,), child in jax.tree.leaves_with_path(node, is_leaf=lambda own: own is not node):
        name = getattr(key, "key", None) or getattr(key, "name", None)
        if isinstance(child, Mapping) and (name == "batch_stats" or (is_linen and name != "params")):
            yield (*at, key)
        else:
            yield from _collections(child, (*at, key))


def _shared_ending(first: list[str], second: list[str]) -> int:
    pairs = zip(reversed(first), reversed(second))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


def _pruned(tree: Any) -> Any:
    """Without its `_GONE` leaves. A mapping loses their keys, and any other node holds None."""
    leaves = jax.tree.leaves(tree)
    if not any(leaf is _GONE for leaf in leaves):
        return tree
    if all(leaf is _GONE for leaf in leaves):
        return None
    if isinstance(tree, dict | FrozenDict | nnx.State):
        items = (tree.raw_mapping if isinstance(tree, nnx.State) else tree).items()
        return type(tree)({key: kept for key, child in items if (kept := _pruned(child)) is not None})
    return jax.tree.map(_pruned, tree, is_leaf=lambda node: node is not tree)
