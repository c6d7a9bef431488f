"""Sets up the process for the command line."""

import gc
import io
import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    # A model's index is needed until the end, so collecting old objects only costs time.
    gc.set_threshold(10_000, 1 << 20)
    # NumPy's BLAS threads would only spin, and take the processor from onnxruntime's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Being told to stop gets the same clean-up as Ctrl-C.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from bnfold.cli.app import run
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    code = run(sys.argv[1:])
    gc.freeze()  # skip the interpreter's last collection
    sys.exit(code)


if __name__ == "__main__":
    main()
