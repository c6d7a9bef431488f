"""Gives each model a file, since the child process reads files and a caller may pass a ModelProto."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from bnfold.errors import InputError
from bnfold.paths import PathLike, default_output

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = "PathLike | ModelProto"


@contextmanager
def with_fused(original: Source, fused: "Source | None") -> Iterator[tuple[Path, Path]]:
    """Yields the files of a model and of its fused version, which defaults to where `fuse` writes it."""
    if fused is None:
        if not isinstance(original, str | os.PathLike):
            raise InputError("a ModelProto has no path to find its fused model by; pass the fused model too")
        fused = default_output(Path(original))
    if _is_absent(fused) and not _is_absent(original):
        raise InputError(f"{fused} does not exist; run `bnfold fuse` first, or check the path")
    with as_file(original) as first, as_file(fused) as second:
        yield first, second


def _is_absent(model: Source) -> bool:
    return isinstance(model, str | os.PathLike) and not os.path.lexists(model)


@contextmanager
def as_file(model: Source) -> Iterator[Path]:
    """Yields a model's path. A ModelProto is first written to a temporary file."""
    if isinstance(model, str | os.PathLike):
        yield Path(model)
        return
    from bnfold.graph.io.read import load
    from bnfold.graph.io.write import on_disk

    with on_disk(load(model)) as path:
        yield path
