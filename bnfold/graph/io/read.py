"""Loads a model from a file or a ModelProto, and explains what is wrong with one that can't be loaded."""

import os
import stat
from math import prod
from pathlib import Path

from google.protobuf.message import DecodeError

from bnfold.errors import InputError, ModelFileError
from bnfold.graph.dtypes import BITS, READABLE, type_name
from bnfold.graph.functions import Functions
from bnfold.graph.io import wire
from bnfold.graph.io.external import ExternalData
from bnfold.graph.model import Buffer, Model, typed_field
from bnfold.graph.order import MAX_NESTING
from bnfold.graph.proto import ModelProto, TensorProto, stored_tensors, text
from bnfold.graph.tensors import LARGE_BYTES, FileSpan

_OTHER_FORMATS = {
    (0, b"version https://git-lfs"): "a Git LFS pointer, not a model; run `git lfs pull`",
    (0, b"PK\x03\x04"): "a zip archive, such as a PyTorch checkpoint; export the model with torch.onnx.export",
    **{
        (0, bytes([0x80, protocol])): "a pickle, such as a PyTorch checkpoint; export the model with torch.onnx.export"
        for protocol in range(2, 6)
    },
    (0, b"\x89HDF"): "an HDF5 file, such as a Keras model; convert it to ONNX",
    (0, b"\x1f\x8b"): "compressed with gzip; unpack it",
    (0, b"<"): "a web page or other text, not a model; download the model file itself",
    (4, b"ORTM"): "in onnxruntime's own format; use the .onnx file that it was made from",
    (4, b"TFL3"): "a TensorFlow Lite model; convert it to ONNX",
    (8, b'{"'): "a safetensors file, which has weights but no graph; export the model to ONNX",
}


def load(source: str | os.PathLike[str] | ModelProto) -> Model:
    """Load a model and check the sizes of its tensors. Large tensors stay on disk until they are read."""
    if isinstance(source, str | os.PathLike):
        model = _read(Path(source))
    elif hasattr(source, "opset_import") and hasattr(source, "graph"):
        model = Model("the model")
        model.proto.CopyFrom(source)
    else:
        raise InputError(f"expected a path or an onnx.ModelProto, not {type(source).__name__}")
    if not model.proto.HasField("graph") or (not model.proto.opset_import and model.proto.ir_version >= 3):
        raise _not_a_model(model, "")
    external = ExternalData(model.path)
    for tensor in stored_tensors(model.proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = model.marker_for(external.span(tensor, _expected_bytes(tensor)))
        elif model.path is None and len(raw_data := tensor.raw_data) >= LARGE_BYTES:
            tensor.raw_data = model.marker_for(Buffer(raw_data))
        _check_size(model, tensor)
    model.data_files = set(external.sizes)
    model.file_bytes += sum(external.sizes.values())
    return model


def load_to_run(source: str | os.PathLike[str] | ModelProto) -> Model:
    """Load a model for a runtime, and refuse it if its function calls would expand too far or too deep."""
    model = load(source)
    Functions(model.proto).check_limits()
    return model


def _read(path: Path) -> Model:
    """Parse a model file, with a marker in place of each large tensor's bytes."""
    model = Model(str(path), path)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelFileError(f"{path} is a folder or a device, not a file; name the .onnx file")
        if status.st_size == 0:
            raise ModelFileError(f"{path} is empty; export or download the model again")
        if status.st_size > wire.PROTOBUF_LIMIT:
            raise ModelFileError(f"{path} is over protobuf's limit of 2 GB; save the model with external data")
        model.file_bytes = status.st_size
        with open(path, "rb") as file:
            skeleton = wire.read_skeleton(file, status.st_size, lambda *span: model.marker_for(FileSpan(path, *span)))
        model.proto.ParseFromString(skeleton)
    except FileNotFoundError:
        raise ModelFileError(f"{path} does not exist; check the path") from None
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    except DecodeError as error:
        raise _not_a_model(model, str(error)) from None
    return model


def _not_a_model(model: Model, detail: str) -> InputError:
    """The error for a model that can't be parsed. It names the file's real format, where that is recognized."""
    if model.path is None:
        return InputError("the model has no graph or no opset; pass a complete ModelProto")
    if "MaxDepth" in detail:
        return ModelFileError(f"{model.name} nests subgraphs more than {MAX_NESTING} deep; flatten its control flow")
    with open(model.path, "rb") as file:
        start = file.read(64)
    for (offset, magic), description in _OTHER_FORMATS.items():
        if start.startswith(magic, offset):
            return ModelFileError(f"{model.name} is {description}")
    if start.startswith(b"\x08"):  # the IR version, with which every ONNX file begins
        return ModelFileError(f"{model.name} is a truncated or damaged ONNX file; export or download it again")
    return ModelFileError(f"{model.name} is not an ONNX model; export the model to ONNX first")


def _expected_bytes(tensor: TensorProto) -> int | None:
    bits = BITS.get(tensor.data_type)
    return None if bits is None else (prod(tensor.dims) * bits + 7) // 8


def _check_size(model: Model, tensor: TensorProto) -> None:
    """Raise ModelFileError if a tensor holds more or less data than its shape and type require."""
    dims = tuple(tensor.dims)
    if tensor.HasField("raw_data"):
        found = model.payload(tensor.raw_data).nbytes
        expected = _expected_bytes(tensor)
        unit = "bytes"
    elif tensor.data_type in READABLE:
        found = len(typed_field(tensor))
        expected = prod(dims)
        unit = "values"
    else:
        return
    if expected not in (None, found) or min(dims, default=0) < 0:
        raise ModelFileError(
            f"{model.name}: the tensor `{text(tensor.name)}` is {type_name(tensor.data_type)}{list(dims)} but holds "
            f"{found} {unit}; the model is damaged, so export it again"
        )
