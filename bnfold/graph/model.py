"""A model whose large tensors stay on disk until they are needed."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bnfold.graph.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, READABLE, Array, numpy_type
from bnfold.graph.proto import ModelProto, TensorProto, copied, stored_tensors
from bnfold.graph.tensors import LARGE_BYTES, FileSpan, InMemory, Mapped, Stored, Tensor

# Smaller tensors stay in the model file, as with onnx.save: runtimes read some of them while inferring shapes.
_SMALLEST_EXTERNAL = 1024
# Each mapped tensor holds a file descriptor, and a process may have only 256.
_SMALLEST_MAPPED = 1 << 20
_TYPED_FIELDS = {
    FLOAT: "float_data",
    DOUBLE: "double_data",
    TensorProto.INT64: "int64_data",
    TensorProto.UINT32: "uint64_data",
    TensorProto.UINT64: "uint64_data",
}


@dataclass(frozen=True)
class Buffer:
    """A tensor's raw bytes, held in memory."""

    data: bytes

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def chunks(self) -> Iterator[Array]:
        yield np.frombuffer(self.data, np.uint8)


Payload = FileSpan | Buffer | Tensor


class Model:
    """A ModelProto in which the raw_data of each large or external tensor is a marker for bytes held elsewhere."""

    def __init__(self, name: str, path: Path | None = None) -> None:
        self.name, self.path = name, path
        self.proto = ModelProto()
        self.data_files: set[Path] = set()
        self.file_bytes = 0
        # Whether to memory-map large tensors. That is faster than reading them, but only suits a caller that holds few
        # weights at once, and drops them before it returns.
        self.maps_weights = False
        # Every marker starts with these bytes. They are random, so that no model's own data can contain them.
        self.marker_prefix = os.urandom(16)
        self._payloads: list[Payload] = []
        self._mapped: dict[object, Mapped] = {}

    def editable_copy(self) -> "Model":
        """A copy with a proto of its own. It shares this model's large tensors."""
        result = copy.copy(self)
        result.proto = copied(self.proto)
        return result

    def marker_for(self, payload: Payload) -> bytes:
        """Register a tensor's bytes, and return the short marker that stands for them in `raw_data`."""
        self._payloads.append(payload)
        return self.marker_prefix + b"%d" % (len(self._payloads) - 1)

    def payload(self, raw_data: bytes) -> Payload:
        """The bytes that a `raw_data` field stands for, whether it holds a marker or the data itself."""
        if raw_data.startswith(self.marker_prefix):
            return self._payloads[int(raw_data[len(self.marker_prefix) :])]
        return Buffer(raw_data)

    def tensor(self, proto: TensorProto) -> Tensor | None:
        """A Tensor that reads the proto's values, or None if NumPy does not support their type."""
        elem_type = proto.data_type
        shape = tuple(proto.dims)
        if elem_type not in READABLE:
            return None
        if not proto.HasField("raw_data"):
            return InMemory(_typed_values(proto).reshape(shape), elem_type)
        payload = self.payload(proto.raw_data)
        external = proto.data_location == TensorProto.EXTERNAL
        if isinstance(payload, Buffer):
            return InMemory(np.frombuffer(payload.data, numpy_type(elem_type)).reshape(shape), elem_type)
        if not isinstance(payload, FileSpan):
            return payload
        if self.maps_weights and payload.nbytes >= _SMALLEST_MAPPED:
            return self._mapped.setdefault((payload, elem_type, shape), Mapped(payload, elem_type, shape, external))
        return Stored(payload, elem_type, shape, external)

    def store(self, tensor: Tensor, proto: TensorProto) -> None:
        """Fill an empty TensorProto with a tensor, using a marker if the tensor is large."""
        proto.data_type = tensor.elem_type
        proto.dims.extend(tensor.shape)
        size = tensor.nbytes
        proto.raw_data = self.marker_for(tensor) if size >= LARGE_BYTES else tensor.array().tobytes()
        if tensor.external and size >= _SMALLEST_EXTERNAL:
            proto.data_location = TensorProto.EXTERNAL

    def filled(self, proto: ModelProto) -> ModelProto:
        """A copy of a proto, with this model's markers replaced by the tensors' bytes."""
        result = copied(proto)
        self.fill(result)
        return result

    def fill(self, proto: ModelProto) -> None:
        """Replace this model's markers in a proto by the tensors' bytes, so that the proto is self-contained."""
        for tensor in stored_tensors(proto):
            if tensor.raw_data.startswith(self.marker_prefix):
                tensor.raw_data = b"".join(chunk.tobytes() for chunk in self.payload(tensor.raw_data).chunks())
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.ClearField("data_location")
                del tensor.external_data[:]


def typed_field(tensor: TensorProto) -> list[float]:
    """The field, such as `float_data`, that holds the values of a tensor that has no `raw_data`."""
    field: list[float] = getattr(tensor, _TYPED_FIELDS.get(tensor.data_type, "int32_data"))
    return field


def _typed_values(tensor: TensorProto) -> Array:
    values = np.array(typed_field(tensor))
    dtype = numpy_type(tensor.data_type)
    # 16-bit floats are stored as their bit patterns.
    return values.astype(np.uint16).view(dtype) if tensor.data_type in (FLOAT16, BFLOAT16) else values.astype(dtype)
