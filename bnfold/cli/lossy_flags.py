"""Declares the commands `quantize`, `compare` and `bench`. Each imports its work late, so that `--help` is quick."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bnfold.cli.flags import (
    BESIDE_THE_ORIGINAL,
    Display,
    JsonFlag,
    Models,
    RecursiveFlag,
    output_flag,
    with_flags,
)
from bnfold.comparison.options import CompareOptions
from bnfold.measuring.options import DEFAULT_MIN_SNR, Goals
from bnfold.options import RunOptions
from bnfold.quantization.options import QuantizeOptions

Original = Annotated[Path, typer.Argument(help="An ONNX model.", metavar="ORIGINAL")]


@with_flags(without=("runs", "seed"))
def quantize(
    models: Models,
    min_snr: Annotated[
        str | None,
        typer.Option(
            metavar="DB|none",
            help="The lowest signal-to-noise ratio to accept in any output, or in any part of one. "
            f"The default is {DEFAULT_MIN_SNR:g}, unless another accuracy goal is given.",
            rich_help_panel=Goals.help_heading,
        ),
    ] = None,
    max_time: Annotated[
        float | None,
        typer.Option(
            metavar="RATIO",
            help="The highest run time to accept in the target, as a ratio to the original's, such as 0.8.",
            rich_help_panel=Goals.help_heading,
        ),
    ] = None,
    *,
    options: QuantizeOptions,
    display: Display,
    output: Annotated[Path | None, output_flag("NAME.int8.onnx")] = None,
    recursive: RecursiveFlag = False,
) -> int:
    """Write the fastest int8 model that meets your accuracy goals on --inputs, in your target runtime."""
    from bnfold.cli import commands

    options = replace(options, max_time=max_time).with_min_snr(min_snr)
    return commands.convert("quantize", models, output, options, display, recursive)


@with_flags()
def compare(
    original: Annotated[Path, typer.Argument(help="An ONNX model, or a folder of pairs.", metavar="ORIGINAL")],
    options: CompareOptions,
    display: Display,
    other: Annotated[
        Path | None, typer.Argument(help="A lossy version of it, such as a quantized one.", metavar="OTHER")
    ] = None,
    recursive: RecursiveFlag = False,
) -> int:
    """Measure how much accuracy an int8 or float16 model has lost, and where.

    Given a folder, it compares each X.onnx with its X.int8.onnx.
    """
    from bnfold.cli import commands

    return commands.compare(original, other, options, display, recursive)


@with_flags()
def bench(
    original: Original,
    run: RunOptions,
    other: Annotated[
        Path | None, typer.Argument(help=f"A fused or quantized version. {BESIDE_THE_ORIGINAL}", metavar="OTHER")
    ] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="How many alternating rounds to time.")] = 30,
    json: JsonFlag = False,
) -> int:
    """Time two models in onnxruntime, with its optimizations off and on."""
    from bnfold.cli import commands

    return commands.measure("bench", original, other, replace(run, runs=runs), Display(json))


COMMANDS = (quantize, compare, bench)
