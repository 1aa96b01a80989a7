"""Finds the responses in a chat's text: what follows the generation prompt, through the turn's end token.

The start of a chat need not render as the whole chat's start, since templates drop earlier reasoning and move the
system prompt. Nor can a message be looked for, since templates trim it and other messages quote it. So the chat is
rendered once more with a mark at the end of each message, and its start is compared with the whole from a mark on.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from spmdplan.data.examples import ASSISTANT, Example, Message, text_of
from spmdplan.data.template import Template
from spmdplan.errors import InputError

Span = tuple[int, int]  # of characters

_MARK = re.compile("\ufdd0([0-9]{1,9})\ufdd1")  # Unicode keeps these two for a program's own use
_WORDS = re.compile(r"(?s)<[^<>]*>|\w+|.")
_PROBE = [{"role": "user", "content": "Q"}, {"role": ASSISTANT, "content": "A"}]


@dataclass(frozen=True)
class _Chat:
    text: str
    messages: Sequence[Message]  # with their marks, unless marks change what the template does
    tools: list[Any] | None
    ends: dict[int, int]  # for each marked message, where its last word ends in the text
    is_marked: bool


class Responses:
    def __init__(self, template: Template, special_tokens: Sequence[str]) -> None:
        """Learns from one short chat what the template usually puts before and after a response."""
        self._template = template
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._takes_parts, self._header = False, ""
        self._lead: str | None = None  # from a user's last word to the response
        self.closing: str | None = None  # from the response's last word through its end token
        with suppress(InputError):
            parts = [own | {"content": [{"type": "text", "text": own["content"]}]} for own in _PROBE]
            self._takes_parts = template.render(parts) == template.render(_PROBE)
        with suppress(InputError):
            chat = self._chat(_PROBE, None)
            if len(chat.ends) == len(_PROBE):
                self._lead, bare = (self._tail(chat, 1, prompts)[1] for prompts in (True, False))
                self._header = self._lead[_shared(self._lead, bare) :]
                after = chat.text[chat.ends[1] :]
                self.closing = after[: end.end()] if (end := self._special.search(after)) else after.rstrip() or after

    def text(self, example: Example) -> str:
        return self._template.render(self._readable(example.messages), example.tools)

    def marked(self, example: Example) -> tuple[str, list[Span]]:
        """The chat's text, and where its responses are."""
        chat = self._chat(self._readable(example.messages), example.tools)
        starts = ((at, self._start(chat, at)) for at in example.responses)
        return chat.text, [(start, self._end(chat, at, start)) for at, start in starts if start is not None]

    def _readable(self, messages: list[Message]) -> list[Message]:
        """A template that expects strings would fail on a list of parts, or print it as Python does."""
        if self._takes_parts:
            return messages
        return [own | {"content": text_of(own)} if isinstance(own.get("content"), list) else own for own in messages]

    def _chat(self, messages: Sequence[Message], tools: list[Any] | None) -> _Chat:
        text = self._template.render(messages, tools)
        with suppress(InputError):
            marked = [_with_mark(own, at) for at, own in enumerate(messages)]
            parts = _MARK.split(self._template.render(marked, tools))
            if "".join(parts[::2]) == text:
                ends, length = {}, 0
                for before, number in zip(parts[::2], parts[1::2]):
                    ends[int(number)] = length = length + len(before)
                return _Chat(text, marked, tools, ends, True)
        return _Chat(text, messages, tools, {}, False)

    def _tail(self, chat: _Chat, count: int, prompts: bool) -> tuple[int, str]:
        """How the first `count` messages end when they are rendered alone, from a place that the whole text has too."""
        text = self._template.render(chat.messages[:count], chat.tools, prompts)
        parts = _MARK.split(text) if chat.is_marked else [text]
        last = max((at for at in range(1, len(parts), 2) if int(parts[at]) in chat.ends), default=-1)
        return chat.ends[int(parts[last])] if last > 0 else 0, "".join(parts[last + 1 :: 2])

    def _start(self, chat: _Chat, at: int) -> int | None:
        if at == 0:  # no template renders an empty chat, so the generation prompt is looked for
            found = chat.text.find(self._header, 0, chat.ends.get(0, 0)) if self._header else -1
            return found + len(self._header) if found >= 0 else None
        if chat.messages[at - 1]["role"] == "user" and (usual := _after(chat, at - 1, self._lead)):
            return usual
        place, tail = self._tail(chat, at, prompts=True)
        if chat.text.startswith(tail, place):
            return place + len(tail)
        # A generation prompt may go on to what a finished turn lacks, such as the opening of its reasoning.
        shared = _shared(tail, chat.text[place : place + len(tail)])
        asked = _shared(tail, self._tail(chat, at, prompts=False)[1])
        if shared < len(tail[:asked].rstrip()):
            raise self._lost(at)
        words = (word.end() for word in _WORDS.finditer(tail, asked))
        return place + max((end for end in words if end <= shared), default=shared)

    def _end(self, chat: _Chat, at: int, start: int) -> int:
        text, calls_tools = chat.text, bool(chat.messages[at].get("tool_calls"))
        if not calls_tools and (usual := _after(chat, at, self.closing)) and usual > start:
            return usual
        if chat.is_marked and at not in chat.ends and not calls_tools and text_of(chat.messages[at]).strip():
            raise InputError(
                f"the chat template of {self._template.name} does not print the content of message {at + 1}; "
                "name one that does as data.chat_template"
            )
        place, tail = self._tail(chat, at + 1, prompts=False)
        if place < start:
            place, tail = start, tail[start - place :]
        # A call may hold special tokens, and so may the text of a message that has no mark.
        found = list(self._special.finditer(tail))
        usual_ends = [own for own in found if (self.closing or "").endswith(own[0])]
        token = next(iter(usual_ends[::-1] + found[::-1] if calls_tools or at not in chat.ends else found), None)
        turn = tail[: token.end()] if token else tail.rstrip() or tail
        if text.startswith(turn, place):
            return place + len(turn)
        if token and text.startswith(turn[: token.start()], place):  # a chat's last turn may have its own end token
            end = self._special.match(text, place + token.start())
            if end:
                return end.end()
        # The turn reads otherwise once the chat goes on, so it runs to its end token, which must precede the next mark.
        limit = min((end for later, end in chat.ends.items() if later > at and end > place), default=len(text))
        ending = re.compile(re.escape(token[0])) if token and calls_tools else self._special
        if token and (end := ending.search(text, place, limit)):
            return end.end()
        if at in chat.ends and not calls_tools:
            return place + _shared(turn, text[place:limit])
        raise self._lost(at)

    def _lost(self, at: int) -> InputError:
        return InputError(
            f"the chat template of {self._template.name} rewrites the turns around message {at + 1}, so its response "
            'cannot be told apart; name another template as data.chat_template, or set data.train_on = "all"'
        )


def _with_mark(message: Message, at: int) -> Message:
    """The mark goes before any space at the end, which the template may trim."""

    def marked(text: str) -> str:
        words = text.rstrip()
        return f"{words}\ufdd0{at}\ufdd1{text[len(words) :]}" if words else text

    if not (content := message.get("content")):
        return message
    if isinstance(content, str):
        return message | {"content": marked(content)}
    return message | {"content": [*content[:-1], content[-1] | {"text": marked(content[-1]["text"])}]}


def _after(chat: _Chat, at: int, expected: str | None) -> int | None:
    """Where `expected` ends, if it follows message `at`, with or without the space that ends that message."""
    if expected is None or at not in chat.ends:
        return None
    place, space = chat.ends[at], text_of(chat.messages[at]).rpartition("\ufdd1")[2]
    return next((place + len(own) for own in (space + expected, expected) if chat.text.startswith(own, place)), None)


def _shared(one: str, other: str) -> int:
    return next((at for at, pair in enumerate(zip(one, other)) if pair[0] != pair[1]), min(len(one), len(other)))
