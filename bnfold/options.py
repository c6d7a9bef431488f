"""What a user asks for, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import Literal, get_args

from bnfold.errors import UsageError

Pixels = Literal["raw", "unit", "signed", "imagenet"]


@dataclass(frozen=True)
class Options:
    """What to fold."""

    target: Literal["onnx", "onnxruntime"] = "onnx"
    leftover: Literal["keep", "conv", "mul-add"] = "keep"
    merge_branches: bool = False
    layer_norm: bool = False
    freeze_initializers: bool = False
    exclude: Sequence[str] = ()
    equalize: bool = False
    equalize_activations: bool = False

    def __post_init__(self) -> None:
        for name in ("target", "leftover"):
            if getattr(self, name) not in (choices := get_args(Options.__annotations__[name])):
                raise UsageError(f"{name} is {getattr(self, name)!r}; choose one of {', '.join(choices)}")


@dataclass(frozen=True)
class Gates:
    """How many normalizations may stay."""

    max_left: int | None = None
    max_kept: int | None = None

    def __post_init__(self) -> None:
        for flag, limit in (("--max-left", self.max_left), ("--max-kept", self.max_kept)):
            if limit is not None and limit < 0:
                raise UsageError(f"{flag} is {limit}; give 0 or more")


@dataclass(frozen=True)
class Floors:
    """How close every output of a lossy model must be."""

    min_snr: float | None = None
    min_agreement: float | None = None

    def __post_init__(self) -> None:
        if self.min_snr is not None and not isfinite(self.min_snr):
            raise UsageError(f"--min-snr is {self.min_snr}; give a finite number of decibels")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise UsageError(f"--min-agreement is {self.min_agreement:g}; give a share from 0 to 1, such as 0.98")


@dataclass(frozen=True)
class Settings:
    """How to run the models."""

    inputs: Path | None = None
    shape: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    custom_ops: Sequence[str] = ()
    runs: int = 1
    seed: int = 0
    tolerance: float | None = None
    # Whether the second model is the one that `fuse` has just made. Every name that it keeps must keep its value.
    own_output: bool = False
    pixels: Pixels = "unit"
    # Whether `inputs` is a temporary folder of what a Python caller gave.
    inputs_are_spooled: bool = False

    @property
    def cures(self) -> str:
        """What a user can do when there is no evidence either way."""
        cures = "give real data with --inputs, sizes with --shape or kernels with --custom-ops"
        return f"{cures}, or pass --no-verify" if self.own_output else cures

    def __post_init__(self) -> None:
        if self.runs < 1:
            raise UsageError(f"--runs is {self.runs}; give 1 or more")
        if self.seed < 0:
            raise UsageError(f"--seed is {self.seed}; give 0 or more")
        if self.tolerance is not None and not 0 <= self.tolerance < float("inf"):
            raise UsageError(f"--tolerance is {self.tolerance}; give a finite number, 0 or more")
        if self.pixels not in get_args(Pixels):
            raise UsageError(f"pixels is {self.pixels!r}; choose one of {', '.join(get_args(Pixels))}")
        for library in self.custom_ops:
            if not Path(library).is_file():
                raise UsageError(f"the --custom-ops library {library} does not exist; check the path")
