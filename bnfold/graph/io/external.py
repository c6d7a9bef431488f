"""Locates a model's external data, and refuses any that lies outside the model's folder."""

from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath

from google.protobuf.message import DecodeError

from bnfold.errors import InputError
from bnfold.graph.io import wire
from bnfold.graph.proto import ModelProto, TensorProto, stored_tensors, text
from bnfold.graph.tensors import FileSpan


def entries(tensor: TensorProto) -> dict[str, str]:
    """A tensor's `external_data` entries, such as its location, offset and length."""
    return {entry.key: text(entry.value) for entry in tensor.external_data}


def refer_to_file(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Make a TensorProto refer to a byte range of an external data file."""
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def data_locations(path: Path) -> frozenset[str]:
    """The locations of the external data that a model file refers to. Empty if the file is not an ONNX model."""
    try:
        status = path.stat()
        return _locations(path, status.st_size, status.st_ino, status.st_mtime_ns) if path.is_file() else frozenset()
    except (OSError, DecodeError):
        return frozenset()


# Cached, because fusing a folder checks every file in it again for each model that it writes.
@lru_cache(maxsize=1 << 16)
def _locations(path: Path, size: int, *_version: int) -> frozenset[str]:
    with open(path, "rb") as file:
        if file.read(1) != b"\x08" or size > wire.PROTOBUF_LIMIT:  # the IR version, with which every ONNX file begins
            return frozenset()
        model = ModelProto.FromString(wire.read_skeleton(file, size, lambda *_: b""))
    return frozenset(entries(tensor).get("location", "") for tensor in stored_tensors(model))


class ExternalData:
    """The external data files of one model, and their sizes."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, Path] = {}
        self.sizes: dict[Path, int] = {}

    def span(self, tensor: TensorProto, expected_bytes: int | None) -> FileSpan:
        """The file and byte range that hold a tensor's data. Raises InputError if they are missing or invalid."""
        about, name = entries(tensor), text(tensor.name)
        location = about.get("location", "")
        if location not in self._files:
            self._files[location] = self._find(location, name)
        path = self._files[location]
        try:
            offset = int(about.get("offset") or 0)
            length = int(about.get("length") or 0) or expected_bytes
        except ValueError:
            offset, length = -1, None
        if length is None and offset >= 0:
            raise InputError(
                f"the external data of `{name}` states no length, and its element type is unknown; upgrade onnx"
            )
        if length is None or offset < 0 or length < 0:
            raise InputError(f"the external data of `{name}` has an invalid offset or length; export the model again")
        if offset + length > self.sizes[path]:
            raise InputError(
                f"the external data file {location} is too short: `{name}` ends at byte {offset + length}, and the "
                f"file has {self.sizes[path]}; copy or download it again"
            )
        return FileSpan(path, offset, length)

    def _find(self, location: str, name: str) -> Path:
        """Resolve a data file's location. Raises InputError if it is missing or outside the model's folder."""
        if self._model_path is None:
            raise InputError(f"the tensor `{name}` is in external data that isn't loaded; pass the model's path")
        outside = InputError(
            f"the external data of `{name}`, {location!r}, is outside the model's folder; "
            "copy it beside the model, as a real file"
        )
        spellings = (PurePosixPath(location), PureWindowsPath(location))
        if "\0" in location or any(spelling.anchor or ".." in spelling.parts for spelling in spellings):
            raise outside
        # Hub caches and Bazel link the model and its data into a store, so the model's real folder counts too.
        folders = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        try:
            path = next((folder / location).resolve() for folder in folders if (folder / location).is_file())
            size = path.stat().st_size
        except (StopIteration, OSError):
            missing = self._model_path.parent / location
            raise InputError(f"the external data file {missing} is missing; copy it beside the model") from None
        if not any(path.is_relative_to(folder) for folder in folders):
            raise outside
        self.sizes[path] = size
        return path
