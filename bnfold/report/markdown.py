"""Renders a report as GitHub's Markdown, short enough for a job summary or a pull request."""

import re
from collections.abc import Iterable, Iterator

from bnfold.report.contents import Cell, Name, Names, Numeric, Obstacle, Page, Table, pieces

# These characters could end a code span or its table cell, or be taken for markup by a lenient parser.
_NOT_FOR_A_SPAN = re.compile(r"[`|\\<>\[\]]")
# Markup, and what GitHub turns into a link, a mention, a formula or an emoji. Within a word, `_` is none of those.
_SPECIAL = re.compile(r"[`|\\<\[*~&#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
# A name may also start a line, where its first character could open a quotation or a list.
_SPECIAL_IN_NAMES = re.compile(rf"^[ >+\d-]|{_SPECIAL.pattern}", re.IGNORECASE)


# GitHub drops a job summary of over 1 MiB.
_MOST_BYTES = 1_000_000
_CUT = "\n\n**The report ends here, to fit a job summary.** --json and an .html report have the rest.\n"


def render(page: Page, bytes_used: int = 0) -> Iterator[str]:
    """Yields the report's lines, up to GitHub's size limit. `bytes_used` is what the file already holds."""
    for line in (line for block in _blocks(page) if block for line in f"{block}\n\n".splitlines(keepends=True)):
        bytes_used += len(line.encode(errors="backslashreplace"))
        if bytes_used > _MOST_BYTES:
            yield _CUT
            return
        yield line


def _blocks(page: Page) -> Iterator[str]:
    """Yields the report's headings, paragraphs and tables, in order. Some may be empty."""
    yield f"## {page.title}: {page.status}"
    if page.overview:
        yield from (_text(page.verdict), _table(page.overview))
    else:
        models = page.parts[0].models
        yield f"**Verdict:** {_text(page.parts[0].verdict)}"
        yield f"**{'Models' if models[1:] else 'Model'}:** {' and '.join(map(_text, models))}" if models else ""
    yield _facts(page.facts)
    if page.notes:
        yield from ("### Left out", _points(page.notes))
    for part in page.parts:
        if page.overview:
            yield f"### {' and '.join(map(_text, part.models))}: {part.status}"
            yield f"**Verdict:** {_text(part.verdict)}"
        level = "####" if page.overview else "###"
        if part.facts:
            yield from (f"{level} Result", _facts(part.facts))
        for section in part.sections():
            tables = [table for table in section.tables if table.markdown_rows]
            if section.points or tables:
                yield from (f"{level} {section.title}", _points(section.points))
            for table in tables:
                yield from (_text(table.caption), _table(table))


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- {heading}: {_text(line)}" if heading else f"  - {_text(line)}" for heading, line in facts)


def _points(points: Iterable[str]) -> str:
    return "\n".join(f"- {_text(point)}" for point in points)


def _table(table: Table) -> str:
    most = table.markdown_rows
    rules = ["--:" if isinstance(title, Numeric) else "---" for title in table.columns]
    rows = [table.columns, rules, *([*map(_cell, row)] for row in table.rows[:most])]
    more = f"\n\nAnd {len(table.rows) - most} more, which --json lists." if table.rows[most:] else ""
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + more


def _cell(cell: Cell) -> str:
    if isinstance(cell, Names):
        return _text(Name(cell[0])) + (f" and {len(cell) - 1} more" if cell[1:] else "") if cell else ""
    return _text(cell.reason if isinstance(cell, Obstacle) else cell)


def _text(text: str) -> str:
    """Escapes a text for Markdown, and formats the names in it."""
    return "".join(_name(piece) if is_name else _SPECIAL.sub(_as_entity, piece) for piece, is_name in pieces(text))


def _name(name: str) -> str:
    """Formats a name as a code span or, if that is unsafe, as escaped text."""
    return _SPECIAL_IN_NAMES.sub(_as_entity, name) if _NOT_FOR_A_SPAN.search(name) else f"`{name}`"


def _as_entity(sign: re.Match[str]) -> str:
    return f"&#{ord(sign[0])};"
