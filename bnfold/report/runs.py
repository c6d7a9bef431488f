"""How a command ended for each of its models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bnfold.errors import EXIT_CODES, RejectedError, explained
from bnfold.results import CompareResult, FuseResult, VerifyResult


@dataclass(frozen=True)
class Run:
    """`models` names one model, or a pair. An error leaves no result."""

    models: tuple[str, ...]
    status: str
    message: str | None
    result: FuseResult | VerifyResult | CompareResult | None = None

    @classmethod
    def of(cls, models: Sequence[object], outcome: FuseResult | VerifyResult | CompareResult | BaseException) -> "Run":
        names = tuple(map(str, models))
        if isinstance(outcome, RejectedError):
            return cls(names, outcome.result.status, str(outcome), outcome.result)
        if isinstance(outcome, KeyboardInterrupt):
            return cls(names, "interrupted", "interrupted")
        if isinstance(outcome, BaseException):
            return cls(names, "error", explained(outcome))
        return cls(names, outcome.status, None if isinstance(outcome, FuseResult) else outcome.message, outcome)

    @property
    def output(self) -> Path | None:
        return self.result.output if isinstance(self.result, FuseResult) else None

    @property
    def warnings(self) -> tuple[str, ...]:
        check = self.result.verification if isinstance(self.result, FuseResult) else None
        return tuple(warning for each in (self.result, check) if each is not None for warning in each.warnings)


def worst(runs: Sequence[Run]) -> Run:
    return min(runs, key=lambda run: list(EXIT_CODES).index(run.status))
