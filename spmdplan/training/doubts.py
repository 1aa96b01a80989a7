"""Warnings for data that can be trained on, and is probably not read as its owner means it."""

import re
from collections.abc import Iterator, Sequence

from spmdplan.config.schema import Data
from spmdplan.data.documents import text_field_of
from spmdplan.data.examples import shape_of, unread_fields
from spmdplan.data.formats import expand, is_paper, open_tokens
from spmdplan.data.records import Record, first_of

_QUESTIONS = ("instruction", "prompt", "question", "role")
_HELD_OUT = re.compile(r"(test|validation|valid|val|dev|eval)[-_.]", re.IGNORECASE)


def doubts(data: Data, patterns: Sequence[str], are_examples: bool) -> Iterator[str]:
    """Of one stream, by its files' names and its first record."""
    each = [[path for path in expand(pattern) if not is_paper(path)] for pattern in patterns]
    for paths in each:
        held = [path for path in paths if _HELD_OUT.match(path.name)]
        if held and any(path.name.lower().startswith("train") for path in paths):
            yield f"Warning: {held[0]} is trained on too. To hold it out, leave it to data.eval_path alone."
    path = next((path for paths in each for path in paths), None)
    if not path or data.text_field or open_tokens(path):
        return
    try:
        first = first_of(
            path, lambda empty: [name for name, value in empty.items() if value is not None] or list(empty)
        )
    except ValueError:  # in a column that the run does not read
        return
    if not isinstance(first, Record):
        if data.chat_template and not are_examples:
            yield f"Warning: {path} is plain text, so data.chat_template is not used. Name a table .csv or .tsv."
    elif are_examples:
        if unread := unread_fields(first.fields):
            yield f"These fields of {first.where} are not used: {', '.join(f'{name!r:.60}' for name in unread[:10])}."
    elif shape_of(first.fields):
        yield (
            f"Warning: {first.where} is an example, but its {text_field_of(first)!r} is read as text, so prompts are "
            "trained too. To train on responses alone, start a new run with a chat template (data.chat_template) and "
            "no text files beside the examples. To keep to text with no warning, set data.text_field."
        )
    elif data.chat_template or any(name.strip().lower() in _QUESTIONS for name in first.fields):
        yield (
            f"Warning: {first.where} is no whole example, so only {text_field_of(first)!r} of each record is trained, "
            "as text. An example has messages, conversations, instruction with output, or prompt with completion. "
            "To keep to text with no warning, set data.text_field."
        )
