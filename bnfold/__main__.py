"""Sets up the process for the command line."""

import gc
import io
import os
import signal
import sys
from typing import NoReturn

from bnfold.cli import signals


def main() -> NoReturn:
    try:
        signals.install()
        # A model's index is needed until the end, so collecting old objects only costs time.
        gc.set_threshold(10_000, 1 << 20)
        # NumPy's BLAS threads would only spin, and take the processor from onnxruntime's.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        from bnfold.cli.app import run

        code = run(sys.argv[1:])
    except BaseException:
        signals.stop_interrupting()
        if not signals.is_received():
            raise
    signals.ignore()
    gc.freeze()  # skip the interpreter's last collection
    sys.exit(128 + signal.SIGINT if signals.is_received() else code)


if __name__ == "__main__":
    main()
