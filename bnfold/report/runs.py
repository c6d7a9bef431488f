"""How a command ended for each of its models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from bnfold.errors import EXIT_CODES, RejectedError, explained
from bnfold.fusion.options import FuseOptions
from bnfold.fusion.result import FuseResult
from bnfold.options import CommandOptions
from bnfold.verification.result import VerifyResult

if TYPE_CHECKING:  # `fuse` starts sooner without them
    from bnfold.comparison.result import CompareResult
    from bnfold.quantization.result import QuantizeResult

_GATES = ("max_left", "max_kept", "min_snr", "min_agreement", "max_drop", "tolerance")

Result: TypeAlias = "FuseResult | VerifyResult | CompareResult | QuantizeResult"


class Invocation(NamedTuple):
    """What was run. `data` is empty for random inputs, and `gates` is None if the flags could not be read."""

    command: str
    line: str
    data: str = ""
    gates: Sequence[str] | None = None

    @classmethod
    def of(cls, command: str, line: str, options: CommandOptions) -> "Invocation":
        run = options.run
        data = "" if not run.inputs else "arrays from Python" if run.inputs_are_from_memory else f"`{run.inputs}`"
        return cls(command, line, data, [*_gates_in(options)])


def _gates_in(options: CommandOptions) -> Iterator[str]:
    groups = (
        (options.fold, options.verify) if isinstance(options, FuseOptions) else (getattr(options, "goals", options),)
    )
    for group, name in product(groups, _GATES):
        if (limit := getattr(group, name, None)) is not None:
            yield f"--{name.replace('_', '-')} {limit:g}"


@dataclass(frozen=True)
class Run:
    """`models` names one model, or a pair. An error leaves no result."""

    models: tuple[str, ...]
    status: str
    message: str | None
    result: "Result | None" = None

    @classmethod
    def of(cls, models: Sequence[object], outcome: "Result | BaseException") -> "Run":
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
        return getattr(self.result, "output", None)

    @property
    def check(self) -> "VerifyResult | CompareResult | None":
        """What running the models showed."""
        if isinstance(self.result, FuseResult):
            return self.result.verification
        return cast("VerifyResult | CompareResult | None", getattr(self.result, "comparison", self.result))

    @property
    def warnings(self) -> tuple[str, ...]:
        results = (result for result in (self.result, self.check) if result is not None)
        return tuple(dict.fromkeys(warning for result in results for warning in result.warnings))


def worst(runs: Sequence[Run]) -> Run:
    return failures_first(runs)[0]


def failures_first(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: list(EXIT_CODES).index(run.status))
