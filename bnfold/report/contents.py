"""The types that hold what is shown about a result, before it is rendered as terminal text, Markdown or HTML.

Each command's `description.py` makes a `Description`. In any text, backticks enclose the names from a model.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from bnfold.wording import printable

# The number of a plot's points that get a visible label.
MOST_CALLOUTS = 3


class Name(str):
    """A name from a model, or a path. The whole string is shown as code, and backticks in it are not markup."""


class Numeric(str):
    """The title of a column of numbers."""


class Names(tuple[str, ...]):
    """A table cell with several names. The first is shown, and in HTML the cell expands to show the rest."""


class NearbyNode(NamedTuple):
    """A node next to a normalization that was not folded. `is_obstacle` marks one that prevented the fold."""

    node: str
    op_type: str
    side: Literal["before", "itself", "after", "elsewhere"]
    is_obstacle: bool


class Obstacle(NamedTuple):
    """A table cell that says why a normalization was not folded. In HTML, it expands to show the nearby nodes."""

    reason: str
    neighbours: Sequence[NearbyNode]


Cell = str | Names | Obstacle


class Table(NamedTuple):
    """A table, and how many of its rows to show in Markdown and in HTML."""

    columns: Sequence[str]
    # The most important rows come first.
    rows: Sequence[Sequence[Cell]]
    markdown_rows: int = 25
    # How many rows HTML shows until the reader expands the table. None shows all. page.css has a rule for each value.
    html_rows: Literal[0, 3, 8] | None = 8
    # The positions of the rows that are failures.
    failed: Collection[int] = ()
    caption: str = ""

    def without_empty_columns(self) -> "Table":
        filled = [at for at in range(len(self.columns)) if any(row[at] for row in self.rows)]
        rows = [[row[at] for at in filled] for row in self.rows]
        return self._replace(columns=[self.columns[at] for at in filled], rows=rows)


class Point(NamedTuple):
    """A point of a plot, with its labels."""

    x: float
    y: float
    # Describes the point and its values, for its tooltip.
    label: str
    # A label that is always visible, for the few points that matter most.
    callout: str = ""
    # The layer that the point stands for, as in the first column of its section's table.
    node: str = ""


class Series(NamedTuple):
    """A group of points. Each series of a plot has its own marker, for readers who can't tell the colours apart."""

    name: str
    colour: Literal["plain", "good", "bad", "faint", "other"]
    marker: Literal["dot", "ring", "square", "dash"]
    points: Sequence[Point]


class Plot(NamedTuple):
    """A scatter plot.

    Infinite y values, and zero on a logarithmic axis, are drawn one tick beyond the axis's end. The fields `above` and
    `below` are the labels of those ticks.
    """

    x_title: str
    y_title: str
    series: Sequence[Series]
    y_label: Callable[[float], str]
    is_logarithmic: bool = False
    above: str = "infinite"
    below: str = "0"
    # Each line connects its points.
    lines: Sequence[Sequence[Point]] = ()
    # A y value, drawn as a horizontal line.
    goal: float | None = None
    # x values that the axis must include, even if no point lies there.
    x_span: Sequence[float] = ()


class Section(NamedTuple):
    """A titled part of a report, with bullet `points`, tables and, in HTML only, a plot.

    If there is a plot, the first bullet point states its conclusion.
    """

    title: str
    points: Sequence[str] = ()
    tables: Sequence[Table] = ()
    plot: Plot | None = None


Tone = Literal["plain", "good", "caution", "bad", "hint"]


class Fact(NamedTuple):
    """A heading and its lines, as the terminal shows them. A fact without lines is left out."""

    heading: str
    lines: Sequence[str]
    tone: Tone = "plain"
    # The lines for -v, if those differ.
    verbose_lines: Sequence[str] | None = None
    # Whether a section has the same content as a table. A report then shows only the table.
    has_table: bool = False


class Description(NamedTuple):
    """Everything that is shown about one result.

    The terminal shows the facts. A report starts with the verdict, shows the same facts, and adds the sections.
    """

    verdict: str
    # For a failure: what went wrong, and what to do, unless the cause already says so.
    cause: str = ""
    cure: str = ""
    facts: Sequence[Fact] = ()
    # A function, so that the sections are built only if a report is written.
    sections: Callable[[], Iterable[Section]] = tuple
    warnings: Sequence[str] = ()
    # A few words on why a result that passed may still disappoint.
    caution: str = ""
    # The result's row in the overview of several models, keyed by column title.
    figures: Mapping[str, str] = {}
    # How many samples the models ran on, and a remark on which those were.
    samples: int = 0
    samples_remark: str = ""
    # For each tensor that was verified, whether it matched. None if there was no verification.
    agreements: Sequence[bool] | None = None

    @property
    def failure(self) -> str:
        return f"{self.cause}; {self.cure}" if self.cure else self.cause


class ModelPart(NamedTuple):
    """The part of a report about one model or one pair. Its sections are built on demand, to save memory."""

    models: Sequence[Name]
    status: str
    verdict: str
    # Pairs of a heading and a line. An empty heading continues the previous one.
    facts: Sequence[tuple[str, str]]
    sections: Callable[[], Iterable[Section]]


class Page(NamedTuple):
    """A whole report, ready to be rendered."""

    title: str
    status: str
    # One part for each model, with the failures first.
    parts: Sequence[ModelPart]
    # What was run, as pairs of a heading and a text.
    facts: Sequence[tuple[str, str]]
    # Lines about the models and folders that were skipped.
    notes: Sequence[str] = ()
    # The summary and the table of a report on several models. The table has a row for each part.
    verdict: str = ""
    overview: Table | None = None
    # Whether everything passed, and yet a model has a caution.
    has_caution: bool = False


def pieces(text: str) -> list[tuple[str, bool]]:
    """Splits a text at its backticks, and returns each piece with whether it is a name."""
    found = ["", text] if isinstance(text, Name) else re.split(r"`([^`]+)`", text)
    return [(printable(str(piece)), bool(at % 2)) for at, piece in enumerate(found) if piece]
