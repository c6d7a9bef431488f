"""Reads a text file of labels as lines, or as rows of cells."""

import csv
import unicodedata
from pathlib import Path
from typing import NamedTuple

from bnfold.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_SNIFFED_LINES = 50
# The comma is last, since the cells of a file with another delimiter may all have a decimal comma.
_DELIMITERS = "\t;|,"


class Row(NamedTuple):
    line: int
    cells: list[str]


def composed(text: str) -> str:
    """Spells each accented letter in one way. File names from macOS may have another."""
    return unicodedata.normalize("NFC", text)


def read_lines(path: Path) -> list[str]:
    try:
        return composed(path.read_text(encoding="utf-8-sig")).split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the file, or move it away") from None


def read_rows(path: Path) -> tuple[list[Row], str]:
    """Returns the rows that are not empty, and their delimiter. It is a space if the file has no other."""
    lines = read_lines(path)
    filled, sniffer = [line for line in lines if line.strip()], csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        # From the middle, since a title or a note above the rows has other delimiters.
        delimiter = sniffer.sniff("\n".join(filled[len(filled) // 2 :][:_SNIFFED_LINES]), _DELIMITERS).delimiter
    except csv.Error:
        delimiter = " "
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"cannot read line {reader.line_num} of {path}: {error}; check its quotes") from None
    return [row for row in rows if any(row.cells)], delimiter
