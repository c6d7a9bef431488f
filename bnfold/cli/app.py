"""The commands, and the handling of errors that end one. `commands` is imported late, so that `--help` is quick."""

import copy
import errno
import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated

import typer

from bnfold import __version__
from bnfold.cli import signals, terminal
from bnfold.cli.flags import COMMAND_LINE, Display, JsonFlag, RecursiveFlag, ToleranceFlag, running, with_flag_groups
from bnfold.errors import EXIT_CODES, InputError, explained, wants_traceback
from bnfold.options import (
    CompareOptions,
    FoldOptions,
    FuseOptions,
    Goals,
    QuantizeOptions,
    RunOptions,
    VerifyOptions,
)
from bnfold.targets import ActivationType, Fallback

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


Models = Annotated[list[Path], typer.Argument(help="ONNX models, or folders of them.", metavar="MODEL")]
Original = Annotated[Path, typer.Argument(help="An ONNX model.", metavar="ORIGINAL")]
Fused = Annotated[Path | None, typer.Argument(help="By default, ORIGINAL's name with .fused.onnx.", metavar="FUSED")]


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
@with_flag_groups
def fuse(
    models: Models,
    fold: FoldOptions,
    run: RunOptions,
    display: Display,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="By default, NAME.fused.onnx. For several models, a folder."
        ),
    ] = None,
    tolerance: ToleranceFlag = None,
    no_verify: Annotated[bool, running("Write the result without running it.", "--no-verify")] = False,
    recursive: RecursiveFlag = False,
) -> int:
    """Fold normalizations into weights, check the result, and write it."""
    from bnfold.cli import commands

    check = None if no_verify else VerifyOptions(run, tolerance, own_output=True)
    return commands.fuse(models, output, FuseOptions(fold, check), display, recursive)


@app.command()
@with_flag_groups
def inspect(models: Models, fold: FoldOptions, display: Display, recursive: RecursiveFlag = False) -> int:
    """Show what fuse would do, and write nothing."""
    from bnfold.cli import commands

    return commands.fuse(models, None, FuseOptions(fold, dry_run=True), display, recursive)


@app.command()
@with_flag_groups
def verify(
    run: RunOptions,
    display: Display,
    original: Annotated[Path, typer.Argument(help="A model, or a folder of pairs.", metavar="ORIGINAL")] = Path(),
    fused: Fused = None,
    tolerance: ToleranceFlag = None,
    recursive: RecursiveFlag = False,
) -> int:
    """Check that two models, or each X.onnx and X.fused.onnx in a folder, compute the same."""
    from bnfold.cli import commands

    return commands.verify(original, fused, VerifyOptions(run, tolerance), display, recursive)


@app.command()
@with_flag_groups
def compare(
    original: Original,
    run: RunOptions,
    display: Display,
    other: Annotated[
        Path | None, typer.Argument(help="A lossy version of it, such as a quantized one.", metavar="OTHER")
    ] = None,
    outputs: Annotated[
        Path | None, typer.Option(metavar="PATH", help="In place of OTHER: results that another runtime saved.")
    ] = None,
    sensitivity: Annotated[
        bool, typer.Option("--sensitivity", help="Measure how much of the noise each quantized tensor causes.")
    ] = False,
    optimized: Annotated[
        bool, typer.Option("--optimized", help="Run OTHER as a default onnxruntime session does.")
    ] = False,
    min_snr: Annotated[
        float | None,
        typer.Option(metavar="DB", help="Exit 1 if an output, or a part of one, has less signal to noise."),
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Exit 1 if the top class agrees less often: 0 to 1.")
    ] = None,
) -> int:
    """Measure how close a lossy model is to its original, at the outputs and layer by layer."""
    from bnfold.cli import commands

    options = CompareOptions(run, Goals(min_snr, min_agreement), sensitivity, optimized, outputs)
    return commands.compare(original, other, options, display)


@app.command()
@with_flag_groups
def quantize(
    models: Models,
    run: RunOptions,
    display: Display,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="By default, NAME.int8.onnx. For several models, a folder."),
    ] = None,
    min_snr: Annotated[
        str | None,
        typer.Option(
            metavar="DB|none",
            help="The least signal to noise in any part of an output. 20, unless another goal is given.",
        ),
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(metavar="SHARE", help="How often the top class must agree: 0 to 1.")
    ] = None,
    fallback: Annotated[
        Fallback | None, typer.Option(help="The precision of the tensors that a goal keeps out of int8.")
    ] = None,
    keep_float: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these nodes unquantized. Repeatable.")
    ] = None,
    per_tensor: Annotated[
        bool, typer.Option("--per-tensor", help="One scale for a layer's weights, and not one for each channel.")
    ] = False,
    activations: Annotated[ActivationType | None, typer.Option(help="The type of the quantized activations.")] = None,
    recursive: RecursiveFlag = False,
) -> int:
    """Fuse, equalize and quantize to int8 on --inputs, measure the result, and write it."""
    from bnfold.cli import commands

    goals = Goals.for_quantizing(min_snr, Goals(None, min_agreement))
    options = QuantizeOptions(run, goals, "onnxruntime", fallback, activations, keep_float or (), per_tensor)
    return commands.quantize(models, output, options, display, recursive)


@app.command()
@with_flag_groups
def bench(
    original: Original,
    run: RunOptions,
    fused: Fused = None,
    runs: Annotated[int, running("How many alternating rounds to time.", metavar="N")] = 30,
    json: JsonFlag = False,
) -> int:
    """Time both models in onnxruntime, with its optimizations off and on."""
    from bnfold.cli import commands

    return commands.bench(original, fused, replace(run, runs=runs), Display(json))


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code. Every failure is one line, and JSON too if that was asked for."""
    signals.start_interrupting()
    COMMAND_LINE.set(shlex.join(["bnfold", *arguments]))
    try:
        if not terminal.reopen_closed_streams():
            raise terminal.StdoutError("stdout is closed; send it to a file or to /dev/null")
        code = _app_for(arguments)(arguments, prog_name="bnfold", standalone_mode=False) or 0
        if code == EXIT_CODES["interrupted"] and not signals.has_stopped_interrupting():
            raise KeyboardInterrupt  # typer turned it into this code before the command could say anything
        signals.stop_interrupting()
        return int(code)
    except BaseException as error:
        signals.stop_interrupting()
        if signals.is_received() or isinstance(error, KeyboardInterrupt | typer.Abort):
            status, message = "interrupted", "interrupted"
        elif isinstance(error, Exception):
            status, message = "error", _explain(error)
        else:
            raise
    if reports := _reports_in(arguments):
        from bnfold.report.files import write_failure
        from bnfold.report.runs import Invocation, Run

        command = arguments[0] if arguments[0] in ("fuse", "inspect", "verify", "compare", "quantize") else ""
        named = Counter(Path(part) for word in arguments for part in {word, word.partition("=")[2] or word}) - Counter(
            reports
        )
        write_failure(reports, Invocation(command, COMMAND_LINE.get()), Run((), status, message), list(named))
    if "--json" in arguments:
        with suppress(terminal.StdoutError):
            terminal.show_json(status=status, message=message)
    terminal.tell("error", message)
    return EXIT_CODES[status]


def _app_for(arguments: list[str]) -> typer.Typer:
    """Setting up the flags of every command takes longer than the rest of a short run, so the others get none."""
    smaller = copy.copy(app)
    smaller.registered_commands = []
    for command in filter(None, (each.callback for each in app.registered_commands)):
        smaller.command(command.__name__, help=command.__doc__)(command if command.__name__ in arguments else lambda: 0)
    return smaller


def _reports_in(arguments: list[str]) -> list[Path]:
    """Read from the raw arguments, since the error may be that they can't be parsed."""
    words = [
        part
        for word in takewhile("--".__ne__, arguments)
        for part in (word.split("=", 1) if word.startswith("--report=") else [word])
    ]
    return [Path(path) for flag, path in pairwise(words) if flag == "--report"]


def _explain(error: Exception) -> str:
    if isinstance(error, terminal.StdoutError):
        return str(error)
    # typer's usage errors have different classes from version to version, but all have this method.
    if hasattr(error, "format_message"):
        return f"{' '.join(error.format_message().split()).rstrip('.')}; see `bnfold --help`"
    # Every file that bnfold writes has its own message, so this is typer printing the help.
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return str(terminal.StdoutError.of(error))
    if wants_traceback(error):
        raise error
    return explained(error)
