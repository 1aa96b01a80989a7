"""The frozen base of a LoRA run. A checkpoint leaves its weights out, and says where they are and what they hold."""

import os
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.config.load import Config
from spmdplan.config.model import Model
from spmdplan.data.hub import is_local
from spmdplan.errors import InputError
from spmdplan.layout.axes import LAYERS
from spmdplan.model.tree import ModelTree
from spmdplan.nn.lora import Adapters, base_paths
from spmdplan.storage import checksums
from spmdplan.storage.portable import PARAMS, Source
from spmdplan.storage.pretrained import Pretrained

VERSION = 1  # of the record that a checkpoint holds under "base"


def adapters_of(config: Config) -> Adapters | None:
    lora, model = config.lora, config.model
    return Adapters.of(model.build, model.sizes, lora.rank, lora.scale, lora.targets) if lora.rank else None


def adapted_tree(model: Model, adapters: Adapters) -> ModelTree:
    """The adapted model's arrays, in float32 and with no layout."""
    return ModelTree(lambda key: adapters.added_to(model.build(model.sizes, key, jnp.float32), key, jnp.float32))


class _Seeded:
    """The weights with which the family starts, made again one at a time."""

    def __init__(self, model: Model, seed: int) -> None:
        self._tree = ModelTree(lambda key: model.build(model.sizes, key, jnp.float32))
        self._key = jax.random.key(np.uint32(seed))
        self._whole = lru_cache(1)(lambda path: np.asarray(jax.jit(lambda key: self._made(key, path))(self._key)))

    def sharded(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        path = name.removeprefix(PARAMS)
        return jax.jit(lambda key: self._made(key, path).astype(like.dtype), out_shardings=like.sharding)(self._key)

    def read(self, path: str, *layer: int) -> np.ndarray:
        return self._whole(path)[layer]

    def _made(self, key: jax.Array, path: str) -> jax.Array:
        return self._tree.initial(key)[path]


class LoraBase:
    """Reads the base by the adapted model's paths, and refuses weights other than those that a run recorded."""

    def __init__(self, config: Config, shapes: Mapping[str, Any], record: Mapping[str, Any] | None) -> None:
        """`shapes` are the adapted model's. A run that is only beginning has no `record` yet."""
        if record and record["version"] != VERSION:
            raise InputError(f"the run records its base in version {record['version']}; upgrade spmdplan")
        self._model, self._seed, self._record = config.model, config.train.seed, record
        self.paths = base_paths(shapes)
        self._shapes = {plain: shapes[path].shape for path, plain in self.paths.items()}
        self._found: dict[str, dict[str, Any]] = {}

    @cached_property
    def weights(self) -> Pretrained | _Seeded:
        return Pretrained(self._model, self._shapes) if self._model.pretrained else _Seeded(self._model, self._seed)

    def beside(self, others: Source) -> Source:
        """Reads the base from here, and all else from `others`."""

        def source(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            is_base = name.startswith(PARAMS) and name.removeprefix(PARAMS) in self.paths
            return self._sharded(self.paths[name.removeprefix(PARAMS)], like) if is_base else others(name, like)

        return source

    def read(self, plain: str, *layer: int) -> np.ndarray:
        """On the host and as its file has it: a weight of the plain model, or one layer of a stack."""
        x, saved = self.weights.read(plain, *layer), self._saved(plain)
        assert saved is not None
        if checksums.on_host(x.astype(jnp.dtype(saved["dtype"]))) != saved["checksums"][layer[0] if layer else 0]:
            raise self._other_base(plain)
        return x

    def record(self) -> dict[str, Any]:
        """For a checkpoint, once all of the base has been read onto the devices."""
        assert self._found.keys() == self._shapes.keys()
        source = self._model.pretrained
        where = os.path.abspath(os.path.expanduser(source)) if source and is_local(source) else source
        return {"version": VERSION, "source": where, "commit": source and self._model.revision, "arrays": self._found}

    def _sharded(self, plain: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        x, is_stacked = self.weights.sharded(plain, like), plain.startswith(f"{LAYERS}.")
        self._found[plain] = found = {"dtype": x.dtype.name, "checksums": checksums.on_devices(x, is_stacked)}
        if (saved := self._saved(plain)) and saved["dtype"] != found["dtype"]:  # the run has changed its precision
            as_saved = self.weights.sharded(
                plain, jax.ShapeDtypeStruct(like.shape, saved["dtype"], sharding=like.sharding)
            )
            found = {"dtype": saved["dtype"], "checksums": checksums.on_devices(as_saved, is_stacked)}
        if saved and saved != found:
            raise self._other_base(plain)
        return x

    def _saved(self, plain: str) -> Mapping[str, Any] | None:
        return self._record["arrays"][plain] if self._record else None

    def _other_base(self, plain: str) -> InputError:
        name = f"model.pretrained = {self._model.pretrained!r}" if self._model.pretrained else "the model's own start"
        return InputError(f"{name} is not the base that these adapters were trained on: its {plain} differs")
