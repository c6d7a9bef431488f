"""Runs verification in a child process, because onnxruntime crashes on some valid models."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bnfold.errors import InputError
from bnfold.results import BenchResult, VerifyResult
from bnfold.settings import Settings

Progress = Callable[[str], None]


class _CrashError(Exception):
    def __init__(self, message: str, in_runtime: bool) -> None:
        super().__init__(message)
        self.in_runtime = in_runtime


class Runner:
    """A child process that lives as long as this context, and at most as long as this process."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def start(self) -> "subprocess.Popen[bytes]":
        """Call this early: the child then imports onnxruntime while the parent does other work."""
        if self._child is None:
            self._child = subprocess.Popen(
                # -P keeps the current folder, where models lie, from supplying modules.
                [sys.executable, "-P", "-m", "bnfold.runtime.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
            )
        return self._child

    def verify(self, original: Path, fused: Path, settings: Settings) -> VerifyResult:
        result: VerifyResult
        try:
            result = self._call("verify", original, fused, settings, True)
        except _CrashError as crash:
            result = VerifyResult("unverified", f"{crash}; try smaller inputs with --shape, or fuse with --no-verify")
            if crash.in_runtime:  # the reference evaluator may manage
                with suppress(_CrashError):
                    second = self._call("verify", original, fused, settings, False)
                    result = replace(second, warnings=(str(crash), *second.warnings))
        return result

    def bench(self, original: Path, fused: Path, settings: Settings) -> BenchResult:
        result: BenchResult
        try:
            result = self._call("bench", original, fused, settings)
        except _CrashError as crash:
            result = BenchResult("unverified", f"{crash}; try other inputs with --inputs or --shape")
        return result

    def _call(self, task: str, *arguments: object) -> Any:
        child = self.start()
        assert child.stdin and child.stdout
        with suppress(OSError):  # a child that has already ended may still have said why
            pickle.dump((task, arguments), child.stdin)
            child.stdin.flush()
        try:
            while (message := pickle.load(child.stdout))[0] == "progress":
                self._progress(message[1])
        except (EOFError, pickle.UnpicklingError):
            code = child.wait()
            self._stop()
            cause = {-each.value: each.name for each in signal.Signals}.get(code, f"exit code {code}")
            # A kill is the system's answer to a lack of memory, and no fault of the runtime's.
            raise _CrashError(f"onnxruntime crashed ({cause})", in_runtime=cause != "SIGKILL") from None
        kind, content = message
        if kind == "refused":
            raise InputError(content)
        if kind == "failed":
            self._stop()
            raise _CrashError(content, in_runtime=False)
        return content

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()
            with suppress(OSError), child:  # closes the pipes, and waits
                pass


def _import_path() -> list[str]:
    """Where this process finds its packages, less the current folder unless bnfold itself is there."""
    home, here = str(Path(__file__).parents[2]), os.getcwd()
    return [*(entry for entry in sys.path if entry and entry != here), home]
