"""How a command ended for each of its models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bnfold.errors import EXIT_CODES, RejectedError, explained
from bnfold.results import CompareResult, FuseResult, QuantizeResult, VerifyResult

Result = FuseResult | VerifyResult | CompareResult | QuantizeResult


@dataclass(frozen=True)
class Run:
    """`models` names one model, or a pair. An error leaves no result."""

    models: tuple[str, ...]
    status: str
    message: str | None
    result: Result | None = None

    @classmethod
    def of(cls, models: Sequence[object], outcome: Result | BaseException) -> "Run":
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
        return self.result.output if isinstance(self.result, FuseResult | QuantizeResult) else None

    @property
    def check(self) -> VerifyResult | CompareResult | None:
        """What running the models showed."""
        if isinstance(self.result, FuseResult):
            return self.result.verification
        return self.result.comparison if isinstance(self.result, QuantizeResult) else self.result

    @property
    def warnings(self) -> tuple[str, ...]:
        results = (each for each in (self.result, self.check) if each is not None)
        return tuple(dict.fromkeys(warning for each in results for warning in each.warnings))


def worst(runs: Sequence[Run]) -> Run:
    return min(runs, key=lambda run: list(EXIT_CODES).index(run.status))
