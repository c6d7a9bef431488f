"""What each plot shows, and the one sentence that it comes to."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from statistics import median

from bnfold.comparison.result import CompareResult, LayerCloseness
from bnfold.fusion.result import FuseResult, Ranges
from bnfold.measuring.result import WORST_DB
from bnfold.quantization.result import QuantizeResult
from bnfold.report import int8_sentences
from bnfold.report.changed_nodes import ChangedNode
from bnfold.report.compare_sentences import NEGLIGIBLE_DB, decibels, loss, percent
from bnfold.report.contents import Plot, Point, Series
from bnfold.wording import counted, error_and_limit, error_in_words, listed, quoted

_CALLOUTS = 3
# From this spread on, a typical channel has at most 32 of int8's 127 steps.
_WIDE = 4
# Layers in float lie above this. Beside lossy ones they share one row, which leaves the plot's height to those.
_NEARLY_EXACT_DB = 100
_STAGES = ("original", "folded", "equalized")


def errors(nodes: Sequence[ChangedNode]) -> tuple[str, Plot]:
    """`nodes` has the worst first."""
    failed = [node for node in nodes if node.failures]
    named = (failed or nodes)[:_CALLOUTS]
    limits, agreeing, differing = list[Point](), list[Point](), list[Point]()
    for node in nodes:
        worst = node.worst
        among = f", the worst of {len(node.tensors)}" if node.tensors[1:] else ""
        label = f"{worst.node} (tensor {worst.tensor}{among}): {error_in_words(worst)}"
        error, limit = error_and_limit(worst)
        limits.append(Point(node.depth, limit, label))
        point = Point(node.depth, error, label, worst.node if node in named else "")
        (differing if node.failures else agreeing).append(point)
    series = [
        Series("allowed", "faint", "dash", limits),
        Series("agrees", "plain", "dot", agreeing),
        Series("differs", "bad", "square", differing),
    ]
    plot = Plot("depth", "relative error", series, _with_exponent, is_logarithmic=True, above="inf, NaN")
    tensors = counted(sum(len(node.tensors) for node in nodes), "changed tensor")
    names = listed(quoted(node.worst.node for node in failed or named))
    if failures := sum(node.failures for node in failed):
        verb = "differs" if failures == 1 else "differ"
        return f"{failures} of {tensors} {verb}, because of {counted(len(failed), 'node')}: {names}", plot
    return f"none of {tensors} differs; nearest to the limit: {names}", plot


def signal(layers: Sequence[LayerCloseness]) -> tuple[str, Plot]:
    """`layers` has the largest drop first."""
    is_lossy = any(WORST_DB < layer.snr_db < _NEARLY_EXACT_DB for layer in layers)

    def point(layer: LayerCloseness, callout: str = "") -> Point:
        label = f"{layer.node} (tensor {layer.tensor}): loses {loss(layer)}, leaving {decibels(layer.snr_db)}"
        level = inf if is_lossy and layer.snr_db > _NEARLY_EXACT_DB else _level(layer.snr_db)
        return Point(layer.depth, level, label, callout)

    worst = [layer for layer in layers[:_CALLOUTS] if layer.drop_db >= NEGLIGIBLE_DB]
    series = [
        Series("a layer", "plain", "dot", [point(layer) for layer in layers[len(worst) :]]),
        Series("the largest drops", "bad", "square", [point(layer, layer.node) for layer in worst]),
    ]
    drops = ", ".join(f"`{layer.node}` ({loss(layer)})" for layer in worst)
    conclusion = f"the signal to noise drops most at {drops}" if worst else "no layer loses anything"
    plot = _in_decibels("depth", series)
    return conclusion, replace(plot, above=f"> {_NEARLY_EXACT_DB}") if is_lossy else plot


def trade_offs(result: QuantizeResult, comparison: CompareResult) -> tuple[str, Plot]:
    """The search's figures are on other samples than the result's, so the two are told apart in every word."""
    tried, held_out_db = list[Point](), comparison.worst_snr_db
    for trial in result.trade_offs:
        label = f"tried: {int8_sentences.trade_off(trial, result.fallback)}"
        tried.append(Point(round(100 * trial.int8_share, 1), _level(trial.snr_db), label))
    name = "the model written" if result.ok else "the best found"
    figures = f"{decibels(held_out_db)} with {percent(result.int8_share)} in int8"
    judged = Point(
        round(100 * result.int8_share, 1), _level(held_out_db), f"{name}: {figures}", f"{name}: {decibels(held_out_db)}"
    )
    series = [
        Series("tried, on the samples used for choosing", "plain", "ring", tried),
        Series(f"{name}, on the held-out samples", "good" if result.ok else "bad", "square", [judged]),
    ]
    plot = _in_decibels("% of the multiply-adds in int8", series)
    goal = next((gate.limit for gate in comparison.gates if gate.flag == "--min-snr"), None)
    conclusion = (
        f"{name} has {figures}, on the held-out samples; "
        f"the search began at {int8_sentences.trade_off(result.trade_offs[0], result.fallback)}"
    )
    return conclusion, replace(plot, lines=[sorted(tried)], goal=goal, x_span=(90, 100))


def stages_of(result: FuseResult) -> Sequence[str]:
    return _STAGES if any(layer.equalized for layer in result.ranges) else _STAGES[:-1]


def spreads(result: FuseResult) -> tuple[list[str], Plot]:
    stages = stages_of(result)
    # The stages before and after the last step.
    old, new = len(stages) - 2, len(stages) - 1

    def widest(stage: int) -> list[Ranges]:
        return sorted(result.ranges, key=lambda layer: -layer.stages[stage].spread)[:_CALLOUTS]

    named = widest(new) + (widest(old) if stages[2:] else [])
    by_layer = []
    for depth, layer in enumerate(result.ranges):
        values = [span.spread for span in layer.stages[: len(stages)]]
        figures = ", ".join(f"{stage} {value:.1f}x" for stage, value in zip(stages, values, strict=True))
        points = [Point(depth, value, f"{layer.node}: {figures}") for value in values]
        if layer in named:
            highest = values.index(max(values))
            points[highest] = points[highest]._replace(callout=f"{layer.node} {values[old]:.1f}x -> {values[new]:.1f}x")
        by_layer.append(points)
    series = [
        Series(stages[0], "faint", "ring", [points[0] for points in by_layer]),
        Series(stages[1], "other", "square", [points[1] for points in by_layer]),
        Series(_STAGES[2], "plain", "dot", [point for points in by_layer for point in points[2:]]),
    ]
    before, after = ([points[stage].y for points in by_layer] for stage in (old, new))
    texts = [
        f"{'equalizing' if stages[2:] else 'folding'} took the median spread from {median(before):.1f}x to "
        f"{median(after):.1f}x, and the largest from {max(before):.1f}x to {max(after):.1f}x; "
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


def _in_decibels(x_title: str, series: Sequence[Series]) -> Plot:
    return Plot(x_title, "signal to noise", series, "{:g} dB".format, above="equal", below="inf, NaN")


def _level(snr_db: float) -> float:
    return -inf if snr_db == WORST_DB else snr_db


def _with_exponent(value: float) -> str:
    return f"{value:.1e}".replace(".0e", "e")
