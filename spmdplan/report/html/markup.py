"""HTML elements. Every string in them is escaped, unless it is already `Markup`."""

import html
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path

from markupsafe import Markup

from spmdplan.errors import InputError
from spmdplan.report.units import one_line

_START = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="spmdplan">'
_HEAD = (
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta name="color-scheme" content="light dark">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    "<style>body > div { margin: 24px auto; padding: 0 16px; }</style>"
)


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`class_` is written class, and `text_anchor` text-anchor. A child that is None is left out."""
    shown = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items())
    content = "".join(_escaped(child) for child in children if child is not None)
    return Markup(f"<{name}{shown}>{content}</{name}>")


def _escaped(value: object) -> str:
    """Stricter than MarkupSafe's `escape`, which keeps control characters and trusts any object with `__html__`."""
    if isinstance(value, Markup):
        return value
    if isinstance(value, float):
        return f"{value:.1f}".removesuffix(".0")
    return html.escape(one_line(str(value)))


def section(title: str, *children: object) -> Markup:
    return tag("div", tag("h3", title), *children)


def caption(text: str) -> Markup:
    return tag("p", text, class_="small")


def table(heading: Sequence[object], rows: Iterable[Sequence[object]], align: str) -> Markup:
    """`align` has < or > for each column."""

    def line(name: str, cells: Sequence[object]) -> Markup:
        sides = ({"class_": "right"} if side == ">" else {} for side in align)
        return tag("tr", *(tag(name, cell, **side) for cell, side in zip(cells, sides)))

    head = tag("thead", line("th", heading)) if heading else None
    return tag("div", tag("table", head, tag("tbody", *(line("td", row) for row in rows))), class_="scroll")


def fragment(*children: object) -> Markup:
    """A whole picture with its style. The classes keep a notebook from reading text between dollar signs as TeX."""
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    return tag("div", tag("style", style), *children, class_="spmdplan tex2jax_ignore mathjax_ignore")


def save_page(path: Path, title: str, body: Markup) -> None:
    """Replaces an earlier page of spmdplan's, and no other file."""
    try:
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                if file.read(len(_START)) not in ("", _START):
                    raise InputError(f"{path} exists and is not a page that spmdplan wrote; give another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{_START}{_HEAD}{tag('title', title)}</head>{tag('body', body)}</html>\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
