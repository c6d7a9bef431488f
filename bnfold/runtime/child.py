"""The other end of `process.Child`: it answers pickled requests, and ends when its parent does."""

import os
import pickle
import signal
import sys
import threading
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from bnfold.errors import InputError


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    # Libraries may print or read, so the pipes move away from the standard descriptors.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    def reply(kind: str, content: object) -> None:
        pickle.dump((kind, content), replies)
        replies.flush()

    try:
        module = import_module(sys.argv[1])
    except ImportError as error:
        reply("failed", f"the models can't be run ({error}), so install onnxruntime")
        return
    pending: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                pending.put(pickle.load(requests))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        function, arguments = pending.get()
        try:
            reply("done", getattr(module, function)(lambda text: reply("progress", text), *arguments))
        except InputError as error:
            reply("refused", str(error))
        except MemoryError:
            reply("failed", "running the models needs too much memory")
        except Exception as error:  # the parent reports it, and never as a pass
            reply("failed", f"running the models stopped with {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
