"""The tokens that a config's `[data]` table means."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from spmdplan.config.load import Config
from spmdplan.data.batches import Row, batches, synthetic_rows, training_rows
from spmdplan.data.encoder import Encoder
from spmdplan.data.formats import expand, open_tokens
from spmdplan.data.hub import optional_file
from spmdplan.data.mapped import TokenFile
from spmdplan.data.stream import Stream
from spmdplan.data.tokenizer import Tokenizer, open_tokenizer
from spmdplan.errors import InputError
from spmdplan.report.progress import tokenizing
from spmdplan.runtime import hosts

Batch = dict[str, Any]


class Feed:
    """Each part is opened and checked when it is first asked for."""

    def __init__(self, config: Config) -> None:
        self._config, self._data = config, config.data
        self._has_read_text = False

    def rows(self) -> Callable[[int], Row]:
        data, seed = self._data, self._config.train.seed
        if data.synthetic:
            return synthetic_rows(data.seq_len, self._config.model.sizes.vocab, seed, data.mask_documents)
        streams = [trained for trained, _ in self._parts]
        trained_on = {path.resolve() for source in data.path or () for path in _files(source.path)}
        if both := [path for path in _files(data.eval_path or ()) if path.resolve() in trained_on]:
            raise InputError(f"{both[0]} is in data.path and in data.eval_path, so it would not be held out")
        self.held_out()
        return training_rows(streams, self._weights, data.seq_len, data.mask_documents, seed if data.shuffle else None)

    def held_out(self) -> list[Stream]:
        data = self._data
        if data.eval_path:
            streams = [self._stream(data.eval_path, "data.eval_path")]
        else:
            streams = [held for _, held in self._parts] if data.eval_fraction else []
        if streams and max(map(len, streams)) < 2:
            key = "data.eval_path" if data.eval_path else f"data.eval_fraction = {data.eval_fraction}"
            raise InputError(f"{key} holds out fewer than 2 tokens, so there is nothing to predict")
        return streams

    def fingerprint(self) -> str:
        """Of what is trained on, wherever it is kept."""
        if self._data.synthetic:
            return "synthetic"
        prints = [trained.fingerprint(self._data.mask_documents) for trained, _ in self._parts]
        shares = [f" x {weight / sum(self._weights):.12g}" * (len(prints) > 1) for weight in self._weights]
        return "; ".join(own + share for own, share in zip(prints, shares))

    def tokenizer(self) -> Tokenizer | None:
        """The one that made the tokens, if that is known: a token file does not say. Ask after reading the data."""
        pretrained = self._config.model.pretrained
        is_known = self._has_read_text or self._data.tokenizer
        return self._tokenizer if is_known or (pretrained and optional_file(pretrained, "tokenizer.json")) else None

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return open_tokenizer(self._config.tokenizer)

    @property
    def _weights(self) -> list[float]:
        return [source.weight for source in self._data.path] if self._data.path else [1.0]

    @cached_property
    def _parts(self) -> list[tuple[Stream, Stream]]:
        """For each source, what is trained on, and the end of it that is held out."""
        data, model = self._data, self._config.model
        if data.path:
            streams = [self._stream(source.path, "data.path") for source in data.path]
        elif model.pretrained:
            raise InputError("data.path is required with model.pretrained")
        else:
            streams = [Stream([self._encoder().builtin()], model.sizes.vocab)]
        edges = [len(stream) - round(len(stream) * data.eval_fraction) for stream in streams]
        return [(stream.part(0, edge), stream.part(edge, len(stream))) for stream, edge in zip(streams, edges)]

    def _stream(self, patterns: Sequence[str], key: str) -> Stream:
        files: list[TokenFile] = []
        for pattern in patterns:
            opened = [(path, open_tokens(path)) for path in expand(pattern)]
            kinds = [list(run) for _, run in groupby(opened, lambda entry: entry[1] is None)]
            if len(kinds) > 1:  # most likely a README beside token files
                text, tokens = sorted((kinds[0][0], kinds[1][0]), key=lambda entry: entry[1] is not None)
                raise InputError(f"{key}: {pattern} mixes text ({text[0]}) with token ids ({tokens[0]}); use a glob")
            files += [file for _, file in opened if file] or [self._encoder().cached([path for path, _ in opened])]
        end_id = self._data.end_id
        if self._data.mask_documents and end_id is None and (bare := [f for f in files if f.documents is None]):
            tokenizer = self.tokenizer()
            if (end_id := tokenizer.end if tokenizer else None) is None:
                raise InputError(
                    f"data.mask_documents: {bare[0].name} does not record its documents; "
                    "set data.end_id to the id that ends each"
                )
        return Stream(files, self._config.model.sizes.vocab, end_id)

    def _encoder(self) -> Encoder:
        config, tokenizer = self._config, self._tokenizer
        # A pretrained model's own tokenizer may have added tokens that no text gives. Each id is checked anyway.
        if tokenizer.size > config.model.sizes.vocab and config.tokenizer != config.model.pretrained:
            raise InputError(
                f"model.vocab = {config.model.sizes.vocab} is too small for data.tokenizer = {config.tokenizer!r}; "
                f"use at least {tokenizer.size}"
            )
        self._has_read_text = True
        return Encoder(tokenizer, self._data.text_field, tokenizing)


def _files(patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in expand(pattern)]


def placed_batches(row: Callable[[int], Row], steps: range, planned: Batch) -> Generator[Batch, None, None]:
    """Batches on the devices, as `planned` describes them. Each host reads only its own rows."""
    own = hosts.own_rows(planned["inputs"])
    with closing(batches(row, planned["inputs"].shape[0], steps, own)) as reader:
        for batch in reader:
            yield {name: hosts.from_own_rows(batch[name], own, whole) for name, whole in planned.items()}
