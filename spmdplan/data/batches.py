"""Windows of one token stream, and their batches. Batch n depends on the data, the seed and n alone."""

import bisect
import itertools
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from spmdplan.data.formats import TokenFile
from spmdplan.errors import InputError

CHECKED_PREFIX = 2**20  # ids that are checked before the first step, shared out among the files
_PREFETCHED_BATCHES = 4


class Windows:
    """Window i is `tokens[i * length : (i + 1) * length + 1]` of the files laid end to end."""

    def __init__(self, files: Sequence[TokenFile], length: int, vocab: int) -> None:
        self._files, self._length, self._vocab = files, length, vocab
        self._starts = [0, *itertools.accumulate(file.length for file in files)]
        if (total := self._starts[-1]) <= length:
            name = files[0].name + (f" with {len(files) - 1} more" if len(files) > 1 else "")
            fix = f"use data.seq_len = {total - 1} or less, or more data" if total > 1 else "use more data"
            raise InputError(
                f"{name} is too short: {total} tokens, where data.seq_len = {length} needs {length + 1}; {fix}"
            )
        for file in files:
            self._read(file, 0, file.length if file.text else max(CHECKED_PREFIX // len(files), 4096))

    def __len__(self) -> int:
        return (self._starts[-1] - 1) // self._length

    def __getitem__(self, index: int) -> np.ndarray:
        start, stop = index * self._length, (index + 1) * self._length + 1
        pieces = []
        while start < stop:
            at = bisect.bisect_right(self._starts, start) - 1
            pieces.append(self._read(self._files[at], start - self._starts[at], stop - self._starts[at]))
            start += len(pieces[-1])
        return np.concatenate(pieces, dtype=np.int32)

    def _read(self, file: TokenFile, start: int, stop: int) -> np.ndarray:
        """On a device an id that is out of range never raises, so every read is checked here."""
        ids = file.read(start, stop)
        if len(ids) and (largest := int(ids.max())) >= self._vocab:
            raise InputError(
                f"{file.name}: token id {largest} at position {start + int(ids.argmax())} is beyond "
                f"model.vocab = {self._vocab}; use at least {256 if file.text else largest + 1}"
            )
        return ids


class SyntheticWindows:
    """Uniform random tokens, for benchmarks."""

    def __init__(self, length: int, vocab: int, seed: int) -> None:
        self._length, self._vocab, self._seed = length, vocab, seed

    def __len__(self) -> int:
        return 2**62

    def __getitem__(self, index: int) -> np.ndarray:
        return np.random.default_rng([self._seed, index]).integers(0, self._vocab, self._length + 1, np.int32)


def batches(
    windows: Any, rows: int, steps: int, shuffle_seed: int | None
) -> Generator[dict[str, np.ndarray], None, None]:
    """A thread reads ahead. The windows wrap into epochs, and each epoch is shuffled anew."""
    import grain  # slow to import, and planning does not need it

    dataset = grain.MapDataset.source(windows)
    if shuffle_seed is not None:
        dataset = dataset.shuffle(shuffle_seed)
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCHED_BATCHES)
    reader = iter(dataset.repeat(1 + rows * steps // len(windows)).batch(rows).to_iter_dataset(options))
    try:
        for tokens in itertools.islice(reader, steps):
            yield {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    finally:
        reader.close()
