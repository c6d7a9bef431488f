"""Per-channel arithmetic on a layer's weights, block by block."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bnfold.graph.dtypes import Array
from bnfold.graph.tensors import Tensor
from bnfold.kernels._fuse import scale_weights


@dataclass(frozen=True)
class ChannelLayout:
    """Says where a layer's input channels, or its output channels, lie in its weight tensor.

    They lie along `axis`. The input channels of a grouped Conv are a special case, as are the output channels of a
    grouped ConvTranspose: axis 0 is split into `groups` blocks, and in each block `axis` covers that group's channels.
    """

    shape: tuple[int, ...]
    axis: int
    groups: int = 1

    @property
    def count(self) -> int:
        return self.shape[self.axis] * self.groups

    def spread(self, vector: Array, start: int, rows: int) -> Array:
        """Reshape a per-channel vector so that it broadcasts against `weights[start : start + rows]`."""
        shape = [1] * len(self.shape)
        if self.axis == 0:
            shape[0] = rows
            return vector[start : start + rows].reshape(shape)
        shape[0], shape[self.axis] = self.groups, -1
        return vector.reshape(shape) if self.groups == 1 else vector.reshape(shape)[self._groups_of(start, rows)]

    def reduce(self, function: np.ufunc, block: Array, start: int, totals: Array) -> None:
        """Reduce a block of rows to one value per channel with `function`, and accumulate those in `totals`."""
        rows = len(block)
        if self.axis == 0:
            totals[start : start + rows] = function.reduce(block.reshape(rows, -1), axis=1)
        elif self.groups == 1:
            function(totals, function.reduce(block, self._axes_but(self.axis)), out=totals)
        else:
            partial: Any = function.reduce(block, self._axes_but(0, self.axis))
            function.at(totals.reshape(self.groups, -1), self._groups_of(start, rows), partial)

    def _groups_of(self, start: int, rows: int) -> Array:
        return np.arange(start, start + rows) // (self.shape[0] // self.groups)

    def _axes_but(self, *kept: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in kept)


def maxima(weights: Tensor, channels: ChannelLayout) -> Array:
    """The largest absolute weight of each channel."""
    totals = np.zeros(channels.count)
    for start, block in weights.blocks():
        channels.reduce(np.maximum, np.abs(block, out=block), start, totals)
    return totals


def scaled(weights: Tensor, channels: ChannelLayout, gamma: Array, std: Array) -> Tensor:
    """The weights with each channel multiplied by gamma / std. The arithmetic runs when they are read."""

    def edit(block: Array, start: int) -> None:
        scale_weights(block, channels.spread(gamma, start, len(block)), channels.spread(std, start, len(block)), block)

    return weights.edited(edit, gamma.dtype)


def response(weights: Tensor, inputs: ChannelLayout, outputs: ChannelLayout, shift: Array) -> Array:
    """What a constant `shift` on each input channel adds to each output channel, summed in float64."""
    totals = np.zeros(outputs.count)
    for start, block in weights.blocks():
        outputs.reduce(np.add, block * inputs.spread(shift, start, len(block)), start, totals)
    return totals
