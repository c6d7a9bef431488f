"""What a user asks for, checked. One of these objects goes from a command or a public function to the work itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from math import inf, isfinite
from pathlib import Path
from typing import Literal, Protocol, get_args

from bnfold.errors import UsageError
from bnfold.targets import TARGETS, ActivationType, Fallback, TargetName, TargetRules

Target = Literal["onnx", "onnxruntime"]
Leftover = Literal["keep", "conv", "mul-add"]
Pixels = Literal["raw", "unit", "signed", "imagenet"]
Resize = Literal["stretch", "crop", "letterbox"]

DEFAULT_MIN_SNR = 20.0


class Progress(Protocol):
    def __call__(self, activity: str, share_done: float = 0, /) -> None: ...


@dataclass(frozen=True)
class FoldOptions:
    """What to fold, and how many normalizations may stay."""

    target: Target = "onnx"
    leftover: Leftover = "keep"
    merge_branches: bool = False
    layer_norm: bool = False
    freeze_initializers: bool = False
    equalize: bool = False
    equalize_activations: bool = False
    exclude: Sequence[str] = ()
    max_left: int | None = None
    max_kept: int | None = None
    fold_input_scaling: bool = False

    def __post_init__(self) -> None:
        _require_choice("target", self.target, Target)
        _require_choice("leftover", self.leftover, Leftover)
        _require_at_least("--max-left", self.max_left, 0)
        _require_at_least("--max-kept", self.max_kept, 0)

    @property
    def equalizes(self) -> bool:
        return self.equalize or self.equalize_activations


@dataclass(frozen=True)
class ImageOptions:
    """How a picture becomes an input, in the order of these fields. `mean` and `std` are in RGB order."""

    resize: Resize = "stretch"
    pixels: Pixels = "unit"
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    bgr: bool = False

    def __post_init__(self) -> None:
        _require_choice("resize", self.resize, Resize)
        _require_choice("pixels", self.pixels, Pixels)
        for flag, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (0, 1, 3) or not all(map(isfinite, values)):
                raise UsageError(f"{flag} is {list(values)}; give three finite numbers as R,G,B, or one for all")
        if any(each <= 0 for each in self.std):
            raise UsageError(f"--std is {list(self.std)}; pixels are divided by it, so give positive numbers")

    @property
    def flags_given(self) -> list[str]:
        return [f"--{name}" for name, value in vars(self).items() if value and value != getattr(ImageOptions, name)]


@dataclass(frozen=True)
class RunOptions:
    """What to feed a model, and what onnxruntime needs to run it."""

    inputs: Path | None = None
    images: ImageOptions = field(default_factory=ImageOptions)
    shape: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    custom_ops: Sequence[Path] = ()
    runs: int = 1
    seed: int = 0
    # Whether `inputs` is a temporary folder of the arrays that a Python caller gave.
    inputs_are_from_memory: bool = False

    def __post_init__(self) -> None:
        _require_at_least("--runs", self.runs, 1)
        _require_at_least("--seed", self.seed, 0)
        for library in self.custom_ops:
            if not library.is_file():
                raise UsageError(f"the --custom-ops library {library} does not exist; check the path")

    @property
    def hint(self) -> str:
        """What to do when a model doesn't run."""
        if self.inputs:
            return "check --inputs, shrink large pictures with --shape, or give kernels with --custom-ops"
        return "give real data with --inputs, sizes with --shape or kernels with --custom-ops"


@dataclass(frozen=True)
class VerifyOptions:
    run: RunOptions = field(default_factory=RunOptions)
    tolerance: float | None = None
    # Whether `fuse` has just made the second model. Every tensor that keeps its name must then keep its value.
    own_output: bool = False

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < inf:
            raise UsageError(f"--tolerance is {self.tolerance}; give a finite number, 0 or more")

    @property
    def hint(self) -> str:
        """What to do when the models could not be checked."""
        return f"{self.run.hint}, or pass --no-verify" if self.own_output else self.run.hint


@dataclass(frozen=True)
class FuseOptions:
    fold: FoldOptions
    # None skips verification.
    verify: VerifyOptions | None = None
    dry_run: bool = False
    # Each --exclude must then match in one of the models, and not in all.
    is_one_of_several: bool = False


@dataclass(frozen=True)
class Goals:
    """How close a lossy model must be to its original. Every goal that is given must hold."""

    min_snr: float | None = None
    min_agreement: float | None = None

    def __post_init__(self) -> None:
        if self.min_snr is not None and not isfinite(self.min_snr):
            raise UsageError(f"--min-snr is {self.min_snr}; give a finite number of decibels")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise UsageError(f"--min-agreement is {self.min_agreement:g}; give a share from 0 to 1, such as 0.98")

    @classmethod
    def for_quantizing(cls, min_snr: float | str | None, others: "Goals") -> "Goals":
        """With no goal given, it is DEFAULT_MIN_SNR. "none" asks for none."""
        if min_snr is None:
            return others if others.are_set else replace(others, min_snr=DEFAULT_MIN_SNR)
        try:
            return others if str(min_snr).lower() == "none" else replace(others, min_snr=float(min_snr))
        except ValueError:
            raise UsageError(f"--min-snr {min_snr} is not understood; give a number of decibels, or none") from None

    @property
    def are_set(self) -> bool:
        return self.min_snr is not None or self.min_agreement is not None


@dataclass(frozen=True)
class CompareOptions:
    run: RunOptions
    goals: Goals = field(default_factory=Goals)
    sensitivity: bool = False
    optimized: bool = False
    # Results that another runtime saved, in place of a second model.
    outputs: Path | None = None
    # Whether to give the lower figures of the two runs, though no goal is set.
    as_deployed: bool = False

    def __post_init__(self) -> None:
        if self.outputs and not self.run.inputs:
            raise UsageError("--outputs needs the data that gave those results; name it with --inputs")
        if self.outputs and (self.sensitivity or self.optimized):
            flag = "--sensitivity" if self.sensitivity else "--optimized"
            raise UsageError(f"{flag} runs a second model, and --outputs gives none; leave one of the two out")


@dataclass(frozen=True)
class QuantizeOptions:
    run: RunOptions
    goals: Goals = field(default_factory=Goals)
    target: TargetName = "onnxruntime"
    # None stands for the target's own.
    fallback: Fallback | None = None
    activations: ActivationType | None = None
    keep_float: Sequence[str] = ()
    per_tensor: bool = False
    is_one_of_several: bool = False

    def __post_init__(self) -> None:
        if self.run.inputs is None:
            raise UsageError("quantize needs data to calibrate on; name some real samples, such as 64, with --inputs")
        _require_choice("target", self.target, TargetName)
        for flag, value, known, possible in (
            ("fallback", self.fallback, Fallback, self.rules.fallbacks),
            ("activations", self.activations, ActivationType, self.rules.activations),
        ):
            if value is not None:
                _require_choice(flag, value, known)
                if value not in possible:
                    raise UsageError(
                        f"--target {self.target} can't run --{flag} {value}; choose {' or '.join(possible)}"
                    )

    @property
    def flags(self) -> list[str]:
        """The words of a command line that gives these options."""
        words = []
        for group in (self.run, self.run.images, self.goals, self):
            for own in fields(group):
                value = getattr(group, own.name)
                if own.name not in ("run", "images", "goals", "is_one_of_several") and value != own.default:
                    words += flag_words(f"--{own.name.replace('_', '-')}", value)
        return words

    @property
    def rules(self) -> TargetRules:
        return TARGETS[self.target]

    @property
    def activation_type(self) -> ActivationType:
        return self.activations or self.rules.activations[0]

    @property
    def higher_precision(self) -> Fallback:
        return self.fallback or self.rules.fallbacks[0]

    @property
    def may_use_int16(self) -> bool:
        return self.higher_precision == "int16" and self.goals.are_set


CommandOptions = FuseOptions | VerifyOptions | CompareOptions | QuantizeOptions


def run_options_in(options: CommandOptions) -> RunOptions:
    running = options.verify if isinstance(options, FuseOptions) else options
    return running.run if running else RunOptions()


def files_read_for(options: CommandOptions) -> dict[Path, str]:
    """The files and folders that the flags name, each with its flag."""
    run = run_options_in(options)
    named = {run.inputs: "--inputs", options.outputs if isinstance(options, CompareOptions) else None: "--outputs"}
    return {path: flag for path, flag in named.items() if path} | dict.fromkeys(run.custom_ops, "--custom-ops")


def flag_words(flag: str, value: object) -> list[str]:
    if isinstance(value, Mapping):
        value = [
            f"{name}={','.join(map(str, sizes)) if isinstance(sizes, Sequence) else sizes}"
            for name, sizes in value.items()
        ]
    if isinstance(value, list | tuple):
        values = [",".join(map(str, value))] if value and isinstance(value[0], float) else value
        return [word for own in values for word in flag_words(flag, own)]
    return [flag] if value is True else [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


def _require_choice(name: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise UsageError(f"{name} is {value!r}; choose one of {', '.join(get_args(choices))}")


def _require_at_least(flag: str, value: int | None, least: int) -> None:
    if value is not None and value < least:
        raise UsageError(f"{flag} is {value}; give {least} or more")
