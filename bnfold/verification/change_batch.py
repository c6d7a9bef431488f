"""Runs both models' regions for a batch of changes on one test input, and gives a verdict on each change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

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
_FROM_HERE_ON = "it is the first layer whose values match nothing in the original, but the cause may lie in a later one"
_OR_A_WRONG_SCALE = "the cause may also be a wrong scale in the layer before it"
# Past this input a Sigmoid is within float32's epsilon of 0 or 1, which bounds its error in x * Sigmoid(x).
_SATURATED = 16
_TYPE_PRESERVING = ARITHMETIC | REARRANGING | {"Abs", "Clip", "Max", "Min", "Mod", "Neg"}
_MEANS = {"AveragePool", "GlobalAveragePool", "ReduceMean"}

# The results of the original, and those of the second model.
Results = tuple[Values, Values]


@dataclass(frozen=True)
class TestInput:
    """One set of values for the leaves of some changes.

    If the values are real, they also include the original's results for those changes.
    """

    values: Values
    # How a message refers to this input.
    description: str
    synthetic: bool = False
    # Whether it comes from --inputs or --runs. On such an input, --tolerance alone decides.
    is_primary: bool = False
    # The scale of synthetic values. Above 1 either model may overflow, so results that are not finite are ignored.
    amplitude: float = 1.0
    # Whether each channel is compared on its own, or the tensor as a whole.
    by_channel: bool = True
    # The leaf whose values were chosen to exercise a difference between the regions. A NaN or an infinity in it is
    # deliberate, so the results must agree even where they are not finite.
    chosen_leaf: str | None = None
    # A rewrite that is applied to the nodes of both regions before they run.
    edit: Edit | None = None


class ChangeBatch:
    """A group of changes whose regions run together, in one session for each model."""

    def __init__(self, context: Context, diff: Diff, changes: Sequence[Change]) -> None:
        self._context = context
        self._diff = diff
        self.changes = changes
        self._runners = cache(lambda edit: [RegionRunner(diff, side, changes, edit) for side in (0, 1)])
        self._is_smooth = cache(partial(is_smooth, diff))

    def judge(self, test_input: TestInput, results: Results | None = None) -> Verdicts:
        """Give a verdict on each change for one input. Pass the `results` of `run` if they are already known."""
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
        self._widen_by_rounding(bounds, test_input, (expected, actual))
        for change, bound in bounds.items():
            verdicts[change] = self._verdict(change, test_input, bound, expected[change.tensor])
            if has_passed(verdicts[change]) and (selector := self._empty_selection(change, test_input)):
                verdicts[change] = unchecked(
                    self._diff, change, f"{selector} selects nothing on the inputs that were tried"
                )
        return verdicts

    def run(self, test_input: TestInput) -> Results:
        """Compute the changed tensors in both models. For a real input, the original's values are already known."""
        runners = self._runners(test_input.edit)

        def run(side: int) -> Values:
            return self._context.run(runners[side], test_input.values, test_input.synthetic)

        if test_input.synthetic:
            return self._for_both(self.changes, test_input, run)
        original_has_no_results = all(isinstance(test_input.values[change.tensor], Missing) for change in self.changes)
        return test_input.values, test_input.values if original_has_no_results else run(1)

    def _widen_by_rounding(self, bounds: dict[Change, ErrorBound], test_input: TestInput, results: Results) -> None:
        """Widen each error bound that is exceeded, by the effect that simulated rounding errors have on its tensor."""
        expected, actual = results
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
            run = partial(self._run_perturbed, test_input)
            for_both = partial(self._for_both, changes, test_input)
            measure_rounding(self._context, self._diff, doubtful, run, for_both=for_both)

    def _for_both(self, changes: Sequence[Change], test_input: TestInput, run: Callable[[int], Values]) -> Results:
        steps = {step for change in changes for step in change.original.steps}
        return for_both_models(run, test_input.values, sum(self._diff.original.weight_bytes[step] for step in steps))

    def _empty_selection(self, change: Change, test_input: TestInput) -> Step | None:
        """A NonMaxSuppression or NonZero in the original's region that selects nothing on this input, if there is one.

        Two empty results agree whatever the regions do, so they are no evidence.
        """
        flow, precision = self._diff.original, self._context.precision
        for step in (step for step in change.original.steps if step.op in ("NonMaxSuppression", "NonZero")):
            steps = flow.region(step.outputs, self._diff.shared - {change.tensor}).steps
            found = self._context.engine.evaluate(flow, steps, step.outputs, test_input.values, precision, True)
            if getattr(found[step.outputs[0]], "size", 1) == 0:
                return step
        return None

    def _error_bound(self, change: Change, test_input: TestInput, expected: Any, actual: Any) -> ErrorBound:
        """Measure the distance between the two results, and set its initial bound, before rounding is simulated."""
        working_type = working_type_at(self._diff, change.tensor)
        smooth = partial(self._is_smooth, change)
        if isinstance(actual, Missing):
            return ErrorBound(expected, actual, Distance(np.inf, True, actual.reason), working_type, 0, smooth)
        axes = _channel_axes(change, expected) if test_input.by_channel else ()
        found = distance(expected, actual, axes, finite_only=test_input.amplitude > 1)
        leaves = (test_input.values[name] for name in change.leaves)
        if found.note and found.sums and not test_input.chosen_leaf and not all(map(is_finite, leaves)):
            # With an infinity in the input, the order of the operations decides which results become NaN.
            found = distance(expected, actual, axes, finite_only=True)
        # A subnormal weight has few digits, and large inputs magnify its error.
        floor = FLOATS[working_type].smallest_normal * test_input.amplitude
        if _has_other_approximations(change) and is_float(expected) and is_finite(expected):
            largest = min(abs_max(expected), _SATURATED * max(1, test_input.amplitude))
            floor = max(floor, 2 * FLOATS[working_type].epsilon * largest)
        summation_error = _terms_per_mean(change, test_input, expected) * FLOATS[working_type].epsilon / 2
        relative = max(summation_error, _rounding_of_16_bit_constants(self._diff, change))
        return ErrorBound(expected, actual, found, working_type, floor, smooth, relative)

    def _run_perturbed(
        self, test_input: TestInput, side: int, tensors: list[str], perturbation: Perturbation
    ) -> Values:
        """Run one model's regions for these tensors, with simulated rounding errors in their inputs and constants."""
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
        """Turn a finished error bound into a verdict, with the details that a report shows."""
        found = bound.found
        tolerance = self._tolerance(change)
        # A region without inputs always gives the same result, so even an empty one, such as a new cache, counts.
        if not found.has_evidence and any(region.leaves for region in change.regions):
            return unchecked(self._diff, change, "the original gives no finite values there")
        within_tolerance = found.error <= tolerance.limit
        if (passed := tolerance.verdict(found.error, test_input.is_primary)) is None:
            if bound.is_unstable or (bound.holds and not within_tolerance and _is_too_noisy(found, expected)):
                return unchecked(
                    self._diff,
                    change,
                    "rounding errors alone change the original's result there as much as the models differ",
                )
            passed = bound.holds
        worst = _worst_channel(change, bound)
        if not passed:
            note = "; ".join(filter(None, (found.note, worst.place, self._other_possible_causes(change)))) or None
        elif not within_tolerance:
            note = WITHIN_ROUNDING
        else:
            note = _ON_SYNTHETIC if test_input.synthetic else None
        return Comparison(
            tensor=change.tensor,
            node=self._diff.label(change.named_step),
            layer=self._diff.written(change.named_step.outputs[0]),
            op_type=change.named_step.proto.op_type,
            error=found.error,
            tolerance=tolerance.limit,
            passed=passed,
            channel=worst.channel,
            note=note,
            channel_error=worst.error,
            allowance=None if tolerance.is_chosen else worst.allowed,
            original_node=label(change.named_in_original.proto),
            witness=None if passed else _witness(change, test_input),
        )

    def _other_possible_causes(self, change: Change) -> str | None:
        """A note on which nodes, besides the one that the report names, may have caused a failure."""
        if len(change.layers) > 1 and change.odd_step is None:
            return _FROM_HERE_ON if change.suspect else _SOMEWHERE_BEFORE
        return None if self._diff.pairing.rescaled.isdisjoint(change.leaves) else _OR_A_WRONG_SCALE


def is_smooth(diff: Diff, change: Change) -> bool:
    """Whether both regions are free of discontinuous and random operators."""
    sides = zip(diff.flows, change.regions, strict=True)
    return not any(is_discontinuous(flow, region.steps) for flow, region in sides)


def name_and_shape(name: str, value: Any) -> str:
    return f"`{name}`" + (f" {list(value.shape)}" if isinstance(value, np.ndarray) else "")


def _is_integer_arithmetic(change: Change, expected: Any) -> bool:
    """Whether the original's region computes in integers throughout.

    It then rounds nothing, so the second model's result must be exact too.
    """
    keeps_type = all(step.op in _TYPE_PRESERVING for step in change.original.steps)
    return keeps_type and isinstance(expected, np.ndarray) and expected.dtype.kind in "iu"


def _has_other_approximations(change: Change) -> bool:
    """Whether only one of the regions uses some operator that onnxruntime approximates, such as Sigmoid."""
    first, second = ({step.proto.op_type for step in region.steps} & APPROXIMATED for region in change.regions)
    return first != second


def _terms_per_mean(change: Change, test_input: TestInput, expected: Any) -> float:
    """The number of values in each mean, if the regions average with different operators. Otherwise 0.

    Such operators add the values in different orders, and the worst rounding error grows with that number.
    """
    first, second = ({step.op for step in region.steps} & _MEANS for region in change.regions)
    if not (first and second) or first == second:
        return 0
    return float(max(np.size(test_input.values[name]) for name in change.leaves) / max(1, np.size(expected)))


def _rounding_of_16_bit_constants(diff: Diff, change: Change) -> float:
    """The relative error to allow for 16-bit constants, before any run with simulated rounding errors.

    It is one 16-bit rounding error if both regions are affine, and the float constants in the second model's region are
    all float16 or all bfloat16. Otherwise it is 0.
    """
    if SIXTEEN_BIT.isdisjoint(diff.facts[1].float_types):
        return 0
    stored = diff.other.constants_of(name for step in change.other.steps for name in step.reads)[1]
    types = {diff.other.stored[name].data_type for name in stored if name in diff.other.stored} & FLOATS.keys()
    return ROUNDING[types.pop()] if types in ({FLOAT16}, {BFLOAT16}) and is_affine(diff, change) else 0


def _why_incomparable(change: Change, test_input: TestInput, expected: Any, actual: Any) -> str | None:
    """Why the results can't be compared, or None if they can.

    Also None if only the second model fails, through its own fault, since that is a mismatch.
    """
    # If the original can't compute a leaf, the second model is not to blame.
    lacking = [expected, *(test_input.values[name] for name in change.other.leaves)]
    if isinstance(actual, Missing) and not actual.is_models_fault:
        lacking.append(actual)
    missing = first_missing(lacking)
    return missing.reason if missing else None


def _channel_axes(change: Change, expected: Any) -> Sequence[int]:
    """The axes along which to compare channels: axis 1 after a layer such as Conv, and otherwise every axis."""
    if {region.steps[-1].proto.op_type for region in change.regions} <= CHANNELS_FIRST_LAYERS:
        return (1,)
    values = as_array(expected)
    return range(0 if values is None else values.ndim)


def _is_too_noisy(found: Distance, expected: Any) -> bool:
    """Whether the relative difference is too large to be evidence of agreement, even if rounding explains it."""
    values = as_array(expected)
    if values is None or not is_float(values) or found.sums is None:
        return found.error > MAX_NOISE
    size = np.square(values[np.isfinite(values)], dtype=np.float64).sum() * found.sums.channels.axis_count
    return bool(found.sums.differences.sum() > MAX_NOISE**2 * size)


class _WorstChannel(NamedTuple):
    """The channel whose error is largest relative to its bound."""

    # Its index, if it lies on the usual channel axis. Otherwise `place` says where it lies, in words.
    channel: int | None = None
    place: str | None = None
    # Its relative error, and the relative error that rounding allows.
    error: float | None = None
    allowed: float | None = None


def _worst_channel(change: Change, bound: ErrorBound) -> _WorstChannel:
    """Find the channel with the largest error relative to its bound.

    It is taken from the usual channel axis, unless all channels there pass and a slice along another axis fails.
    """
    if bound.found.sums is None:
        return _WorstChannel()
    channels, differences, magnitudes = bound.found.sums
    excess = bound.excess
    usual = channels.along(change.channel_axis)
    on_usual_axis = usual.stop > usual.start and (bound.holds or excess[usual].max() > 1)
    worst = usual.start + int(excess[usual].argmax()) if on_usual_axis else int(excess.argmax())
    if not differences[worst]:
        return _WorstChannel(error=0.0)
    error = float(np.sqrt(differences[worst] / (magnitudes[worst] or differences[worst])))
    allowed = float(error / excess[worst]) if np.isfinite(error) and excess[worst] else None
    if on_usual_axis:
        return _WorstChannel(channel=worst - usual.start, error=error, allowed=allowed)
    location = channels.locate(worst)
    place = location and f"at index {location[1]} of axis {location[0]}"
    return _WorstChannel(place=place, error=error, allowed=allowed)


def _witness(change: Change, test_input: TestInput) -> str:
    """Describe the input on which a change failed, for a message."""
    if not test_input.synthetic:
        return test_input.description
    leaves = [test_input.chosen_leaf] if test_input.chosen_leaf else change.leaves
    return f"{test_input.description} in {listed(name_and_shape(name, test_input.values[name]) for name in leaves)}"
