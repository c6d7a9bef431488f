"""Sets up the process for the command line."""

import gc
import io
import os
import signal
import sys
from contextlib import ExitStack, suppress
from typing import NoReturn

from bnfold.cli import signals

_PRELOADS = {
    "fuse": "bnfold.verification.steps",
    "verify": "bnfold.verification.steps",
    "compare": "bnfold.comparison.steps",
    "quantize": "bnfold.quantization.steps",
}
_RUNS_NOTHING = {"--no-verify", "--help", "-h"}


def _run(arguments: list[str]) -> int:
    with ExitStack() as stack:
        # The child imports onnxruntime while this process imports the rest. Its pipes must not become a closed stdout.
        preload = _PRELOADS.get(arguments[0]) if arguments else None
        if preload and _RUNS_NOTHING.isdisjoint(arguments) and None not in (sys.stdin, sys.stdout, sys.stderr):
            from bnfold.runtime.process import Child, reusing_children

            stack.enter_context(reusing_children())
            with suppress(OSError), Child(lambda *_: None, preload) as child:
                child.start()
        from bnfold.cli.app import run

        return run(arguments)


def main() -> NoReturn:
    try:
        signals.install()
        # Modules and a model's index are needed until the end, so collecting old objects only costs time.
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
    # Every file is closed by now, and the interpreter's own shutdown would be a tenth of a short run.
    os._exit(128 + signal.SIGINT if signals.is_received() else code)


if __name__ == "__main__":
    main()
