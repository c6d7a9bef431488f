"""Turns the figures of a comparison into its verdict."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from bnfold.errors import InputError
from bnfold.options.lossy import Goals
from bnfold.results.comparison import CompareResult, Gate, MetricDrop, OutputCloseness
from bnfold.wording import listed, part_name


def gated(
    result: CompareResult, limits: Goals, unjudged: Sequence[str], hint: str, first_broken: str | None
) -> CompareResult:
    """`unjudged` says what could not be measured, which no gate passes. `hint` says what to do about a failed gate."""
    gates, failures = [], []
    for flag, limit, shortfalls in (
        ("--min-snr", limits.min_snr, _under_snr),
        ("--min-agreement", limits.min_agreement, _under_agreement),
        ("--max-drop", limits.max_drop, _over_drop),
    ):
        if limit is not None:
            found = shortfalls(result, limit)
            is_unscored = flag == "--max-drop" and result.metric is None
            gates.append(Gate(flag, limit, not (found or unjudged or is_unscored)))
            failures += [f"{shortfall} {flag} {limit:g}" for shortfall in found]
    result = replace(result, gates=tuple(gates))
    if broken := [f"`{output.tensor}` has {output.problem}" for output in result.outputs if output.problem]:
        where = f"; it first appears at `{first_broken}`" if first_broken else ""
        message = f"{listed(broken)} in the second model alone{where}"
        return replace(result, status="gate-failed" if failures else "mismatch", message=message)
    if failures:
        return replace(result, status="gate-failed", message=f"{listed(failures, '; ')}; {hint}")
    if unjudged and (gates or not result.outputs):
        return replace(result, status="unverified", message=unjudged[0])
    return replace(result, warnings=(*result.warnings, *unjudged, *_doubts(result.metric, limits.max_drop)))


def no_classes() -> InputError:
    return InputError("no output holds class scores, so --min-agreement can't apply; use --min-snr or --metric")


def lower_of(first: OutputCloseness, second: OutputCloseness) -> OutputCloseness:
    """Each figure of one output, from whichever of two runs has the lower."""
    levels = {(part.axis, part.start): part.snr_db for part in second.parts}
    parts = [
        replace(part, snr_db=min(part.snr_db, levels.get((part.axis, part.start), part.snr_db))) for part in first.parts
    ]
    return replace(
        min(first, second, key=lambda output: output.snr_db),
        parts=tuple(sorted(parts, key=lambda part: part.snr_db)),
        agreement=min((run.agreement for run in (first, second) if run.agreement is not None), default=None),
    )


def with_loss_of(whole: OutputCloseness, before: OutputCloseness, after: OutputCloseness) -> OutputCloseness:
    """Lowers each figure of `whole` by what it loses from `before` to `after`, which are of a few of its samples."""

    def lowered(level: float, old: float, new: float) -> float:
        return level if new >= old else min(level, new) if old == inf else level - (old - new)

    old, new = ({(part.axis, part.start): part.snr_db for part in run.parts} for run in (before, after))
    parts = [
        replace(part, snr_db=lowered(part.snr_db, old.get(key, before.worst_snr_db), new.get(key, after.worst_snr_db)))
        for part in whole.parts
        for key in [(part.axis, part.start)]
    ]
    levels = (before.snr_db, after.snr_db) if whole.parts else (before.worst_snr_db, after.worst_snr_db)
    return replace(
        whole,
        snr_db=lowered(whole.snr_db, *levels),
        parts=tuple(sorted(parts, key=lambda part: part.snr_db)),
        problem=whole.problem or after.problem,
    )


def _under_snr(result: CompareResult, limit: float) -> list[str]:
    """The worst first."""
    found = []
    for output in result.outputs:
        parts = [(part.snr_db, part_name(output.tensor, part.axis, part.start, part.stop)) for part in output.parts]
        short = [part for part in parts if part[0] < limit]
        if not short and output.snr_db < limit:
            short = [(output.snr_db, f"`{output.tensor}`")]
        found += [(snr_db, f"{name} has {output.problem or f'{snr_db:.2f} dB'}, under") for snr_db, name in short]
    return [words for _, words in sorted(found)]


def _under_agreement(result: CompareResult, limit: float) -> list[str]:
    shares = {output.tensor: output.agreement for output in result.outputs if output.agreement is not None}
    return [f"`{name}` agrees on a share of {share:.4g}, under" for name, share in shares.items() if share < limit]


def _over_drop(result: CompareResult, limit: float) -> list[str]:
    metric = result.metric
    # Rounding keeps 0.86 - 0.85 from counting as more than a point.
    if metric is None or round(metric.drop, 9) <= limit:
        return []
    return [f"{metric.name} falls by {metric.drop:.2f} points, over"]


def _doubts(metric: MetricDrop | None, limit: float | None) -> list[str]:
    if metric is None or limit is None:
        return []
    low, high = metric.drop_interval
    # What none of n samples shows may still happen to 3 in n, with 95% confidence.
    high = high if low < high else min(100, high + 300 / metric.samples)
    cause = f"--max-drop {limit:g} holds on these samples, but on others the drop may reach {high:.2f} points"
    return [f"{cause}; give more samples to be sure"] if high > limit else []
