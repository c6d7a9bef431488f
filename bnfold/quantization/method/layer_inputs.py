"""Measures the mean and the covariance of what each layer's weights are multiplied by."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from math import ceil, prod

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import NodeProto, attribute
from bnfold.quantization.calibration import Calibration, in_threads
from bnfold.quantization.network import Layer
from bnfold.quantization.plan import Grid, Plan

# From all samples together: enough for a mean, and for a covariance.
_FEWEST_ROWS, _ROWS_FOR_A_COLUMN = 2048, 8
# Covariances are kept within blocks of at most this many columns, so that their memory grows as the weights do.
_WIDEST_BLOCK = 1152
# Fewer rows than this are not worth a matrix product.
_ROWS_AT_ONCE = 256


class Moments:
    """Of rows that each hold the `depth` inputs of one result, counted in steps of the input's grid.

    What the range cuts off is left out of `sum` too: it is rare, and no bias could make up for it.
    """

    def __init__(self, groups: int, depth: int, grid: Grid) -> None:
        self.groups, self.depth, self.count = groups, depth, 0
        self._grid, self._pending, self._blocks = grid, list[Array](), ceil(depth / _WIDEST_BLOCK)
        self.width = ceil(depth / self._blocks)
        self.sum, self.rounded_sum = np.zeros((2, groups, depth))
        self.products = np.zeros((groups * self._blocks, self.width, self.width), np.float32)

    def add(self, rows: Array) -> None:
        """`rows` is [groups, depth, rows]."""
        self._pending.append(rows)
        if sum(own.shape[2] for own in self._pending) >= _ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        exact, self._pending = np.concatenate(self._pending, 2), []
        limits, zero_point = np.iinfo(self._grid.zero_point.dtype), int(self._grid.zero_point)
        exact /= self._grid.scale
        np.fmin(np.fmax(exact, limits.min - zero_point, out=exact), limits.max - zero_point, out=exact)
        rounded = np.rint(exact)
        self.count += rounded.shape[2]
        self.sum += exact.sum(2)
        self.rounded_sum += rounded.sum(2)
        blocks = self.in_blocks(rounded)
        self.products += blocks @ blocks.swapaxes(1, 2)

    def in_blocks(self, values: Array) -> Array:
        """[groups, depth, any] as [groups * blocks, width, any]."""
        if missing := self._blocks * self.width - self.depth:
            values = np.pad(values, [(0, 0), (0, missing), (0, 0)])
        return values.reshape(-1, self.width, values.shape[2])


def input_moments(plan: Plan, layers: Sequence[Layer], calibration: Calibration) -> dict[Layer, Moments]:
    """Of the layers that got any input."""
    shapes, readers, moments = plan.network.shapes, dict[str, list[Layer]](), {}
    for layer in (layer for layer in layers if layer.step.op != "ConvTranspose"):
        readers.setdefault(layer.data, []).append(layer)
        shape, groups = shapes[layer.weight.name], attribute(layer.step.proto, "group", 1)
        moments[layer] = Moments(groups, prod(shape) // shape[layer.weight.axis], plan.grid(layer.data, 8))

    def rows_for(layer: Layer, values: Array, batch: Batch) -> Array:
        wanted = max(_FEWEST_ROWS, _ROWS_FOR_A_COLUMN * moments[layer].width) * batch.count / calibration.samples
        rng = np.random.default_rng(batch.numbers)
        return _rows(layer.step.proto, shapes[layer.weight.name], values, ceil(wanted), rng)

    def rows_for_each(name: str, values: Array, batch: Batch) -> list[Array]:
        return [rows_for(layer, values, batch) for layer in readers[name]]

    def add(found: tuple[str, list[Array]]) -> None:
        for layer, rows in zip(readers[found[0]], found[1], strict=True):
            moments[layer].add(rows)

    for found in calibration.observe(plan.network, {name: partial(rows_for_each, name) for name in readers}):
        deque(in_threads(add, found.items()), 0)
    deque(in_threads(Moments.flush, moments.values()), 0)
    return {layer: own for layer, own in moments.items() if own.count}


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
