"""The `bnfold` command: its flags, and its last resort for errors. `commands` is imported late, for `--help`."""

import errno
import os
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from bnfold import __version__
from bnfold.cli import terminal
from bnfold.errors import EXIT_CODES, BnfoldError, InputError, explained

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


def _folding(*names: str, **details: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Folding", **details)


def _checking(*names: str, **details: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Running the models", **details)


Models = Annotated[list[Path], typer.Argument(help="ONNX models, or folders of them.", metavar="MODEL")]
Fused = Annotated[Path | None, typer.Argument(help="By default, ORIGINAL's name with .fused.onnx.", metavar="FUSED")]
Target = Annotated[
    Literal["onnx", "onnxruntime"], _folding(help="onnxruntime: merge the activation into FusedConv or FusedGemm.")
]
Leftover = Annotated[Literal["keep", "conv", "mul-add"], _folding(help="Rewrite the normalizations that can't fold.")]
MergeBranches = Annotated[bool, _folding("--merge-branches", help="Make parallel Conv branches one Conv.")]
LayerNorm = Annotated[
    bool, _folding("--layer-norm", help="Move layer and RMS normalization's scale and shift into the next MatMuls.")
]
Freeze = Annotated[
    bool, _folding("--freeze-initializers", help="Treat initializers that are also graph inputs as constants.")
]
Equalize = Annotated[bool, _folding("--equalize", help="Rescale channels for per-tensor int8. Only constants change.")]
EqualizeActivations = Annotated[
    bool, _folding("--equalize-activations", help="Equalize across Relu6 and hard-swish too, which adds nodes.")
]
Exclude = Annotated[list[str] | None, _folding(metavar="GLOB", help="Leave these nodes alone. Repeatable.")]
MaxLeft = Annotated[int | None, _folding(metavar="N", help="Exit 1 if more BatchNormalizations would stay.")]
MaxKept = Annotated[int | None, _folding(metavar="N", help="Exit 1 if more normalizations of any spelling would stay.")]
Inputs = Annotated[
    Path | None, _checking(metavar="PATH", help="Real data: .npy, .npz, .pb or an image, or a folder of them.")
]
PixelRange = Annotated[
    Literal["raw", "unit", "signed", "imagenet"],
    _checking(help="An image's range: 0 to 255, 0 to 1, -1 to 1, or as ImageNet models take it."),
]
Shapes = Annotated[
    list[str] | None,
    _checking(
        "--shape", metavar="NAME=1,3,224,224", help="An input's shape; NAME=8 sets a symbolic dimension. Repeatable."
    ),
]
CustomOps = Annotated[list[Path] | None, _checking(metavar="LIB", help="A library of onnxruntime custom operators.")]
Runs = Annotated[int, _checking(metavar="N", help="How many sets of inputs to generate.")]
Seed = Annotated[int, _checking(metavar="N", help="The seed of the generated inputs.")]
Tolerance = Annotated[
    float | None,
    _checking(metavar="X", help="The largest relative error at a changed tensor. By default, rounding decides."),
]
Reports = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="Write a report: FILE.md or FILE.html. Repeatable.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="List every node.")]


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Fold BatchNormalization into the weights of an ONNX model, and check that it still computes the same."""
    if version:
        terminal.show_text(f"bnfold {__version__}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        raise InputError("no command given; run `bnfold fuse MODEL`, or see `bnfold --help`")


@app.command()
def fuse(
    models: Models,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="By default, MODEL's name with .fused.onnx. For several, a folder."
        ),
    ] = None,
    target: Target = "onnx",
    leftover: Leftover = "keep",
    merge_branches: MergeBranches = False,
    layer_norm: LayerNorm = False,
    freeze_initializers: Freeze = False,
    equalize: Equalize = False,
    equalize_activations: EqualizeActivations = False,
    exclude: Exclude = None,
    max_left: MaxLeft = None,
    max_kept: MaxKept = None,
    no_verify: Annotated[bool, _checking("--no-verify", help="Write the result without running it.")] = False,
    inputs: Inputs = None,
    pixels: PixelRange = "unit",
    shape: Shapes = None,
    custom_ops: CustomOps = None,
    runs: Runs = 1,
    seed: Seed = 0,
    tolerance: Tolerance = None,
    report: Reports = None,
    json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Fold, verify and write."""
    return _carry_out("fuse", **locals())


@app.command()
def inspect(
    models: Models,
    target: Target = "onnx",
    leftover: Leftover = "keep",
    merge_branches: MergeBranches = False,
    layer_norm: LayerNorm = False,
    freeze_initializers: Freeze = False,
    equalize: Equalize = False,
    equalize_activations: EqualizeActivations = False,
    exclude: Exclude = None,
    max_left: MaxLeft = None,
    max_kept: MaxKept = None,
    report: Reports = None,
    json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Show what fuse would do, and write nothing."""
    return _carry_out("fuse", **locals(), dry_run=True)


@app.command()
def verify(
    original: Annotated[Path, typer.Argument(help="A model, or a folder of pairs.", metavar="ORIGINAL")] = Path(),
    fused: Fused = None,
    inputs: Inputs = None,
    pixels: PixelRange = "unit",
    shape: Shapes = None,
    custom_ops: CustomOps = None,
    runs: Runs = 1,
    seed: Seed = 0,
    tolerance: Tolerance = None,
    report: Reports = None,
    json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Check that two models, or each X.onnx and X.fused.onnx in a folder, compute the same."""
    return _carry_out("verify", **locals())


@app.command()
def compare(
    original: Annotated[Path, typer.Argument(help="An ONNX model.", metavar="ORIGINAL")],
    other: Annotated[Path, typer.Argument(help="A lossy version of it, such as a quantized one.", metavar="OTHER")],
    min_snr: Annotated[
        float | None, typer.Option(metavar="DB", help="Exit 1 if an output has less signal to noise.")
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Exit 1 if the top class agrees less often: 0 to 1.")
    ] = None,
    inputs: Inputs = None,
    pixels: PixelRange = "unit",
    shape: Shapes = None,
    custom_ops: CustomOps = None,
    runs: Runs = 1,
    seed: Seed = 0,
    report: Reports = None,
    json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Measure how close a lossy model is to its original, at the outputs and layer by layer."""
    return _carry_out("compare", **locals())


@app.command()
def bench(
    original: Annotated[Path, typer.Argument(help="An ONNX model.", metavar="ORIGINAL")],
    fused: Fused = None,
    inputs: Inputs = None,
    pixels: PixelRange = "unit",
    shape: Shapes = None,
    custom_ops: CustomOps = None,
    runs: Annotated[int, _checking(metavar="N", help="How many alternating rounds to time.")] = 30,
    seed: Seed = 0,
    json: Json = False,
) -> int:
    """Time both models in onnxruntime, with its optimizations off and on."""
    return _carry_out("bench", **locals())


def _carry_out(name: str, /, **flags: Any) -> int:
    from bnfold.cli import commands

    return int(getattr(commands, name)(**flags))


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code. Every failure is one line, and JSON too if that was asked for."""
    try:
        if not terminal.reopen_closed_streams():
            raise terminal.StdoutError("stdout is closed; send it to a file or to /dev/null")
        code = app(arguments, prog_name="bnfold", standalone_mode=False) or 0
        if code != EXIT_CODES["interrupted"]:  # typer's way to tell of Ctrl-C
            return int(code)
        status, message = "interrupted", "interrupted"
    except (KeyboardInterrupt, typer.Abort):
        status, message = "interrupted", "interrupted"
    except (BnfoldError, terminal.StdoutError) as error:
        status, message = "error", str(error)
    except Exception as error:
        status, message = "error", _explain(error)
    if reports := _reports_in(arguments):
        from bnfold.report.files import write_failure
        from bnfold.report.runs import Run

        command = arguments[0] if arguments[0] in ("fuse", "inspect", "verify", "compare") else ""
        write_failure(reports, command, Run((), status, message))
    if "--json" in arguments:
        with suppress(terminal.StdoutError):
            terminal.show_json(status=status, message=message)
    terminal.tell("error", message)
    return EXIT_CODES[status]


def _reports_in(arguments: list[str]) -> list[Path]:
    """Read from the bare words, since the failure may be that they can't be parsed."""
    words = [
        part
        for word in takewhile("--".__ne__, arguments)
        for part in (word.split("=", 1) if word.startswith("--report=") else [word])
    ]
    return [Path(path) for flag, path in pairwise(words) if flag == "--report"]


def _explain(error: Exception) -> str:
    # typer's usage errors have different classes from version to version, but all have this method.
    if hasattr(error, "format_message"):
        return f"{' '.join(error.format_message().split()).rstrip('.')}; see `bnfold --help`"
    # Every file that bnfold writes has its own message, so this is typer printing the help.
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return str(terminal.StdoutError.of(error))
    if os.environ.get("BNFOLD_TRACEBACK") and not isinstance(error, MemoryError):
        raise error
    return explained(error)
