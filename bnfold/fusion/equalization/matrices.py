"""Views any layer's weights as [groups, outputs per group, inputs per group, taps]. A tap is a kernel position."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from bnfold.fusion.rules.layers import Linear
from bnfold.graph.dtypes import Array
from bnfold.graph.tensors import Tensor


class Entries(NamedTuple):
    """A sparse selection from a layer's weights: (output, input) index pairs, and the largest |weight| of each pair."""

    outputs: Array
    inputs: Array
    magnitudes: Array


@dataclass(frozen=True)
class Matrix:
    """A layer's weights, viewed as [groups, outputs per group, inputs per group, taps]."""

    # Reads the weights again on each call, so that only one layer's are in memory.
    read: Callable[[], Array]
    shape: tuple[int, int, int, int]
    # The share of the taps that reach any one result. It is less than 1 in a strided ConvTranspose.
    density: float = 1.0

    @classmethod
    def of(cls, layer: Linear, weights: Tensor) -> "Matrix":
        groups = max(layer.inputs.groups, layer.outputs.groups)
        axes = sorted((layer.outputs.axis, layer.inputs.axis))
        first, second = (weights.shape[axis] for axis in axes)
        stored = (groups, first // groups, second, weights.size // (first * second))
        order = (0, 1, 2, 3) if layer.outputs.axis == axes[0] else (0, 2, 1, 3)

        def read() -> Array:
            return np.moveaxis(weights.wide(), axes, (0, 1)).reshape(stored).transpose(order)

        op = layer.node.op
        sharing = prod(layer.node.attribute("strides", ())) if op == "ConvTranspose" else 1
        shape = (groups, stored[order[1]], stored[order[2]], stored[3])
        return cls(read, shape, 1 / max(1, stored[3] if op == "MatMul" else sharing))

    @classmethod
    def diagonal(cls, factors: Array) -> "Matrix":
        """The weights of a layer that multiplies each channel by its own factor."""
        return cls(lambda: factors.reshape(-1, 1, 1, 1), (factors.size, 1, 1, 1))


def over_taps(function: np.ufunc, weights: Array) -> Array:
    """Reduce weights over their last axis, the kernel taps, with a loop.

    On such a short axis, this is several times faster than `function.reduce`. With one tap, the result may share the
    weights' memory.
    """
    if weights.shape[-1] == 1:
        return np.ascontiguousarray(weights[..., 0])
    total: Array = function(weights[..., 0], weights[..., 1], order="C")
    for tap in range(2, weights.shape[-1]):
        function(total, weights[..., tap], out=total)
    return total


def forward(matrix: Array, values: Array) -> Array:
    """y[o] = sum over i of matrix[o, i] * values[i], within each group."""
    return np.asarray(np.einsum("goi,gi->go", matrix, values.reshape(len(matrix), -1)).ravel())


def backward(matrix: Array, values: Array) -> Array:
    """x[i] = sum over o of matrix[o, i] * values[o], within each group."""
    return np.asarray(np.einsum("goi,go->gi", matrix, values.reshape(len(matrix), -1)).ravel())


def strongest(weights: Array, input_scales: Array, output_scales: Array) -> Entries:
    """Find the largest scaled weight, |W[o, i]| * s[o] / s[i], of each row and of each column.

    The result has their positions and their unscaled magnitudes. It includes the layer's largest scaled weight.
    """
    maxima = over_taps(np.maximum, np.abs(weights))
    groups, height, width = maxima.shape
    best_inputs = (maxima / input_scales.astype(maxima.dtype).reshape(groups, 1, width)).argmax(2)
    scaled = maxima * output_scales.astype(maxima.dtype).reshape(groups, height, 1)
    # Along this axis argmax transposes its input, which is quicker for booleans.
    best_outputs = (scaled == scaled.max(1, keepdims=True)).argmax(1)
    first_rows = np.arange(groups)[:, None] * height
    of_rows = (first_rows + np.arange(height)) * width + best_inputs
    of_columns = (first_rows + best_outputs) * width + np.arange(width)
    places = np.union1d(of_rows, of_columns)
    outputs = places // width
    return Entries(outputs, outputs // height * width + places % width, maxima.ravel()[places].astype(np.float64))
