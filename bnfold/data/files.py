"""Reads arrays from .npy, .npz and .pb files, without ever unpickling."""

import mmap
import os
import re
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple
from zipfile import ZIP_STORED, BadZipFile

import numpy as np
from google.protobuf.message import DecodeError
from numpy.lib import format as npy_format
from numpy.lib.npyio import NpzFile

from bnfold.data.listing import FORMATS, arrays_by_name, entries_of, is_labels, numbered_tensors
from bnfold.errors import InputError
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import TensorProto

MAX_UNPACKED_BYTES = 1 << 31
RAGGED = "rows of different lengths; pad them to one length, or give each sample as a file or an item of its own"
# An array in a .npz file is memory-mapped from this size, and read whole below it.
_SMALLEST_MAPPED = 1 << 24
# A zip member's local header. Its last two fields are the lengths of the name and the extra field that follow it.
_ZIP_HEADER = struct.Struct("<26xHH")
# What `np.savez` calls an array that it was given without a name.
_UNNAMED = re.compile(r"arr_(\d+)")
# What reading a damaged file may raise. zipfile raises RuntimeError for an encrypted file, and NotImplementedError for
# an unknown compression method.
_DAMAGE = (
    *(OSError, ValueError, TypeError, KeyError, EOFError, MemoryError, OverflowError, SyntaxError, TokenError),
    *(BadZipFile, DecodeError, zlib.error, RuntimeError, NotImplementedError, struct.error),
)


class Saved(NamedTuple):
    """The arrays read from one source: a file, or a folder that has a file for each of the model's inputs."""

    named: dict[str, Array]
    unnamed: list[Array]
    # The names of the source's other arrays, which match no input and were not read.
    others: tuple[str, ...] = ()


def read_arrays(source: Path, input_names: Sequence[str]) -> Saved:
    """Reads the arrays for a model's inputs from one file, or from a folder that holds one set of inputs."""
    if not source.is_dir():
        return (
            _read_tensors([source], input_names) if source.suffix.lower() == ".pb" else _read_numpy(source, input_names)
        )
    with explained_damage(source):
        entries = entries_of(source)
    by_name = arrays_by_name(entries, input_names)
    numbered = numbered_tensors(entries)
    if by_name and not numbered:
        return Saved({name: array for name, path in by_name.items() for array in _read_numpy(path, ()).unnamed}, [])
    return _read_tensors([numbered[position] for position in sorted(numbered)], input_names)


def _read_numpy(path: Path, input_names: Sequence[str]) -> Saved:
    with explained_damage(path):
        loaded = open_numpy(path)
        if isinstance(loaded, np.ndarray):
            return Saved({}, [loaded])
        with loaded:
            wanted = [name for name in loaded.files if name in input_names]
            unnamed = [] if len(wanted) == len(input_names) else unnamed_keys(loaded.files)
            if len(input_names) == 1 and not (wanted or unnamed):
                data = [name for name in loaded.files if not is_labels(name)]
                unnamed = data if len(data) == 1 else []
            # The others stay unread. They may well hold objects, such as file names.
            others = tuple(name for name in loaded.files if name not in (*wanted, *unnamed))
            named = {name: member(path, loaded, name) for name in wanted}
            return Saved(named, [member(path, loaded, name) for name in unnamed], others)


def open_numpy(path: Path) -> Array | NpzFile:
    """Opens a .npy or .npz file. A .npy file is memory-mapped, so that a large array is read a batch at a time."""
    loaded: Array | NpzFile = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, NpzFile):
        assert loaded.zip
        # PyTorch's .pt files are zip archives too.
        if loaded.files and not any(name.endswith(".npy") for name in loaded.zip.namelist()):
            loaded.close()
            raise InputError(f"{path} is of a kind that bnfold doesn't read; save its arrays with np.save or np.savez")
        unpacked = sum(entry.file_size for entry in loaded.zip.infolist() if entry.compress_type != ZIP_STORED)
        if unpacked > MAX_UNPACKED_BYTES:
            loaded.close()
            limit = f"{unpacked / 2**30:.1f} GiB, over the limit of {MAX_UNPACKED_BYTES >> 30}"
            raise InputError(f"{path} would unpack to {limit}; save it in parts, and name their folder")
    return loaded


def unnamed_keys(keys: Iterable[str]) -> list[str]:
    """Returns the keys `arr_0`, `arr_1` and so on, in numerical order."""
    numbers = {int(match[1]): key for key in keys if (match := _UNNAMED.fullmatch(key))}
    return [numbers[number] for number in sorted(numbers)]


def member(path: Path, archive: NpzFile, key: str) -> Array:
    """Reads one array of a .npz file. A large uncompressed one is memory-mapped, which NumPy does only for .npy."""
    assert archive.zip
    entry = archive.zip.NameToInfo.get(f"{key}.npy")
    if entry and entry.compress_type == ZIP_STORED and entry.file_size >= _SMALLEST_MAPPED:
        with open(path, "rb") as file:
            file.seek(entry.header_offset)
            file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)
            if npy_format.read_magic(file) == (1, 0):
                shape, is_fortran, dtype = npy_format.read_array_header_1_0(file)
                if not dtype.hasobject:
                    return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")
    return np.asarray(archive[key])


def release_pages(arrays: Iterable[Array]) -> None:
    """Releases the pages read from memory-mapped arrays, so that they stop counting as this process's memory."""
    for array in arrays:
        base: object = array
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap) and sys.platform != "win32":
            base.madvise(mmap.MADV_DONTNEED)


def read_tensor(path: Path) -> tuple[str, Array]:
    """Returns the name and the values of the TensorProto in a .pb file."""
    from onnx import numpy_helper

    proto = TensorProto.FromString(path.read_bytes())
    if proto.data_location == TensorProto.EXTERNAL or not proto.data_type:
        raise ValueError("it holds no tensor of its own")
    return proto.name, numpy_helper.to_array(proto)


def _read_tensors(paths: Sequence[Path], input_names: Sequence[str]) -> Saved:
    """Reads .pb files. They are matched to the inputs by name if every input is named, and otherwise by position."""
    names, arrays = [], []
    for path in paths:
        with explained_damage(path):
            name, array = read_tensor(path)
        names.append(name)
        arrays.append(array)
    if set(input_names) <= set(names):
        named = {name: array for name, array in zip(names, arrays, strict=True) if name in input_names}
        return Saved(named, [], tuple(name for name in names if name not in named))
    return Saved({}, arrays)


@contextmanager
def explained_damage(path: Path, flag: str = "--inputs", formats: str = FORMATS) -> Iterator[None]:
    """Turns any error from reading a damaged or unsupported file into an InputError that names the file."""
    try:
        yield
    except _DAMAGE as error:
        if "Object arrays" in str(error) or "Python objects" in str(error):
            raise InputError(f"{flag} {path} holds pickled objects, which is how NumPy saves {RAGGED}") from None
        is_pickle = "pickle" in str(error)
        cause = "it is not a NumPy file, or holds pickled objects" if is_pickle else error
        if is_pickle and path.suffix.lower() not in (".npy", ".npz"):
            raise InputError(f"{flag} {path} is of a kind that bnfold doesn't read; name {formats}") from None
        raise InputError(f"cannot read {flag} {path}: {cause}; save it again, or name {formats}") from None
