"""`compare`, `quantize` and `bench`."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.comparison.options import CompareOptions
from bnfold.comparison.result import BenchResult, CompareResult
from bnfold.errors import RejectedError, UsageError
from bnfold.fusion.options import FoldOptions
from bnfold.jobs.sources import Source, as_file, with_fused
from bnfold.measuring.options import Goals, LossyOptions
from bnfold.options import Progress, RunOptions, command_words, flags_given
from bnfold.paths import INT8_SUFFIX, PathLike, default_output, temporary_folder
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.result import QuantizeResult
from bnfold.runtime.process import Child, CrashError
from bnfold.wording import TO_ACCEPT_LESS

if TYPE_CHECKING:
    from bnfold.graph.model import Model


def compare(original: Source, other: "Source | None", options: CompareOptions, progress: Progress) -> CompareResult:
    if (other is None) == (options.outputs is None):
        raise UsageError("compare needs a second model or else --outputs; name exactly one of the two")
    with ExitStack() as stack:
        child = stack.enter_context(Child(progress, "bnfold.comparison.steps"))
        child.start()
        from bnfold.measuring.user_metric import call_with_metric

        paths = [stack.enter_context(as_file(model)) for model in (original, other) if model is not None]
        try:
            return call_with_metric(
                child, _compare_files, paths, stack.enter_context(temporary_folder()), options=options
            )
        except CrashError as crash:
            return CompareResult("unverified", _explained(crash, options))


def quantize(source: Source, output: PathLike | None, options: QuantizeOptions, progress: Progress) -> QuantizeResult:
    with ExitStack() as stack:
        child = stack.enter_context(Child(progress, "bnfold.quantization.steps"))
        child.start()
        from bnfold.graph.io.read import load
        from bnfold.graph.io.write import FileLayout, Output, check_destination
        from bnfold.measuring.user_metric import call_with_metric

        model = load(source)
        path = Path(output) if output is not None else model.path and default_output(model.path, INT8_SUFFIX)
        if path:
            check_destination(path)
        pending = stack.enter_context(Output(path, model)) if path else None
        made = stack.enter_context(temporary_folder()) / "int8.onnx"
        try:
            result = call_with_metric(
                child, _quantize_file, stack.enter_context(as_file(source)), made, options=options
            )
        except CrashError as crash:
            result = QuantizeResult("unverified", _explained(crash, options))
        result = replace(result, target=options.target, fallback=options.higher_precision)
        if result.accepts_min_snr is not None:
            cure = _how_to_accept(model.path, path, options, result.accepts_min_snr)
            result = replace(result, message=f"{result.message}{TO_ACCEPT_LESS}{cure}")
        if not result.ok:
            raise RejectedError(result.message, result)
        quantized = load(made)
        if pending:
            pending.write(FileLayout(quantized))
            pending.commit()
            result = replace(result, output_data=pending.data_file)
        return replace(result, output=path, model=None if model.path else quantized.filled(quantized.proto))


def _explained(crash: CrashError, options: LossyOptions) -> str:
    """A target's own runtime runs in the same process as onnxruntime."""
    if crash.in_runtime and options.target in ("openvino", "qnn"):
        return f"{crash}, or the runtime for --target {options.target} did; upgrade that, or choose another --target"
    return f"{crash}; {options.run.hint}"


def _how_to_accept(model: Path | None, output: Path | None, options: QuantizeOptions, min_snr: float) -> str:
    if model is None or options.run.inputs_are_from_memory:
        return f"call it with min_snr={min_snr:g} as the only goal"
    flags = flags_given(replace(options, goals=Goals(min_snr)))
    flags |= {} if output == default_output(model, INT8_SUFFIX) else {"--output": output}
    words = [f"./{model}" if str(model).startswith("-") else str(model)]
    words += command_words(flags)
    return f"run: {shlex.join(['bnfold', 'quantize', *words])}"


def _quantize_file(progress: Progress, path: Path, output: Path, options: QuantizeOptions) -> QuantizeResult:
    from bnfold.quantization.steps import quantize_file

    return quantize_file(progress, path, output, options)


def bench(original: Path, other: Path | None, options: RunOptions, progress: Progress) -> BenchResult:
    with Child(progress) as child, nullcontext((original, other)) if other else with_fused(original, None) as paths:
        try:
            return child.call(_bench_files, *paths, options)
        except CrashError as crash:
            return BenchResult("unverified", f"{crash}; {options.hint}")


def _compare_files(progress: Progress, paths: list[Path], folder: Path, options: CompareOptions) -> CompareResult:
    from bnfold.comparison.steps import compare_files, compare_saved

    if options.outputs:
        return compare_saved(progress, paths[0], options.outputs, options)
    return compare_files(progress, paths, folder, options, _folded_versions(paths[0]))


def _folded_versions(path: Path) -> Iterator["Model"]:
    """What a user may have given to a quantizer in place of this model. Each is made only if it is asked for."""
    from bnfold.fusion.driver import fold_model
    from bnfold.graph.io.read import load

    for options in (FoldOptions(), FoldOptions(equalize=True), FoldOptions(equalize_activations=True)):
        fold_model(model := load(path), options)
        yield model


def _bench_files(progress: Progress, original: Path, other: Path, options: RunOptions) -> BenchResult:
    from bnfold.comparison.bench import bench_files

    return bench_files(progress, original, other, options)
