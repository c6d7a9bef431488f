"""Turns the findings of a verification into its status and its one line."""

from collections.abc import Sequence

from bnfold.errors import Status
from bnfold.verification.options import VerifyOptions
from bnfold.verification.result import Comparison, Unchecked
from bnfold.verification.verdicts import Verdict
from bnfold.verification.whole_file import LoadFailure
from bnfold.wording import error_in_words


def summary(
    verdicts: Sequence[Verdict], outputs: Sequence[Comparison], failure: LoadFailure | None, options: VerifyOptions
) -> tuple[Status, str]:
    """A mismatch needs a counterexample, and "ok" needs evidence for every change. With neither, nothing is claimed."""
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
    channel = "" if first.channel is None else f", channel {first.channel}"
    other_name = f"`{first.original_node}` in the original; " if first.original_node not in ("", first.node) else ""
    where = f"the {first.op_type} `{first.node}` ({other_name}tensor `{first.tensor}`{channel})"
    return f"the models differ on {first.witness}, first at {where}: {error_in_words(first)}"
