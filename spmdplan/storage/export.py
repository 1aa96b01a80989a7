"""Writes a checkpoint as a Hugging Face folder, one tensor at a time."""

import json
import math
import os
import shutil
import struct
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from spmdplan.config.load import Config
from spmdplan.data.tokenizer import Tokenizer
from spmdplan.errors import InputError
from spmdplan.layout.rules import Shape
from spmdplan.nn.hub import HubTensor
from spmdplan.storage.checkpoint import Reader
from spmdplan.storage.portable import PARAMS
from spmdplan.storage.pretrained import INDEX, SINGLE, hub_tensors
from spmdplan.storage.stored_run import StoredRun

FILE_BYTES = 5 * 10**9
_CODES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


class _Entry(NamedTuple):
    name: str
    tensor: HubTensor
    at: tuple[int, ...]  # the layer of the stored stack and the expert, as far as it has them
    shape: Shape
    dtype: str
    size_bytes: int


def export(
    stored: StoredRun, tokenizer: Tokenizer | None, dest: Path, dtype: str, adapter: bool, base: str | None
) -> None:
    """No file appears in `dest` until every file has been written."""
    config, reader = stored.config(), stored.reader
    model = config.model
    if model.build.hub is None:
        raise InputError(f"model.family = {model.family!r} does not say how Hugging Face stores it")
    parameters = [name.removeprefix(PARAMS) for name in reader.about["arrays"] if name.startswith(PARAMS)]
    tensors = hub_tensors(model, parameters)
    settings = _settings(config, reader, tokenizer, dtype)
    try:
        if os.path.lexists(dest) and (not dest.is_dir() or any(dest.iterdir())):
            raise InputError(f"{dest} exists and is not an empty folder; give another name")
        # An empty folder that is already there is filled and not replaced, since it may be mounted, or in use.
        draft = (dest if dest.exists() else dest.parent) / f".export-{uuid.uuid4().hex}"
        draft.mkdir(parents=True)
        try:
            _write_weights(tensors, reader, draft, dtype)
            _write_json(draft / "config.json", settings)
            if tokenizer:
                tokenizer.save(draft)
            if dest.exists():
                for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):  # config.json last
                    path.rename(dest / path.name)
            else:
                draft.rename(dest)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write {dest}: {error.strerror}") from None


def _settings(config: Config, reader: Reader, tokenizer: Tokenizer | None, dtype: str) -> dict[str, Any]:
    """The entries of config.json. A fine-tuned model keeps some from the model that it started from."""
    hub = config.model.build.hub
    settings = hub.config(config.model.sizes, config.data.seq_len)
    settings |= {"model_type": hub.model_type_of(config.model.sizes), "dtype": dtype, "torch_dtype": dtype}
    settings |= {"bos_token_id": tokenizer and tokenizer.begin, "eos_token_id": tokenizer and tokenizer.end}
    kept = dict((reader.about["pretrained"] or {}).get("kept", {}))
    if length := kept.get("max_position_embeddings"):
        kept["max_position_embeddings"] = max(length, config.data.seq_len)
    return settings | kept


def _write_weights(tensors: Sequence[HubTensor], reader: Reader, folder: Path, dtype: str) -> None:
    shapes = {path: reader.shape(PARAMS + path) for tensor in tensors for path in tensor.paths}
    files: list[list[_Entry]] = [[]]
    for tensor in tensors:
        shape, own_dtype = tensor.shape(shapes), "float32" if tensor.is_float32 else dtype
        size = math.prod(shape) * jnp.dtype(own_dtype).itemsize
        for index in tensor.indices(shapes):
            if files[-1] and sum(entry.size_bytes for entry in files[-1]) + size > FILE_BYTES:
                files.append([])
            files[-1].append(_Entry(tensor.name_at(*index), tensor, index, shape, own_dtype, size))

    @lru_cache(maxsize=1)  # a layer's experts are read together, since one checksum covers them, and written in turn
    def read(paths: tuple[str, ...], *layer: int) -> list[np.ndarray]:
        return [reader.read(PARAMS + path, *layer) for path in paths]

    file_of: dict[str, str] = {}
    for number, entries in enumerate(files, 1):
        name = SINGLE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        _write_file(folder / name, entries, read)
        file_of |= {entry.name: name for entry in entries}
    total = sum(entry.size_bytes for entries in files for entry in entries)
    _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": file_of})


def _write_file(path: Path, entries: Sequence[_Entry], read: Callable[..., list[np.ndarray]]) -> None:
    """Writes the format directly, because the safetensors library needs all of a file's tensors in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    entries = sorted(entries, key=lambda entry: -jnp.dtype(entry.dtype).itemsize)  # so that each one is aligned
    for entry in entries:
        end = start + entry.size_bytes
        header[entry.name] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry in entries:
            parts = [layer[entry.at[1:]] for layer in read(entry.tensor.paths, *entry.at[:1])]
            with np.errstate(over="ignore"):
                values = np.ascontiguousarray(entry.tensor.joined(parts), jnp.dtype(entry.dtype))
            if entry.dtype == "float16" and not np.isfinite(values).all():
                raise InputError(f"{entry.name} is too large for float16; use bfloat16 or float32")
            file.write(values.view(np.uint8).data)


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")
