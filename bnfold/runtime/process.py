"""Calls functions in a child process, because onnxruntime crashes on some valid models."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bnfold.errors import InputError
from bnfold.runtime.limits import STUCK

Progress = Callable[[str], None]


class CrashError(Exception):
    """The child gave no result. `in_runtime` tells a crash of onnxruntime from a lack of memory or time."""

    def __init__(self, message: str, in_runtime: bool) -> None:
        super().__init__(message)
        self.in_runtime = in_runtime


class Child:
    """A process that serves the functions of one module. It lives as long as this context, or this process."""

    def __init__(self, module: str, progress: Progress) -> None:
        self._module, self._progress = module, progress
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def start(self) -> "subprocess.Popen[bytes]":
        """Call this early: the child then imports onnxruntime while the parent does other work."""
        if self._process is None:
            self._process = subprocess.Popen(
                # -P keeps the current folder, where models lie, from supplying modules.
                [sys.executable, "-P", "-m", "bnfold.runtime.child", self._module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
            )
        return self._process

    def call(self, function: str, *arguments: object) -> Any:
        """The result of `function(progress, *arguments)`. After a CrashError, the next call gets a new process."""
        process = self.start()
        assert process.stdin and process.stdout
        with suppress(OSError):  # a child that has already ended may still have said why
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
        try:
            while (message := pickle.load(process.stdout))[0] == "progress":
                self._progress(message[1])
        except (EOFError, pickle.UnpicklingError):
            code = process.wait()
            self._stop()
            raise _crash(code) from None
        kind, content = message
        if kind == "refused":
            raise InputError(content)
        if kind == "failed":
            self._stop()
            raise CrashError(content, in_runtime=False)
        return content

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:  # closes the pipes, and waits
                pass


def _crash(code: int) -> CrashError:
    if code == STUCK:
        return CrashError("a Loop did not end within the time limit", in_runtime=False)
    cause = {-each.value: each.name for each in signal.Signals}.get(code, f"exit code {code}")
    # A kill is the system's answer to a lack of memory, and no fault of the runtime's.
    return CrashError(f"onnxruntime crashed ({cause})", in_runtime=cause != "SIGKILL")


def _import_path() -> list[str]:
    """Where this process finds its packages, less the current folder unless bnfold itself is there."""
    home, here = str(Path(__file__).parents[2]), os.getcwd()
    return [*(entry for entry in sys.path if entry and entry != here), home]
