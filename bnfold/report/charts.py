"""What each plot shows, and the one sentence that it comes to."""

from collections.abc import Sequence
from math import inf
from statistics import median

from bnfold.report import sentences
from bnfold.report.contents import Plot, Point, Series
from bnfold.results import WORST_DB, Comparison, FuseResult, LayerCloseness, QuantizeResult, Ranges, TradeOff
from bnfold.wording import counted, error_and_limit, error_in_words, listed

_NAMED = 3
# From this spread on, a typical channel has at most 32 of int8's 127 steps.
_WIDE = 4


def errors(changes: Sequence[Comparison]) -> tuple[str, Plot]:
    def points(passed: bool) -> list[Point]:
        chosen = ((depth, each) for depth, each in enumerate(changes) if each.passed == passed)
        return [
            Point(depth, error_and_limit(each)[0], f"{each.node}: {error_in_words(each)}") for depth, each in chosen
        ]

    limits = [(depth, each.node, error_and_limit(each)[1]) for depth, each in enumerate(changes)]
    allowed = [Point(depth, limit, f"{node}: {limit:.1e} is allowed") for depth, node, limit in limits]
    series = [
        Series("allowed", "faint", allowed),
        Series("agrees", "plain", points(True)),
        Series("differs", "bad", points(False)),
    ]
    plot = Plot("depth", "relative error", series, "{:.0e}".format, is_logarithmic=True, above="inf, NaN")
    count = counted(len(changes), "changed tensor")
    if failed := [each for each in changes if not each.passed]:
        return f"{len(failed)} of {count} {'differ' if failed[1:] else 'differs'}: {_names(failed)}", plot
    nearest = sorted(changes, key=sentences.share_used, reverse=True)[:_NAMED]
    return f"none of {count} differs; nearest to the limit: {_names(nearest)}", plot


def signal(layers: Sequence[LayerCloseness]) -> tuple[str, Plot]:
    def points(chosen: Sequence[LayerCloseness]) -> list[Point]:
        return [
            Point(
                each.depth,
                _level(each.snr_db),
                f"{each.node}: loses {sentences.drop(each)}, to {sentences.decibels(each.snr_db)}",
            )
            for each in chosen
        ]

    worst = [each for each in layers[:_NAMED] if each.drop_db > 0]
    series = [
        Series("a layer", "plain", points(layers[len(worst) :])),
        Series("the largest drops", "bad", points(worst)),
    ]
    drops = ", ".join(f"`{each.node}` ({sentences.drop(each)})" for each in worst)
    conclusion = f"the signal to noise drops most at {drops}" if worst else "no layer loses anything"
    return conclusion, _in_decibels("depth", series)


def trade_offs(result: QuantizeResult) -> tuple[str, Plot]:
    def point(each: TradeOff) -> Point:
        kept = f"{counted(each.tensors, 'tensor')} in {result.fallback}"
        return Point(
            100 * each.int8_share,
            _level(each.snr_db),
            f"{sentences.decibels(each.snr_db)} at {each.int8_share:.1%}, {kept}",
        )

    first, chosen = result.trade_offs[0], next(each for each in result.trade_offs if each.chosen)
    series = [Series("tried", "plain", [*map(point, result.trade_offs)]), Series("chosen", "good", [point(chosen)])]
    conclusion = (
        f"on the samples used for choosing, {first.int8_share:.1%} in int8 gives {sentences.decibels(first.snr_db)}"
    )
    if chosen is not first:
        kept = f"{counted(chosen.tensors, 'tensor')} in {result.fallback}"
        conclusion += f", and {kept} raise that to {sentences.decibels(chosen.snr_db)} at {chosen.int8_share:.1%}"
    return conclusion, _in_decibels("% of the multiply-adds in int8", series, has_lines=True)


def spreads(result: FuseResult) -> tuple[list[str], Plot]:
    ranges, is_equalized = result.ranges, any(each.equalized for each in result.ranges)

    def points(stage: int) -> list[Point]:
        found = enumerate((each.node, each.stages[stage].spread) for each in ranges)
        return [Point(depth, spread, f"{node}: {spread:.1f}x") for depth, (node, spread) in found]

    series = [Series("original", "faint", points(0)), Series("folded", "other", points(1))]
    series += [Series("equalized", "good", points(2))] if is_equalized else []
    before, after = ([point.y for point in each.points] for each in series[-2:])
    worst = sorted(ranges, key=lambda each: -each.stages[-1].spread)[:_NAMED]
    texts = [
        f"{'equalizing' if is_equalized else 'folding'} took the median spread from {median(before):.1f}x to "
        f"{median(after):.1f}x, and the largest from {max(before):.1f}x to {max(after):.1f}x; "
        f"the widest are now {_names(worst)}",
        "a layer's spread is the largest weight of its widest channel over that of its median one; with one int8 scale "
        "for the layer, each doubling costs a bit",
    ]
    if result.equalization and (count := result.equalization.activations_not_crossed):
        activations = counted(count, "Relu6 or hard-swish activation")
        texts.append(f"with one int8 scale for a layer, try --equalize-activations, which also crosses {activations}")
    elif not result.equalization and max(after) >= _WIDE:
        texts.append("if you quantize with one scale for a layer, try --equalize")
    return texts, Plot("depth", "spread", series, "{:g}x".format, is_logarithmic=True)


def _in_decibels(x_title: str, series: Sequence[Series], has_lines: bool = False) -> Plot:
    return Plot(
        x_title, "signal to noise", series, "{:g} dB".format, above="equal", below="inf, NaN", has_lines=has_lines
    )


def _level(snr_db: float) -> float:
    return -inf if snr_db == WORST_DB else snr_db


def _names(items: Sequence[Comparison] | Sequence[Ranges]) -> str:
    return listed(f"`{each.node}`" for each in items)
