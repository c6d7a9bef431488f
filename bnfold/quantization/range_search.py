"""Narrows the ranges of the noisiest tensors, for as long as the noise at the outputs falls."""

from dataclasses import replace
from functools import partial

from bnfold.comparison.sensitivity import Measure
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.noise import PlanTrials
from bnfold.quantization.plan import Plan, Range

_MOST_TENSORS, _LEAST_SHARE = 12, 0.02
_BATCHES = 24
# Each try moves one end to this share of its distance from zero, and stands if it leaves this share of the noise.
_SHRINK, _MOST_LEFT = 0.65, 0.9


def narrow_ranges(plan: Plan, calibration: Calibration) -> Plan:
    trials = PlanTrials(plan, calibration.part(0, 0.4))
    found = trials.noise_of_each(list(plan.ranges))
    noise = {name: float(found[name].sum()) for name in plan.ranges if name in found}
    noisiest = sorted(noise, key=lambda name: -noise[name])[:_MOST_TENSORS]
    searched = {name: [trials.rounding(name)] for name in noisiest if noise[name] > _LEAST_SHARE * sum(noise.values())}
    ranges, progress = dict(plan.ranges), calibration.part(0.4, 1).progress
    results = trials.trials.each(searched, trials.batches(_BATCHES), partial(_best_range, plan, trials))
    for done, (name, extent) in enumerate(results, 1):
        progress(f"tensor {done} of {len(searched)}", done / len(searched))
        ranges[name] = extent
    return replace(plan, ranges=ranges)


def _best_range(plan: Plan, trials: PlanTrials, name: str, measure: Measure) -> Range:
    best = plan.ranges[name]
    least = measure([trials.rounding(name)]).sum()
    for end in sorted(Range._fields, key=lambda end: -abs(getattr(best, end))):
        while True:
            candidate = best._replace(**{end: getattr(best, end) * _SHRINK})
            # Rounding noise goes with the square of the width, so moving a short end can't gain enough.
            if ((candidate.high - candidate.low) / (best.high - best.low)) ** 2 > _MOST_LEFT:
                break
            if not (noise := measure([trials.rounding(name, candidate)]).sum()) < _MOST_LEFT * least:
                break
            best, least = candidate, noise
    return best
