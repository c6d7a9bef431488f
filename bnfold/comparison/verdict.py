"""Turns the figures of a comparison into its verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil

from bnfold.comparison.result import CompareResult, Gate
from bnfold.measuring.goals import Figures, losses
from bnfold.measuring.options import Goals
from bnfold.measuring.result import MetricDrop
from bnfold.measuring.scores import fewest_samples, too_few_samples
from bnfold.measuring.tensor_errors import DEVIATIONS
from bnfold.wording import counted, listed


def gated(
    result: CompareResult, goals: Goals, unjudged: Sequence[str], hint: str, first_broken: str | None
) -> CompareResult:
    """`unjudged` says what could not be measured, which no gate passes. `hint` says what to do about a failed gate."""
    found = sorted(
        losses(Figures(result.outputs, result.metric, result.samples), goals, {}), key=lambda loss: -loss.amount
    )
    gates, failures = [], []
    for flag, limit in goals.by_flag.items():
        missed = [
            f"{loss.words} {flag} {limit:g}" for loss in found if loss.flag == flag and loss.amount > loss.allowed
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
    return replace(result, warnings=(*result.warnings, *unjudged, *_doubts(result.metric, goals.max_drop)))


def _doubts(metric: MetricDrop | None, limit: float | None) -> list[str]:
    if metric is None or limit is None:
        return []
    low, high = metric.drop_interval
    # If the interval has no width, the rule of three widens it.
    high = high if low < high else min(100, high + 300 / metric.samples)
    cause = f"--max-drop {limit:g} holds on these samples, but on others the drop may reach {high:.2f} points"
    return [f"{cause}; give more samples to be sure"] if high > limit else []


def require_telling(result: CompareResult, goals: Goals, to_give: Callable[[int], int] = int) -> None:
    """The samples are too few if their interval holds the limit, and a standard error alone exceeds it.

    `to_give` tells how many samples the user must give for a number of them to be judged.
    """
    metric, limit = result.metric, goals.max_drop
    if metric is None or limit is None or not all(gate.passed for gate in result.gates if gate.flag != "--max-drop"):
        return
    low, high = metric.drop_interval
    reach = (high - low) / 2
    if low <= limit < high and (reach > DEVIATIONS * limit or metric.samples < fewest_samples(goals)):
        # An interval shrinks with the root of the samples. What top-1's has with no changed answer shrinks faster.
        unchanged = 100 * DEVIATIONS / (metric.samples + 2) if goals.metric is None else 0
        needed = ceil(metric.samples * max(0, reach**2 - unchanged**2) / limit**2)
        judged = f"with {counted(metric.samples, 'sample')} to judge, the drop lies between {low:.2f} and {high:.2f}"
        needed = max(needed, fewest_samples(goals), metric.samples + 1)
        raise too_few_samples(goals, f"{judged} points, which", to_give(needed))
