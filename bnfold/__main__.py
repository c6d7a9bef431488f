"""The entry point of the command line: sets up the process, runs the command, and exits."""

import gc
import io
import os
import signal
import sys
from contextlib import ExitStack, suppress
from typing import NoReturn

from bnfold.cli import signals

# The module that each command's child process imports while it waits for its first call.
_PRELOADS = {
    "fuse": "bnfold.verification.steps",
    "verify": "bnfold.verification.steps",
    "compare": "bnfold.comparison.steps",
    "quantize": "bnfold.quantization.steps",
}
# With one of these flags, no model runs, so no child process is needed.
_RUNS_NOTHING = {"--no-verify", "--help", "-h"}


def _run(arguments: list[str]) -> int:
    """Starts the child process early, if the command will need one, and runs the command."""
    with ExitStack() as stack:
        # The child imports onnxruntime while this process imports the rest. If a standard stream is closed, the child
        # starts later, since one of its pipes would get that stream's descriptor.
        preload = _PRELOADS.get(arguments[0]) if arguments else None
        if preload and _RUNS_NOTHING.isdisjoint(arguments) and None not in (sys.stdin, sys.stdout, sys.stderr):
            from bnfold.runtime.process import Child, reusing_children

            stack.enter_context(reusing_children())
            with suppress(OSError), Child(lambda *_: None, preload) as child:
                child.start()
        from bnfold.cli.app import run

        return run(arguments)


def main() -> NoReturn:
    """Runs the command line in `sys.argv`, and exits with its code, or with 130 after a signal."""
    try:
        signals.install()
        # Modules and the index of a model's graph live until the end, so garbage collection would mostly waste time.
        gc.set_threshold(100_000, 1 << 20)
        # NumPy's BLAS threads would only spin, and take the processor from onnxruntime's.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        code = _run(sys.argv[1:])
    except BaseException:
        signals.stop_interrupting()
        if not signals.is_received():
            raise
    signals.ignore()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    # Every file is closed by now, so skip the interpreter's shutdown, which would take a tenth of a short run.
    os._exit(128 + signal.SIGINT if signals.is_received() else code)


if __name__ == "__main__":
    main()
