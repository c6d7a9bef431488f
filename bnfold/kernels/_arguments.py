"""Validates and converts the kernels' arguments. Each error names the argument."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT_NAMES = ("float32", "float64", "float16", "bfloat16")


def tensor(name: str, value: ArrayLike, types: tuple[str, ...] = FLOAT_NAMES) -> Array:
    """Returns the argument as an array, which must have one of these types."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if array.dtype.name not in types:
        raise ValueError(f"{name} must be one of {', '.join(types)}, not {array.dtype.name}")
    return array


def shaped(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Returns the argument as a float array, which must have this shape."""
    array = tensor(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array


def optional(name: str, value: ArrayLike | None, shape: tuple[int, ...], default: float) -> Array:
    """Like `shaped`, but None gives an array filled with `default`."""
    return np.full(shape, default, np.float32) if value is None else shaped(name, value, shape)


def widened(data: Array, *parameters: Array) -> tuple[DType, list[Array]]:
    """Returns the type to compute in, and the parameters cast to it.

    That type is float64 if the data or any parameter is float64, and float32 otherwise.
    """
    wide = any(array.dtype.name == "float64" for array in (data, *parameters))
    work = np.dtype(np.float64 if wide else np.float32)
    return work, [array.astype(work, copy=False) for array in parameters]


def channel_axis(axis: int, name: str, array: Array) -> int:
    if not isinstance(axis, Integral) or not -array.ndim <= axis < array.ndim:
        raise ValueError(f"axis {axis!r} does not exist in {name}, whose shape is {array.shape}")
    return axis % array.ndim


def deviation(var: Array, epsilon: float) -> Array:
    """sqrt(var + epsilon), in the type of `var`."""
    if not epsilon >= 0:
        raise ValueError(f"epsilon must be zero or more, not {epsilon}")
    std: Array = np.sqrt(var + var.dtype.type(epsilon))
    return std


def destination(out: Array | None, dtype: DType, *inputs: Array) -> Array:
    """Returns the array to write the result to: `out` if it is given, and otherwise a new one.

    `out` must have this type and the first input's shape. It may be one of the inputs, but must not partly overlap one.
    """
    shape = inputs[0].shape
    if out is None:
        return np.empty(shape, dtype)
    if not isinstance(out, np.ndarray) or out.shape != shape or out.dtype != dtype or not out.flags.writeable:
        raise ValueError(f"out must be a writable {dtype.name} array of shape {shape}")
    for array in inputs:
        in_place = array.ctypes.data == out.ctypes.data and array.strides == out.strides
        if not in_place and np.shares_memory(array, out):
            raise ValueError("out must be the input itself, or not overlap it")
    return out
