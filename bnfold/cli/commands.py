"""What each command does once its flags are parsed: call `api`, show the results, and return the exit code."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from bnfold import api
from bnfold.cli import terminal
from bnfold.errors import EXIT_CODES, BnfoldError, OutputError, UsageError
from bnfold.paths import default_output, models_among, pairs_in, same_file
from bnfold.report.document import SCHEMA, as_json
from bnfold.report.files import check_reports, write_reports
from bnfold.report.lines import bench_lines, compare_lines, fuse_lines, overview_lines, tally, verify_lines
from bnfold.report.runs import Run, worst
from bnfold.results import FuseResult
from bnfold.wording import Line, counted


def fuse(
    models: list[Path],
    json: bool,
    verbose: bool,
    report: list[Path] | None,
    output: Path | None = None,
    no_verify: bool = False,
    dry_run: bool = False,
    **flags: Any,
) -> int:
    check_reports(report or ())
    options = _keywords(flags) | {"verify": not no_verify, "dry_run": dry_run}
    are_several = len(models) > 1 or os.path.isdir(models[0])
    if are_several and output and not os.path.isdir(output):
        raise UsageError(f"-o {output} is no folder, and there are several models; name a folder that exists")
    models, skipped = models_among(models) if are_several else (models, [])
    runs: list[Run] = []
    written: list[Path] = []
    for number, model in enumerate(models, 1):
        target = output / default_output(model).name if output and are_several else output or default_output(model)
        if any(same_file(target, each) for each in written):
            run = Run.of([model], OutputError(f"{target} is already another model's output; rename one of the two"))
        else:
            run = _fuse_one(model, target, options, f"model {number} of {len(models)}, " * are_several, are_several)
        runs.append(run)
        if isinstance(run.result, FuseResult) and run.result.output:
            written.append(run.result.output)
        if not json:
            lines = (
                fuse_lines(run.result, verbose=verbose, dry_run=dry_run) if isinstance(run.result, FuseResult) else ()
            )
            terminal.show([*[Line("File", str(model))] * are_several, *lines, *[Line("", "")] * are_several])
        _tell_of(run, f"{model}: " * are_several)

    notes = [f"{counted(len(skipped), 'earlier output')} skipped"] * bool(skipped)
    write_reports(report or (), "inspect" if dry_run else "fuse", runs, notes)
    status = worst(runs).status
    if json and are_several:
        documents = [{"schema": SCHEMA} | _document(run) for run in runs]
        terminal.show_json(status=status, message=tally(runs), models=documents, skipped=skipped)
    elif json:
        terminal.show_json(**_document(runs[0]))
    elif are_several:
        terminal.show([*overview_lines(runs), Line("", "; ".join([tally(runs), *notes]))])
    return EXIT_CODES[status]


def _fuse_one(model: Path, output: Path, options: dict[str, Any], place: str, goes_on: bool) -> Run:
    try:
        with terminal.progress() as progress:
            return Run.of([model], api.fuse(model, output, progress=lambda text: progress(place + text), **options))
    except Exception as error:
        run = Run.of([model], _unless_fatal(error, goes_on or isinstance(error, BnfoldError)))
    run = run if options["dry_run"] else replace(run, message=f"{run.message}{_earlier_output(model, output)}")
    if run.result is None and not goes_on:
        raise BnfoldError(run.message)
    return run


def verify(
    original: Path, fused: Path | None, json: bool, verbose: bool, report: list[Path] | None, **flags: Any
) -> int:
    check_reports(report or ())
    options, in_folder = _keywords(flags), fused is None and os.path.isdir(original)
    pairs, alone = pairs_in(original) if in_folder else ([(original, fused or default_output(original))], [])
    runs = []
    for pair in pairs:
        try:
            with terminal.progress() as progress:
                result = api.verify(*pair, progress=progress, **options)
            runs.append(Run.of(pair, result))
            lines = list(verify_lines(result, verbose=verbose))
            _warn(*result.warnings)
        except Exception as error:
            runs.append(Run.of(pair, _unless_fatal(error, in_folder)))
            lines = []
            _tell_of(runs[-1])
        if not json:
            terminal.show([Line("Pair", f"{pair[0]} and {pair[1]}"), *lines])
    write_reports(report or (), "verify", runs, [f"no partner for `{path}`" for path in alone])
    decisive = worst(runs)
    if json:
        terminal.show_json(
            status=decisive.status, message=decisive.message, pairs=[*map(_document, runs)], unpaired=alone
        )
    elif alone:
        terminal.show([Line("No partner", ", ".join(map(str, alone)), "bold yellow")])
    return EXIT_CODES[decisive.status]


def compare(original: Path, other: Path, json: bool, verbose: bool, report: list[Path] | None, **flags: Any) -> int:
    check_reports(report or ())
    with terminal.progress() as progress:
        result = api.compare(original, other, progress=progress, **_keywords(flags))
    run = Run.of([original, other], result)
    write_reports(report or (), "compare", [run])
    if json:
        terminal.show_json(**vars(result))
    else:
        terminal.show(compare_lines(result, verbose=verbose))
    _tell_of(run)
    return EXIT_CODES[result.status]


def bench(original: Path, fused: Path | None, json: bool, **flags: Any) -> int:
    with terminal.progress() as progress:
        result = api.bench(original, fused, progress=progress, **_keywords(flags))
    if json:
        terminal.show_json(**vars(result))
    else:
        terminal.show(bench_lines(result))
    if result.status != "ok":
        terminal.tell("error", result.message)
    return EXIT_CODES[result.status]


def _unless_fatal(error: Exception, goes_on: bool) -> Exception:
    """One bad file must not hide what the others show, but a bad flag would fail them all."""
    wants_traceback = os.environ.get("BNFOLD_TRACEBACK") and not isinstance(error, BnfoldError)
    if not goes_on or wants_traceback or isinstance(error, UsageError):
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


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags as `api` takes them."""
    keywords = flags | {name: flags[name] or () for name in ("custom_ops", "exclude") if name in flags}
    return keywords | ({"shape": dict(map(_sizes, flags["shape"]))} if flags.get("shape") else {})


def _sizes(request: str) -> tuple[str, list[int]]:
    name, _, listed = request.rpartition("=")
    parts = [part.strip() for part in listed.strip("[]()").replace("x", ",").split(",")]
    if not name or not all(part.isascii() and part.isdigit() for part in parts):
        raise UsageError(f"--shape {request} is not understood; write NAME=1,3,224,224 or DIMENSION=8")
    return name, [int(part) for part in parts]
