"""The parts of a report, whatever its form. In a text, backticks enclose the names from a model."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from bnfold.fusion.result import Neighbour
from bnfold.wording import printable


class Name(str):
    """A text that is one name, with any backticks in it."""


class Numeric(str):
    """The title of a column of numbers."""


class Names(tuple[str, ...]):
    """A cell with several names. It shows the first, and HTML has the others behind it."""


class Obstacle(NamedTuple):
    """A cell with why a normalization stays. HTML has the operators around the node behind it."""

    reason: str
    neighbours: Sequence[Neighbour]


Cell = str | Names | Obstacle


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    # The most important first.
    rows: Sequence[Sequence[Cell]]
    markdown_rows: int = 25
    # HTML shows the other rows on request, and its style sheet has a rule for each number. None shows them all.
    html_rows: Literal[0, 3, 8] | None = 8
    # The positions of the rows that are failures.
    failed: Collection[int] = ()
    caption: str = ""

    def without_empty_columns(self) -> "Table":
        filled = [at for at in range(len(self.columns)) if any(row[at] for row in self.rows)]
        rows = [[row[at] for at in filled] for row in self.rows]
        return replace(self, columns=[self.columns[at] for at in filled], rows=rows)


class Point(NamedTuple):
    x: float
    y: float
    # What the point stands for and its values, in words.
    label: str
    # Written in the plot, so that the points that matter most can be read without pointing at them.
    callout: str = ""


class Series(NamedTuple):
    """The series of a plot differ in their markers, for readers who can't tell their colours apart."""

    name: str
    colour: Literal["plain", "good", "bad", "faint", "other"]
    marker: Literal["dot", "ring", "square", "dash"]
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
    # Each runs through its points.
    lines: Sequence[Sequence[Point]] = ()
    # A level, drawn across the plot.
    goal: float | None = None
    # Places that the x axis spans, wherever the points lie.
    x_span: Sequence[float] = ()


@dataclass(frozen=True)
class Section:
    """With a plot, the first of the points is its conclusion. Markdown leaves out the plot."""

    title: str
    points: Sequence[str] = ()
    tables: Sequence[Table] = ()
    plot: Plot | None = None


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
