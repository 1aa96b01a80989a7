"""Text to ids and back: as UTF-8 bytes, or through any Hugging Face `tokenizer.json`."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spmdplan.data.hub import hub_file, is_local, optional_file, read_json
from spmdplan.data.text import decode
from spmdplan.errors import InputError

BYTES = "bytes"
_MAIN, _SETTINGS = "tokenizer.json", ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
_TEMPLATE = "chat_template.jinja"
FILES = (_MAIN, _TEMPLATE, *_SETTINGS)
_USUAL_ENDS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")


class Tokenizer(ABC):
    size: int
    digest: str  # a hash of all that decides the ids
    vocabulary: str  # a hash of what each id means
    opening: Sequence[int] = ()  # what comes before each document
    end: int | None = None  # the id that follows each document
    begin: int | None = None  # the id of `bos_token`, whether or not documents open with it

    @abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """The ids of each text, without `opening` and `end`."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the files from which transformers, and `open_tokenizer`, load it."""


class _Bytes(Tokenizer):
    size, digest, vocabulary = 256, BYTES, BYTES

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        """Bytes need no files."""


class _Trained(Tokenizer):
    def __init__(self, main: Path, settings: dict[str, Path], template: Path | None) -> None:
        import tokenizers

        text = decode(main.read_bytes(), str(main))
        try:
            self._model = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{main} is not a tokenizer.json: {error}") from None
        # A saved tokenizer may have truncation or padding turned on, which would silently change every document.
        self._model.no_truncation()
        self._model.no_padding()
        self._text, self._settings = text, {name: read_json(path) for name, path in settings.items()}
        self._template = decode(template.read_bytes(), str(template)) if template else None
        self.size = max(self._model.get_vocab().values()) + 1
        # Without the added tokens, which a model's chat version renames.
        entries = sorted(self._model.get_vocab(with_added_tokens=False).items())
        self.vocabulary = hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16]

        self.begin, self.end = self._special("bos_token"), self._special("eos_token", *_USUAL_ENDS)
        probe = self._model.encode("a")
        first_ordinary = [*probe.special_tokens_mask, 0].index(0)
        self.opening = probe.ids[:first_ordinary]
        self.digest = hashlib.sha256(f"{self.end} {text}".encode()).hexdigest()

    def _special(self, key: str, *usual: str) -> int | None:
        """The id of the token that the settings give under `key`, or else of the first usual token that exists."""
        declared = (settings.get(key) for settings in self._settings.values())
        names = [name.get("content") if isinstance(name, dict) else name for name in declared]
        ids = (self._model.token_to_id(name) for name in (*names, *usual) if isinstance(name, str))
        return next((found for found in ids if found is not None), None)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(own.ids, np.int32) for own in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / _MAIN).write_text(self._text, encoding="utf-8")
        if self._template:
            (folder / _TEMPLATE).write_text(self._template, encoding="utf-8")
        plain: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        if self.end is not None:
            plain["eos_token"] = self._model.id_to_token(self.end)
        for name, settings in ({_SETTINGS[0]: plain} | self._settings).items():
            (folder / name).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def open_tokenizer(source: str, revision: str | None = None) -> Tokenizer:
    """`source` is "bytes", a tokenizer.json, a folder that holds one, or a name on the hub, at `revision`."""
    if source.strip().lower() == BYTES:
        return _Bytes()
    path = Path(source).expanduser()
    if path.is_file():
        main = path
        home = str(path.absolute().parent) if path.name == _MAIN else None
    elif is_local(source) and not path.is_dir():
        raise InputError(f"the tokenizer {source} does not exist")
    else:
        main, home = hub_file(source, _MAIN, revision), source
    settings = {name: file for name in _SETTINGS if home and (file := optional_file(home, name, revision))}
    return _Trained(main, settings, optional_file(home, _TEMPLATE, revision) if home else None)
