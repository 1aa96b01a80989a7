"""Chat and instruction records of each usual shape, as lists of messages."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from spmdplan.data.records import Record
from spmdplan.errors import InputError, suggest

Message = dict[str, Any]
ASSISTANT = "assistant"

_CHATS = ("messages", "conversations")
_PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
_CONTEXTS = ("input", "context")
_FIELDS = {*_CHATS, *(name for pair in _PAIRS for name in pair), *_CONTEXTS, "system", "history", "tools"}
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), ASSISTANT),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}
USUAL_ROLES = {*_ROLES.values(), "developer", "function", "ipython"}
_REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Example:
    messages: list[Message]
    responses: list[int]  # the messages that the model is to learn
    tools: list[Any] | None = None
    is_completion: bool = False  # two strings, which can be joined where there is no template


def example_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.strip().lower() in _FIELDS]


def shape_of(fields: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The fields that make a record an example, if it is one."""
    fields = _by_plain_name(fields)
    for name in _CHATS:
        value = fields.get(name)
        if isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("[")):
            return (name,)
    present = [pair for pair in _PAIRS if pair[0] in fields and pair[1] in fields]
    return min(present, key=lambda pair: fields[pair[1]] in (None, ""), default=None)


def unread_fields(fields: Mapping[str, Any]) -> list[str]:
    """Those of an example that hold text or a list, and have no part in its messages."""
    shape = shape_of(fields) or ()
    read = {*shape, "system", "tools", *((*_CONTEXTS, "history") if "instruction" in shape else ())}
    with_content = (name for name, value in fields.items() if value and isinstance(value, str | list))
    return [name for name in with_content if name.strip().lower() not in read]


def example_of(record: Record) -> Example:
    """Its errors do not say where the record is."""
    fields = _by_plain_name(record.fields)
    shape = shape_of(fields)
    if shape is None:
        if chats := [name for name in _CHATS if name in fields]:
            raise InputError(f"{chats[0]!r} must be a list of messages; mend or remove the record")
        names = ", ".join(f"{name!r:.60}" for name in list(record.fields)[:10]) or "no fields"
        raise InputError(
            f"this record has {names}; among examples, each needs messages, conversations, instruction with output "
            "or response, or prompt with completion. To read the file as text, set data.text_field"
        )
    given, answers = ([], _chat(fields[shape[0]], shape[0])) if len(shape) == 1 else _exchange(fields, *shape)
    system = _text(fields, "system", is_needed=False)
    if system.strip() and not any(own["role"] == "system" for own in (*given, *answers)):
        given = [{"role": "system", "content": system}, *given]
    responses = [at for at, own in enumerate(answers, len(given)) if _is_response(own)]
    is_completion = shape[0] == "prompt" and len(given) == 1 and not any(_are_chats(fields))
    tools = [_parsed(tool, "a tool") for tool in _list(fields.get("tools") or [], "tools")]
    return Example([*given, *answers], responses, tools or None, is_completion)


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _by_plain_name(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in fields.items()}


def _is_response(message: Message) -> bool:
    says_something = text_of(message).strip() or message.get("tool_calls") or message.get("reasoning_content")
    return message["role"] == ASSISTANT and bool(says_something) and message.get("weight") != 0


def _are_chats(fields: Mapping[str, Any]) -> tuple[bool, bool]:
    """Of a prompt and its completion. A table's cells hold messages as JSON, but an answer may be JSON of its own."""

    def is_written(value: Any) -> bool:
        starts = '[{"role":', '[{"content":', "[{'role':", "[{'content':"
        return isinstance(value, str) and "".join(value[:40].split()).startswith(starts)

    prompt, completion = fields["prompt"], fields["completion"]
    in_cells = is_written(prompt)
    return in_cells or isinstance(prompt, list), (in_cells and is_written(completion)) or isinstance(completion, list)


def _exchange(fields: Mapping[str, Any], question: str, answer: str) -> tuple[list[Message], list[Message]]:
    """The messages that are given, and those among which the responses are."""
    if question == "prompt":
        prompt, completion = (
            _chat(fields[name], name) if is_chat else [{"role": role, "content": _text(fields, name)}]
            for name, role, is_chat in zip((question, answer), ("user", ASSISTANT), _are_chats(fields))
        )
        return prompt, completion
    pairs = _list(fields.get("history") or [], "history")
    if not all(isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in pairs):
        raise InputError("'history' must be a list of [instruction, response] pairs")
    parts = [_text(fields, question), *(_text(fields, name, is_needed=False) for name in _CONTEXTS)]
    pairs = [*pairs, ["\n\n".join(filter(str.strip, parts)), _text(fields, answer)]]
    return [], [{"role": role, "content": text} for pair in pairs for role, text in zip(("user", ASSISTANT), pair)]


def _text(fields: Mapping[str, Any], name: str, is_needed: bool = True) -> str:
    value = fields.get(name)
    if isinstance(value, str) or type(value) is int:
        return str(value)
    if not is_needed and (value is None or value != value):  # pandas writes NaN for an empty cell
        return ""
    if value is None or value != value:
        raise InputError(f"{name!r} is null; mend or remove the record")
    advice = 'from pandas, save with orient="records"' if isinstance(value, dict) else "write it as a string"
    raise InputError(f"{name!r} is not text, but {value!r:.60}; {advice}")


def _parsed(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        raise InputError(f"{name} is text that is not JSON: {value!r:.60}; write it as json.dumps does") from None


def _list(value: Any, name: str) -> list[Any]:
    if not isinstance(value := _parsed(value, repr(name)), list):
        raise InputError(f"{name!r} must be a list")
    return value


def _chat(value: Any, name: str) -> list[Message]:
    return [_message(own, f"message {number} of {name!r}") for number, own in enumerate(_list(value, name), 1)]


def _message(given: Any, name: str) -> Message:
    """As transformers does, it leaves out what is null, and gives reasoning the names that templates read."""
    message = {key: own for key, own in given.items() if own is not None} if isinstance(given, dict) else {}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message, name)
    if not isinstance(role := message.get("role"), str):
        raise InputError(f'{name} has no role; write {{"role": "user", "content": "..."}}')
    message["role"] = _ROLES.get(role.strip().lower(), role)
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"{name} has the weight {message['weight']!r:.60}; use the number 0 or 1")
    if "tool_calls" in message:
        message["tool_calls"] = _list(message["tool_calls"] or [], "tool_calls")
    if (reasoning := next((message[key] for key in _REASONING if key in message), None)) is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    content = message.get("content")
    if content is None and not message.get("tool_calls") and reasoning is None:
        raise InputError(f"{name} has no content; mend or remove the record")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise InputError(f'{name} has a part that is not {{"type": "text", "text": "..."}}; only text is trained')
    elif not isinstance(content, str | None):
        raise InputError(f"the content of {name} is not text; write it as a string")
    return message


def _from_sharegpt(message: Message, name: str) -> Message:
    speaker = str(message.pop("from")).strip().lower()
    if speaker not in _ROLES:
        raise InputError(f"{name} is from {speaker!r:.60}, which is no known role; {suggest(speaker, _ROLES)}")
    value = message.pop("value", None)
    if speaker != "function_call":
        return message | {"role": speaker} | ({} if value is None else {"content": value})
    calls = _parsed(value, name)
    calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return message | {"role": speaker, "content": "", "tool_calls": calls}
