"""What each command does once its flags are parsed: run the job, show the results, and return the exit code."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bnfold import jobs
from bnfold.cli import terminal
from bnfold.cli.flags import Display
from bnfold.errors import EXIT_CODES, BnfoldError, OutputError, UsageError, wants_traceback
from bnfold.options import CompareOptions, FuseOptions, Progress, QuantizeOptions, RunOptions, VerifyOptions
from bnfold.paths import FUSED_SUFFIX, INT8_SUFFIX, default_output, models_among, pairs_in, same_file
from bnfold.report.document import SCHEMA, as_json
from bnfold.report.files import check_reports, write_reports
from bnfold.report.lines import bench_lines, compare_lines, fuse_lines, overview_lines, quantize_lines, verify_lines
from bnfold.report.runs import Result, Run, worst
from bnfold.report.sentences import tally
from bnfold.results import FuseResult, QuantizeResult
from bnfold.runtime.process import reusing_children
from bnfold.wording import Line, counted


@dataclass(frozen=True)
class _Conversion:
    """A command that makes one model from each model that it is given."""

    name: str
    suffix: str
    job: Callable[[Path, Path, Progress], Result]
    writes: bool = True


def fuse(models: list[Path], output: Path | None, options: FuseOptions, display: Display) -> int:
    def job(model: Path, path: Path, progress: Progress) -> Result:
        return jobs.fuse(model, path, options, progress)

    name = "inspect" if options.dry_run else "fuse"
    return _convert(_Conversion(name, FUSED_SUFFIX, job, not options.dry_run), models, output, display)


def quantize(models: list[Path], output: Path | None, options: QuantizeOptions, display: Display) -> int:
    def job(model: Path, path: Path, progress: Progress) -> Result:
        return jobs.quantize(model, path, options, progress)

    return _convert(_Conversion("quantize", INT8_SUFFIX, job), models, output, display)


def _convert(command: _Conversion, models: list[Path], output: Path | None, display: Display) -> int:
    check_reports(display.reports)
    if len(models) > 1 or os.path.isdir(models[0]):
        return _convert_several(command, models, output, display)
    run = _convert_one(command, models[0], output or default_output(models[0], command.suffix), None)
    if run.result is None:
        raise BnfoldError(run.message)
    _show(command, run, display)
    _tell_of(run)
    write_reports(display.reports, command.name, [run])
    if display.json:
        terminal.show_json(**_document(run))
    return EXIT_CODES[run.status]


@reusing_children()
def _convert_several(command: _Conversion, paths: list[Path], folder: Path | None, display: Display) -> int:
    if folder and not os.path.isdir(folder):
        raise UsageError(f"there are several models, and -o {folder} is not a folder; name a folder that exists")
    models, skipped = models_among(paths, command.suffix)
    runs: list[Run] = []
    for number, model in enumerate(models):
        output = default_output(model, command.suffix)
        output = folder / output.name if folder else output
        if any(same_file(output, each.output) for each in runs if each.output):
            run = Run.of([model], OutputError(f"{output} is already another model's output; rename one of the two"))
        else:
            run = _convert_one(command, model, output, (number, len(models)))
        runs.append(run)
        _show(command, run, display, Line("File", str(model)))
        _tell_of(run, f"{model}: ")
    notes = [f"{counted(len(skipped), 'earlier output')} skipped"] if skipped else []
    write_reports(display.reports, command.name, runs, notes)
    status = worst(runs).status
    if display.json:
        documents = [{"schema": SCHEMA} | _document(run) for run in runs]
        terminal.show_json(status=status, message=tally(runs), models=documents, skipped=skipped)
    else:
        terminal.show([*overview_lines(command.name, runs), Line("", "; ".join([tally(runs), *notes]))])
    return EXIT_CODES[status]


def _convert_one(command: _Conversion, model: Path, output: Path, among: tuple[int, int] | None) -> Run:
    try:
        with terminal.progress(among) as progress:
            return Run.of([model], command.job(model, output, progress))
    except Exception as error:
        run = Run.of([model], _unless_fatal(error, among is not None or isinstance(error, BnfoldError)))
    return replace(run, message=f"{run.message}{_earlier_output(model, output)}") if command.writes else run


def _show(command: _Conversion, run: Run, display: Display, title: Line | None = None) -> None:
    if display.json:
        return
    lines: Iterable[Line] = ()
    if isinstance(run.result, FuseResult):
        lines = fuse_lines(run.result, verbose=display.verbose, dry_run=not command.writes)
    elif isinstance(run.result, QuantizeResult):
        lines = quantize_lines(run.result, verbose=display.verbose)
    terminal.show([title, *lines, Line("", "")] if title else lines)


@reusing_children()
def verify(original: Path, fused: Path | None, options: VerifyOptions, display: Display) -> int:
    check_reports(display.reports)
    in_folder = fused is None and os.path.isdir(original)
    pairs, alone = pairs_in(original) if in_folder else ([(original, fused or default_output(original))], [])
    runs = []
    for pair in pairs:
        try:
            with terminal.progress() as progress:
                result = jobs.verify(*pair, options, progress)
            runs.append(Run.of(pair, result))
            lines = list(verify_lines(result, verbose=display.verbose))
            _warn(*result.warnings)
        except Exception as error:
            runs.append(Run.of(pair, _unless_fatal(error, in_folder)))
            lines = []
            _tell_of(runs[-1])
        if not display.json:
            terminal.show([Line("Pair", f"{pair[0]} and {pair[1]}"), *lines])
    write_reports(display.reports, "verify", runs, [f"no partner for `{path}`" for path in alone])
    decisive = worst(runs)
    if display.json:
        terminal.show_json(
            status=decisive.status, message=decisive.message, pairs=[*map(_document, runs)], unpaired=alone
        )
    elif alone:
        terminal.show([Line("No partner", ", ".join(map(str, alone)), "bold yellow")])
    return EXIT_CODES[decisive.status]


def compare(original: Path, other: Path | None, options: CompareOptions, display: Display) -> int:
    check_reports(display.reports)
    with terminal.progress() as progress:
        result = jobs.compare(original, other, options, progress)
    run = Run.of([original, other or options.outputs], result)
    write_reports(display.reports, "compare", [run])
    if display.json:
        terminal.show_json(**vars(result))
    else:
        terminal.show(compare_lines(result, verbose=display.verbose))
    _tell_of(run)
    return EXIT_CODES[result.status]


def bench(original: Path, fused: Path | None, options: RunOptions, display: Display) -> int:
    with terminal.progress() as progress:
        result = jobs.bench(original, fused, options, progress)
    if display.json:
        terminal.show_json(**vars(result))
    else:
        terminal.show(bench_lines(result))
    if result.status != "ok":
        terminal.tell("error", result.message)
    return EXIT_CODES[result.status]


def _unless_fatal(error: Exception, goes_on: bool) -> Exception:
    """A bad file stops only its own model. A bad flag stops the command."""
    if not goes_on or wants_traceback(error) or isinstance(error, UsageError):
        raise error
    return error


def _document(run: Run) -> dict[str, Any]:
    paths = dict(zip(("original", "fused"), run.models, strict=False))
    return paths | {"status": run.status} | (as_json(run.result) or {}) | {"message": run.message}


def _tell_of(run: Run, prefix: str = "") -> None:
    _warn(*(prefix + warning for warning in run.warnings))
    if run.status != "ok":
        is_named = str(run.message).startswith(run.models[0])
        terminal.tell("error", f"{'' if is_named else prefix}{run.message}")


def _earlier_output(model: Path, output: Path) -> str:
    if not os.path.isfile(output):
        return ""
    is_input = same_file(model, output)
    return f" ({output} is unchanged)" if is_input else f" (nothing was written: {output} is from an earlier run)"


def _warn(*warnings: str) -> None:
    for warning in warnings:
        terminal.tell("warning", warning)
