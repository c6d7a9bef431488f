"""Narrows the ranges of the noisiest tensors, for as long as the noise at the outputs falls.

    noise(range) = rounding noise + clipping noise at the low end + clipping noise at the high end

Rounding noise is about the same in every batch. Clipping affects only the batches that exceed the bound, and mostly the
few that exceed it furthest. So each candidate range is tried on only a few batches, each weighted by how many batches
it represents.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import copysign, log
from typing import NamedTuple

import numpy as np

from bnfold.graph.dtypes import Array
from bnfold.measuring.trials import Measure, spread_over
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.method.ranges import bounds_of
from bnfold.quantization.noise import Item, PlanTrials
from bnfold.quantization.plan import Plan, Range

# At most this many tensors are narrowed, to limit the time. One with under 1% of the noise could gain only 0.04 dB.
_MOST_TENSORS, _LEAST_SHARE = 20, 0.01
# How many batches the trials choose from, and how many of them measure the rounding noise.
_BATCHES, _BATCHES_FOR_ROUNDING = 48, 3
# Each try multiplies one bound by _SHRINK, and is kept if it removes at least _LEAST_GAIN of the tensor's noise.
_SHRINK, _LEAST_GAIN = 0.7, 0.04
# The clipped batches are sorted by their peaks, and only those at these ranks are run. Each represents the batches up
# to the next rank.
_RANKS = (0, 1, 3, 9)
# New data will have higher peaks than any seen here, so the batch with the highest peak counts this many extra times.
_UNSEEN_BATCHES = 1
# Enough peaks to estimate the tail of their distribution within a half.
_PEAKS_IN_THE_TAIL = 4
# One clipped value of a late, sparse tensor can cause more noise than all rounding does. So the quietest tensors, which
# together cause this share of the noise, get wider ranges. That doubles their noise, and costs at most 0.2 dB.
_QUIET_SHARE = 0.05


class _Narrowed(NamedTuple):
    """The best range found for a tensor, and the noise with that range divided by the noise with its initial range."""

    extent: Range
    share_of_noise_left: float


def narrow_ranges(
    plan: Plan, noise_by_item: Mapping[Item, Array], calibration: Calibration
) -> tuple[Plan, dict[str, float]]:
    """Narrow the ranges of the noisiest tensors, and widen those of the least noisy.

    `noise_by_item` is the output noise that each tensor causes. Returns the new plan, and for each changed tensor its
    new noise divided by its old noise.
    """
    noise = {name: float(noise_by_item[name].sum()) for name in plan.ranges if name in noise_by_item}
    noisiest = sorted(noise, key=lambda name: -noise[name])[:_MOST_TENSORS]
    searched = [name for name in noisiest if noise[name] > _LEAST_SHARE * sum(noise.values()) and plan.seen[name]]
    trials = PlanTrials(plan, calibration)
    references = calibration.meter().references
    batches = trials.trials.batches(_BATCHES)

    def search(name: str, measure: Measure) -> _Narrowed:
        extremes = {
            batch: [plan.seen[name].get(number) for number in references[batch].batch.numbers] for batch in batches
        }
        return _least_noisy(
            trials, measure, name, plan.ranges[name], {batch: _enclosing_range(extremes[batch]) for batch in batches}
        )

    ranges = dict(plan.ranges)
    noise_left = {}
    roundings = {name: [trials.rounding(name)] for name in searched}
    for done, (name, narrowed) in enumerate(trials.trials.run_all(roundings, batches, search), 1):
        calibration.progress(f"tensor {done} of {len(searched)}", done / len(searched))
        if narrowed.extent != ranges[name]:
            ranges[name] = _within_bounds(plan, name, narrowed.extent)
            noise_left[name] = narrowed.share_of_noise_left
    for name in sorted(_quiet_tensors(noise) - noise_left.keys()):
        wider = _within_bounds(plan, name, Range(*(end / _SHRINK for end in ranges[name])))
        if wider != ranges[name]:
            noise_left[name] = (_width(wider) / _width(ranges[name])) ** 2
            ranges[name] = wider
    return replace(plan, ranges=ranges), noise_left


def _quiet_tensors(noise: Mapping[str, float]) -> set[str]:
    """The least noisy tensors, which together cause less than _QUIET_SHARE of the total noise.

    The total leaves out the noisiest tenth of the tensors, since those may end up in higher precision.
    """
    ordered = sorted(noise, key=noise.__getitem__)
    totals = list(accumulate(noise[name] for name in ordered[: len(ordered) - len(ordered) // 10]))
    return {name for name, total in zip(ordered, totals, strict=False) if total < _QUIET_SHARE * totals[-1]}


def _within_bounds(plan: Plan, name: str, extent: Range) -> Range:
    """Cut a widened range back to the values that the tensor can take, and that make a difference to its readers."""
    low, high = bounds_of(plan.network, name)
    limits = _enclosing_range([plan.ranges[name], Range(float(np.min(low)), float(np.max(high)))])
    return Range(max(extent.low, limits.low), min(extent.high, limits.high))


def _least_noisy(
    trials: PlanTrials, measure: Measure, name: str, widest: Range, extremes: Mapping[int, Range]
) -> _Narrowed:
    """Narrow one end of a range and then the other. `extremes` has the tensor's minimum and maximum in each batch."""
    batches = list(extremes)
    rounding_batches = [batches[index] for index in spread_over(len(batches), _BATCHES_FOR_ROUNDING)]

    def rounding_noise(extent: Range) -> float:
        return float(
            measure(
                [trials.rounding_without_clipping(name, extent)],
                dict.fromkeys(rounding_batches, 1 / len(rounding_batches)),
            ).sum()
        )

    extent = widest
    clipping = dict.fromkeys(Range._fields, 0.0)
    first = rounding = rounding_noise(widest)
    for end in sorted(Range._fields, key=lambda end: -abs(getattr(widest, end))):
        reach = {batch: abs(getattr(extremes[batch], end)) for batch in batches}
        for narrower in _ever_narrower(extent, _enclosing_range(list(extremes.values())), end):
            # Rounding noise is proportional to the square of the width, unless most values round to zero.
            gain = rounding * (1 - (_width(narrower) / _width(extent)) ** 2)
            most_clipping = clipping[end] + gain - _LEAST_GAIN * (rounding + sum(clipping.values()))
            if most_clipping <= clipping[end]:
                break
            bound = getattr(narrower, end)
            clipped = float(measure([trials.clipping(name, end, bound)], _batches_past(abs(bound), reach)).sum())
            if clipped >= most_clipping:
                if getattr(extent, end) == getattr(widest, end) and clipped > rounding:
                    wider = _with_headroom(extent, end, reach.values(), clipped / rounding)
                    rounding *= (_width(wider) / _width(extent)) ** 2
                    extent = wider
                break
            extent = narrower
            rounding = rounding_noise(narrower)
            clipping[end] = clipped
    return _Narrowed(extent, (rounding + sum(clipping.values())) / first if first else 1)


def _with_headroom(extent: Range, end: str, peaks: Iterable[float], clipping_over_rounding: float) -> Range:
    """Widen one end of a range, for a tensor where clipping is far more harmful than rounding.

    New data will exceed the peaks that were seen. Their distribution is modelled as an exponential tail, whose scale is
    estimated from the highest few. The bound goes log(clipping_over_rounding) such scales past the highest peak, where
    the expected clipping noise is about as low as the rounding noise.
    """
    highest = sorted(peaks)[-_PEAKS_IN_THE_TAIL - 1 :]
    tail = float(np.mean(highest[1:] or highest)) - highest[0]
    bound = max(abs(getattr(extent, end)), highest[-1] + tail * log(clipping_over_rounding))
    return extent._replace(**{end: copysign(bound, getattr(extent, end))})


def _ever_narrower(extent: Range, seen: Range, end: str) -> Iterator[Range]:
    """Yield ever narrower ranges, all of which clip some values that were seen.

    Ranges that clip nothing are skipped. They would always win on the calibration samples, but only by removing the
    headroom that unseen data needs.
    """
    bound = min(getattr(extent, end), getattr(seen, end), key=abs)
    while bound := bound * _SHRINK:
        yield extent._replace(**{end: bound})


def _batches_past(bound: float, reach: Mapping[int, float]) -> dict[int, float]:
    """A few of the batches that exceed a bound, each with the share of all batches that it represents."""
    ordered = sorted((batch for batch in reach if reach[batch] > bound), key=lambda batch: -reach[batch])
    counts = Counter(ordered[max(first for first in _RANKS if first <= rank)] for rank in range(len(ordered)))
    counts[ordered[0]] += _UNSEEN_BATCHES
    return {batch: count / len(reach) for batch, count in counts.items()}


def _enclosing_range(extremes: Sequence[Range | None]) -> Range:
    """The smallest range that contains zero and all of the given ranges."""
    known = [Range(0, 0), *filter(None, extremes)]
    return Range(min(extent.low for extent in known), max(extent.high for extent in known))


def _width(extent: Range) -> float:
    return extent.high - extent.low
