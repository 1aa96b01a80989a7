"""How text is opened, ended and parted in a new run, and in one that the first release began."""

from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import spmdplan
from support.chats import chat_feed, saved

FIRST_RELEASE = {}  # its checkpoints say nothing of the data


def lone_tokenizer(words, template):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, words[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = [(word, at) for at, word in enumerate(words) if word[0] in "<["]
    tokenizer.add_special_tokens([word for word, _ in special])
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    tokenizer.save("tokenizer.json")
    return "tokenizer.json"


def read(path, **options):
    """The ids, and where documents start."""
    [stream] = chat_feed(None, eval_path=path, **options).held_out()
    return stream.read(0, len(stream)).tolist(), np.flatnonzero(stream.opens_document(0, len(stream))).tolist()


def test_an_opening_that_the_text_has_is_not_doubled_though_an_earlier_run_has_cached_it_so():
    tokenizer = lone_tokenizer(["<unk>", "<s>", "</s>", "c", "a", "b"], "<s> $A")
    saved([{"text": "<s>a b</s>"}, {"text": "a"}])
    for _ in range(2):
        assert read("a.jsonl", tokenizer=tokenizer, begun=FIRST_RELEASE)[0] == [1, 1, 4, 5, 2, 1, 4, 2]
        assert read("a.jsonl", tokenizer=tokenizer)[0] == [1, 4, 5, 2, 1, 4, 2]


@pytest.mark.parametrize(("unused", "earlier"), [("c", [0, 2, 0, 3]), ("</s>", [0, 2, 4, 0, 3, 4])])
def test_a_lone_tokenizer_ends_documents_as_its_template_does(unused, earlier):
    tokenizer = lone_tokenizer(["[CLS]", "[SEP]", "a", "b", unused], "[CLS] $A [SEP]")
    saved([{"text": "a"}, {"text": "b"}])
    assert read("a.jsonl", tokenizer=tokenizer)[0] == [0, 2, 1, 0, 3, 1]
    assert read("a.jsonl", tokenizer=tokenizer, begun=FIRST_RELEASE)[0] == earlier
    assert chat_feed(tokenizer=tokenizer).about()["end_ids"] == [1]


def test_a_plain_file_is_parted_at_its_end_id_and_a_record_is_not():
    Path("a.txt").write_text("ab\ncd\nef")
    saved([{"text": "g\nh"}, {"text": "i"}], "b.jsonl")
    spmdplan.tokenize("a.txt", "ids/a")
    options = {"tokenizer": "bytes", "mask_documents": True, "end_id": 10}
    assert read("a.txt", **options)[1] == read("ids/a", **options)[1] == [0, 3, 6]
    assert read("[ab].*", **options)[1] == [0, 3, 6, 8, 11]
    assert read("[ab].*", **options, begun=FIRST_RELEASE)[1] == [0, 8, 11]
    row = chat_feed("a.txt", seq_len=3, **options).rows()
    assert [row(1)[name].tolist() for name in ("positions", "targets")] == [[0, 1, 2], [100, 10, -1]]


def test_a_plain_file_is_parted_at_the_tokenizers_end_token():
    options = {"tokenizer": lone_tokenizer(["</s>", "a", "b"], "$A"), "mask_documents": True}
    Path("a.txt").write_text("a b</s>b</s>a")
    assert read("a.txt", **options) == ([1, 2, 0, 2, 0, 1, 0], [0, 3, 5])
    assert read(saved([{"text": "a b</s>b"}]), **options)[1] == [0]


def test_a_run_that_would_keep_one_document_apart_is_warned():
    Path("a.txt").write_text("ab\ncd\n")
    options = {"tokenizer": "bytes", "mask_documents": True}
    assert "Warning: a.txt is one document" in chat_feed("a.txt", **options).summary()[1]
    assert len(chat_feed("a.txt", **options, end_id=10).summary()) == 1
