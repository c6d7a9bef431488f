"""Puts a report together, in the order of its reader's questions: did it pass, what failed, and what was run."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from bnfold import __version__
from bnfold.report import overview
from bnfold.report.contents import ModelPart, Name, Numeric, Page, Table
from bnfold.report.runs import Invocation, Run, failures_first
from bnfold.report.sections import sections_of
from bnfold.report.verdicts import verdict_of
from bnfold.verification.result import VerifyResult
from bnfold.wording import counted

_PACKAGES = ("onnx", "onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-qnn", "openvino", "numpy")


def page_of(invocation: Invocation, runs: Sequence[Run], notes: Sequence[str], has_overview: bool) -> Page:
    command, runs = invocation.command, failures_first(runs)
    parts = [
        ModelPart([*map(Name, run.models)], run.status, verdict_of(run, command), partial(sections_of, run, command))
        for run in runs
    ]
    title, status, facts = f"bnfold {command}".strip(), runs[0].status, [*_facts(invocation, runs)]
    if not has_overview:
        return Page(title, status, parts, facts, notes)
    rows = [(Name(run.models[0]), run.status, *overview.overview_cells(command, run)) for run in runs]
    titles = ("Model", "Status", *map(Numeric, overview.overview_titles(command)))
    failed = range(sum(run.status != "ok" for run in runs))
    table = Table(titles, rows, markdown_rows=len(rows), html_rows=None, failed=failed).without_empty_columns()
    return Page(title, status, parts, facts, notes, f"{overview.tally(runs)}.", table)


def _facts(invocation: Invocation, runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    yield "Command", Name(invocation.line)
    checks = [run.check for run in runs if run.check is not None]
    if counts := sorted({check.samples for check in checks if check.samples}):
        source = f"your data, {invocation.data}" if invocation.data else "random inputs"
        samples = counted(counts[0], "sample") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} samples"
        held_out = ", held out from calibrating and choosing" if invocation.command == "quantize" else ""
        yield "Inputs", f"{source}: {samples}{' for each model' if runs[1:] else ''}{held_out}"
    else:
        yield "Inputs", "none: no model ran"
    if invocation.gates is not None:
        yield "Gates", ", ".join(invocation.gates) or "none was set"
    if verified := [check for check in checks if isinstance(check, VerifyResult)]:
        yield "Mismatches", _mismatches(verified, is_one_of_several=len(runs) > 1)
    versions = [f"bnfold {__version__}", f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    yield "Versions", ", ".join(versions)


def _mismatches(checks: Sequence[VerifyResult], is_one_of_several: bool) -> str:
    tensors = [tensor for check in checks for tensor in (*check.changes, *check.outputs)]
    text = f"{sum(not tensor.passed for tensor in tensors)} of {counted(len(tensors), 'compared tensor')}"
    models = sum(check.status == "mismatch" for check in checks)
    return f"{text}, in {models} of {len(checks)} models" if is_one_of_several else text
