"""Turns results into lines for a terminal."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from bnfold.report.runs import Run
from bnfold.results import (
    BenchResult,
    CompareResult,
    Comparison,
    Equalization,
    Folded,
    FuseResult,
    Kept,
    Latency,
    Suggestion,
    VerifyResult,
)
from bnfold.wording import Line, counted

_MAX_KINDS, _MAX_REASONS, _MAX_DROPS = 7, 4, 5
_VERBS = {
    "backward": "into",
    "forward": "forward into",
    "compensated": "with compensation, into",
    "branches": "branch merged into",
    "layer-norm": "scale and shift into",
    "leftover": "rewritten as",
    "constant": "of constants, computed for",
}


def fuse_lines(result: FuseResult, *, verbose: bool, dry_run: bool) -> Iterator[Line]:
    yield from _titled("Would fold" if dry_run else "Folded", folded(result, verbose))
    yield from _titled("Would keep" if dry_run else "Kept", _kept(result.kept, verbose), "bold yellow")
    if result.equalization:
        yield Line("Would scale" if dry_run else "Equalized", equalized(result.equalization))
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
        texts.append(f"{counted(len(result.unchecked), 'change')} without evidence")
    for noun, comparisons in (("changed tensor", result.changes), ("output", result.outputs)):
        if comparisons:
            worst = max(comparisons, key=lambda each: (not each.passed, share_used(each)))
            failed = sum(not each.passed for each in comparisons)
            count = counted(len(comparisons), noun) + (f", {failed} too far apart" if failed else "")
            texts.append(f"{count}: worst {_error(worst)}")
        if verbose:
            texts += [f"  {each.op_type} `{each.node}`: {_error(each)}" for each in comparisons]
    if verbose:
        texts += [f"unchecked `{each.node}`: {each.reason}" for each in result.unchecked]
        texts += shapes(result.input_shapes)
    yield from _titled(heading, texts, style)
    yield from _titled("Assumed", result.assumed)


def compare_lines(result: CompareResult, *, verbose: bool) -> Iterator[Line]:
    outputs = [
        f"`{each.tensor}`: {decibels(each.snr_db)}, cosine {each.cosine:.4f}"
        + ("" if each.agreement is None else f", top class agrees {each.agreement:.1%}")
        for each in result.outputs
    ]
    yield from _titled("Output", outputs if verbose else _limited(outputs, _MAX_KINDS, "output"))
    layers = [
        f"{each.drop_db:.1f} dB at `{each.node}`, to {decibels(each.snr_db)}"
        for each in result.layers
        if verbose or each.drop_db > 0
    ]
    yield from _titled("Loses", layers if verbose else _limited(list(map(_shortened, layers)), _MAX_DROPS, "layer"))
    if result.batches:
        yield Line("Inputs", f"{result.batches} x {', '.join(shapes(result.input_shapes)) or 'no input'}")
    yield from _titled("Assumed", result.assumed)


def overview_lines(runs: Sequence[Run]) -> Iterator[Line]:
    """The table that ends a run on several models."""
    yield Line("Status", f"{'normalizations':16}{'nodes':16}model")
    for run in runs:
        status, normalizations, nodes = overview_cells(run)
        yield Line(status, f"{normalizations:15} {nodes:15} {run.models[0]}", "green" if status == "ok" else "red")


def overview_cells(run: Run) -> tuple[str, str, str]:
    if not isinstance(run.result, FuseResult):
        return run.status, "", ""
    before, after = run.result.before, run.result.after
    return run.status, f"{before.normalizations} -> {after.normalizations}", f"{before.nodes} -> {after.nodes}"


def tally(runs: Sequence[Run]) -> str:
    statuses = Counter(run.status for run in runs)
    return (
        f"{counted(len(runs), 'model')}: {', '.join(f'{count} {status}' for status, count in statuses.most_common())}"
    )


def equalized(done: Equalization) -> str:
    return f"{counted(done.layers, 'layer')}, with {counted(done.nodes_added, 'node')} added"


def decibels(snr_db: float) -> str:
    return "equal" if snr_db == math.inf else f"{snr_db:.1f} dB"


def bench_lines(result: BenchResult) -> Iterator[Line]:
    def shown(latency: Latency) -> str:
        return f"{latency.median_ms:.3g} ms ({latency.lower_quartile_ms:.3g}-{latency.upper_quartile_ms:.3g})"

    if result.timings:
        yield Line("Optimizer", f"{'original':26}{'fused':26}fused / original")
        for each in result.timings:
            verdict = "within the noise" if each.within_noise else "faster" if each.ratio < 1 else "slower"
            text = f"{shown(each.original):26}{shown(each.fused):26}{each.ratio:.2f}, {verdict}"
            yield Line("on" if each.optimized else "off", text)
        yield from _titled("Method", [f"{result.message}, with quartiles", *shapes(result.input_shapes)])
        yield from _titled("Assumed", result.assumed)


def _titled(heading: str, texts: Sequence[str], style: str = "bold") -> Iterator[Line]:
    return (Line("" if position else heading, text, style) for position, text in enumerate(texts))


def folded(result: FuseResult, verbose: bool) -> list[str]:
    if not result.folded:
        if stay := len(result.kept):
            return [f"none of {counted(stay, 'normalization')}"]
        if any(each.normalizations for each in result.suggestions):
            return ["nothing with these flags"]
        return ["nothing: the model has no normalization to fold (exporters often fold them by default)"]
    kinds: dict[tuple[str, str], list[Folded]] = defaultdict(list)
    for each in result.folded:
        kinds[_subject(each, 1), f"{_VERBS[each.kind]} {', '.join(dict.fromkeys(each.into_ops))}"].append(each)
    texts = []
    for (_, fate), folds in sorted(kinds.items(), key=lambda item: -len(item[1])):
        texts.append(f"{_subject(folds[0], len(folds))} {fate}{_activations(folds)}")
        if verbose:
            texts += [f"  `{each.node}` -> {', '.join(f'`{name}`' for name in each.into)}" for each in folds]
    return texts if verbose else _limited(texts, _MAX_KINDS, "kind")


def _subject(each: Folded, count: int) -> str:
    if each.op_type == "BatchNormalization" or len(each.spelling) < 2:
        return f"{count} {each.op_type}"
    noun = "spelled-out normalization" if each.is_normalization else "preprocessing step"
    return f"{counted(count, noun)} ({', '.join(each.spelling)})"


def _activations(folds: list[Folded]) -> str:
    text = ""
    for is_merged, words in ((True, ", merged with {}"), (False, "; still followed by {}")):
        names = Counter(
            each.activation
            for each in folds
            if each.activation and each.activation_merged == is_merged and each.kind != "branches"
        )
        text += words.format(", ".join(f"{count} {name}" for name, count in names.most_common())) if names else ""
    return text


def gain(each: Suggestion) -> str:
    gains = [f"fold {each.normalizations} more"] * (each.normalizations > 0)
    gains += [f"save {counted(each.nodes, 'node')}"] * (each.nodes > 0)
    return f"{each.flag} would {', and '.join(gains)}"


def _kept(kept: Sequence[Kept], verbose: bool) -> list[str]:
    reasons: dict[str, list[Kept]] = defaultdict(list)
    for each in kept:
        reasons[each.code].append(each)
    groups = sorted(reasons.values(), key=lambda group: (not group[0].flag, -len(group)))
    texts = []
    for group in groups if verbose else groups[:_MAX_REASONS]:
        first = group[0]
        texts.append(f"{len(group)} {first.code}" + (f", try {first.flag}" if first.flag else ""))
        if verbose:
            texts += [f"  {_named(each)}: {each.reason}" for each in group]
        else:
            texts.append(_shortened(f"  {'such as ' * (len(group) > 1)}{_named(first)}: {first.reason}"))
    if rest := [] if verbose else groups[_MAX_REASONS:]:
        texts.append(", ".join(f"{len(group)} {group[0].code}" for group in rest) + " (-v lists every node)")
    return texts


def _named(each: Kept) -> str:
    return f"`{each.node}`" + (f" (spelled {', '.join(each.spelling)})" if each.spelling[1:] else "")


def _shortened(text: str) -> str:
    """Exporters name a node by its whole module path, of which the end says the most."""
    return re.sub(r"`[^`]*`", lambda name: name[0] if len(name[0]) < 50 else f"`...{name[0][-43:]}", text)


def _limited(texts: list[str], most: int, noun: str) -> list[str]:
    return texts if len(texts) <= most else [*texts[:most], f"and {counted(len(texts) - most, f'more {noun}')} (-v)"]


def error_and_limit(each: Comparison) -> tuple[float, float]:
    """By the measure that decided."""
    if each.channel_error is not None and each.allowance is not None:
        return each.channel_error, each.allowance
    return each.error, each.tolerance


def share_used(each: Comparison) -> float:
    error, limit = error_and_limit(each)
    return error / (limit or 1)


def _error(each: Comparison) -> str:
    if each.channel_error is not None and each.allowance is not None:
        figures = f"error {each.channel_error:.1e} in a channel, allowance {each.allowance:.1e}"
    else:
        figures = f"error {each.error:.1e}, tolerance {each.tolerance:.1e}"
    return figures + (f" ({each.note})" if each.note else "")


def shapes(by_input: dict[str, tuple[int, ...]]) -> list[str]:
    return [f"input `{name}` {list(shape)}" for name, shape in by_input.items()]
