"""Describes the result of `fuse` and `inspect`, for the terminal and the reports."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from math import log2

from bnfold.fusion.result import Equalization, Folded, FuseResult, Kept, Ranges, Suggestion
from bnfold.report.contents import (
    MOST_CALLOUTS,
    Description,
    Fact,
    Name,
    Names,
    NearbyNode,
    Numeric,
    Obstacle,
    Plot,
    Point,
    Section,
    Series,
    Table,
)
from bnfold.verification import description as verification
from bnfold.wording import counted, files_written, limited, listed, quoted, shortened

# How each kind of fold is worded, before the operators that it went into.
_FOLD_WORDING = {
    "backward": "into",
    "forward": "into the following",
    "compensated": "with compensation into",
    "branches": "merged into a parallel",
    "layer-norm": "with scale and shift moved into",
    "leftover": "replaced by",
    "constant": "of constant weights, precomputed for",
}
# The most kinds of fold, and reasons for keeping a node, that are listed without -v.
_MOST_KINDS, _MOST_REASONS = 7, 4
# A spread is wide from this value on: the median channel then uses at most 32 of int8's 127 steps.
_WIDE = 4
# The median spread has fallen once it is below this share of what it was.
_NARROWER = 0.9
_STAGES = ("original", "folded", "equalized")


def describe(result: FuseResult) -> Description:
    before, after = result.before, result.after
    check = Description("")
    if result.verification is not None:
        check = verification.describe(result.verification, with_message=result.verification.ok)
    return Description(
        _verdict(result),
        cause=result.message or "",
        facts=[*_facts(result, check)],
        sections=partial(_sections, result, check),
        warnings=[*dict.fromkeys([*result.warnings, *check.warnings])],
        figures={
            "Normalizations": f"{before.normalizations} -> {after.normalizations}",
            "Nodes": f"{before.nodes} -> {after.nodes}",
        },
        samples=check.samples,
        agreements=check.agreements,
    )


def _verdict(result: FuseResult) -> str:
    """The summary's conclusion, in one or two sentences."""
    if result.status != "ok":
        return f"{result.message}. No model was written."
    share = f"{result.after.normalizations} of {counted(result.before.normalizations, 'normalization')}"
    if not result.is_applied:
        verdict = f"{share} would stay. Nothing was run or written."
    elif result.verification is not None:
        verdict = f"The fused model computes the same as the original. {share} stay."
    elif result.is_changed:
        verdict = f"Not verified, because of --no-verify. {share} stay."
    else:
        verdict = "There was nothing to change."
    return f"{verdict} {_equalizing_verdict(result)}" if result.equalization else verdict


def _equalizing_verdict(result: FuseResult) -> str:
    """A sentence on whether equalizing helped.

    A layer's spread is its largest channel range over the median one. With per-tensor int8 weights, each doubling of
    the spread costs one bit of precision.
    """
    gains = [log2(layer.folded.spread / layer.equalized.spread) for layer in result.ranges if layer.equalized]
    helped, did_not_help = ("helped", "did not help") if result.is_applied else ("would help", "would not help")
    if not gains:
        return f"Equalizing {did_not_help}: it found no layer to rescale."
    bits = round(sum(gains) / len(gains), 1)
    layers = counted(len(gains), "rescaled layer")
    change = f"{'gain' if bits > 0 else 'lose'} {abs(bits)} bits" if bits else "gain nothing"
    effect = f"with one int8 scale for a layer, the weights of {layers} {change} on average"
    if bits <= 0:
        return f"Equalizing {did_not_help}: {effect}."
    before, after = (_median_spread(result.ranges, stage) for stage in (1, 2))
    if after < _NARROWER * before:
        return f"Equalizing {helped}: {effect}."
    return f"Equalizing does little for the typical layer (median spread {before:.1f}x -> {after:.1f}x), but {effect}."


def _median_spread(ranges: Sequence[Ranges], stage: int) -> float:
    # Importing `statistics` would slow down a short run.
    spreads = sorted(layer.stages[stage].spread for layer in ranges)
    return (spreads[(len(spreads) - 1) // 2] + spreads[len(spreads) // 2]) / 2


def _facts(result: FuseResult, check: Description) -> Iterator[Fact]:
    """Yield the entries of the terminal's summary. Each is a heading, such as "Folded", with its lines."""
    is_applied, before, after = result.is_applied, result.before, result.after
    folds = limited([*_fold_lines(result, verbose=False)], _MOST_KINDS, "kind")
    yield Fact("Folded" if is_applied else "Would fold", folds, verbose_lines=[*_fold_lines(result, verbose=True)])
    yield _kept_fact("Kept" if is_applied else "Would keep", result.kept)
    if result.equalization:
        yield Fact("Equalized" if is_applied else "Equalizes", [_equalized(result.equalization, result.ranges)])
    if all(size.normalizations == size.batch_normalizations for size in (before, after)):
        counts = f"{before.batch_normalizations} -> {after.batch_normalizations} BatchNormalization"
    else:
        counts = f"{before.normalizations} -> {after.normalizations} normalizations"
    yield Fact("Model", [f"{counts}, {before.nodes} -> {after.nodes} nodes, {before.bytes:,} -> {after.bytes:,} bytes"])
    yield from check.facts
    if result.verification is None and is_applied and result.is_changed:
        yield Fact("Unverified", ["because of --no-verify"], "caution")
    if result.output:
        yield Fact("Wrote", [Name(files_written(result.output, result.output_data))])
    yield Fact("Try", [*map(_gain, result.suggestions)], "hint")


def _fold_lines(result: FuseResult, verbose: bool) -> Iterator[str]:
    """One line for each kind of fold, most frequent first. With `verbose`, each is followed by its nodes."""
    kinds: dict[tuple[str, str], list[Folded]] = defaultdict(list)
    for fold in result.folded:
        kinds[_subject(fold, 1), _how_folded(fold)].append(fold)
    for folds in sorted(kinds.values(), key=len, reverse=True):
        yield f"{_subject(folds[0], len(folds))} {_how_folded(folds[0])}{_activations(folds)}"
        if verbose:
            yield from (f"  `{fold.node}` -> {', '.join(quoted(fold.into))}" for fold in folds)
    if result.folded:
        return
    if result.kept:
        yield f"none of {counted(len(result.kept), 'normalization')}"
    elif any(suggestion.normalizations for suggestion in result.suggestions):
        yield "nothing with these flags"
    else:
        yield "nothing: the model has no normalization to fold (exporters often fold them by default)"


def _subject(fold: Folded, count: int) -> str:
    if fold.op_type == "BatchNormalization" or len(fold.spelling) < 2:
        return counted(count, f"{fold.op_type} node")
    noun = "decomposed normalization" if fold.is_normalization else "preprocessing step"
    return f"{counted(count, noun)} ({' + '.join(fold.spelling)})"


def _how_folded(fold: Folded) -> str:
    """How a node was folded and into which operators, such as "into Conv"."""
    return f"{_FOLD_WORDING[fold.kind]} {', '.join(dict.fromkeys(fold.into_ops))}"


def _activations(folds: list[Folded]) -> str:
    """A note on the activations after these folds, such as " (3 Relu activations kept)"."""
    # The JSON has Arm's names for a Clip, such as "bounded Relu".
    found = Counter(
        ("Clip" if fold.activation.endswith("bounded Relu") else fold.activation, fold.activation_merged)
        for fold in folds
        if fold.activation and fold.kind != "branches"
    )
    parts = [
        f"{counted(count, f'{name} activation')} {'merged' if merged else 'kept'}"
        for (name, merged), count in found.most_common()
    ]
    return f" ({', '.join(parts)})" if parts else ""


def _equalized(done: Equalization, ranges: Sequence[Ranges]) -> str:
    layers = sum(layer.equalized is not None for layer in ranges)
    others = f" and {counted(done.layers - layers, 'other node')}" if done.layers > layers else ""
    return f"{counted(layers, 'layer')}{others}, with {counted(done.nodes_added, 'node')} added"


def _gain(suggestion: Suggestion) -> str:
    gains = []
    if suggestion.normalizations > 0:
        gains.append(f"fold {counted(suggestion.normalizations, 'more normalization')}")
    if suggestion.nodes > 0 or not gains:
        gains.append(f"save {counted(suggestion.nodes, 'node')}")
    return f"{suggestion.flag} would {' and '.join(gains)}"


def _kept_fact(heading: str, kept: Sequence[Kept]) -> Fact:
    """The summary's entry for the nodes that were not folded.

    It gives each reason with a hint and one example node. With -v, it lists every node.
    """
    groups = _by_reason(kept)
    lines, verbose_lines = list[str](), list[str]()
    for position, group in enumerate(groups):
        verbose_lines += [_reason_and_cure(group), *(f"  {_node_and_reason(entry)}" for entry in group)]
        if position < _MOST_REASONS:
            example = f"  {'such as ' if group[1:] else ''}{_node_and_reason(group[0])}"
            lines += [_reason_and_cure(group), shortened(example)]
    if rest := groups[_MOST_REASONS:]:
        lines.append(f"{_counts_by_reason(rest)}; -v lists every node")
    return Fact(heading, lines, "caution", verbose_lines, has_table=True)


def _node_and_reason(kept: Kept) -> str:
    spelling = f" ({' + '.join(kept.spelling)})" if kept.spelling[1:] else ""
    return f"`{kept.node}`{spelling}: {kept.reason}"


def _by_reason(kept: Sequence[Kept]) -> list[list[Kept]]:
    """Group the kept nodes by reason and hint. Groups that a flag would fold come first, and then the largest."""
    groups: dict[tuple[str, str], list[Kept]] = defaultdict(list)
    for normalization in kept:
        groups[normalization.code, normalization.cure].append(normalization)
    return sorted(groups.values(), key=lambda group: (not group[0].flag, -len(group)))


def _counts_by_reason(groups: Sequence[Sequence[Kept]]) -> str:
    counts = Counter(normalization.code for group in groups for normalization in group)
    return ", ".join(f"{count} for `{code}`" for code, count in counts.items())


def _reason_and_cure(group: Sequence[Kept]) -> str:
    return f"{counted(len(group), 'normalization')}, reason `{group[0].code}`. {group[0].cure}"


def _sections(result: FuseResult, check: Description) -> Iterator[Section]:
    """The tables and plots, with a failed verification first."""
    if check.cause:
        yield from check.sections()
    if result.kept:
        yield _kept_section("What stays" if result.is_applied else "What would stay", result.kept)
    if folds := [(Name(fold.node), _how_folded(fold), Names(fold.into)) for fold in result.folded]:
        caption = f"The nodes that {'were' if result.is_applied else 'would be'} folded"
        table = Table(("Node", "How", "Layers"), folds, markdown_rows=0, html_rows=0, caption=caption)
        yield Section("What changed" if result.is_applied else "What would change", tables=[table])
    if not check.cause:
        yield from check.sections()
    if result.ranges:
        yield _spread_section(result)


def _kept_section(title: str, kept: Sequence[Kept]) -> Section:
    def row(entry: Kept) -> tuple[Name, Obstacle]:
        return Name(entry.node), Obstacle(entry.reason, [NearbyNode(**vars(node)) for node in entry.neighbours])

    groups = _by_reason(kept)
    tables = [
        Table(("Node", "Reason"), [*map(row, group)], html_rows=3, caption=_reason_and_cure(group)) for group in groups
    ]
    summary = f"{counted(len(kept), 'normalization')}: {_counts_by_reason(groups)}"
    return Section(title, [summary] if groups[1:] else [], tables)


def _spread_section(result: FuseResult) -> Section:
    stages = _STAGES if any(layer.equalized for layer in result.ranges) else _STAGES[:-1]
    rows = [
        (Name(layer.node), *(f"{span.spread:.1f}x" for span in layer.stages[: len(stages)]), str(depth))
        for depth, layer in sorted(enumerate(result.ranges), key=lambda entry: -entry[1].stages[-1].spread)
    ]
    columns = ("Node", *(Numeric(title.capitalize()) for title in (*stages, "depth")))
    points, plot = _spread_plot(result, stages)
    return Section(
        "Spread of the channels' weights", points, [Table(columns, rows, markdown_rows=0, html_rows=3)], plot
    )


def _spread_plot(result: FuseResult, stages: Sequence[str]) -> tuple[list[str], Plot]:
    """Return a caption and a plot of each layer's spread: its largest channel range over the median one.

    `stages` names the versions of the model to plot: the original, the folded one and any equalized one.
    """
    # The stages before and after the last step.
    old, new = len(stages) - 2, len(stages) - 1

    def widest(stage: int) -> list[Ranges]:
        return sorted(result.ranges, key=lambda layer: -layer.stages[stage].spread)[:MOST_CALLOUTS]

    named = widest(new) + (widest(old) if stages[2:] else [])
    by_layer = []
    for depth, layer in enumerate(result.ranges):
        values = [span.spread for span in layer.stages[: len(stages)]]
        figures = ", ".join(f"{stage} {value:.1f}x" for stage, value in zip(stages, values, strict=True))
        points = [Point(depth, value, f"{layer.node}: {figures}", node=layer.node) for value in values]
        if layer in named:
            highest = values.index(max(values))
            points[highest] = points[highest]._replace(callout=f"{layer.node} {values[old]:.1f}x -> {values[new]:.1f}x")
        by_layer.append(points)
    series = [
        Series(stages[0], "faint", "ring", [points[0] for points in by_layer]),
        Series(stages[1], "other", "square", [points[1] for points in by_layer]),
        Series(_STAGES[2], "plain", "dot", [point for points in by_layer for point in points[2:]]),
    ]
    median_before, median_after = (_median_spread(result.ranges, stage) for stage in (old, new))
    before, after = ([points[stage].y for points in by_layer] for stage in (old, new))
    texts = [
        f"{'equalizing' if stages[2:] else 'folding'} took the median spread from {median_before:.1f}x to "
        f"{median_after:.1f}x, and the largest from {max(before):.1f}x to {max(after):.1f}x; "
        f"the widest are now {listed(quoted(layer.node for layer in widest(new)))}",
        "a layer's spread is the largest weight of its widest channel over that of its median one; with one int8 scale "
        "for the layer, each doubling costs a bit",
    ]
    if result.equalization and (count := result.equalization.activations_not_crossed):
        activations = counted(count, "Relu6 or hard-swish activation")
        texts.append(f"with one int8 scale for a layer, try --equalize-activations, which also crosses {activations}")
    elif not result.equalization and max(after) >= _WIDE:
        texts.append("if you quantize with one scale for a layer, try --equalize")
    return texts, Plot("depth", "spread (lower is better)", series, "{:g}x".format, is_logarithmic=True, lines=by_layer)
