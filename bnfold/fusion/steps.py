"""The steps of `fuse`: read, fold, check --max-left and --max-kept, write, verify, and move the file into place."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from bnfold.errors import InputError, RejectedError
from bnfold.fusion.driver import fold_model
from bnfold.fusion.log import FoldOutcome
from bnfold.fusion.options import FoldOptions, FuseOptions
from bnfold.fusion.result import FuseResult, Suggestion
from bnfold.fusion.rewriting.view import require_matches
from bnfold.graph.analysis.operators import BATCH_NORM
from bnfold.graph.io.read import load
from bnfold.graph.io.write import FileLayout, Output, check_destination, on_disk
from bnfold.graph.model import Model
from bnfold.graph.proto import ModelProto
from bnfold.options import Progress, RunOptions
from bnfold.paths import PathLike, default_output
from bnfold.runtime.process import Child
from bnfold.verification.job import verify_in
from bnfold.wording import counted

_NOTABLE_GROWTH, _NOTABLE_BYTES = 1.25, 1 << 12


def fuse_model(
    source: PathLike | ModelProto, output: PathLike | None, options: FuseOptions, child: Child, progress: Progress
) -> FuseResult:
    """Run all steps of `fuse` on one model. Raises RejectedError if a limit is exceeded or verification fails."""
    with ExitStack() as temporaries:
        progress("reading")
        model = load(source)
        if not options.is_one_of_several:
            require_matches("--exclude", options.fold.exclude, [model])
        path = Path(output) if output is not None else model.path and default_output(model.path)
        if path and not options.dry_run:
            check_destination(path)
        if options.verify:
            _check_inputs(model, options.verify.run)
            # Verification reads files, so it needs the original on disk before the folds change it.
            original = model.path or temporaries.enter_context(on_disk(model))

        progress("folding")
        bytes_before = model.file_bytes or FileLayout(model).nbytes("")
        outcome = fold_model(model, options.fold, always_advise=options.dry_run)
        layout = FileLayout(model, unchanged=not outcome.result.is_changed)
        result = _with_bytes(outcome.result, bytes_before, layout, path)
        # Finding suggestions folds the model again for each flag, so it is deferred until the child is busy verifying.
        advice = cache(lambda: tuple(suggestions(lambda: load(source), outcome)))
        if message := _exceeded_limit(options.fold, outcome):
            raise RejectedError(message, replace(result, status="gate-failed", message=message, suggestions=advice()))
        if options.dry_run:
            return replace(result, suggestions=advice())

        pending = temporaries.enter_context(Output(path, model)) if path else None
        if pending:
            progress("writing")
            pending.write(layout)
            result = replace(result, after=replace(result.after, bytes=pending.nbytes))

        if options.verify and result.is_changed:
            progress("verifying")
            fused = pending.temporary if pending else temporaries.enter_context(on_disk(model))
            child.during_next_call(advice)
            verification = verify_in(child, original, fused, options.verify)
            result = replace(result, status=verification.status, verification=verification)
            if not verification.ok:
                failed = replace(result, message=verification.message, suggestions=advice())
                raise RejectedError(verification.message, failed)

        result = replace(result, suggestions=advice())
        if pending:
            pending.commit()
            result = replace(result, output_data=pending.data_file)
        return replace(result, output=path, model=None if model.path else model.filled(model.proto))


def _check_inputs(model: Model, options: RunOptions) -> None:
    """Reject a wrong --shape or --inputs before the slow steps start."""
    if options.shape or options.inputs:
        from bnfold.data.input_shapes import requested_sizes  # slow to import
        from bnfold.data.inputs import Inputs  # slow to import
        from bnfold.graph.analysis.dataflow import Dataflow

        requested_sizes(model.proto, options.shape)
        if options.inputs:
            next(Inputs(Dataflow.of(model), options).samples({}))


def _with_bytes(result: FuseResult, bytes_before: int, layout: FileLayout, path: Path | None) -> FuseResult:
    """Add the file sizes to the result, and warn if the model grew much or now needs external data."""
    warnings = result.warnings
    if layout.outgrew_one_file and path:
        warnings += ("the model is over 2 GB, too large for one file, so its weights are in external data",)
    after = replace(result.after, bytes=layout.nbytes(f"{path.name}.data" if path else ""))
    if after.bytes > _NOTABLE_GROWTH * bytes_before + _NOTABLE_BYTES:
        growth = f"the model grows from {bytes_before:,} to {after.bytes:,} bytes"
        cause = "weights that were shared, computed or cast from 16 bits are now stored in full"
        warnings += (f"{growth}, because {cause}; to prevent that, name their layers with --exclude",)
    return replace(result, before=replace(result.before, bytes=bytes_before), after=after, warnings=warnings)


def _exceeded_limit(options: FoldOptions, outcome: FoldOutcome) -> str | None:
    """The message for an exceeded --max-left or --max-kept, or None if both are met."""
    result = outcome.result
    left = sum(kept.op_type == BATCH_NORM and kept.code not in ("excluded", "hurts-int8") for kept in result.kept)
    kept = result.after.normalizations - outcome.kept_on_purpose
    hint = "see the reasons given"
    if options.leftover == "mul-add" and not result.kept:
        hint = "the Mul and Add that replace a normalization still count as one, so pass --leftover conv"
    for count, noun, flag, limit in (
        (left, "BatchNormalization node", "--max-left", options.max_left),
        (kept, "normalization", "--max-kept", options.max_kept),
    ):
        if limit is not None and count > limit:
            return f"{counted(count, noun)} would stay, which is more than {flag} {limit}; {hint}"
    return None


def suggestions(read_again: Callable[[], Model], outcome: FoldOutcome) -> Iterator[Suggestion]:
    """Fold the model again with each promising flag, and yield those that fold more or save nodes."""
    result = outcome.result
    nodes_now = result.after.nodes - (result.equalization.nodes_added if result.equalization else 0)
    for flag, options in outcome.promising_flags.items():
        try:
            other = fold_model(read_again(), replace(options, equalize=False, equalize_activations=False)).result
        except InputError:  # damage that only this flag runs into
            continue
        normalizations = _folded(other) - _folded(result)
        nodes = nodes_now - other.after.nodes
        if normalizations > 0 or (normalizations == 0 and nodes > 0):
            yield Suggestion(flag, normalizations, nodes)


def _folded(result: FuseResult) -> int:
    return sum(fold.is_normalization and fold.kind != "leftover" for fold in result.folded)
