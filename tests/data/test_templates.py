import json
import re
from datetime import date
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers

from spmdplan import InputError
from spmdplan.data.tokenizer import open_tokenizer
from support.chats import PLAIN, SPECIAL, TEMPLATES, chat, chat_feed, chat_tokenizer, examples_in, marked, saved
from support.tiny import ROOT

# The second question quotes both answers, and what the templates put around them.
QUOTING = "A1<|stop|>\n<|go|>assistant\n<b>A2</s> [A]"
CHAT = chat("Q1 ", "A1<|stop|>x \n", QUOTING, "<b>A2")
USUAL = ["A1<|stop|>x \n<|stop|>", "<b>A2<|stop|>"]
RESPONSES = dict.fromkeys(TEMPLATES, USUAL) | {
    "trims": ["A1<|stop|>x<|stop|>", USUAL[1]],
    "ends the last otherwise": [USUAL[0], "<b>A2<|done|>"],
    "drops reasoning": [USUAL[0], "<think></think><b>A2<|stop|>"],
    "no prompt": [" A1<|stop|>x </s>", " <b>A2 </s>"],
    "moves the system": ["A1<|stop|>x \n</s>", "<b>A2</s>"],
    "merges": [" A1<|stop|>x \n</s>", "<b>A2</s>"],
}


def responses(template, record):
    chat_tokenizer(TEMPLATES[template])
    [text] = marked(saved([record]))
    return re.findall("(?s)«(.*?)»", text)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_response_runs_from_the_generation_prompt_through_the_turns_end_token(template):
    assert responses(template, CHAT) == RESPONSES[template]


@pytest.mark.parametrize(
    ("template", "record", "wanted"),
    [
        (
            "drops reasoning",
            chat("q", "<think>x</think>a1", "q", "<think>y</think>a2"),
            ["a1<|stop|>", "<think>y</think>a2<|stop|>"],
        ),
        ("moves the system", chat("q", "a1", "q", "a2", system="a long rule"), ["a1</s>", "a2</s>"]),
        ("plain", chat("\ufdd01\ufdd1", "a1", "", "\ufdd00\ufdd1"), ["a1<|stop|>", "\ufdd00\ufdd1<|stop|>"]),
        ("plain", {"messages": chat("q", "hello", "q", "a", "q")["messages"][1:]}, ["hello<|stop|>", "a<|stop|>"]),
        ("closes the chat", chat("q", "é🙂", "q", " "), ["é🙂<|stop|>"]),
    ],
)
def test_responses_are_found_where_a_chats_start_renders_otherwise_than_the_whole(template, record, wanted):
    assert responses(template, record) == wanted


@pytest.mark.parametrize(
    ("template", "ends"),
    [("plain", ["<|stop|>"]), ("no prompt", ["</s>"]), ("ends the last otherwise", ["<|stop|>", "<|done|>"])],
)
def test_the_end_ids_are_those_that_end_responses(template, ends):
    chat_tokenizer(TEMPLATES[template])
    for train_on in ("responses", "all"):
        assert chat_feed(saved([CHAT]), train_on=train_on).about()["end_ids"] == list(map(SPECIAL.index, ends))


def test_a_template_that_reads_the_date_is_given_that_of_the_runs_first_day():
    chat_tokenizer(TEMPLATES["dated"]), saved([CHAT])
    begun = {"data": chat_feed().about() | {"day": "2001-02-03"}}
    assert marked(begun=begun)[0].startswith("03 Feb 2001<|go|>")
    assert chat_feed(begun=begun).about() == begun["data"]
    before = date.today()
    assert marked()[0][:11] in {f"{day:%d %b %Y}" for day in (before, date.today())}


def test_a_template_comes_from_the_config_or_else_a_file_or_else_the_settings_and_is_saved():
    def starts(tokenizer="tok", **data):
        return [text[0] for text in marked(tokenizer=tokenizer, **data)]

    saved([chat("q", "a"), chat("q", "a") | {"tools": [{"name": "f"}]}])
    chat_tokenizer([{"name": "tool_use", "template": "T" + PLAIN}, {"name": "default", "template": "D" + PLAIN}])
    assert starts() == ["D", "T"]
    Path("own.jinja").write_bytes(("O" + PLAIN).replace("\n", "\r\n").encode("utf-8-sig"))
    assert starts(chat_template="own.jinja") == ["O", "O"]
    chat_feed(chat_template="own.jinja").sources.tokenizer().save(Path("copy"))
    assert starts("copy") == ["O", "O"]
    assert "chat_template" not in json.loads(Path("copy/tokenizer_config.json").read_text())
    Path("tok/chat_template.jinja").write_text("F" + PLAIN)
    assert starts() == ["F", "F"]
    Path("tok/additional_chat_templates").mkdir()
    Path("tok/additional_chat_templates/tool_use.jinja").write_text("G" + PLAIN)
    open_tokenizer("tok").save(Path("both"))
    assert starts() == starts("both") == ["F", "G"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATES["no prompt"], "a.jsonl, line 1: the chat template of tok fails on these messages: only users and"),
        ("{{ messages.__class__.__mro__ }}", "is unsafe"),
        ("{{ messages.append(1) }}", "is unsafe"),
        (PLAIN.replace("m.content", "m.text"), "does not print the content of message 3"),
        ("a\n{% for %}", "tok, line 2: the template is not valid Jinja"),
        ("{{ messages | length }}" + TEMPLATES["counts letters"], "its response cannot be told apart"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(template, message):
    chat_tokenizer(template)
    with pytest.raises(InputError, match=re.escape(message)):
        marked(saved([chat("q", "a", system="s")]))


def test_the_manuals_template_works_with_a_base_models_tokenizer_and_with_bytes():
    Path("own.jinja").write_text(re.search("(?s)```jinja\n(.*?)```", (ROOT / "docs/chat.md").read_text())[1])
    chat_tokenizer(None), saved([chat("é", "ü", system="s")])
    wanted = "<s>### System\ns\n\n### User\né\n\n### Assistant\n«ü</s>»\n\n"
    assert marked(chat_template="own.jinja") == [wanted]
    [(ids, flags)] = examples_in(chat_template="own.jinja", tokenizer="bytes")
    assert bytes(own for own, flag in zip(ids, flags) if flag).decode() == "ü\n\n"


@pytest.mark.slow
def test_the_tokens_are_those_of_transformers():
    transformers = pytest.importorskip("transformers")
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"b": "<é>", "a": None}}]}
    with_tools = {"messages": [*CHAT["messages"][:3], call], "tools": [{"z": 1, "name": "<é>"}]}
    for name, template in TEMPLATES.items():
        records = [CHAT, chat(" naïve 第二 12345", "🙂\r\n"), *[with_tools] * (name == "tools")]
        theirs = transformers.AutoTokenizer.from_pretrained(chat_tokenizer(template))
        wanted = [theirs.apply_chat_template(own["messages"], tools=own.get("tools"))["input_ids"] for own in records]
        assert [ids for ids, _ in examples_in(saved(records))] == wanted, name


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_tokenizer_like_llama_2s_puts_spaces_where_transformers_does(settings):
    transformers = pytest.importorskip("transformers")
    pieces = ["<unk>", "<s>", "</s>", *"▁[]QAqa", "▁[", "▁a"]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "["), ("▁", "a")]))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.save(f"{chat_tokenizer(TEMPLATES['no prompt'])}/tokenizer.json")
    file = Path("tok/tokenizer_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": "LlamaTokenizer"} | settings))
    record = chat("q", "a", "q  q", "a a")
    [(ids, flags)] = examples_in(saved([record]))
    assert ids == transformers.AutoTokenizer.from_pretrained("tok").apply_chat_template(record["messages"])["input_ids"]
    assert "".join(pieces[own] for own, flag in zip(ids, flags) if flag) == "▁a▁</s>▁a▁a▁</s>"


@pytest.mark.slow
def test_a_real_chat_models_tokens_and_responses_are_those_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    records = [
        chat("What is 1234 + 5?  12", "It is  1239.\n", "naïve 第二<|im_end|>", "🙂"),
        chat("q", "a", system="s"),
    ]
    found = examples_in(saved(records), tokenizer=name, vocab=49152)
    for record, (ids, flags) in zip(records, found, strict=True):
        assert ids == theirs.apply_chat_template(record["messages"])["input_ids"]
        answers = (own["content"] + "<|im_end|>" for own in record["messages"] if own["role"] == "assistant")
        assert theirs.decode([own for own, flag in zip(ids, flags) if flag]) == "".join(answers)
