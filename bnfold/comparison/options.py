"""The options of `compare`."""

# ruff: noqa: RUF009 (`option` returns a field)

from dataclasses import dataclass
from pathlib import Path

from bnfold.errors import UsageError
from bnfold.measuring.options import LossyOptions
from bnfold.options import flags_given, option


@dataclass(frozen=True)
class CompareOptions(LossyOptions):
    """The options that `compare` has in addition to those it shares with `quantize`."""

    sensitivity: bool = option(False, "Measure how much of the noise each quantized tensor causes.")
    optimized: bool = option(False, "Show the figures of OTHER as the target runs it, not with optimizations off.")
    outputs: Path | None = option(None, "In place of OTHER: results that another runtime saved.", "PATH")
    # True to report the lower figures of the unoptimized run and the target's run, even if no goal is set.
    as_deployed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outputs and not self.run.inputs:
            raise UsageError("--outputs needs the data that gave those results; name it with --inputs")
        for flag in ("--sensitivity", "--optimized", "--target"):
            if self.outputs and flag in flags_given(self):
                raise UsageError(f"{flag} runs a second model, and --outputs gives none; leave one of the two out")

    @property
    def files_read(self) -> dict[Path, str]:
        return super().files_read | ({self.outputs: "--outputs"} if self.outputs else {})

    @property
    def judges_both_runs(self) -> bool:
        """Whether to report the worse result of two runs: one with optimizations off, and one in --target's runtime."""
        return self.goals.are_set or self.as_deployed or not (self.rules.is_reference or self.optimized)
