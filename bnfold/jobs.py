"""Carries out each command, for the command line and the public functions alike.

Imports are late on purpose: the child process starts first, and this process never imports onnxruntime.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from bnfold.errors import InputError
from bnfold.options import RUN_HINT, CompareOptions, FuseOptions, Progress, RunOptions, VerifyOptions
from bnfold.paths import PathLike, default_output
from bnfold.results import BenchResult, CompareResult, FuseResult, VerifyResult
from bnfold.runtime.process import Child, CrashError
from bnfold.verification.isolated import verify_in, verifying_child

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = "PathLike | ModelProto"


def fuse(model: Source, output: PathLike | None, options: FuseOptions, progress: Progress) -> FuseResult:
    with verifying_child(progress) as child:
        if options.verify:
            child.start()
        from bnfold.fusion.steps import fuse_model

        return fuse_model(model, output, options, child, progress)


def verify(original: Source, fused: "Source | None", options: VerifyOptions, progress: Progress) -> VerifyResult:
    with verifying_child(progress) as child, _with_fused(original, fused) as paths:
        return verify_in(child, *paths, options)


def compare(original: Source, other: Source, options: CompareOptions, progress: Progress) -> CompareResult:
    with Child(progress) as child, _as_file(original) as first, _as_file(other) as second:
        try:
            return child.call(_compare_files, first, second, options)
        except CrashError as crash:
            return CompareResult("unverified", f"{crash}; {RUN_HINT}")


def bench(original: Path, fused: Path | None, options: RunOptions, progress: Progress) -> BenchResult:
    with Child(progress) as child, _with_fused(original, fused) as paths:
        try:
            return child.call(_bench_files, *paths, options)
        except CrashError as crash:
            return BenchResult("unverified", f"{crash}; {RUN_HINT}")


def _compare_files(progress: Progress, original: Path, other: Path, options: CompareOptions) -> CompareResult:
    from bnfold.comparison.steps import compare_files

    return compare_files(progress, original, other, options)


def _bench_files(progress: Progress, original: Path, fused: Path, options: RunOptions) -> BenchResult:
    from bnfold.comparison.bench import bench_files

    return bench_files(progress, original, fused, options)


@contextmanager
def _with_fused(original: Source, fused: "Source | None") -> Iterator[tuple[Path, Path]]:
    if fused is None:
        if not isinstance(original, str | os.PathLike):
            raise InputError("a ModelProto has no path to find its fused model by; pass the fused model too")
        fused = default_output(Path(original))
    if _is_absent(fused) and not _is_absent(original):
        raise InputError(f"{fused} does not exist; run `bnfold fuse` first, or check the path")
    with _as_file(original) as first, _as_file(fused) as second:
        yield first, second


def _is_absent(model: Source) -> bool:
    return isinstance(model, str | os.PathLike) and not os.path.lexists(model)


@contextmanager
def _as_file(model: Source) -> Iterator[Path]:
    if isinstance(model, str | os.PathLike):
        yield Path(model)
        return
    from bnfold.model.io.read import load
    from bnfold.model.io.write import on_disk

    with on_disk(load(model)) as path:
        yield path
