"""Bars and axes, in SVG."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from spmdplan.layout.axes import AXIS_NAMES, HOST
from spmdplan.report.html.markup import tag

# Of middle lightness, so that each shows on white and on black, and takes dark text.
BLUE, ORANGE, GREEN, PINK, PURPLE, TEAL = "#5b9be6", "#f0a04b", "#58b985", "#e57f9f", "#ab90e0", "#4fc1d0"
OLIVE, RED, GREY, FAINT = "#b5b548", "#d9534f", "#999999", "#8888882e"
BROWN = "#b08968"
AXIS_COLOURS = dict(zip(AXIS_NAMES, itertools.cycle((GREEN, TEAL, ORANGE, PINK, PURPLE, OLIVE)))) | {HOST: BROWN}
HALF, FULL = 480, 1000  # the widths of a picture


def svg(width: float, height: float, label: str, *children: object) -> Markup:
    box, style = f"0 0 {width:.0f} {height:.0f}", f"max-width: {width * 1.2:.0f}px"
    return tag("svg", *children, viewBox=box, role="img", aria_label=label, style=style)


def rectangle(x: float, y: float, width: float, height: float, fill: str, tip: str | None = None) -> Markup:
    return tag("rect", tag("title", tip) if tip else None, x=x, y=y, width=width, height=height, fill=fill)


def text(x: float, y: float, words: object, anchor: str = "start", **attributes: object) -> Markup:
    return tag("text", words, x=x, y=y, text_anchor=anchor, **attributes)


def rule(x1: float, y1: float, x2: float, y2: float, stroke: str = FAINT, **attributes: object) -> Markup:
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=stroke, **attributes)


def legend(entries: Mapping[str, str]) -> Markup:
    """`entries` gives each label's colour."""
    swatches = {label: tag("i", style=f"background: {colour}") for label, colour in entries.items()}
    return tag("p", *(tag("span", swatch, label, class_="key") for label, swatch in swatches.items()))


def stacked_bar(label: str, parts: Sequence[tuple[str, float, str]], limit: tuple[str, float] | None = None) -> Markup:
    """Each part is a label, an amount and a colour. `limit` is a label and an amount, which a line marks."""
    limit_label, limit_amount = limit or ("", 0)
    total = sum(amount for _, amount, _ in parts)
    scale = (HALF - 2) / (max(total, limit_amount) or 1)
    shapes = [rectangle(0, 20, HALF - 2, 26, FAINT)]
    at = 0.0
    for words, amount, colour in parts:
        shapes.append(rectangle(at, 20, amount * scale, 26, colour, words))
        at += amount * scale
    if limit:
        x = limit_amount * scale
        shapes.append(rule(x, 2, x, 50, "currentColor", stroke_width=2))
        shapes.append(text(x - 5, 13, limit_label, "end") if x > HALF / 2 else text(x + 5, 13, limit_label))
    return tag("div", svg(HALF, 52, label, *shapes), legend({words: colour for words, _, colour in parts}))


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    shown: Callable[[float], str]
    is_log: bool = False

    @classmethod
    def over(cls, values: Iterable[float], shown: Callable[[float], str], is_log: bool = False) -> "Scale":
        """A scale that spans the values, with a margin on each side."""
        given = list(values)
        low, high = min(given), max(given)
        if is_log:
            factor = max(1.1, (high / low) ** 0.04)
            return cls(low / factor, high * factor, shown, True)
        margin = 0.04 * (high - low) or 0.1 * abs(high) or 1
        return cls(low - margin, high + margin, shown)

    def share(self, value: float) -> float:
        """How far along the scale a value lies, from 0 to 1."""
        at, low, high = (math.log(x) if self.is_log else x for x in (value, self.low, self.high))
        return (at - low) / (high - low)

    def ticks(self) -> list[float]:
        """A few round values."""
        if self.is_log and self.high > 5 * self.low:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            digits = (1, 2, 5) if len(powers) < 5 else (1,)
            values = [digit * 10.0**power for power in powers for digit in digits]
        else:
            unit = 10.0 ** math.floor(math.log10((self.high - self.low) / 5))
            step = next(unit * digit for digit in (1, 2, 5, 10) if (self.high - self.low) / (unit * digit) <= 6)
            values = [step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [value for value in values if self.low <= value <= self.high]


@dataclass(frozen=True)
class Plot:
    x: Scale
    y: Scale
    width: int = HALF
    height: int = 210

    def at(self, x: float, y: float) -> tuple[float, float]:
        return 70 + (self.width - 90) * self.x.share(x), 8 + (self.height - 50) * (1 - self.y.share(y))

    def drawn(self, label: str, x_name: str, *shapes: object) -> Markup:
        (left, bottom), (right, top) = self.at(self.x.low, self.y.low), self.at(self.x.high, self.y.high)
        grid = [text((left + right) / 2, bottom + 36, x_name, "middle")]
        for value in self.x.ticks():
            x = self.at(value, self.y.low)[0]
            grid += [rule(x, top, x, bottom), text(x, bottom + 17, self.x.shown(value), "middle")]
        for value in self.y.ticks():
            y = self.at(self.x.low, value)[1]
            grid += [rule(left, y, right, y), text(left - 6, y + 4, self.y.shown(value), "end")]
        return svg(self.width, self.height, label, *grid, *shapes)


def plain(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
