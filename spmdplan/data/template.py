"""Renders chat templates as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from spmdplan.data.examples import Message
from spmdplan.errors import InputError

DEFAULT, FOR_TOOLS = "default", "tool_use"


class _Generation(Extension):
    """`{% generation %}` prints its body. Responses are found in the same way with and without it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts the keys, and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class Template:
    def __init__(self, sources: Mapping[str, str], variables: Mapping[str, str], day: date, name: str) -> None:
        """`sources` are a tokenizer's templates by name, and `day` is what they take for today."""
        if DEFAULT not in sources:
            raise InputError(f"{name} has templates for {', '.join(sources)}, and no default; set data.chat_template")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        used = {key: sources[key] for key in (DEFAULT, FOR_TOOLS) if key in sources}
        try:
            self._compiled = {key: environment.from_string(source) for key, source in used.items()}
        except TemplateSyntaxError as error:
            raise InputError(f"{name}, line {error.lineno}: the template is not valid Jinja: {error.message}") from None
        functions = {"raise_exception": _refuse, "strftime_now": day.strftime}
        self._variables = {**environment.globals, **functions, **variables, "documents": None}
        self.name = name
        self.shows_tool_calls = any("tool_calls" in source for source in used.values())
        reads_date = any("strftime_now" in source for source in used.values())
        self.identity = [used, variables, day.isoformat() if reads_date else None]  # all that decides its text

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None, prompts: bool = False) -> str:
        """With `prompts`, the text ends with the generation prompt."""
        template = self._compiled[FOR_TOOLS if tools and FOR_TOOLS in self._compiled else DEFAULT]
        variables = self._variables | {"messages": messages, "tools": tools, "add_generation_prompt": prompts}
        try:
            # `render` would merge the globals anew for each call, which takes as long as a short chat does.
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the chat template of {self.name} fails on these messages: {error}; "
                "mend them, or name another template as data.chat_template"
            ) from None
