"""Shows a run's progress on stderr: as a bar on a terminal, and otherwise as one line for each step."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bnfold.cli import terminal
from bnfold.options import Progress
from bnfold.wording import printable

# Without a terminal, a run that is shorter than this prints no progress.
_SILENT_SECONDS = 5.0
# A step is printed again at this interval, so that a CI service doesn't think that the job is stuck.
_REPEAT_SECONDS = 60.0


class _Current:
    # The activity that the running job last reported. It stays set after an interrupt, for the message.
    activity = ""


def interrupted() -> str:
    """The message for an interrupted run, which names the step that it was in."""
    return f"interrupted while {_step_of(_Current.activity)}" if _Current.activity else "interrupted"


@contextmanager
def shown(among: tuple[int, int] | None = None) -> Iterator[Progress]:
    """Yields a progress callback that draws on stderr. For several models, `among` is (finished, total)."""
    done, total = among or (0, 1)
    prefix = f"model {done + 1} of {total}, " if among else ""
    with _bar(prefix, done, total) if sys.stderr.isatty() else _log(prefix) as show:

        def report(activity: str, share_done: float = 0) -> None:
            _Current.activity = activity
            show(activity, share_done)

        _Current.activity = ""
        yield report
    _Current.activity = ""


def _step_of(activity: str) -> str:
    """Returns the step's name from a progress message, which has the form `step` or `step: details`."""
    return activity.partition(":")[0]


@contextmanager
def _bar(prefix: str, done: int, total: int) -> Iterator[Progress]:
    from rich import progress as bars
    from rich.console import Console

    columns = bars.SpinnerColumn(), bars.BarColumn(20), bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=total, completed=done)

        def show(activity: str, share_done: float = 0) -> None:
            # A full bar would stop the spinner.
            bar.update(task, description=prefix + printable(activity), completed=done + min(share_done, 0.99))

        yield show


@contextmanager
def _log(prefix: str) -> Iterator[Progress]:
    """Yields a callback that prints a line for each new step, once the run has lasted a few seconds."""
    start = time.monotonic()
    has_ended = threading.Event()
    lock = threading.Lock()
    printed_step = ""

    def print_line() -> None:
        nonlocal printed_step
        printed_step = _step_of(activity := _Current.activity or "starting")
        terminal.tell("progress", f"[{time.monotonic() - start:.0f} s] {prefix}{activity}")

    def repeat() -> None:
        while not has_ended.wait(_REPEAT_SECONDS if printed_step else _SILENT_SECONDS):
            with lock:
                print_line()

    def show(activity: str, share_done: float = 0) -> None:
        with lock:
            if printed_step not in ("", _step_of(activity)):
                print_line()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield show
    finally:
        has_ended.set()
        thread.join()
