"""Judges a batch of changes on one set of values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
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
from bnfold.verification.context import Context, working_type_at
from bnfold.verification.error_bounds import MAX_NOISE, ROUNDING, Allowance, tolerance_for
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

    def judge(self, stimulus: Stimulus) -> dict[Change, Verdict]:
        if not self.changes:
            return {}
        cuts = self._cut(self.changes, invert_ifs=True) if stimulus.invert_ifs else self._cuts
        expected = self._run(cuts[0], stimulus) if stimulus.made_up else stimulus.values
        if all(isinstance(expected[change.tensor], Missing) for change in self.changes):
            return {change: unchecked(self._diff, change, expected[change.tensor].reason) for change in self.changes}
        actual = self._run(cuts[1], stimulus)

        verdicts: dict[Change, Verdict] = {}
        allowances: dict[Change, Allowance] = {}
        for change in self.changes:
            want, got = expected[change.tensor], actual[change.tensor]
            if reason := _why_incomparable(change, stimulus, want, got):
                verdicts[change] = unchecked(self._diff, change, reason)
            else:
                allowances[change] = self._allowance(change, stimulus, want, got)
        doubtful = [change for change in allowances if not isinstance(actual[change.tensor], Missing)]
        self._measure_responses({change: allowances[change] for change in doubtful}, stimulus)
        for change, allowance in allowances.items():
            verdicts[change] = self._verdict(change, stimulus, allowance, expected[change.tensor])
        return verdicts

    @cached_property
    def _cuts(self) -> list[Cut]:
        return self._cut(self.changes, invert_ifs=False)

    def _cut(self, changes: Sequence[Change], invert_ifs: bool) -> list[Cut]:
        return [Cut(self._diff, side, changes, invert_ifs) for side in (0, 1)]

    def _run(self, cut: Cut, stimulus: Stimulus) -> Values:
        return cut.run(self._context.engine, stimulus.values, self._context.precision, stimulus.made_up)

    def _allowance(self, change: Change, stimulus: Stimulus, expected: Any, actual: Any) -> Allowance:
        working_type = working_type_at(self._diff, change.tensor)
        if isinstance(actual, Missing):
            return Allowance(expected, actual, Distance(np.inf, True, actual.reason), working_type, 0)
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
        return Allowance(expected, actual, found, working_type, floor)

    def _measure_responses(self, allowances: dict[Change, Allowance], stimulus: Stimulus) -> None:
        """Shake both models, draw after draw, for the changes whose difference is not explained yet."""
        context, diff = self._context, self._diff
        doubtful = [change for change, each in allowances.items() if not each.holds and each.found.has_evidence]
        if (chosen := context.options.tolerance) is not None:
            over = (
                each for each in doubtful if allowances[each].found.error > tolerance_for(None, chosen, each.is_deep)
            )
            doubtful = [] if stimulus.is_primary else list(over)
        smooth = {change: is_smooth(diff, change) for change in doubtful}
        for working_type in {working_type_at(diff, change.tensor) for change in doubtful}:
            changes = [change for change in doubtful if working_type_at(diff, change.tensor) == working_type]
            while changes := [change for change in changes if allowances[change].needs_a_draw(smooth[change])]:
                results = []
                cuts = self._cut(changes, stimulus.invert_ifs)
                for cut, shaker in zip(cuts, context.shakers(diff, working_type), strict=True):
                    values = {name: shaker.value(name, stimulus.values[name]) for name in cut.leaves}
                    results.append(cut.run(context.engine, values, shaker.precision(context.precision), made_up=True))
                for change in changes:
                    allowances[change].add_draw((results[0][change.tensor], results[1][change.tensor]))

    def _verdict(self, change: Change, stimulus: Stimulus, allowance: Allowance, expected: Any) -> Verdict:
        found, chosen = allowance.found, self._context.options.tolerance
        if not found.has_evidence:
            return unchecked(self._diff, change, "the original gives no finite values there")
        tolerance = tolerance_for(self._diff.narrowest_type(change.tensor), chosen, change.is_deep)
        within_tolerance = found.error <= tolerance
        if chosen is not None and (stimulus.is_primary or within_tolerance):
            passed = within_tolerance
        elif allowance.is_unstable or (allowance.holds and not within_tolerance and _is_noise(found, expected)):
            return unchecked(self._diff, change, "one rounding error changes the original's result there as much")
        else:
            passed = allowance.holds
        channel, place, channel_error, allowed = _worst_channel(change, allowance)
        if passed:
            note = (_ON_PROBES if stimulus.made_up else None) if within_tolerance else WITHIN_ROUNDING
        else:
            before = _SOMEWHERE_BEFORE if len(change.layers) > 1 else None
            rescaled = None if self._diff.rescaling.names.keys().isdisjoint(change.leaves) else _OR_A_WRONG_SCALE
            note = "; ".join(filter(None, (found.note, place, before or rescaled))) or None
        return Comparison(
            change.tensor,
            self._diff.label(change.culprit),
            change.culprit.proto.op_type,
            found.error,
            tolerance,
            passed,
            channel,
            note,
            channel_error,
            allowed if chosen is None else None,
            None if passed else _witness(change, stimulus),
            self._diff.written(change.culprit.outputs[0]),
        )


def unchecked(diff: Diff, change: Change, reason: str) -> Unchecked:
    return Unchecked(change.tensor, diff.label(change.culprit), reason)


def has_failed(verdict: Verdict | None) -> bool:
    return isinstance(verdict, Comparison) and not verdict.passed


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
