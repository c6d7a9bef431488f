"""What each command does once its flags are parsed: call `api`, show the results, and return the exit code."""

import os
from pathlib import Path
from typing import Any

from bnfold import api, terminal
from bnfold.errors import BnfoldError, RejectedError, UsageError
from bnfold.paths import default_output, pairs_in, same_file
from bnfold.report.document import as_json
from bnfold.report.lines import Line, bench_lines, compare_lines, fuse_lines, verify_lines
from bnfold.results import EXIT_CODES


def fuse(
    model: Path,
    json: bool,
    verbose: bool,
    output: Path | None = None,
    no_verify: bool = False,
    dry_run: bool = False,
    **flags: Any,
) -> int:
    options = _keywords(flags) | {"verify": not no_verify, "dry_run": dry_run}
    message = None
    try:
        with terminal.progress() as progress:
            result = api.fuse(model, output, progress=progress, **options)
    except BnfoldError as error:
        message = str(error) if dry_run else f"{error}{_earlier_output(model, output or default_output(model))}"
        if not isinstance(error, RejectedError):
            raise type(error)(message) from None
        result = error.result
    if json:
        terminal.show_json(**as_json(result), message=message)
    else:
        terminal.show(fuse_lines(result, verbose=verbose, dry_run=dry_run))
    _warn(*result.warnings, *(() if result.verification is None else result.verification.warnings))
    if message:
        terminal.tell("error", message)
    return EXIT_CODES[result.status]


def verify(original: Path, fused: Path | None, json: bool, verbose: bool, **flags: Any) -> int:
    in_folder = fused is None and os.path.isdir(original)
    pairs, alone = pairs_in(original) if in_folder else ([(original, fused or default_output(original))], [])
    entries = []
    for first, second in pairs:
        entry: dict[str, Any] = {"original": first, "fused": second}
        try:
            with terminal.progress() as progress:
                result = api.verify(first, second, progress=progress, **_keywords(flags))
            entry |= vars(result)
            lines = list(verify_lines(result, verbose=verbose))
            _warn(*result.warnings)
        except BnfoldError as error:
            if not in_folder:
                raise
            # One bad file must not hide what the other pairs show.
            entry, lines = entry | {"status": "error", "message": str(error)}, []
            terminal.tell("error", str(error))
        entries.append(entry)
        if not json:
            terminal.show([Line("Pair", f"{first} and {second}"), *lines])
    status = next(status for status in EXIT_CODES if any(entry["status"] == status for entry in entries))
    if json:
        message = next(entry["message"] for entry in entries if entry["status"] == status)
        terminal.show_json(status=status, message=message, pairs=entries, unpaired=alone)
    elif alone:
        terminal.show([Line("No partner", ", ".join(map(str, alone)), "bold yellow")])
    return EXIT_CODES[status]


def compare(original: Path, other: Path, json: bool, verbose: bool, **flags: Any) -> int:
    with terminal.progress() as progress:
        result = api.compare(original, other, progress=progress, **_keywords(flags))
    if json:
        terminal.show_json(**vars(result))
    else:
        terminal.show(compare_lines(result, verbose=verbose))
    _warn(*result.warnings)
    if not result.ok:
        terminal.tell("error", result.message)
    return EXIT_CODES[result.status]


def bench(original: Path, fused: Path | None, json: bool, **flags: Any) -> int:
    with terminal.progress() as progress:
        result = api.bench(original, fused, progress=progress, **_keywords(flags))
    if json:
        terminal.show_json(**vars(result))
    else:
        terminal.show(bench_lines(result))
    if result.status != "ok":
        terminal.tell("error", result.message)
    return EXIT_CODES[result.status]


def _earlier_output(model: Path, output: Path) -> str:
    if not os.path.isfile(output):
        return ""
    is_input = same_file(model, output)
    return f" ({output} is unchanged)" if is_input else f" (nothing was written: {output} is from an earlier run)"


def _warn(*warnings: str) -> None:
    for warning in warnings:
        terminal.tell("warning", warning)


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags as `api` takes them."""
    keywords = flags | {name: flags[name] or () for name in ("custom_ops", "exclude") if name in flags}
    return keywords | ({"shape": dict(map(_sizes, flags["shape"]))} if flags.get("shape") else {})


def _sizes(request: str) -> tuple[str, list[int]]:
    name, _, listed = request.rpartition("=")
    parts = [part.strip() for part in listed.strip("[]()").replace("x", ",").split(",")]
    if not name or not all(part.isascii() and part.isdigit() for part in parts):
        raise UsageError(f"--shape {request} is not understood; write NAME=1,3,224,224 or DIMENSION=8")
    return name, [int(part) for part in parts]
