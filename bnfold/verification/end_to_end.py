"""Runs both models end to end, in their own data types, and compares their outputs.

The changes have already been checked one by one. This finds what those checks can't: a file that doesn't run as a
whole, an overflow in float16, or a difference that the search for changes missed.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.facts import is_discontinuous
from bnfold.graph.analysis.operators import RANDOM, READS_SHAPE_ONLY
from bnfold.graph.dtypes import BFLOAT16, FLOAT16
from bnfold.graph.precision import Precision
from bnfold.graph.proto import all_nodes, label, text
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.distance import Distance, distance, is_finite
from bnfold.runtime.engine import Missing, Values, first_missing
from bnfold.runtime.runners import FIRST_GROWTH
from bnfold.runtime.sessions import Cause, RunError
from bnfold.verification.change_batch import TestInput
from bnfold.verification.context import STAGE_BYTES, Context
from bnfold.verification.error_bounds import MARGIN, Tolerance
from bnfold.verification.perturbation import Perturbation, measure_rounding
from bnfold.verification.result import Comparison
from bnfold.verification.threads import HALF_THE_CORES, is_small, start
from bnfold.verification.verdicts import WITHIN_ROUNDING
from bnfold.verification.whole_file import WholeFile

# A larger file is run in stages, so that its weights are not all in memory at once.
_LARGEST_RUN_WHOLE = 1 << 28
# The number of perturbed runs to try. One run that moves an output far enough explains its difference. If half of all
# runs do, the chance that 8 all miss is 1 in 256.
_MAX_DRAWS = 8
# After a discontinuity, an output doesn't move until a run happens to cross it. 32 runs suffice if a sixth of them do.
_MAX_DRAWS_AT_A_DISCONTINUITY = 32


class OutputChecker:
    """Compares the outputs of the two whole models, one input at a time."""

    def __init__(self, context: Context, diff: Diff, files: list[WholeFile]) -> None:
        self._context = context
        self._diff = diff
        self._files = files
        # onnxruntime can't compute in bfloat16, which has float32's range and so hides no overflow.
        self._as_stored = Precision(widened=context.precision.widened & {BFLOAT16})
        self._background_run: Future[Values | None] | None = None

    @contextmanager
    def running_in_background(self, feeds: Values) -> Iterator[None]:
        """Start the second model on another thread while the changes are checked, so that `compare` need not wait.

        That saves time only for a model of several stages. A model with a Loop is not started early: the Loop may never
        end, and checking the changes finds that out first.
        """
        model = self._files[1].model
        is_worthwhile = STAGE_BYTES < model.file_bytes <= _LARGEST_RUN_WHOLE and is_small(feeds, FIRST_GROWTH)
        with ThreadPoolExecutor(1) as thread:
            starts_now = is_worthwhile and all(node.op_type != "Loop" for node in all_nodes(model.proto))
            self._background_run = (
                start(thread, partial(self._run_whole, 1, feeds, HALF_THE_CORES)) if starts_now else None
            )
            yield

    def compare(self, real: TestInput, feeds: Values, expected: Values, changes_passed: bool) -> list[Comparison]:
        """Run the second model on one input, and compare each output with the original's.

        `feeds` is the input in the types that the models declare, and `real` describes it. `expected` holds the outputs
        that the original gave while the changes were checked. Rounding can excuse a difference only if
        `changes_passed`.
        """
        context, diff = self._context, self._diff
        context.tell("the outputs")
        context.engine.close_sessions()
        feeds = {name: self._as_stored.value(value) for name, value in feeds.items()}
        if FLOAT16 in context.precision.widened:
            expected = self._run_staged(0, feeds)
        actual = self._run_other(feeds, real.is_primary)
        measured = (self._measure(name, expected[name], actual[name]) for name in dict.fromkeys(diff.other.outputs))
        outputs = list(filter(None, measured))
        if not all(output.passed for output in outputs):
            on_users_data = real.is_primary and bool(context.options.run.inputs)
            outputs = [
                self._excused_by_discontinuity(output, actual[output.tensor], on_users_data) for output in outputs
            ]
            if changes_passed:
                outputs = self._excused_by_rounding(outputs, feeds, (expected, actual), real.is_primary)
                self._warn_if_amplified(outputs)
        return [output if output.passed else replace(output, witness=real.description) for output in outputs]

    def original_refuses(self, feeds: Values) -> bool:
        """Whether the original fails on this input when it runs as a whole. False for a file too large to try."""
        is_small_file = self._files[0].model.file_bytes <= _LARGEST_RUN_WHOLE
        return is_small_file and _has_run_failure(self._run_whole(0, feeds) or {})

    def _warn_if_amplified(self, outputs: list[Comparison]) -> None:
        if any(output.passed and output.error > output.tolerance for output in outputs):
            cause = "each changed tensor agrees, but the outputs differ, because the model amplifies rounding errors"
            hint = "" if self._context.options.run.inputs else "; pass --inputs to see whether it does so on your data"
            self._context.warnings["amplified"] = cause + hint

    def _run_other(self, feeds: Values, is_primary: bool) -> Values:
        """Run the second model, as a whole file if possible and otherwise in stages."""
        # Inputs at another size always run the whole file, which tests whether its declared shapes hold there too.
        whole = not is_primary or self._files[1].model.file_bytes <= _LARGEST_RUN_WHOLE
        actual = (
            (self._background_run.result() if self._background_run else self._run_whole(1, feeds)) if whole else None
        )
        if actual and _has_run_failure(actual) and self._original_fails(feeds):
            actual = None  # both fail as a whole, so the second model is not to blame
        return actual or self._run_staged(1, feeds)

    def _original_fails(self, feeds: Values) -> bool:
        return bool(self._files[0].error) or _has_run_failure(self._run_whole(0, feeds) or self._run_staged(0, feeds))

    def _run_whole(self, side: int, feeds: Values, threads: int = 0) -> Values | None:
        """Run one model's file in a single session. None if that isn't possible for a reason outside the model."""
        engine = self._context.engine
        flow, file = self._diff.flows[side], self._files[side]
        if engine.over_limit or self._as_stored.widened or isinstance(runner := file.load(threads), RunError):
            return None
        names = {value.name: name for value, name in zip(flow.graph.output, flow.outputs, strict=True)}
        runner.loop_seconds = engine.loop_seconds
        try:
            return {names[name]: value for name, value in runner.outputs(feeds).items()}
        except RunError as error:
            missing = Missing(f"the model fails as a whole ({error})", is_models_fault=True)
            return dict.fromkeys(flow.outputs, missing) if error.cause == Cause.INVALID else None

    def _run_staged(self, side: int, feeds: Values) -> Values:
        values = self._context.runner(self._diff.flows[side], self._as_stored).outputs_or_missing(feeds)
        self._context.engine.close_sessions()
        return values

    def _measure(self, name: str, expected: Any, actual: Any) -> Comparison | None:
        """Compare one output with its tolerance. If it can't be compared, add a warning and return None."""
        warnings = self._context.warnings
        if missing := first_missing([expected] if _is_run_failure(actual) else [expected, actual]):
            warnings.setdefault("skipped", f"the outputs were not all compared: {missing.reason}")
            return None
        if _is_run_failure(actual):
            found = Distance(np.inf, True, actual.reason)
        else:
            # Once the original overflows, where its NaNs end up is a matter of rounding.
            found = distance(expected, actual, (1,), finite_only=not is_finite(expected))
        if not found.has_evidence:
            warnings["empty"] = "some outputs were not compared: on these inputs they are empty or not finite"
            return None
        by_channel = found.sums.differences[found.sums.channels.along(1)] if found.sums else np.zeros(0)
        channel = int(by_channel.argmax()) if by_channel.any() else None
        node = self._diff.other.producers[name].proto
        tolerance = self._tolerance(name).limit
        passed = found.error <= tolerance
        return Comparison(
            name, label(node), node.op_type, found.error, tolerance, passed, channel, found.note, layer=text(name)
        )

    def _tolerance(self, name: str) -> Tolerance:
        return Tolerance.at(self._diff, name, self._context.options.tolerance, deep=True)

    @cached_property
    def _discontinuities(self) -> dict[str, Step]:
        return _discontinuities_on_the_way(self._diff)

    def _excused_by_discontinuity(self, output: Comparison, actual: Any, on_users_data: bool) -> Comparison:
        """Mark a differing output as passed, with a note, if it depends on a random or discontinuous operator.

        On the user's own data this applies only to a random operator. For a discontinuous one, `_excused_by_rounding`
        must show that rounding explains the difference.
        """
        step = self._discontinuities.get(output.tensor)
        if output.passed or step is None or _is_run_failure(actual) or (on_users_data and step.op not in RANDOM):
            return output
        note = f"not judged, because it depends on {step}, which is random or discontinuous"
        return replace(output, passed=True, note=note)

    def _excused_by_rounding(
        self, outputs: list[Comparison], feeds: Values, plain: tuple[Values, Values], is_primary: bool
    ) -> list[Comparison]:
        """Mark each differing output as passed if simulated rounding errors cause a comparable difference.

        `plain` holds both models' outputs without such errors.
        """

        def run(side: int, _: list[str], perturbation: Perturbation) -> Values:
            perturbation = perturbation.sparing(self._diff.flows[side], set(self._diff.flows[side].steps))
            perturbed = {name: perturbation.value(name, value) for name, value in feeds.items()}
            runner = self._context.runner(self._diff.flows[side], perturbation.precision(self._as_stored))
            return runner.outputs_or_missing(perturbed)

        estimates = {}
        for output in outputs:
            name = output.tensor
            has_discontinuity = name in self._discontinuities
            # Only a discontinuity lets rounding change a shape, or where NaN appears.
            may_be_rounding = output.error < np.inf or (has_discontinuity and not _is_run_failure(plain[1][name]))
            is_decided = output.passed or self._tolerance(name).verdict(output.error, is_primary) is not None
            if may_be_rounding and not is_decided:
                estimates[name] = _Amplification(output.error, has_discontinuity, plain[0][name], plain[1][name])
        measure_rounding(self._context, self._diff, estimates, run, times=MARGIN)
        explained = {name for name, estimate in estimates.items() if estimate.is_explained}
        return [
            replace(output, passed=True, note=WITHIN_ROUNDING) if output.tensor in explained else output
            for output in outputs
        ]


class _Amplification:
    """Decides whether rounding explains the difference between the models at one output.

    It does once a run with simulated rounding errors changes either model's output by 1 / MARGIN of that difference.
    """

    def __init__(self, error: float, has_discontinuity: bool, *plain: Any) -> None:
        self._most_draws = _MAX_DRAWS_AT_A_DISCONTINUITY if has_discontinuity else _MAX_DRAWS
        self._error = error
        self._plain = plain
        self._draws = 0
        self.is_explained = False

    def needs_a_draw(self) -> bool:
        return not self.is_explained and self._draws < self._most_draws

    def add_draw(self, perturbed: tuple[Any, Any]) -> None:
        self._draws += 1
        for before, after in zip(self._plain, perturbed, strict=True):
            if not isinstance(after, Missing):
                self.is_explained |= self._error <= MARGIN * distance(before, after, finite_only=True).error


def _is_run_failure(value: Any) -> bool:
    """Whether a value is missing because the model failed, and not because of a missing kernel or a limit."""
    return isinstance(value, Missing) and value.is_models_fault


def _has_run_failure(values: Values) -> bool:
    return any(map(_is_run_failure, values.values()))


def _discontinuities_on_the_way(diff: Diff) -> dict[str, Step]:
    """Find the tensors that have a random or discontinuous step between a change and themselves.

    Each tensor's name maps to the first such step.
    """
    flow = diff.other
    affected = {change.tensor for change in diff.changes}
    affected.update(name for change in diff.changes for step in change.other.steps for name in step.outputs)
    affected -= diff.facts[1].shape_tensors
    discontinuities: dict[str, Step] = {}
    for step in flow.steps:
        earlier = [discontinuities[name] for name in step.reads if name in discontinuities]
        is_affected = not affected.isdisjoint((*step.reads, *step.outputs))
        if is_affected and (earlier or step.op not in READS_SHAPE_ONLY):
            affected.update(step.outputs)
            if earlier or is_discontinuous(flow, [step]):
                discontinuities |= dict.fromkeys(step.outputs, earlier[0] if earlier else step)
    return discontinuities
