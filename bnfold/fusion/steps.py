"""The steps of `fuse`: the only place that joins folding, checking and storage."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from bnfold.analysis.dataflow import Flow
from bnfold.analysis.operators import BATCH_NORM
from bnfold.errors import RejectedError
from bnfold.fusion.driver import fold_model
from bnfold.fusion.log import Counts, Outcome
from bnfold.fusion.suggestions import suggestions
from bnfold.inputs.generated import Inputs, requested_sizes
from bnfold.model.io.read import load
from bnfold.model.io.write import Layout, Output, check_destination, on_disk
from bnfold.model.proto import ModelProto
from bnfold.model.stored import Model
from bnfold.options import Gates, Options, Settings
from bnfold.paths import default_output
from bnfold.results import FuseResult, Size
from bnfold.runtime.process import Child, Progress
from bnfold.verification.isolated import verify_in
from bnfold.wording import counted


@dataclass(frozen=True)
class Verifier:
    child: Child
    settings: Settings

    def check_settings(self, model: Model) -> None:
        """Refuse a wrong --shape or --inputs before the long work."""
        requested_sizes(model.proto, self.settings.shape)
        if self.settings.inputs:
            next(Inputs(Flow.of(model), self.settings).samples({}))

    def verified(self, result: FuseResult, original: Path, fused: Path) -> FuseResult:
        verification = verify_in(self.child, original, fused, self.settings)
        result = replace(result, status=verification.status, verification=verification)
        if not verification.ok:
            raise RejectedError(verification.message, result)
        return result


def fuse_model(
    source: str | os.PathLike[str] | ModelProto,
    output: str | os.PathLike[str] | None,
    options: Options,
    gates: Gates,
    verifier: Verifier | None,
    dry_run: bool,
    progress: Progress,
) -> FuseResult:
    with ExitStack() as temporaries:
        progress("reading")
        model = load(source)
        path = Path(output) if output is not None else model.path and default_output(model.path)
        if path and not dry_run:
            check_destination(path)
        if verifier:
            verifier.check_settings(model)
            # Verification reads files, so it needs the original on disk before the folds change it.
            original = model.path or temporaries.enter_context(on_disk(model))

        progress("folding")
        bytes_before = model.file_bytes or Layout(model).nbytes("")
        outcome = fold_model(model, options, always_advise=dry_run)
        result = _result(outcome, bytes_before)
        layout = Layout(model, unchanged=not result.is_changed)
        result = _laid_out(result, layout, path)
        if dry_run or outcome.kept:
            result = replace(result, suggestions=tuple(suggestions(lambda: load(source), options, outcome)))
        _enforce(gates, outcome, result)
        if dry_run:
            return result

        pending = temporaries.enter_context(Output(path, model)) if path else None
        if pending:
            progress("writing")
            pending.write(layout)
            result = replace(result, after=replace(result.after, bytes=pending.nbytes))

        if verifier and result.is_changed:
            progress("verifying")
            fused = pending.temporary if pending else temporaries.enter_context(on_disk(model))
            result = verifier.verified(result, original, fused)

        if pending:
            pending.commit()
        return replace(result, output=path, model=None if model.path else model.filled(model.proto))


def _result(outcome: Outcome, bytes_before: int) -> FuseResult:
    """The bytes after are not known until the model is laid out."""

    def size(counts: Counts, nbytes: int) -> Size:
        return Size(counts.nodes, counts.batch_normalizations, nbytes, counts.normalizations)

    return FuseResult(
        "ok",
        tuple(outcome.folded),
        tuple(outcome.kept),
        size(outcome.before, bytes_before),
        size(outcome.after, 0),
        tuple(outcome.warnings),
        equalization=outcome.equalization,
        ranges=tuple(outcome.ranges),
    )


def _laid_out(result: FuseResult, layout: Layout, path: Path | None) -> FuseResult:
    warnings = result.warnings
    if layout.outgrew_one_file and path:
        warnings += ("the model is over 2 GB, too large for one file, so its weights are in external data",)
    after = replace(result.after, bytes=layout.nbytes(f"{path.name}.data" if path else ""))
    return replace(result, after=after, warnings=warnings)


def _enforce(gates: Gates, outcome: Outcome, result: FuseResult) -> None:
    left = sum(kept.op_type == BATCH_NORM and kept.code != "excluded" for kept in result.kept)
    kept = outcome.after.normalizations - outcome.normalizations_excluded
    if gates.max_left is not None and left > gates.max_left:
        message = f"{left} BatchNormalization would stay, over --max-left {gates.max_left}; see why, or try --leftover"
    elif gates.max_kept is not None and kept > gates.max_kept:
        stay = counted(kept, "normalization")
        message = f"{stay} would stay, over --max-kept {gates.max_kept}; see why, or try --leftover conv"
    else:
        return
    raise RejectedError(message, replace(result, status="gate-failed"))
