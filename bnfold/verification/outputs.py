"""Runs both models end to end, in their own types, and compares their outputs.

The changes were already checked one by one. This finds what that can't: a file that doesn't run as a whole, an overflow
in float16, or a difference that the search for changes missed.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bnfold.analysis.dataflow import Step
from bnfold.analysis.facts import is_discontinuous
from bnfold.analysis.operators import RANDOM, READS_SHAPE_ONLY
from bnfold.model.dtypes import BFLOAT16, FLOAT16
from bnfold.model.precision import Precision
from bnfold.model.proto import label, text
from bnfold.pairing.diff import Diff
from bnfold.pairing.distance import Distance, distance, is_finite
from bnfold.results import Comparison
from bnfold.runtime.engine import Missing, Values
from bnfold.runtime.sessions import Cause, RunError
from bnfold.verification.context import Context
from bnfold.verification.error_bounds import MARGIN
from bnfold.verification.judge import WITHIN_ROUNDING, TestInput
from bnfold.verification.loading import WholeFile
from bnfold.verification.perturbation import Perturbation, measure_rounding
from bnfold.verification.tolerance import Tolerance

# A larger file is run in stages, which don't hold all its weights in memory.
_LARGEST_RUN_WHOLE = 1 << 28
_MAX_DRAWS = 8
# There, the response is zero until a draw happens to cross it.
_MAX_DRAWS_AT_A_DISCONTINUITY = 32


class OutputChecker:
    def __init__(self, context: Context, diff: Diff, files: list[WholeFile]) -> None:
        self._context, self._diff, self._files = context, diff, files
        # onnxruntime can't compute in bfloat16, which has float32's range and so hides no overflow.
        self._as_stored = Precision(widened=context.precision.widened & {BFLOAT16})

    def compare(self, real: TestInput, feeds: Values, expected: Values, changes_passed: bool) -> list[Comparison]:
        """`expected` is what the original gave while the changes were judged, and `feeds` is in the inputs' types."""
        context, diff = self._context, self._diff
        context.tell("the outputs")
        context.engine.close_sessions()
        feeds = {name: self._as_stored.value(value) for name, value in feeds.items()}
        if FLOAT16 in context.precision.widened:
            expected = self._run(0, feeds, whole=False)
        actual = self._run_other(feeds, real.is_primary)
        results = [each for name in dict.fromkeys(diff.other.outputs) for each in self._measure(name, expected, actual)]
        if not all(each.passed for each in results):
            results = self._excuse_discontinuities(
                results, actual, real.is_primary and bool(context.options.run.inputs)
            )
            if changes_passed:
                results = self._excuse_rounding(results, feeds, (expected, actual), real.is_primary)
            if changes_passed and any(each.passed and each.error > each.tolerance for each in results):
                hint = "" if context.options.run.inputs else "; pass --inputs to see whether it does so on your data"
                context.warnings["amplified"] = (
                    f"each changed tensor agrees, but the outputs differ, "
                    f"because the model amplifies rounding errors{hint}"
                )
        return [each if each.passed else replace(each, witness=real.description) for each in results]

    def _run_other(self, feeds: Values, is_primary: bool) -> Values:
        # Declared shapes can be wrong at another size, so those runs load the whole file.
        whole = not is_primary or self._files[1].model.file_bytes <= _LARGEST_RUN_WHOLE
        actual = self._run(1, feeds, whole)
        if whole and any(map(_is_fault, actual.values())):
            # If the original fails as a whole too, the second model is not to blame.
            original_fails = isinstance(self._files[0].loaded, RunError)
            if original_fails or any(map(_is_fault, self._run(0, feeds, whole).values())):
                return self._run(1, feeds, whole=False)
        return actual

    def _run(self, side: int, feeds: Values, whole: bool) -> Values:
        engine, flow, file = self._context.engine, self._diff.flows[side], self._files[side]
        runner = file.loaded if whole and not engine.over_limit and not self._as_stored.widened else None
        if runner and not isinstance(runner, RunError):
            names = {value.name: name for value, name in zip(flow.graph.output, flow.outputs, strict=True)}
            runner.loop_seconds = engine.loop_seconds
            try:
                return {names[name]: value for name, value in runner.outputs(feeds).items()}
            except RunError as error:
                if error.cause == Cause.INVALID:
                    return dict.fromkeys(
                        flow.outputs, Missing(f"the model fails as a whole ({error})", is_models_fault=True)
                    )
            finally:
                del runner
                file.close()
        values = self._context.runner(flow, self._as_stored).outputs_or_missing(feeds)
        engine.close_sessions()
        return values

    def _measure(self, name: str, expected: Values, actual: Values) -> Iterator[Comparison]:
        want, got, warnings = expected[name], actual[name], self._context.warnings
        if isinstance(missing := want, Missing) or (isinstance(missing := got, Missing) and not _is_fault(got)):
            warnings.setdefault("skipped", f"the outputs were not all compared: {missing.reason}")
            return
        # Once the original overflows, where its NaNs end up is a matter of rounding.
        overflows = not is_finite(want)
        found = (
            Distance(np.inf, True, got.reason) if _is_fault(got) else distance(want, got, (1,), finite_only=overflows)
        )
        if not found.has_evidence:
            warnings["empty"] = "some outputs were not compared: on these inputs they are empty or not finite"
            return
        tolerance = self._tolerance(name).limit
        by_channel = found.channels and found.differences is not None and found.differences[found.channels.along(1)]
        channel = int(by_channel.argmax()) if isinstance(by_channel, np.ndarray) and by_channel.any() else None
        node = self._diff.other.producers[name].proto
        passed = found.error <= tolerance
        yield Comparison(
            name, label(node), node.op_type, found.error, tolerance, passed, channel, found.note, layer=text(name)
        )

    def _tolerance(self, name: str) -> Tolerance:
        return Tolerance.at(self._diff, name, self._context.options.tolerance, deep=True)

    def _excuse_discontinuities(
        self, results: list[Comparison], actual: Values, on_users_data: bool
    ) -> list[Comparison]:
        """On the user's own data, only a random operator is an excuse. Any other needs a measurement."""
        behind = _behind_a_discontinuity(self._diff)
        if on_users_data:
            behind = {name: step for name, step in behind.items() if step.op in RANDOM}
        return [
            replace(
                each,
                passed=True,
                note=f"not judged, because it depends on {behind[each.tensor]}, which is random or discontinuous",
            )
            if not each.passed and each.tensor in behind and not _is_fault(actual[each.tensor])
            else each
            for each in results
        ]

    def _excuse_rounding(
        self, results: list[Comparison], feeds: Values, plain: tuple[Values, Values], is_primary: bool
    ) -> list[Comparison]:
        """Pass the outputs that move as far when each model is given errors as large as its changes may have."""

        def run(side: int, _: list[str], perturbation: Perturbation) -> Values:
            perturbation = perturbation.sparing(self._diff.flows[side], set(self._diff.flows[side].steps))
            perturbed = {name: perturbation.value(name, value) for name, value in feeds.items()}
            runner = self._context.runner(self._diff.flows[side], perturbation.precision(self._as_stored))
            return runner.outputs_or_missing(perturbed)

        behind = _behind_a_discontinuity(self._diff)
        estimates = {
            each.tensor: _Amplification(each.error, each.tensor in behind, plain[0][each.tensor], plain[1][each.tensor])
            for each in results
            if not each.passed
            and (each.error < np.inf or (each.tensor in behind and not _is_fault(plain[1][each.tensor])))
            and self._tolerance(each.tensor).verdict(each.error, is_primary) is None
        }
        measure_rounding(self._context, self._diff, estimates, run, times=MARGIN, in_turns=True)
        explained = {name for name, each in estimates.items() if each.is_explained}
        return [
            replace(each, passed=True, note=WITHIN_ROUNDING) if each.tensor in explained else each for each in results
        ]


class _Amplification:
    """Whether rounding errors grow, on their way to an output, into the difference between the two models."""

    def __init__(self, error: float, may_jump: bool, *plain: Any) -> None:
        self._most_draws = _MAX_DRAWS_AT_A_DISCONTINUITY if may_jump else _MAX_DRAWS
        self._error, self._plain, self._draws, self.is_explained = error, plain, 0, False

    def needs_a_draw(self) -> bool:
        return not self.is_explained and self._draws < self._most_draws

    def add_draw(self, perturbed: tuple[Any, Any]) -> None:
        self._draws += 1
        for before, after in zip(self._plain, perturbed, strict=True):
            if not isinstance(after, Missing):
                self.is_explained |= self._error <= MARGIN * distance(before, after, finite_only=True).error


def _is_fault(value: Any) -> bool:
    return isinstance(value, Missing) and value.is_models_fault


def _behind_a_discontinuity(diff: Diff) -> dict[str, Step]:
    """For each tensor that a change reaches through a random or discontinuous step, that step."""
    flow, reached = diff.other, {change.tensor for change in diff.changes}
    reached.update(name for change in diff.changes for step in change.other.steps for name in step.outputs)
    reached -= diff.facts[1].shape_tensors
    behind: dict[str, Step] = {}
    for step in flow.steps:
        discontinuity = next((behind[name] for name in step.reads if name in behind), None)
        touched = not reached.isdisjoint((*step.reads, *step.outputs))
        if touched and (discontinuity or step.op not in READS_SHAPE_ONLY):
            reached.update(step.outputs)
            if discontinuity := discontinuity or (step if is_discontinuous(flow, [step]) else None):
                behind |= dict.fromkeys(step.outputs, discontinuity)
    return behind
