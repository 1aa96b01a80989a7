"""The state in a form that is the same under every layout: unpadded, and with its layers in the model's order."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.errors import InputError
from spmdplan.model.tree import Weights, is_key
from spmdplan.runtime.program import Program
from spmdplan.runtime.state import State
from spmdplan.storage import checksums
from spmdplan.storage.checkpoint import Entry, Reader

PARAMS = "params."
_SCALARS = ("step", "key", "loss_scale", "steady_steps")  # the stored names of the state's last fields

# Reads an array, given its name and its unpadded shape and sharding.
Source = Callable[[str, jax.ShapeDtypeStruct], jax.Array]


class Portable:
    """Converts one array at a time, so that neither direction needs much room beyond the state's own."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._storage = storage = program.state_layout
        abstract = storage.abstract()
        self._stored, self._structure = jax.tree.flatten(abstract)
        moments = [
            jax.tree_util.keystr(path, simple=True, separator=".")
            for path, _ in jax.tree.leaves_with_path(abstract.optimizer)
        ]
        # A moment is named after its parameter, without the key under which Flax holds a variable's array.
        moments = [
            name.removesuffix(".value") if name.endswith(f"{path}.value") else name
            for name, path in zip(moments, storage.owners)
        ]
        paths = sorted(abstract.params)
        self.names = [
            *(PARAMS + path for path in paths),
            *(f"optimizer.{name}" for name in moments),
            *(f"carried.{path}" for path in sorted(abstract.carried)),
            *_SCALARS,
        ]
        self._owners = [*paths, *storage.owners, *[None] * (len(abstract.carried) + len(_SCALARS))]
        self._plain = storage.unpadded()
        self.about = {"is_loss_scaled": program.layout.loss_scaling}  # to be saved beside the arrays

    def entries(self, state: State) -> dict[str, Entry]:
        entries = {}
        for name, x, path, stored in zip(self.names, jax.tree.leaves(state), self._owners, self._stored):
            if path is None and self._storage.may_hold_layers(stored):
                raise InputError(
                    f"{name} may be in the order of the virtual stages, and cannot be saved; use virtual_stages = 1"
                )
            target = self._plain[path].sharding if path and self._storage.is_rearranged(path) else None
            if target:
                x = jax.jit(self._storage.to_model, static_argnums=0, out_shardings=target)(path, x)
            if is_key(x):
                x = jax.random.key_data(x)
            is_stacked = bool(path and self._storage.is_stacked(path))
            sums = checksums.on_devices(x, is_stacked)
            if target and target.mesh.devices.flat[0].platform != "cpu":  # so no device holds the state twice
                x = jax.device_put(x, target.with_memory_kind("pinned_host")).block_until_ready()
            entries[name] = Entry(x, is_stacked, sums)
        return entries

    def state(self, reader: Reader) -> State:
        """The saved state. The loss scale starts anew if only one of the saved job and this job scales its loss."""
        leaves = [self._leaf(reader.sharded, *entry) for entry in zip(self.names, self._owners, self._stored)]
        state = jax.tree.unflatten(self._structure, leaves)
        # In a checkpoint without this record, only a scale other than 1 shows that the loss was scaled.
        was_scaled = reader.about.get("is_loss_scaled", state.loss_scale.item() != 1)
        if was_scaled == self._program.layout.loss_scaling:
            return state
        scale = np.float32(self._program.first_loss_scale)
        return state._replace(loss_scale=jax.device_put(scale, state.loss_scale.sharding))

    def unpadded_params(self, source: Source) -> Weights:
        return {path: source(PARAMS + path, like) for path, like in self._plain.items()}

    def params(self, source: Source) -> Weights:
        entries = zip(self.names, self._owners, self._stored)
        return {
            path: self._leaf(source, name, path, stored)
            for name, path, stored in entries
            if path and name == PARAMS + path
        }

    def _leaf(self, source: Source, name: str, path: str | None, stored: Any) -> jax.Array:
        if is_key(stored):
            raw = jax.eval_shape(jax.random.key_data, stored)
            data = source(name, jax.ShapeDtypeStruct(raw.shape, raw.dtype, sharding=stored.sharding))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(jnp.zeros((), stored.dtype)))
        if path is None or not self._storage.is_rearranged(path):
            return source(name, stored)
        plain = self._plain[path]
        x = source(name, jax.ShapeDtypeStruct(plain.shape, stored.dtype, sharding=plain.sharding))
        return jax.jit(self._storage.from_model, static_argnums=0, out_shardings=stored.sharding)(
            path, x
        ).block_until_ready()


@jax.jit
def is_finite(state: State) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves((state.params, state.optimizer))]).all()
