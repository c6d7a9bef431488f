"""What is known of a change after a test: it passed, it failed, or there is no evidence."""

from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.verification.result import Comparison, Unchecked

Verdict = Comparison | Unchecked
Verdicts = dict[Change, Verdict]

WITHIN_ROUNDING = "rounding in the original explains it"


def unchecked(diff: Diff, change: Change, reason: str) -> Unchecked:
    return Unchecked(change.tensor, diff.label(change.named_step), reason)


def has_failed(verdict: Verdict | None) -> bool:
    return isinstance(verdict, Comparison) and not verdict.passed


def has_passed(verdict: Verdict | None) -> bool:
    return isinstance(verdict, Comparison) and verdict.passed


def stronger(earlier: Verdict | None, later: Verdict) -> Verdict:
    """A failure outweighs a pass, and a pass outweighs no evidence. Of equal verdicts, the earlier stays."""
    if earlier is None:
        return later
    return max(earlier, later, key=lambda verdict: (has_failed(verdict), isinstance(verdict, Comparison)))


def worse(earlier: Comparison, later: Comparison) -> Comparison:
    return max(earlier, later, key=lambda comparison: (not comparison.passed, comparison.error))


def merged(earlier: Verdicts, later: Verdicts, keep_larger_error: bool) -> Verdicts:
    """For each change, the stronger of its verdicts."""

    def chosen(first: Verdict | None, second: Verdict) -> Verdict:
        if keep_larger_error and isinstance(first, Comparison) and isinstance(second, Comparison):
            return worse(first, second)
        return stronger(first, second)

    return earlier | {change: chosen(earlier.get(change), verdict) for change, verdict in later.items()}
