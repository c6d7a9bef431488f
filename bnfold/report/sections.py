"""The sections of a report about one model. What failed comes first."""

from collections.abc import Iterator, Sequence

from bnfold.report import charts, int8_sentences, sentences
from bnfold.report.contents import Name, Numeric, Section, Table
from bnfold.report.runs import Run
from bnfold.results import CompareResult, Comparison, FuseResult, QuantizeResult, Sensitivity, VerifyResult
from bnfold.wording import error_and_limit

_WORST_ROWS = 8


def sections_of(run: Run, command: str) -> Iterator[Section]:
    result, check = run.result, run.check
    checked = [*_verification(check)] if isinstance(check, VerifyResult) else []
    if run.status in ("mismatch", "unverified"):
        yield from checked
    if run.warnings:
        yield Section("Warnings", run.warnings)
    if isinstance(result, FuseResult):
        yield from _folding(result, is_written=command != "inspect" and run.status == "ok")
    if isinstance(result, QuantizeResult) and (comparison := int8_sentences.measured(result)) is not None:
        yield from _quantizing(result, comparison)
    if run.status not in ("mismatch", "unverified"):
        yield from checked
    if isinstance(check, CompareResult) and check.outputs:
        yield from _closeness(check)
    if isinstance(result, FuseResult) and result.ranges:
        yield _ranges(result)
    if check is not None and (check.input_shapes or check.assumed):
        assumed = (f"assumed: {each}" for each in check.assumed)
        yield Section("Input shapes", [*sentences.shapes(check.input_shapes), *assumed])


def _folding(result: FuseResult, is_written: bool) -> Iterator[Section]:
    if result.kept:
        stay = [(Name(each.node), each.code, each.reason, each.cure) for each in result.kept]
        table = Table(("Node", "Code", "Reason", "Fix"), stay)
        yield Section("What stays" if is_written else "What would stay", table=table, kept_nodes=result.kept)
    rows = [
        (title, *(f"{getattr(size, key):,}" for size in (result.before, result.after)))
        for title, key in (("Normalizations", "normalizations"), ("Nodes", "nodes"), ("Bytes", "bytes"))
    ]
    points = [f"{'folded' if is_written else 'would fold'} {text}" for text in sentences.folded(result, verbose=False)]
    if result.equalization:
        done = sentences.equalized(result.equalization, result.ranges)
        points.append(f"{'equalized' if is_written else 'would equalize'} {done}")
    if result.output:
        points.append(f"wrote `{result.output}`")
    points += map(sentences.gain, result.suggestions)
    columns = ("", Numeric("Before"), Numeric("After" if is_written else "Would be"))
    yield Section("What changed" if is_written else "What would change", points, Table(columns, rows))


def _quantizing(result: QuantizeResult, comparison: CompareResult) -> Iterator[Section]:
    if command := int8_sentences.cause_and_command(result)[1]:
        yield Section("To accept a lower goal, run", [Name(command)])
    points = [
        f"target: {int8_sentences.target(result)}",
        f"goals: {int8_sentences.goals(comparison)}",
        *int8_sentences.uncertainty(result),
        *int8_sentences.latency(result),
        int8_sentences.share_and_size(result),
        *result.preparation,
        int8_sentences.samples_used(result, comparison),
    ]
    points += [f"wrote `{result.output}`"] if result.output else []
    yield Section("The int8 model" if result.ok else "The best model found", points)
    rows = [(Name(entry.node), "", "float", entry.reason) for entry in result.float_nodes]
    rows += [
        (Name(entry.node), Name(entry.tensor), result.fallback, int8_sentences.why_precise(entry))
        for entry in result.high_precision
    ]
    if rows:
        yield Section("What stays in higher precision", table=Table(("Node", "Tensor", "Precision", "Reason"), rows))
    if result.trade_offs[1:]:
        conclusion, plot = charts.trade_offs(result)
        yield Section("Accuracy against the int8 share", [conclusion], plot=plot)


def _verification(result: VerifyResult) -> Iterator[Section]:
    if result.interface:
        yield Section("The interface", result.interface)
    if result.unchecked:
        rows = [(Name(each.node), each.reason) for each in result.unchecked]
        yield Section("Changed tensors that could not be checked", table=Table(("Node", "Reason"), rows))
    if changes := result.changes:
        # Of several failures, the first is the one to look at.
        order = sorted(
            enumerate(changes), key=lambda each: (each[1].passed, -sentences.share_used(each[1]) * each[1].passed)
        )
        every = [(Name(each.node), Name(each.op_type), *_judged(each), str(depth)) for depth, each in order]
        columns = ("Node", "Operator", Numeric("Error"), Numeric("Allowed"), "Result", Numeric("Depth"))
        conclusion, plot = charts.errors(changes)
        table = Table(columns, every, _WORST_ROWS, sum(not each.passed for each in changes))
        yield Section("Changed tensors", [conclusion], table, plot)
    if result.outputs:
        outputs = [(Name(each.tensor), *_judged(each)) for each in sorted(result.outputs, key=lambda each: each.passed)]
        columns_of_outputs = ("Output", Numeric("Error"), Numeric("Allowed"), "Result")
        failures = sum(not each.passed for each in result.outputs)
        yield Section("Outputs", table=Table(columns_of_outputs, outputs, failures=failures))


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
    metric = [sentences.metric_drop(result.metric)] if result.metric else []
    yield Section("Outputs", [f"Gates: {sentences.gates(result)}", *metric], table)
    if result.sensitivity:
        points = [f"in float, {text}" for text in sentences.float_trials(result)]
        yield Section("The most sensitive tensors", points, _shares(result.sensitivity))
    if result.layers:
        columns = ("Node", Numeric("Drop"), Numeric("Signal to noise"), Numeric("Depth"))
        every = [
            (Name(each.node), sentences.drop(each), sentences.decibels(each.snr_db), str(each.depth))
            for each in result.layers
        ]
        conclusion, plot = charts.signal(result.layers)
        yield Section("The largest drops", [conclusion], Table(columns, every, _WORST_ROWS), plot)


def _shares(tensors: Sequence[Sensitivity]) -> Table | None:
    rows = [(Name(each.tensor), each.kind, Name(each.node), f"{each.share:.1%}") for each in tensors]
    return Table(("Tensor", "Kind", "Node", Numeric("Share of the noise")), rows, _WORST_ROWS) if rows else None


def _ranges(result: FuseResult) -> Section:
    stages = 3 if any(each.equalized for each in result.ranges) else 2
    titles = (*("Original", "Folded", "Equalized")[:stages], "Depth")
    rows = [
        (Name(each.node), *(f"{span.spread:.1f}x" for span in each.stages[:stages]), str(depth))
        for depth, each in sorted(enumerate(result.ranges), key=lambda each: -each[1].stages[-1].spread)
    ]
    points, plot = charts.spreads(result)
    return Section("Spread of the channels' weights", points, Table(("Node", *map(Numeric, titles)), rows, 0), plot)
