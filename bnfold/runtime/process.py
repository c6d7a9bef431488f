"""Calls functions in a child process, because onnxruntime crashes on some valid models."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, cast

from bnfold.runtime.limits import STUCK

if TYPE_CHECKING:  # the child is started before the slower imports
    from bnfold.options import Progress

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
Reply = Literal["progress", "asked", "returned", "raised"]

_DEFAULT_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # onnxruntime would otherwise keep a device id and a database of events in the home folder, and send them.
    "ORT_DISABLE_TELEMETRY": "1",
    # By default, glibc maps and zeroes fresh memory for each small tensor. Its thresholds then adapt, and it holds on
    # to the memory of large ones. Fixed thresholds avoid both.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 22),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 25),
    # With huge pages, new memory takes far fewer page faults.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# The child's start-up script. It imports bnfold from where this process found it, without adding that folder to the
# import path.
_START = """
import importlib.machinery, importlib.util, sys
spec = importlib.machinery.PathFinder.find_spec("bnfold", [sys.argv.pop(1)])
sys.modules["bnfold"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["bnfold"])
importlib.import_module("bnfold.runtime.child").main()
"""
# Within `reusing_children`, the idle processes that the next Child can take over.
_SPARES: ContextVar["list[subprocess.Popen[bytes]] | None"] = ContextVar("spare processes", default=None)


class CrashError(Exception):
    """The child process ended without a result.

    `in_runtime` is true if onnxruntime crashed, and false if memory or time ran out.
    """

    def __init__(self, message: str, in_runtime: bool = False) -> None:
        super().__init__(message)
        self.in_runtime = in_runtime


class Child(AbstractContextManager["Child"]):
    """A child process, which lives as long as this context. It imports `preload` while it waits for a call."""

    def __init__(self, progress: "Progress", preload: str = "bnfold") -> None:
        self._preload = preload
        self._progress = progress
        self._process: subprocess.Popen[bytes] | None = None
        self._meanwhile: list[Callable[[], object]] = []

    def __exit__(self, *_: object) -> None:
        process, self._process = self._process, None
        spares = _SPARES.get()
        if process and spares is not None:
            spares.append(process)
        elif process:
            _end(process)

    def start(self) -> "subprocess.Popen[bytes]":
        """Starts the process, if it isn't running. Call this early, so that its imports overlap with other work."""
        if self._process is None and (spares := _SPARES.get()):
            self._process = spares.pop()
        if self._process is None:
            self._process = subprocess.Popen(
                # -P keeps the current folder off the import path, since it may hold untrusted files beside the models.
                [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2]), self._preload],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=_DEFAULT_ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
            )
        return self._process

    def during_next_call(self, work: Callable[[], object]) -> None:
        """Schedules `work` to run in this process while the child works on the next call."""
        self._meanwhile.append(work)

    def call(
        self,
        function: "Callable[Concatenate[Progress, _Arguments], _Result]",
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Calls a module-level function in the child. After an error, the next call gets a new process."""
        return self.call_and_answer(None, function, *arguments, **keywords)

    def call_and_answer(
        self,
        answer: Callable[[Any], object] | None,
        function: "Callable[Concatenate[Progress, _Arguments], _Result]",
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Like `call`, but the function may use `child.ask_parent`, which then returns `answer(question)`."""
        # The process is put back only if the call returns, so that one in an unknown state is never reused.
        process, self._process = self.start(), None
        try:
            _send(process, (function, arguments, keywords))
            while self._meanwhile:
                self._meanwhile.pop(0)()
            while True:
                kind, content = _receive(process)
                if kind == "progress":
                    self._progress(*content)
                elif kind == "asked":
                    assert answer
                    _send(process, answer(content))
                elif kind == "raised":
                    raise content
                else:
                    self._process = process
                    return cast(_Result, content)
        except BaseException:
            _end(process)
            raise


@contextmanager
def reusing_children() -> Iterator[None]:
    """Within this context, each Child takes over the process of the one before it, to save the start-up time."""
    if _SPARES.get() is not None:
        yield
        return
    spares: list[subprocess.Popen[bytes]] = []
    token = _SPARES.set(spares)
    try:
        yield
    finally:
        _SPARES.reset(token)
        for process in spares:
            _end(process)


def _send(process: "subprocess.Popen[bytes]", message: object) -> None:
    assert process.stdin
    with suppress(OSError):  # a child that has already ended may still have said why
        pickle.dump(message, process.stdin)
        process.stdin.flush()


def _receive(process: "subprocess.Popen[bytes]") -> tuple[Reply, Any]:
    assert process.stdout
    try:
        return cast(tuple[Reply, Any], pickle.load(process.stdout))
    except (EOFError, pickle.UnpicklingError):
        return "raised", _crash(process.wait())


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # closes the pipes, and waits
        pass


def _crash(code: int) -> CrashError:
    if code == STUCK:
        return CrashError("a Loop did not end within the time limit")
    cause = {-known.value: known.name for known in signal.Signals}.get(code, f"exit code {code}")
    # SIGKILL means that the system ran out of memory, which is not onnxruntime's fault.
    return CrashError(f"onnxruntime crashed ({cause})", in_runtime=cause != "SIGKILL")


def _import_path() -> list[str]:
    """Returns this process's import path, without the current folder."""
    return [entry for entry in sys.path if isinstance(entry, str) and entry not in ("", os.getcwd())]
