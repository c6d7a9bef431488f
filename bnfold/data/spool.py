"""Writes data that a Python caller holds to temporary files, an item at a time, for the child process to read."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from bnfold.data.files import RAGGED
from bnfold.errors import InputError, OutputError
from bnfold.paths import temporary_folder

_FORMS = "pass a path, an array, a dict of arrays, or an iterable of those"


@contextmanager
def spooled(inputs: Any, keyword: str) -> Iterator[Path]:
    """Yields a temporary folder with a .npz file for each item of `inputs`. `keyword` names it in error messages."""
    is_single = isinstance(inputs, Mapping) or hasattr(inputs, "__array__")
    if not is_single and not isinstance(inputs, Iterable):
        raise InputError(f"{keyword} is of type {type(inputs).__name__}; {_FORMS}")
    with temporary_folder() as folder:
        number = 0
        items = [inputs] if is_single else inputs
        for number, item in enumerate(items, 1):
            named = item if isinstance(item, Mapping) else {"arr_0": item}
            arrays = {name: _plain(value, f"item {number} of {keyword}") for name, value in named.items()}
            _save(Path(folder, f"{number}.npz"), arrays)
        if not number:
            raise InputError(f"{keyword} is empty, or an iterator that was used up; {_FORMS}")
        yield folder


def _plain(value: Any, item: str) -> np.ndarray:
    """Converts a value to an array of a type that a .npy file can hold without pickling."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        if "inhomogeneous" in str(error):
            raise InputError(f"{item} holds {RAGGED}") from None
        raise InputError(f"{item} is not an array ({error}); {_FORMS}") from None
    if array.dtype.kind == "O":
        if any(isinstance(row, list | np.ndarray) for row in array.flat):
            raise InputError(f"{item} holds {RAGGED}")
        if not all(isinstance(element, str | bytes) for element in array.flat):
            raise InputError(f"{item} holds other objects than numbers or strings; {_FORMS}")
        return np.array(array.tolist())
    # float32 holds every value of bfloat16 and of the low-bit types.
    return array.astype(np.float32) if array.dtype.type.__module__.startswith("ml_dtypes") else array


def _save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes a .npz file. np.savez can't, since it would take an input called `file` for its own argument."""
    try:
        with ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {error.strerror}; free some space, or set TMPDIR to another folder"
        ) from None
