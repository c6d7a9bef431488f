"""The naming of a fused model and of its rescaled tensors, and the pairs that it makes in a folder."""

from pathlib import Path

from bnfold.errors import InputError

_SUFFIX, _FUSED_SUFFIX = ".onnx", ".fused.onnx"
# Ends the name of a tensor that is the original's, times a positive factor for each index of one axis.
EQUALIZED = "_equalized"


def before_equalizing(name: str) -> str:
    while isinstance(name, str) and name.endswith(EQUALIZED):  # protobuf gives bytes for a name that is not UTF-8
        name = name.removesuffix(EQUALIZED)
    return name


def default_output(model: Path) -> Path:
    stem = model.name[: -len(_SUFFIX)] if model.name.lower().endswith(_SUFFIX) else model.name
    return model.parent / (stem + _FUSED_SUFFIX)


def same_file(first: Path, second: Path) -> bool:
    """Only the file system knows: on macOS and Windows, names that differ in case are one file."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def pairs_in(folder: Path) -> tuple[list[tuple[Path, Path]], list[Path]]:
    """Each model with its fused model, and the models without a partner."""
    try:
        models = sorted(path for path in folder.iterdir() if path.suffix.lower() == _SUFFIX and not path.is_dir())
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}; check its permissions") from None
    pairs = [(model, default_output(model)) for model in models if default_output(model) in models]
    alone = [model for model in models if not any(model in pair for pair in pairs)]
    if not pairs:
        found = f" (without a partner: {', '.join(path.name for path in alone)})" if alone else ""
        raise InputError(f"{folder.resolve()} has no X.onnx and X.fused.onnx pair{found}; run `bnfold fuse` first")
    return pairs, alone
