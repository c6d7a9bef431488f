"""Runs a command line, and handles the errors that end one."""

import errno
from collections import Counter
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated

import typer

from bnfold import __version__
from bnfold.cli import exact_flags, progress, signals, terminal
from bnfold.cli.flags import COMMAND_LINE, Command, HelpFlag, switch
from bnfold.errors import EXIT_CODES, InputError, explained, wants_traceback
from bnfold.wording import command_line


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


def run(arguments: list[str]) -> int:
    """Runs a command line, and returns its exit code. A failure prints one line and, with --json, a JSON object."""
    signals.start_interrupting()
    COMMAND_LINE.set(command_line(["bnfold", *arguments]))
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
            status, message = "interrupted", progress.interrupted()
        elif isinstance(error, Exception):
            status, message = "error", _explain(error)
        else:
            raise
    if reports := _reports_in(arguments):
        _write_failure_reports(reports, arguments, status, message)
    if "--json" in arguments:
        with suppress(terminal.StdoutError):
            terminal.show_json(arguments[0], status=status, message=message)
    terminal.tell("error", message)
    return EXIT_CODES[status]


def _write_failure_reports(reports: list[Path], arguments: list[str], status: str, message: str) -> None:
    """Writes the --report files after a failure. Skips any whose path is also another argument, such as a model."""
    from bnfold.report.files import write_failure
    from bnfold.report.runs import Invocation, Run

    command = arguments[0] if arguments[0] in ("fuse", "inspect", "verify", "compare", "quantize") else ""
    mentions = Counter(Path(part) for word in arguments for part in {word, word.partition("=")[2] or word})
    other_paths = list(mentions - Counter(reports))
    write_failure(reports, Invocation(command, COMMAND_LINE.get()), Run.stopped((), status, message), other_paths)


def _app_for(arguments: list[str]) -> typer.Typer:
    """Builds the typer app, with flags only for the command named. Building them all would slow a short run."""
    commands: tuple[Command, ...] = exact_flags.COMMANDS
    if not arguments or arguments[0] not in {command.__name__ for command in commands}:
        from bnfold.cli import lossy_flags

        commands += lossy_flags.COMMANDS
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_root)
    for command in commands:
        app.command(command.__name__, help=command.__doc__)(command if command.__name__ in arguments else lambda: 0)
    return app


def _reports_in(arguments: list[str]) -> list[Path]:
    """Finds the --report paths in the raw arguments, since the error to report may be that they can't be parsed."""
    words = []
    for word in takewhile(lambda word: word != "--", arguments):
        words += word.split("=", 1) if word.startswith("--report=") else [word]
    return [Path(path) for flag, path in pairwise(words) if flag == "--report"]


def _explain(error: Exception) -> str:
    """Returns the one-line message for an error, or raises it again if its traceback is wanted."""
    if isinstance(error, terminal.StdoutError):
        return str(error)
    # typer's usage errors have different classes from version to version, but all have this method.
    if hasattr(error, "format_message"):
        return f"{' '.join(error.format_message().split()).rstrip('.')}; see `bnfold --help`"
    # bnfold handles the errors of its own writes, so a full disk here means that typer was printing the help.
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return str(terminal.StdoutError.of(error))
    if wants_traceback(error):
        raise error
    return explained(error)
