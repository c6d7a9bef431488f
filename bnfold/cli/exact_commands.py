"""What `fuse` and `verify` do once their flags are parsed: run the job, show the results, and return the exit code."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from bnfold.cli import terminal
from bnfold.cli.conversion import Conversion, convert, document_of, folder_hint, unless_fatal
from bnfold.cli.flags import Display
from bnfold.cli.session import Session
from bnfold.errors import InputError
from bnfold.fusion import job as fusion
from bnfold.fusion.options import FuseOptions
from bnfold.options import Progress
from bnfold.paths import (
    FUSED_SUFFIX,
    Found,
    default_output,
    expanded,
    models_among,
    pairs_among,
)
from bnfold.report.lines import fuse_lines, verify_lines
from bnfold.report.runs import Result, Run, worst
from bnfold.runtime.process import reusing_children
from bnfold.verification import job as verification
from bnfold.verification.options import VerifyOptions
from bnfold.verification.result import VerifyResult
from bnfold.wording import Line


def fuse(models: list[Path], output: Path | None, options: FuseOptions, display: Display, recursive: bool) -> int:
    def job(model: Path, path: Path, is_one_of_several: bool, progress: Progress) -> Result:
        return fusion.fuse(model, path, replace(options, is_one_of_several=is_one_of_several), progress)

    session = Session("inspect" if options.dry_run else "fuse", options, display)
    lines = partial(fuse_lines, verbose=display.verbose, dry_run=options.dry_run)
    command = Conversion(FUSED_SUFFIX, job, lines, ("--exclude", options.fold.exclude), not options.dry_run)
    return convert(session, command, expanded(models), output, recursive)


@reusing_children()
def verify(original: Path, fused: Path | None, options: VerifyOptions, display: Display, recursive: bool) -> int:
    session, in_folder = Session("verify", options, display), fused is None and os.path.isdir(original)
    found = models_among([original], recursive) if in_folder else Found({}, [])
    if in_folder:
        pairs, alone = pairs_among(list(found.models))
    else:
        pairs, alone = [(original, fused or default_output(original))], []
    if not pairs:
        others = f" (without a partner: {', '.join(path.name for path in alone)})" if alone else ""
        hint = folder_hint(found, "run `bnfold fuse` first")
        raise InputError(f"{original.resolve()} has no X.onnx and X.fused.onnx pair{others}; {hint}")
    session.check([*(model for pair in pairs for model in pair), *alone], {})
    session.note_left_out(found.left_out)
    session.notes += [f"`{path}` has no partner, and was not verified" for path in alone]
    with session.several(pairs) if in_folder else nullcontext():
        for pair in pairs:
            try:
                with terminal.progress() as progress:
                    run = Run.of(pair, verification.verify(*pair, options, progress))
            except Exception as error:
                run = Run.of(pair, unless_fatal(error, in_folder))
            lines = verify_lines(run.result, verbose=display.verbose) if isinstance(run.result, VerifyResult) else ()
            session.add(run, [Line("Pair", f"{pair[0]} and {pair[1]}"), *lines], tells_failure=run.result is None)
    decisive = worst(session.runs)
    document = {"status": decisive.status, "message": decisive.message, "pairs": [*map(document_of, session.runs)]}
    last = [Line("No partner", ", ".join(map(str, alone)), "bold yellow")] if alone else []
    return session.finish(document | {"unpaired": alone, "left_out": found.left_out}, last)
