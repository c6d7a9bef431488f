"""Finds each sample's class in tables such as labels.csv, which have a file name and a class in each row."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from bnfold.data.text_rows import Row, composed, read_rows
from bnfold.errors import InputError
from bnfold.wording import counted, listed, quoted

CLASS_HEADING = re.compile(
    r"(label|class|target|category|y)(s|es)?([\W_]?(id|idx|index|name|number)s?)?", re.IGNORECASE
)
NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?", re.IGNORECASE)

_Parts = tuple[str, ...]


class Entry(NamedTuple):
    """A sample's class, as the text in a table, with the table's path and the line number."""

    text: str
    table: Path
    line: int

    @property
    def place(self) -> str:
        return f"line {self.line} of {self.table}"


def read_tables(tables: Sequence[Path], sources: Sequence[Path]) -> dict[Path, Entry]:
    """Returns the entry for each source, or an empty dict if the tables name no source at all.

    Rows for other files are ignored. Raises InputError if only some sources have a row, or if two rows conflict.
    """
    entries: dict[Path, Entry] = {}
    for table in tables:
        for source, entry in _entries_in(table, sources):
            if (first := entries.setdefault(source, entry)).text != entry.text:
                cause = f"{entry.place} gives {source.name} the class `{entry.text}`"
                raise InputError(f"{cause}, and {first.place} gives it `{first.text}`; keep one of the two rows")
    if entries and (missing := [str(source) for source in sources if source not in entries]):
        read = listed(str(entry.table) for entry in entries.values())
        cause = f"{read} has no row for {counted(len(missing), 'file')} in --inputs: {listed(missing)}"
        raise InputError(f"{cause}; add a row for each, or move them away")
    return entries


class _FileNames:
    """Finds which data files a table's cell refers to. The cell may omit leading folders and the file extension."""

    def __init__(self, folder: Path, sources: Sequence[Path]) -> None:
        self._by_ending: dict[_Parts, list[Path]] = {}
        self._by_relative_path: dict[_Parts, list[Path]] = {}
        top = _parts(os.path.abspath(folder))
        for source in sources:
            path = _parts(os.path.abspath(source))
            if path[: len(top)] != top:
                continue
            for spelling in {path, (*path[:-1], os.path.splitext(path[-1])[0])}:
                self._by_relative_path.setdefault(spelling[len(top) :], []).append(source)
                for start in range(len(spelling)):
                    self._by_ending.setdefault(spelling[start:], []).append(source)

    def named_by(self, cell: str) -> list[Path]:
        """Returns the sources whose path equals this cell, relative to the table's folder, or else ends with it."""
        parts = _parts(cell)
        return self._by_relative_path.get(parts) or self._by_ending.get(parts, [])

    def named_before_a_move(self, cell: str) -> list[Path]:
        """Returns the sources that a cell names by an outdated path, as `/old/place/cats/1.jpg` names `cats/1.jpg`."""
        parts = _parts(cell)
        endings = (self._by_relative_path.get(parts[start:]) for start in range(len(parts)))
        return next(filter(None, endings), [])


def _parts(path: str) -> _Parts:
    """Splits a path from any operating system."""
    parts = composed(path).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _entries_in(table: Path, sources: Sequence[Path]) -> Iterator[tuple[Path, Entry]]:
    """Yields each source that a table names, with its entry."""
    rows, delimiter = read_rows(table)
    names = _FileNames(table.parent, sources)
    if delimiter == " ":
        rows = [Row(row.line, _with_the_name_joined(row.cells, names)) for row in rows]
    columns = list(zip_longest(*(row.cells for row in rows), fillvalue=""))
    if sum(map(any, columns)) < 2:
        return
    name_column, named = _file_column(table, columns, names)
    used = {at: files for at, files in enumerate(named) if files}
    if not used:
        return
    class_column = _class_column(table, rows[: min(used)], [rows[at] for at in used], name_column)
    for at, files in used.items():
        entry = Entry(columns[class_column][at], table, rows[at].line)
        name = columns[name_column][at]
        if files[1:]:
            cause = f"`{name}`, on {entry.place}, may be {listed(map(str, files), ' or ')}"
            raise InputError(f"{cause}; write each file's path from the table's folder, with its suffix")
        if not entry.text:
            raise InputError(f"{entry.place} has no class for `{name}`; add one, or move that file away")
        yield files[0], entry


def _with_the_name_joined(words: list[str], names: _FileNames) -> list[str]:
    """Joins the first or the last words of a row if they are a file name with spaces in it."""
    words = [word for word in words if word]
    for count in range(len(words), 1, -1):
        if names.named_before_a_move(name := " ".join(words[:count])) or names.named_by(name):
            return [name, *words[count:]]
        if names.named_by(name := " ".join(words[-count:])):
            return [*words[:-count], name]
    return words


def _file_column(table: Path, columns: Sequence[Sequence[str]], names: _FileNames) -> tuple[int, list[list[Path]]]:
    """Returns the column that names the most files, and the files that each of its cells names."""
    named = []
    for column in columns:
        files = [names.named_by(cell) for cell in column]
        named.append(files if any(files) else [names.named_before_a_move(cell) for cell in column])
    # Row numbers and classes may also match files such as 1.png, so a column of plain numbers loses a tie.
    ranks = [
        (len({file for found in files for file in found}), not all(map(str.isdigit, _naming(column, files))))
        for column, files in zip(columns, named, strict=True)
    ]
    best, *tied = (at for at, rank in enumerate(ranks) if rank == max(ranks))
    if rival := next((at for at in tied if named[at] != named[best]), None):
        cause = f"both column {best + 1} and column {rival + 1} of {table} may hold the file names"
        raise InputError(f"{cause}; write the names with their suffix, in one column only")
    return best, named[best]


def _naming(cells: Sequence[str], files: Sequence[list[Path]]) -> Iterator[str]:
    """Yields the cells that name a file."""
    return (cell for cell, found in zip(cells, files, strict=True) if found)


def _class_column(table: Path, above: Sequence[Row], rows: Sequence[Row], name_column: int) -> int:
    """Returns the column of classes: the one with a heading such as `label`, or else the only other column.

    If several columns have such a heading, one of numbers is preferred to one of names.
    """
    columns = dict(enumerate(zip_longest(*(row.cells for row in rows), fillvalue="")))
    others = {at: cells for at, cells in columns.items() if at != name_column and any(cells)}
    if header := next((row for row in reversed(above) if _headed_columns(row, others)), None):
        if long := next((row for row in rows if any(row.cells[len(header.cells) :])), None):
            cause = f"line {long.line} of {table} has more cells than the header on line {header.line}"
            raise InputError(f"{cause}; put quotes around a cell that holds the separator")
        others = _headed_columns(header, others)
        others = {at: cells for at, cells in others.items() if all(map(NUMBER.fullmatch, cells))} or others
    if not others:
        raise InputError(f"line {rows[0].line} of {table} has a file name and no class; add the class to each row")
    if len(set(others.values())) > 1:
        fullest = max(range(len(rows)), key=lambda row: sum(bool(cells[row]) for cells in others.values()))
        choices = listed(quoted(cells[fullest] for cells in others.values()), " or ")
        cause = f"on line {rows[fullest].line} of {table}, the class may be {choices}"
        raise InputError(
            f"{cause}; separate the cells with commas, and give only the column of classes the heading `label`"
        )
    return min(others)


def _headed_columns(header: Row, columns: Mapping[int, _Parts]) -> dict[int, _Parts]:
    """Returns the columns whose heading is a word such as `label` or `class`."""
    headings = dict(enumerate(header.cells))
    return {at: cells for at, cells in columns.items() if CLASS_HEADING.fullmatch(headings.get(at, ""))}
