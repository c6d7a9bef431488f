"""What a user asks for, checked. One of these objects goes from a command or a public function to the work itself.

Each option is declared once, as a field made by `_option`. The command line gets its flag and its help from that.
"""

# ruff: noqa: RUF009 (`_option` returns a field)

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from functools import partial
from math import inf, isfinite
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, get_args

from bnfold.errors import UsageError
from bnfold.targets import TARGETS, ActivationType, Fallback, TargetName, TargetRules

FoldTarget = Literal["onnx", "onnxruntime"]
Leftover = Literal["keep", "conv", "mul-add"]
Pixels = Literal["raw", "unit", "signed", "imagenet"]
Resize = Literal["stretch", "crop", "letterbox"]
ShapeRequests = Mapping[str, int | Sequence[int]]
# Takes the other model's outputs, the original's, and the labels or None. Each list has an entry for each sample.
Metric = Callable[[list[dict[str, Any]], list[dict[str, Any]], list[Any] | None], float]

DEFAULT_MIN_SNR = 20.0

_Options = TypeVar("_Options")


class Progress(Protocol):
    def __call__(self, activity: str, share_done: float = 0, /) -> None: ...


def _option(
    default: object, description: str, metavar: str | None = None, read: Callable[[Any], object] | None = None
) -> Any:
    """`read` takes what a flag or a keyword gave, and returns the field's value."""
    metadata = {"help": description, "metavar": metavar, "read": read}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


def as_paths(given: Any) -> tuple[Path, ...]:
    return (Path(given),) if isinstance(given, str | os.PathLike) else tuple(map(Path, given))


def _as_globs(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _as_numbers(flag: str, given: Any) -> tuple[float, ...]:
    parts = given.strip("[]()").split(",") if isinstance(given, str) else given
    try:
        return tuple(map(float, parts)) if isinstance(parts, Iterable) else (float(parts),)
    except ValueError:
        raise UsageError(f"{flag} {given} is not understood; write three numbers, as in 0.5,0.5,0.5") from None


def _as_shapes(given: ShapeRequests | Iterable[str]) -> ShapeRequests:
    if isinstance(given, Mapping):
        return dict(given)
    shapes = {}
    for request in given:
        name, _, sizes = request.rpartition("=")
        parts = [part.strip() for part in sizes.strip("[]()").replace("x", ",").split(",")]
        if not name or not all(part.isascii() and part.isdigit() for part in parts):
            raise UsageError(f"--shape {request} is not understood; write NAME=1,3,224,224 or DIMENSION=8")
        shapes[name] = [int(part) for part in parts]
    return shapes


@dataclass(frozen=True)
class FoldOptions:
    """What to fold, and how many normalizations may stay."""

    target: FoldTarget = _option("onnx", "onnxruntime also merges each activation into a FusedConv or FusedGemm.")
    leftover: Leftover = _option("keep", "Replace the normalizations that can't fold with these operators.")
    merge_branches: bool = _option(False, "Merge parallel Convs that are summed.")
    layer_norm: bool = _option(False, "Fold the scale and shift of layer and RMS normalizations too.")
    freeze_initializers: bool = _option(False, "Treat initializers that are also graph inputs as constants.")
    equalize: bool = _option(False, "Rescale channels so that int8 loses less. Adds no nodes.")
    equalize_activations: bool = _option(False, "Equalize across Relu6 and hard-swish too. Adds nodes.")
    exclude: Sequence[str] = _option((), "Leave these nodes unchanged. Repeatable.", "GLOB", _as_globs)
    max_left: int | None = _option(None, "Exit 1 if more than N BatchNormalization nodes would stay.", "N")
    max_kept: int | None = _option(None, "As --max-left, but also counts normalizations written as Mul and Add.", "N")
    fold_input_scaling: bool = _option(False, "Also fold a standardization of the input that an int8 model needs.")

    def __post_init__(self) -> None:
        _require_choice("target", self.target, FoldTarget)
        _require_choice("leftover", self.leftover, Leftover)
        _require_at_least("--max-left", self.max_left, 0)
        _require_at_least("--max-kept", self.max_kept, 0)

    @property
    def equalizes(self) -> bool:
        return self.equalize or self.equalize_activations


@dataclass(frozen=True)
class ImageOptions:
    """How a picture becomes an input, in the order of these fields. `mean` and `std` are in RGB order."""

    resize: Resize = _option("stretch", "Stretch a picture to the input's size, crop its centre, or centre it on grey.")
    pixels: Pixels | None = _option(
        None,
        "The range of its values: 0 to 255, 0 to 1, -1 to 1, or ImageNet's. "
        "quantize needs this, --mean or --std. Otherwise it is unit.",
    )
    mean: Sequence[float] = _option((), "Subtract this after --pixels.", "R,G,B", partial(_as_numbers, "--mean"))
    std: Sequence[float] = _option((), "Then divide by this.", "R,G,B", partial(_as_numbers, "--std"))
    bgr: bool = _option(False, "Last, put the channels in the order blue, green, red.")

    def __post_init__(self) -> None:
        _require_choice("resize", self.resize, Resize)
        _require_choice("pixels", self.pixels, Pixels)
        for flag, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (0, 1, 3) or not all(map(isfinite, values)):
                raise UsageError(f"{flag} is {list(values)}; give three finite numbers as R,G,B, or one for all")
        if any(deviation <= 0 for deviation in self.std):
            raise UsageError(f"--std is {list(self.std)}; pixels are divided by it, so give positive numbers")

    @property
    def states_scaling(self) -> bool:
        return bool(self.pixels or self.mean or self.std)


@dataclass(frozen=True)
class RunOptions:
    """What to feed a model, and what onnxruntime needs to run it."""

    inputs: Path | None = _option(None, "Your data: a .npy, .npz or .pb file, an image, or a folder of them.", "PATH")
    images: ImageOptions = field(default_factory=ImageOptions)
    shape: ShapeRequests = _option(
        {}, "An input's shape, or NAME=8 for a named dimension. Repeatable.", "NAME=1,3,224,224", _as_shapes
    )
    custom_ops: Sequence[Path] = _option((), "A library of onnxruntime custom operators. Repeatable.", "LIB", as_paths)
    runs: int = _option(1, "How many sets of random inputs to try.", "N")
    seed: int = _option(0, "The seed of the random inputs.", "N")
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
    tolerance: float | None = _option(
        None, "The largest relative error to accept at a changed tensor. By default, only rounding errors pass.", "X"
    )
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

    min_snr: float | None = _option(None, "The least signal to noise in any output, or part of one.", "DB")
    min_agreement: float | None = _option(None, "How often the top class must be the original's: 0 to 1.", "SHARE")
    max_drop: float | None = _option(
        None, "The most that top-1 accuracy on your labels, or --metric, may fall: 1 is one hundredth.", "POINTS"
    )
    metric: Metric | str | None = _option(
        None, "Your own measure: NAME(outputs, reference, labels) gives a score from 0 to 1.", "FILE.py:NAME"
    )

    def __post_init__(self) -> None:
        if self.min_snr is not None and not isfinite(self.min_snr):
            raise UsageError(f"--min-snr is {self.min_snr}; give a finite number of decibels")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise UsageError(f"--min-agreement is {self.min_agreement:g}; give a share from 0 to 1, such as 0.98")
        if self.max_drop is not None and not 0 < self.max_drop <= 100:
            cure = "give a number of points over 0, which no samples could show, and up to 100"
            raise UsageError(f"--max-drop is {self.max_drop:g}; {cure}")
        if not (self.metric is None or isinstance(self.metric, str) or callable(self.metric)):
            raise UsageError(f"metric is of type {type(self.metric).__name__}; pass a function")

    @property
    def are_set(self) -> bool:
        return any(goal is not None for goal in (self.min_snr, self.min_agreement, self.max_drop))


@dataclass(frozen=True)
class LossyOptions:
    """What `compare` and `quantize` share."""

    run: RunOptions
    goals: Goals = field(default_factory=Goals)
    target: TargetName = _option("onnxruntime", "The runtime that the model is deployed in, and judged in.")
    input_check: bool = _option(True, "Take data that doesn't fit the statistics that the model has stored.")

    def __post_init__(self) -> None:
        _require_choice("target", self.target, TargetName)

    @property
    def rules(self) -> TargetRules:
        return TARGETS[self.target]


@dataclass(frozen=True)
class CompareOptions(LossyOptions):
    sensitivity: bool = _option(False, "Measure how much of the noise each quantized tensor causes.")
    optimized: bool = _option(False, "Show the figures of OTHER as the target runs it, and not node by node.")
    outputs: Path | None = _option(None, "In place of OTHER: results that another runtime saved.", "PATH")
    # Whether to give the lower figures of the two runs, though no goal is set.
    as_deployed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outputs and not self.run.inputs:
            raise UsageError("--outputs needs the data that gave those results; name it with --inputs")
        for flag in ("--sensitivity", "--optimized", "--target"):
            if self.outputs and flag in flags_given(self):
                raise UsageError(f"{flag} runs a second model, and --outputs gives none; leave one of the two out")

    @property
    def judges_both_runs(self) -> bool:
        return self.goals.are_set or self.as_deployed or (self.target != "onnxruntime" and not self.optimized)


@dataclass(frozen=True)
class QuantizeOptions(LossyOptions):
    fallback: Fallback | None = _option(
        None, "The precision of the tensors that a goal keeps out of int8. By default, the target's usual one."
    )
    activations: ActivationType | None = _option(
        None, "The type of the quantized activations. By default, the target's usual one."
    )
    keep_float: Sequence[str] = _option((), "Leave these nodes unquantized. Repeatable.", "GLOB", _as_globs)
    per_tensor: bool = _option(False, "One scale for a layer's weights, and not one for each channel.")
    is_one_of_several: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.run.inputs is None:
            raise UsageError("quantize needs data to calibrate on; name some real samples, such as 64, with --inputs")
        for flag, value, known, possible in (
            ("fallback", self.fallback, Fallback, self.rules.fallbacks),
            ("activations", self.activations, ActivationType, self.rules.activations),
        ):
            _require_choice(flag, value, known)
            if value is not None and value not in possible:
                raise UsageError(f"--target {self.target} can't run --{flag} {value}; choose {' or '.join(possible)}")
        if self.keep_float and "float" not in self.rules.fallbacks:
            raise UsageError(f"--target {self.target} runs no node in float; leave --keep-float out, and set a goal")

    def with_min_snr(self, min_snr: float | str | None) -> "QuantizeOptions":
        """With no goal given, it is DEFAULT_MIN_SNR. "none" asks for none."""
        is_unwanted = self.goals.are_set if min_snr is None else str(min_snr).lower() == "none"
        if is_unwanted:
            return self
        try:
            decibels = DEFAULT_MIN_SNR if min_snr is None else float(min_snr)
        except ValueError:
            raise UsageError(f"--min-snr {min_snr} is not understood; give a number of decibels, or none") from None
        return replace(self, goals=replace(self.goals, min_snr=decibels))

    @property
    def activation_type(self) -> ActivationType:
        return self.activations or self.rules.activations[0]

    @property
    def higher_precision(self) -> Fallback:
        return self.fallback or self.rules.fallbacks[0]

    @property
    def searches(self) -> bool:
        """Whether any tensor may be kept in higher precision."""
        return self.goals.are_set and self.higher_precision != "none"

    @property
    def may_use_int16(self) -> bool:
        return self.higher_precision == "int16" and self.goals.are_set


CommandOptions = FuseOptions | VerifyOptions | CompareOptions | QuantizeOptions


def declared_options(group: Any) -> Iterator[tuple[type, "Field[Any]"]]:
    """The options of one of these classes and of those that it holds, each with its class."""
    for option in fields(group):
        if is_dataclass(option.type):
            yield from declared_options(option.type)
        elif option.metadata:
            yield group, option


def from_keywords(group: type[_Options], keywords: Mapping[str, Any]) -> _Options:
    """Takes each field from the keyword of its name. One that is absent or None keeps its default."""
    values: dict[str, object] = {}
    for option in fields(group):  # type: ignore[arg-type]
        if isinstance(option.type, type) and is_dataclass(option.type):
            values[option.name] = from_keywords(option.type, keywords)
        elif (given := keywords.get(option.name)) is not None:
            read = option.metadata.get("read")
            values[option.name] = read(given) if read else given
    return group(**values)


def flag_of(option: "Field[Any]") -> str:
    return f"--{'no-' if option.default is True else ''}{option.name.replace('_', '-')}"


def flags_given(options: Any) -> dict[str, object]:
    """The flags that give these options, with their values."""
    given: dict[str, object] = {}
    for option in fields(options):
        value = getattr(options, option.name)
        if is_dataclass(option.type):
            given |= flags_given(value)
        elif option.metadata and value not in (option.default, {}):
            given[flag_of(option)] = value
    return given


def command_words(flags: Mapping[str, object]) -> Iterator[str]:
    """As a user would type these flags and their values."""
    for flag, value in flags.items():
        if isinstance(value, bool):
            yield flag
            continue
        if isinstance(value, Mapping):
            texts = [f"{name}={_as_typed(sizes)}" for name, sizes in value.items()]
        elif isinstance(value, list | tuple) and not all(isinstance(part, float) for part in value):
            texts = list(map(str, value))
        else:
            texts = [_as_typed(value)]
        for text in texts:
            yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def run_options_in(options: CommandOptions) -> RunOptions:
    running = options.verify if isinstance(options, FuseOptions) else options
    return running.run if running else RunOptions()


def files_read_for(options: CommandOptions) -> dict[Path, str]:
    """The files and folders that the flags name, each with its flag."""
    run = run_options_in(options)
    named = {run.inputs: "--inputs", options.outputs if isinstance(options, CompareOptions) else None: "--outputs"}
    if isinstance(options, LossyOptions) and isinstance(options.goals.metric, str):
        named[metric_file_and_name(options.goals.metric)[0]] = "--metric"
    return {path: flag for path, flag in named.items() if path} | dict.fromkeys(run.custom_ops, "--custom-ops")


def metric_file_and_name(metric: str) -> tuple[Path, str]:
    file, _, name = metric.rpartition(":")
    if not (file and name.isidentifier()):
        raise UsageError(
            f"--metric {metric} is not understood; name a file and a function in it, as in score.py:recall"
        )
    if not os.path.isfile(file):
        raise UsageError(f"the --metric file {file} does not exist; check the path")
    return Path(file), name


def _as_typed(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_as_typed, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _require_choice(name: str, value: str | None, choices: object) -> None:
    if value is not None and value not in get_args(choices):
        raise UsageError(f"{name} is {value!r}; choose one of {', '.join(get_args(choices))}")


def _require_at_least(flag: str, value: int | None, least: int) -> None:
    if value is not None and value < least:
        raise UsageError(f"{flag} is {value}; give {least} or more")
