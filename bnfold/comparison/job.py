"""Runs `compare` and `bench` in a child process. Imports are late, so that only the child imports onnxruntime."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.comparison.options import CompareOptions
from bnfold.comparison.result import BenchResult, CompareResult
from bnfold.errors import UsageError
from bnfold.measuring.options import LossyOptions
from bnfold.options import Progress, RunOptions
from bnfold.paths import temporary_folder
from bnfold.runtime.process import Child, CrashError
from bnfold.sources import Source, as_file, with_fused

if TYPE_CHECKING:
    from bnfold.graph.model import Model


# A function that gives the fused versions of a model. It is passed in, because this package imports no fusion code.
Versions = Callable[[Path], Iterable["Model"]]


def compare(
    original: Source, other: "Source | None", options: CompareOptions, progress: Progress, versions: Versions
) -> CompareResult:
    """Compare a model with a second model or with saved outputs.

    If the child process crashes, the result has the status "unverified".
    """
    if (other is None) == (options.outputs is None):
        raise UsageError("compare needs a second model or else --outputs; name exactly one of the two")
    with ExitStack() as stack:
        child = stack.enter_context(Child(progress, "bnfold.comparison.steps"))
        child.start()
        from bnfold.measuring.user_metric import call_with_metric

        paths = [stack.enter_context(as_file(model)) for model in (original, other) if model is not None]
        folder = stack.enter_context(temporary_folder())
        try:
            return call_with_metric(child, _compare_files, paths, folder, versions, options=options)
        except CrashError as crash:
            return CompareResult("unverified", crash_message(crash, options))


def crash_message(crash: CrashError, options: LossyOptions) -> str:
    """The message for a crash in the child process, which onnxruntime or the target's runtime may have caused."""
    if crash.in_runtime and options.rules.has_own_runtime:
        cause = f"{crash}, or the runtime for --target {options.target} did"
        return f"{cause}; upgrade that runtime, or choose another --target"
    return f"{crash}; {options.run.hint}"


def bench(original: Path, other: Path | None, options: RunOptions, progress: Progress) -> BenchResult:
    """Time two models. Without `other`, the original is timed against its fused version."""
    with Child(progress) as child, nullcontext((original, other)) if other else with_fused(original, None) as paths:
        try:
            return child.call(_bench_files, *paths, options)
        except CrashError as crash:
            return BenchResult("unverified", f"{crash}; {options.hint}")


def _compare_files(
    progress: Progress, paths: list[Path], folder: Path, versions: Versions, options: CompareOptions
) -> CompareResult:
    from bnfold.comparison.steps import compare_files, compare_saved

    if options.outputs:
        return compare_saved(progress, paths[0], options.outputs, options)
    return compare_files(progress, paths, folder, options, versions(paths[0]))


def _bench_files(progress: Progress, original: Path, other: Path, options: RunOptions) -> BenchResult:
    from bnfold.comparison.bench import bench_files

    return bench_files(progress, original, other, options)
