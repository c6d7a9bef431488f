"""Writes the files that --report names. Each is complete or unchanged, and one that fails doesn't stop the others."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from bnfold.errors import BnfoldError, UsageError, explained, wants_traceback
from bnfold.paths import same_file
from bnfold.report.runs import Invocation, Run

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
            raise UsageError(f"--report {path} needs Jinja2 and pygal ({error}); {hint}") from None


def write_reports(
    paths: Iterable[Path], invocation: Invocation, runs: Sequence[Run], notes: Sequence[str] = (), several: bool = False
) -> list[str]:
    """Returns a message for each report that could not be written."""
    failures = []
    for path in paths:
        from bnfold.report.pages import page_of

        try:
            _write(path, import_module(_WRITERS[path.suffix.lower()]).render(page_of(invocation, runs, notes, several)))
        except OSError as error:
            failures.append(f"cannot write the report {path}: {error.strerror}; choose another --report")
        except Exception as error:
            if wants_traceback(error):
                raise
            failures.append(f"cannot write the report {path}: {explained(error)}")
    return failures


def write_failure(paths: Iterable[Path], invocation: Invocation, run: Run, named: Sequence[Path]) -> None:
    """Ignores errors, so that the first failure is the one shown. `named` are the other paths that the user gave.

    The failure may have come before the reports were checked, so a path that could be another file is left alone.
    """
    for path in paths:
        with suppress(BnfoldError, OSError):
            check_reports([path])
            is_linked = os.path.isfile(path) and (
                path.resolve().suffix.lower() not in _WRITERS or path.stat().st_nlink > 1
            )
            if not is_linked and not any(same_file(path, each) for each in named):
                write_reports([path], invocation, [run])


def _write(path: Path, pieces: Iterable[str]) -> None:
    target = Path(os.path.realpath(path))
    # A pipe or a device can't be replaced.
    in_place = os.path.exists(path) and not os.path.isfile(path)
    temporary = path if in_place else target.with_name(f".bnfold-{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(pieces)
        if not in_place:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
    finally:
        if not in_place:
            with suppress(OSError):
                temporary.unlink()
