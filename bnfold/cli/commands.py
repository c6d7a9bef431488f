"""What each command does once its flags are parsed: run the job, show the results, and return the exit code."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bnfold import jobs
from bnfold.cli import signals, terminal
from bnfold.cli.flags import Display
from bnfold.cli.session import Session
from bnfold.errors import EXIT_CODES, BnfoldError, InputError, OutputError, UsageError, wants_traceback
from bnfold.options import CompareOptions, FuseOptions, Progress, QuantizeOptions, RunOptions, VerifyOptions
from bnfold.paths import (
    FUSED_SUFFIX,
    INT8_SUFFIX,
    Found,
    default_output,
    expanded,
    is_earlier_output,
    models_among,
    pairs_among,
    same_file,
)
from bnfold.report.document import SCHEMA, as_json
from bnfold.report.lines import bench_lines, compare_lines, fuse_lines, overview_lines, quantize_lines, verify_lines
from bnfold.report.runs import Result, Run, worst
from bnfold.report.sentences import tally
from bnfold.results.fusion import FuseResult
from bnfold.results.quantization import QuantizeResult
from bnfold.results.verification import VerifyResult
from bnfold.runtime.process import reusing_children
from bnfold.wording import TO_ACCEPT_LESS, Line, counted, listed


@dataclass(frozen=True)
class _Conversion:
    """A command that makes one model from each model that it is given."""

    suffix: str
    job: Callable[[Path, Path, bool, Progress], Result]
    # The flag that names nodes, and its patterns.
    patterns: tuple[str, Sequence[str]]
    writes: bool = True


def fuse(models: list[Path], output: Path | None, options: FuseOptions, display: Display, recursive: bool) -> int:
    def job(model: Path, path: Path, is_one_of_several: bool, progress: Progress) -> Result:
        return jobs.fuse(model, path, replace(options, is_one_of_several=is_one_of_several), progress)

    session = Session("inspect" if options.dry_run else "fuse", options, display)
    command = _Conversion(FUSED_SUFFIX, job, ("--exclude", options.fold.exclude), not options.dry_run)
    return _convert(session, command, expanded(models), output, recursive)


def quantize(
    models: list[Path], output: Path | None, options: QuantizeOptions, display: Display, recursive: bool
) -> int:
    def job(model: Path, path: Path, is_one_of_several: bool, progress: Progress) -> Result:
        return jobs.quantize(model, path, replace(options, is_one_of_several=is_one_of_several), progress)

    session = Session("quantize", options, display)
    command = _Conversion(INT8_SUFFIX, job, ("--keep-float", options.keep_float))
    return _convert(session, command, expanded(models), output, recursive)


def _convert(session: Session, command: _Conversion, models: list[Path], output: Path | None, recursive: bool) -> int:
    if len(models) > 1 or os.path.isdir(models[0]):
        return _convert_several(session, command, models, output, recursive)
    output = output or default_output(models[0], command.suffix)
    session.check(models, {models[0]: output} if command.writes else {})
    run = _convert_one(command, models[0], output, None)
    if run.result is None:
        raise BnfoldError(run.message)
    session.add(run, _lines(session, command, run))
    return session.finish(_document(run))


@reusing_children()
def _convert_several(
    session: Session, command: _Conversion, paths: list[Path], folder: Path | None, recursive: bool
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
        raise InputError(
            f"{subject} no .onnx file{' besides earlier outputs' if skipped else ''}; {_hint(found, 'name a model')}"
        )
    if folder:
        outputs = {model: folder / found.models[model] / path.name for model, path in outputs.items()}
    session.check(list(outputs), outputs if command.writes else {})
    jobs.require_matches_in_any(*command.patterns, outputs)
    session.note_left_out(found.left_out)
    notes = [f"{counted(len(skipped), 'earlier output')} skipped"] if skipped else []
    session.notes += notes
    with session.several([[model] for model in outputs]):
        for number, (model, output) in enumerate(outputs.items()):
            if any(same_file(output, earlier.output) for earlier in session.runs if earlier.output):
                run = Run.of([model], OutputError(f"{output} is already another model's output; rename one of the two"))
            else:
                run = _convert_one(command, model, output, (number, len(outputs)))
            session.add(run, [Line("File", str(model)), *_lines(session, command, run), Line("", "")], f"{model}: ")
    runs = session.runs
    documents = [{"schema": SCHEMA} | _document(run) for run in runs]
    document = {"status": worst(runs).status, "message": tally(runs), "models": documents, "skipped": skipped}
    overview = [*overview_lines(session.command, runs), Line("", "; ".join([tally(runs), *notes]))]
    return session.finish(document | {"left_out": found.left_out}, overview)


def _convert_one(command: _Conversion, model: Path, output: Path, among: tuple[int, int] | None) -> Run:
    try:
        with terminal.progress(among) as progress:
            return Run.of([model], command.job(model, output, among is not None, progress))
    except Exception as error:
        run = Run.of([model], _unless_fatal(error, among is not None or isinstance(error, BnfoldError)))
    cause, *cure = str(run.message).partition(TO_ACCEPT_LESS)
    return replace(run, message="".join([cause, _earlier_output(model, output), *cure])) if command.writes else run


def _lines(session: Session, command: _Conversion, run: Run) -> Iterable[Line]:
    if isinstance(run.result, FuseResult):
        return fuse_lines(run.result, verbose=session.display.verbose, dry_run=not command.writes)
    return quantize_lines(run.result, verbose=session.display.verbose) if isinstance(run.result, QuantizeResult) else ()


@reusing_children()
def verify(original: Path, fused: Path | None, options: VerifyOptions, display: Display, recursive: bool) -> int:
    session, in_folder = Session("verify", options, display), fused is None and os.path.isdir(original)
    found = models_among([original], recursive) if in_folder else Found({}, [])
    pairs, alone = (
        pairs_among(list(found.models)) if in_folder else ([(original, fused or default_output(original))], [])
    )
    if not pairs:
        others = f" (without a partner: {', '.join(path.name for path in alone)})" if alone else ""
        hint = _hint(found, "run `bnfold fuse` first")
        raise InputError(f"{original.resolve()} has no X.onnx and X.fused.onnx pair{others}; {hint}")
    session.check([*(model for pair in pairs for model in pair), *alone], {})
    session.note_left_out(found.left_out)
    session.notes += [f"`{path}` has no partner, and was not verified" for path in alone]
    with session.several(pairs) if in_folder else nullcontext():
        for pair in pairs:
            try:
                with terminal.progress() as progress:
                    run = Run.of(pair, jobs.verify(*pair, options, progress))
            except Exception as error:
                run = Run.of(pair, _unless_fatal(error, in_folder))
            lines = verify_lines(run.result, verbose=display.verbose) if isinstance(run.result, VerifyResult) else ()
            session.add(run, [Line("Pair", f"{pair[0]} and {pair[1]}"), *lines], tells_failure=run.result is None)
    decisive = worst(session.runs)
    document = {"status": decisive.status, "message": decisive.message, "pairs": [*map(_document, session.runs)]}
    last = [Line("No partner", ", ".join(map(str, alone)), "bold yellow")] if alone else []
    return session.finish(document | {"unpaired": alone, "left_out": found.left_out}, last)


def compare(original: Path, other: Path | None, options: CompareOptions, display: Display) -> int:
    session = Session("compare", options, display)
    session.check([original, other] if other else [original], {})
    with terminal.progress() as progress:
        result = jobs.compare(original, other, options, progress)
    session.add(Run.of([original, other or options.outputs], result), compare_lines(result, verbose=display.verbose))
    return session.finish(vars(result))


def bench(original: Path, other: Path | None, options: RunOptions, display: Display) -> int:
    with terminal.progress() as progress:
        result = jobs.bench(original, other, options, progress)
    signals.stop_interrupting()
    if display.json:
        terminal.show_json(**vars(result))
    else:
        terminal.show(bench_lines(result))
    if result.status != "ok":
        terminal.tell("error", result.message)
    return EXIT_CODES[result.status]


def _hint(found: Found, otherwise: str) -> str:
    return "its subfolders hold models, so add --recursive" if found.left_out else otherwise


def _unless_fatal(error: Exception, goes_on: bool) -> Exception:
    """A bad file stops only its own model. A bad flag stops the command."""
    if signals.is_received():
        raise KeyboardInterrupt
    if not goes_on or wants_traceback(error) or isinstance(error, UsageError):
        raise error
    return error


def _document(run: Run) -> dict[str, Any]:
    paths = dict(zip(("original", "fused"), run.models, strict=False))
    return paths | {"status": run.status} | (as_json(run.result) or {}) | {"message": run.message}


def _earlier_output(model: Path, output: Path) -> str:
    if not os.path.isfile(output):
        return ""
    is_input = same_file(model, output)
    return f" ({output} is unchanged)" if is_input else f" (nothing was written: {output} is from an earlier run)"
