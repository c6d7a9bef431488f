"""Turns the results of `fuse` and `verify` into lines for a terminal."""

import re
from collections.abc import Iterator, Sequence

from bnfold.fusion.result import FuseResult, Kept
from bnfold.report.sentences import (
    by_reason,
    counts_by_reason,
    equalized,
    folded,
    gain,
    limited,
    reason_and_cure,
    severity,
    shapes,
)
from bnfold.verification.result import VerifyResult
from bnfold.wording import Line, counted, error_in_words, files_written

# How much is listed without -v.
_MOST_REASONS = 4


def fuse_lines(result: FuseResult, *, verbose: bool, dry_run: bool) -> Iterator[Line]:
    dry_run = dry_run or result.status != "ok"
    yield from titled("Would fold" if dry_run else "Folded", folded(result, verbose))
    yield from titled("Would keep" if dry_run else "Kept", _kept_texts(result.kept, verbose), "bold yellow")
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
        yield Line("Wrote", files_written(result.output, result.output_data))
    yield from titled("Try", list(map(gain, result.suggestions)), "bold cyan")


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
    yield from titled(heading, texts, style)
    yield from titled("Assumed", result.assumed)


def titled(heading: str, texts: Sequence[str], style: str = "bold") -> Iterator[Line]:
    return (Line("" if position else heading, text, style) for position, text in enumerate(texts))


def brief(texts: list[str], most: int, noun: str, verbose: bool) -> list[str]:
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
