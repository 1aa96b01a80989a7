import gzip
import json
import os
import re
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import spmdplan
from spmdplan import InputError
from spmdplan.data import documents, records
from spmdplan.data.encoder import Encoder
from support.tokens import feed, ids_of, index, stream_of, trained_tokenizer

TEXTS = ["naïve café\n第二行\n\nend\n", "מרם\u2028שמש 🙂", "the last"]
BYTES = list("".join(TEXTS).encode())


def json_lines(field="text", **options):
    return "".join(json.dumps({"id": n, field: text}, **options) + "\n" for n, text in enumerate(TEXTS))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_gives_the_same_tokens_however_it_was_saved(encoding, ending):
    saved = {"a [1].txt": "".join(TEXTS), "a.jsonl": "\n" + json_lines(ensure_ascii=False).replace("}\n", "}\n \n")}
    for name, text in saved.items():
        raw = text.replace("\n", ending).encode(encoding)
        Path(name).write_bytes(raw)
        Path(f"{name}.gz").write_bytes(gzip.compress(raw))
        assert ids_of(name) == ids_of(f"{name}.gz") == BYTES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_mark_of_either_byte_order_is_dropped_only_at_the_start(encoding):
    Path("a.txt").write_bytes("\ufeffa\ufeffb".encode(encoding))
    assert ids_of("a.txt") == list("a\ufeffb".encode())


@pytest.mark.parametrize("field", ["text", "content", "Story"])
def test_records_are_found_by_content_under_any_one_text_field(field):
    Path("lines").write_text(json_lines(field))
    parquet.write_table(pyarrow.table({"id": [1, 2, 3], field: TEXTS}), "table", row_group_size=2)
    for name in ("lines", "table"):
        assert ids_of(name) == BYTES
        assert stream_of(name).opens_document(0, len(BYTES)).sum() == 3


def test_a_label_beside_ready_made_ids_is_not_taken_for_the_text():
    parquet.write_table(pyarrow.table({"source": ["web"], "input_ids": [[1, 2]]}), "a.parquet")
    with pytest.raises(InputError, match='has no field "text"'):
        ids_of("a.parquet")


def test_tokenize_writes_the_megatron_pair_of_what_the_tokenizer_gives():
    tokenizer, _ = trained_tokenizer(), Path("a.jsonl").write_text(json_lines())
    wanted = [[*tokenizer.encode(text).ids, tokenizer.token_to_id("<|endoftext|>")] for text in TEXTS]
    tokenizer.enable_truncation(2)
    tokenizer.save("tokenizer.json")
    assert spmdplan.tokenize("a.jsonl", "out/a", tokenizer="tokenizer.json") == sum(map(len, wanted))
    assert Path("out/a.idx").read_bytes() == index(list(map(len, wanted)), "<u2")
    assert Path("out/a.bin").read_bytes() == np.concatenate(wanted).astype("<u2").tobytes()
    assert ids_of("a.jsonl", tokenizer="tokenizer.json") == ids_of("out/a")
    with pytest.raises(InputError, match="already exists"):
        spmdplan.tokenize("a.jsonl", "out/a")


def test_ids_of_two_tokenizers_are_never_one_runs_data():
    trained_tokenizer(), Path("a.txt").write_text(Path(__file__).read_text())
    spmdplan.tokenize("a.txt", "bytes")
    spmdplan.tokenize("a.txt", "trained", tokenizer="tokenizer.json")
    for path, data, message in (
        ("bytes", {"tokenizer": "tokenizer.json"}, "bytes.bin was tokenized as bytes"),
        (["trained", "bytes"], {}, "bytes.bin was tokenized as bytes"),
        ("trained", {"eval_path": "a.txt"}, "the text beside it would be read as bytes"),
    ):
        with pytest.raises(InputError, match=message):
            feed(path, **data).rows()
    assert feed(["bytes", "a.txt"]).rows() and feed(["trained", "a.txt"], tokenizer="tokenizer.json").rows()


def test_a_long_document_is_tokenized_in_pieces_as_it_would_be_whole(monkeypatch):
    monkeypatch.setattr(documents, "_PIECE", 500)
    tokenizer, text = trained_tokenizer(), Path(json.__file__).read_text()
    Path("a.txt").write_text(text)
    assert ids_of("a.txt", tokenizer="tokenizer.json")[:-1] == tokenizer.encode(text).ids


def test_text_is_tokenized_once_and_again_when_it_changes(monkeypatch):
    writes, write = [], Encoder.write
    monkeypatch.setattr(Encoder, "write", lambda *arguments: writes.append(1) or write(*arguments))
    Path("a.txt").write_text("one")
    assert ids_of("a.txt") == ids_of("a.txt") == list(b"one")
    before = os.stat("a.txt")
    Path("a.txt").write_text("two")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids_of("a.txt") == list(b"two")
    assert len(writes) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ok\nok\ncafé\n".encode("cp1252"), "a.txt is not UTF-8 text, at line 3"),
        ("a.txt", "plain text".encode("utf-16-le"), "unmarked UTF-16"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: not a JSON object"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}', "a.jsonl, line 2: 'text' is null"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', "a.jsonl, line 2 has no field 'text'"),
        ("a.jsonl", b'{"q": "a", "a": "b"}', "set data.text_field"),
        ("a.jsonl", b'{"text": "' + b"a" * 200 + b'"}', "line 1: the record is over the limit of 100"),
        ("a.json", b'[{"text": "a"},\n"b"]', "a.json, line 2 (record 2): not a record"),
        ("a.json", b'[{"role": "user", "content": "a"}]', "not a record"),
        ("a.json", b'[{"text": "a"},\n{"text" "b"}]', "a.json, line 2 (record 2): not valid JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "not valid JSON"),
        ("a.csv", b'text,id\n"a\nb",1\nc,d,2\n', "a.csv, line 4 has 3 cells, and the first row names 2"),
        ("a.csv", b'text,id\na,1\n"b,2\nc,3\n', "a.csv, line 3: not valid CSV"),
        ("a.csv", b"one document\nand another\n", "The first row must name the columns"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "give `train` the file as it is"),
        ("a.jsonl", b'{"instruction": "a", "output": "b"}', "give `train` the file as it is"),
        ("a.jsonl.zst", pyarrow.compress(json_lines().encode(), "zstd", asbytes=True)[:-4], "cut short or damaged"),
        ("a.arrow", b"ARROW1 and no more", "cut short or damaged"),
        ("a.jsonl.gz", gzip.compress(json_lines().encode())[:-12], "cut short"),
        ("a.parquet", b"PAR1 and no more", "cut short or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_that_cannot_be_read_is_refused_and_leaves_no_file(name, content, message, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        spmdplan.tokenize(name, "out/a")
    assert not list(Path("out").iterdir())
