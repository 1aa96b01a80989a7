"""The state in a form that is the same under every layout: the user's own arrays, unpadded, by the user's paths."""

import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.errors import InputError
from spmdplan.layout.host_memory import is_on_host, to_device, to_host
from spmdplan.model.bundles import Bundle
from spmdplan.model.tree import Weights, is_key
from spmdplan.runtime.program import Program
from spmdplan.runtime.state import State
from spmdplan.storage import checksums
from spmdplan.storage.checkpoint import Entry, Reader

PARAMS = "params."
_SCALARS = ("step", "key", "loss_scale", "steady_steps")  # the stored names of the state's last fields

# Reads an array, given its name and its unpadded shape and sharding.
Source = Callable[[str, jax.ShapeDtypeStruct], jax.Array]


class _Group(NamedTuple):
    """Leaves of the state that are converted together."""

    bundle: Bundle | None  # None for a leaf that is no weight and no moment
    names: tuple[str, ...]  # in a checkpoint, one for each of the bundle's paths
    leaves: dict[str, int]  # by the bundle's names: their places in the state


class Portable:
    """An array with no entries is left out, since Orbax takes none, and is made again when the state is read."""

    def __init__(self, program: Program, unsaved: Collection[str] = ()) -> None:
        """The weights whose paths are `unsaved` are kept elsewhere, as the base of a LoRA run is."""
        self._unsaved = {PARAMS + path for path in unsaved}
        self._program, self._storage, self._written = program, program.state_layout, program.written
        abstract, objective = self._storage.abstract(), program.objective
        self._stored, self._structure = jax.tree.flatten(abstract)
        bundle_of = {name: bundle for bundle in objective.bundles for name in bundle.names}
        moments = objective.stored_moment_names()
        names = [
            *(tuple(PARAMS + path for path in bundle_of[name].paths) for name in sorted(abstract.params)),
            *(tuple(f"optimizer.{name}" for name in own) for own in moments),
            *((f"carried.{path}",) for path in sorted(abstract.carried)),
            *((name,) for name in _SCALARS),
        ]
        owners = itertools.chain(sorted(abstract.params), self._storage.owners, itertools.repeat(None))
        groups: dict[tuple[str, ...], _Group] = {}
        for index, (own, owner) in enumerate(zip(names, owners)):
            groups.setdefault(own, _Group(bundle_of[owner] if owner else None, own, {})).leaves[owner or ""] = index
        self._groups = list(groups.values())
        self.names = [name for group in self._groups for name in group.names]
        self.about = {"is_loss_scaled": program.layout.loss_scaling}  # to be saved beside the arrays

    def entries(self, state: State) -> dict[str, Entry]:
        entries, leaves = dict[str, Entry](), jax.tree.leaves(state)
        for bundle, names, places in self._groups:
            if names[0] in self._unsaved:
                continue
            stored = {name: leaves[index] for name, index in places.items()}
            if bundle is None and not self._program.objective.is_found and self._storage.may_hold_layers(stored[""]):
                raise InputError(
                    f"{names[0]} may be in the order of the virtual stages, and cannot be saved; use virtual_stages = 1"
                )
            arrays, is_copy = list(stored.values()), False
            if bundle and not self._written.is_as_stored(bundle):
                arrays, is_copy = list(map(self._written.from_stored(bundle, stored).__getitem__, bundle.paths)), True
            is_stacked = bool(bundle and bundle.arrangement.layer_dimension == 0)
            entries |= {name: _entry(x, is_stacked, is_copy) for name, x in zip(names, arrays) if x.size}
        return entries

    def state(self, reader: Reader, source: Source | None = None) -> State:
        """The saved state. The loss scale starts anew if only one of the saved job and this job scales its loss.

        `source` takes the place of the reader's own, where some weights are not saved.
        """
        source = source or reader.sharded
        read = {group.leaves[name]: x for group in self._groups for name, x in self._read(source, group).items()}
        state = jax.tree.unflatten(self._structure, [read[index] for index in range(len(read))])
        # In a checkpoint without this record, only a scale other than 1 shows that the loss was scaled.
        was_scaled = reader.about.get("is_loss_scaled", state.loss_scale.item() != 1)
        if was_scaled == self._program.layout.loss_scaling:
            return state
        scale = np.float32(self._program.first_loss_scale)
        return state._replace(loss_scale=jax.device_put(scale, state.loss_scale.sharding))

    def unpadded_params(self, source: Source) -> Weights:
        return {path: _array(source, PARAMS + path, like) for path, like in self._written.arrays.items()}

    def params(self, source: Source) -> Weights:
        """As they are stored."""
        groups = (group for group in self._groups if group.names[0].startswith(PARAMS))
        return {name: x for group in groups for name, x in self._read(source, group).items()}

    def _read(self, source: Source, group: _Group) -> Weights:
        bundle, (first, index) = group.bundle, next(iter(group.leaves.items()))
        stored = self._stored[index]
        if bundle is None or self._written.is_as_stored(bundle):
            return {first: _array(source, group.names[0], stored)}
        plain = self._written.arrays[bundle.paths[0]]
        like = jax.ShapeDtypeStruct(plain.shape, stored.dtype, sharding=plain.sharding)
        return self._written.to_stored(
            bundle, {p: _array(source, name, like) for p, name in zip(bundle.paths, group.names)}
        )


def _entry(x: jax.Array, is_stacked: bool, is_copy: bool) -> Entry:
    if is_key(x):
        x = jax.random.key_data(x)
    sums = checksums.on_devices(x, is_stacked)
    if is_copy and {device.platform for device in x.devices()} != {"cpu"}:  # so no device holds the state twice
        x = to_host(x).block_until_ready()
    return Entry(x, is_stacked, sums)


def _array(source: Source, name: str, like: Any) -> jax.Array:
    if not like.size:
        return jax.jit(lambda: jnp.zeros(like.shape, like.dtype), out_shardings=like.sharding)()
    if not is_key(like):
        return source(name, like)
    raw = jax.eval_shape(jax.random.key_data, like)
    data = source(name, jax.ShapeDtypeStruct(raw.shape, raw.dtype, sharding=like.sharding))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))


def is_finite(state: State) -> bool:
    """Arrays in the host's memory come to the device one at a time."""
    leaves = jax.tree.leaves((state.params, state.optimizer))
    groups = [[x for x in leaves if not is_on_host(x)], *([x] for x in leaves if is_on_host(x))]
    return all(map(_are_finite, groups))


@jax.jit
def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(to_device(x)).all() for x in arrays]).all()
