"""The tokens that a config's `[data]` table means."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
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
from spmdplan.data.origin import note_of, origin_of
from spmdplan.data.stream import Stream
from spmdplan.data.tokenizer import Tokenizer, open_tokenizer
from spmdplan.errors import InputError
from spmdplan.report.progress import tokenizing
from spmdplan.runtime import hosts

Batch = dict[str, Any]

_PROBED = 4096  # ids at a file's start, which show whether it holds bytes


class Feed:
    """Each part is opened and checked when it is first asked for."""

    def __init__(self, config: Config) -> None:
        self._config, self._data = config, config.data
        self.has_read_text = self._is_training = False
        self._token_files: dict[Path, TokenFile] = {}

    def rows(self) -> Callable[[int], Row]:
        data, seed = self._data, self._config.train.seed
        self._is_training = True
        if data.synthetic:
            return synthetic_rows(data.seq_len, self._config.model.sizes.vocab, seed, data.mask_documents)
        streams = [trained for trained, _ in self._parts]
        if (both := self._overlap()) and (swept := [path for path, is_named in both.items() if not is_named]):
            raise InputError(f"{swept[0]} is in data.path and in data.eval_path, so it would not be held out")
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
        self._require_one_tokenizer()
        return streams

    def summary(self) -> str:
        """What is trained on, for the user to recognise."""
        data, train = self._data, self._config.train
        if data.synthetic:
            return "Data: random tokens."
        names = [path.name for source in data.path or () for path in _files(source.path)] or ["the built-in corpus"]
        files = ", ".join(names[:4]) + f" and {len(names) - 4:,} more" * (len(names) > 4)
        count, end = (
            sum(len(trained) for trained, _ in self._parts),
            self._tokenizer.end if self.has_read_text else None,
        )
        text = (
            f"Data: {count:,} tokens of {files}" + f", with text read as {self._config.tokenizer}" * self.has_read_text
        )
        text += f" and ended by id {end}" * (end is not None)
        return f"{text}. The run takes {(train.steps or 0) * train.global_batch * data.seq_len / count:,.2f} epochs."

    def warning(self) -> str | None:
        both = self._overlap()
        return f"{next(iter(both))} is in data.path too, so it is not held out." if both else None

    def fingerprint(self) -> str:
        """Of what is trained on, wherever it is kept."""
        if self._data.synthetic:
            return "synthetic"
        prints = [trained.fingerprint(self._data.mask_documents) for trained, _ in self._parts]
        shares = [f" x {weight / sum(self._weights):.12g}" * (len(prints) > 1) for weight in self._weights]
        return "; ".join(own + share for own, share in zip(prints, shares))

    def tokenizer(self) -> Tokenizer | None:
        """The one that made the tokens, if that is known: small ids are taken for bytes. Ask after reading the data."""
        if self.has_read_text or self._data.tokenizer:
            is_known = True
        elif pretrained := self._config.model.pretrained:
            is_known = optional_file(pretrained, "tokenizer.json") is not None
        else:
            is_known = bool(self._token_files) and not self._beyond_bytes()
        return self._tokenizer if is_known else None

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        try:
            return open_tokenizer(self._config.tokenizer)
        except InputError as error:
            advice = "" if self._data.tokenizer else '; name another, such as "bytes"'
            raise InputError(f"data.tokenizer: {error}{advice}") from None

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

    def _overlap(self) -> dict[Path, bool]:
        """The held-out files that are trained on too, and whether `data.path` names each by itself."""
        trained_on: dict[Path, bool] = {}
        for pattern in (pattern for source in self._data.path or () for pattern in source.path):
            with suppress(InputError):  # to evaluate, the training data need not be at hand
                paths = expand(pattern)
                trained_on |= {path.resolve(): len(paths) == 1 for path in paths}
        held = _files(self._data.eval_path or ())
        return {path: trained_on[path.resolve()] for path in held if path.resolve() in trained_on}

    def _beyond_bytes(self) -> list[Path]:
        return [path for path, file in self._token_files.items() if (file.ids[:_PROBED] > 255).any()]

    def _require_one_tokenizer(self) -> None:
        config = self._config
        if self.has_read_text and not (self._data.tokenizer or config.model.pretrained) and self._beyond_bytes():
            raise InputError(
                f"{self._beyond_bytes()[0]} holds a tokenizer's ids, and the text beside it would be read as bytes; "
                "name that tokenizer as data.tokenizer"
            )
        origins = {path: origin for path in self._token_files if (origin := origin_of(path))}
        if not origins:
            return
        first, tokenizer = next(iter(origins.values())), self.tokenizer()
        is_named = tokenizer and (self.has_read_text or self._data.tokenizer or config.model.pretrained)
        name, wanted = (
            (config.tokenizer, tokenizer.vocabulary) if tokenizer and is_named else (first.tokenizer, first.vocabulary)
        )
        for path, origin in origins.items():
            if origin.vocabulary != wanted:
                raise InputError(
                    f"{path} was tokenized as {origin.tokenizer}, and this run's tokenizer is {name}; "
                    f"tokenize it again with --tokenizer, or if the two agree, remove {note_of(path)}"
                )

    def _stream(self, patterns: Sequence[str], key: str) -> Stream:
        files: list[TokenFile] = []
        for pattern in patterns:
            opened = [(path, open_tokens(path)) for path in expand(pattern)]
            kinds = [list(run) for _, run in groupby(opened, lambda entry: entry[1] is None)]
            if len(kinds) > 1:  # most likely a README beside token files
                text, tokens = sorted((kinds[0][0], kinds[1][0]), key=lambda entry: entry[1] is not None)
                raise InputError(f"{key}: {pattern} mixes text ({text[0]}) with token ids ({tokens[0]}); use a glob")
            self._token_files |= {path: file for path, file in opened if file}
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
        is_suspect = self._is_training and config.tokenizer != config.model.pretrained
        if is_suspect and tokenizer.size > config.model.sizes.vocab:
            raise InputError(
                f"model.vocab = {config.model.sizes.vocab} is too small for data.tokenizer = {config.tokenizer!r}; "
                f"use at least {tokenizer.size}"
            )
        self.has_read_text = True
        return Encoder(tokenizer, self._data.text_field, tokenizing)


def _files(patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in expand(pattern)]


def placed_batches(row: Callable[[int], Row], steps: range, planned: Batch) -> Generator[Batch, None, None]:
    """Batches on the devices, as `planned` describes them. Each host reads only its own rows."""
    own = hosts.own_rows(planned["inputs"])
    with closing(batches(row, planned["inputs"].shape[0], steps, own)) as reader:
        for batch in reader:
            yield {name: hosts.from_own_rows(batch[name], own, whole) for name, whole in planned.items()}
