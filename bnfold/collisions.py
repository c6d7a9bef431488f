"""Refuses to write over a file that the command reads, or to write one file twice. Links count as their files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from bnfold.errors import BnfoldError, UsageError

# Such a file in a folder of data is an earlier output or report, and not data.
_OURS = (".html", ".md", ".onnx")


def require_no_collision(
    models: Sequence[Path],
    outputs: Mapping[Path, Path],
    reports: Sequence[Path],
    others: Mapping[Path, str],
    is_lossy: bool,
) -> None:
    """`outputs` has the output of each model that gets one. `others` has the other files to read, with their flags.

    An output may be its own model, unless the step `is_lossy`.
    """
    read = {_identity(path): f"the model {path}" for path in models}
    read |= {_identity(path): f"{flag} {path}" for path, flag in others.items()}
    within = cache(lambda: dict(_files_within(models, others)))
    written: dict[object, str] = {}
    targets = [("the output", path, model) for model, path in outputs.items()]
    for role, path, own in (*targets, *(("--report", path, None) for path in reports)):
        identity = _identity(path)
        clash = written.get(identity) if own is None else None
        if own is None or is_lossy or identity != _identity(own):
            clash = clash or read.get(identity) or (within().get(identity) if _may_be_data(path) else None)
        # Writing a model has its own check of its own external data.
        if clash and clash != f"the external data of {own}":
            raise UsageError(f"{role} {path} is the same file as {clash}; name another file")
        written[identity] = f"{role} {path}"


def _identity(path: Path) -> object:
    try:
        found = path.stat()
    except OSError:
        return os.path.normcase(os.path.realpath(path))
    # Some file systems have no inode numbers.
    return (found.st_dev, found.st_ino) if found.st_ino else os.path.normcase(os.path.realpath(path))


def _may_be_data(path: Path) -> bool:
    """Looking through a large folder takes time, and an ordinary earlier output need not pay for it."""
    return os.path.isfile(path) and (path.resolve().suffix.lower() not in _OURS or path.stat().st_nlink > 1)


def _files_within(models: Sequence[Path], others: Mapping[Path, str]) -> Iterator[tuple[object, str]]:
    from bnfold.graph.io.read import load

    for model in models:
        with suppress(BnfoldError):  # the command itself reports a bad model
            yield from ((_identity(path), f"the external data of {model}") for path in load(model).data_files)
    for folder, flag in others.items():
        for root, _, names in os.walk(folder):
            files = (Path(root, name) for name in names if not name.lower().endswith(_OURS))
            yield from ((_identity(path), f"{path}, in {flag}") for path in files)
