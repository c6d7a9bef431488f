"""The main loop of the process that `process.Child` starts. It runs the calls that it is sent."""

import gc
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from bnfold.errors import BnfoldError, InternalError
from bnfold.runtime.process import CrashError, Reply

_ASK: ContextVar[Callable[[object], Any]] = ContextVar("ask the parent")


def ask_parent(question: object) -> Any:
    """Sends a question to the parent process, and waits for the answer.

    Only a function that was called through `Child.call_and_answer` may ask, and only from the thread that runs it.
    """
    return _ASK.get()(question)


def main() -> None:
    """Serves the parent's calls, which come pickled on stdin, until the parent closes that pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    # Libraries may use stdin and stdout, so the pipes move to other descriptors.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    def reply(kind: Reply, content: object) -> None:
        replies.write(pickle.dumps((kind, content)))
        replies.flush()

    gc.disable()  # imports leave no garbage
    with suppress(Exception):  # if this fails, the first call imports the module again and reports the error
        import_module(sys.argv[1])
        import_module("bnfold.runtime.sessions").warm_up()
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()
    pending: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                pending.put(pickle.load(requests))
        finally:
            os._exit(0)

    def ask(question: object) -> Any:
        reply("asked", question)
        return pending.get()

    _ASK.set(ask)
    threading.Thread(target=listen, daemon=True).start()
    while True:
        function, arguments, keywords = pending.get()
        try:
            reply("returned", function(lambda *step: reply("progress", step), *arguments, **keywords))
        except Exception as error:
            reply("raised", _for_the_parent(error))
        gc.collect()  # frees the sessions, and the files that they map, before the next model


def _for_the_parent(error: Exception) -> Exception:
    """Converts an exception to one that the parent can show as a one-line message."""
    if isinstance(error, BnfoldError):
        return error
    if isinstance(error, MemoryError):
        return CrashError("running the models needs too much memory")
    if isinstance(error, ImportError) and (error.name or "").startswith("onnxruntime"):
        return CrashError(f"onnxruntime can't be imported ({error}), so install it")
    internal = InternalError.of(error)
    internal.add_note(f"In the child process:\n{traceback.format_exc()}")
    return internal
