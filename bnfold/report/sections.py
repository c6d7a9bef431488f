"""The sections of a report about one model. What failed comes first."""

from collections.abc import Iterator, Sequence
from math import inf

from bnfold.comparison.result import CompareResult
from bnfold.fusion.result import FuseResult, Kept
from bnfold.quantization.result import QuantizeResult
from bnfold.report import charts, compare_sentences, int8_sentences, sentences
from bnfold.report.changed_nodes import ChangedNode, changed_nodes
from bnfold.report.compare_sentences import decibels, percent
from bnfold.report.contents import Cell, Name, Names, Numeric, Obstacle, Section, Table
from bnfold.report.runs import Run
from bnfold.verification.result import Comparison, VerifyResult
from bnfold.wording import counted, error_and_limit, files_written

_WORST_ROWS = 8
_ERROR_COLUMNS = ("Result", Numeric("Error"), Numeric("Allowed"))


def sections_of(run: Run, command: str) -> Iterator[Section]:
    result, check = run.result, run.check
    verification = result.verification if isinstance(result, FuseResult | QuantizeResult) else check
    if isinstance(verification, VerifyResult) and not verification.ok:
        yield from _verification(verification)
    if run.warnings:
        yield Section("Warnings", run.warnings)
    if isinstance(result, FuseResult):
        yield from _folding(result, is_written=command != "inspect" and run.status == "ok")
    if isinstance(check, VerifyResult) and check.ok:
        yield from _verification(check)
    if isinstance(check, CompareResult) and check.outputs:
        yield from _quantizing(result, check) if isinstance(result, QuantizeResult) else _comparing(check)
        yield from _noise_sources(check)
    if isinstance(result, FuseResult) and result.ranges:
        yield _spreads(result)
    if check is not None and (check.input_shapes or check.assumed):
        assumed = (f"assumed: {assumption}" for assumption in check.assumed)
        yield Section("Input shapes", [*sentences.shapes(check.input_shapes), *assumed])


def _folding(result: FuseResult, is_written: bool) -> Iterator[Section]:
    if result.kept:
        yield _kept("What stays" if is_written else "What would stay", result.kept)
    points = [f"{'folded' if is_written else 'would fold'} {text}" for text in sentences.folded(result, verbose=False)]
    if result.equalization:
        done = sentences.equalized(result.equalization, result.ranges)
        points.append(f"{'equalized' if is_written else 'would equalize'} {done}")
    if result.output:
        points.append(_wrote(result))
    points += map(sentences.gain, result.suggestions)
    sizes = [
        (title, *(f"{getattr(size, title.lower()):,}" for size in (result.before, result.after)))
        for title in ("Normalizations", "Nodes", "Bytes")
    ]
    tables = [Table(("", Numeric("Before"), Numeric("After" if is_written else "Would be")), sizes)]
    if folds := [(Name(fold.node), sentences.fate(fold), Names(fold.into)) for fold in result.folded]:
        caption = f"The nodes that {'were' if is_written else 'would be'} folded"
        tables.append(Table(("Node", "How", "Layers"), folds, markdown_rows=0, html_rows=0, caption=caption))
    yield Section("What changed" if is_written else "What would change", points, tables)


def _kept(title: str, kept: Sequence[Kept]) -> Section:
    groups = sentences.by_reason(kept)
    tables = [
        Table(
            ("Node", "Reason"),
            [(Name(entry.node), Obstacle(entry.reason, entry.neighbours)) for entry in group],
            html_rows=3,
            caption=sentences.reason_and_cure(group),
        )
        for group in groups
    ]
    summary = f"{counted(len(kept), 'normalization')}: {sentences.counts_by_reason(groups)}"
    return Section(title, [summary] if groups[1:] else [], tables)


def _spreads(result: FuseResult) -> Section:
    stages = charts.stages_of(result)
    rows = [
        (Name(layer.node), *(f"{span.spread:.1f}x" for span in layer.stages[: len(stages)]), str(depth))
        for depth, layer in sorted(enumerate(result.ranges), key=lambda entry: -entry[1].stages[-1].spread)
    ]
    columns = ("Node", *(Numeric(title.capitalize()) for title in (*stages, "depth")))
    points, plot = charts.spreads(result)
    return Section(
        "Spread of the channels' weights", points, [Table(columns, rows, markdown_rows=0, html_rows=3)], plot
    )


def _verification(result: VerifyResult) -> Iterator[Section]:
    if result.interface:
        yield Section("The interface", result.interface)
    if result.unchecked:
        unchecked = [(Name(change.node), Name(change.tensor), change.reason) for change in result.unchecked]
        table = Table(("Node", "Tensor", "Reason"), unchecked)
        yield Section("Changed tensors that could not be checked", tables=[table])
    if nodes := changed_nodes(result.changes):
        failures = sum(bool(node.failures) for node in nodes)
        columns = ("Node", "Operator", *_ERROR_COLUMNS, Numeric("Depth"), "Worst tensor")
        rows = [_changed_node(node) for node in nodes]
        table = Table(columns, rows, _WORST_ROWS, html_rows=8 if failures > 3 else 3, failed=range(failures))
        conclusion, plot = charts.errors(nodes)
        yield Section("Changed tensors", [conclusion], [table], plot)
    if outputs := sorted(result.outputs, key=sentences.severity, reverse=True):
        rows = [(Name(output.tensor), *_judged(output)) for output in outputs]
        failures = sum(not output.passed for output in outputs)
        yield Section("Outputs", tables=[Table(("Output", *_ERROR_COLUMNS), rows, failed=range(failures))])


def _changed_node(node: ChangedNode) -> Sequence[Cell]:
    worst, tensors = node.worst, Names(change.tensor for change in node.tensors)
    return Name(worst.node), Name(worst.op_type), *_judged(worst), str(node.depth), tensors


def _judged(tensor: Comparison) -> tuple[str, str, str]:
    error, allowed = error_and_limit(tensor)
    verdict = "agrees" if tensor.passed else "differs"
    where = "" if tensor.passed or tensor.channel is None else f" in channel {tensor.channel}"
    note = f"; {tensor.note}" if tensor.note else ""
    return f"{verdict}{where}{note}", f"{error:.1e}", f"{allowed:.1e}"


def _quantizing(result: QuantizeResult, comparison: CompareResult) -> Iterator[Section]:
    """In the order of a user's questions: can I ship it, how fast is it, and what is not in int8."""
    if command := int8_sentences.cause_and_command(result)[1]:
        yield Section("To accept a lower goal, run", [Name(command)])
    subject = "" if result.ok else " of the best model found"
    accuracy = [
        f"goals: {int8_sentences.goals(comparison)}",
        f"target: {int8_sentences.target(result)}",
        *compare_sentences.metric_drop(comparison),
        int8_sentences.samples_used(result, comparison),
        *int8_sentences.uncertainty(result),
        *(f"at another size: {text}" for text in int8_sentences.other_sizes(result)),
    ]
    yield Section(f"Accuracy{subject}", accuracy, [_outputs(comparison)])
    speed = [*int8_sentences.latency(result), int8_sentences.share_and_size(result)]
    yield Section(f"Speed and size{subject}", [*speed, *([_wrote(result)] if result.output else [])])
    if result.float_nodes or result.high_precision:
        yield Section("What is not in int8", tables=[*_higher_precision(result)])
    if result.trade_offs and comparison.gates:
        conclusion, plot = charts.trade_offs(result, comparison)
        rows = [(str(trial.tensors), percent(trial.int8_share), decibels(trial.snr_db)) for trial in result.trade_offs]
        columns = [*map(Numeric, (f"Tensors in {result.fallback}", "Int8 share", "Signal to noise"))]
        caption = "What the search tried, on the samples used for choosing"
        table = Table(columns, rows, markdown_rows=0, html_rows=0, caption=caption)
        margin = "the search keeps a margin over each goal, so that it holds on other samples too"
        yield Section("Accuracy against the int8 share", [conclusion, margin], [table], plot)
    if result.preparation:
        yield Section("How the float model was prepared", result.preparation)


def _higher_precision(result: QuantizeResult) -> Iterator[Table]:
    if nodes := [(Name(entry.node), entry.reason) for entry in result.float_nodes]:
        yield Table(("Node", "Reason"), nodes, caption=f"In float, whatever the goals: {counted(len(nodes), 'node')}")
    if result.high_precision:
        tensors = [
            (Name(entry.tensor), entry.kind, Name(entry.node), int8_sentences.why_precise(entry))
            for entry in result.high_precision
        ]
        caption = f"In {result.fallback}: {int8_sentences.kept_for_goals(result)}"
        yield Table(("Tensor", "Kind", "Node", "Reason"), tensors, caption=caption)
    if excluded := [(Name(node),) for node in result.nodes_to_exclude]:
        yield Table(("Node",), excluded, html_rows=0, caption="In another quantizer, exclude these nodes")


def _comparing(result: CompareResult) -> Iterator[Section]:
    yield Section(
        "Outputs",
        [f"gates: {compare_sentences.gates(result)}", *compare_sentences.metric_drop(result)],
        [_outputs(result)],
    )


def _outputs(result: CompareResult) -> Table:
    limits = {gate.flag: gate.limit for gate in result.gates}

    def row(name: str, snr_db: float, cosine: str = "", agreement: float | None = None, problem: str = "") -> list[str]:
        figures = {"--min-snr": snr_db, "--min-agreement": inf if agreement is None else agreement}
        faults = [f"has {problem}"] if problem else []
        faults += [f"under {flag} {limit:g}" for flag, limit in limits.items() if figures.get(flag, inf) < limit]
        return [name, ", ".join(faults), decibels(snr_db), cosine, "" if agreement is None else percent(agreement)]

    rows = []
    for output in compare_sentences.worst_first(result.outputs):
        rows += [row(name, part.snr_db) for name, part in compare_sentences.named_parts(output)]
        cosine = "" if output.problem else f"{output.cosine:.4f}"
        name = (
            f"`{output.tensor}`{where}" if (where := compare_sentences.measured_before(output)) else Name(output.tensor)
        )
        rows.append(row(name, output.snr_db, cosine, output.agreement, output.problem or ""))
    columns = ("Output", "Result", *map(Numeric, ("Signal to noise", "Cosine", "Top class agrees")))
    failed = {position for position, (_, faults, *_) in enumerate(rows) if faults}
    return Table(columns, rows, failed=failed).without_empty_columns()


def _noise_sources(result: CompareResult) -> Iterator[Section]:
    if result.sensitivity:
        shares = [
            (Name(entry.tensor), entry.kind, Name(entry.node), percent(entry.share)) for entry in result.sensitivity
        ]
        table = Table(("Tensor", "Kind", "Node", Numeric("Share of the noise")), shares, _WORST_ROWS)
        points = [f"in float, {text}" for text in compare_sentences.float_trials(result)]
        yield Section("The most sensitive tensors", points, [table])
    if result.layers:
        layers = [
            (
                Name(layer.node),
                compare_sentences.loss(layer),
                decibels(layer.snr_db),
                str(layer.depth),
                Name(layer.tensor),
            )
            for layer in result.layers
        ]
        columns = ("Node", *map(Numeric, ("Loses", "Signal to noise", "Depth")), "Tensor")
        conclusion, plot = charts.signal(result.layers)
        yield Section("The largest drops", [conclusion], [Table(columns, layers, _WORST_ROWS)], plot)


def _wrote(result: "FuseResult | QuantizeResult") -> str:
    return f"wrote {files_written(result.output, result.output_data, '`')}"
