"""Sets up the process for the command line."""

import gc
import io
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    # A model's index lives to the end, so searching old objects for cycles is time lost.
    gc.set_threshold(10_000, 1 << 20)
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
    gc.freeze()  # or the interpreter searches once more as it exits
    sys.exit(code)


if __name__ == "__main__":
    main()
