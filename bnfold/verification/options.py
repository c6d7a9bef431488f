"""The options of `verify`."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import ClassVar

from bnfold.errors import UsageError
from bnfold.options import RunOptions, option


@dataclass(frozen=True)
class VerifyOptions:
    """The settings of one verification, whether `verify` asks for it or `fuse` checks its own result."""

    help_heading: ClassVar[str] = RunOptions.help_heading

    run: RunOptions = field(default_factory=RunOptions)
    tolerance: float | None = option(
        None, "The largest relative error to accept at a changed tensor. By default, only rounding errors pass.", "X"
    )
    # Whether `fuse` has just made the second model. Every tensor that keeps its name must then keep its value.
    own_output: bool = False

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < inf:
            raise UsageError(f"--tolerance is {self.tolerance}; give a finite number, 0 or more")

    @property
    def hint(self) -> str:
        """The advice that ends the message when the models could not be checked."""
        return f"{self.run.hint}, or pass --no-verify" if self.own_output else self.run.hint

    @property
    def files_read(self) -> dict[Path, str]:
        return self.run.files_read
