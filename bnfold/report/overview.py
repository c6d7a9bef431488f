"""The table that sums up a run on several models."""

from collections import Counter
from collections.abc import Iterator, Sequence

from bnfold.fusion.result import FuseResult
from bnfold.quantization.result import QuantizeResult
from bnfold.report.compare_sentences import decibels, percent
from bnfold.report.runs import Run
from bnfold.wording import Line, counted


def overview_titles(command: str) -> tuple[str, ...]:
    """The columns of figures in the table of several models."""
    if command == "quantize":
        return "Signal to noise", "Int8 share", "Time ratio"
    return ("Normalizations", "Nodes") if command in ("fuse", "inspect") else ()


def overview_cells(command: str, run: Run) -> tuple[str, ...]:
    result = run.result
    if isinstance(result, FuseResult):
        before, after = result.before, result.after
        return f"{before.normalizations} -> {after.normalizations}", f"{before.nodes} -> {after.nodes}"
    if isinstance(result, QuantizeResult) and result.comparison is not None and result.comparison.outputs:
        ratio = f"{result.latency.ratio:.2f}" if result.latency else ""
        return decibels(result.comparison.worst_snr_db), percent(result.int8_share), ratio
    return ("",) * len(overview_titles(command))


def tally(runs: Sequence[Run]) -> str:
    statuses = Counter(run.status for run in runs)
    return (
        f"{counted(len(runs), 'model')}: {', '.join(f'{count} {status}' for status, count in statuses.most_common())}"
    )


def overview_lines(command: str, runs: Sequence[Run]) -> Iterator[Line]:
    """The table that ends a run on several models."""
    yield Line("Status", "".join(f"{title.lower():15} " for title in overview_titles(command)) + "model")
    for run in runs:
        cells = "".join(f"{cell:15} " for cell in overview_cells(command, run))
        yield Line(run.status, f"{cells}{run.models[0]}", "green" if run.status == "ok" else "red")
