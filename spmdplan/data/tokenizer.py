"""Text to ids and back: as UTF-8 bytes, or through any Hugging Face `tokenizer.json`."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from spmdplan.data.chat_tokenizer import for_chats, rebuilt_steps
from spmdplan.data.hub import commit_of, hub_file, is_local, optional_file, read_json
from spmdplan.data.text import decode
from spmdplan.errors import InputError

BYTES = "bytes"
_MAIN, _SETTINGS = "tokenizer.json", ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
TEMPLATE, _TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
FILES = (_MAIN, TEMPLATE, *_SETTINGS)
_USUAL_ENDS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")


class Located(NamedTuple):
    ids: np.ndarray
    characters: Callable[[int], tuple[int, int]]  # the range of the text that the token at a place stands for


class Tokenizer(ABC):
    size: int
    digest: str  # a hash of all that decides the ids
    vocabulary: str  # a hash of what each id means
    opening: Sequence[int] = ()  # what comes before each document
    end: int | None = None  # the id that follows each document
    begin: int | None = None  # the id of `bos_token`, whether or not documents open with it
    doubles_opening: bool = False  # whether a text that has the opening gets it again
    templates: Mapping[str, str] = {}  # for chats, by name
    variables: Mapping[str, str] = {}  # what templates call the special tokens, such as `eos_token`
    special_tokens: Sequence[str] = ()
    chat_steps: str | None = None  # how chats are cut into words, if not as other text is

    def missing_opening(self, ids: np.ndarray) -> np.ndarray:
        has_it = not self.doubles_opening and ids[: len(self.opening)].tolist() == list(self.opening)
        return np.array([] if has_it else self.opening, np.int32)

    def missing_end(self, ids: np.ndarray) -> np.ndarray:
        return np.array([] if self.end is None or ids[-1:].tolist() == [self.end] else [self.end], np.int32)

    def with_template(self, source: str) -> Self:
        other = copy.copy(self)
        other.templates = {"default": source}
        return other

    def with_first_rules(self) -> Self:
        """As the first release tokenized, for the runs that it began."""
        return self

    def can_end(self, token: int) -> bool:
        """Whether generation could stop at this id, since ordinary text does not have it."""
        return False

    @abstractmethod
    def locate(self, texts: list[str]) -> list[Located]:
        """The ids of each chat's text, as transformers gives them."""

    @abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """The ids of each text, without `opening` and `end`."""

    @abstractmethod
    def decode(self, ids: Sequence[int], shows_special: bool = False) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the files from which transformers, and `open_tokenizer`, load it."""


class _Bytes(Tokenizer):
    size, digest, vocabulary = 256, BYTES, BYTES

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def locate(self, texts: list[str]) -> list[Located]:
        def located(ids: np.ndarray) -> Located:
            counts = np.cumsum(ids & 0xC0 != 0x80)  # a byte of the form 10xxxxxx continues a character
            return Located(ids.astype(np.int32), lambda at: (counts[at] - 1, counts[at]))

        return [located(ids) for ids in self.encode(texts)]

    def decode(self, ids: Sequence[int], shows_special: bool = False) -> str:
        return bytes(ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        """Bytes need no files of their own."""
        if self.templates:
            folder.mkdir(exist_ok=True)
            (folder / TEMPLATE).write_text(self.templates["default"], encoding="utf-8")


class _Trained(Tokenizer):
    def __init__(self, main: Path, settings: dict[str, Path], templates: dict[str, Path]) -> None:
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
        in_files = {name: decode(path.read_bytes(), str(path)) for name, path in templates.items()}
        self._own_templates = _templates_in(self._settings.get(_SETTINGS[0], {}))
        self.templates = in_files or self._own_templates
        self.chat_steps = rebuilt_steps(self._model, self._settings.get(_SETTINGS[0], {}))
        self.size = max(self._model.get_vocab().values()) + 1
        # Without the added tokens, which a model's chat version renames.
        entries = sorted(self._model.get_vocab(with_added_tokens=False).items())
        self.vocabulary = hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16]

        probe = self._model.encode("a")
        first_ordinary = [*probe.special_tokens_mask, 0].index(0)
        self.opening = probe.ids[:first_ordinary]
        closing = [own for own, is_added in zip(probe.tokens, probe.special_tokens_mask) if is_added][first_ordinary:]
        self.begin = self._special("bos_token")
        self._end_with(self._special("eos_token", *closing[:1], *_USUAL_ENDS))
        self._model.post_processor = None  # it has told what it adds, and may trim the spaces from tokens' ranges

    def with_first_rules(self) -> Self:
        other = copy.copy(self)
        other.doubles_opening = True
        other._end_with(self._special("eos_token", *_USUAL_ENDS))
        return other

    def _end_with(self, end: int | None) -> None:
        self.end, self.digest = end, hashlib.sha256(f"{end} {self._text}".encode()).hexdigest()
        main, older = self._saved_settings()[_SETTINGS[0]], self._settings.get(_SETTINGS[1], {})
        declared = older | main if "added_tokens_decoder" in main else main | older  # as transformers ranks them
        if isinstance(extra := main.get("extra_special_tokens"), dict):
            declared |= extra
        names = {key: own.get("content") if isinstance(own, dict) else own for key, own in declared.items()}
        self.variables = {key: own for key, own in names.items() if key.endswith("_token") and isinstance(own, str)}
        added = [own.content for own in self._model.get_added_tokens_decoder().values() if own.special]
        known = [own for own in self.variables.values() if self._model.token_to_id(own) is not None]
        self.special_tokens = sorted({*added, *known})

    @cached_property
    def _chat_model(self) -> Any:
        return for_chats(self._model, self.chat_steps, self.special_tokens)

    def can_end(self, token: int) -> bool:
        added = self._chat_model.get_added_tokens_decoder().get(token)
        return added is not None and bool(added.content.strip())

    def _special(self, key: str, *usual: str) -> int | None:
        """The id of the token that the settings give under `key`, or else of the first usual token that exists."""
        declared = (settings.get(key) for settings in self._settings.values())
        names = [name.get("content") if isinstance(name, dict) else name for name in declared]
        ids = (self._model.token_to_id(name) for name in (*names, *usual) if isinstance(name, str))
        return next((found for found in ids if found is not None), None)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(own.ids, np.int32) for own in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def locate(self, texts: list[str]) -> list[Located]:
        encoded = self._chat_model.encode_batch(texts, add_special_tokens=False)
        return [Located(np.array(own.ids, np.int32), own.token_to_chars) for own in encoded]

    def decode(self, ids: Sequence[int], shows_special: bool = False) -> str:
        return self._model.decode(list(ids), skip_special_tokens=not shows_special)

    def _saved_settings(self) -> dict[str, dict[str, Any]]:
        plain: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        if self.end is not None:
            plain["eos_token"] = self._model.id_to_token(self.end)
        return {_SETTINGS[0]: plain} | self._settings

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / _MAIN).write_text(self._text, encoding="utf-8")
        files = self._saved_settings()
        if self.templates != self._own_templates:  # so that no reader finds the one that was replaced
            files[_SETTINGS[0]] = main = {k: own for k, own in files[_SETTINGS[0]].items() if k != "chat_template"}
            if len(self.templates) == 1:
                (folder / TEMPLATE).write_text(self.templates["default"], encoding="utf-8")
            else:
                main["chat_template"] = [{"name": name, "template": own} for name, own in self.templates.items()]
        for name, settings in files.items():
            (folder / name).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _templates_in(settings: Mapping[str, Any]) -> dict[str, str]:
    """A tokenizer_config.json holds one template, or several with their names."""
    found = settings.get("chat_template") or {}
    if isinstance(found, list):
        found = {own.get("name"): own.get("template") for own in found if isinstance(own, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {str(name): own for name, own in named.items() if isinstance(own, str)}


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
        revision = None if is_local(source) else commit_of(main) or revision  # so that all its files are of one commit
    settings = {name: file for name in _SETTINGS if home and (file := optional_file(home, name, revision))}
    templates = {}
    if home and (default := optional_file(home, TEMPLATE, revision)):
        for_tools = optional_file(home, _TOOL_TEMPLATE, revision)
        templates = {"default": default} | ({"tool_use": for_tools} if for_tools else {})
    return _Trained(main, settings, templates)
