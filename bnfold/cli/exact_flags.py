"""Declares the commands `fuse`, `inspect` and `verify`. Each imports its work late, so that `--help` is quick."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bnfold.cli.flags import (
    BESIDE_THE_ORIGINAL,
    Display,
    Models,
    RecursiveFlag,
    output_flag,
    switch,
    with_flags,
)
from bnfold.fusion.options import FoldOptions, FuseOptions
from bnfold.verification.options import VerifyOptions


@with_flags()
def fuse(
    models: Models,
    fold: FoldOptions,
    check: VerifyOptions,
    display: Display,
    output: Annotated[Path | None, output_flag("NAME.fused.onnx")] = None,
    no_verify: Annotated[bool, switch("Write the result without verifying it.", "--no-verify")] = False,
    recursive: RecursiveFlag = False,
) -> int:
    """Fold normalizations into weights, verify the result, and write it."""
    from bnfold.cli import commands

    options = FuseOptions(fold, None if no_verify else replace(check, own_output=True))
    return commands.convert("fuse", models, output, options, display, recursive)


@with_flags()
def inspect(models: Models, fold: FoldOptions, display: Display, recursive: RecursiveFlag = False) -> int:
    """Show what fuse would fold, and why any normalization would stay. Writes nothing."""
    from bnfold.cli import commands

    return commands.convert("inspect", models, None, FuseOptions(fold, dry_run=True), display, recursive)


@with_flags()
def verify(
    options: VerifyOptions,
    display: Display,
    original: Annotated[Path, typer.Argument(help="A model, or a folder of pairs.", metavar="ORIGINAL")] = Path(),
    fused: Annotated[Path | None, typer.Argument(help=BESIDE_THE_ORIGINAL, metavar="FUSED")] = None,
    recursive: RecursiveFlag = False,
) -> int:
    """Check that two models, or each X.onnx and X.fused.onnx in a folder, compute the same."""
    from bnfold.cli import commands

    return commands.verify(original, fused, options, display, recursive)


COMMANDS = (fuse, inspect, verify)
