import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmdplan import InputError
from spmdplan.data import packing
from spmdplan.data.example_encoder import ExampleEncoder, open_examples
from spmdplan.data.packing import best_fit, packed
from support.chats import chat, chat_feed, chat_tokenizer, decoded, saved, taught

ANSWERS = [f"{number}{'x' * (number * 7 % 31)}" for number in range(40)]
TAUGHT = [f"{answer}<|stop|>" for answer in ANSWERS]


@pytest.fixture
def chats():
    chat_tokenizer()
    return saved([chat("q", answer) for answer in ANSWERS])


def epoch(feed, count):
    row = feed.rows()
    return [taught(row(number)) for number in range(count)]


def row_count(feed):
    return int(re.search(r"examples in (\d+) rows", feed.summary()[1])[1])


@given(st.lists(st.integers(1, 20), max_size=60))
def test_each_example_is_in_one_row_and_no_two_rows_would_fit_in_one(sizes):
    rows = best_fit(sizes, 20)
    assert sorted(at for row in rows for at in row) == list(range(len(sizes)))
    used = sorted(sum(sizes[at] for at in row) for row in rows)
    assert max(used, default=0) <= 20 and (len(used) < 2 or used[0] + used[1] > 20)


def test_a_row_holds_whole_examples_with_their_own_positions_and_padding_that_does_not_count():
    chat_tokenizer(), saved([chat("q", "a"), chat("r", "bc")])
    row = chat_feed(seq_len=50).rows()(0)
    first = "<|go|>user\nq<|stop|>\n<|go|>assistant\na<|stop|>"
    assert decoded(row["inputs"].tolist()) == first + first.replace("q", "r").replace("\na", "\nbc") + "<|go|>user"
    assert row["positions"].tolist() == [*range(22), *range(23), *range(5)]
    assert np.flatnonzero(row["targets"] >= 0).tolist() == [19, 20, 41, 42, 43]
    assert taught(row) == ["a<|stop|>", "bc<|stop|>"]
    assert {own.dtype for own in row.values()} == {np.dtype(np.int32)}


def test_each_epoch_has_each_example_once_in_an_order_that_depends_on_the_seed_alone(chats, monkeypatch):
    monkeypatch.setattr(packing, "_WINDOW", 16)
    count = row_count(chat_feed(seq_len=128))
    found, other = (epoch(chat_feed(seq_len=128, shuffle=True, seed=seed), 2 * count) for seed in (0, 1))
    for rows in (found[:count], found[count:]):
        assert sorted(text for row in rows for text in row) == sorted(TAUGHT)
    shutil.rmtree("cache")
    moved = saved([chat("q", answer) for answer in ANSWERS], "b.parquet")
    assert epoch(chat_feed(moved, seq_len=128, shuffle=True), 2 * count) == found != other
    assert found[:count] != found[count:]


def test_the_summary_counts_what_is_cut_and_left_out_and_shows_an_example():
    chat_tokenizer()
    saved([chat("q", "a"), chat("q", "x" * 99), chat("x" * 99, "a"), chat("q"), chat("q", ""), chat()])
    feed = chat_feed(seq_len=40)
    assert feed.summary() == [
        "Data: 62 tokens of a.jsonl, with text read as tok and ended by id 3. The run takes 12.00 epochs.",
        "a.jsonl: 6 examples in 2 rows, which are 77.5% full. 23 of their 62 tokens are trained. "
        "Cut to data.seq_len = 40: 2. Left out with no response: 3.",
        "Warning: the cut leaves no response in 1, which are left out too.",
        "An example, with what is trained in [[ ]]: <|go|>user\nq<|stop|>\n<|go|>assistant\n[[a<|stop|>]]\n",
    ]
    assert epoch(feed, 2) == [["a<|stop|>"], ["x" * 21]]


@pytest.mark.parametrize(
    ("records", "data", "message"),
    [
        ([chat("q")], {}, "have no trained token, since none of its 1 has a response"),
        ([chat("q", "a")], {"seq_len": 8}, "data.seq_len = 8 cuts 1 before the response"),
        ([chat("q", "a")], {"eval_fraction": 0.1}, "data.eval_fraction = 0.1 gets no whole example"),
        ([chat("q", "a")], {"vocab": 100}, "model.vocab = 100 is too small"),
    ],
)
def test_examples_that_cannot_be_trained_on_are_refused(records, data, message):
    chat_tokenizer()
    with pytest.raises(InputError, match=re.escape(message)):
        chat_feed(saved(records), **data).rows()


def test_whole_examples_are_held_out_and_each_is_predicted_once(chats):
    feed = chat_feed(seq_len=128, eval_fraction=0.25)
    held = feed.held_out_rows()
    assert sorted(text for n in range(held.count + 2) for text in taught(held.row(n))) == sorted(TAUGHT[30:])
    assert {text for row in epoch(feed, 40) for text in row} == set(TAUGHT[:30])


def test_held_out_examples_of_a_run_that_masks_nothing_have_a_row_each(chats):
    Path("a.txt").write_text("text " * 99)
    held = chat_feed("a.txt", seq_len=128, eval_path=chats).held_out_rows()
    rows = [held.row(number) for number in range(held.count)]
    assert [decoded(row["targets"][row["targets"] >= 0].tolist()) for row in rows] == TAUGHT
    assert "positions" not in rows[0]


def test_examples_mix_with_text_by_weight_and_not_within_one_stream(chats):
    Path("a.txt").write_text("text " * 99)
    feed = chat_feed([{"path": chats, "weight": 3}, {"path": "a.txt", "weight": 1}], seq_len=128)
    assert Counter("text" in row[0] for row in epoch(feed, 8)) == {False: 6, True: 2}
    assert feed.about()["end_ids"] == [3, 1]
    for paths in ([chats, "a.txt"], ["a.txt", chats]):
        with pytest.raises(InputError, match=re.escape("{path, weight} of its own")):
            chat_feed(paths).rows()


def test_the_fingerprint_covers_the_tokens_and_which_of_them_are_trained():
    chat_tokenizer()
    messages = chat("q", "a", "q", "b")["messages"]
    prints = [chat_feed(saved([{"messages": messages}]), train_on=on).fingerprint() for on in ("responses", "all")]
    for at in (1, 3):
        weighted = [own | {"weight": int(place != at)} for place, own in enumerate(messages)]
        prints.append(chat_feed(saved([{"messages": weighted}])).fingerprint())
    prints.append(chat_feed(saved([chat("r", "a", "q", "b")])).fingerprint())
    assert len(set(prints)) == 5


def test_examples_are_tokenized_once_whatever_the_rows_length(chats, monkeypatch):
    chat_feed(seq_len=64).rows()
    monkeypatch.delattr(ExampleEncoder, "_coded")
    assert len(epoch(chat_feed(seq_len=4096), 1)[0]) == 40


def test_the_first_formats_of_the_cache_and_of_a_checkpoints_entry_still_give_their_rows(chats, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("examples-format-1.zip"), ".")
    stored = json.loads(Path("stored.json").read_text())
    with monkeypatch.context() as patch:
        patch.delattr(packing, "best_fit")
        part = packed(open_examples(Path("cache/spmdplan/examples-1", stored["examples"]), "a"), range(40), 128, True)
    feed = chat_feed(seq_len=128, begun={"data": stored["about"]})
    assert [taught(part.row(number)) for number in range(len(part))] == epoch(feed, len(part)) == stored["rows"]
    assert (feed.fingerprint(), feed.about()) == (part.fingerprint(), stored["about"])
    with pytest.raises(InputError, match="a later spmdplan"):
        chat_feed(begun={"data": stored["about"] | {"format": 2}})
