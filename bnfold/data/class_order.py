"""Maps class names to the model's class indices, from a list of classes or by sorting the names."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from bnfold.data.label_table import CLASS_HEADING
from bnfold.data.text_rows import read_lines
from bnfold.errors import InputError
from bnfold.wording import listed, quoted

_LEADING_NUMBER = re.compile(r"([0-9]+)(?![0-9a-z])", re.IGNORECASE)
_NUMBERED_LINE = re.compile(r"([0-9]+)[\s,;:]+(\S.*)")


@dataclass(frozen=True)
class ClassList:
    """A file that gives each class name its index: by the order of its lines, or by a number that starts each line."""

    path: Path
    numbers: dict[str, int]


def find_class_list(files: Sequence[Path], names: Collection[str]) -> ClassList | None:
    """Returns the class list among these files, or None. A file that has none of the `names` is ignored."""
    found: ClassList | None = None
    for path in files:
        if not (numbers := _numbers_in(path, names)):
            continue
        if missing := sorted(set(names) - numbers.keys()):
            raise InputError(f"{path} lists classes, but not {listed(quoted(missing))}; add them, or correct the names")
        if found and found.numbers != numbers:
            raise InputError(
                f"{found.path} and {path} list the classes in different orders; keep only the one in the model's order"
            )
        found = ClassList(path, numbers)
    return found


def _numbers_in(path: Path, names: Collection[str]) -> dict[str, int]:
    """Returns the index that a file gives each of the `names` that it lists. A header line is skipped."""
    lines = [(line, text.strip()) for line, text in enumerate(read_lines(path), 1) if text.strip()]
    if lines and lines[0][1] not in names and any(map(CLASS_HEADING.fullmatch, re.split("[,;\t]", lines[0][1]))):
        del lines[0]
    numbers: dict[str, int] = {}
    for position, (line, text) in enumerate(lines):
        numbered = None if text in names else _NUMBERED_LINE.fullmatch(text)
        number, name = (int(numbered[1]), numbered[2]) if numbered else (position, text)
        if name in names and numbers.setdefault(name, number) != number:
            cause = f"line {line} of {path} lists the class `{name}` again"
            raise InputError(f"{cause}; list each class once, or give each row a file name and a class")
    return numbers


def in_order(names: Collection[str]) -> list[str]:
    """Sorts class names by their leading numbers, if each has a different one. Otherwise sorts them as text.

    torchvision and Keras always sort them as text.
    """
    numbers = _leading_numbers(names)
    return sorted(numbers, key=numbers.__getitem__) if numbers else sorted(names)


def class_numbers(names: Collection[str], classes: int | None, folder: Path) -> dict[str, int]:
    """Derives class indices from the names alone, for data that has no class list.

    `classes` is the model's number of classes, if that is known. `folder` holds the data.
    """
    numbers, ordered = _leading_numbers(names), in_order(names)
    if numbers and _may_be_sorted_as_text(ordered, classes):
        cause = "the numbers in the class names are ambiguous, since torchvision and Keras sort 10 before 2"
        raise InputError(f"{cause}; {how_to_list(folder)}, or pad the numbers with zeros if they are the model's")
    # If every class is present, their order gives the indices, so the numbers in the names may start at 1.
    return numbers if numbers and len(names) != classes else {name: number for number, name in enumerate(ordered)}


def how_to_list(folder: Path) -> str:
    """The advice to write a class list, for the end of an error message."""
    return f"list all the model's classes in its order, one on each line, in {folder / 'classes.txt'}"


def are_numbered(names: Collection[str]) -> bool:
    """Whether every name starts with a different number, as in `03_cat`."""
    return bool(_leading_numbers(names))


def _leading_numbers(names: Collection[str]) -> dict[str, int]:
    numbers = {name: int(match[1]) for name in names if (match := _LEADING_NUMBER.match(name))}
    return numbers if len(set(numbers.values())) == len(names) else {}


def _may_be_sorted_as_text(ordered: list[str], classes: int | None) -> bool:
    """Whether numbered class names are ambiguous, since training may have sorted them as text, with 10 before 2."""
    differs = ordered != sorted(ordered)
    if all(map(str.isdigit, ordered)):
        # Even if the data has no class 10, the model may have one, and as text it sorts before 2.
        return differs or (classes or 0) > 10 ** min(map(len, ordered))
    return differs and classes in (None, len(ordered))
