"""The tokens that a config's `[data]` table means."""

import bisect
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from spmdplan.config.load import Config
from spmdplan.data.batches import Row, batches, synthetic_rows, training_rows, window
from spmdplan.data.formats import expand
from spmdplan.data.stream import Stream
from spmdplan.errors import InputError
from spmdplan.layout.layout import Layout
from spmdplan.layout.rules import ceil_div
from spmdplan.runtime import hosts
from spmdplan.training.sources import Sources

Batch = dict[str, Any]


class HeldOut(NamedTuple):
    """Rows in which each held-out token is predicted once. In a row beyond `count`, nothing counts."""

    row: Callable[[int], Row]
    count: int  # type: ignore[assignment]


class Feed:
    """A run's training and held-out data. Files are opened and checked when they are first needed."""

    def __init__(self, config: Config, is_trained: bool = False, begun: Mapping[str, Any] | None = None) -> None:
        """A model that `is_trained`, or pretrained, is known to go with its own tokenizer.

        `begun` is the description of a checkpoint of the run, if it has one.
        """
        self._config, self._data = config, config.data
        self.sources = Sources(config, trusts_tokenizer=is_trained or config.tokenizer == config.model.pretrained)

    def rows(self) -> Callable[[int], Row]:
        data, seed = self._data, self._config.train.seed
        if data.synthetic:
            return synthetic_rows(data.seq_len, self._config.model.sizes.vocab, seed, data.mask_documents)
        streams = [trained for trained, _ in self._parts]
        if swept := [path for path, is_named in self._overlap().items() if not is_named]:
            raise InputError(f"{swept[0]} is in data.path and in data.eval_path, so it would not be held out")
        self.held_out()
        return training_rows(streams, self._weights, data.seq_len, data.mask_documents, seed if data.shuffle else None)

    def held_out_rows(self) -> HeldOut | None:
        data, streams = self._data, self.held_out()
        first_rows = [0, *itertools.accumulate(ceil_div(max(len(own) - 1, 0), data.seq_len) for own in streams)]

        def row(number: int) -> Row:
            at = min(bisect.bisect_right(first_rows, number), len(streams)) - 1
            return window(streams[at], number - first_rows[at], data.seq_len, data.mask_documents)

        return HeldOut(row, first_rows[-1]) if streams else None

    def about(self) -> dict[str, Any]:
        """What a checkpoint records of the data. `end_ids` are those with which the model is taught to stop."""
        tokenizer = self.sources.tokenizer()
        return {"end_ids": [tokenizer.end] if tokenizer and tokenizer.end is not None else []}

    def held_out(self) -> list[Stream]:
        data = self._data
        if data.eval_path:
            streams = [self.sources.stream(data.eval_path, "data.eval_path")]
        else:
            streams = [held for _, held in self._parts] if data.eval_fraction else []
        if streams and max(map(len, streams)) < 2:
            key = "data.eval_path" if data.eval_path else f"data.eval_fraction = {data.eval_fraction}"
            raise InputError(f"{key} holds out fewer than 2 tokens, so there is nothing to predict")
        return streams

    def summary(self) -> list[str]:
        """Lines that describe the training data, so that the user can recognise it."""
        return [" ".join(filter(None, (self._description(), self.warning())))]

    def _description(self) -> str:
        data, train = self._data, self._config.train
        if data.synthetic:
            return "Data: random tokens."
        names = [path.name for source in data.path or () for path in _files(source.path)] or ["the built-in corpus"]
        files = ", ".join(names[:4])
        if len(names) > 4:
            files += f" and {len(names) - 4:,} more"
        count = sum(len(trained) for trained, _ in self._parts)
        text = f"Data: {count:,} tokens of {files}"
        if self.sources.has_read_text and (tokenizer := self.sources.tokenizer()):
            text += f", with text read as {self._config.tokenizer}"
            if tokenizer.end is not None:
                text += f" and ended by id {tokenizer.end}"
        epochs = (train.steps or 0) * train.global_batch * data.seq_len / count
        return f"{text}. The run takes {epochs:,.2f} epochs."

    def warning(self) -> str | None:
        both = self._overlap()
        return f"{next(iter(both))} is in data.path too, so it is not held out." if both else None

    def fingerprint(self) -> str:
        """Identifies the training tokens and their mixture, wherever the files are. Checkpoints store this text."""
        if self._data.synthetic:
            return "synthetic"
        prints = [trained.fingerprint(self._data.mask_documents) for trained, _ in self._parts]
        if len(prints) == 1:
            return prints[0]
        return "; ".join(f"{own} x {weight / sum(self._weights):.12g}" for own, weight in zip(prints, self._weights))

    @property
    def _weights(self) -> list[float]:
        return [source.weight for source in self._data.path] if self._data.path else [1.0]

    @cached_property
    def _parts(self) -> list[tuple[Stream, Stream]]:
        """For each source, the part that is trained on and the part at its end that is held out."""
        data, model = self._data, self._config.model
        if data.path:
            streams = [self.sources.stream(source.path, "data.path") for source in data.path]
        elif model.pretrained:
            raise InputError("data.path is required with model.pretrained")
        else:
            streams = [self.sources.builtin()]
        edges = [len(stream) - round(len(stream) * data.eval_fraction) for stream in streams]
        return [(stream.part(0, edge), stream.part(edge, len(stream))) for stream, edge in zip(streams, edges)]

    def _overlap(self) -> dict[Path, bool]:
        """The held-out files that are trained on too, and whether `data.path` names each by itself."""
        if not self._data.eval_path:
            return {}
        trained_on: dict[Path, bool] = {}
        for pattern in (pattern for source in self._data.path or () for pattern in source.path):
            with suppress(InputError):  # to evaluate, the training data need not be at hand
                paths = expand(pattern)
                trained_on |= {path.resolve(): len(paths) == 1 for path in paths}
        held = _files(self._data.eval_path)
        return {path: trained_on[path.resolve()] for path in held if path.resolve() in trained_on}


def _files(patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in expand(pattern)]


def require_masking(config: Config, layout: Layout) -> None:
    """Refuses to keep documents apart with a model whose attention would not."""
    is_masked = "positions" in layout.block_reads and layout.masks_documents
    if config.data.mask_documents and not is_masked:
        raise InputError(f"data.mask_documents: {config.model.family} does not give its attention the positions")


def placed_batches(row: Callable[[int], Row], steps: range, planned: Batch) -> Generator[Batch, None, None]:
    """Batches on the devices, as `planned` describes them. Each host reads only its own rows."""
    own = hosts.own_rows(planned["inputs"])
    with closing(batches(row, planned["inputs"].shape[0], steps, own)) as reader:
        for batch in reader:
            yield {name: hosts.from_own_rows(batch[name], own, whole) for name, whole in planned.items()}
