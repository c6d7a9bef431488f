"""The public functions. Each fills one options object from its keywords, runs a job, and writes the reports."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from bnfold.collisions import require_no_collision
from bnfold.comparison import job as comparison
from bnfold.comparison.options import CompareOptions
from bnfold.comparison.result import CompareResult
from bnfold.errors import OutputError
from bnfold.fusion import job as fusion
from bnfold.fusion.options import FoldOptions, FoldTarget, FuseOptions, Leftover
from bnfold.fusion.result import FuseResult
from bnfold.measuring.options import Metric
from bnfold.options import (
    CommandOptions,
    ImageOptions,
    Pixels,
    Progress,
    Resize,
    ShapeRequests,
    as_paths,
    from_keywords,
)
from bnfold.paths import FUSED_SUFFIX, INT8_SUFFIX, PathLike, default_output
from bnfold.quantization import job as quantization
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.result import QuantizeResult
from bnfold.report.files import check_reports, write_failure, write_reports
from bnfold.report.runs import Invocation, Run
from bnfold.targets import ActivationType, Fallback, TargetName
from bnfold.verification import job as verification
from bnfold.verification.options import VerifyOptions
from bnfold.verification.result import VerifyResult

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from onnx import ModelProto

    Arrays = ArrayLike | Mapping[str, ArrayLike]
    Data = str | os.PathLike[str] | Arrays | Iterable[Arrays]

_Result = TypeVar("_Result", FuseResult, VerifyResult, CompareResult, QuantizeResult)


def fuse(
    model: "PathLike | ModelProto",
    output: PathLike | None = None,
    *,
    target: FoldTarget = "onnx",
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
    pixels: Pixels | None = None,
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
    given, verifies = dict(locals()), verify and not dry_run
    if inputs is not None and not verifies:  # nothing reads the data
        given |= {"inputs": None, **vars(ImageOptions())}
    with _Reports(report, "inspect" if dry_run else "fuse", model) as reports, _with_data_in_files(given) as keywords:
        check = replace(from_keywords(VerifyOptions, keywords), own_output=True)
        options = FuseOptions(from_keywords(FoldOptions, keywords), check if verifies else None, dry_run)
        reports.check(options, output, None if dry_run else FUSED_SUFFIX)
        return reports.written(fusion.fuse(model, output, options, _as_text(progress)))


def verify(
    original: "PathLike | ModelProto",
    fused: "PathLike | ModelProto | None" = None,
    *,
    inputs: "Data | None" = None,
    resize: Resize = "stretch",
    pixels: Pixels | None = None,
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
    given = dict(locals())
    with _Reports(report, "verify", original, fused) as reports, _with_data_in_files(given) as keywords:
        reports.check(options := from_keywords(VerifyOptions, keywords))
        return reports.written(verification.verify(original, fused, options, _as_text(progress)))


def compare(
    original: "PathLike | ModelProto",
    other: "PathLike | ModelProto | None" = None,
    *,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    metric: Metric | str | None = None,
    target: TargetName = "onnxruntime",
    input_check: bool = True,
    ignore_output: str | Sequence[str] = (),
    sensitivity: bool = False,
    optimized: bool = False,
    outputs: "Data | None" = None,
    inputs: "Data | None" = None,
    resize: Resize = "stretch",
    pixels: Pixels | None = None,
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
    A missed goal is a result whose `ok` is false. Raises InputError for an unusable model or option.
    """
    given = dict(locals())
    with _Reports(report, "compare", original, other) as reports, _with_data_in_files(given) as keywords:
        reports.check(options := from_keywords(CompareOptions, keywords))
        return reports.written(comparison.compare(original, other, options, _as_text(progress), fusion.folded_versions))


def quantize(
    model: "PathLike | ModelProto",
    output: PathLike | None = None,
    *,
    inputs: "Data | None" = None,
    min_snr: float | Literal["none"] | None = None,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    metric: Metric | str | None = None,
    target: TargetName = "onnxruntime",
    input_check: bool = True,
    ignore_output: str | Sequence[str] = (),
    fallback: Fallback | None = None,
    keep_float: str | Sequence[str] = (),
    per_tensor: bool = False,
    activations: ActivationType | None = None,
    resize: Resize = "stretch",
    pixels: Pixels | None = None,
    mean: float | Sequence[float] = (),
    std: float | Sequence[float] = (),
    bgr: bool = False,
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    report: PathLike | Sequence[PathLike] = (),
    progress: Callable[[str], None] | None = None,
) -> QuantizeResult:
    """Make the fastest int8 model that meets the goals on `inputs`, in the target, as `bnfold quantize` does.

    A path is written to `output`, by default `NAME.int8.onnx` beside it. A ModelProto is left unchanged: the
    quantized one is the result's `model`, and is written only if `output` is given.

    Raises InputError or OutputError, or RejectedError if a goal can't be met or the result can't be measured.
    """
    given = dict(locals(), min_snr=None)
    with _Reports(report, "quantize", model) as reports, _with_data_in_files(given) as keywords:
        options = from_keywords(QuantizeOptions, keywords).with_min_snr(min_snr)
        reports.check(options, output, INT8_SUFFIX)
        return reports.written(quantization.quantize(model, output, options, _as_text(progress)))


class _Reports:
    """Writes the reports of one call, whether it returns a result or raises."""

    def __init__(self, report: PathLike | Sequence[PathLike], command: str, *models: object) -> None:
        self._paths = as_paths(report)
        self._invocation = Invocation(command, f"bnfold.{command.replace('inspect', 'fuse')}()")
        self._models = [Path(model) for model in models if isinstance(model, str | os.PathLike)]
        given = (model for model in models if model is not None)
        self._names = [model if isinstance(model, str | os.PathLike) else "a ModelProto" for model in given]
        self._named, self._is_written = list(self._models), False

    def __enter__(self) -> "_Reports":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and not self._is_written:
            write_failure(self._paths, self._invocation, Run.of(self._names, error), self._named)

    def check(self, options: CommandOptions, output: PathLike | None = None, suffix: str | None = None) -> None:
        """Call this before any work. With `suffix`, the call writes a model."""
        self._invocation = Invocation.of(self._invocation.command, self._invocation.line, options)
        outputs, others = {}, options.files_read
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
def _with_data_in_files(keywords: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The child process reads files, so arrays wait in temporary ones."""
    with ExitStack() as stack:
        changed = dict(keywords)
        for name in ("inputs", "outputs"):
            if isinstance(data := keywords.get(name), str | os.PathLike):
                changed[name] = Path(data)
            elif data is not None:
                from bnfold.data.spool import spooled

                changed |= {name: stack.enter_context(spooled(data, name)), f"{name}_are_from_memory": True}
        yield changed


def _as_text(progress: Callable[[str], None] | None) -> Progress:
    return lambda activity, _=0: progress(activity) if progress else None
