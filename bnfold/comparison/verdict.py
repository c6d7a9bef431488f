"""Turns the figures of a comparison into its verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil

from bnfold.comparison.result import CompareResult, Gate
from bnfold.measuring.goals import Figures, losses
from bnfold.measuring.options import Goals
from bnfold.measuring.result import MetricDrop
from bnfold.measuring.scores import fewest_samples, too_few_samples_error
from bnfold.measuring.tensor_errors import Z_95
from bnfold.wording import counted, listed


def with_verdict(
    result: CompareResult, goals: Goals, unjudged: Sequence[str], hint: str, first_broken: str | None
) -> CompareResult:
    """Check each goal, and return `result` with its gates, status and message set.

    `unjudged` lists what could not be measured; if it is not empty, no goal passes. `hint` says what to do about a
    failed goal. `first_broken` is the first tensor with a new NaN or infinity.
    """
    found = sorted(
        losses(Figures(result.outputs, result.metric, result.samples), goals, {}), key=lambda loss: -loss.amount
    )
    gates, failures = [], []
    for flag, limit in goals.by_flag.items():
        missed = [
            f"{loss.description} {flag} {limit:g}" for loss in found if loss.flag == flag and loss.amount > loss.allowed
        ]
        is_unscored = flag == "--max-drop" and result.metric is None
        gates.append(Gate(flag, limit, not (missed or unjudged or is_unscored)))
        failures += missed
    result = replace(result, gates=tuple(gates))
    if broken := [f"`{output.tensor}` has {output.problem}" for output in result.outputs if output.problem]:
        where = f"; it first appears at `{first_broken}`" if first_broken else ""
        message = f"{listed(broken)} in the second model alone{where}"
        return replace(result, status="gate-failed" if failures else "mismatch", message=message)
    if failures:
        return replace(result, status="gate-failed", message=f"{listed(failures, '; ')}; {hint}")
    if unjudged and (gates or not result.outputs):
        return replace(result, status="unverified", message=unjudged[0])
    return replace(
        result, warnings=(*result.warnings, *unjudged, *_uncertainty_warnings(result.metric, goals.max_drop))
    )


def _uncertainty_warnings(metric: MetricDrop | None, limit: float | None) -> list[str]:
    """A warning if --max-drop holds on these samples, but the confidence interval extends beyond it."""
    if metric is None or limit is None:
        return []
    low, high = metric.drop_interval
    # If the interval has no width, the rule of three widens it.
    high = high if low < high else min(100, high + 300 / metric.samples)
    cause = f"--max-drop {limit:g} holds on these samples, but on others the drop may reach {high:.2f} points"
    return [f"{cause}; give more samples to be sure"] if high > limit else []


def require_conclusive_drop(result: CompareResult, goals: Goals, total_for: Callable[[int], int] = int) -> None:
    """Raise InputError if there are too few samples to decide whether --max-drop holds.

    This applies only if the limit lies inside the confidence interval. The samples are then too few if the standard
    error exceeds the limit, or if there are fewer than `fewest_samples`. `total_for` converts a number of test samples
    to the number of samples that the user must supply.
    """
    metric, limit = result.metric, goals.max_drop
    if metric is None or limit is None or not all(gate.passed for gate in result.gates if gate.flag != "--max-drop"):
        return
    low, high = metric.drop_interval
    half_width = (high - low) / 2
    if low <= limit < high and (half_width > Z_95 * limit or metric.samples < fewest_samples(goals)):
        # An interval shrinks with the square root of the sample count. For top-1 accuracy, the width that remains when
        # no prediction changes shrinks faster, so it is left out here.
        unchanged = 100 * Z_95 / (metric.samples + 2) if goals.metric is None else 0
        needed = ceil(metric.samples * max(0, half_width**2 - unchanged**2) / limit**2)
        interval = f"on {counted(metric.samples, 'sample')}, the drop lies between {low:.2f} and {high:.2f}"
        needed = max(needed, fewest_samples(goals), metric.samples + 1)
        raise too_few_samples_error(goals, f"{interval} points, which", total_for(needed))
