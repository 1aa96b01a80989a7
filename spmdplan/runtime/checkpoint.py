"""A checkpoint: named arrays in an Orbax folder, with a description. docs/runs.md gives the format."""

import glob
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from spmdplan.errors import InputError, SpmdplanError
from spmdplan.runtime import hosts

FORMAT = 1
_METADATA = "_CHECKPOINT_METADATA"
_CHUNK_BYTES = 2**26


class Writer:
    """Copies arrays to the host, and writes them while training goes on. A folder gets its name once it is whole."""

    def __init__(self) -> None:
        self._path: Path | None = None  # of the save that is under way

    @cached_property
    def _orbax(self) -> Any:
        import orbax.checkpoint as ocp  # slow to import

        _hush_repeats()
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False)
        return ocp, ocp.AsyncCheckpointer(handler, timeout_secs=3600)

    def start(self, path: Path, arrays: Mapping[str, jax.Array], stacked: set[str], about: Mapping[str, Any]) -> None:
        """Each layer of the `stacked` arrays is stored apart, so that one can be read without the others."""
        self.wait()
        ocp, checkpointer = self._orbax
        chunks = {
            name: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,) * (name in stacked)) for name in arrays
        }
        description = {"format": FORMAT, "arrays": sorted(arrays), **about}
        self._path = path.absolute()
        with self._reporting():
            checkpointer.save(self._path, args=ocp.args.PyTreeSave(dict(arrays), chunks), custom_metadata=description)

    def is_done(self) -> bool:
        """Does not wait, and raises if the save has failed."""
        if self._path is not None:
            with self._reporting():
                self._orbax[1].check_for_errors()
        return self._path is None or self._path.exists()

    def wait(self) -> None:
        if self._path is not None:
            with self._reporting():
                self._orbax[1].wait_until_finished()
            self._path = None

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            path, self._path = self._path, None
            assert path is not None
            for draft in (
                path.parent.glob(f"{glob.escape(path.name)}.orbax-checkpoint-tmp*") if hosts.is_first() else ()
            ):
                shutil.rmtree(draft, ignore_errors=True)
            known = re.search(
                r"No space left on device|Disk quota exceeded|File too large|Permission denied", str(error)
            )
            cause = known[0] if known else str(error).partition(" [source locations")[0][:300]
            raise SpmdplanError(f"cannot save {path}: {cause}. Earlier checkpoints are unharmed.") from None


@cache
def _hush_repeats() -> None:
    """When a save fails, Orbax raises that once. It also logs it, and each write that was under way prints it."""
    usual = sys.unraisablehook

    def hook(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed" or event.object is not None:
            usual(event)

    sys.unraisablehook = hook
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname or record.levelno < logging.ERROR)
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())


def save_over(path: Path, arrays: Mapping[str, jax.Array], stacked: set[str]) -> None:
    """Saves and waits. An earlier checkpoint at the path is removed only once the new one is whole beside it."""
    path = Path(os.path.abspath(path))
    new, old = path.with_name(f"{path.name}.spmdplan-new"), path.with_name(f"{path.name}.spmdplan-old")

    def prepare() -> None:
        if path.exists() and not _is_ours(path) and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} exists and is not a checkpoint of spmdplan; give another name")
        if hosts.is_first() and path.exists():
            shutil.rmtree(old, ignore_errors=True)
        if hosts.is_first():
            shutil.rmtree(new, ignore_errors=True)

    def swap() -> None:
        if path.exists():
            path.rename(old)
        new.rename(path)
        for entry in old.iterdir() if old.exists() else ():  # what the user has put there
            if not (path / entry.name).exists() and not entry.name.startswith("ocdbt."):
                entry.rename(path / entry.name)
        shutil.rmtree(old, ignore_errors=True)

    hosts.together(prepare)
    writer = Writer()
    writer.start(new, arrays, stacked, {})
    writer.wait()
    hosts.on_first(swap)


def _is_ours(path: Path) -> bool:
    try:
        return bool(Reader(path))
    except InputError:
        return False


class Reader:
    """Reads any part of any array. Orbax's own restore takes only whole ones, which an export cannot hold."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / _METADATA).is_file():
            raise InputError(f"{path} is not a checkpoint" + "; move it away" * path.name.isdigit())
        try:
            self.about: dict[str, Any] = json.loads((path / _METADATA).read_bytes())["custom_metadata"]
            version = self.about["format"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged, or is not a checkpoint of spmdplan") from None
        if version != FORMAT:
            raise InputError(f"{path} has format {version!r}, and this spmdplan reads only {FORMAT}; upgrade it")

    def shape(self, name: str) -> tuple[int, ...]:
        with self._reporting():
            return self._open(name).shape

    def read(self, name: str, index: Any = ...) -> np.ndarray:
        with self._reporting():
            return self._open(name)[index].read().result()

    def sharded(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        """Each host reads only its own devices' pieces."""
        with self._reporting():
            stored = self._open(name)
            if (stored.shape, stored.dtype.numpy_dtype) != (like.shape, like.dtype):
                found, wanted = f"{stored.dtype.name}{list(stored.shape)}", f"{like.dtype}{list(like.shape)}"
                raise InputError(f"{name} is {found} in {self.path}, and {wanted} here")
            indices = like.sharding.addressable_devices_indices_map(like.shape).values()
            reads = {key: stored[index].read() for key, index in {str(index): index for index in indices}.items()}
            return jax.make_array_from_callback(like.shape, like.sharding, lambda index: reads[str(index)].result())

    def _open(self, name: str) -> Any:
        import tensorstore

        if name not in self.about["arrays"]:
            raise InputError(f"{self.path} has no {name}, so it is of another model or optimizer")
        store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{self.path.absolute()}/"}, "path": name}
        return tensorstore.open(
            {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}, read=True
        ).result()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except ValueError as error:
            cause = str(error).partition(" [")[0][:200]
            raise InputError(f"{self.path} is damaged; move it away to go on from an earlier one: {cause}") from None
