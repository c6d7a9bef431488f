"""What `quantize`, `compare` and `bench` do once their flags are parsed, as `exact_commands` has it for the others."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from bnfold.cli import signals, terminal
from bnfold.cli.conversion import Conversion, convert
from bnfold.cli.flags import Display
from bnfold.cli.session import Session
from bnfold.comparison import job as comparison
from bnfold.comparison.options import CompareOptions
from bnfold.errors import EXIT_CODES
from bnfold.fusion import job as fusion
from bnfold.options import Progress, RunOptions
from bnfold.paths import (
    INT8_SUFFIX,
    expanded,
)
from bnfold.quantization import job as quantization
from bnfold.quantization.options import QuantizeOptions
from bnfold.report.document import fields_of
from bnfold.report.lossy_lines import bench_lines, compare_lines, quantize_lines
from bnfold.report.runs import Result, Run


def quantize(
    models: list[Path], output: Path | None, options: QuantizeOptions, display: Display, recursive: bool
) -> int:
    def job(model: Path, path: Path, is_one_of_several: bool, progress: Progress) -> Result:
        return quantization.quantize(model, path, replace(options, is_one_of_several=is_one_of_several), progress)

    session = Session("quantize", options, display)
    command = Conversion(
        INT8_SUFFIX, job, partial(quantize_lines, verbose=display.verbose), ("--keep-float", options.keep_float)
    )
    return convert(session, command, expanded(models), output, recursive)


def compare(original: Path, other: Path | None, options: CompareOptions, display: Display) -> int:
    session = Session("compare", options, display)
    session.check([original, other] if other else [original], {})
    with terminal.progress() as progress:
        result = comparison.compare(original, other, options, progress, fusion.folded_versions)
    session.add(Run.of([original, other or options.outputs], result), compare_lines(result, verbose=display.verbose))
    return session.finish(fields_of(result))


def bench(original: Path, other: Path | None, options: RunOptions, display: Display) -> int:
    with terminal.progress() as progress:
        result = comparison.bench(original, other, options, progress)
    signals.stop_interrupting()
    if display.json:
        terminal.show_json("bench", **fields_of(result))
    else:
        terminal.show(bench_lines(result))
    if result.status != "ok":
        terminal.tell("error", result.message)
    return EXIT_CODES[result.status]
