"""`fuse` and `verify`: the only place that joins folding, checking and storage."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from bnfold.check.isolated import verify_in, verifying_child
from bnfold.errors import InputError, RejectedError
from bnfold.fold.driver import Options, fold_model
from bnfold.fold.sources import BATCH_NORM
from bnfold.inputs.files import read_datasets
from bnfold.inputs.generated import requested_sizes
from bnfold.model.output import Layout, Output, check_destination
from bnfold.model.proto import ModelProto
from bnfold.model.signature import fed_inputs
from bnfold.model.storage import Model, load
from bnfold.paths import default_output
from bnfold.results import BenchResult, FuseResult, Size, VerifyResult
from bnfold.runtime.process import Child, CrashError, Progress
from bnfold.settings import Settings

PathLike = str | os.PathLike[str]
ShapeRequests = Mapping[str, int | Sequence[int]]


def fuse(
    model: PathLike | ModelProto,
    output: PathLike | None = None,
    *,
    target: Literal["onnx", "onnxruntime"] = "onnx",
    leftover: Literal["keep", "conv", "mul-add"] = "keep",
    merge_branches: bool = False,
    layer_norm: bool = False,
    freeze_initializers: bool = False,
    exclude: str | Sequence[str] = (),
    max_left: int | None = None,
    verify: bool = True,
    dry_run: bool = False,
    inputs: PathLike | None = None,
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    runs: int = 1,
    seed: int = 0,
    tolerance: float | None = None,
    progress: Progress | None = None,
) -> FuseResult:
    """Fold, verify and write, as `bnfold fuse` does; with `dry_run`, only report, as `bnfold inspect` does.

    A path is written to `output`, by default `NAME.fused.onnx` beside it. A ModelProto is left unchanged: the
    fused one is the result's `model`, and is written only if `output` is given.

    Raises InputError or OutputError, or RejectedError if the result differs, can't be verified or fails `max_left`.
    """
    globs = [exclude] if isinstance(exclude, str) else exclude
    options = Options(target, leftover, merge_branches, layer_norm, freeze_initializers, globs)
    settings = replace(_settings(inputs, shape, custom_ops, runs, seed, tolerance), own_output=True)
    if max_left is not None and max_left < 0:
        raise InputError(f"--max-left is {max_left}; give 0 or more")
    progress, verify = progress or _silent, verify and not dry_run
    with ExitStack() as stack:
        child = stack.enter_context(verifying_child(progress))
        if verify:
            child.start()
        progress("reading")
        loaded = load(model)
        path = Path(output) if output is not None else loaded.path and default_output(loaded.path)
        if path and not dry_run:
            check_destination(path)
        if verify:
            _check_settings(loaded, settings)
        # Verification reads files, so it needs the original on disk before the folds change it.
        original = loaded.path or (stack.enter_context(_on_disk(loaded)) if verify else None)

        progress("folding")
        result, layout = _fold(loaded, options, path)
        left = sum(kept.op_type == BATCH_NORM and kept.code != "excluded" for kept in result.kept)
        if max_left is not None and left > max_left:
            message = f"{left} BatchNormalization would stay, over --max-left {max_left}; see why, or try --leftover"
            raise RejectedError(message, replace(result, status="gate-failed"))
        if dry_run:
            return result

        if path:
            progress("writing")
            pending = stack.enter_context(Output(path, loaded))
            pending.write(layout)
            result = replace(result, after=replace(result.after, bytes=pending.nbytes))
        if verify and original and result.folded:
            progress("verifying")
            verification = verify_in(
                child, original, pending.temporary if path else stack.enter_context(_on_disk(loaded)), settings
            )
            result = replace(result, status=verification.status, verification=verification)
            if not verification.ok:
                raise RejectedError(verification.message, result)
        if path:
            pending.commit()
        return replace(result, output=path, model=None if loaded.path else loaded.filled(loaded.proto))


def verify(
    original: PathLike | ModelProto,
    fused: PathLike | ModelProto | None = None,
    *,
    inputs: PathLike | None = None,
    shape: ShapeRequests | None = None,
    custom_ops: PathLike | Sequence[PathLike] = (),
    runs: int = 1,
    seed: int = 0,
    tolerance: float | None = None,
    progress: Progress | None = None,
) -> VerifyResult:
    """Check that two models compute the same. `fused` defaults to where `fuse` writes by default.

    A difference is a result whose `ok` is false, not an error. Raises InputError for an unusable model or option.
    """
    settings = _settings(inputs, shape, custom_ops, runs, seed, tolerance)
    with verifying_child(progress or _silent) as child, _files(original, fused) as paths:
        return verify_in(child, *paths, settings)


def bench(
    original: PathLike,
    fused: PathLike | None,
    *,
    inputs: PathLike | None,
    shape: ShapeRequests | None,
    custom_ops: Sequence[PathLike],
    runs: int,
    seed: int,
    progress: Progress,
) -> BenchResult:
    settings = _settings(inputs, shape, custom_ops, runs, seed, None)
    with Child("bnfold.measure.bench", progress) as child, _files(original, fused) as paths:
        try:
            result: BenchResult = child.call("bench_files", *paths, settings)
        except CrashError as crash:
            result = BenchResult("unverified", f"{crash}; try other inputs with --inputs or --shape")
    return result


def _fold(model: Model, options: Options, path: Path | None) -> tuple[FuseResult, Layout]:
    bytes_before = model.file_bytes or Layout(model).nbytes("")
    outcome = fold_model(model, options)
    layout = Layout(model, unchanged=not outcome.folded)
    if layout.outgrew_one_file and path:
        outcome.warnings.append("the model is over 2 GB, too large for one file, so its weights are in external data")
    before = Size(*outcome.counts_before, bytes_before)
    after = Size(*outcome.counts_after, layout.nbytes(f"{path.name}.data" if path else ""))
    return FuseResult("ok", tuple(outcome.folded), tuple(outcome.kept), before, after, tuple(outcome.warnings)), layout


def _settings(
    inputs: PathLike | None,
    shape: ShapeRequests | None,
    custom_ops: PathLike | Sequence[PathLike],
    runs: int,
    seed: int,
    tolerance: float | None,
) -> Settings:
    libraries = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
    paths = [os.path.abspath(each) for each in libraries]
    return Settings(None if inputs is None else Path(inputs), dict(shape or {}), paths, runs, seed, tolerance)


def _check_settings(model: Model, settings: Settings) -> None:
    """Refuse a wrong --shape or --inputs before the long work."""
    requested_sizes(model.proto, settings.shape)
    if settings.inputs:
        next(read_datasets(settings.inputs, fed_inputs(model.proto)))


@contextmanager
def _files(original: PathLike | ModelProto, fused: PathLike | ModelProto | None) -> Iterator[tuple[Path, Path]]:
    if fused is None:
        if not isinstance(original, str | os.PathLike):
            raise InputError("a ModelProto has no default partner; pass the fused model too")
        fused = default_output(Path(original))
    if _is_absent(fused) and not _is_absent(original):
        raise InputError(f"{fused} does not exist; run `bnfold fuse` first, or check the path")
    with ExitStack() as stack:
        first, second = (
            Path(each) if isinstance(each, str | os.PathLike) else stack.enter_context(_on_disk(load(each)))
            for each in (original, fused)
        )
        yield first, second


def _is_absent(model: PathLike | ModelProto) -> bool:
    return isinstance(model, str | os.PathLike) and not os.path.lexists(model)


@contextmanager
def _on_disk(model: Model) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bnfold-", ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "model.onnx"
        with Output(path, model) as output:
            output.write(Layout(model))
            output.commit()
        yield path


def _silent(_: str) -> None:
    pass
