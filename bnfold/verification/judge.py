"""Judges a batch of changes on one set of values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from bnfold.analysis.operators import (
    APPROXIMATED,
    CHANNELS_FIRST_LAYERS,
)
from bnfold.analysis.traits import is_discontinuous
from bnfold.model.dtypes import FLOATS
from bnfold.pairing.diff import Change, Diff
from bnfold.pairing.distance import Channels, Distance, as_array, distance, is_finite, is_float, peak
from bnfold.pairing.regions import Cut
from bnfold.results import Comparison, Unchecked
from bnfold.runtime.engine import Missing, Values
from bnfold.verification.context import Context
from bnfold.verification.error_bounds import MAX_NOISE, ROUNDING, Allowance
from bnfold.verification.perturbation import Shaker, measure_rounding
from bnfold.verification.tolerance import Tolerance, working_type_at
from bnfold.wording import listed

Verdict = Comparison | Unchecked

WITHIN_ROUNDING = "within the original's own rounding"
_ON_PROBES = "on seeded values fed to this region"
_SOMEWHERE_BEFORE = "the cause may lie in any of the layers before it, back to the last name that both models have"
_OR_A_WRONG_SCALE = "a wrong scale in the layer before it would show here too"
# They saturate before their input is this large, which bounds what a gate such as x * Sigmoid(x) makes of that.
_SATURATED = 16


@dataclass(frozen=True)
class Stimulus:
    """Values for the leaves of some changes. A real one holds the original's results for them too."""

    values: Values
    # For a real one, the model's input. For a made-up one, its kind.
    description: str
    made_up: bool = False
    # Whether it is one of the inputs that --tolerance speaks of.
    is_primary: bool = False
    # How loud it is. Past 1, values may overflow in either model, which then says nothing about them.
    amplitude: float = 1.0
    by_channel: bool = True
    invert_ifs: bool = False


class Batch:
    """Changes that run together, in one session for each model."""

    def __init__(self, context: Context, diff: Diff, changes: Sequence[Change]) -> None:
        self._context, self._diff, self.changes = context, diff, changes
        self._cuts = cache(lambda invert_ifs: [Cut(diff, side, changes, invert_ifs) for side in (0, 1)])

    def judge(self, stimulus: Stimulus) -> dict[Change, Verdict]:
        if not self.changes:
            return {}
        cuts = self._cuts(stimulus.invert_ifs)
        expected = self._context.run(cuts[0], stimulus.values, True) if stimulus.made_up else stimulus.values
        if all(isinstance(expected[change.tensor], Missing) for change in self.changes):
            return {change: unchecked(self._diff, change, expected[change.tensor].reason) for change in self.changes}
        actual = self._context.run(cuts[1], stimulus.values, stimulus.made_up)

        verdicts: dict[Change, Verdict] = {}
        allowances: dict[Change, Allowance] = {}
        for change in self.changes:
            want, got = expected[change.tensor], actual[change.tensor]
            if reason := _why_incomparable(change, stimulus, want, got):
                verdicts[change] = unchecked(self._diff, change, reason)
            else:
                allowances[change] = self._allowance(change, stimulus, want, got)
        doubtful = {
            change.tensor: each
            for change, each in allowances.items()
            if not each.holds
            and each.found.has_evidence
            and not isinstance(actual[change.tensor], Missing)
            and self._tolerance(change).verdict(each.found.error, stimulus.is_primary) is None
        }
        measure_rounding(self._context, self._diff, doubtful, partial(self._run_perturbed, stimulus))
        for change, allowance in allowances.items():
            verdicts[change] = self._verdict(change, stimulus, allowance, expected[change.tensor])
        return verdicts

    def _allowance(self, change: Change, stimulus: Stimulus, expected: Any, actual: Any) -> Allowance:
        working_type, smooth = working_type_at(self._diff, change.tensor), cache(lambda: is_smooth(self._diff, change))
        if isinstance(actual, Missing):
            return Allowance(expected, actual, Distance(np.inf, True, actual.reason), working_type, 0, smooth)
        axes = _channel_axes(change, expected) if stimulus.by_channel else ()
        found = distance(expected, actual, axes, finite_only=stimulus.amplitude > 1)
        if found.note and found.channels and not all(is_finite(stimulus.values[name]) for name in change.leaves):
            # Where an infinity turns into NaN depends on the order of the steps.
            found = distance(expected, actual, axes, finite_only=True)
        # A subnormal weight has few digits, and loud values magnify its error.
        floor = FLOATS[working_type].smallest_normal * stimulus.amplitude
        kernels = [
            {step.proto.op_type for step in side.steps} & APPROXIMATED for side in (change.original, change.other)
        ]
        if kernels[0] != kernels[1] and is_float(expected) and np.isfinite(largest := peak(expected)):
            floor = max(floor, ROUNDING[working_type] / 4 * min(largest, _SATURATED * max(1, stimulus.amplitude)))
        return Allowance(expected, actual, found, working_type, floor, smooth)

    def _run_perturbed(self, stimulus: Stimulus, side: int, tensors: list[str], shaker: Shaker) -> Values:
        cut = Cut(self._diff, side, [each for each in self.changes if each.tensor in tensors], stimulus.invert_ifs)
        values = {name: shaker.value(name, stimulus.values[name]) for name in cut.leaves}
        return self._context.run(cut, values, True, shaker.precision(self._context.precision))

    def _tolerance(self, change: Change) -> Tolerance:
        return Tolerance.at(self._diff, change.tensor, self._context.options.tolerance, change.is_deep)

    def _verdict(self, change: Change, stimulus: Stimulus, allowance: Allowance, expected: Any) -> Verdict:
        found, tolerance = allowance.found, self._tolerance(change)
        if not found.has_evidence:
            return unchecked(self._diff, change, "the original gives no finite values there")
        within_tolerance = found.error <= tolerance.limit
        if (passed := tolerance.verdict(found.error, stimulus.is_primary)) is None:
            if allowance.is_unstable or (allowance.holds and not within_tolerance and _is_noise(found, expected)):
                return unchecked(self._diff, change, "one rounding error changes the original's result there as much")
            passed = allowance.holds
        channel, place, channel_error, allowed = _worst_channel(change, allowance)
        if passed:
            note = (_ON_PROBES if stimulus.made_up else None) if within_tolerance else WITHIN_ROUNDING
        else:
            before = _SOMEWHERE_BEFORE if len(change.layers) > 1 else None
            rescaled = None if self._diff.pairing.rescaled.isdisjoint(change.leaves) else _OR_A_WRONG_SCALE
            note = "; ".join(filter(None, (found.note, place, before or rescaled))) or None
        return Comparison(
            tensor=change.tensor,
            node=self._diff.label(change.culprit),
            layer=self._diff.written(change.culprit.outputs[0]),
            op_type=change.culprit.proto.op_type,
            error=found.error,
            tolerance=tolerance.limit,
            passed=passed,
            channel=channel,
            note=note,
            channel_error=channel_error,
            allowance=None if tolerance.is_chosen else allowed,
            witness=None if passed else _witness(change, stimulus),
        )


def unchecked(diff: Diff, change: Change, reason: str) -> Unchecked:
    return Unchecked(change.tensor, diff.label(change.culprit), reason)


def has_failed(verdict: Verdict | None) -> bool:
    return isinstance(verdict, Comparison) and not verdict.passed


def has_passed(verdict: Verdict | None) -> bool:
    return isinstance(verdict, Comparison) and verdict.passed


def stronger(earlier: Verdict | None, later: Verdict) -> Verdict:
    """A witness outweighs agreement, and agreement the lack of evidence. Of equals, the first stands."""
    if earlier is None:
        return later
    return max(earlier, later, key=lambda verdict: (has_failed(verdict), isinstance(verdict, Comparison)))


def is_smooth(diff: Diff, change: Change) -> bool:
    regions = (change.original, change.other)
    return not any(is_discontinuous(flow, region.steps) for flow, region in zip(diff.flows, regions, strict=True))


def described(name: str, value: Any) -> str:
    return f"`{name}`" + (f" {list(value.shape)}" if isinstance(value, np.ndarray) else "")


def _why_incomparable(change: Change, stimulus: Stimulus, expected: Any, actual: Any) -> str | None:
    # A leaf that the original fails to make is no fault of the other model's.
    lacking = [expected, *(stimulus.values[name] for name in change.other.leaves)]
    if isinstance(actual, Missing) and not actual.is_models_fault:
        lacking.append(actual)
    return next((each.reason for each in lacking if isinstance(each, Missing)), None)


def _channel_axes(change: Change, expected: Any) -> Sequence[int]:
    """Unless a layer says where the channels lie, a slice along any axis may be one."""
    if {region.steps[-1].proto.op_type for region in (change.original, change.other)} <= CHANNELS_FIRST_LAYERS:
        return (1,)
    values = as_array(expected)
    return range(0 if values is None else values.ndim)


def _is_noise(found: Distance, expected: Any) -> bool:
    """Whether the difference is a sizeable part of the values themselves."""
    values = as_array(expected)
    if values is None or not is_float(values) or found.differences is None or found.channels is None:
        return found.error > MAX_NOISE
    size = np.square(values[np.isfinite(values)], dtype=np.float64).sum() * found.channels.axis_count
    return bool(found.differences.sum() > MAX_NOISE**2 * size)


def _worst_channel(change: Change, allowance: Allowance) -> tuple[int | None, str | None, float | None, float | None]:
    """The worst channel's index, or else its place in words; its relative error; and what is allowed there."""
    found, excess = allowance.found, allowance.excess
    channels: Channels | None = found.channels
    if channels is None or found.differences is None or found.magnitudes is None:
        return None, None, None, None
    usual = channels.along(change.channel_axis)
    on_usual_axis = usual.stop > usual.start and (allowance.holds or excess[usual].max() > 1)
    worst = usual.start + int(excess[usual].argmax()) if on_usual_axis else int(excess.argmax())
    if not found.differences[worst]:
        return None, None, 0.0, None
    error = float(np.sqrt(found.differences[worst] / (found.magnitudes[worst] or found.differences[worst])))
    allowed = float(error / excess[worst]) if np.isfinite(error) and excess[worst] else None
    if on_usual_axis:
        return worst - usual.start, None, error, allowed
    place = channels.locate(worst)
    return None, place and f"at index {place[1]} of axis {place[0]}", error, allowed


def _witness(change: Change, stimulus: Stimulus) -> str:
    if not stimulus.made_up:
        return stimulus.description
    return f"{stimulus.description} in {listed(described(name, stimulus.values[name]) for name in change.leaves)}"
