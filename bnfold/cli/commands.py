"""What the commands do once their flags are parsed: find the models, run each, and return the exit code."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bnfold.cli.document import fields_of, schema_of
from bnfold.cli.flags import Display
from bnfold.cli.runner import TerminalRunner
from bnfold.errors import BnfoldError, InputError, ModelFileError, OutputError, UsageError
from bnfold.fusion.job import require_matches_in_any
from bnfold.paths import (
    FUSED_SUFFIX,
    Found,
    default_output,
    expanded,
    is_earlier_output,
    models_among,
    pairs_among,
    same_file,
)
from bnfold.report.contents import Fact
from bnfold.report.runs import Run, failures_first, tally
from bnfold.report.text import overview_facts
from bnfold.runner import OUTPUT_SUFFIXES
from bnfold.runtime.process import reusing_children
from bnfold.verification.options import VerifyOptions
from bnfold.wording import counted, listed

if TYPE_CHECKING:
    from bnfold.comparison.options import CompareOptions


def convert(
    command: str, paths: list[Path], output: Path | None, options: Any, display: Display, recursive: bool
) -> int:
    """Runs `fuse`, `inspect` or `quantize` on one model or several, and returns the exit code."""
    paths = expanded(paths)
    suffix = OUTPUT_SUFFIXES.get(command, FUSED_SUFFIX)
    if len(paths) > 1 or os.path.isdir(paths[0]):
        runner = TerminalRunner(command, replace(options, is_one_of_several=True), display)
        return _convert_several(runner, paths, output, suffix, recursive)
    runner = TerminalRunner(command, options, display)
    model = paths[0]
    output = output or default_output(model, suffix)
    runner.check(paths, {model: output} if command in OUTPUT_SUFFIXES else {})
    outcome = runner.outcome_of(model, output, goes_on=True)
    run = _conversion(runner, model, output, outcome)
    if run.result is None:
        raise BnfoldError(run.description.failure)
    runner.add(run, run.description.facts)
    return runner.finish(_document_of(run))


@reusing_children()
def _convert_several(
    runner: TerminalRunner, paths: list[Path], folder: Path | None, suffix: str, recursive: bool
) -> int:
    """Converts each model among `paths`, into `folder` if one is given. A model that fails doesn't stop the rest."""
    if folder and not os.path.isdir(folder) and (os.path.lexists(folder) or folder.suffix.lower() == ".onnx"):
        raise UsageError(f"there are several models, and -o {folder} is not a folder; name a folder")
    found = models_among(paths, recursive)
    options = runner.options
    skipped = [model for model in found.models if is_earlier_output(model)]
    outputs = {model: default_output(model, suffix) for model in found.models if not is_earlier_output(model)}
    if not outputs:
        subject = f"{paths[0]} is a folder with" if len(paths) == 1 else f"{listed(map(str, paths))} hold"
        cause = f"{subject} no .onnx file{' besides earlier outputs' if skipped else ''}"
        raise InputError(f"{cause}; {_folder_hint(found, 'name a model')}")
    if folder:
        outputs = {model: folder / found.models[model] / path.name for model, path in outputs.items()}
    runner.check(list(outputs), outputs if runner.command in OUTPUT_SUFFIXES else {})
    if runner.command == "quantize":
        require_matches_in_any("--keep-float", options.keep_float, outputs)
    else:
        require_matches_in_any("--exclude", options.fold.exclude, outputs)
    runner.note_left_out(found.left_out)
    notes = [f"{counted(len(skipped), 'earlier output')} skipped"] if skipped else []
    runner.notes += notes
    with runner.several([[model] for model in outputs]):
        for number, (model, output) in enumerate(outputs.items()):
            _convert_next(runner, model, output, (number, len(outputs)))
    runs = runner.runs
    documents = [{"schema": schema_of(runner.command)} | _document_of(run) for run in runs]
    document = {"status": failures_first(runs)[0].status, "message": tally(runs), "models": documents}
    overview = [*overview_facts(runs), Fact("", ["; ".join([tally(runs), *notes])])]
    return runner.finish(document | {"skipped": skipped, "left_out": found.left_out}, overview)


def _convert_next(runner: TerminalRunner, model: Path, output: Path, among: tuple[int, int]) -> None:
    """Converts one of several models, unless its output would replace an earlier model's."""
    earlier = (run.result.output for run in runner.runs if run.result is not None)
    if any(path and same_file(output, path) for path in earlier):
        outcome = OutputError(f"{output} is already another model's output; rename one of the two")
        run = runner.described([model], outcome)
    else:
        outcome = runner.outcome_of(model, output, goes_on=True, among=among)
        run = _conversion(runner, model, output, outcome)
    prefix = "" if isinstance(outcome, ModelFileError) else f"{model}: "
    runner.add(run, [Fact("File", [str(model)]), *run.description.facts, Fact("", [""])], prefix)


def _conversion(runner: TerminalRunner, model: Path, output: Path, outcome: object) -> Run:
    """Makes the Run for one conversion.

    If it failed and the output file exists, the message adds that this run did not write that file.
    """
    run = runner.described([model], outcome)
    if run.status == "ok" or runner.command not in OUTPUT_SUFFIXES or not os.path.isfile(output):
        return run
    is_input = same_file(model, output)
    description = run.description
    state = "is unchanged" if is_input else "is from an earlier run"
    cause = f"{description.cause} ({'' if is_input else 'nothing was written: '}{output} {state})"
    verdict = f"{description.verdict} `{output}` {state}."
    return run._replace(description=description._replace(cause=cause, verdict=verdict))


@reusing_children()
def verify(original: Path, fused: Path | None, options: VerifyOptions, display: Display, recursive: bool) -> int:
    """Runs `verify` on one pair, or on the pairs in a folder, and returns the exit code."""
    runner = TerminalRunner("verify", options, display)
    in_folder = fused is None and os.path.isdir(original)
    if in_folder:
        pairs, others = _pairs_in(runner, original, "fuse", recursive)
    else:
        pairs = [(original, fused or default_output(original))]
        others = _Unpaired([], [])
        runner.check(pairs[0], {})
    with runner.several(pairs) if in_folder else nullcontext():
        for first, second in pairs:
            run = runner.described([first, second], runner.outcome_of(first, second, goes_on=in_folder))
            facts = [Fact("Pair", [f"{first} and {second}"]), *run.description.facts]
            runner.add(run, facts, tells_failure=run.result is None)
    decisive = _document_of(failures_first(runner.runs)[0])
    document = {
        "status": decisive["status"],
        "message": decisive["message"],
        "pairs": [*map(_document_of, runner.runs)],
    }
    return runner.finish(document | others._asdict(), others.facts())


def compare(original: Path, other: Path | None, options: "CompareOptions", display: Display, recursive: bool) -> int:
    """Runs `compare` on one pair, or on the pairs in a folder, and returns the exit code."""
    if other or options.outputs or not os.path.isdir(original):
        return measure("compare", original, other, options, display)
    runner = TerminalRunner("compare", replace(options, is_one_of_several=True), display)
    pairs, others = _pairs_in(runner, original, "quantize", recursive)
    with reusing_children(), runner.several(pairs):
        for number, (first, second) in enumerate(pairs):
            outcome = runner.outcome_of(first, second, goes_on=True, among=(number, len(pairs)))
            run = runner.described([first, second], outcome)
            facts = [Fact("Pair", [f"{first} and {second}"]), *run.description.facts, Fact("", [""])]
            runner.add(run, facts, "" if isinstance(outcome, ModelFileError) else f"{second}: ")
    runs = runner.runs
    documents = [_document_of(run, second_role="other") for run in runs]
    document = {"status": failures_first(runs)[0].status, "message": tally(runs), "pairs": documents}
    overview = [*overview_facts(runs), Fact("", [tally(runs)]), *others.facts()]
    return runner.finish(document | others._asdict(), overview)


class _Unpaired(NamedTuple):
    """What was skipped in a folder of pairs: the models without a partner, and the subfolders that hold models."""

    unpaired: list[Path]
    left_out: list[Path]

    def facts(self) -> list[Fact]:
        return [Fact("No partner", [", ".join(map(str, self.unpaired))], "caution")] if self.unpaired else []


def _pairs_in(
    runner: TerminalRunner, folder: Path, maker: str, recursive: bool
) -> tuple[list[tuple[Path, Path]], _Unpaired]:
    """Pairs each model in a folder with the file that `maker` (`fuse` or `quantize`) wrote for it.

    Also returns what was skipped, and notes that in the reports.
    """
    found = models_among([folder], recursive)
    suffix = OUTPUT_SUFFIXES[maker]
    pairs, alone = pairs_among(list(found.models), suffix)
    if not pairs:
        others = f" (without a partner: {', '.join(path.name for path in alone)})" if alone else ""
        hint = _folder_hint(found, f"run `bnfold {maker}` first")
        raise InputError(f"{folder.resolve()} has no X.onnx and X{suffix} pair{others}; {hint}")
    runner.check(list(found.models), {})
    runner.note_left_out(found.left_out)
    done = "verified" if runner.command == "verify" else "compared"
    runner.notes += [f"`{path}` has no partner, and was not {done}" for path in alone]
    return pairs, _Unpaired(alone, found.left_out)


def measure(command: str, original: Path, other: Path | None, options: Any, display: Display) -> int:
    """Runs `compare` or `bench`, which measure one pair of models."""
    runner = TerminalRunner(command, options, display)
    runner.check([original, other] if other else [original], {})
    result = runner.outcome_of(original, other, goes_on=False)
    run = runner.described([original, other or getattr(options, "outputs", "")], result)
    runner.add(run, run.description.facts)
    return runner.finish(fields_of(result))


def _folder_hint(found: Found, otherwise: str) -> str:
    return "its subfolders hold models, so add --recursive" if found.left_out else otherwise


def _document_of(run: Run, second_role: str = "fused") -> dict[str, Any]:
    """Returns the JSON fields of one run. `second_role` is the key for the second model's path."""
    document: dict[str, Any] = dict(zip(("original", second_role), run.models, strict=False), status=run.status)
    if run.result is not None:
        document |= fields_of(run.result)
    return document if run.status == "ok" else document | {"message": run.description.failure}
