"""`fuse` and `verify`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.errors import InputError
from bnfold.jobs.sources import Source, with_fused
from bnfold.options import Progress
from bnfold.options.exact import FuseOptions, VerifyOptions
from bnfold.paths import PathLike
from bnfold.results.fusion import FuseResult
from bnfold.results.verification import VerifyResult
from bnfold.verification.in_child import verify_in, verifying_child

if TYPE_CHECKING:
    from bnfold.model.stored import Model


def fuse(model: Source, output: PathLike | None, options: FuseOptions, progress: Progress) -> FuseResult:
    with verifying_child(progress) as child:
        if options.verify:
            child.start()
        from bnfold.fusion.steps import fuse_model

        return fuse_model(model, output, options, child, progress)


def require_matches_in_any(flag: str, globs: Sequence[str], models: Iterable[Path]) -> None:
    from bnfold.model.io.read import load
    from bnfold.rewriting.view import require_matches

    def readable() -> Iterator["Model"]:
        for path in models:
            with suppress(InputError):  # its own run reports it
                yield load(path)

    require_matches(flag, globs, readable())


def verify(original: Source, fused: "Source | None", options: VerifyOptions, progress: Progress) -> VerifyResult:
    with verifying_child(progress) as child, with_fused(original, fused) as paths:
        return verify_in(child, *paths, options)
