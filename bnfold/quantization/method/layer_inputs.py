"""Measures the mean and covariance of each layer's inputs, which GPTQ and bias correction need."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from math import ceil, prod

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import NodeProto, attribute
from bnfold.quantization.calibration import Summaries, in_threads
from bnfold.quantization.network import Layer
from bnfold.quantization.plan import Plan

# The rows to sample over all calibration samples: at least enough for a mean, and 8 per column for a covariance.
_FEWEST_ROWS, _ROWS_FOR_A_COLUMN = 2048, 8
# Covariances are block-diagonal, with blocks of at most this many columns, so that memory stays linear in the weights.
_WIDEST_BLOCK = 576
# Rows are buffered until there are this many, so that each matrix product is efficient.
_ROWS_AT_ONCE = 256
# Values are clipped to this many units, so that the sums of their squares fit in float32.
_LARGEST_VALUE = 1e12


class Moments:
    """The running sum and sum of outer products of a layer's input rows.

    A row holds the `depth` input values that give one output value. Rows are divided by `unit`, which is about their
    own magnitude, so that their products fit in float32.
    """

    def __init__(self, groups: int, depth: int) -> None:
        self.groups = groups
        self.depth = depth
        self.count = 0
        self.unit = 0.0
        self._pending: list[Array] = []
        self._blocks = ceil(depth / _WIDEST_BLOCK)
        self.width = ceil(depth / self._blocks)
        self.sum = np.zeros((groups, depth))
        self.products = np.zeros((groups * self._blocks, self.width, self.width), np.float32)

    @property
    def is_due(self) -> bool:
        """Whether enough rows are buffered for a `flush`."""
        return sum(rows.shape[2] for rows in self._pending) >= _ROWS_AT_ONCE

    def add(self, rows: Array) -> None:
        """Buffer rows, given as [groups, depth, rows]."""
        self._pending.append(rows)

    def flush(self) -> None:
        """Add the buffered rows to the sums."""
        if not self._pending:
            return
        rows = np.concatenate(self._pending, 2)
        self._pending = []
        if not np.isfinite(rows.sum()):
            rows = np.nan_to_num(rows, posinf=0, neginf=0)
        self.unit = self.unit or float(max(rows.max(), -rows.min()))
        np.clip(rows / np.float32(self.unit or 1), -_LARGEST_VALUE, _LARGEST_VALUE, out=rows)
        self.count += rows.shape[2]
        self.sum += rows.sum(2)
        blocks = self.in_blocks(rows)
        self.products += blocks @ blocks.swapaxes(1, 2)

    def in_blocks(self, values: Array) -> Array:
        """Split the depth axis into the diagonal blocks in which the covariance is stored, each of size `width`.

        [groups, depth, n] becomes [groups * blocks, width, n]. The last block is padded with zeros.
        """
        if missing := self._blocks * self.width - self.depth:
            values = np.pad(values, [(0, 0), (0, missing), (0, 0)])
        return values.reshape(-1, self.width, values.shape[2])


class LayerInputs:
    """An `Observer` that collects the `Moments` of each quantized layer, from a random sample of its input rows."""

    def __init__(self, plan: Plan, samples: int) -> None:
        self._shapes = plan.network.shapes
        self._samples = samples
        self._readers: dict[str, list[Layer]] = {}
        self._moments: dict[Layer, Moments] = {}
        for step, layer in plan.network.layers.items():
            if step in plan.all_int8.bits and step.op != "ConvTranspose":
                self._readers.setdefault(layer.data, []).append(layer)
                shape = self._shapes[layer.weight.name]
                groups = attribute(step.proto, "group", 1)
                self._moments[layer] = Moments(groups, prod(shape) // shape[layer.weight.axis])
        self.summaries: Summaries = {name: partial(self._rows_by_layer, name) for name in self._readers}

    def add(self, found: Mapping[str, dict[Layer, Array]]) -> None:
        for by_layer in found.values():
            for layer, rows in by_layer.items():
                self._moments[layer].add(rows)
        deque(in_threads(Moments.flush, [moments for moments in self._moments.values() if moments.is_due]), 0)

    def moments(self) -> dict[Layer, Moments]:
        """Return the moments of the layers that got any input. This object drops its references, to save memory."""
        found, self._moments = self._moments, {}
        deque(in_threads(Moments.flush, found.values()), 0)
        return {layer: moments for layer, moments in found.items() if moments.count}

    def _rows_by_layer(self, name: str, values: Array, batch: Batch) -> dict[Layer, Array]:
        found = {}
        for layer in self._readers[name]:
            in_all = max(_FEWEST_ROWS, _ROWS_FOR_A_COLUMN * self._moments[layer].width)
            count = ceil(in_all * batch.count / self._samples)
            rng = np.random.default_rng(batch.numbers)
            found[layer] = _rows(layer.step.proto, self._shapes[layer.weight.name], values, count, rng)
        return found


def _rows(node: NodeProto, shape: tuple[int, ...], values: Array, most: int, rng: np.random.Generator) -> Array:
    """Sample up to `most` of a layer's input rows, as [groups, depth, rows]. For a Conv, these are im2col patches."""
    if node.op_type != "Conv":
        rows = values if attribute(node, "transA") else values.reshape(-1, values.shape[-1]).T
        return rows[None, :, _some_of(rows.shape[1], most, rng)]
    kernel, sizes = np.array(shape[2:]), np.array(values.shape[2:])
    strides, dilations = (np.array(attribute(node, name) or [1] * len(kernel)) for name in ("strides", "dilations"))
    span = (kernel - 1) * dilations + 1
    mode = attribute(node, "auto_pad", "NOTSET")
    before, after = np.reshape(attribute(node, "pads") or [0, 0] * len(kernel), (2, -1))
    if mode.startswith("SAME"):
        padding = ((sizes - 1) // strides * strides + span - sizes).clip(0)
        before = (padding + (mode == "SAME_LOWER")) // 2
        after = padding - before
    results = len(values), *((sizes + before + after - span) // strides + 1)
    samples, *corners = np.unravel_index(_some_of(prod(results), most, rng), results)
    # The input coordinates that each kernel position reads, for each sampled output: [axes, kernel positions, rows].
    taps = np.indices(shape[2:]).reshape(len(kernel), -1, 1) * dilations[:, None, None]
    places = taps + (np.array(corners) * strides[:, None] - before[:, None])[:, None]
    is_inside = ((places >= 0) & (places < sizes[:, None, None])).all(0)
    flat = np.ravel_multi_index((samples, *places), (len(values), *sizes), "clip")
    patches = values.swapaxes(0, 1).reshape(values.shape[1], -1).take(flat, 1) * is_inside
    return np.asarray(patches.reshape(attribute(node, "group", 1), -1, len(samples)))


def _some_of(count: int, most: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.choice(count, min(count, most), replace=False))
