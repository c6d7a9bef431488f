"""ONNX element types, their NumPy equivalents and their limits."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bnfold.graph.proto import TensorProto

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT: int = TensorProto.FLOAT
DOUBLE: int = TensorProto.DOUBLE
FLOAT16: int = TensorProto.FLOAT16
BFLOAT16: int = TensorProto.BFLOAT16
SIXTEEN_BIT = frozenset((FLOAT16, BFLOAT16))
# A float of this magnitude stands for infinity, as in a mask or an open bound. Models use -1e9 or beyond.
HUGE = 1e8


class FloatInfo(NamedTuple):
    """The precision and range of a floating-point type."""

    epsilon: float
    smallest_normal: float
    largest: float


FLOATS = {
    FLOAT: FloatInfo(2.0**-23, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    DOUBLE: FloatInfo(2.0**-52, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
    FLOAT16: FloatInfo(2.0**-10, 2.0**-14, 65504.0),
    BFLOAT16: FloatInfo(2.0**-7, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
}

# The types that NumPy supports without ml_dtypes, and that onnxruntime takes and returns as arrays.
NATIVE: dict[int, DType] = {
    FLOAT: np.dtype("<f4"),
    DOUBLE: np.dtype("<f8"),
    FLOAT16: np.dtype("<f2"),
    TensorProto.BOOL: np.dtype("?"),
    **{getattr(TensorProto, f"INT{8 * size}"): np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{getattr(TensorProto, f"UINT{8 * size}"): np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
READABLE = {*NATIVE, BFLOAT16}

_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()} | {FLOAT: "float32", DOUBLE: "float64"}
_CODES = {name: code for code, name in _NAMES.items()} | {"object": TensorProto.STRING}
_OTHER_BITS = {"complex128": 128, "complex64": 64, "bfloat16": 16, "float8": 8, "float6e": 6, "float4": 4}
_OTHER_BITS |= {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
BITS = {code: 8 * dtype.itemsize for code, dtype in NATIVE.items()} | {
    code: bits for prefix, bits in _OTHER_BITS.items() for code, name in _NAMES.items() if name.startswith(prefix)
}


def type_name(elem_type: int) -> str:
    return _NAMES.get(elem_type, f"type {elem_type}")


def elem_type_of(array: Array) -> int:
    return _code_of(array.dtype)


@cache
def _code_of(dtype: DType) -> int:
    return _CODES.get(dtype.name.replace("_", ""), 0)


def numpy_type(elem_type: int) -> DType:
    if elem_type == BFLOAT16:
        import ml_dtypes  # slow to import, and few models need it

        bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return NATIVE[elem_type]


def working_type(elem_type: int) -> DType:
    """The type to compute in: 16-bit floats are widened, so that a result is rounded only once."""
    return NATIVE[FLOAT if elem_type in SIXTEEN_BIT else elem_type]


def as_float32(values: Array) -> Array:
    """Convert an array to float32.

    A large float16 array goes through a lookup table, which is faster than NumPy's cast.
    """
    if values.dtype != np.float16 or values.size < 1 << 16:
        return values.astype(np.float32)
    table = _every_float16()
    patterns = values.ravel().view(np.uint16)
    result = np.empty(values.size, np.float32)
    for start in range(0, values.size, len(table)):  # in blocks, since `take` widens its indices
        block = slice(start, start + len(table))
        table.take(patterns[block], out=result[block], mode="wrap")
    return result.reshape(values.shape)


@cache
def _every_float16() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def broadcasts(small: Array, large: Array) -> bool:
    """Whether `small` broadcasts to the shape of `large`."""
    sizes = zip(small.shape[::-1], large.shape[::-1], strict=False)
    return small.ndim <= large.ndim and all(size in (1, full_size) for size, full_size in sizes)


def is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and elem_type_of(value) in FLOATS
