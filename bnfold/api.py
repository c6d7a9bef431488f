"""The public functions. Each turns its keywords into one options object, runs a job, and writes the reports."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

from bnfold import jobs
from bnfold.collisions import require_no_collision
from bnfold.errors import OutputError
from bnfold.options import (
    CommandOptions,
    CompareOptions,
    FoldOptions,
    FuseOptions,
    Goals,
    ImageOptions,
    Leftover,
    Pixels,
    Progress,
    QuantizeOptions,
    Resize,
    RunOptions,
    Target,
    VerifyOptions,
    files_read_for,
)
from bnfold.paths import FUSED_SUFFIX, INT8_SUFFIX, PathLike, default_output
from bnfold.report.files import check_reports, write_failure, write_reports
from bnfold.report.runs import Invocation, Run
from bnfold.results import CompareResult, FuseResult, QuantizeResult, VerifyResult
from bnfold.targets import ActivationType, Fallback

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from onnx import ModelProto

    Arrays = ArrayLike | Mapping[str, ArrayLike]
    Data = str | os.PathLike[str] | Arrays | Iterable[Arrays]

_Result = TypeVar("_Result", FuseResult, VerifyResult, CompareResult, QuantizeResult)
ShapeRequests = Mapping[str, int | Sequence[int]]


def fuse(
    model: "PathLike | ModelProto",
    output: PathLike | None = None,
    *,
    target: Target = "onnx",
    leftover: Leftover = "keep",
    merge_branches: bool = False,
    layer_norm: bool = False,
    freeze_initializers: bool = False,
    equalize: bool = False,
    equalize_activations: bool = False,
    exclude: str | Sequence[str] = (),
    max_left: int | None = None,
    max_kept: int | None = None,
    fold_input_scaling: bool = False,
    verify: bool = True,
    dry_run: bool = False,
    inputs: "Data | None" = None,
    resize: Resize = "stretch",
    pixels: Pixels = "unit",
    mean: float | Sequence[float] = (),
    std: float | Sequence[float] = (),
    bgr: bool = False,
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    runs: int = 1,
    seed: int = 0,
    tolerance: float | None = None,
    report: PathLike | Sequence[PathLike] = (),
    progress: Callable[[str], None] | None = None,
) -> FuseResult:
    """Fold, verify and write, as `bnfold fuse` does; with `dry_run`, only report, as `bnfold inspect` does.

    A path is written to `output`, by default `NAME.fused.onnx` beside it. A ModelProto is left unchanged: the
    fused one is the result's `model`, and is written only if `output` is given.

    Raises InputError or OutputError, or RejectedError if the result differs, can't be verified or fails a gate.
    """
    with _Reports(report, "inspect" if dry_run else "fuse", model) as reports:
        globs = [exclude] if isinstance(exclude, str) else exclude
        fold = FoldOptions(
            target,
            leftover,
            merge_branches,
            layer_norm,
            freeze_initializers,
            equalize,
            equalize_activations,
            globs,
            max_left,
            max_kept,
            fold_input_scaling,
        )
        verify = verify and not dry_run
        with _run_options(
            inputs if verify else None, _images(resize, pixels, mean, std, bgr), shape, custom_ops, runs, seed
        ) as run:
            options = FuseOptions(fold, VerifyOptions(run, tolerance, own_output=True) if verify else None, dry_run)
            reports.check(options, output, None if dry_run else FUSED_SUFFIX)
            return reports.written(jobs.fuse(model, output, options, _as_text(progress)))


def verify(
    original: "PathLike | ModelProto",
    fused: "PathLike | ModelProto | None" = None,
    *,
    inputs: "Data | None" = None,
    resize: Resize = "stretch",
    pixels: Pixels = "unit",
    mean: float | Sequence[float] = (),
    std: float | Sequence[float] = (),
    bgr: bool = False,
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    runs: int = 1,
    seed: int = 0,
    tolerance: float | None = None,
    report: PathLike | Sequence[PathLike] = (),
    progress: Callable[[str], None] | None = None,
) -> VerifyResult:
    """Check that two models compute the same. `fused` defaults to where `fuse` writes by default.

    A difference is a result whose `ok` is false, not an error. Raises InputError for an unusable model or option.
    """
    with (
        _Reports(report, "verify", original, fused) as reports,
        _run_options(inputs, _images(resize, pixels, mean, std, bgr), shape, custom_ops, runs, seed) as run,
    ):
        reports.check(options := VerifyOptions(run, tolerance))
        return reports.written(jobs.verify(original, fused, options, _as_text(progress)))


def compare(
    original: "PathLike | ModelProto",
    other: "PathLike | ModelProto | None" = None,
    *,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    sensitivity: bool = False,
    optimized: bool = False,
    outputs: "Data | None" = None,
    inputs: "Data | None" = None,
    resize: Resize = "stretch",
    pixels: Pixels = "unit",
    mean: float | Sequence[float] = (),
    std: float | Sequence[float] = (),
    bgr: bool = False,
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    runs: int = 1,
    seed: int = 0,
    report: PathLike | Sequence[PathLike] = (),
    progress: Callable[[str], None] | None = None,
) -> CompareResult:
    """Measure how close a model that is meant to be lossy, such as a quantized one, is to its original.

    In place of `other`, `outputs` gives the results that another runtime computed from `inputs`.
    An output below a minimum is a result whose `ok` is false. Raises InputError for an unusable model or option.
    """
    with (
        _Reports(report, "compare", original, other) as reports,
        _run_options(inputs, _images(resize, pixels, mean, std, bgr), shape, custom_ops, runs, seed) as run,
        _as_path(outputs, "outputs") as saved,
    ):
        options = CompareOptions(run, Goals(min_snr, min_agreement), sensitivity, optimized, saved)
        reports.check(options)
        return reports.written(jobs.compare(original, other, options, _as_text(progress)))


def quantize(
    model: "PathLike | ModelProto",
    output: PathLike | None = None,
    *,
    inputs: "Data | None" = None,
    min_snr: float | Literal["none"] | None = None,
    min_agreement: float | None = None,
    fallback: Fallback | None = None,
    keep_float: str | Sequence[str] = (),
    per_tensor: bool = False,
    activations: ActivationType | None = None,
    resize: Resize = "stretch",
    pixels: Pixels = "unit",
    mean: float | Sequence[float] = (),
    std: float | Sequence[float] = (),
    bgr: bool = False,
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    report: PathLike | Sequence[PathLike] = (),
    progress: Callable[[str], None] | None = None,
) -> QuantizeResult:
    """Fuse, equalize and quantize to int8 on `inputs`, measure and write, as `bnfold quantize` does.

    A path is written to `output`, by default `NAME.int8.onnx` beside it. A ModelProto is left unchanged: the
    quantized one is the result's `model`, and is written only if `output` is given.

    Raises InputError or OutputError, or RejectedError if `min_snr` can't be met or the result can't be measured.
    """
    with (
        _Reports(report, "quantize", model) as reports,
        _run_options(inputs, _images(resize, pixels, mean, std, bgr), shape, custom_ops, 1, 0) as run,
    ):
        globs = [keep_float] if isinstance(keep_float, str) else keep_float
        goals = Goals.for_quantizing(min_snr, Goals(None, min_agreement))
        options = QuantizeOptions(run, goals, "onnxruntime", fallback, activations, globs, per_tensor)
        reports.check(options, output, INT8_SUFFIX)
        return reports.written(jobs.quantize(model, output, options, _as_text(progress)))


class _Reports:
    """Writes the reports of one call, whether it returns a result or raises."""

    def __init__(self, report: PathLike | Sequence[PathLike], command: str, *models: object) -> None:
        self._paths, self._invocation = (
            _paths(report),
            Invocation(command, f"bnfold.{command.replace('inspect', 'fuse')}()"),
        )
        self._models = [Path(each) for each in models if isinstance(each, str | os.PathLike)]
        self._names = [
            each if isinstance(each, str | os.PathLike) else "a ModelProto" for each in models if each is not None
        ]
        self._named, self._is_written = list(self._models), False

    def __enter__(self) -> "_Reports":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and not self._is_written:
            write_failure(self._paths, self._invocation, Run.of(self._names, error), self._named)

    def check(self, options: CommandOptions, output: PathLike | None = None, suffix: str | None = None) -> None:
        """Call this before any work. With `suffix`, the call writes a model."""
        self._invocation = Invocation.of(self._invocation.command, self._invocation.line, options)
        outputs, others = {}, files_read_for(options)
        if suffix and (output is not None or self._models):
            model = self._models[0] if self._models else Path(os.devnull)
            outputs[model] = default_output(model, suffix) if output is None else Path(output)
        self._named += [*outputs.values(), *others]
        require_no_collision(self._models, outputs, self._paths, others, isinstance(options, QuantizeOptions))
        check_reports(self._paths)

    def written(self, result: _Result) -> _Result:
        self._is_written = True
        if failures := write_reports(self._paths, self._invocation, [Run.of(self._names, result)]):
            raise OutputError(failures[0])
        return result


@contextmanager
def _run_options(
    inputs: "Data | None",
    images: ImageOptions,
    shape: ShapeRequests | None,
    custom_ops: PathLike | Sequence[PathLike],
    runs: int,
    seed: int,
) -> Iterator[RunOptions]:
    options = RunOptions(None, images, dict(shape or {}), _paths(custom_ops), runs, seed)
    with _as_path(inputs, "inputs") as path:
        yield replace(options, inputs=path, inputs_are_from_memory=not isinstance(inputs, str | os.PathLike | None))


@contextmanager
def _as_path(data: "Data | None", keyword: str) -> Iterator[Path | None]:
    if data is None or isinstance(data, str | os.PathLike):
        yield None if data is None else Path(data)
        return
    from bnfold.inputs.spool import spooled

    with spooled(data, keyword) as folder:
        yield folder


def _images(
    resize: Resize, pixels: Pixels, mean: float | Sequence[float], std: float | Sequence[float], bgr: bool
) -> ImageOptions:
    means, deviations = ([*map(float, each)] if isinstance(each, Iterable) else [float(each)] for each in (mean, std))
    return ImageOptions(resize, pixels, means, deviations, bgr)


def _paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(each) for each in paths]


def _as_text(progress: Callable[[str], None] | None) -> Progress:
    return lambda activity, _=0: progress(activity) if progress else None
