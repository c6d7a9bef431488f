"""Puts a report together, in the order of its reader's questions: did it pass, what failed, and what was run."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from math import log2
from statistics import fmean

from bnfold import __version__
from bnfold.errors import EXIT_CODES
from bnfold.report import int8_sentences, sentences
from bnfold.report.contents import ModelPart, Name, Numeric, Page, Table
from bnfold.report.runs import Invocation, Run, worst
from bnfold.report.sections import sections_of
from bnfold.results import CompareResult, FuseResult, QuantizeResult, Ranges, VerifyResult
from bnfold.wording import counted

_PACKAGES = ("onnx", "onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "numpy")


def page_of(invocation: Invocation, runs: Sequence[Run], notes: Sequence[str], is_one_of_many: bool) -> Page:
    command, runs = invocation.command, sorted(runs, key=lambda run: list(EXIT_CODES).index(run.status))
    parts = [
        ModelPart([*map(Name, run.models)], run.status, _verdict(run, command), partial(sections_of, run, command))
        for run in runs
    ]
    title, status, facts = f"bnfold {command}".strip(), worst(runs).status, [*_facts(invocation, runs)]
    if not is_one_of_many:
        return Page(title, status, parts, facts, notes)
    rows = [(Name(run.models[0]), run.status, *sentences.overview_cells(command, run)) for run in runs]
    titles = ("Model", "Status", *map(Numeric, sentences.overview_titles(command)))
    failed = range(sum(run.status != "ok" for run in runs))
    overview = Table(titles, rows, markdown_rows=len(rows), html_rows=None, failed=failed).without_empty_columns()
    return Page(title, status, parts, facts, notes, f"{sentences.tally(runs)}.", overview)


def _verdict(run: Run, command: str) -> str:
    result = run.result
    if run.status == "ok" and isinstance(result, CompareResult):
        return f"At worst, the output {sentences.worst_part(result)}, {run.message}."
    if isinstance(result, QuantizeResult) and (comparison := int8_sentences.measured(result)) is not None:
        if result.ok:
            return int8_sentences.verdict(result, comparison)
        return f"No model was written for {result.target}: {int8_sentences.cause_and_command(result)[0]}."
    if run.message or not isinstance(result, FuseResult):
        is_unwritten = command in ("fuse", "quantize") and result is not None and "written" not in str(run.message)
        return f"{run.message}.{' No model was written.' if is_unwritten else ''}"
    stay = f"{result.after.normalizations} of {counted(result.before.normalizations, 'normalization')}"
    if command == "inspect":
        folding = f"{stay} would stay. Nothing was run or written."
    elif result.verification is not None:
        folding = f"The fused model computes the same as the original. {stay} stay."
    elif result.is_changed:
        folding = f"Not verified, because of --no-verify. {stay} stay."
    else:
        folding = "There was nothing to change."
    return f"{folding} {_equalizing_verdict(result.ranges, command)}" if result.equalization else folding


def _equalizing_verdict(ranges: Sequence[Ranges], command: str) -> str:
    """With one int8 scale for a layer, each doubling of its spread costs its typical channel a bit."""
    gains = [log2(layer.folded.spread / layer.equalized.spread) for layer in ranges if layer.equalized]
    helped, did_not_help = ("would help", "would not help") if command == "inspect" else ("helped", "did not help")
    if not gains:
        return f"Equalizing {did_not_help}: it found no layer to rescale."
    bits, layers = round(fmean(gains), 1), counted(len(gains), "rescaled layer")
    change = f"{'gain' if bits > 0 else 'lose'} {abs(bits)} bits" if bits else "gain nothing"
    effect = f"with one int8 scale for a layer, the weights of {layers} {change} on average"
    return f"Equalizing {helped if bits > 0 else did_not_help}: {effect}."


def _facts(invocation: Invocation, runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    yield "Command", Name(invocation.line)
    checks = [run.check for run in runs if run.check is not None]
    if counts := sorted({each.samples for each in checks if each.samples}):
        source = f"your data, {invocation.data}" if invocation.data else "random inputs"
        samples = counted(counts[0], "sample") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} samples"
        held_out = ", held out from calibrating and choosing" if invocation.command == "quantize" else ""
        yield "Inputs", f"{source}: {samples}{' for each model' if runs[1:] else ''}{held_out}"
    else:
        yield "Inputs", "none: no model ran"
    if invocation.gates is not None:
        yield "Gates", ", ".join(invocation.gates) or "none was set"
    if verified := [each for each in checks if isinstance(each, VerifyResult)]:
        tensors = [tensor for each in verified for tensor in (*each.changes, *each.outputs)]
        models = (
            f", in {sum(each.status == 'mismatch' for each in verified)} of {len(verified)} models" if runs[1:] else ""
        )
        yield (
            "Mismatches",
            f"{sum(not each.passed for each in tensors)} of {counted(len(tensors), 'compared tensor')}{models}",
        )
    versions = [f"bnfold {__version__}", f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    yield "Versions", ", ".join(versions)
