"""Helpers for paths: default output names, finding models in folders, and creating files safely."""

import glob
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bnfold.errors import InputError, OutputError

PathLike = str | os.PathLike[str]

_SUFFIX, FUSED_SUFFIX, INT8_SUFFIX = ".onnx", ".fused.onnx", ".int8.onnx"
# The suffix of a tensor that equalization rescaled: it is the original tensor, times a positive factor for each
# channel.
EQUALIZED = "_equalized"


def before_equalizing(name: str) -> str:
    """Returns the name that a tensor had before equalization added its suffix."""
    while isinstance(name, str) and name.endswith(EQUALIZED):  # protobuf gives bytes for a name that is not UTF-8
        name = name.removesuffix(EQUALIZED)
    return name


def default_output(model: Path, suffix: str = FUSED_SUFFIX) -> Path:
    """Returns the path beside a model that ends in `suffix` in place of `.onnx`."""
    stem = model.name[: -len(_SUFFIX)] if model.name.lower().endswith(_SUFFIX) else model.name
    return model.parent / (stem + suffix)


def shared_mode(sources: Iterable[PathLike]) -> int:
    """Returns the permissions for a file derived from these sources: readable only by those who can read them all."""
    mode = 0o666
    for source in sources:
        with suppress(OSError, ValueError):
            readers = os.stat(source).st_mode & 0o044
            mode &= 0o600 | readers | readers >> 1
    return mode


def create(path: Path, mode: int) -> None:
    """Creates an empty file with these permissions, less the umask. Raises OSError if it exists."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def temporary_beside(path: Path) -> Path:
    """Returns an unused path in a file's folder, so that renaming it can replace the file atomically."""
    return path.with_name(f".bnfold-{os.urandom(6).hex()}.tmp")


def check_writable(path: Path) -> None:
    """Raises OSError unless a file can be created in this file's folder.

    It tries to create one, since permission bits don't show ACLs or the rules of a network share.
    """
    probe = temporary_beside(path)
    try:
        create(probe, 0o600)
    finally:
        with suppress(OSError):
            probe.unlink()


def keep_mode(replaced: Path, new: Path, mode: int) -> None:
    """Gives a new file the permissions of the one that it replaces, as far as `mode` allows them."""
    new.chmod(stat.S_IMODE(replaced.stat().st_mode) & (mode | 0o700))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    import tempfile

    try:
        folder = tempfile.TemporaryDirectory(prefix="bnfold-", ignore_cleanup_errors=True)
    except OSError as error:
        raise OutputError(f"cannot make a temporary folder: {error.strerror}; free some space, or set TMPDIR") from None
    with folder as path:
        yield Path(path)


def same_file(first: Path, second: Path) -> bool:
    """Whether two paths are one existing file. On macOS and Windows, names that differ in case may be."""
    try:
        return first.samefile(second)
    except OSError:
        return False


class Found(NamedTuple):
    """The models that were found among some files and folders."""

    # Maps each model to its subfolder, relative to the folder that the user named.
    models: dict[Path, Path]
    # The subfolders that hold models too, but were not searched, for lack of --recursive.
    left_out: list[Path]


def expanded(paths: Sequence[Path]) -> list[Path]:
    """Expands patterns such as *.onnx, which Windows shells pass on as they are."""
    found = ([] if os.path.lexists(path) else sorted(glob.glob(str(path))) for path in paths)
    return [Path(match) for path, matches in zip(paths, found, strict=True) for match in matches or [str(path)]]


def models_among(paths: Sequence[Path], recursive: bool) -> Found:
    """Finds the models among these files and in these folders, without duplicates."""
    models: dict[str, tuple[Path, Path]] = {}
    left_out: list[Path] = []
    for path in paths:
        if not os.path.isdir(path):
            models.setdefault(os.path.abspath(path), (path, Path()))
            continue
        in_folder = _models_below(path) if recursive else _models_in(path)
        for model in in_folder:
            models.setdefault(os.path.abspath(model), (model, model.parent.relative_to(path)))
        if not recursive:
            left_out += [folder for folder in _subfolders(path) if _holds_a_model(folder)]
    return Found(
        dict(models.values()), [folder for folder in left_out if not any(same_file(folder, path) for path in paths)]
    )


def pairs_among(models: Sequence[Path], suffix: str) -> tuple[list[tuple[Path, Path]], list[Path]]:
    """Pairs each model with its default output of this suffix. Returns the pairs, and the models without a partner.

    Another command's outputs, such as X.int8.onnx among fused models, are not counted as lacking a partner.
    """
    by_spelling = {_with_plain_suffix(model, suffix): model for model in models} | {model: model for model in models}
    partners = {model: by_spelling.get(default_output(model, suffix)) for model in models}
    pairs = [(model, partner) for model, partner in partners.items() if partner]
    paired = {model for pair in pairs for model in pair}
    expected = (model for model in models if model.name.lower().endswith(suffix) or not is_earlier_output(model))
    return pairs, [model for model in expected if model not in paired]


def is_earlier_output(model: Path) -> bool:
    """Whether a model has the name of a default output of `fuse` or `quantize`."""
    return model.name.lower().endswith((FUSED_SUFFIX, INT8_SUFFIX))


def _models_in(folder: Path) -> list[Path]:
    """Lists a folder's .onnx files, except those like `._model.onnx`, in which macOS keeps a file's attributes."""
    found = (path for path in _entries(folder) if path.suffix.lower() == _SUFFIX and not path.name.startswith("._"))
    return [path for path in found if not os.path.isdir(path)]


def _subfolders(folder: Path) -> list[Path]:
    """Lists a folder's subfolders, except hidden ones and Python environments, which hold onnx's test models."""
    found = (path for path in _entries(folder) if not path.name.startswith((".", "__MACOSX")) and os.path.isdir(path))
    return [path for path in found if not os.path.exists(path / "pyvenv.cfg")]


def _models_below(top: Path) -> Iterator[Path]:
    """Yields the models in a folder and its subfolders. Links are followed, and each folder is visited once."""
    pending, seen = deque([top]), set()
    while pending:
        if (real := os.path.realpath(folder := pending.popleft())) not in seen:
            seen.add(real)
            yield from _models_in(folder)
            pending += _subfolders(folder)


def _holds_a_model(folder: Path) -> bool:
    with suppress(InputError):
        return any(not is_earlier_output(model) for model in _models_below(folder))
    return False


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}; check its permissions") from None


def _with_plain_suffix(model: Path, suffix: str) -> Path:
    """Returns the path with its suffix in lower case."""
    return model.with_name(model.name[: -len(suffix)] + model.name[-len(suffix) :].lower())
