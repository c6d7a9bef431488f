"""Renders facts for a terminal, with the headings in a column of their own."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from bnfold.report.contents import Fact
from bnfold.report.runs import Run, overview
from bnfold.wording import printable

if TYPE_CHECKING:
    from rich.table import Table

_HEADING_WIDTH = 12
_STYLES = {"plain": "bold", "good": "bold green", "caution": "bold yellow", "bad": "bold red", "hint": "bold cyan"}


def plain(facts: Iterable[Fact], verbose: bool) -> str:
    rows = _rows(facts, verbose)
    return "".join(f"{heading:{_HEADING_WIDTH}}{line}".rstrip(" ") + "\n" for heading, _, line in rows)


def coloured(facts: Iterable[Fact], verbose: bool) -> "Table":
    from rich.table import Table
    from rich.text import Text

    table = Table.grid()
    table.add_column(width=_HEADING_WIDTH)
    table.add_column(overflow="fold")
    for heading, style, line in _rows(facts, verbose):
        table.add_row(Text(heading, style), Text(line))
    return table


def overview_facts(runs: Sequence[Run]) -> Iterator[Fact]:
    """Yields the rows of the table that ends a run on several models."""
    titles, rows = overview(runs)
    yield Fact("Status", ["".join(f"{title.lower():15} " for title in titles) + "model"])
    for run, cells in zip(runs, rows, strict=True):
        line = "".join(f"{cell:15} " for cell in cells) + run.models[0]
        yield Fact(
            run.status, [line], "bad" if run.status != "ok" else "caution" if run.description.caution else "good"
        )


def _rows(facts: Iterable[Fact], verbose: bool) -> Iterator[tuple[str, str, str]]:
    """Yields a heading, its style and a line. Only a fact's first line has the heading."""
    for fact in facts:
        lines = fact.verbose_lines if verbose and fact.verbose_lines is not None else fact.lines
        for position, line in enumerate(lines):
            yield "" if position else fact.heading, _STYLES[fact.tone], printable(line)
