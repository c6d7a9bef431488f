"""Narrows the ranges of the noisiest tensors, for as long as the noise at the outputs falls."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from bnfold.graph.dtypes import Array
from bnfold.measuring.trials import Measure, spread_over
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.noise import Item, PlanTrials
from bnfold.quantization.plan import Plan, Range

# A limit on time; and a share of the noise whose removal would gain only 0.04 dB.
_MOST_TENSORS, _LEAST_SHARE = 20, 0.01
# Some batches find the narrower ranges, and the others confirm them.
_BATCHES, _BATCHES_TO_FIND = 48, 16
# Each try moves one end to this share of its distance from zero, and stands if it leaves this share of the noise.
_SHRINK, _MOST_LEFT = 0.65, 0.9

_Result = TypeVar("_Result")
_Noise = Callable[[Range], float]


def narrow_ranges(plan: Plan, found: Mapping[Item, Array], calibration: Calibration) -> tuple[Plan, dict[str, float]]:
    """`found` has each tensor's noise. Also returns, for each narrowed tensor, the share of its noise that is left."""
    trials = PlanTrials(plan, calibration)
    noise = {name: float(found[name].sum()) for name in plan.ranges if name in found}
    noisiest = sorted(noise, key=lambda name: -noise[name])[:_MOST_TENSORS]
    batches = trials.trials.batches(_BATCHES)
    finding = [batches[at] for at in spread_over(len(batches), min(_BATCHES_TO_FIND, (len(batches) + 1) // 2))]

    def for_each(
        names: Collection[str], batches: list[int], work: Callable[[str, _Noise], _Result], start: float
    ) -> dict[str, _Result]:
        def measured(name: str, measure: Measure) -> _Result:
            return work(name, lambda extent: float(measure([trials.rounding(name, extent)]).sum()))

        results: dict[str, _Result] = {}
        for name, result in trials.trials.each({name: [trials.rounding(name)] for name in names}, batches, measured):
            results[name] = result
            calibration.progress(f"tensor {len(results)} of {len(names)}", start + 0.5 * len(results) / len(names))
        return results

    searched = [name for name in noisiest if noise[name] > _LEAST_SHARE * sum(noise.values())]
    paths = for_each(
        searched, finding, lambda name, noise_of: _ever_narrower(plan.ranges[name], plan.seen[name], noise_of), 0
    )
    others = [batch for batch in batches if batch not in finding] or finding
    narrowed = [name for name, path in paths.items() if len(path) > 1]
    confirmed = for_each(narrowed, others, lambda name, noise_of: _confirmed([*paths[name]], noise_of), 0.5)
    ranges = {name: extent for name, extent in confirmed.items() if extent != plan.ranges[name]}
    noise_left = {name: paths[name][extent] / paths[name][plan.ranges[name]] for name, extent in ranges.items()}
    return replace(plan, ranges={**plan.ranges, **ranges}), noise_left


def _ever_narrower(extent: Range, seen: Range, noise_of: _Noise) -> dict[Range, float]:
    """Ranges with their noise. Each has less than the one before."""
    path = {extent: noise_of(extent)}
    for end in sorted(Range._fields, key=lambda end: -abs(getattr(extent, end))):
        while (narrower := _narrower(extent, seen, end)) and (noise := noise_of(narrower)) < _MOST_LEFT * path[extent]:
            extent, path[narrower] = narrower, noise
    return path


def _confirmed(path: list[Range], noise_of: _Noise) -> Range:
    """A range fits the samples that found it too well, so go back until a step gains on other samples too."""
    best, least = path[-1], noise_of(path[-1])
    for wider in reversed(path[:-1]):
        if least < _MOST_LEFT * (noise := noise_of(wider)):
            break
        best, least = wider, noise
    return best


def _narrower(extent: Range, seen: Range, end: str) -> Range | None:
    """It cuts off values that were seen. The samples would always favour giving up the room that is left for others."""
    result = extent._replace(**{end: min(getattr(extent, end), getattr(seen, end), key=abs) * _SHRINK})
    # Rounding noise goes with the square of the width, so moving a short end can't gain enough.
    return result if (result.high - result.low) ** 2 < _MOST_LEFT * (extent.high - extent.low) ** 2 else None
