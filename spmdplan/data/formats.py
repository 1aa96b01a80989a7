"""Finds the files that `data.path` names, and opens each as tokens."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spmdplan.data.text import decode
from spmdplan.errors import InputError, suggest

MAX_TEXT_BYTES = 2**31  # text is read into memory; token files are read in place
_TOKEN_SUFFIXES = (".bin", ".u16")
# Read as bare tokens or as text, any of these would train on its own markup without a complaint.
_OTHER_SUFFIXES = (
    ".jsonl",
    ".ndjson",
    ".json",
    ".parquet",
    ".arrow",
    ".gz",
    ".zst",
    ".zip",
    ".npy",
    ".npz",
    ".pkl",
    ".pdf",
)
_HEADERS = {
    (20240520).to_bytes(4, "little"): "an llm.c header",
    (20240801).to_bytes(4, "little"): "an llm.c header",
    b"\x93NUM": "a NumPy header",
}
_MEGATRON_UINT16 = b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + b"\x08"
_SUPPORTED = "use UTF-8 text, or bare uint16 tokens in a .bin file"


@dataclass(frozen=True)
class TokenFile:
    name: str
    length: int
    text: bytes | None = None

    @classmethod
    def of_text(cls, name: str, text: bytes) -> "TokenFile":
        return cls(name, len(text), text)

    def read(self, start: int, stop: int) -> np.ndarray:
        """A token file is opened for each read, so that any number of them stays within the limit on open files."""
        if self.text is not None:
            return np.frombuffer(self.text, np.uint8)[start:stop]
        count = min(stop, self.length) - start
        try:
            ids = np.fromfile(self.name, "<u2", count, offset=2 * start)
        except OSError as error:
            raise InputError(f"data.path: cannot read {self.name}: {error.strerror}") from None
        if len(ids) != count:
            raise InputError(f"data.path: {self.name} has been cut short since the run started")
        return ids


def open_files(patterns: Sequence[str]) -> list[TokenFile]:
    try:
        files = [_open(path) for pattern in patterns for path in _expand(os.path.expanduser(pattern))]
    except OSError as error:
        raise InputError(f"data.path: cannot read {error.filename}: {error.strerror}") from None
    if len(kinds := {file.text is not None: file.name for file in files}) > 1:
        raise InputError(f"data.path mixes text ({kinds[True]}) with token ids ({kinds[False]}); name only one kind")
    return files


def _expand(pattern: str) -> list[Path]:
    """A file, a token file's prefix, a folder or a glob. Names are sorted, so that the order is the same anywhere."""
    path = Path(pattern)
    if path.is_dir():
        found = [p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts)]
    elif path.exists():
        return [path.with_suffix(".bin") if path.suffix == ".idx" else path]
    elif Path(pattern + ".bin").is_file():
        return [Path(pattern + ".bin")]
    else:
        found = [Path(name) for name in glob.glob(pattern, recursive=True)]
    if files := sorted(p for p in found if not p.is_dir() and p.suffix != ".idx"):
        return files
    if path.is_dir():
        raise InputError(f"data.path: the folder {path} holds no data files")
    neighbours = sorted(p.name for p in path.parent.iterdir()) if path.parent.is_dir() else []
    advice = suggest(path.name, neighbours)
    raise InputError(f"data.path: {pattern} does not exist" + (f"; {advice}" if advice.startswith("did") else ""))


def _open(path: Path) -> TokenFile:
    size, suffix = path.stat().st_size, path.suffix.lower()
    if not path.is_file():
        raise InputError(f"data.path: {path} is not a regular file")
    if suffix in _OTHER_SUFFIXES:
        raise InputError(f"data.path: {path}: {suffix} files are not supported; {_SUPPORTED}")
    if suffix in _TOKEN_SUFFIXES:
        _check_bare_uint16(path, size)
        return TokenFile(str(path), size // 2)
    if size > MAX_TEXT_BYTES:
        raise InputError(f"data.path: {path} is over the limit of 2 GiB for text; turn it into a .bin of uint16 tokens")
    try:
        text = decode(path.read_bytes(), str(path))
    except InputError as error:
        raise InputError(f"data.path: {error}, or name a file of uint16 tokens .bin") from None
    return TokenFile.of_text(str(path), text.encode())


def _check_bare_uint16(path: Path, size: int) -> None:
    with path.open("rb") as file:
        start = file.read(4096)
    if header := _HEADERS.get(start[:4]):
        raise InputError(f"data.path: {path} starts with {header}; {_SUPPORTED}")
    if size % 2:
        raise InputError(
            f"data.path: {path} has an odd number of bytes, {size}, so it is cut short or not uint16 tokens"
        )
    index = path.with_suffix(".idx")
    if index.is_file():
        with index.open("rb") as file:
            if file.read(len(_MEGATRON_UINT16)) != _MEGATRON_UINT16:
                raise InputError(f"data.path: {index} does not say that {path.name} holds uint16 tokens; {_SUPPORTED}")
    elif len(start) >= 256:
        ids = np.frombuffer(start, "<u2")
        if ids[1::2].max() <= 3 and len(np.unique(ids[::2])) > 16:  # the high halves of ids below 2^18
            raise InputError(
                f"data.path: every other id in {path} is near 0, so its tokens are wider than uint16; {_SUPPORTED}"
            )
