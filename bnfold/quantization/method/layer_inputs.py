"""Measures the mean and the covariance of what each layer's weights are multiplied by."""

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

# From all samples together: enough for a mean, and for a covariance.
_FEWEST_ROWS, _ROWS_FOR_A_COLUMN = 2048, 8
# Covariances are kept within blocks of at most this many columns, so that their memory grows as the weights do.
_WIDEST_BLOCK = 1152
# Fewer rows than this are not worth a matrix product.
_ROWS_AT_ONCE = 256
# In units. Sums of its squares still fit float32.
_LARGEST_VALUE = 1e12


class Moments:
    """Sums over rows that each hold the `depth` inputs of one result.

    Values are counted in a `unit` of about their own size, so that their products fit float32.
    """

    def __init__(self, groups: int, depth: int) -> None:
        self.groups, self.depth, self.count, self.unit = groups, depth, 0, 0.0
        self._pending, self._blocks = list[Array](), ceil(depth / _WIDEST_BLOCK)
        self.width = ceil(depth / self._blocks)
        self.sum = np.zeros((groups, depth))
        self.products = np.zeros((groups * self._blocks, self.width, self.width), np.float32)

    @property
    def is_due(self) -> bool:
        return sum(rows.shape[2] for rows in self._pending) >= _ROWS_AT_ONCE

    def add(self, rows: Array) -> None:
        """`rows` is [groups, depth, rows]."""
        self._pending.append(rows)

    def flush(self) -> None:
        if not self._pending:
            return
        rows, self._pending = np.concatenate(self._pending, 2), []
        if not np.isfinite(rows.sum()):
            rows = np.nan_to_num(rows, posinf=0, neginf=0)
        self.unit = self.unit or float(max(rows.max(), -rows.min()))
        np.clip(rows / np.float32(self.unit or 1), -_LARGEST_VALUE, _LARGEST_VALUE, out=rows)
        self.count += rows.shape[2]
        self.sum += rows.sum(2)
        blocks = self.in_blocks(rows)
        self.products += blocks @ blocks.swapaxes(1, 2)

    def in_blocks(self, values: Array) -> Array:
        """[groups, depth, any] as [groups * blocks, width, any]."""
        if missing := self._blocks * self.width - self.depth:
            values = np.pad(values, [(0, 0), (0, missing), (0, 0)])
        return values.reshape(-1, self.width, values.shape[2])


class LayerInputs:
    """Observes the moments of each quantized layer's inputs, on a random choice of their rows."""

    def __init__(self, plan: Plan, samples: int) -> None:
        self._shapes, self._samples = plan.network.shapes, samples
        self._readers, self._moments = dict[str, list[Layer]](), dict[Layer, Moments]()
        for step, layer in plan.network.layers.items():
            if step in plan.full.bits and step.op != "ConvTranspose":
                self._readers.setdefault(layer.data, []).append(layer)
                shape, groups = self._shapes[layer.weight.name], attribute(step.proto, "group", 1)
                self._moments[layer] = Moments(groups, prod(shape) // shape[layer.weight.axis])
        self.summaries: Summaries = {name: partial(self._rows_by_layer, name) for name in self._readers}

    def add(self, found: Mapping[str, dict[Layer, Array]]) -> None:
        for by_layer in found.values():
            for layer, rows in by_layer.items():
                self._moments[layer].add(rows)
        deque(in_threads(Moments.flush, [moments for moments in self._moments.values() if moments.is_due]), 0)

    def moments(self) -> dict[Layer, Moments]:
        """Of the layers that got any input. They are handed over, so that each can be freed once it is used."""
        found, self._moments = self._moments, {}
        deque(in_threads(Moments.flush, found.values()), 0)
        return {layer: moments for layer, moments in found.items() if moments.count}

    def _rows_by_layer(self, name: str, values: Array, batch: Batch) -> dict[Layer, Array]:
        found = {}
        for layer in self._readers[name]:
            in_all = max(_FEWEST_ROWS, _ROWS_FOR_A_COLUMN * self._moments[layer].width)
            count, rng = ceil(in_all * batch.count / self._samples), np.random.default_rng(batch.numbers)
            found[layer] = _rows(layer.step.proto, self._shapes[layer.weight.name], values, count, rng)
        return found


def _rows(node: NodeProto, shape: tuple[int, ...], values: Array, most: int, rng: np.random.Generator) -> Array:
    if node.op_type != "Conv":
        rows = values if attribute(node, "transA") else values.reshape(-1, values.shape[-1]).T
        return rows[None, :, _some_of(rows.shape[1], most, rng)]
    kernel, sizes = np.array(shape[2:]), np.array(values.shape[2:])
    strides, dilations = (np.array(attribute(node, name) or [1] * len(kernel)) for name in ("strides", "dilations"))
    span, mode = (kernel - 1) * dilations + 1, attribute(node, "auto_pad", "NOTSET")
    before, after = np.reshape(attribute(node, "pads") or [0, 0] * len(kernel), (2, -1))
    if mode.startswith("SAME"):
        padding = ((sizes - 1) // strides * strides + span - sizes).clip(0)
        before = (padding + (mode == "SAME_LOWER")) // 2
        after = padding - before
    results = len(values), *((sizes + before + after - span) // strides + 1)
    samples, *corners = np.unravel_index(_some_of(prod(results), most, rng), results)
    # The place in the input of each tap, for each chosen result: [axes, taps, rows].
    taps = np.indices(shape[2:]).reshape(len(kernel), -1, 1) * dilations[:, None, None]
    places = taps + (np.array(corners) * strides[:, None] - before[:, None])[:, None]
    is_inside = ((places >= 0) & (places < sizes[:, None, None])).all(0)
    flat = np.ravel_multi_index((samples, *places), (len(values), *sizes), "clip")
    patches = values.swapaxes(0, 1).reshape(values.shape[1], -1).take(flat, 1) * is_inside
    return np.asarray(patches.reshape(attribute(node, "group", 1), -1, len(samples)))


def _some_of(count: int, most: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.choice(count, min(count, most), replace=False))
