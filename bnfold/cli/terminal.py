"""Writes results to stdout and everything else to stderr, with colour only on a terminal."""

import errno
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from bnfold.options import Progress
from bnfold.report.document import as_json, schema_of
from bnfold.wording import Line, printable

_HEADING_WIDTH = 12


class StdoutError(Exception):
    """The results can't be written."""

    @classmethod
    def of(cls, error: OSError) -> "StdoutError":
        return cls(f"cannot write to stdout: {error.strerror}; send it somewhere else")


def reopen_closed_streams() -> bool:
    """Returns whether stdout was open. Otherwise the next file opened would get a closed stream's descriptor."""
    was_open = sys.stdout is not None
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w" if descriptor else "r", errors="backslashreplace"))  # noqa: SIM115
    return was_open


def show(lines: Iterable[Line]) -> None:
    if not sys.stdout.isatty():
        show_text(
            "".join(f"{line.heading:{_HEADING_WIDTH}}{printable(line.text)}".rstrip(" ") + "\n" for line in lines)
        )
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


def show_json(command: str, /, **fields: Any) -> None:
    show_text(json.dumps({"schema": schema_of(command), **as_json(fields)}, indent=2, allow_nan=False) + "\n")


def show_text(text: str) -> None:
    try:
        _write(sys.stdout, text)
    except OSError as error:
        # `bnfold ... | head` must not change the exit code. On Windows, a closed pipe gives EINVAL.
        if not isinstance(error, BrokenPipeError) and error.errno != errno.EINVAL:
            raise StdoutError.of(error) from None


def tell(kind: str, message: str) -> None:
    with suppress(OSError):  # a closed stderr must not change the exit code
        _write(sys.stderr, f"{kind}: {printable(message)}\n")


@contextmanager
def progress(among: tuple[int, int] | None = None) -> Iterator[Progress]:
    """`among` is how many models are done, and how many there are."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress as bars
    from rich.console import Console

    done, total = among or (0, 1)
    prefix = f"model {done + 1} of {total}, " if among else ""
    columns = bars.SpinnerColumn(), bars.BarColumn(20), bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=total, completed=done)

        def show_step(activity: str, share_done: float = 0) -> None:
            # A full bar would stop the spinner.
            bar.update(task, description=prefix + printable(activity), completed=done + min(share_done, 0.99))

        yield show_step


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # The text is still in the buffer, and the interpreter's last flush would fail on it too.
        with suppress(OSError):  # a stream without a descriptor
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
