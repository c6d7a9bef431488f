"""What a result has to say, whatever lays it out: a terminal, Markdown or HTML.

Each command's `description.py` makes a `Description`. In a text, backticks enclose the names from a model.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from bnfold.wording import printable

# How many points of a plot are named in it.
MOST_CALLOUTS = 3


class Name(str):
    """A text that is one name, with any backticks in it."""


class Numeric(str):
    """The title of a column of numbers."""


class Names(tuple[str, ...]):
    """A cell with several names. It shows the first, and HTML has the others behind it."""


class NearbyNode(NamedTuple):
    node: str
    op_type: str
    side: Literal["before", "itself", "after", "elsewhere"]
    is_obstacle: bool


class Obstacle(NamedTuple):
    """A cell with why a normalization stays. HTML has the operators around the node behind it."""

    reason: str
    neighbours: Sequence[NearbyNode]


Cell = str | Names | Obstacle


class Table(NamedTuple):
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
        return self._replace(columns=[self.columns[at] for at in filled], rows=rows)


class Point(NamedTuple):
    x: float
    y: float
    # What the point stands for and its values, in words.
    label: str
    # Written in the plot, so that the points that matter most can be read without pointing at them.
    callout: str = ""
    # The layer that the point stands for, as in the first column of its section's table.
    node: str = ""


class Series(NamedTuple):
    """The series of a plot differ in their markers, for readers who can't tell their colours apart."""

    name: str
    colour: Literal["plain", "good", "bad", "faint", "other"]
    marker: Literal["dot", "ring", "square", "dash"]
    points: Sequence[Point]


class Plot(NamedTuple):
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


class Section(NamedTuple):
    """With a plot, the first of the points is its conclusion. Markdown leaves out the plot."""

    title: str
    points: Sequence[str] = ()
    tables: Sequence[Table] = ()
    plot: Plot | None = None


Tone = Literal["plain", "good", "caution", "bad", "hint"]


class Fact(NamedTuple):
    """A heading and its lines. One without lines is left out."""

    heading: str
    lines: Sequence[str]
    tone: Tone = "plain"
    # The lines for -v, if those differ.
    verbose_lines: Sequence[str] | None = None
    # Whether one of the sections has all of it in a table, which a report then shows in its place.
    has_table: bool = False


class Description(NamedTuple):
    """A terminal shows the facts. A report starts with the verdict, shows the same facts, and adds the sections."""

    verdict: str
    # If the result is a failure: what went wrong and, where it is known apart from that, what to do.
    cause: str = ""
    cure: str = ""
    facts: Sequence[Fact] = ()
    # They are made only when a report asks for them.
    sections: Callable[[], Iterable[Section]] = tuple
    warnings: Sequence[str] = ()
    # Why a result that passed is still no good news, in a few words.
    caution: str = ""
    # Its row in the table of several models, by the columns' titles.
    figures: Mapping[str, str] = {}
    # How many samples the models ran on, and a remark on which those were.
    samples: int = 0
    samples_remark: str = ""
    # For each tensor that had to be equal in two models, whether it was. None if no such test was asked for.
    agreements: Sequence[bool] | None = None

    @property
    def failure(self) -> str:
        return f"{self.cause}; {self.cure}" if self.cure else self.cause


class ModelPart(NamedTuple):
    """About one model, or one pair. The sections are made when they are asked for, so that memory stays flat."""

    models: Sequence[Name]
    status: str
    verdict: str
    # Pairs of a heading and a line. A line that belongs to the heading before it has an empty one.
    facts: Sequence[tuple[str, str]]
    sections: Callable[[], Iterable[Section]]


class Page(NamedTuple):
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
    # Whether everything passed, and yet a model has a caution.
    has_caution: bool = False


def pieces(text: str) -> list[tuple[str, bool]]:
    """Splits a text into parts, each with whether it is a name."""
    found = ["", text] if isinstance(text, Name) else re.split(r"`([^`]+)`", text)
    return [(printable(str(piece)), bool(at % 2)) for at, piece in enumerate(found) if piece]
