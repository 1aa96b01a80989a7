"""A chat tokenizer, templates of each kind that real models have, and files of records in each container."""

import csv
import gzip
import io
import json
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import ipc, parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from spmdplan.config.load import load
from spmdplan.training.feed import Feed
from spmdplan.training.reading import with_examples_apart
from support.tiny import config

SPECIAL = ["<s>", "</s>", "<|go|>", "<|stop|>", "<|call|>", "<|done|>"]
VOCAB = 272

PLAIN = (
    "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
)
TEMPLATES = {
    "plain": PLAIN,
    "trims": "{{ bos_token }}" + PLAIN.replace("m.content", "m.content | trim"),
    "tagged": PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
    "dated": "{{ strftime_now('%d %b %Y') }}" + PLAIN,
    "closes the chat": PLAIN + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    "opens reasoning": PLAIN + "{% if add_generation_prompt %}<think>\n{% endif %}",
    "ends the last otherwise": PLAIN.replace(
        "<|stop|>", "{{ '<|done|>' if loop.last and m.role == 'assistant' else '<|stop|>' }}"
    ),
    "counts letters": PLAIN.replace("{{ m.role }}", "{{ m.role }}{{ m.content | length if m.role == 'user' }}"),
    "drops reasoning": PLAIN.replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' and loop.last %}{{ '<think></think>' if '</think>' not in m.content }}"
        "{{ m.content }}{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}",
    ),
    "no prompt": (
        "{% for m in messages %}{% if m.role == 'user' %}<s>[Q] {{ m.content.strip() }} [A]"
        "{% elif m.role == 'assistant' %} {{ m.content.strip() }} </s>"
        "{% else %}{{ raise_exception('only users and assistants') }}{% endif %}{% endfor %}"
    ),
    "moves the system": (
        "{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% endif %}{% if m.role == 'user' %}[Q]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[A]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    ),
    "merges": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}"
        "{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    ),
    "tools": "{{ tools | tojson if tools }}"
    + PLAIN.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for call in m.tool_calls %}<|call|>{{ call.function | tojson }}{% endfor %}",
    ),
}


@cache
def _tokenizer_text():
    """A token for each byte, and a few that join a space to the letter after it."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{letter}" for letter in "ABab")]
    merges = [("Ġ", letter) for letter in "ABab"]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    opening = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), opening])
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer.to_str()


def chat_tokenizer(template=PLAIN, folder="tok"):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.json").write_text(_tokenizer_text())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder


def decoded(ids):
    return Tokenizer.from_str(_tokenizer_text()).decode(list(ids), skip_special_tokens=False)


def chat(*texts, system=None):
    """A record in which the user and the assistant take turns."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *messages] if system else messages}


def saved(records, name="a.jsonl"):
    """The name's suffixes say in which container, and how compressed."""
    kind, *compression = name.split(".")[1:]
    file = io.BytesIO()
    if kind == "jsonl":
        file.write("".join(json.dumps(record) + "\n" for record in records).encode())
    elif kind == "json":
        file.write(json.dumps(records, indent=2, ensure_ascii=False).encode())
    elif kind in ("csv", "tsv"):
        writer = csv.DictWriter(text := io.StringIO(), list(records[0]), delimiter="," if kind == "csv" else "\t")
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in records)
        file.write(text.getvalue().encode())
    elif kind == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=2)
    else:
        table = pyarrow.Table.from_pylist(records)
        with {"feather": ipc.new_file, "arrow": ipc.new_stream}[kind](file, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    compress = {"gz": gzip.compress, "zst": lambda raw: pyarrow.compress(raw, "zstd", asbytes=True)}
    Path(name).write_bytes(compress[compression[0]](file.getvalue()) if compression else file.getvalue())
    return name


def chat_config(path="a.jsonl", data=None, **tables):
    data = {"path": path, "tokenizer": "tok", "seq_len": 64} | (data or {})
    return config(**tables | {"model": {"vocab": VOCAB} | tables.get("model", {}), "data": data})


def chat_feed(path="a.jsonl", begun=None, seed=0, vocab=VOCAB, **data):
    data = {"seq_len": 512, "shuffle": False} | data
    loaded = load(chat_config(path, data, model={"vocab": vocab}, train={"seed": seed}))
    return Feed(with_examples_apart(loaded, begun), begun=begun)


def examples_in(path="a.jsonl", **data):
    """The ids of each example that is kept, in order, and which of them are trained."""
    feed = chat_feed(None, eval_path=path, **data)
    [part] = feed.held_out()
    return [((codes >> 1).tolist(), codes & 1) for row in range(len(part)) for codes in part.codes_in(row)]


def marked(path="a.jsonl", **data):
    """The text of each example, with what is trained in «»."""

    def shown(ids, flags):
        runs = [(flag, decoded(own for own, _ in run)) for flag, run in groupby(zip(ids, flags), lambda pair: pair[1])]
        return "".join(f"«{text}»" if flag else text for flag, text in runs)

    return [shown(*example) for example in examples_in(path, **data)]


def taught(row):
    """The text of the targets of each example in a row. Its padding has none."""
    parts = np.split(row["targets"], np.flatnonzero(row["positions"] == 0)[1:])
    return [decoded(part[part >= 0].tolist()) for part in parts if (part >= 0).any()]
