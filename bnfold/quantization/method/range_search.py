"""Narrows the ranges of the noisiest tensors, for as long as the noise at the outputs falls.

    noise(range) = rounding noise + clipping noise at the low end + clipping noise at the high end

Rounding noise is much the same in every batch. Clipping affects only the batches that reach past the end, and the few
that reach furthest cause most of it. So a trial runs a few batches, each weighted by the number that it stands for.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from bnfold.graph.dtypes import Array
from bnfold.measuring.trials import Measure, spread_over
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.noise import Item, PlanTrials
from bnfold.quantization.plan import Plan, Range

# A limit on time; and a share of the noise whose removal would gain only 0.04 dB.
_MOST_TENSORS, _LEAST_SHARE = 20, 0.01
# The batches that the trials choose from, and those that measure the rounding noise.
_BATCHES, _BATCHES_FOR_ROUNDING = 48, 3
# Each try moves one end to this share of its distance from zero, and stands if it removes this share of the noise.
_SHRINK, _LEAST_GAIN = 0.7, 0.07
# With the clipped batches ordered by how far they reach, those at these ranks stand for all up to the next rank.
_RANKS = (0, 1, 3, 9)
# Other data will have batches that reach further than any of these, so the furthest stands for this many more.
_UNSEEN_BATCHES = 2


class _Narrowed(NamedTuple):
    extent: Range
    share_of_noise_left: float


def narrow_ranges(plan: Plan, found: Mapping[Item, Array], calibration: Calibration) -> tuple[Plan, dict[str, float]]:
    """`found` has each tensor's noise. Also returns, for each narrowed tensor, the share of its noise that is left."""
    noise = {name: float(found[name].sum()) for name in plan.ranges if name in found}
    noisiest = sorted(noise, key=lambda name: -noise[name])[:_MOST_TENSORS]
    searched = [name for name in noisiest if noise[name] > _LEAST_SHARE * sum(noise.values()) and plan.seen[name]]
    trials, references = PlanTrials(plan, calibration), calibration.meter().references
    batches = trials.trials.batches(_BATCHES)

    def search(name: str, measure: Measure) -> _Narrowed:
        extremes = {at: [plan.seen[name].get(number) for number in references[at].batch.numbers] for at in batches}
        return _least_noisy(trials, measure, name, plan.ranges[name], {at: _hull(extremes[at]) for at in batches})

    ranges, noise_left = dict(plan.ranges), {}
    roundings = {name: [trials.rounding(name)] for name in searched}
    for done, (name, narrowed) in enumerate(trials.trials.run_all(roundings, batches, search), 1):
        calibration.progress(f"tensor {done} of {len(searched)}", done / len(searched))
        if narrowed.extent != ranges[name]:
            ranges[name], noise_left[name] = narrowed
    return replace(plan, ranges=ranges), noise_left


def _least_noisy(
    trials: PlanTrials, measure: Measure, name: str, widest: Range, extremes: Mapping[int, Range]
) -> _Narrowed:
    """Moves in one end and then the other. `extremes` has the tensor's lowest and highest value in each batch."""
    batches = list(extremes)
    some = [batches[at] for at in spread_over(len(batches), _BATCHES_FOR_ROUNDING)]

    def rounding_noise(extent: Range) -> float:
        return float(
            measure([trials.rounding_without_clipping(name, extent)], dict.fromkeys(some, 1 / len(some))).sum()
        )

    extent, clipping = widest, dict.fromkeys(Range._fields, 0.0)
    first = rounding = rounding_noise(widest)
    for end in sorted(Range._fields, key=lambda end: -abs(getattr(widest, end))):
        reach = {batch: abs(getattr(extremes[batch], end)) for batch in batches}
        for narrower in _ever_narrower(extent, _hull(list(extremes.values())), end):
            # Rounding noise goes with the square of the width, unless most values round to zero.
            gain = rounding * (1 - (_width(narrower) / _width(extent)) ** 2)
            most_clipping = clipping[end] + gain - _LEAST_GAIN * (rounding + sum(clipping.values()))
            if most_clipping <= clipping[end]:
                break
            bound = getattr(narrower, end)
            clipped = float(measure([trials.clipping(name, end, bound)], _batches_past(abs(bound), reach)).sum())
            if clipped >= most_clipping:
                break
            extent, rounding, clipping[end] = narrower, rounding_noise(narrower), clipped
    return _Narrowed(extent, (rounding + sum(clipping.values())) / first if first else 1)


def _ever_narrower(extent: Range, seen: Range, end: str) -> Iterator[Range]:
    """Each cuts off values that were seen. Trials would always favour giving up the room left for other data."""
    bound = min(getattr(extent, end), getattr(seen, end), key=abs)
    while bound := bound * _SHRINK:
        yield extent._replace(**{end: bound})


def _batches_past(bound: float, reach: Mapping[int, float]) -> dict[int, float]:
    """A few of the batches that reach past a bound, each with the share of all batches that it stands for."""
    ordered = sorted((batch for batch in reach if reach[batch] > bound), key=lambda batch: -reach[batch])
    counts = Counter(ordered[max(first for first in _RANKS if first <= rank)] for rank in range(len(ordered)))
    counts[ordered[0]] += _UNSEEN_BATCHES
    return {batch: count / len(reach) for batch, count in counts.items()}


def _hull(extremes: Sequence[Range | None]) -> Range:
    known = [Range(0, 0), *filter(None, extremes)]
    return Range(min(extent.low for extent in known), max(extent.high for extent in known))


def _width(extent: Range) -> float:
    return extent.high - extent.low
