"""The child process of `runner`: it answers pickled requests, and ends when its parent does."""

import os
import pickle
import signal
import threading
from collections.abc import Callable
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
        from bnfold.check.verify import verify_files
        from bnfold.measure.bench import bench_files
    except ImportError as error:
        reply("failed", f"verification can't start ({error}), so install onnxruntime")
        return
    tasks: dict[str, Callable[..., object]] = {"verify": verify_files, "bench": bench_files}
    pending: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                pending.put(pickle.load(requests))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        task, arguments = pending.get()
        try:
            reply("done", tasks[task](lambda text: reply("progress", text), *arguments))
        except InputError as error:
            reply("refused", str(error))
        except Exception as error:  # the parent reports it, and never as a pass
            reply("failed", f"verification stopped with {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
