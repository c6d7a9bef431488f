"""Reads the arrays in a user's files. Nothing here unpickles."""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple
from zipfile import ZIP_STORED, BadZipFile

import numpy as np
from google.protobuf.message import DecodeError

from bnfold.errors import InputError
from bnfold.inputs.listing import FORMATS, arrays_by_name, entries_of, numbered_tensors
from bnfold.model.dtypes import Array
from bnfold.model.proto import TensorProto

MAX_UNPACKED_BYTES = 1 << 31
# What `np.savez` calls an array that it was given without a name.
_UNNAMED = re.compile(r"arr_(\d+)")
# zipfile raises the last two for a password and for an unknown compression.
_DAMAGE = (
    *(OSError, ValueError, TypeError, KeyError, EOFError, MemoryError, OverflowError, SyntaxError, TokenError),
    *(BadZipFile, DecodeError, zlib.error, RuntimeError, NotImplementedError),
)


class Saved(NamedTuple):
    """The arrays of one source."""

    named: dict[str, Array]
    unnamed: list[Array]
    # The names of those that no input has.
    others: tuple[str, ...] = ()


def read_arrays(source: Path, input_names: Sequence[str]) -> Saved:
    if not source.is_dir():
        return (
            _read_tensors([source], input_names) if source.suffix.lower() == ".pb" else _read_numpy(source, input_names)
        )
    with _explained(source):
        entries = entries_of(source)
    by_name, numbered = arrays_by_name(entries, input_names), numbered_tensors(entries)
    if by_name and not numbered:
        return Saved({name: array for name, path in by_name.items() for array in _read_numpy(path, ()).unnamed}, [])
    return _read_tensors([numbered[position] for position in sorted(numbered)], input_names)


def _read_numpy(path: Path, input_names: Sequence[str]) -> Saved:
    with _explained(path):
        # Mapped, so that a large array is read a batch at a time.
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return Saved({}, [loaded])
        with loaded:
            unpacked = sum(each.file_size for each in loaded.zip.infolist() if each.compress_type != ZIP_STORED)
            if unpacked > MAX_UNPACKED_BYTES:
                limit = f"{unpacked / 2**30:.1f} GiB, over the limit of {MAX_UNPACKED_BYTES >> 30}"
                raise InputError(f"{path} would unpack to {limit}; save it in parts, and name their folder")
            wanted = [name for name in loaded.files if name in input_names]
            numbers = {int(match[1]): name for name in loaded.files if (match := _UNNAMED.fullmatch(name))}
            unnamed = [] if len(wanted) == len(input_names) else [numbers[each] for each in sorted(numbers)]
            # The others stay unread. They may well hold objects, such as file names.
            others = tuple(name for name in loaded.files if name not in (*wanted, *unnamed))
            named = {name: np.asarray(loaded[name]) for name in wanted}
            return Saved(named, [np.asarray(loaded[name]) for name in unnamed], others)


def _read_tensors(paths: Sequence[Path], input_names: Sequence[str]) -> Saved:
    """By position, as onnx matches them, unless every tensor has the name of an input."""
    from onnx import numpy_helper

    names, arrays = [], []
    for path in paths:
        with _explained(path):
            proto = TensorProto.FromString(path.read_bytes())
            if proto.data_location == TensorProto.EXTERNAL or not proto.data_type:
                raise ValueError("it holds no tensor of its own")
            names.append(proto.name)
            arrays.append(numpy_helper.to_array(proto))
    if set(input_names) <= set(names):
        named = {name: array for name, array in zip(names, arrays, strict=True) if name in input_names}
        return Saved(named, [], tuple(name for name in names if name not in named))
    return Saved({}, arrays)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        is_pickle = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is not a NumPy file, or holds pickled objects" if is_pickle else error
        raise InputError(f"cannot read --inputs {path}: {cause}; save it again, or name {FORMATS}") from None
