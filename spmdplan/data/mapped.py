"""Arrays that lie in files, and the token files made of them."""

import bisect
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from spmdplan.errors import InputError

_OPEN_FILES = 64  # each map holds a descriptor, and a data set may have more files than a process may open


@dataclass(frozen=True)
class Mapped:
    path: Path
    dtype: str
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int | slice) -> np.ndarray:
        """The file is looked at first, since reading a map past its file's end kills the process."""
        if not self.length:
            return np.zeros(0, self.dtype)
        size = self.length * np.dtype(self.dtype).itemsize
        try:
            status = os.stat(self.path)
            if status.st_size < self.offset + size:
                raise InputError(f"{self.path} has been cut short since it was opened")
            whole = _map(status.st_dev, status.st_ino, status.st_size, self.path)
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        # A copy, since a view would keep the file open.
        return np.frombuffer(whole, self.dtype, self.length, self.offset)[index].copy()


@lru_cache(_OPEN_FILES)
def _map(device: int, inode: int, size: int, path: Path) -> np.memmap:
    return np.memmap(path, np.uint8, "r")


@dataclass(frozen=True)
class Documents:
    count: int
    start_of: Callable[[int], int]  # a document's first token

    def starts(self, start: int, stop: int) -> list[int]:
        """Those in a range of tokens, found without reading the rest of the index."""
        first, last = (bisect.bisect_left(range(self.count), edge, key=self.start_of) for edge in (start, stop))
        return [self.start_of(index) for index in range(first, last)]


@dataclass(frozen=True)
class TokenFile:
    name: str
    ids: Mapped | np.ndarray
    documents: Documents | None = None  # None where the format does not record them
