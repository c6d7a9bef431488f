"""Phrases that messages and reports share."""

import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bnfold.verification.result import Comparison

_MOST_LISTED = 3


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a model can't move the cursor or start a new line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def listed(items: Iterable[str], separator: str = ", ") -> str:
    """Joins the first few distinct items, and counts the rest: "a, b, c and 2 more"."""
    distinct = list(dict.fromkeys(items))
    more = len(distinct) - _MOST_LISTED
    return separator.join(distinct[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def quoted(names: Iterable[str]) -> list[str]:
    return [f"`{name}`" for name in names]


def command_line(words: Iterable[str]) -> str:
    """Joins words as they must be typed in this system's shell."""
    return " ".join(map(_quoted_for_windows if sys.platform == "win32" else shlex.quote, words))


def _quoted_for_windows(word: str) -> str:
    """Quotes a word for cmd.exe.

    `shlex.quote` uses single quotes, which cmd.exe keeps. `subprocess.list2cmdline` leaves operators such as & bare.
    """
    if re.fullmatch(r"[\w+=:,./\\-]+", word):
        return word
    # Backslashes are doubled only before a quote, which includes the closing one.
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""') + '"'


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def limited(lines: Sequence[str], most: int, noun: str) -> list[str]:
    """Returns the first `most` lines and, if there are more, a line that counts the rest."""
    rest = [f"and {counted(len(lines) - most, f'more {noun}')}, which -v lists"] if lines[most:] else []
    return [*lines[:most], *rest]


def shortened(text: str) -> str:
    """Shortens long names to their end, which is the most specific part of a module path."""
    return re.sub(r"`[^`]*`", lambda name: name[0] if len(name[0]) < 50 else f"`...{name[0][-43:]}", text)


def brief(lines: Iterable[str], most: int, noun: str) -> list[str]:
    """Shortens the long names in these lines, and limits the number of lines."""
    return limited([*map(shortened, lines)], most, noun)


def shape_lines(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    return [f"input `{name}` {list(shape)}" for name, shape in shapes.items()]


def shapes_in_words(shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Names the inputs, and gives each shape once: "inputs `ids` and `mask` [1, 128], `past` [1, 4]"."""
    groups = []
    for shape in dict.fromkeys(shapes.values()):
        names = quoted(name for name in shapes if shapes[name] == shape)
        groups.append(f"{' and '.join(names) if len(names) == 2 else listed(names)} {list(shape)}")
    return f"{'inputs' if len(shapes) > 1 else 'input'} {listed(groups)}" if shapes else "no input"


def files_written(model: object, data: object | None) -> str:
    """Names a model's file, and the file of its external data, which must be copied with it."""
    return f"{model}" + (f", with its weights in {data}" if data else "")


def kernels_in_words(fallback: str, has_higher_precision: bool) -> str:
    """Names the kernels that the int8 share counts. On a target with an int16 fallback, they are not all int8."""
    return "integer kernels" if fallback == "int16" and has_higher_precision else "int8"


def error_and_limit(tensor: "Comparison") -> tuple[float, float]:
    """Returns a tensor's error and its limit, by the measure that decided the verdict."""
    if tensor.channel_error is not None and tensor.allowance is not None:
        return tensor.channel_error, tensor.allowance
    return tensor.error, tensor.tolerance


def error_in_words(tensor: "Comparison") -> str:
    error, limit = error_and_limit(tensor)
    by_channel = tensor.channel_error is not None and tensor.allowance is not None
    words = "in a channel, where rounding allows" if by_channel else "against a tolerance of"
    return f"relative error {error:.1e} {words} {limit:.1e}" + (f"; {tensor.note}" if tensor.note else "")


def part_name(tensor: str, axis: int, start: int, stop: int) -> str:
    """Names a range of a tensor's axis as a NumPy slice, such as `y`[:, 4:84]."""
    return f"`{tensor}`[{':, ' * axis}{start}:{stop}]"
