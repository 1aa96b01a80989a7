import json
import re
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pytest
from pyarrow import parquet

import spmdplan
from spmdplan import InputError
from spmdplan.data.examples import example_of
from support.chats import TEMPLATES, chat, chat_feed, chat_tokenizer, marked, saved
from support.tokens import ids_of

PAIRS = [('naïve, "quoted"\n\n第二行', "one;\ttwo\n"), ("🙂", "007"), ("last", "[1]")]
WANTED = [f"<|go|>user\n{question}<|stop|>\n<|go|>assistant\n«{answer}<|stop|>»\n" for question, answer in PAIRS]
CONTAINERS = ["jsonl", "json", "csv", "tsv", "parquet", "arrow", "feather"]
SHAPES = {
    "messages": chat,
    "parts": lambda q, a: chat(*([{"type": "text", "text": t[:1]}, {"type": "text", "text": t[1:]}] for t in (q, a))),
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q.partition("\n\n")[0], "input": q.partition("\n\n")[2], "output": a},
    "dolly": lambda q, a: {"Instruction": q.partition("\n\n")[0], "Context": q.partition("\n\n")[2], "Response": a},
    "completion": lambda q, a: {"id": 1, "prompt": q, "completion": a},
    "lists": lambda q, a: {"prompt": chat(q, a)["messages"][:1], "completion": chat(q, a)["messages"][1:]},
}


@pytest.fixture(autouse=True)
def _tokenizer(_work_in_a_scratch_folder):
    chat_tokenizer()


def responses(path="a.jsonl"):
    return [re.findall("(?s)«(.*?)»", text) for text in marked(path)]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_examples_in_each_container(shape):
    for container in CONTAINERS:
        assert marked(saved([SHAPES[shape](*pair) for pair in PAIRS], f"a.{container}")) == WANTED, container


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_examples_and_text_are_read_from_each_container_however_it_is_compressed(suffix):
    for container in CONTAINERS:
        assert marked(saved([chat(*pair) for pair in PAIRS], f"a.{container}{suffix}")) == WANTED, container
        texts = saved([{"id": 1, "text": text} for text, _ in PAIRS], f"b.{container}{suffix}")
        assert ids_of(texts) == list("".join(text for text, _ in PAIRS).encode()), container


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('prompt;completion\r\n"a\r\nb";é, c\r\n;\r\n', "utf-8-sig"),
        ('sep=;\r\n Prompt ;Completion;\r\n"a\nb";é, c;\r\n\r\n', "utf-8"),
        ('\nprompt\tcompletion\r\n"a\nb"\té, c', "utf-16"),
        ('prompt, completion\n"a\nb", "é, c"\n', "utf-8"),
    ],
)
def test_a_table_is_read_as_spreadsheets_save_it(text, encoding):
    Path("a.csv").write_bytes(text.encode(encoding))
    assert marked("a.csv") == ["<|go|>user\na\nb<|stop|>\n<|go|>assistant\n«é, c<|stop|>»\n"]


def test_a_saved_data_set_gives_only_the_files_that_it_lists_and_only_one_split():
    for split in ("train", "test"):
        Path("set", split).mkdir(parents=True)
        saved([chat(*pair) for pair in PAIRS], f"set/{split}/data-0.arrow")
        saved([chat("cached", "by map")], f"set/{split}/cache-1.arrow")
        Path("set", split, "state.json").write_text('{"_data_files": [{"filename": "data-0.arrow"}]}')
    Path("set/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert marked("set/train") == WANTED
    with pytest.raises(InputError, match="several splits of a data set; name one: set/test or set/train"):
        marked("set")


def test_tool_calls_are_trained_and_a_tables_null_filled_keys_do_not_show():
    def record(**arguments):
        call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": arguments}}]}
        question, answer = chat("q", "a")["messages"]
        return {"messages": [question, call, {"role": "tool", "content": "r"}, answer], "tools": [{"name": "<é>"}]}

    records = [record(x="<|stop|>"), record(y=2)]
    chat_tokenizer(TEMPLATES["tools"])
    assert marked(saved(records))[1] == (
        '[{"name": "<é>"}]<|go|>user\nq<|stop|>\n<|go|>assistant\n«<|call|>{"arguments": {"y": 2}}<|stop|>»\n'
        "<|go|>tool\nr<|stop|>\n<|go|>assistant\n«a<|stop|>»\n"
    )
    assert responses()[0] == ['<|call|>{"arguments": {"x": "<|stop|>"}}<|stop|>', "a<|stop|>"]
    assert marked(saved(records, "a.parquet")) == marked(saved(records, "a.csv")) == marked()
    chat_tokenizer()
    assert "Warning: the chat template prints no tool calls. Examples that have some: 2." in chat_feed().summary()


def test_messages_that_a_table_keeps_as_json_are_read():
    cells = pyarrow.array([json.dumps(own) for own in chat(*PAIRS[0])["messages"]], pyarrow.json_())
    parquet.write_table(pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], cells)}), "a.parquet")
    assert marked("a.parquet") == WANTED[:1]


def test_only_the_responses_that_a_record_offers_are_trained():
    messages = chat("q1", "a1", "q2", "a2")["messages"]
    weighted = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
    history = {"instruction": "q2", "output": 2, "history": [["q1", "a1"]], "system": "s"}
    saved([{"prompt": messages[:3], "completion": messages[3:]}, {"messages": weighted}, history])
    assert responses() == [["a2<|stop|>"], ["a2<|stop|>"], ["a1<|stop|>", "2<|stop|>"]]
    assert marked()[2].startswith("<|go|>system\ns<|stop|>\n<|go|>user\nq1")
    assert all(re.fullmatch("«[^«]*»", text) for text in marked(train_on="all"))


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.jsonl", {"text": "a"}, "a.jsonl, line 2: this record has 'text'"),
        ("a.jsonl", {"messages": "a"}, "a.jsonl, line 2: 'messages' must be a list of messages"),
        ("a.jsonl", {"messages": [{"content": "a"}]}, "line 2: message 1 of 'messages' has no role"),
        ("a.jsonl", {"conversations": [{"from": "humna", "value": "a"}]}, "did you mean human?"),
        ("a.jsonl", {"instruction": "a", "output": None}, "a.jsonl, line 2: 'output' is null"),
        ("a.jsonl", chat([{"type": "image_url"}], "a"), "only text is trained"),
        ("a.jsonl", chat("q", "\ud83d"), "a.jsonl, line 2: it holds half of a surrogate pair"),
        ("a.json", chat("q", None), "a.json, line 25 (record 2): message 2 of 'messages' has no content"),
        ("a.parquet", chat("q", None), "a.parquet, row 2: message 2"),
        ("a.csv", {"messages": "[{'role': 'user'}]"}, "a.csv, line 3: 'messages' is text that is not JSON"),
    ],
)
def test_a_bad_record_is_named_with_its_file_and_line(name, bad, message):
    with pytest.raises(InputError, match=re.escape(message)):
        marked(saved([chat("q", "a"), bad], name))


def test_a_record_with_text_too_is_an_example_only_in_a_new_run_with_a_template():
    saved([{"instruction": "q", "output": "a", "text": "plain text"}] * 4)
    Path("b.txt").write_text("more text")
    summary = "\n".join(chat_feed().summary())
    assert "4 examples" in summary and 'set data.text_field = "text"' in summary
    begun = {"data": chat_feed(text_field="text").about()}
    for options in ({"text_field": "text"}, {"begun": begun}, {"begun": {}}, {"path": ["a.jsonl", "b.txt"]}):
        assert chat_feed(**options).about()["examples"] == []
    resumed = {"data": chat_feed(begun=begun, eval_path=saved([chat("q", "a")], "c.jsonl")).about()}
    assert resumed["data"]["examples"] == ["data.eval_path"]
    assert chat_feed(begun=resumed).about()["examples"] == []
    chat_tokenizer(None)
    assert chat_feed().about()["examples"] == []
    assert "line 1 is an example, but its 'text' is read as text" in chat_feed().summary()[-1]
    assert "Warning" not in chat_feed(text_field="text").summary()[-1]


def test_with_no_template_a_completion_is_joined_and_ended_and_a_chat_asks_for_one():
    chat_tokenizer(None)
    saved([{"prompt": "q: ", "completion": "a"}, {"prompt": "<s>q", "completion": "c</s>"}])
    assert marked() == ["<s>q:« a</s>»", "<s>q«c</s>»"]
    with pytest.raises(InputError, match=r"line 1: a chat or an instruction needs .* data\.chat_template"):
        marked(saved([chat("q", "a")]))


def test_a_role_that_may_be_a_slip_is_pointed_out():
    saved([chat("q", "a"), {"messages": [*chat("q", "a", "q")["messages"], {"role": "asistant", "content": "b"}]}])
    assert chat_feed().summary()[2].startswith("Warning: 'asistant' (a.jsonl, line 2) is not a usual role.")


def test_a_text_field_that_holds_a_chat_is_told_to_be_unset():
    with pytest.raises(InputError, match=r"to train on it as a chat, unset data\.text_field"):
        chat_feed(saved([chat("q", "a")]), text_field="messages").rows()


def test_an_answer_in_json_stays_text_an_empty_cell_picks_no_shape_and_a_weight_is_a_number():
    def read(**fields):
        return example_of(SimpleNamespace(fields=fields))

    answer = '[{"role": "engineer", "name": "Bob"}]'
    assert read(prompt="Who?", completion=answer).messages[-1] == {"role": "assistant", "content": answer}
    assert read(instruction="", output="", prompt="Q", completion="A").responses == [1]
    with pytest.raises(spmdplan.InputError, match="has the weight '0'"):
        read(messages=[{"role": "assistant", "content": "A", "weight": "0"}])


@pytest.mark.parametrize(
    ("first", "said"),
    [
        ({"instruction": "q"}, "line 1 is no whole example, so only 'instruction' of each record is trained"),
        ({"instruction": "q", "answer": 3}, "line 1 is no whole example"),
        ({"instruction": "q", "output": "a", "system_prompt": "s", "id": 1}, "are not used: 'system_prompt'."),
    ],
)
def test_a_record_that_is_probably_misread_is_pointed_out(first, said):
    saved([first] + [{"instruction": "a question", "output": "a"}] * 40)
    assert said in chat_feed().summary()[-1]


def test_a_test_split_that_a_folder_takes_in_is_pointed_out():
    Path("set").mkdir()
    for name in ("train-0.jsonl", "test-0.jsonl"):
        saved([chat("q", "a")], f"set/{name}")
    assert "set/test-0.jsonl is trained on too" in chat_feed(path="set").summary()[-1]
