"""Turns results into lines for a terminal."""

import re
from collections.abc import Iterator, Sequence

from bnfold.report import int8_sentences
from bnfold.report.runs import Run
from bnfold.report.sentences import (
    NEGLIGIBLE_DB,
    NEGLIGIBLE_SHARE,
    by_reason,
    counts_by_reason,
    decibels,
    equalized,
    float_trials,
    folded,
    gain,
    gates,
    limited,
    loss,
    metric_drop,
    milliseconds,
    named_parts,
    overview_cells,
    overview_titles,
    percent,
    quoted,
    reason_and_cure,
    rounded_tensor,
    severity,
    shapes,
    worst_first,
)
from bnfold.results.bench import BenchResult, Latency
from bnfold.results.comparison import CompareResult
from bnfold.results.fusion import FuseResult, Kept
from bnfold.results.quantization import QuantizeResult
from bnfold.results.verification import VerifyResult
from bnfold.wording import Line, counted, error_in_words

# How much is listed without -v.
_MOST_OUTPUTS, _MOST_REASONS, _MOST_ENTRIES, _MOST_NOISE_SOURCES = 9, 4, 5, 10


def fuse_lines(result: FuseResult, *, verbose: bool, dry_run: bool) -> Iterator[Line]:
    dry_run = dry_run or result.status != "ok"
    yield from _titled("Would fold" if dry_run else "Folded", folded(result, verbose))
    yield from _titled("Would keep" if dry_run else "Kept", _kept_texts(result.kept, verbose), "bold yellow")
    if result.equalization:
        yield Line("Equalizes" if dry_run else "Equalized", equalized(result.equalization, result.ranges))
    before, after = result.before, result.after
    if all(size.normalizations == size.batch_normalizations for size in (before, after)):
        counts = f"{before.batch_normalizations} -> {after.batch_normalizations} BatchNormalization"
    else:
        counts = f"{before.normalizations} -> {after.normalizations} normalizations"
    yield Line("Model", f"{counts}, {before.nodes} -> {after.nodes} nodes, {before.bytes:,} -> {after.bytes:,} bytes")
    if result.verification is not None:
        # A failure's message goes to stderr, as the run's error.
        yield from verify_lines(result.verification, verbose=verbose, with_message=result.verification.ok)
    elif result.output and result.is_changed:
        yield Line("Unverified", "because of --no-verify", "bold yellow")
    if result.output:
        yield Line("Wrote", str(result.output))
    yield from _titled("Try", list(map(gain, result.suggestions)), "bold cyan")


def verify_lines(result: VerifyResult, *, verbose: bool, with_message: bool = True) -> Iterator[Line]:
    heading, style = {"ok": ("Verified", "bold green"), "mismatch": ("Mismatch", "bold red")}.get(
        result.status, ("Unverified", "bold yellow")
    )
    texts = [result.message] if with_message and not (result.ok and result.changes) else []
    if result.unchecked:
        texts.append(f"{counted(len(result.unchecked), 'changed tensor')} could not be checked")
    for noun, comparisons in (("changed tensor", result.changes), ("output", result.outputs)):
        if comparisons:
            worst = max(comparisons, key=severity)
            failed = sum(not tensor.passed for tensor in comparisons)
            count = counted(len(comparisons), noun) + (f", {failed} too far apart" if failed else "")
            texts.append(f"{count}, at worst: {error_in_words(worst)}")
        if verbose:
            texts += [f"  {tensor.op_type} `{tensor.node}`: {error_in_words(tensor)}" for tensor in comparisons]
    if verbose:
        texts += [f"unchecked `{change.node}`: {change.reason}" for change in result.unchecked]
        texts += shapes(result.input_shapes)
    yield from _titled(heading, texts, style)
    yield from _titled("Assumed", result.assumed)


def quantize_lines(result: QuantizeResult, *, verbose: bool) -> Iterator[Line]:
    yield from _titled("Prepared", result.preparation)
    if result.verification is not None and result.verification.ok:
        yield Line("Verified", "the prepared float model computes the same as the original", "bold green")
    if (comparison := int8_sentences.measured(result)) is None:
        return
    yield Line("Target", int8_sentences.target(result))
    yield Line("Inputs", int8_sentences.samples_used(result, comparison))
    yield from _titled("Assumed", comparison.assumed)
    if verbose:
        yield from _titled("Tried", [int8_sentences.trade_off(tried, result.fallback) for tried in result.trade_offs])
    yield from _higher_precision_lines(result, verbose)
    yield Line("Model" if result.ok else "Best found", int8_sentences.share_and_size(result))
    if result.ok or result.latency:
        style = "bold yellow" if int8_sentences.is_no_faster(result) else "bold"
        yield from _titled("Latency", [*int8_sentences.latency(result)], style)
    yield from _output_lines(comparison, verbose)
    yield from _titled("", int8_sentences.uncertainty(result))
    yield from _titled("Metric", metric_drop(comparison))
    style = "bold red" if not result.ok else "bold green" if comparison.gates else "bold yellow"
    yield Line("Goals", int8_sentences.goals(comparison), style)
    if result.output:
        yield Line("Wrote", str(result.output))


def _higher_precision_lines(result: QuantizeResult, verbose: bool) -> Iterator[Line]:
    nodes = [f"`{entry.node}`: {entry.reason}" for entry in result.float_nodes]
    yield from _titled("Left out", _brief(nodes, _MOST_ENTRIES, "node", verbose))
    if result.high_precision:
        tensors = [f"{rounded_tensor(entry)}: {int8_sentences.why_precise(entry)}" for entry in result.high_precision]
        indented = (f"  {text}" for text in _brief(tensors, _MOST_ENTRIES, "tensor", verbose))
        yield from _titled(f"In {result.fallback}", [int8_sentences.kept_for_goals(result), *indented])
        if names := _brief(quoted(result.nodes_to_exclude), _MOST_ENTRIES, "node", verbose):
            yield Line("Nodes", f"in another quantizer, exclude {', '.join(names)}")


def _output_lines(result: CompareResult, verbose: bool) -> Iterator[Line]:
    texts = []
    for output in worst_first(result.outputs):
        whole = output.problem or f"{decibels(output.snr_db)}, cosine {output.cosine:.4f}"
        if output.agreement is not None:
            whole += f", top class agrees {percent(output.agreement)}"
        texts += [f"{name}: {decibels(part.snr_db)}" for name, part in named_parts(output)]
        texts.append(f"`{output.tensor}`{' as a whole' if output.parts else ''}: {whole}")
    return _titled("Output", texts if verbose else limited(texts, _MOST_OUTPUTS, "line"))


def compare_lines(result: CompareResult, *, verbose: bool) -> Iterator[Line]:
    yield from _output_lines(result, verbose)
    yield from _titled("Metric", metric_drop(result))
    layers = [
        f"{loss(layer)} at `{layer.node}`, leaving {decibels(layer.snr_db)}"
        for layer in result.layers
        if verbose or layer.drop_db >= NEGLIGIBLE_DB
    ]
    yield from _titled("Loses", _brief(layers, _MOST_ENTRIES, "layer", verbose))
    if result.batches:
        batches = "one batch" if result.batches == 1 else f"{result.batches} batches, the first"
        fed = ", ".join(shapes(result.input_shapes)) or "no input"
        yield Line("Inputs", f"{counted(result.samples, 'sample')} in {batches} with {fed}")
    yield from _titled("Assumed", result.assumed)
    if result.ok:
        yield Line("Measured", result.message.removeprefix("measured "))
    if result.outputs:
        yield Line("Gates", gates(result), "bold green" if result.ok and result.gates else "bold yellow")
    shown = [entry for entry in result.sensitivity if verbose or entry.share >= NEGLIGIBLE_SHARE]
    noise = [f"{entry.share:5.1%} from the {rounded_tensor(entry)}" for entry in shown]
    yield from _titled("Noise", _brief(noise, _MOST_NOISE_SOURCES, "tensor", verbose))
    yield from _titled("In float", float_trials(result))


def overview_lines(command: str, runs: Sequence[Run]) -> Iterator[Line]:
    """The table that ends a run on several models."""
    yield Line("Status", "".join(f"{title.lower():15} " for title in overview_titles(command)) + "model")
    for run in runs:
        cells = "".join(f"{cell:15} " for cell in overview_cells(command, run))
        yield Line(run.status, f"{cells}{run.models[0]}", "green" if run.status == "ok" else "red")


def bench_lines(result: BenchResult) -> Iterator[Line]:
    def shown(latency: Latency) -> str:
        return f"{milliseconds(latency.median_ms)} ({latency.lower_quartile_ms:.3g}-{latency.upper_quartile_ms:.3g})"

    if result.timings:
        yield Line("Optimizer", f"{'original':26}{'other':26}other / original")
        for timing in result.timings:
            verdict = "within the noise" if timing.within_noise else "faster" if timing.ratio < 1 else "slower"
            text = f"{shown(timing.original):26}{shown(timing.fused):26}{timing.ratio:.2f}, {verdict}"
            yield Line("on" if timing.optimized else "off", text)
        yield from _titled("Method", [f"{result.message}, with quartiles", *shapes(result.input_shapes)])
        yield from _titled("Assumed", result.assumed)


def _titled(heading: str, texts: Sequence[str], style: str = "bold") -> Iterator[Line]:
    return (Line("" if position else heading, text, style) for position, text in enumerate(texts))


def _brief(texts: list[str], most: int, noun: str, verbose: bool) -> list[str]:
    return texts if verbose else limited([*map(_shortened, texts)], most, noun)


def _kept_texts(kept: Sequence[Kept], verbose: bool) -> list[str]:
    groups = by_reason(kept)
    texts = []
    for group in groups if verbose else groups[:_MOST_REASONS]:
        first = group[0]
        texts.append(reason_and_cure(group))
        if verbose:
            texts += [f"  {_node_and_spelling(entry)}: {entry.reason}" for entry in group]
        else:
            texts.append(_shortened(f"  {'such as ' if group[1:] else ''}{_node_and_spelling(first)}: {first.reason}"))
    if rest := [] if verbose else groups[_MOST_REASONS:]:
        texts.append(f"{counts_by_reason(rest)}; -v lists every node")
    return texts


def _node_and_spelling(kept: Kept) -> str:
    return f"`{kept.node}`" + (f" ({' + '.join(kept.spelling)})" if kept.spelling[1:] else "")


def _shortened(text: str) -> str:
    """Shorten long names to their end, which is the most specific part of a module path."""
    return re.sub(r"`[^`]*`", lambda name: name[0] if len(name[0]) < 50 else f"`...{name[0][-43:]}", text)
