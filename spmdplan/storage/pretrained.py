"""Hugging Face weights, streamed from safetensors into the sharded state one tensor at a time."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from spmdplan.config.model import Model
from spmdplan.data.hub import hub_file, optional_file, read_json
from spmdplan.errors import InputError
from spmdplan.layout.rules import Shape
from spmdplan.nn.hub import HubTensor
from spmdplan.storage.portable import PARAMS

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = ("F64", "F32", "F16", "BF16")


def hub_tensors(model: Model, paths: Iterable[str]) -> list[HubTensor]:
    """The family's Hugging Face tensors, which must cover all of `paths`, the model's parameters."""
    tensors = model.build.hub.tensors(model.sizes)
    covered = {path for tensor in tensors for path in tensor.paths}
    if left_out := sorted(set(paths) - covered):
        raise InputError(
            f"model.family = {model.family!r} has parameters that its hub.tensors leaves out: {', '.join(left_out)}; "
            "give the class a `hub` that lists every parameter, or the Hugging Face folder would be another model"
        )
    return tensors


class _Home(NamedTuple):
    """Where a tensor is stored."""

    file: Path
    name: str
    within: tuple[int, slice] | None = None  # its expert and its rows, if one tensor holds all of a layer's experts


class _Joined(NamedTuple):
    """A stored tensor that holds all of a layer's experts."""

    shape: Shape
    members: dict[str, tuple[int, slice]]  # where each expert's own tensor lies in it


def _joined_tensors(tensors: Iterable[HubTensor], shapes: Mapping[str, Shape]) -> dict[str, _Joined]:
    joined: dict[str, _Joined] = {}
    for tensor in tensors:
        if (fused := tensor.fused) is None:
            continue
        experts, (rows, columns) = shapes[tensor.paths[0]][1], tensor.shape(shapes)
        for layer, expert in tensor.indices(shapes):
            empty = _Joined((experts, fused.parts * rows, columns), {})
            members = joined.setdefault(fused.name.format(tensor.layer_at(layer)), empty).members
            members[tensor.name_at(layer, expert)] = expert, slice(fused.part * rows, (fused.part + 1) * rows)
    return joined


class Pretrained:
    """A model's safetensors files. Every name and shape is checked at once, and each weight is read when asked for."""

    def __init__(self, model: Model, shapes: Mapping[str, Shape]) -> None:
        assert model.pretrained is not None and model.base is not None
        self._revision = model.revision
        self._source, self._hub, self._shapes = model.pretrained, model.build.hub, shapes
        if model.base.settings.get("quantization_config") is not None:
            raise self._error(
                "its config.json has a quantization_config, and quantized weights are not supported; "
                "name a copy in 16 or 32 bits, or use model.config for these sizes with random weights"
            )
        tensors = hub_tensors(model, shapes)
        self._tensor_of: dict[str, HubTensor] = {path: tensor for tensor in tensors for path in tensor.paths}
        wanted = {name: tensor.shape(shapes) for tensor in tensors for name in tensor.names(shapes)}
        self._homes: dict[str, _Home] = {}
        self._joined, self._settings = _joined_tensors(tensors, shapes), model.base.settings
        for file in self._files():
            with self._opened(file) as opened:
                for stored in opened.keys():  # noqa: SIM118 (it is no dict)
                    self._register(file, stored, opened.get_slice(stored), wanted)
        head, table = self._hub.tied_head, self._hub.tied_table
        if head not in wanted and head in self._homes:  # a tied table may be stored under either name
            self._homes.setdefault(table, self._homes[head])
        if missing := [name for name in wanted if name not in self._homes]:
            others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise self._error(f"it lacks {missing[0]}{others}")
        if head not in wanted and head in self._homes and not np.array_equal(self._read(head), self._read(table)):
            raise self._error(f"config.json ties {head} to {table}, and they differ; set tie_word_embeddings to false")
        self._names = list(wanted)

    def fingerprint(self) -> str:
        """A hash of the start of every tensor, which does not depend on how the tensors are divided among files."""
        digest = hashlib.sha256()
        for name in self._names:
            file, stored, within = self._homes[name]
            first = (within[0], slice(within[1].start, within[1].start + 1)) if within else slice(1)
            with self._opened(file) as opened:
                digest.update(np.asarray(opened.get_slice(stored)[first], "<f4").tobytes())
        return digest.hexdigest()[:16]

    def sharded(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        path = name.removeprefix(PARAMS)
        tensor, read = self._tensor_of[path], partial(self.read, path)

        def placed(sharding: Any, *layer: int) -> jax.Array:
            shape = like.shape[len(layer) :]
            if tensor.depth == len(layer):
                whole = read(*layer)
                return jax.make_array_from_callback(shape, sharding, lambda at: np.array(whole[at], like.dtype))

            def own_experts(at: Any) -> np.ndarray:
                experts = range(shape[0])[at[0]]
                return np.stack([np.array(read(*layer, expert)[at[1:]], like.dtype) for expert in experts])

            return jax.make_array_from_callback(shape, sharding, own_experts)

        if not tensor.is_stacked:
            return placed(like.sharding).block_until_ready()
        one_layer = NamedSharding(like.sharding.mesh, PartitionSpec(*like.sharding.spec[1:]))
        stack = jax.jit(lambda: jnp.zeros(like.shape, like.dtype), out_shardings=like.sharding)()
        insert = jax.jit(_with_layer, donate_argnums=0, out_shardings=like.sharding)
        for layer in range(like.shape[0]):
            stack = insert(stack, placed(one_layer, layer), np.int32(layer)).block_until_ready()
        return stack

    def read(self, path: str, *layer: int) -> np.ndarray:
        """On the host, a parameter or one layer of a stack, in the dtype of its file."""
        tensor = self._tensor_of[path]
        if tensor.depth == len(layer):
            return tensor.part(path, self._read(tensor.name_at(*layer)), self._shapes)
        return np.stack([self.read(path, *layer, expert) for expert in range(self._shapes[path][len(layer)])])

    def _files(self) -> list[Path]:
        if single := optional_file(self._source, SINGLE, self._revision):
            return [single]
        if not (index := optional_file(self._source, INDEX, self._revision)):
            raise self._error(
                f"it has neither {SINGLE} nor {INDEX}, and pickled weights are never loaded; "
                "for its sizes with random weights, name it as model.config instead"
            )
        homes = read_json(index).get("weight_map")
        if not isinstance(homes, dict) or not all(isinstance(n, str) and Path(n).name == n for n in homes.values()):
            raise self._error(f"{INDEX} must have a weight_map that names files beside it")
        return [hub_file(self._source, name, self._revision) for name in sorted(set(homes.values()))]

    def _register(self, file: Path, stored: str, entry: Any, wanted: Mapping[str, Shape]) -> None:
        """Checks the tensor that the file calls `stored`, and records where it is."""
        names = (prefix + self._hub.renamed(stored) for prefix in ("", self._hub.prefix))
        name = next((own for own in names if own in wanted or own in self._joined or own == self._hub.tied_head), None)
        if name is None:
            if self._hub.skips(stored, self._settings):
                return
            raise self._error(f"it holds {stored}, for which the model of its config.json has no place")
        like = name if name in wanted else self._hub.tied_table  # a tied head has its table's shape
        shape, members = self._joined[name] if name in self._joined else (wanted.get(like), {name: None})
        if twice := [member for member in members if member in self._homes]:
            raise self._error(f"it holds {twice[0]} twice")
        if entry.get_dtype() not in _DTYPES:
            raise self._error(f"{stored} is {entry.get_dtype()}, and quantized weights are not supported")
        if shape is not None and tuple(entry.get_shape()) != shape:
            raise self._error(f"{stored} has shape {entry.get_shape()}, and config.json means {list(shape)}")
        self._homes |= {member: _Home(file, stored, within) for member, within in members.items()}

    def _read(self, name: str) -> np.ndarray:
        """The file is opened anew each time, since its pages count as this process's memory while it is mapped."""
        file, stored, within = self._homes[name]
        with self._opened(file) as opened:
            return opened.get_tensor(stored) if within is None else opened.get_slice(stored)[within]

    @contextmanager
    def _opened(self, file: Path) -> Iterator[Any]:
        import safetensors

        try:
            with safetensors.safe_open(file, "numpy") as opened:
                yield opened
        except (safetensors.SafetensorError, OSError) as error:
            is_pointer = file.is_file() and file.stat().st_size < 1024 and b"git-lfs" in file.read_bytes()
            cause = "is a Git LFS pointer, and not the weights" if is_pointer else f"is cut short or damaged: {error}"
            raise self._error(f"{file.name} {cause}") from None

    def _error(self, problem: str) -> InputError:
        return InputError(f"model.pretrained = {self._source!r}: {problem}")


def _with_layer(stack: jax.Array, layer: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, layer, index, 0)
