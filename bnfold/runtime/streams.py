"""Redirects this process's standard output while a user's code runs."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress

_STDOUT, _STDERR = 1, 2


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Sends to stderr what Python, C code and subprocesses write to stdout."""
    _flush_stdout()
    with ExitStack() as stack:
        with suppress(OSError):  # a program without a console has no such descriptors
            saved = os.dup(_STDOUT)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, _STDOUT)
            os.dup2(_STDERR, _STDOUT)
        stack.callback(_flush_stdout)
        with redirect_stdout(sys.stderr):
            yield


def _flush_stdout() -> None:
    """Flushes Python's and C's stdout buffers, so that their text is written before the descriptor is redirected."""
    if sys.__stdout__ and not sys.__stdout__.closed:
        sys.__stdout__.flush()
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
