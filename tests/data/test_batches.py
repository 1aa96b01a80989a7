import re
import resource
from pathlib import Path

import numpy as np
import pytest

from spmdplan import InputError
from spmdplan.data.batches import CHECKED_PREFIX, SyntheticWindows, Windows, batches
from spmdplan.data.formats import open_files
from spmdplan.data.text import builtin_corpus

TEXT = "naïve café\n第二行\n\nend\n"


def windows(*paths, length=4, vocab=1000):
    return Windows(open_files(paths), length, vocab)


def tokens(name, ids, dtype="<u2"):
    Path(name).parent.mkdir(exist_ok=True)
    np.asarray(ids, dtype).tofile(name)
    return name


def test_files_form_one_stream_whose_windows_wrap_into_epochs():
    for name, ids in (("b", []), ("c", range(6, 14)), ("a", range(6)), (".hidden", [9])):
        tokens(f"shards/{name}.bin", ids)
    for path in ("shards", "shards/*.bin"):
        first, second = batches(windows(path), 2, 2, None)
        assert first["inputs"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert second["targets"].tolist() == [[9, 10, 11, 12], [1, 2, 3, 4]]
    assert windows("shards/a")[0].tolist() == [0, 1, 2, 3, 4]


def test_each_epoch_is_a_new_permutation_that_depends_on_the_seed_alone():
    source = windows(tokens("a.bin", range(81)))

    def order(rows, seed):
        return np.concatenate(
            [batch["inputs"][:, 0] // 4 for batch in batches(source, rows, 40 // rows, seed)]
        ).tolist()

    found = order(8, 0)
    assert sorted(found[:20]) == sorted(found[20:]) == list(range(20))
    assert found[:20] != found[20:]
    assert found == order(5, 0) != order(8, 2**32 - 1)


def test_more_token_files_than_may_be_open_at_once_are_read():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    names = [tokens(f"shards/{number:03}.bin", [number]) for number in range(300)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert windows(*names, length=299)[0].tolist() == list(range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_synthetic_tokens_cover_the_vocabulary_and_repeat_with_the_seed():
    [first, second], [again] = (list(batches(SyntheticWindows(64, 7, 3), 4, steps, None)) for steps in (2, 1))
    assert set(first["inputs"].flat) == set(range(7))
    assert first["inputs"].tolist() == again["inputs"].tolist() != second["inputs"].tolist()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_gives_the_same_bytes_however_it_was_saved(encoding, ending):
    Path("a [1].txt").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert open_files(["a [1].txt"])[0].text == TEXT.encode()


def test_the_built_in_corpus_is_the_running_pythons_own():
    corpus = builtin_corpus()
    assert Path(re.__file__).parents[1].joinpath("argparse.py").read_bytes() in corpus
    assert b'The "assert" statement' in corpus


def test_an_id_beyond_the_vocabulary_is_found_in_the_prefix_at_once_and_elsewhere_in_its_batch():
    with pytest.raises(
        InputError,
        match=r"a\.bin: token id 1000 at position 7 is beyond model\.vocab = 1000; use at least 1001",
    ):
        windows(tokens("a.bin", [0] * 7 + [1000]))
    late = windows(tokens("b.bin", [0] * (CHECKED_PREFIX + 5) + [2000] + [0] * CHECKED_PREFIX), length=CHECKED_PREFIX)
    reader = batches(late, 1, 2, None)
    next(reader)
    with pytest.raises(InputError, match=f"token id 2000 at position {CHECKED_PREFIX + 5}"):
        next(reader)


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"corpus.txt": b"text"}, "corpos.txt", "corpos.txt does not exist; did you mean corpus.txt?"),
        (
            {"a.txt": b"abcd"},
            "a.txt",
            "a.txt is too short: 4 tokens, where data.seq_len = 4 needs 5; use data.seq_len = 3",
        ),
        ({"a.bin": b""}, "a.bin", "a.bin is too short: 0 tokens"),
        ({"a.bin": bytes(21)}, "a.bin", "odd number of bytes"),
        ({"a.bin": np.arange(200, dtype="<u4").tobytes()}, "a.bin", "wider than uint16"),
        ({"a.bin": np.array([20240520, 1, 0], "<i4").tobytes()}, "a.bin", "llm.c header"),
        (
            {"a.bin": bytes(40), "a.idx": b"MMIDIDX\0\0\1" + bytes(7) + b"\4"},
            "a",
            "a.idx does not say that a.bin holds uint16",
        ),
        ({"a.txt": "ok\ncafé\n".encode("cp1252")}, "a.txt", "a.txt is not UTF-8 text, at line 2"),
        ({"a.txt": "plain text".encode("utf-16-le")}, "a.txt", "unmarked UTF-16"),
        ({"a.jsonl": b'{"text": "a"}'}, "a.jsonl", ".jsonl files are not supported"),
        ({"a.bin": bytes(40), "README": b"about"}, ".", "mixes text (README) with token ids (a.bin)"),
    ],
)
def test_a_file_that_would_be_misread_is_refused_with_its_cause(files, path, message):
    for name, content in files.items():
        Path(name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        windows(path)
