"""A report as GitHub's Markdown, short enough for a job summary or a pull request."""

import re
from collections.abc import Iterable, Iterator

from bnfold.report.contents import Numeric, Page, Table, pieces

_MOST_ROWS = 25
# In a code span, these could end it or its table cell, or be markup to a reader that is less strict.
_NOT_FOR_A_SPAN = re.compile(r"[`|\\<>\[\]]")
# Markup, and what GitHub turns into a link, a mention, a formula or an emoji. Within a word, `_` is none of those.
_SPECIAL = re.compile(r"[`|\\<\[*~&#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def render(page: Page) -> str:
    return "\n\n".join(filter(None, _blocks(page))) + "\n"


def _blocks(page: Page) -> Iterator[str]:
    yield f"## {page.title}: {page.status}"
    if page.overview:
        yield from (_text(page.verdict), _table(page.overview, len(page.parts)))
    for part in page.parts:
        models = " and ".join(map(_text, part.models))
        if page.overview:
            yield from (f"### {models}: {part.status}", f"**Verdict:** {_text(part.verdict)}")
        else:
            yield from (
                f"**Verdict:** {_text(part.verdict)}",
                models and f"**{'Models' if part.models[1:] else 'Model'}:** {models}",
            )
        for section in (each for each in part.sections if each.points or each.table):
            yield f"{'####' if page.overview else '###'} {section.title}"
            yield from (_table(section.table, _MOST_ROWS) if section.table else "", _points(section.points))
    yield _points(page.notes)


def _points(points: Iterable[str]) -> str:
    return "\n".join(f"- {_text(point)}" for point in points)


def _table(table: Table, most: int) -> str:
    rules = ["--:" if isinstance(title, Numeric) else "---" for title in table.columns]
    rows = [table.columns, rules, *([*map(_text, row)] for row in table.rows[:most])]
    more = f"\n\nAnd {len(table.rows) - most} more, which --json lists." if table.rows[most:] else ""
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + more


def _text(text: str) -> str:
    return "".join(
        f"`{piece}`"
        if is_name and not _NOT_FOR_A_SPAN.search(piece)
        else _SPECIAL.sub(lambda sign: f"&#{ord(sign[0])};", piece)
        for piece, is_name in pieces(text)
    )
