"""Compares a batch of changes on one test input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.facts import is_discontinuous
from bnfold.graph.analysis.operators import APPROXIMATED, ARITHMETIC, CHANNELS_FIRST_LAYERS, REARRANGING
from bnfold.graph.dtypes import BFLOAT16, FLOAT16, FLOATS, SIXTEEN_BIT, is_float
from bnfold.graph.proto import label
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.distance import Distance, abs_max, as_array, distance, is_finite
from bnfold.measuring.pairing.region_runner import Edit, RegionRunner
from bnfold.runtime.engine import Missing, Values, first_missing
from bnfold.verification.context import Context
from bnfold.verification.error_bounds import MAX_NOISE, ROUNDING, ErrorBound, Tolerance, working_type_at
from bnfold.verification.perturbation import Perturbation, measure_rounding
from bnfold.verification.probes.boundary_inputs import is_affine
from bnfold.verification.result import Comparison, Unchecked
from bnfold.verification.threads import for_both_models
from bnfold.verification.verdicts import WITHIN_ROUNDING, Verdicts, has_passed, unchecked
from bnfold.wording import listed

_ON_SYNTHETIC = "measured on random values fed to this part of the model"
_SOMEWHERE_BEFORE = "the cause may lie in any of the layers before it, back to the last tensor that both models have"
_FROM_HERE_ON = "it is the first layer whose values have no partner, and the cause may also lie in one after it"
_OR_A_WRONG_SCALE = "a wrong scale in the layer before it would show here too"
# Past this input a Sigmoid is within float32's epsilon of 0 or 1, which bounds its error in x * Sigmoid(x).
_SATURATED = 16
_KEEPS_TYPE = ARITHMETIC | REARRANGING | {"Abs", "Clip", "Max", "Min", "Mod", "Neg"}
_MEANS = {"AveragePool", "GlobalAveragePool", "ReduceMean"}

# The original's and the second model's.
Results = tuple[Values, Values]


@dataclass(frozen=True)
class TestInput:
    """Values for the leaves of some changes. Real ones include the original's results for those changes."""

    values: Values
    # What to call it in a message.
    description: str
    synthetic: bool = False
    # Whether it comes from --inputs or --runs, to which --tolerance applies.
    is_primary: bool = False
    # The scale of synthetic values. Above 1, either model may overflow, which is then ignored.
    amplitude: float = 1.0
    by_channel: bool = True
    # The leaf whose values were chosen to reach a difference. A NaN or an infinity there is what is being tested.
    chosen_leaf: str | None = None
    # Applied to the steps of both regions.
    edit: Edit | None = None


class ChangeBatch:
    """Changes that run together, in one session for each model."""

    def __init__(self, context: Context, diff: Diff, changes: Sequence[Change]) -> None:
        self._context, self._diff, self.changes = context, diff, changes
        self._runners = cache(lambda edit: [RegionRunner(diff, side, changes, edit) for side in (0, 1)])
        self._is_smooth = cache(partial(is_smooth, diff))

    def judge(self, test_input: TestInput, results: Results | None = None) -> Verdicts:
        """`results` are those of `run`, if they are known already."""
        if not self.changes:
            return {}
        expected, actual = results or self.run(test_input)
        verdicts: Verdicts = {}
        bounds: dict[Change, ErrorBound] = {}
        for change in self.changes:
            want, got = expected[change.tensor], actual[change.tensor]
            if reason := _why_incomparable(change, test_input, want, got):
                verdicts[change] = unchecked(self._diff, change, reason)
            else:
                bounds[change] = self._error_bound(change, test_input, want, got)
        doubtful = {
            change.tensor: bound
            for change, bound in bounds.items()
            if not bound.holds
            and bound.found.has_evidence
            and not _is_integer_arithmetic(change, expected[change.tensor])
            and not isinstance(actual[change.tensor], Missing)
            and self._tolerance(change).verdict(bound.found.error, test_input.is_primary) is None
        }
        if doubtful:
            changes = [change for change in self.changes if change.tensor in doubtful]
            run, for_both = partial(self._run_perturbed, test_input), partial(self._for_both, changes, test_input)
            measure_rounding(self._context, self._diff, doubtful, run, for_both=for_both)
        for change, bound in bounds.items():
            verdicts[change] = self._verdict(change, test_input, bound, expected[change.tensor])
            if has_passed(verdicts[change]) and (idle := self._selector_without_result(change, test_input)):
                verdicts[change] = unchecked(self._diff, change, f"{idle} selects nothing on the inputs tried")
        return verdicts

    def run(self, test_input: TestInput) -> Results:
        runners = self._runners(test_input.edit)

        def run(side: int) -> Values:
            return self._context.run(runners[side], test_input.values, test_input.synthetic)

        if test_input.synthetic:
            return self._for_both(self.changes, test_input, run)
        is_pointless = all(isinstance(test_input.values[change.tensor], Missing) for change in self.changes)
        return test_input.values, test_input.values if is_pointless else run(1)

    def _for_both(self, changes: Sequence[Change], test_input: TestInput, run: Callable[[int], Values]) -> Results:
        steps = {step for change in changes for step in change.original.steps}
        return for_both_models(run, test_input.values, sum(self._diff.original.weight_bytes[step] for step in steps))

    def _selector_without_result(self, change: Change, test_input: TestInput) -> Step | None:
        """Two regions that both found nothing may differ in what they would find."""
        flow, precision = self._diff.original, self._context.precision
        for step in (step for step in change.original.steps if step.op in ("NonMaxSuppression", "NonZero")):
            steps = flow.region(step.outputs, self._diff.shared - {change.tensor}).steps
            found = self._context.engine.evaluate(flow, steps, step.outputs, test_input.values, precision, True)
            if getattr(found[step.outputs[0]], "size", 1) == 0:
                return step
        return None

    def _error_bound(self, change: Change, test_input: TestInput, expected: Any, actual: Any) -> ErrorBound:
        working_type, smooth = working_type_at(self._diff, change.tensor), partial(self._is_smooth, change)
        if isinstance(actual, Missing):
            return ErrorBound(expected, actual, Distance(np.inf, True, actual.reason), working_type, 0, smooth)
        axes = _channel_axes(change, expected) if test_input.by_channel else ()
        found = distance(expected, actual, axes, finite_only=test_input.amplitude > 1)
        leaves = (test_input.values[name] for name in change.leaves)
        if found.note and found.sums and not test_input.chosen_leaf and not all(map(is_finite, leaves)):
            # Where an infinity turns into NaN depends on the order of the steps.
            found = distance(expected, actual, axes, finite_only=True)
        # A subnormal weight has few digits, and large inputs magnify its error.
        floor = FLOATS[working_type].smallest_normal * test_input.amplitude
        if _has_other_approximations(change) and is_float(expected) and is_finite(expected):
            largest = min(abs_max(expected), _SATURATED * max(1, test_input.amplitude))
            floor = max(floor, 2 * FLOATS[working_type].epsilon * largest)
        of_a_sum = _terms_summed_otherwise(change, test_input, expected) * FLOATS[working_type].epsilon / 2
        relative = max(of_a_sum, _rounding_of_all(self._diff, change))
        return ErrorBound(expected, actual, found, working_type, floor, smooth, relative)

    def _run_perturbed(
        self, test_input: TestInput, side: int, tensors: list[str], perturbation: Perturbation
    ) -> Values:
        changes = [change for change in self.changes if change.tensor in tensors]
        runner = RegionRunner(self._diff, side, changes, test_input.edit)
        steps = {step for change in changes for step in change.regions[side].steps}
        perturbation = perturbation.sparing(self._diff.flows[side], steps)
        values = {name: perturbation.value(name, test_input.values[name]) for name in runner.leaves}
        return self._context.run(runner, values, True, perturbation.precision(self._context.precision))

    def _tolerance(self, change: Change) -> Tolerance:
        return Tolerance.at(self._diff, change.tensor, self._context.options.tolerance, change.is_deep)

    def _verdict(
        self, change: Change, test_input: TestInput, bound: ErrorBound, expected: Any
    ) -> Comparison | Unchecked:
        found, tolerance = bound.found, self._tolerance(change)
        # A constant, such as an empty cache, has no other values to show.
        if not found.has_evidence and any(region.leaves for region in change.regions):
            return unchecked(self._diff, change, "the original gives no finite values there")
        within_tolerance = found.error <= tolerance.limit
        if (passed := tolerance.verdict(found.error, test_input.is_primary)) is None:
            if bound.is_unstable or (bound.holds and not within_tolerance and _is_noise(found, expected)):
                return unchecked(
                    self._diff, change, "the original is so sensitive there that one rounding error changes it as much"
                )
            passed = bound.holds
        channel, place, channel_error, allowed = _worst_channel(change, bound)
        if passed:
            note = (_ON_SYNTHETIC if test_input.synthetic else None) if within_tolerance else WITHIN_ROUNDING
        else:
            note = "; ".join(filter(None, (found.note, place, self._other_suspects(change)))) or None
        return Comparison(
            tensor=change.tensor,
            node=self._diff.label(change.named_step),
            layer=self._diff.written(change.named_step.outputs[0]),
            op_type=change.named_step.proto.op_type,
            error=found.error,
            tolerance=tolerance.limit,
            passed=passed,
            channel=channel,
            note=note,
            channel_error=channel_error,
            allowance=None if tolerance.is_chosen else allowed,
            original_node=label(change.named_in_original.proto),
            witness=None if passed else _counterexample(change, test_input),
        )

    def _other_suspects(self, change: Change) -> str | None:
        """Where else the cause of a failure may lie."""
        if len(change.layers) > 1 and change.odd_step is None:
            return _FROM_HERE_ON if change.suspect else _SOMEWHERE_BEFORE
        return None if self._diff.pairing.rescaled.isdisjoint(change.leaves) else _OR_A_WRONG_SCALE


def is_smooth(diff: Diff, change: Change) -> bool:
    sides = zip(diff.flows, change.regions, strict=True)
    return not any(is_discontinuous(flow, region.steps) for flow, region in sides)


def described(name: str, value: Any) -> str:
    return f"`{name}`" + (f" {list(value.shape)}" if isinstance(value, np.ndarray) else "")


def _is_integer_arithmetic(change: Change, expected: Any) -> bool:
    """Then the original rounds nothing, so rounding in the second model is no excuse."""
    keeps_type = all(step.op in _KEEPS_TYPE for step in change.original.steps)
    return keeps_type and isinstance(expected, np.ndarray) and expected.dtype.kind in "iu"


def _has_other_approximations(change: Change) -> bool:
    first, second = ({step.proto.op_type for step in region.steps} & APPROXIMATED for region in change.regions)
    return first != second


def _terms_summed_otherwise(change: Change, test_input: TestInput, expected: Any) -> float:
    """Two operators add the same terms in another order, and each addition may round the same way."""
    first, second = ({step.op for step in region.steps} & _MEANS for region in change.regions)
    if not (first and second) or first == second:
        return 0
    return float(max(np.size(test_input.values[name]) for name in change.leaves) / max(1, np.size(expected)))


def _rounding_of_all(diff: Diff, change: Change) -> float:
    """If an affine region has only 16-bit constants, their rounding can move a result by one rounding error."""
    if SIXTEEN_BIT.isdisjoint(diff.facts[1].float_types):
        return 0
    stored = diff.other.constants_of(name for step in change.other.steps for name in step.reads)[1]
    types = {diff.other.stored[name].data_type for name in stored if name in diff.other.stored} & FLOATS.keys()
    return ROUNDING[types.pop()] if types in ({FLOAT16}, {BFLOAT16}) and is_affine(diff, change) else 0


def _why_incomparable(change: Change, test_input: TestInput, expected: Any, actual: Any) -> str | None:
    # If the original can't compute a leaf, that is not the other model's fault.
    lacking = [expected, *(test_input.values[name] for name in change.other.leaves)]
    if isinstance(actual, Missing) and not actual.is_models_fault:
        lacking.append(actual)
    missing = first_missing(lacking)
    return missing.reason if missing else None


def _channel_axes(change: Change, expected: Any) -> Sequence[int]:
    """Unless a layer says where the channels lie, a slice along any axis may be one."""
    if {region.steps[-1].proto.op_type for region in change.regions} <= CHANNELS_FIRST_LAYERS:
        return (1,)
    values = as_array(expected)
    return range(0 if values is None else values.ndim)


def _is_noise(found: Distance, expected: Any) -> bool:
    """Whether the difference is a sizeable part of the values themselves."""
    values = as_array(expected)
    if values is None or not is_float(values) or found.sums is None:
        return found.error > MAX_NOISE
    size = np.square(values[np.isfinite(values)], dtype=np.float64).sum() * found.sums.channels.axis_count
    return bool(found.sums.differences.sum() > MAX_NOISE**2 * size)


def _worst_channel(change: Change, bound: ErrorBound) -> tuple[int | None, str | None, float | None, float | None]:
    """The worst channel's index, or else its place in words; its relative error; and what is allowed there."""
    if bound.found.sums is None:
        return None, None, None, None
    (channels, differences, magnitudes), excess = bound.found.sums, bound.excess
    usual = channels.along(change.channel_axis)
    on_usual_axis = usual.stop > usual.start and (bound.holds or excess[usual].max() > 1)
    worst = usual.start + int(excess[usual].argmax()) if on_usual_axis else int(excess.argmax())
    if not differences[worst]:
        return None, None, 0.0, None
    error = float(np.sqrt(differences[worst] / (magnitudes[worst] or differences[worst])))
    allowed = float(error / excess[worst]) if np.isfinite(error) and excess[worst] else None
    if on_usual_axis:
        return worst - usual.start, None, error, allowed
    place = channels.locate(worst)
    return None, place and f"at index {place[1]} of axis {place[0]}", error, allowed


def _counterexample(change: Change, test_input: TestInput) -> str:
    if not test_input.synthetic:
        return test_input.description
    leaves = [test_input.chosen_leaf] if test_input.chosen_leaf else change.leaves
    return f"{test_input.description} in {listed(described(name, test_input.values[name]) for name in leaves)}"
