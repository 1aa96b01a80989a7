"""Text as people save it, and the built-in corpus."""

import codecs
import importlib
import sysconfig
from pathlib import Path

from spmdplan.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(start: bytes) -> str:
    return next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), "utf-8")


def decode(raw: bytes, name: str) -> str:
    """UTF-8, or whatever a byte order mark says, with every line ending made a line feed."""
    encoding = encoding_of(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name} is not {encoding.upper()} text, at line {line}; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes, so it is binary or unmarked UTF-16; save text as UTF-8")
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
