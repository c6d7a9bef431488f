"""The commands, and the handling of errors that end one. `commands` is imported late, so that `--help` is quick."""

import copy
import errno
import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any

import typer

from bnfold import __version__
from bnfold.cli import signals, terminal
from bnfold.cli.flags import COMMAND_LINE, Display, HelpFlag, JsonFlag, RecursiveFlag, switch, with_flags
from bnfold.errors import EXIT_CODES, InputError, explained, wants_traceback
from bnfold.options.exact import FoldOptions, FuseOptions, VerifyOptions
from bnfold.options.lossy import DEFAULT_MIN_SNR, CompareOptions, Goals, QuantizeOptions
from bnfold.options.running import RunOptions

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

Models = Annotated[list[Path], typer.Argument(help="ONNX models, or folders of them.", metavar="MODEL")]
Original = Annotated[Path, typer.Argument(help="An ONNX model.", metavar="ORIGINAL")]
_BESIDE_THE_ORIGINAL = "By default, ORIGINAL's name with .fused.onnx."


def _output_flag(default: str) -> Any:
    return typer.Option("--output", "-o", metavar="OUT", help=f"By default, {default}. For several models, a folder.")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, switch("Show the version.", "--version")] = False,
    _help: HelpFlag = False,
) -> None:
    """Fold BatchNormalization in ONNX models and verify the result. Quantize to int8, and measure accuracy and speed.

    Start with `bnfold fuse MODEL`. `bnfold COMMAND --help` lists a command's flags.
    """
    if version:
        terminal.show_text(f"bnfold {__version__}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        raise InputError("no command given; run `bnfold fuse MODEL`, or see `bnfold --help`")


@app.command()
@with_flags()
def fuse(
    models: Models,
    fold: FoldOptions,
    check: VerifyOptions,
    display: Display,
    output: Annotated[Path | None, _output_flag("NAME.fused.onnx")] = None,
    no_verify: Annotated[bool, switch("Write the result without running it.", "--no-verify")] = False,
    recursive: RecursiveFlag = False,
) -> int:
    """Fold normalizations into weights, verify the result, and write it."""
    from bnfold.cli import commands

    options = FuseOptions(fold, None if no_verify else replace(check, own_output=True))
    return commands.fuse(models, output, options, display, recursive)


@app.command()
@with_flags()
def inspect(models: Models, fold: FoldOptions, display: Display, recursive: RecursiveFlag = False) -> int:
    """Show what fuse would do, and why a normalization would stay. Writes nothing."""
    from bnfold.cli import commands

    return commands.fuse(models, None, FuseOptions(fold, dry_run=True), display, recursive)


@app.command()
@with_flags()
def verify(
    options: VerifyOptions,
    display: Display,
    original: Annotated[Path, typer.Argument(help="A model, or a folder of pairs.", metavar="ORIGINAL")] = Path(),
    fused: Annotated[Path | None, typer.Argument(help=_BESIDE_THE_ORIGINAL, metavar="FUSED")] = None,
    recursive: RecursiveFlag = False,
) -> int:
    """Check that two models, or each X.onnx and X.fused.onnx in a folder, compute the same."""
    from bnfold.cli import commands

    return commands.verify(original, fused, options, display, recursive)


@app.command()
@with_flags(without=("runs", "seed"))
def quantize(
    models: Models,
    min_snr: Annotated[
        str | None,
        typer.Option(
            metavar="DB|none",
            help=f"The least signal to noise in any output, or part of one. {DEFAULT_MIN_SNR:g}, unless another goal "
            "is given.",
            rich_help_panel=Goals.help_heading,
        ),
    ] = None,
    *,
    options: QuantizeOptions,
    display: Display,
    output: Annotated[Path | None, _output_flag("NAME.int8.onnx")] = None,
    recursive: RecursiveFlag = False,
) -> int:
    """Write the fastest int8 model that meets your accuracy goals on --inputs, in your target runtime."""
    from bnfold.cli import lossy_commands

    return lossy_commands.quantize(models, output, options.with_min_snr(min_snr), display, recursive)


@app.command()
@with_flags()
def compare(
    original: Original,
    options: CompareOptions,
    display: Display,
    other: Annotated[
        Path | None, typer.Argument(help="A lossy version of it, such as a quantized one.", metavar="OTHER")
    ] = None,
) -> int:
    """Measure how much accuracy an int8 or float16 model has lost, and at which layers."""
    from bnfold.cli import lossy_commands

    return lossy_commands.compare(original, other, options, display)


@app.command()
@with_flags()
def bench(
    original: Original,
    run: RunOptions,
    other: Annotated[
        Path | None, typer.Argument(help=f"A fused or quantized version. {_BESIDE_THE_ORIGINAL}", metavar="OTHER")
    ] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="How many alternating rounds to time.")] = 30,
    json: JsonFlag = False,
) -> int:
    """Time two models in onnxruntime, with its optimizations off and on."""
    from bnfold.cli import lossy_commands

    return lossy_commands.bench(original, other, replace(run, runs=runs), Display(json))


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
    for command in filter(None, (registered.callback for registered in app.registered_commands)):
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
