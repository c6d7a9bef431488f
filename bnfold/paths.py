"""File and tensor naming: where a fused model goes, which models a folder holds, and the equalized suffix."""

import os
from collections.abc import Sequence
from pathlib import Path

from bnfold.errors import InputError
from bnfold.wording import listed

PathLike = str | os.PathLike[str]

_SUFFIX, FUSED_SUFFIX, INT8_SUFFIX = ".onnx", ".fused.onnx", ".int8.onnx"
# Ends the name of a tensor that is the original's, times a positive factor for each index of one axis.
EQUALIZED = "_equalized"


def before_equalizing(name: str) -> str:
    while isinstance(name, str) and name.endswith(EQUALIZED):  # protobuf gives bytes for a name that is not UTF-8
        name = name.removesuffix(EQUALIZED)
    return name


def default_output(model: Path, suffix: str = FUSED_SUFFIX) -> Path:
    stem = model.name[: -len(_SUFFIX)] if model.name.lower().endswith(_SUFFIX) else model.name
    return model.parent / (stem + suffix)


def same_file(first: Path, second: Path) -> bool:
    """Only the file system knows: on macOS and Windows, names that differ in case are one file."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def pairs_in(folder: Path) -> tuple[list[tuple[Path, Path]], list[Path]]:
    """Each model with its fused model, and the models without a partner."""
    models = _models_in(folder)
    by_spelling = {_with_plain_suffix(model): model for model in models} | {model: model for model in models}
    pairs = [(model, by_spelling[default_output(model)]) for model in models if default_output(model) in by_spelling]
    paired = {model for pair in pairs for model in pair}
    alone = [model for model in models if model not in paired]
    if not pairs:
        found = f" (without a partner: {', '.join(path.name for path in alone)})" if alone else ""
        raise InputError(f"{folder.resolve()} has no X.onnx and X.fused.onnx pair{found}; run `bnfold fuse` first")
    return pairs, alone


def models_among(paths: Sequence[Path], suffix: str) -> tuple[list[Path], list[Path]]:
    """The models that some files and folders hold, each once; and the earlier outputs among them, which are skipped."""
    found = [model for path in paths for model in (_models_in(path) if os.path.isdir(path) else [path])]
    distinct = {os.path.abspath(model): model for model in found}.values()
    outputs = [model for model in distinct if model.name.lower().endswith((FUSED_SUFFIX, suffix))]
    if len(outputs) == len(distinct):
        besides = " besides earlier outputs" if outputs else ""
        subject = f"{paths[0]} is a folder with" if len(paths) == 1 else f"{listed(map(str, paths))} hold"
        raise InputError(f"{subject} no .onnx file{besides}; name a model")
    return [model for model in distinct if model not in outputs], outputs


def _models_in(folder: Path) -> list[Path]:
    """Without the `._model.onnx` in which macOS keeps a file's attributes."""
    try:
        found = [path for path in folder.iterdir() if path.suffix.lower() == _SUFFIX and not path.name.startswith("._")]
        return sorted(path for path in found if not path.is_dir())
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}; check its permissions") from None


def _with_plain_suffix(model: Path) -> Path:
    return model.with_name(model.name[: -len(FUSED_SUFFIX)] + model.name[-len(FUSED_SUFFIX) :].lower())
