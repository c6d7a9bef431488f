"""The flags that several commands share. Each group is a function that turns its flags into one options object."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from bnfold.errors import UsageError
from bnfold.options import FoldOptions, ImageOptions, Leftover, Pixels, Resize, RunOptions, Target

# The command line as the user typed it, for the reports.
COMMAND_LINE = ContextVar("command line", default="")


class Display(NamedTuple):
    """How to show the results."""

    json: bool
    verbose: bool = False
    reports: Sequence[Path] = ()


def _folding(description: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=description, metavar=metavar, rich_help_panel="Folding")


def running(description: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=description, metavar=metavar, rich_help_panel="Running the models")


def _images(description: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=description, metavar=metavar, rich_help_panel="Pictures in --inputs")


JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
RecursiveFlag = Annotated[bool, typer.Option("--recursive", help="Take the models in a folder's subfolders too.")]
ToleranceFlag = Annotated[
    float | None,
    running(
        "The largest relative error to accept at a changed tensor. By default, only rounding errors pass.", metavar="X"
    ),
]


def _fold_flags(
    target: Annotated[
        Target, _folding("onnxruntime also merges each activation into a FusedConv or FusedGemm.")
    ] = "onnx",
    leftover: Annotated[
        Leftover, _folding("Replace the normalizations that can't fold with these operators.")
    ] = "keep",
    merge_branches: Annotated[bool, _folding("Merge parallel Convs that are summed.", "--merge-branches")] = False,
    layer_norm: Annotated[
        bool, _folding("Fold the scale and shift of layer and RMS normalizations too.", "--layer-norm")
    ] = False,
    freeze_initializers: Annotated[
        bool, _folding("Treat initializers that are also graph inputs as constants.", "--freeze-initializers")
    ] = False,
    equalize: Annotated[
        bool, _folding("Rescale channels so that int8 loses less. Adds no nodes.", "--equalize")
    ] = False,
    equalize_activations: Annotated[
        bool, _folding("Equalize across Relu6 and hard-swish too. Adds nodes.", "--equalize-activations")
    ] = False,
    fold_input_scaling: Annotated[
        bool, _folding("Also fold a standardization of the input that an int8 model needs.", "--fold-input-scaling")
    ] = False,
    exclude: Annotated[list[str] | None, _folding("Leave these nodes unchanged. Repeatable.", metavar="GLOB")] = None,
    max_left: Annotated[
        int | None, _folding("Exit 1 if more than N BatchNormalization nodes would stay.", metavar="N")
    ] = None,
    max_kept: Annotated[
        int | None, _folding("As --max-left, but also counts normalizations written as Mul and Add.", metavar="N")
    ] = None,
) -> FoldOptions:
    return FoldOptions(
        target,
        leftover,
        merge_branches,
        layer_norm,
        freeze_initializers,
        equalize,
        equalize_activations,
        exclude or (),
        max_left,
        max_kept,
        fold_input_scaling,
    )


def _run_flags(
    inputs: Annotated[
        Path | None, running("Your data: a .npy, .npz or .pb file, an image, or a folder of them.", metavar="PATH")
    ] = None,
    resize: Annotated[
        Resize, _images("Fit a picture by stretching it, by cropping its centre, or by centring it on grey.")
    ] = "stretch",
    pixels: Annotated[Pixels, _images("The range of its values: 0 to 255, 0 to 1, -1 to 1, or ImageNet's.")] = "unit",
    mean: Annotated[str | None, _images("Subtract this after --pixels.", metavar="R,G,B")] = None,
    std: Annotated[str | None, _images("Then divide by this.", metavar="R,G,B")] = None,
    bgr: Annotated[bool, _images("Last, put the channels in the order blue, green, red.", "--bgr")] = False,
    shape: Annotated[
        list[str] | None,
        running("An input's shape, or NAME=8 for a named dimension. Repeatable.", metavar="NAME=1,3,224,224"),
    ] = None,
    custom_ops: Annotated[
        list[Path] | None, running("A library of onnxruntime custom operators.", metavar="LIB")
    ] = None,
    runs: Annotated[int, running("How many sets of random inputs to try.", metavar="N")] = 1,
    seed: Annotated[int, running("The seed of the random inputs.", metavar="N")] = 0,
) -> RunOptions:
    images = ImageOptions(resize, pixels, _numbers("--mean", mean), _numbers("--std", std), bgr)
    return RunOptions(inputs, images, dict(map(_sizes, shape or ())), custom_ops or (), runs, seed)


def _display_flags(
    report: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Write a report: FILE.md or FILE.html. Repeatable.")
    ] = None,
    json: JsonFlag = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List every node.")] = False,
) -> Display:
    return Display(json, verbose, report or ())


_GROUPS: dict[object, Callable[..., object]] = {
    FoldOptions: _fold_flags,
    RunOptions: _run_flags,
    Display: _display_flags,
}


def with_flag_groups(command: Callable[..., int]) -> Callable[..., int]:
    """Show typer each group's flags in place of the command's parameter of that group's type.

    A flag that the command declares itself replaces the group's.
    """
    own = inspect.signature(command).parameters
    groups = {name: _GROUPS[each.annotation] for name, each in own.items() if each.annotation in _GROUPS}
    flags = {
        name: [each for each in inspect.signature(group).parameters.values() if each.name not in own]
        for name, group in groups.items()
    }

    @wraps(command)
    def expanded(**values: Any) -> int:
        for name, group in groups.items():
            values[name] = group(**{each.name: values.pop(each.name) for each in flags[name]})
        return command(**values)

    listed = [each.replace(kind=each.KEYWORD_ONLY) for name in own for each in flags.get(name, [own[name]])]
    expanded.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in listed}
    return expanded


def _sizes(request: str) -> tuple[str, list[int]]:
    name, _, listed = request.rpartition("=")
    parts = [part.strip() for part in listed.strip("[]()").replace("x", ",").split(",")]
    if not name or not all(part.isascii() and part.isdigit() for part in parts):
        raise UsageError(f"--shape {request} is not understood; write NAME=1,3,224,224 or DIMENSION=8")
    return name, [int(part) for part in parts]


def _numbers(flag: str, written: str | None) -> list[float]:
    try:
        return [] if written is None else [float(part) for part in written.strip("[]()").split(",")]
    except ValueError:
        raise UsageError(f"{flag} {written} is not understood; write three numbers, as in 0.5,0.5,0.5") from None
