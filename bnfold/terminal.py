"""Where a command's words go: results to stdout, the rest to stderr, and colour only to a terminal."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from bnfold.report import SCHEMA, Line, as_json, printable

_HEADING_WIDTH = 12


def show(lines: Iterable[Line]) -> None:
    if not sys.stdout.isatty():
        _write(sys.stdout, "".join(f"{line.heading:{_HEADING_WIDTH}}{printable(line.text)}\n" for line in lines))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid()
    table.add_column(width=_HEADING_WIDTH)
    table.add_column(overflow="fold")
    for line in lines:
        table.add_row(Text(line.heading, line.style), Text(printable(line.text)))
    Console().print(table)


def show_json(**fields: Any) -> None:
    _write(sys.stdout, json.dumps({"schema": SCHEMA, **as_json(fields)}, indent=2, allow_nan=False) + "\n")


def tell(kind: str, message: str) -> None:
    _write(sys.stderr, f"{kind}: {printable(message)}\n")


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("starting") as status:
        yield lambda text: status.update(Text(printable(text)))


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        # `bnfold ... | head` must not change the exit code, at this flush or at the interpreter's last one.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
