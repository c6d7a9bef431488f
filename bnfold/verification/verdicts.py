"""Combines the verdicts on each change, and sums them all up as one status and message."""

from collections.abc import Sequence

from bnfold.errors import Status
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.verification.options import VerifyOptions
from bnfold.verification.result import Comparison, Unchecked
from bnfold.verification.whole_file import LoadFailure
from bnfold.wording import error_in_words

Verdict = Comparison | Unchecked
Verdicts = dict[Change, Verdict]

WITHIN_ROUNDING = "rounding in the original explains it"


def unchecked(diff: Diff, change: Change, reason: str) -> Unchecked:
    """Make the verdict for a change that could not be checked, with the name that reports use for its node."""
    return Unchecked(change.tensor, diff.label(change.named_step), reason)


def has_failed(verdict: Verdict | None) -> bool:
    return isinstance(verdict, Comparison) and not verdict.passed


def has_passed(verdict: Verdict | None) -> bool:
    return isinstance(verdict, Comparison) and verdict.passed


def stronger(earlier: Verdict | None, later: Verdict) -> Verdict:
    """The more decisive of two verdicts: a failure over a pass, and a pass over no evidence. Ties keep the earlier."""
    if earlier is None:
        return later
    return max(earlier, later, key=lambda verdict: (has_failed(verdict), isinstance(verdict, Comparison)))


def worse(earlier: Comparison, later: Comparison) -> Comparison:
    """The comparison that failed, or else the one with the larger error."""
    return max(earlier, later, key=lambda comparison: (not comparison.passed, comparison.error))


def merged(earlier: Verdicts, later: Verdicts, keep_larger_error: bool) -> Verdicts:
    """Combine two sets of verdicts, keeping the stronger for each change, or the worse if `keep_larger_error`."""

    def chosen(first: Verdict | None, second: Verdict) -> Verdict:
        if keep_larger_error and isinstance(first, Comparison) and isinstance(second, Comparison):
            return worse(first, second)
        return stronger(first, second)

    return earlier | {change: chosen(earlier.get(change), verdict) for change, verdict in later.items()}


def summary(
    verdicts: Sequence[Verdict], outputs: Sequence[Comparison], failure: LoadFailure | None, options: VerifyOptions
) -> tuple[Status, str]:
    """Decide the overall status and its message.

    A mismatch needs a counterexample, and "ok" needs evidence for every change. Anything else is "unverified".
    """
    failures = [verdict for verdict in (*verdicts, *outputs) if isinstance(verdict, Comparison) and not verdict.passed]
    if failure and (failure.status == "mismatch" or not failures):
        return failure
    if failures:
        return "mismatch", _difference(failures[0])
    if unchecked := [verdict for verdict in verdicts if isinstance(verdict, Unchecked)]:
        others = f" and {len(unchecked) - 1} more" if unchecked[1:] else ""
        first = unchecked[0]
        return (
            "unverified",
            f"the change at `{first.node}`{others} could not be checked: {first.reason}; {options.hint}",
        )
    return "ok", "the models are equivalent" if verdicts else "the models have the same operators and weights"


def _difference(first: Comparison) -> str:
    """The message for a mismatch, which names the input, the first node that differs, and its error."""
    channel = "" if first.channel is None else f", channel {first.channel}"
    other_name = f"`{first.original_node}` in the original; " if first.original_node not in ("", first.node) else ""
    where = f"the {first.op_type} `{first.node}` ({other_name}tensor `{first.tensor}`{channel})"
    return f"the models differ on {first.witness}, first at {where}: {error_in_words(first)}"
