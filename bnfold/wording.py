"""Keeps a message to one short line, whatever it is about."""

from collections.abc import Iterable
from typing import NamedTuple

_MOST_LISTED = 3


class Line(NamedTuple):
    """A heading, which a terminal shows in `style`, and plain text."""

    heading: str
    text: str
    style: str = "bold"


def printable(text: str) -> str:
    """Names come from the model, and must not move the cursor or start a new line."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def listed(items: Iterable[str], separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(items))
    more = len(distinct) - _MOST_LISTED
    return separator.join(distinct[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
