"""The way to declare an option, and the options of every command that runs a model.

Each option is declared once, as a dataclass field made by `option`. Its flag, its help and its keyword are derived from
that field.
"""

# ruff: noqa: RUF009 (`option` returns a field)

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, TypeVar, get_args

from bnfold.errors import UsageError

_Options = TypeVar("_Options")

Pixels = Literal["raw", "unit", "signed", "imagenet"]
Resize = Literal["stretch", "crop", "letterbox"]
ShapeRequests = Mapping[str, int | Sequence[int]]


class Progress(Protocol):
    """A callback that is told the current step, and the share of the work that is done, from 0 to 1."""

    def __call__(self, activity: str, share_done: float = 0, /) -> None: ...


def option(
    default: object,
    description: str,
    metavar: str | None = None,
    read: Callable[[Any], object] | None = None,
    flag_type: Any = None,
) -> Any:
    """Declares a dataclass field as an option, with a flag and a keyword of the same name.

    `read` converts the value of the flag or the keyword to that of the field. `flag_type` is the type that the flag is
    parsed as, if that is not the field's.
    """
    metadata = {"help": description, "metavar": metavar, "read": read, "flag_type": flag_type}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


def as_globs(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def require_choice(name: str, value: str | None, choices: object) -> None:
    """Raises UsageError unless the value is None or one of those of the Literal type `choices`."""
    if value is not None and value not in get_args(choices):
        raise UsageError(f"{name} is {value!r}; choose one of {', '.join(get_args(choices))}")


def require_at_least(flag: str, value: int | None, least: int) -> None:
    if value is not None and value < least:
        raise UsageError(f"{flag} is {value}; give {least} or more")


def declared_options(group: Any) -> Iterator[tuple[type, "Field[Any]"]]:
    """Yields each option of a dataclass and of the dataclasses nested in it, with the class that declares it."""
    for declared in fields(group):
        if is_dataclass(declared.type):
            yield from declared_options(declared.type)
        elif declared.metadata:
            yield group, declared


def from_keywords(group: type[_Options], keywords: Mapping[str, Any]) -> _Options:
    """Builds a dataclass of options from keywords of the same names. An absent or None keyword keeps the default."""
    values: dict[str, object] = {}
    for declared in fields(group):  # type: ignore[arg-type]
        if isinstance(declared.type, type) and is_dataclass(declared.type):
            values[declared.name] = from_keywords(declared.type, keywords)
        elif (given := keywords.get(declared.name)) is not None:
            read = declared.metadata.get("read")
            values[declared.name] = read(given) if read else given
    return group(**values)


def flag_of(declared: "Field[Any]") -> str:
    """Returns an option's flag. If the option is true by default, the flag turns it off, as --no-input-check does."""
    return f"--{'no-' if declared.default is True else ''}{declared.name.replace('_', '-')}"


def flags_given(options: Any) -> dict[str, object]:
    """Returns the flag and the value of each option that differs from its default."""
    given: dict[str, object] = {}
    for declared in fields(options):
        value = getattr(options, declared.name)
        if is_dataclass(declared.type):
            given |= flags_given(value)
        elif declared.metadata and value not in (declared.default, {}):
            given[flag_of(declared)] = value
    return given


def command_words(flags: Mapping[str, object]) -> Iterator[str]:
    """Yields the command-line words for these flags and their values."""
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
            if text.startswith("-"):  # as a separate word, it would be read as a flag
                yield f"{flag}={text}"
            else:
                yield from (flag, text)


def _as_typed(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_as_typed, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def as_paths(given: Any) -> tuple[Path, ...]:
    return (Path(given),) if isinstance(given, str | os.PathLike) else tuple(map(Path, given))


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
class ImageOptions:
    """How an image is converted to an input. The fields apply in their order, so `mean` and `std` are in RGB."""

    help_heading: ClassVar[str] = "Pictures in --inputs"

    resize: Resize = option(
        "stretch", "How to fit a picture to the input's size: stretch it, crop its centre, or pad it with grey."
    )
    pixels: Pixels | None = option(
        None,
        "Scale the pixels to 0..255 (raw), 0..1 (unit) or -1..1 (signed), or normalize them as for ImageNet. "
        "The default is unit, but quantize requires this flag, --mean or --std.",
    )
    mean: Sequence[float] = option(
        (), "Subtract this from each channel, after --pixels.", "R,G,B", partial(_as_numbers, "--mean"), str
    )
    std: Sequence[float] = option(
        (), "Divide each channel by this, after --mean.", "R,G,B", partial(_as_numbers, "--std"), str
    )
    bgr: bool = option(False, "Feed the channels as blue, green, red. --mean and --std stay in RGB order.")

    def __post_init__(self) -> None:
        require_choice("resize", self.resize, Resize)
        require_choice("pixels", self.pixels, Pixels)
        for flag, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (0, 1, 3) or not all(map(isfinite, values)):
                raise UsageError(f"{flag} is {list(values)}; give three finite numbers as R,G,B, or one for all")
        if any(deviation <= 0 for deviation in self.std):
            raise UsageError(f"--std is {list(self.std)}; pixels are divided by it, so give positive numbers")

    @property
    def states_scaling(self) -> bool:
        """Whether the user said how to scale the pixels."""
        return bool(self.pixels or self.mean or self.std)


@dataclass(frozen=True)
class RunOptions:
    """What to feed a model, and what onnxruntime needs to run it."""

    help_heading: ClassVar[str] = "Running the models"

    inputs: Path | None = option(None, "Your data: a .npy, .npz or .pb file, an image, or a folder of them.", "PATH")
    images: ImageOptions = field(default_factory=ImageOptions)
    shape: ShapeRequests = option(
        {}, "An input's shape, or NAME=8 for a named dimension. Repeatable.", "NAME=1,3,224,224", _as_shapes, list[str]
    )
    custom_ops: Sequence[Path] = option(
        (), "A library of onnxruntime custom operators. Repeatable.", "LIB", as_paths, list[Path]
    )
    runs: int = option(1, "How many sets of random inputs to try.", "N")
    seed: int = option(0, "The seed of the random inputs.", "N")
    # Whether `inputs` is a temporary folder of the arrays that a Python caller gave.
    inputs_are_from_memory: bool = False

    def __post_init__(self) -> None:
        require_at_least("--runs", self.runs, 1)
        require_at_least("--seed", self.seed, 0)
        if not self.inputs and (flags := list(flags_given(self.images))):
            cause = f"there are no pictures to apply {' and '.join(flags)} to"
            raise UsageError(f"{cause}; name some with --inputs, or drop {'those flags' if flags[1:] else 'the flag'}")
        for library in self.custom_ops:
            if not library.is_file():
                raise UsageError(f"the --custom-ops library {library} does not exist; check the path")

    @property
    def hint(self) -> str:
        """The advice that ends the message for a model that doesn't run."""
        if self.inputs:
            return "check --inputs, shrink large pictures with --shape, or give kernels with --custom-ops"
        return "give real data with --inputs, sizes with --shape or kernels with --custom-ops"

    @property
    def files_read(self) -> dict[Path, str]:
        """The paths that these options read, each with its flag, so that no output overwrites them."""
        return ({self.inputs: "--inputs"} if self.inputs else {}) | dict.fromkeys(self.custom_ops, "--custom-ops")
