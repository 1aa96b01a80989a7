"""Text as people save it, and the built-in corpus."""

import importlib
import json
import sysconfig
from pathlib import Path

from spmdplan.errors import InputError


def encoding_of(start: bytes) -> str:
    """The encoding of a file with these first four bytes. Callers remove the byte order mark themselves."""
    return json.detect_encoding(start).removesuffix("-sig")


def decode(raw: bytes, name: str) -> str:
    """The text of a small file in UTF-8, UTF-16 or UTF-32, with every line ending made a line feed."""
    encoding = encoding_of(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name} is not {encoding.upper()} text, at line {line}; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes, so it is not text; save text as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def builtin_corpus() -> list[str]:
    """The running Python's own documentation topics and top-level library source: about 5 MB, with no download."""
    try:
        topics = importlib.import_module("pydoc_data.topics").topics
    except ImportError:  # some distributions leave it out
        topics = {}
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [*(topics[name] for name in sorted(topics)), *(p.read_text("utf-8", "replace") for p in sources)]
    return [f"{text}\n" for text in texts]
