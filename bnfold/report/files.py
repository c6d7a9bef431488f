"""Writes the files that --report names. Each is replaced atomically, and one that fails doesn't stop the others."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from bnfold.errors import EXIT_CODES, BnfoldError, OutputError, UsageError, explained, wants_traceback
from bnfold.paths import check_writable, create, keep_mode, same_file, shared_mode, temporary_beside
from bnfold.report.contents import Page
from bnfold.report.runs import Invocation, Run
from bnfold.wording import command_line

# Each module has a `render(page)`, and is imported only when it is asked for.
_WRITERS = {".md": "bnfold.report.markdown", ".html": "bnfold.report.html.page"}


# Matches the start of a Markdown or HTML report from any release of bnfold. Only such a file may be overwritten.
_STATUS = rf"bnfold( \w+)?: ({'|'.join(EXIT_CODES)})"
_OUR_START = re.compile(rf"## {_STATUS}\r?\n|<!DOCTYPE html>.*<title>{_STATUS}</title>".encode(), re.DOTALL)


def check_reports(paths: Iterable[Path]) -> None:
    """Raises, before the work starts, if a report can't be written or would replace one of the user's files."""
    for path in paths:
        if _is_job_summary(path):
            continue
        if path.suffix.lower() not in _WRITERS:
            raise UsageError(f"--report {path} has an unknown format; end its name in .md or .html")
        if os.path.isfile(path) and not _is_ours_or_empty(path):
            raise UsageError(f"--report {path} exists, and is not a bnfold report; name another file, or delete it")
        if not os.path.isdir(path.parent) or os.path.isdir(path):
            raise UsageError(f"--report {path} is a folder, or lies in one that does not exist; name another file")
        try:
            if not _is_pipe_or_device(path):
                check_writable(Path(os.path.realpath(path)))
        except OSError as error:
            raise OutputError(_cannot_write(path, error)) from None
        try:
            import_module(_WRITERS[path.suffix.lower()])
        except ImportError as error:
            install = command_line(["pip", "install", ".[report]"])
            hint = f"install bnfold with its extra, as in {install}, or ask for a .md report"
            raise UsageError(f"--report {path} needs Jinja2 ({error}); {hint}") from None


def write_reports(
    paths: Iterable[Path], invocation: Invocation, runs: Sequence[Run], notes: Sequence[str] = (), several: bool = False
) -> list[str]:
    """Writes a report to each path, and returns an error message for each that could not be written."""
    failures = []
    for path in paths:
        from bnfold.report.pages import page_of

        try:
            page = page_of(invocation, runs, notes, several)
            if _is_job_summary(path):
                _append_to_job_summary(path, page)
            else:
                mode = shared_mode(model for run in runs for model in run.models)
                _write(path, import_module(_WRITERS[path.suffix.lower()]).render(page), mode)
        except OSError as error:
            failures.append(_cannot_write(path, error))
        except Exception as error:
            if wants_traceback(error):
                raise
            failures.append(f"cannot write the report {path}: {explained(error)}")
    return failures


def write_failure(paths: Iterable[Path], invocation: Invocation, run: Run, named: Sequence[Path]) -> None:
    """Writes the reports for a run that failed. Errors are ignored, so that the first failure is the one shown.

    The paths may not have been checked yet. So a path is skipped if `check_reports` refuses it, or if it is among
    `named`, the other paths that the user gave.
    """
    for path in paths:
        with suppress(BnfoldError, OSError):
            check_reports([path])
            if not any(same_file(path, other) for other in named):
                write_reports([path], invocation, [run])


def _cannot_write(path: Path, error: OSError) -> str:
    return f"cannot write the report {path}: {error.strerror}; choose another --report"


def _is_pipe_or_device(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _is_job_summary(path: Path) -> bool:
    """Whether a path is GitHub Actions' job summary, which has no suffix and must be appended to."""
    return same_file(path, Path(os.environ.get("GITHUB_STEP_SUMMARY", ""))) and not os.path.isdir(path)


def _append_to_job_summary(path: Path, page: Page) -> None:
    from bnfold.report import markdown

    with open(path, "a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(["\n" * bool(file.tell()), *markdown.render(page, bytes_used=file.tell())])


def _is_ours_or_empty(path: Path) -> bool:
    """Whether a file may be overwritten: it is an earlier report, or it is blank."""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(1024).lstrip()
        return bool(_OUR_START.match(start)) or not (start or file.read(1))
    return False


def _write(path: Path, pieces: Iterable[str], mode: int) -> None:
    """Writes a file atomically, by renaming a temporary one. A pipe or a device is written directly."""
    target = Path(os.path.realpath(path))
    in_place = _is_pipe_or_device(path)
    temporary = path if in_place else temporary_beside(target)
    try:
        if not in_place:
            create(temporary, mode)
        with open(temporary, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(pieces)
        if not in_place:
            with suppress(FileNotFoundError):
                keep_mode(target, temporary, mode)
            os.replace(temporary, target)
    finally:
        if not in_place:
            with suppress(OSError):
                temporary.unlink()
