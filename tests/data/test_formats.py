import gzip
import io
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from spmdplan import InputError
from support.tokens import CODES, bare, ids_of, index, llm_c, megatron, stream_of

SEQUENCES = [[5, 6, 7], [8], [9, 10]]
IDS = [5, 6, 7, 8, 9, 10]
INDEX, TOKENS = index([3, 1, 2], "<u2"), np.array(IDS, "<u2").tobytes()


def starts(path):
    return np.flatnonzero(stream_of(path).opens_document(0, len(IDS))).tolist()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("dtype", CODES)
def test_a_megatron_pair_is_read_by_its_prefix_or_either_file(dtype):
    megatron("data/a.v1", SEQUENCES, dtype, boundaries=[0, 2, 3], modes=dtype == "<i4")
    for path in ("data/a.v1", "data/a.v1.bin", "data/a.v1.idx", "data", "data/*"):
        assert ids_of(path) == IDS
    assert starts("data") == [0, 4]


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_an_llm_c_file_is_told_by_its_header_whatever_its_name(dtype):
    for name in ("a.bin", "shard"):
        Path(name).write_bytes(llm_c(IDS, dtype))
        assert ids_of(name) == IDS


def test_older_paddlenlp_files_give_their_tokens_and_documents():
    np.save("a_ids.npy", np.array(IDS, "int32"))
    np.savez("a_idx.npz", lens=[3, 1, 2], docs=[0, 1, 3])
    assert ids_of("a") == ids_of(".") == IDS
    assert starts("a") == [0, 3]


def test_nothing_is_unpickled():
    class Mark:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    bare("nano/train.bin", IDS)
    Path("nano/meta.pkl").write_bytes(pickle.dumps(Mark()))
    Path("nano/README.md").write_text("about")
    assert ids_of("nano") == IDS
    np.save("objects.npy", np.array([Mark()]))
    np.save("a_ids.npy", IDS)
    np.savez("a_idx.npz", lens=np.array([Mark()]))
    for path in ("nano/meta.pkl", "objects.npy", "a"):
        with pytest.raises(InputError):
            ids_of(path)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"corpus.txt": b"text"}, "corpos.txt", "corpos.txt does not exist; did you mean corpus.txt?"),
        ({"a.bin": bytes(21)}, "a.bin", "odd number of bytes"),
        ({"a.bin": np.arange(200, dtype="<u4").tobytes()}, "a.bin", "wider than uint16"),
        ({"a.bin": b"plain words " * 50}, "a.bin", "holds text"),
        ({"a.bin": llm_c(IDS, "<u2")[:-2]}, "a.bin", "a.bin is cut short"),
        ({"a.bin": TOKENS, "a.idx": INDEX[:-3]}, "a", "a.idx is cut short"),
        ({"a.bin": TOKENS, "a.idx": INDEX[:20]}, "a", "a.idx is cut short"),
        ({"a.bin": TOKENS[:-2], "a.idx": INDEX}, "a", "one is cut short, or they are not a pair"),
        ({"a.bin": TOKENS * 2, "a.idx": INDEX}, "a", "one is cut short, or they are not a pair"),
        ({"a.bin": TOKENS, "a.idx": b"something else entirely, and long enough"}, "a", "not a Megatron index"),
        ({"a.idx": INDEX}, "a", "cannot read a.bin"),
        ({"a.npy": npy(np.ones(9))}, "a.npy", "must hold whole numbers"),
        ({"a.npy": npy(np.array([1, -100, 2]))}, "a.npy", "token id -100 at position 1 is negative"),
        ({"a.PT.GZ": gzip.compress(b"weights")}, "a.PT.GZ", ".PT files are not read"),
        ({"a.bin": b"\x28\xb5\x2f\xfd" + bytes(8)}, "a.bin", "is zstd or Arrow, and .bin is for bare tokens"),
        ({"tokens": np.array([40, 9000, 300], "<u2").tobytes()}, "tokens", "name bare uint16 tokens .bin"),
        ({"a.bin": b"version https://git-lfs.github.com/spec/v1"}, "a.bin", "Git LFS pointer"),
        ({"a.bin": bytes(40), "notes": b"about"}, ".", "mixes text (notes) with token ids (a.bin)"),
    ],
)
def test_a_file_that_would_be_misread_is_refused_with_its_cause(files, path, message):
    for name, content in files.items():
        Path(name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        ids_of(path)


@pytest.mark.parametrize("name", ["news.pt.txt", "news.pt.txt.gz", "from.csv.text", "a.tar.md"])
def test_only_the_last_suffix_or_the_one_before_gz_tells_a_format(name):
    Path(name).write_bytes(gzip.compress(b"text") if name.endswith(".gz") else b"text")
    assert ids_of(name) == list(b"text")
