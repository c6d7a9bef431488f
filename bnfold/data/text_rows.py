"""Reads a text file of labels as lines, or as rows of cells."""

import csv
import unicodedata
from pathlib import Path
from typing import NamedTuple

from bnfold.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_SNIFFED_LINES = 50
# In order of preference. The comma is last, since a file with another delimiter may use decimal commas in its cells.
_DELIMITERS = "\t;|,"


class Row(NamedTuple):
    """A row of a table, with its line number in the file."""

    line: int
    cells: list[str]


def composed(text: str) -> str:
    """Normalizes text to Unicode NFC. File names from macOS may store accents as separate characters."""
    return unicodedata.normalize("NFC", text)


def read_lines(path: Path) -> list[str]:
    try:
        return composed(path.read_text(encoding="utf-8-sig")).split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the file, or move it away") from None


def read_rows(path: Path) -> tuple[list[Row], str]:
    """Returns a file's non-empty rows, and the delimiter that was detected. The default delimiter is a space."""
    lines = read_lines(path)
    filled = [line for line in lines if line.strip()]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        # The sample starts in the middle of the file, since a title or a note at the top may have other delimiters.
        delimiter = sniffer.sniff("\n".join(filled[len(filled) // 2 :][:_SNIFFED_LINES]), _DELIMITERS).delimiter
    except csv.Error:
        delimiter = " "
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"cannot read line {reader.line_num} of {path}: {error}; check its quotes") from None
    return [row for row in rows if any(row.cells)], delimiter
