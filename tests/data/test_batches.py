import re
import resource
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spmdplan import InputError
from spmdplan.data.batches import batches, synthetic_rows
from spmdplan.data.order import Mixture, shuffled
from spmdplan.data.stream import CHECKED_PREFIX
from spmdplan.data.text import builtin_corpus
from support.tokens import bare, feed, index, megatron


def firsts(row, numbers):
    return [int(row(number)["inputs"][0]) for number in numbers]


def test_files_form_one_stream_whose_windows_wrap_into_epochs():
    for name, ids in (("b", []), ("c", range(6, 14)), ("a", range(6)), (".hidden", [9])):
        bare(f"shards/{name}.bin", ids)
    for path in ("shards", "shards/*.bin", ["shards/a", "shards/c.bin"]):
        first, second = batches(feed(path).rows(), 2, range(2), [0, 1])
        assert first["inputs"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert second["targets"].tolist() == [[9, 10, 11, 12], [1, 2, 3, 4]]


def test_each_epoch_is_a_new_permutation_that_depends_on_the_seed_alone():
    bare("a.bin", range(81))
    found, again, other = (firsts(feed("a", shuffle=True, seed=seed).rows(), range(40)) for seed in (0, 0, 2**32 - 1))
    assert sorted(found[:20]) == sorted(found[20:]) == list(range(0, 80, 4))
    assert found[:20] != found[20:]
    assert found == again != other


def test_the_order_is_the_one_that_stored_runs_were_given():
    assert [shuffled(at, 10, "0 0 0") for at in range(10)] == [0, 7, 9, 6, 1, 8, 5, 4, 3, 2]
    assert [Mixture([3, 1, 1]).source_of(row)[0] for row in range(10)] == [0, 0, 1, 0, 2, 0, 0, 1, 0, 2]


@given(st.integers(1, 300))
@example(4097)
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(at, count, "key") for at in range(count)) == list(range(count))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5))
def test_a_mixture_keeps_to_its_weights_and_takes_each_sources_rows_in_turn(weights):
    taken = [0] * len(weights)
    for row in range(3 * sum(weights)):
        source, before = Mixture(weights).source_of(row)
        assert before == taken[source]
        taken[source] += 1
    assert taken == [3 * weight for weight in weights]


def test_a_mixture_of_files_draws_whole_rows_by_weight():
    sources = [{"path": bare(f"{n}.bin", [n] * 50), "weight": weight} for n, weight in ((1, 0.75), (2, 0.25))]
    assert sorted(firsts(feed(sources).rows(), range(8))) == [1] * 6 + [2] * 2


def test_a_host_reads_its_own_rows_of_a_later_step_and_no_others():
    read, row = [], synthetic_rows(4, 100, 0, False)
    [part] = batches(lambda number: read.append(number) or row(number), 8, range(2**31 - 2, 2**31 - 1), [2, 3])
    assert read == [2**34 - 14, 2**34 - 13]
    assert part["inputs"].tolist() == [row(number)["inputs"].tolist() for number in read]


def test_a_sparse_file_is_read_past_four_billion_tokens():
    lengths = [2**30] * 4 + [100]
    with open("big.bin", "wb") as file:
        file.seek(4 * 2**32)
        file.write(np.arange(128156, 128256, dtype="<u4").tobytes())
    Path("big.idx").write_bytes(index(lengths, "<u4"))
    opened = feed("big", length=1, vocab=128256, mask_documents=True)
    row = opened.rows()
    assert row(2**32 + 98)["targets"].tolist() == [128255]
    assert row(2**32 - 1)["targets"].tolist() == [-1]
    assert opened.fingerprint().startswith("4,294,967,396 tokens")


def test_the_held_out_share_is_the_end_and_no_row_of_training_touches_it():
    opened = feed(bare("a.bin", range(100)), eval_fraction=0.2, shuffle=True)
    [held], row = opened.held_out(), opened.rows()
    assert held.read(0, 100).tolist() == list(range(80, 100))
    assert max(row(number)["targets"].max() for number in range(60)) < 80


@pytest.mark.parametrize("kind", ["index", "end id"])
def test_documents_restart_the_positions_and_are_not_predicted_from_their_neighbours(kind):
    documents = [[1, 2, 9], [3, 9], [4, 5, 6, 9]]
    path = megatron("a", documents) if kind == "index" else bare("a.bin", np.concatenate(documents))
    row = feed(path, mask_documents=True, end_id=9).rows()
    assert [row(n)["positions"].tolist() for n in (0, 1)] == [[0, 1, 2, 0], [0, 0, 1, 2]]
    assert [row(n)["targets"].tolist() for n in (0, 1)] == [[2, 9, -1, 9], [-1, 5, 6, 9]]


def test_a_held_out_file_that_a_glob_would_train_on_is_refused():
    bare("train.bin", range(40)), bare("val.bin", range(40))
    with pytest.raises(InputError, match=r"val\.bin is in data\.path and in data\.eval_path"):
        feed("*.bin", eval_path="val").rows()
    assert "not held out" in feed("val", eval_path="val").warning()


def test_a_file_that_is_touched_is_read_on_and_one_that_is_replaced_is_not():
    row = feed(bare("a.bin", [5] * 40)).rows()
    Path("a.bin").touch()
    assert firsts(row, [0]) == [5]
    bare("a.bin", [9] * 40)
    with pytest.raises(InputError, match="has changed since it was opened"):
        row(0)


def test_more_token_files_than_may_be_open_at_once_are_read():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    names = [bare(f"shards/{number:03}.bin", [number]) for number in range(300)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert feed(names, length=299).rows()(0)["inputs"].tolist() == list(range(299))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_built_in_corpus_is_the_running_pythons_own():
    corpus = "".join(builtin_corpus())
    assert Path(re.__file__).parents[1].joinpath("argparse.py").read_text() in corpus
    assert 'The "assert" statement' in corpus


def test_an_id_beyond_the_vocabulary_is_found_in_the_prefix_at_once_and_elsewhere_in_its_batch():
    message = "a.bin: token id 1000 at position 7 is beyond model.vocab = 1000; use at least 1001"
    with pytest.raises(InputError, match=re.escape(message)):
        feed(bare("a.bin", [0] * 7 + [1000])).rows()
    late = bare("b.bin", [0] * (CHECKED_PREFIX + 5) + [2000] + [0] * CHECKED_PREFIX)
    reader = batches(feed(late, length=CHECKED_PREFIX).rows(), 1, range(2), [0])
    next(reader)
    with pytest.raises(InputError, match=f"token id 2000 at position {CHECKED_PREFIX + 5}"):
        next(reader)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"length": 40}, "a.bin is too short: 40 tokens, where data.seq_len = 40 needs 41; use data.seq_len = 39"),
        ({"eval_fraction": 0.01}, "holds out fewer than 2 tokens"),
        ({"mask_documents": True}, "a.bin does not record its documents; set data.end_id"),
    ],
)
def test_data_that_cannot_give_what_is_asked_is_refused(data, message):
    with pytest.raises(InputError, match=re.escape(message)):
        feed(bare("a.bin", range(40)), **data).rows()
