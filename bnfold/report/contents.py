"""What a report says, whatever its form. In a text, backticks enclose the names from a model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bnfold.report import sentences
from bnfold.report.runs import Run, worst
from bnfold.results import CompareResult, Comparison, FuseResult, Kept, QuantizeResult, VerifyResult
from bnfold.wording import counted, error_and_limit, printable

_WORST_ROWS = 8


class Name(str):
    """A text that is one name, with any backticks in it."""


class Numeric(str):
    """The title of a column of numbers."""


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Section:
    """Markdown has the title, the points and the table. HTML has the rest too."""

    title: str
    points: Sequence[str] = ()
    table: Table | None = None
    # What to draw, and the table that the plot's positions refer to.
    plot: tuple[Literal["errors", "ranges", "signal"], Sequence[object]] | None = None
    details: Table | None = None
    # For each row of the table, the normalization that it is about.
    kept_nodes: Sequence[Kept] = ()


@dataclass(frozen=True)
class Part:
    """About one model, or one pair."""

    models: Sequence[Name]
    status: str
    verdict: str
    sections: Sequence[Section]


@dataclass(frozen=True)
class Page:
    title: str
    status: str
    parts: Sequence[Part]
    # For several models.
    verdict: str = ""
    overview: Table | None = None
    notes: Sequence[str] = field(default_factory=tuple)


def pieces(text: str) -> list[tuple[str, bool]]:
    """Splits a text into parts, each with whether it is a name."""
    found = ["", text] if isinstance(text, Name) else re.split(r"`([^`]+)`", text)
    return [(printable(str(piece)), bool(at % 2)) for at, piece in enumerate(found) if piece]


def page_of(command: str, runs: Sequence[Run], notes: Sequence[str]) -> Page:
    parts = [
        Part([*map(Name, run.models)], run.status, _verdict(run, command), [*_sections(run, command)]) for run in runs
    ]
    title, status = f"bnfold {command}".strip(), worst(runs).status
    if len(runs) == 1:
        return Page(title, status, parts, notes=notes)
    rows = [(Name(run.models[0]), run.status, *sentences.overview_cells(command, run)) for run in runs]
    overview = Table(("Model", "Status", *map(Numeric, sentences.overview_titles(command))), rows)
    return Page(title, status, parts, f"{sentences.tally(runs)}.", overview, notes)


def _verdict(run: Run, command: str) -> str:
    result = run.result
    if run.status == "ok" and isinstance(result, CompareResult):
        return f"At worst, the output {sentences.worst_part(result)}, {run.message}."
    if run.message or not isinstance(result, FuseResult):
        return f"{run.message}."
    stay = f"{result.after.normalizations} of {counted(result.before.normalizations, 'normalization')}"
    if command == "inspect":
        return f"{stay} would stay. Nothing was run or written."
    if result.verification is not None:
        return f"The fused model computes the same as the original. {stay} stay."
    return (
        f"Not verified, because of --no-verify. {stay} stay." if result.is_changed else "There was nothing to change."
    )


def _sections(run: Run, command: str) -> Iterator[Section]:
    result = run.result
    if result is None:
        return
    check = run.check
    if run.warnings:
        yield Section("Warnings", run.warnings)
    if isinstance(result, FuseResult):
        yield from _folding(result, command == "inspect")
    if isinstance(result, QuantizeResult) and result.choices:
        yield from _quantizing(result)
    if isinstance(check, VerifyResult):
        yield from _verification(check)
    if isinstance(check, CompareResult) and check.outputs:
        yield from _closeness(check)
    if isinstance(result, FuseResult) and result.ranges:
        yield _ranges(result)
    if check is not None and (check.input_shapes or check.assumed):
        yield Section(
            "Inputs", [*sentences.shapes(check.input_shapes), *(f"assumed: {each}" for each in check.assumed)]
        )


def _folding(result: FuseResult, dry_run: bool) -> Iterator[Section]:
    rows = [
        (title, *(f"{getattr(size, key):,}" for size in (result.before, result.after)))
        for title, key in (("Normalizations", "normalizations"), ("Nodes", "nodes"), ("Bytes", "bytes"))
    ]
    points = [f"{'would fold' if dry_run else 'folded'} {text}" for text in sentences.folded(result, verbose=False)]
    if result.equalization:
        points.append(f"{'would equalize' if dry_run else 'equalized'} {sentences.equalized(result.equalization)}")
    if result.output:
        points.append(f"wrote `{result.output}`")
    points += map(sentences.gain, result.suggestions)
    yield Section("Before and after", points, Table(("", Numeric("Before"), Numeric("After")), rows))
    if result.kept:
        stay = [(Name(each.node), each.code, each.reason, each.cure) for each in result.kept]
        yield Section("What stays", table=Table(("Node", "Code", "Reason", "Fix"), stay), kept_nodes=result.kept)


def _quantizing(result: QuantizeResult) -> Iterator[Section]:
    points = [*result.preparation, sentences.int8_figures(result), sentences.samples_used(result)]
    tried = [(sentences.choice(e), sentences.decibels(e.snr_db), "chosen" if e.chosen else "") for e in result.choices]
    yield Section("The int8 model", points, Table(("All in int8", Numeric("Signal to noise"), ""), tried))


def _verification(result: VerifyResult) -> Iterator[Section]:
    if result.interface:
        yield Section("The interface", result.interface)
    if result.unchecked:
        rows = [(Name(each.node), each.reason) for each in result.unchecked]
        yield Section("Changed tensors that could not be checked", table=Table(("Node", "Reason"), rows))
    if changes := result.changes:
        columns = (Numeric("Depth"), "Node", "Operator", Numeric("Error"), Numeric("Allowed"), "Result")
        every = [
            (str(depth), Name(each.node), Name(each.op_type), *_judged(each)) for depth, each in enumerate(changes)
        ]
        order = sorted(range(len(changes)), key=lambda at: (changes[at].passed, -sentences.share_used(changes[at])))
        about = f"{counted(len(changes), 'changed tensor')}, each judged by the relative error of its worst channel"
        details = Table(columns, every) if len(every) > _WORST_ROWS else None
        table = Table(columns, [every[at] for at in order[:_WORST_ROWS]])
        yield Section("Changed tensors with the largest errors", [about], table, ("errors", changes), details)
    if result.outputs:
        outputs = sorted(result.outputs, key=lambda each: each.passed)
        table = Table(
            ("Output", Numeric("Error"), Numeric("Allowed"), "Result"),
            [(Name(each.tensor), *_judged(each)) for each in outputs],
        )
        yield Section("Outputs", table=table)


def _judged(each: Comparison) -> tuple[str, str, str]:
    error, allowed = error_and_limit(each)
    where = "" if each.passed or each.channel is None else f" in channel {each.channel}"
    return (
        f"{error:.1e}",
        f"{allowed:.1e}",
        f"{'agrees' if each.passed else 'differs'}{where}{f'; {each.note}' if each.note else ''}",
    )


def _closeness(result: CompareResult) -> Iterator[Section]:
    rows: list[Sequence[str]] = []
    for each in sentences.worst_first(result.outputs):
        rows += [(name, sentences.decibels(part.snr_db), "", "") for name, part in sentences.named_parts(each)]
        agreement = "" if each.agreement is None else f"{each.agreement:.1%}"
        rows.append(
            (Name(each.tensor), each.problem or sentences.decibels(each.snr_db), f"{each.cosine:.4f}", agreement)
        )
    table = Table(("Output", Numeric("Signal to noise"), Numeric("Cosine"), Numeric("Top class agrees")), rows)
    yield Section("Outputs", [f"Gates: {sentences.gates(result)}"], table)
    if result.sensitivity:
        titles = (Numeric("Share of the noise"), "Tensor", "Kind", "Node")
        rows = [(f"{each.share:.1%}", Name(each.tensor), each.kind, Name(each.node)) for each in result.sensitivity]
        points = [f"in float, {text}" for text in sentences.float_trials(result)]
        details = Table(titles, rows) if len(rows) > _WORST_ROWS else None
        yield Section("The most sensitive tensors", points, Table(titles, rows[:_WORST_ROWS]), details=details)
    if result.layers:
        columns = (Numeric("Depth"), "Node", Numeric("Drop"), Numeric("Signal to noise"))
        every = [
            (str(each.depth), Name(each.node), sentences.drop(each), sentences.decibels(each.snr_db))
            for each in result.layers
        ]
        details = Table(columns, sorted(every, key=lambda row: int(row[0]))) if len(every) > _WORST_ROWS else None
        yield Section("The largest drops", (), Table(columns, every[:_WORST_ROWS]), ("signal", result.layers), details)


def _ranges(result: FuseResult) -> Section:
    """A layer's spread is the range of its widest channel over that of its median one."""
    stages = 3 if any(each.equalized for each in result.ranges) else 2
    columns = (Numeric("Depth"), "Node", Numeric("Spread before"), Numeric("Folded"), Numeric("Equalized"))[
        : 2 + stages
    ]
    rows = [
        (str(depth), Name(each.node), *(f"{span.spread:.1f}x" for span in each.stages[:stages]))
        for depth, each in enumerate(result.ranges)
    ]
    return Section("Channel ranges", plot=("ranges", result.ranges), details=Table(columns, rows))
