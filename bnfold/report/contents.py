"""The parts of a report, whatever its form. In a text, backticks enclose the names from a model."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bnfold.results import Kept
from bnfold.wording import printable


class Name(str):
    """A text that is one name, with any backticks in it."""


class Numeric(str):
    """The title of a column of numbers."""


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    # The most important first.
    rows: Sequence[Sequence[str]]
    # How many rows Markdown shows.
    most: int = 25
    # How many of the first rows are failures.
    failures: int = 0


class Point(NamedTuple):
    x: float
    y: float
    # Its name and its values, in words.
    label: str


class Series(NamedTuple):
    name: str
    colour: Literal["plain", "good", "bad", "faint", "other"]
    points: Sequence[Point]


@dataclass(frozen=True)
class Plot:
    """A point that the axis can't hold lies on a row of its own, above or below the others, with that row's name."""

    x_title: str
    y_title: str
    series: Sequence[Series]
    y_label: Callable[[float], str]
    is_logarithmic: bool = False
    above: str = "infinite"
    below: str = "0"
    has_lines: bool = False


@dataclass(frozen=True)
class Section:
    """The first of its points is the conclusion. Markdown leaves out the plot and the nodes' surroundings."""

    title: str
    points: Sequence[str] = ()
    table: Table | None = None
    plot: Plot | None = None
    # For each row of the table, the normalization that it is about.
    kept_nodes: Sequence[Kept] = ()


@dataclass(frozen=True)
class ModelPart:
    """About one model, or one pair. The sections are made when they are asked for, so that memory stays flat."""

    models: Sequence[Name]
    status: str
    verdict: str
    sections: Callable[[], Iterable[Section]]


@dataclass(frozen=True)
class Page:
    title: str
    status: str
    # Failures first.
    parts: Sequence[ModelPart]
    # What was run, as pairs of a heading and a text.
    facts: Sequence[tuple[str, str]]
    # What was left out.
    notes: Sequence[str] = ()
    # For several models. It has a row for each part.
    verdict: str = ""
    overview: Table | None = None


def pieces(text: str) -> list[tuple[str, bool]]:
    """Splits a text into parts, each with whether it is a name."""
    found = ["", text] if isinstance(text, Name) else re.split(r"`([^`]+)`", text)
    return [(printable(str(piece)), bool(at % 2)) for at, piece in enumerate(found) if piece]
