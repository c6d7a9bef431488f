"""`fuse` and `verify`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.errors import InputError
from bnfold.fusion.options import FuseOptions
from bnfold.fusion.result import FuseResult
from bnfold.jobs.sources import Source, with_fused
from bnfold.options import Progress
from bnfold.paths import PathLike
from bnfold.verification.in_child import verify_in, verifying_child
from bnfold.verification.options import VerifyOptions
from bnfold.verification.result import VerifyResult

if TYPE_CHECKING:
    from bnfold.graph.model import Model


def fuse(model: Source, output: PathLike | None, options: FuseOptions, progress: Progress) -> FuseResult:
    with verifying_child(progress) as child:
        if options.verify:
            child.start()
        from bnfold.fusion.steps import fuse_model

        return fuse_model(model, output, options, child, progress)


def require_matches_in_any(flag: str, globs: Sequence[str], models: Iterable[Path]) -> None:
    from bnfold.fusion.rewriting.view import require_matches
    from bnfold.graph.io.read import load

    def readable() -> Iterator["Model"]:
        for path in models:
            with suppress(InputError):  # its own run reports it
                yield load(path)

    require_matches(flag, globs, readable())


def verify(original: Source, fused: "Source | None", options: VerifyOptions, progress: Progress) -> VerifyResult:
    with verifying_child(progress) as child, with_fused(original, fused) as paths:
        return verify_in(child, *paths, options)
