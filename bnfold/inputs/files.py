"""Reads the real inputs that --inputs names. Nothing here unpickles."""

import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

import numpy as np
from google.protobuf.message import DecodeError

from bnfold.errors import InputError
from bnfold.model.dtypes import Array, elem_type_of
from bnfold.model.inference import declared
from bnfold.model.proto import TensorProto, ValueInfoProto
from bnfold.model.signature import describe, fits
from bnfold.model.storage import Model

_FORMATS = "a .npz file, a .npy file or an ONNX test_data_set folder"


def read_datasets(path: Path, inputs: Sequence[ValueInfoProto]) -> Iterator[tuple[Path, dict[str, Array]]]:
    """Each set of inputs, with the file or folder that it came from."""
    if not path.exists():
        raise InputError(f"--inputs {path} does not exist; name {_FORMATS}")
    for each in (sorted(path.glob("test_data_set_*")) if path.is_dir() else []) or [path]:
        try:
            arrays = _read_folder(each, inputs) if each.is_dir() else _read_numpy(each, inputs)
        except (OSError, ValueError, EOFError, BadZipFile, DecodeError, MemoryError, TokenError, zlib.error) as error:
            cause = "it is not a NumPy file, or holds pickled objects" if "pickle" in str(error) else error
            raise InputError(f"cannot read --inputs {each}: {cause}; name {_FORMATS} of plain arrays") from None
        yield each, _checked(each, arrays, inputs)


def _read_numpy(path: Path, inputs: Sequence[ValueInfoProto]) -> dict[str, Array]:
    with open(path, "rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    if len(inputs) != 1:
        raise InputError(f"{path} holds one array, but the model takes {_expected(inputs)}; use a .npz file")
    return {inputs[0].name: loaded}


def _read_folder(folder: Path, inputs: Sequence[ValueInfoProto]) -> dict[str, Array]:
    arrays = {}
    for path in sorted(folder.iterdir()):
        if match := re.fullmatch(r"input_(\d+)\.pb", path.name):
            proto, position = TensorProto.FromString(path.read_bytes()), int(match[1])
            tensor = Model(str(path)).tensor(proto)
            if tensor is None:
                raise ValueError(f"{path.name} holds no tensor of numbers")
            arrays[proto.name or (inputs[position].name if position < len(inputs) else path.name)] = tensor.array()
    return arrays


def _checked(path: Path, arrays: dict[str, Array], inputs: Sequence[ValueInfoProto]) -> dict[str, Array]:
    if arrays.keys() != {value.name for value in inputs}:
        found = ", ".join(f"`{name}`" for name in arrays) or "no input"
        raise InputError(f"{path} holds {found}, but the model takes {_expected(inputs)}; save them under those names")
    checked = {}
    for value in inputs:
        array, (elem_type, shape) = arrays[value.name], declared(value)
        array = array.astype(object if array.dtype.kind == "U" else array.dtype.newbyteorder("="), order="C")
        if elem_type_of(array) != elem_type or not fits(shape, array.shape):
            found = f"{array.dtype.name}{list(array.shape)}"
            raise InputError(f"{path}: `{value.name}` is {found}, but the model takes {describe(value)}; convert it")
        checked[value.name] = array
    return checked


def _expected(inputs: Sequence[ValueInfoProto]) -> str:
    return ", ".join(f"`{value.name}` {describe(value)}" for value in inputs) or "no input"
