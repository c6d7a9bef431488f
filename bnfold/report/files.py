"""Writes the files that --report names."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from bnfold.errors import BnfoldError, OutputError, UsageError
from bnfold.report.runs import Run

# Each module has a `render(page)`, and is imported only when it is asked for.
_WRITERS = {".md": "bnfold.report.markdown", ".html": "bnfold.report.html.page"}


def check_reports(paths: Iterable[Path]) -> None:
    """Refuse a report that can't be written, before the work starts."""
    for path in paths:
        if path.suffix.lower() not in _WRITERS:
            raise UsageError(f"--report {path} has no known form; end its name in .md or .html")
        if not os.path.isdir(path.parent) or os.path.isdir(path):
            raise UsageError(f"--report {path} is a folder, or lies in one that does not exist; name another file")
        try:
            import_module(_WRITERS[path.suffix.lower()])
        except ImportError as error:
            hint = "install bnfold with its extra, as in pip install '.[report]', or ask for a .md report"
            raise UsageError(f"--report {path} needs Jinja2 and Matplotlib ({error}); {hint}") from None


def write_reports(paths: Iterable[Path], command: str, runs: Sequence[Run], notes: Sequence[str] = ()) -> None:
    for path in paths:
        from bnfold.report.contents import page_of

        content = import_module(_WRITERS[path.suffix.lower()]).render(page_of(command, runs, notes))
        try:
            path.write_text(content, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise OutputError(f"cannot write the report {path}: {error.strerror}; choose another --report") from None


def write_failure(paths: Iterable[Path], command: str, run: Run) -> None:
    """Write to each report that can be written, and ignore errors, so that the first failure is the one shown."""
    for path in paths:
        with suppress(BnfoldError):
            check_reports([path])
            write_reports([path], command, [run])
