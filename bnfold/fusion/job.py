"""The entry point of `fuse`. Heavy modules are imported late, so that the verifying child process starts first."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.errors import InputError
from bnfold.fusion.options import FoldOptions, FuseOptions
from bnfold.fusion.result import FuseResult
from bnfold.options import Progress
from bnfold.paths import PathLike
from bnfold.sources import Source
from bnfold.verification.job import verifying_child

if TYPE_CHECKING:
    from bnfold.graph.model import Model


def fuse(model: Source, output: PathLike | None, options: FuseOptions, progress: Progress) -> FuseResult:
    with verifying_child(progress) as child:
        if options.verify:
            child.start()
        from bnfold.fusion.steps import fuse_model

        return fuse_model(model, output, options, child, progress)


def require_matches_in_any(flag: str, globs: Sequence[str], models: Iterable[Path]) -> None:
    """Raise UsageError if a pattern matches no node in any of the readable model files."""
    from bnfold.fusion.rewriting.view import require_matches
    from bnfold.graph.io.read import load

    def readable() -> Iterator["Model"]:
        for path in models:
            # An unreadable model is reported when its turn comes to be fused.
            with suppress(InputError):
                yield load(path)

    require_matches(flag, globs, readable())


def folded_versions(path: Path) -> Iterator["Model"]:
    """Yield the model as `fuse` makes it by default, with --equalize, and with --equalize-activations.

    A user may have given any of these to a quantizer.
    """
    from bnfold.fusion.driver import fold_model
    from bnfold.graph.io.read import load

    for options in (FoldOptions(), FoldOptions(equalize=True), FoldOptions(equalize_activations=True)):
        fold_model(model := load(path), options)
        yield model
