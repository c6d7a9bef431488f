"""Runs a command that makes one model from each that it is given, and goes on after one that fails."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bnfold.cli import signals, terminal
from bnfold.cli.session import Session
from bnfold.errors import BnfoldError, InputError, OutputError, UsageError, wants_traceback
from bnfold.fusion import job as fusion
from bnfold.options import Progress
from bnfold.paths import (
    Found,
    default_output,
    is_earlier_output,
    models_among,
    same_file,
)
from bnfold.report.document import fields_of, schema_of
from bnfold.report.runs import Result, Run, worst
from bnfold.runtime.process import reusing_children
from bnfold.wording import TO_ACCEPT_LESS, Line, counted, listed


class Conversion(NamedTuple):
    suffix: str
    job: Callable[[Path, Path, bool, Progress], Result]
    # For the terminal, of the job's result.
    lines: Callable[[Any], Iterable[Line]]
    # The flag that names nodes, and its patterns.
    patterns: tuple[str, Sequence[str]]
    writes: bool = True


def convert(session: Session, command: Conversion, models: list[Path], output: Path | None, recursive: bool) -> int:
    if len(models) > 1 or os.path.isdir(models[0]):
        return _convert_several(session, command, models, output, recursive)
    output = output or default_output(models[0], command.suffix)
    session.check(models, {models[0]: output} if command.writes else {})
    run = _convert_one(command, models[0], output, None)
    if run.result is None:
        raise BnfoldError(run.message)
    session.add(run, command.lines(run.result))
    return session.finish(document_of(run))


@reusing_children()
def _convert_several(
    session: Session, command: Conversion, paths: list[Path], folder: Path | None, recursive: bool
) -> int:
    if folder and not os.path.isdir(folder) and (os.path.lexists(folder) or folder.suffix.lower() == ".onnx"):
        raise UsageError(f"there are several models, and -o {folder} is not a folder; name a folder")
    found = models_among(paths, recursive)
    skipped = [model for model in found.models if is_earlier_output(model, command.suffix)]
    outputs = {
        model: default_output(model, command.suffix)
        for model in found.models
        if not is_earlier_output(model, command.suffix)
    }
    if not outputs:
        subject = f"{paths[0]} is a folder with" if len(paths) == 1 else f"{listed(map(str, paths))} hold"
        cause = f"{subject} no .onnx file{' besides earlier outputs' if skipped else ''}"
        raise InputError(f"{cause}; {folder_hint(found, 'name a model')}")
    if folder:
        outputs = {model: folder / found.models[model] / path.name for model, path in outputs.items()}
    session.check(list(outputs), outputs if command.writes else {})
    fusion.require_matches_in_any(*command.patterns, outputs)
    session.note_left_out(found.left_out)
    notes = [f"{counted(len(skipped), 'earlier output')} skipped"] if skipped else []
    session.notes += notes
    with session.several([[model] for model in outputs]):
        for number, (model, output) in enumerate(outputs.items()):
            if any(same_file(output, earlier.output) for earlier in session.runs if earlier.output):
                run = Run.of([model], OutputError(f"{output} is already another model's output; rename one of the two"))
            else:
                run = _convert_one(command, model, output, (number, len(outputs)))
            lines = () if run.result is None else command.lines(run.result)
            session.add(run, [Line("File", str(model)), *lines, Line("", "")], f"{model}: ")
    from bnfold.report.overview import overview_lines, tally

    runs = session.runs
    documents = [{"schema": schema_of(session.command)} | document_of(run) for run in runs]
    document = {"status": worst(runs).status, "message": tally(runs), "models": documents, "skipped": skipped}
    overview = [*overview_lines(session.command, runs), Line("", "; ".join([tally(runs), *notes]))]
    return session.finish(document | {"left_out": found.left_out}, overview)


def _convert_one(command: Conversion, model: Path, output: Path, among: tuple[int, int] | None) -> Run:
    try:
        with terminal.progress(among) as progress:
            return Run.of([model], command.job(model, output, among is not None, progress))
    except Exception as error:
        run = Run.of([model], unless_fatal(error, among is not None or isinstance(error, BnfoldError)))
    cause, *cure = str(run.message).partition(TO_ACCEPT_LESS)
    return replace(run, message="".join([cause, _earlier_output(model, output), *cure])) if command.writes else run


def folder_hint(found: Found, otherwise: str) -> str:
    return "its subfolders hold models, so add --recursive" if found.left_out else otherwise


def unless_fatal(error: Exception, goes_on: bool) -> Exception:
    """A bad file stops only its own model. A bad flag stops the command."""
    if signals.is_received():
        raise KeyboardInterrupt
    if not goes_on or wants_traceback(error) or isinstance(error, UsageError):
        raise error
    return error


def document_of(run: Run) -> dict[str, Any]:
    paths = dict(zip(("original", "fused"), run.models, strict=False))
    return (
        paths
        | {"status": run.status}
        | ({} if run.result is None else fields_of(run.result))
        | {"message": run.message}
    )


def _earlier_output(model: Path, output: Path) -> str:
    if not os.path.isfile(output):
        return ""
    is_input = same_file(model, output)
    return f" ({output} is unchanged)" if is_input else f" (nothing was written: {output} is from an earlier run)"
