"""`fuse`, `verify` and `compare`. They import what is slow to import only once the child process is on its way."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bnfold.errors import InputError
from bnfold.options import Floors, Gates, Options, Pixels, Settings
from bnfold.paths import default_output
from bnfold.report.files import check_reports, write_failure, write_reports
from bnfold.report.runs import Run
from bnfold.results import BenchResult, CompareResult, FuseResult, VerifyResult
from bnfold.runtime.process import Child, CrashError, Progress
from bnfold.verification.isolated import verify_in, verifying_child

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from onnx import ModelProto

    Arrays = ArrayLike | Mapping[str, ArrayLike]
    Data = str | os.PathLike[str] | Arrays | Iterable[Arrays]

PathLike = str | os.PathLike[str]
ShapeRequests = Mapping[str, int | Sequence[int]]


def fuse(
    model: "PathLike | ModelProto",
    output: PathLike | None = None,
    *,
    target: Literal["onnx", "onnxruntime"] = "onnx",
    leftover: Literal["keep", "conv", "mul-add"] = "keep",
    merge_branches: bool = False,
    layer_norm: bool = False,
    freeze_initializers: bool = False,
    equalize: bool = False,
    equalize_activations: bool = False,
    exclude: str | Sequence[str] = (),
    max_left: int | None = None,
    max_kept: int | None = None,
    verify: bool = True,
    dry_run: bool = False,
    inputs: "Data | None" = None,
    pixels: Pixels = "unit",
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    runs: int = 1,
    seed: int = 0,
    tolerance: float | None = None,
    report: PathLike | Sequence[PathLike] = (),
    progress: Progress | None = None,
) -> FuseResult:
    """Fold, verify and write, as `bnfold fuse` does; with `dry_run`, only report, as `bnfold inspect` does.

    A path is written to `output`, by default `NAME.fused.onnx` beside it. A ModelProto is left unchanged: the
    fused one is the result's `model`, and is written only if `output` is given.

    Raises InputError or OutputError, or RejectedError if the result differs, can't be verified or fails a gate.
    """
    with _reported(report, "inspect" if dry_run else "fuse", model) as write:
        globs = [exclude] if isinstance(exclude, str) else exclude
        options = Options(target, leftover, merge_branches, layer_norm, freeze_initializers, globs)
        options = replace(options, equalize=equalize or equalize_activations, equalize_activations=equalize_activations)
        settings = replace(_settings(pixels, shape, custom_ops, runs, seed, tolerance), own_output=True)
        gates, progress, verify = Gates(max_left, max_kept), progress or _silent, verify and not dry_run
        with verifying_child(progress) as child, _with_data(settings, inputs if verify else None) as settings:
            if verify:
                child.start()
            from bnfold.fusion.steps import Verifier, fuse_model

            verifier = Verifier(child, settings) if verify else None
            result = fuse_model(model, output, options, gates, verifier, dry_run, progress)
        write(result)
    return result


def verify(
    original: "PathLike | ModelProto",
    fused: "PathLike | ModelProto | None" = None,
    *,
    inputs: "Data | None" = None,
    pixels: Pixels = "unit",
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    runs: int = 1,
    seed: int = 0,
    tolerance: float | None = None,
    report: PathLike | Sequence[PathLike] = (),
    progress: Progress | None = None,
) -> VerifyResult:
    """Check that two models compute the same. `fused` defaults to where `fuse` writes by default.

    A difference is a result whose `ok` is false, not an error. Raises InputError for an unusable model or option.
    """
    with _reported(report, "verify", original, fused) as write:
        settings = _settings(pixels, shape, custom_ops, runs, seed, tolerance)
        with (
            verifying_child(progress or _silent) as child,
            _files(original, fused) as paths,
            _with_data(settings, inputs) as settings,
        ):
            result = verify_in(child, *paths, settings)
        write(result)
    return result


def compare(
    original: "PathLike | ModelProto",
    other: "PathLike | ModelProto",
    *,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    inputs: "Data | None" = None,
    pixels: Pixels = "unit",
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    runs: int = 1,
    seed: int = 0,
    report: PathLike | Sequence[PathLike] = (),
    progress: Progress | None = None,
) -> CompareResult:
    """Measure how close a model that is meant to be lossy, such as a quantized one, is to its original.

    An output below a minimum is a result whose `ok` is false. Raises InputError for an unusable model or option.
    """
    with _reported(report, "compare", original, other) as write:
        settings, floors = _settings(pixels, shape, custom_ops, runs, seed, None), Floors(min_snr, min_agreement)
        with (
            Child("bnfold.comparison.steps", progress or _silent) as child,
            _as_file(original) as first,
            _as_file(other) as second,
            _with_data(settings, inputs) as settings,
        ):
            try:
                result: CompareResult = child.call("compare_files", first, second, settings, floors)
            except CrashError as crash:
                result = CompareResult("unverified", f"{crash}; {settings.cures}")
        write(result)
    return result


def bench(
    original: PathLike,
    fused: PathLike | None,
    *,
    inputs: PathLike | None,
    pixels: Pixels,
    shape: ShapeRequests | None,
    custom_ops: Sequence[PathLike],
    runs: int,
    seed: int,
    progress: Progress,
) -> BenchResult:
    settings = _settings(pixels, shape, custom_ops, runs, seed, None)
    with (
        Child("bnfold.comparison.bench", progress) as child,
        _files(original, fused) as paths,
        _with_data(settings, inputs) as settings,
    ):
        try:
            result: BenchResult = child.call("bench_files", *paths, settings)
        except CrashError as crash:
            result = BenchResult("unverified", f"{crash}; try other inputs with --inputs or --shape")
    return result


@contextmanager
def _reported(report: PathLike | Sequence[PathLike], command: str, *models: object) -> Iterator[Callable[[Any], None]]:
    """Gives a function that writes a result to the reports. A failure is written to them too."""
    paths = [Path(each) for each in _listed(report)]
    names = [each if isinstance(each, str | os.PathLike) else "a ModelProto" for each in models if each is not None]

    try:
        check_reports(paths)
        yield lambda result: write_reports(paths, command, [Run.of(names, result)])
    except (Exception, KeyboardInterrupt) as error:
        write_failure(paths, command, Run.of(names, error))
        raise


def _listed(paths: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def _settings(
    pixels: Pixels,
    shape: ShapeRequests | None,
    custom_ops: PathLike | Sequence[PathLike],
    runs: int,
    seed: int,
    tolerance: float | None,
) -> Settings:
    paths = [os.path.abspath(each) for each in _listed(custom_ops)]
    return Settings(None, dict(shape or {}), paths, runs, seed, tolerance, pixels=pixels)


@contextmanager
def _with_data(settings: Settings, inputs: "Data | None") -> Iterator[Settings]:
    if inputs is None or isinstance(inputs, str | os.PathLike):
        yield replace(settings, inputs=None if inputs is None else Path(inputs))
        return
    from bnfold.inputs.spool import spooled

    with spooled(inputs) as folder:
        yield replace(settings, inputs=folder, inputs_are_spooled=True)


@contextmanager
def _files(original: "PathLike | ModelProto", fused: "PathLike | ModelProto | None") -> Iterator[tuple[Path, Path]]:
    if fused is None:
        if not isinstance(original, str | os.PathLike):
            raise InputError("a ModelProto has no default partner; pass the fused model too")
        fused = default_output(Path(original))
    if _is_absent(fused) and not _is_absent(original):
        raise InputError(f"{fused} does not exist; run `bnfold fuse` first, or check the path")
    with _as_file(original) as first, _as_file(fused) as second:
        yield first, second


def _is_absent(model: "PathLike | ModelProto") -> bool:
    return isinstance(model, str | os.PathLike) and not os.path.lexists(model)


@contextmanager
def _as_file(model: "PathLike | ModelProto") -> Iterator[Path]:
    if isinstance(model, str | os.PathLike):
        yield Path(model)
        return
    from bnfold.model.io.read import load
    from bnfold.model.io.write import on_disk

    with on_disk(load(model)) as path:
        yield path


def _silent(_: str) -> None:
    pass
