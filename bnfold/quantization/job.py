"""Runs `quantize` in a child process, and moves its file into place. Only the child imports onnxruntime."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bnfold.comparison.job import crash_message
from bnfold.errors import RejectedError
from bnfold.measuring.options import Goals
from bnfold.options import Progress, command_words, flags_given
from bnfold.paths import INT8_SUFFIX, PathLike, default_output, temporary_folder
from bnfold.quantization.description import describe
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.result import QuantizeResult
from bnfold.runtime.process import Child, CrashError
from bnfold.sources import Source, as_file
from bnfold.wording import command_line


def quantize(source: Source, output: PathLike | None, options: QuantizeOptions, progress: Progress) -> QuantizeResult:
    """Quantize a model and write the result. Raises RejectedError, and writes nothing, if it is not accepted."""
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
            result = QuantizeResult("unverified", crash_message(crash, options))
        result = replace(result, target=options.target, fallback=options.higher_precision)
        if result.accepts_min_snr is not None:
            command = _accepting_command(model.path, path, options, result.accepts_min_snr)
            result = replace(result, cause=result.message, accepting_command=command)
            result = replace(result, message=describe(result).failure)
        if not result.ok:
            raise RejectedError(result.message, result)
        quantized = load(made)
        if pending:
            pending.write(FileLayout(quantized))
            pending.commit()
            result = replace(result, output_data=pending.data_file)
        return replace(result, output=path, model=None if model.path else quantized.filled(quantized.proto))


def _accepting_command(model: Path | None, output: Path | None, options: QuantizeOptions, min_snr: float) -> str | None:
    """The same command with `min_snr` as its only goal, or None if the model or the data is not in a file."""
    if model is None or options.run.inputs_are_from_memory:
        return None
    flags = flags_given(replace(options, goals=Goals(min_snr), max_time=None))
    flags |= {} if output == default_output(model, INT8_SUFFIX) else {"--output": output}
    words = [f"./{model}" if str(model).startswith("-") else str(model)]
    words += command_words(flags)
    return command_line(["bnfold", "quantize", *words])


def _quantize_file(progress: Progress, path: Path, output: Path, options: QuantizeOptions) -> QuantizeResult:
    from bnfold.quantization.steps import quantize_file

    return quantize_file(progress, path, output, options)
