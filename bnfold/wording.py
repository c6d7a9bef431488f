"""Keeps a message to one short line, however many things it is about."""

from collections.abc import Iterable

_MOST_LISTED = 3


def listed(items: Iterable[str], separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(items))
    more = len(distinct) - _MOST_LISTED
    return separator.join(distinct[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
