"""Reads plain text, JSON Lines and Parquet as documents, a bounded piece at a time."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from spmdplan.data.text import encoding_of
from spmdplan.errors import InputError, suggest

MAX_RECORD = 2**24  # characters in a line of JSON, or in a row's text
GZIP, PARQUET = b"\x1f\x8b\x08", b"PAR1"
_PIECE = 2**17
_USUAL_FIELDS = ("text", "content", "body", "document", "raw_content", "code")
_UNREADABLE = re.compile("[\0\ud800-\udfff]")
# Before a space between two words, and failing that after a lone line end: there tokenizers cut anyway.
_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\S)"))


class Piece(NamedTuple):
    text: str
    is_last: bool  # of its document


def pieces(path: Path, field: str | None, advance: Callable[[int], None]) -> Iterator[Piece]:
    """A plain file is one document, and so is each record. `advance` is told of each further run of bytes read."""
    try:
        with path.open("rb") as raw:
            start, done = raw.peek(4), 0
            found = _parquet(raw, path, field) if start.startswith(PARQUET) else _text(raw, start, path, field)
            for piece in found:
                advance(max(raw.tell() - done, 0))
                done = max(done, raw.tell())
                yield piece
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is a gzip file that is cut short or damaged") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def cut(blocks: Iterable[str]) -> Iterator[Piece]:
    """Cuts one document's text into pieces. An empty document has no pieces."""
    rest = ""
    for block in blocks:
        rest += block
        while len(rest) > _PIECE:
            at = next((found.end() for rule in _CUTS if (found := rule.match(rest, 0, _PIECE))), _PIECE)
            yield Piece(rest[:at], False)
            rest = rest[at:]
    if rest:
        yield Piece(rest, True)


def _text(raw: Any, start: bytes, path: Path, field: str | None) -> Iterator[Piece]:
    binary = gzip.GzipFile(fileobj=raw) if start.startswith(GZIP) else raw
    start = binary.read(4)
    binary.seek(0)
    if start.startswith(PARQUET):
        raise InputError(f"{path} is Parquet inside gzip; unpack it")
    encoding = encoding_of(start)
    if encoding.endswith(("-le", "-be")):  # a guess from NUL bytes, which bare uint16 tokens have too
        raise _not_text(path, "\0", 1)
    text = io.TextIOWrapper(binary, encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    line_number = 1

    def checked(read: Callable[[], str]) -> Iterator[str]:
        nonlocal line_number
        try:
            while block := read():
                if bad := _UNREADABLE.search(block):
                    raise _not_text(path, bad[0], line_number + block.count("\n", 0, bad.start()))
                yield block
                line_number += block.count("\n")
        except UnicodeError:
            raise InputError(
                f"{path} is not {encoding.upper()} text, from line {line_number} on; save it as UTF-8"
            ) from None

    # The first line that is not blank tells JSON Lines from plain text.
    lines = checked(lambda: text.readline(MAX_RECORD + 1))
    head: list[str] = []
    for line in lines:
        head.append(line if head else line.removeprefix("\ufeff"))
        if head[-1].strip():
            break
    telling_line = head[-1] if head else ""
    if _is_json_lines(path, telling_line):
        yield from _documents(_records(itertools.chain(head, lines), path), path, "line", field)
    else:
        line_number += telling_line.count("\n")
        yield from cut(itertools.chain(head, checked(lambda: text.read(_PIECE))))
    text.detach()


def _not_text(path: Path, character: str, line: int) -> InputError:
    cause = "holds NUL bytes, so it is binary or unmarked UTF-16" if character == "\0" else "is not UTF-8 text"
    return InputError(f"{path} {cause}, at line {line}; save text as UTF-8, and name bare uint16 tokens .bin")


def _is_json_lines(path: Path, first: str) -> bool:
    if re.search(r"\.(jsonl|ndjson|json)(\.gz)?$", path.name.lower()):
        return True
    if not re.match(r'\s*\{\s*"', first):
        return False
    try:
        return len(first) > MAX_RECORD or bool(json.loads(first, strict=False))
    except (ValueError, RecursionError):
        return False


def _records(lines: Iterable[str], path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD:
            raise InputError(f"{path}, line {number}: the record is over the limit of {MAX_RECORD:,} characters")
        if line := line.strip().removeprefix("\ufeff"):  # files that were joined each bring their own mark
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                record, cause = None, f" ({getattr(error, 'msg', 'it is too deep or too long')})"
            else:
                cause = ""
            if not isinstance(record, dict):
                raise InputError(
                    f'{path}, line {number}: not a JSON object{cause}; write one {{"text": ...}} on each line'
                )
            yield number, record


def _parquet(raw: Any, path: Path, field: str | None) -> Iterator[Piece]:
    import pyarrow  # slow to import
    from pyarrow import parquet

    def empty_value(column_type: Any) -> Any:
        if pyarrow.types.is_nested(column_type):
            return []
        return "" if "string" in str(column_type) else None

    try:
        file = parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        # The column is chosen as a JSON record's field is, from an empty record of the same shape.
        example = {column.name: empty_value(column.type) for column in file.schema_arrow}
        column = _field_of(example, field, str(path))
        rows = (
            row for batch in file.iter_batches(64, columns=[column], use_threads=False) for row in batch.to_pylist()
        )
        yield from _documents(enumerate(rows, 1), path, "row", column)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is a Parquet file that is cut short or damaged: {error}") from None


def _documents(records: Iterable[tuple[int, Any]], path: Path, unit: str, field: str | None) -> Iterator[Piece]:
    for number, record in records:
        where = f"{path}, {unit} {number}"
        field = _field_of(record, field, where)
        if not isinstance(text := record[field], str):
            raise InputError(f"{where}: {field!r} is {'null' if text is None else 'not text'}; remove the record")
        if len(text) > MAX_RECORD:
            raise InputError(f"{where}: the record is over the limit of {MAX_RECORD:,} characters")
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise InputError(f"{where}: {field!r} holds half of a surrogate pair, which is no character")
        yield from cut([text])


def _field_of(record: Mapping[str, Any], field: str | None, where: str) -> str:
    """The field that was asked for, or else one with a usual name, or else the only field that holds text.

    Beside a list or a structure, a record's only text may be no more than a label, so it is not taken.
    """
    if field is not None:
        if field not in record:
            raise InputError(f"{where} has no field {field!r}; {suggest(field, record) if record else 'it is empty'}")
        return field
    texts = [name for name, value in record.items() if isinstance(value, str)]
    usual = [name for wanted in _USUAL_FIELDS for name in record if name.strip().lower() == wanted]
    if usual or (len(texts) == 1 and not any(isinstance(value, list | dict) for value in record.values())):
        return (usual or texts)[0]
    names = ", ".join(map(repr, list(record)[:10])) or "none"
    raise InputError(f'{where} has no field "text"; set data.text_field, or --text-field, to one of its own: {names}')
