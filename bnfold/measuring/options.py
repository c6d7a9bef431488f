"""The goals, and the other options that `compare` and `quantize` share."""

# ruff: noqa: RUF009 (`option` returns a field)

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import Any, ClassVar

from bnfold.errors import UsageError
from bnfold.options import RunOptions, as_globs, option, require_choice
from bnfold.targets import TARGETS, Target, TargetName

# Called as metric(second model's outputs, original's outputs, labels or None). Each list has one entry per sample.
Metric = Callable[[list[dict[str, Any]], list[dict[str, Any]], list[Any] | None], float]
DEFAULT_MIN_SNR = 20.0


@dataclass(frozen=True)
class Goals:
    """The limits on how far a lossy model, such as a quantized one, may be from its original. All must hold."""

    help_heading: ClassVar[str] = "Goals: exit 1 unless all hold"

    min_snr: float | None = option(None, "The lowest signal-to-noise ratio allowed in any output or part of one.", "DB")
    min_agreement: float | None = option(
        None, "How often the top class must match the original's, from 0 to 1.", "SHARE"
    )
    max_drop: float | None = option(
        None, "How many percentage points top-1 accuracy on your labels, or --metric, may fall.", "POINTS"
    )
    metric: Metric | str | None = option(
        None,
        "Your own metric: NAME(outputs, reference, labels) returns a score from 0 to 1.",
        "FILE.py:NAME",
        flag_type=str,
    )

    def __post_init__(self) -> None:
        if self.min_snr is not None and not isfinite(self.min_snr):
            raise UsageError(f"--min-snr is {self.min_snr}; give a finite number of decibels")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise UsageError(f"--min-agreement is {self.min_agreement:g}; give a share from 0 to 1, such as 0.98")
        if self.max_drop is not None and not 0 < self.max_drop <= 100:
            raise UsageError(f"--max-drop is {self.max_drop:g}; it must be above 0 and at most 100")
        if not (self.metric is None or isinstance(self.metric, str) or callable(self.metric)):
            raise UsageError(f"metric is of type {type(self.metric).__name__}; pass a function")

    @property
    def by_flag(self) -> dict[str, float]:
        """The limit of each goal that is set, keyed by its flag."""
        limits = {"--min-snr": self.min_snr, "--min-agreement": self.min_agreement, "--max-drop": self.max_drop}
        return {flag: limit for flag, limit in limits.items() if limit is not None}

    @property
    def are_set(self) -> bool:
        return bool(self.by_flag)

    @property
    def count_answers(self) -> bool:
        """Whether a goal scores each sample's prediction, by its class or by the user's metric."""
        return self.count_classes or self.metric is not None

    @property
    def count_classes(self) -> bool:
        """Whether a goal needs an output with class scores or numbers."""
        return self.min_agreement is not None or (self.max_drop is not None and self.metric is None)


@dataclass(frozen=True)
class LossyOptions:
    """The options that `compare` and `quantize` share."""

    run: RunOptions
    goals: Goals = field(default_factory=Goals)
    target: TargetName = option("onnxruntime", "The runtime that you deploy to. The model is measured in it.")
    input_check: bool = option(True, "Accept data that doesn't match the statistics stored in the model.")
    ignore_output: Sequence[str] = option(
        (), "Leave these outputs out of the figures and the goals. Repeatable.", "GLOB", as_globs, list[str]
    )
    # True if the command was given several models. An --ignore-output pattern then need not match in each of them.
    is_one_of_several: bool = False
    # The value of --chip, which only `quantize` has.
    chip: int | None = None

    def __post_init__(self) -> None:
        require_choice("target", self.target, TargetName)

    @property
    def rules(self) -> Target:
        """The `Target` object that --target and --chip select."""
        return TARGETS[self.target] if self.chip is None else TARGETS[self.target].for_chip(self.chip)

    @property
    def files_read(self) -> dict[Path, str]:
        """The files that these options name as inputs, each with its flag."""
        metric = self.goals.metric
        return self.run.files_read | ({metric_file_and_name(metric)[0]: "--metric"} if isinstance(metric, str) else {})


def metric_file_and_name(metric: str) -> tuple[Path, str]:
    """Split a --metric value of the form FILE.py:NAME, and check that the file exists."""
    file, _, name = metric.rpartition(":")
    if not (file and name.isidentifier()):
        raise UsageError(
            f"--metric {metric} is not understood; name a file and a function in it, as in score.py:recall"
        )
    if not os.path.isfile(file):
        raise UsageError(f"the --metric file {file} does not exist; check the path")
    return Path(file), name
