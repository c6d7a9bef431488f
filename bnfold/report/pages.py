"""Assembles a report, in the order of a reader's questions: did it pass, what failed, and what was run."""

import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from bnfold import __version__
from bnfold.report.contents import Description, ModelPart, Name, Numeric, Page, Section, Table
from bnfold.report.runs import Invocation, Run, failures_first, overview, tally
from bnfold.wording import counted

_RUNTIMES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-qnn", "openvino")
_PACKAGES = ("onnx", *_RUNTIMES, "tensorrt-rtx-cu13-libs", "numpy")


def page_of(invocation: Invocation, runs: Sequence[Run], notes: Sequence[str], has_overview: bool) -> Page:
    """Builds the report on these runs. `has_overview` adds the table that compares several models."""
    runs = failures_first(runs)
    title = f"bnfold {invocation.command}".strip()
    status = runs[0].status
    cautions = Counter(run.description.caution for run in runs if run.description.caution)
    has_caution = status == "ok" and bool(cautions)
    page = Page(title, status, [*map(_part, runs)], [*_what_was_run(invocation, runs)], notes, has_caution=has_caution)
    if not has_overview:
        return page
    titles, figures = overview(runs)
    columns = ("Model", "Status", *map(Numeric, titles))
    rows = [(Name(run.models[0]), run.status, *cells) for run, cells in zip(runs, figures, strict=True)]
    failed = range(sum(run.status != "ok" for run in runs))
    table = Table(columns, rows, markdown_rows=len(rows), html_rows=None, failed=failed).without_empty_columns()
    remarks = "".join(f"; {count} {'is' if count == 1 else 'are'} {caution}" for caution, count in cautions.items())
    return page._replace(verdict=f"{tally(runs)}{remarks}.", overview=table)


def _part(run: Run) -> ModelPart:
    description = run.description
    facts: list[tuple[str, str]] = []
    for fact in description.facts:
        if not fact.has_table:
            lines = [line for line in fact.lines if line != description.cause]  # the verdict has the cause
            facts += [("" if position else fact.heading, line) for position, line in enumerate(lines)]
    return ModelPart([*map(Name, run.models)], run.status, description.verdict, facts, partial(_sections, description))


def _sections(description: Description) -> Iterator[Section]:
    if description.warnings:
        yield Section("Warnings", description.warnings)
    yield from description.sections()


def _what_was_run(invocation: Invocation, runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    """Yields the facts needed to repeat the run, as pairs of a heading and a text."""
    yield "Command", Name(invocation.line)
    if sampled := [run.description for run in runs if run.description.samples]:
        counts = sorted({description.samples for description in sampled})
        source = f"your data, {invocation.data}" if invocation.data else "random inputs"
        samples = counted(counts[0], "sample") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} samples"
        remark = f", {sampled[0].samples_remark}" if sampled[0].samples_remark else ""
        yield "Inputs", f"{source}: {samples}{' for each model' if runs[1:] else ''}{remark}"
    else:
        yield "Inputs", "none: no model ran"
    if invocation.gates is not None:
        yield "Gates", ", ".join(invocation.gates) or "none was set"
    if verified := [run for run in runs if run.description.agreements is not None]:
        agreements = [agrees for run in verified for agrees in run.description.agreements or ()]
        tensors = f"{agreements.count(False)} of {counted(len(agreements), 'compared tensor')}"
        models = f", in {sum(run.status == 'mismatch' for run in verified)} of {len(verified)} models"
        yield "Mismatches", tensors + models if runs[1:] else tensors
    versions = [f"bnfold {__version__}", f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    yield "Versions", ", ".join(versions)
