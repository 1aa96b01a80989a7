"""The batches that a config's `[data]` table means."""

from collections.abc import Generator

import numpy as np

from spmdplan.config.load import Config
from spmdplan.data.batches import SyntheticWindows, Windows, batches
from spmdplan.data.formats import TokenFile, open_files
from spmdplan.data.text import builtin_corpus


def open_feed(config: Config, steps: int) -> Generator[dict[str, np.ndarray], None, None]:
    """Opens and checks the data now. No batch is read until the first is asked for."""
    data, vocab, seed, rows = (
        config.data,
        config.model.sizes.vocab,
        config.train.seed,
        config.train.global_batch,
    )
    if data.synthetic:
        return batches(SyntheticWindows(data.seq_len, vocab, seed), rows, steps, None)
    files = open_files(data.path) if data.path else [TokenFile.of_text("the built-in corpus", builtin_corpus())]
    return batches(Windows(files, data.seq_len, vocab), rows, steps, seed if data.shuffle else None)
