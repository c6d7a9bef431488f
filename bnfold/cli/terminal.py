"""Writes results to stdout and everything else to stderr, with colour only on a terminal."""

import errno
import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TextIO

from bnfold.cli.document import as_json, schema_of
from bnfold.wording import printable

if TYPE_CHECKING:
    from bnfold.report.contents import Fact


class StdoutError(Exception):
    """The results can't be written."""

    @classmethod
    def of(cls, error: OSError) -> "StdoutError":
        return cls(f"cannot write to stdout: {error.strerror}; send it somewhere else")


def reopen_closed_streams() -> bool:
    """Opens the null device for each closed standard stream, and returns whether stdout was open.

    Otherwise the next file to be opened would get that stream's descriptor.
    """
    was_open = sys.stdout is not None
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w" if descriptor else "r", errors="backslashreplace"))  # noqa: SIM115
    return was_open


def show(facts: "Iterable[Fact]", verbose: bool) -> None:
    """Prints headings and their lines to stdout, in colour if it is a terminal."""
    from bnfold.report import text  # --help starts sooner without it

    if sys.stdout.isatty():
        from rich.console import Console

        Console().print(text.coloured(facts, verbose))
    else:
        show_text(text.plain(facts, verbose))


def show_json(command: str, /, **fields: Any) -> None:
    show_text(json.dumps({"schema": schema_of(command), **as_json(fields)}, indent=2, allow_nan=False) + "\n")


def show_text(text: str) -> None:
    """Writes to stdout. Raises StdoutError if that fails, unless a reader has merely closed the pipe."""
    try:
        _write(sys.stdout, text)
    except OSError as error:
        # `bnfold ... | head` must not change the exit code. On Windows, a closed pipe gives EINVAL.
        if not isinstance(error, BrokenPipeError) and error.errno != errno.EINVAL:
            raise StdoutError.of(error) from None


def tell(kind: str, message: str) -> None:
    """Prints one line to stderr, such as `error: ...` or `warning: ...`."""
    with suppress(OSError):  # a closed stderr must not change the exit code
        _write(sys.stderr, f"{kind}: {printable(message)}\n")


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # The text is still in the buffer, and flushing it at exit would fail again. So the stream is redirected to the
        # null device.
        with suppress(OSError):  # a stream without a descriptor
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
