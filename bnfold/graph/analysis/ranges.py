"""Bounds on each tensor that hold for every input of the model, by interval arithmetic.

Equalization needs them to move a scale across a Clip, and verification to keep its test inputs realistic. Both are
wrong if a bound is too tight, so whatever this module doesn't understand is unbounded.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bnfold.graph.analysis.constants import Constants
from bnfold.graph.analysis.operators import GLOBAL_POOLS, POOLS, REARRANGING
from bnfold.graph.dtypes import FLOATS, Array
from bnfold.graph.index import Graph, Index, Node
from bnfold.graph.tensors import Tensor


class Bounds(NamedTuple):
    """A tensor's lower and upper bounds, as two arrays of one shape that broadcast against the tensor."""

    low: Array
    high: Array


_UNBOUNDED = Bounds(np.array(-inf), np.array(inf))
_FIXED = {
    **dict.fromkeys(("HardSigmoid", "Sigmoid", "Softmax"), (0, 1)),
    **dict.fromkeys(("Abs", "Exp", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Softplus"), (0, inf)),
    **dict.fromkeys(("Cos", "Erf", "LpNormalization", "Sin", "Softsign", "Tanh"), (-1, 1)),
    "LogSoftmax": (-inf, 0),
}
_INCREASING: dict[str, Callable[..., Array]] = {"Add": np.add, "Sum": np.add, "Max": np.maximum, "Min": np.minimum}
_LARGEST_OPERAND = 1 << 16


def clip_bounds(constants: Constants, clip: Node) -> tuple[float, float] | None:
    """A Clip's (min, max), with infinity for an absent bound. None unless both are constant and min <= max."""
    low = _scalar(constants, clip, 1, clip.attribute("min", -inf))
    high = _scalar(constants, clip, 2, clip.attribute("max", inf))
    return (low, high) if low is not None and high is not None and low <= high else None


class ValueRanges:
    """The bounds of every tensor of a model. A layer's weights are read only if its input is bounded."""

    @np.errstate(all="ignore")
    def __init__(self, index: Index, constants: Constants) -> None:
        self._constants = constants
        self._found: dict[tuple[Graph, str], Bounds] = {}
        for node in (node for graph in index.graphs for node in sorted(graph.nodes) if not node.removed):
            with suppress(ValueError, IndexError, TypeError):  # a malformed node
                low, high = np.broadcast_arrays(*self._of_result(node))
                bounds = Bounds(np.where(np.isnan(low), -inf, low), np.where(np.isnan(high), inf, high))
                bounded_outputs = node.outputs if node.op == "Split" else [node.output]
                for name in bounded_outputs:
                    self._found[node.graph, name] = bounds

    def of(self, graph: Graph, name: str) -> Bounds:
        """A tensor's bounds, which are infinite where nothing is known."""
        tensor = self._constants.get(graph, name)
        if not isinstance(tensor, Tensor):
            return self._found.get((graph.scope(name), name), _UNBOUNDED)
        if not 0 < tensor.size <= _LARGEST_OPERAND or tensor.elem_type not in FLOATS:
            return _UNBOUNDED
        exact = Bounds(tensor.wide(), tensor.wide())
        return exact if tensor.size == max(tensor.shape, default=1) else _hull(exact)

    def _of_result(self, node: Node) -> tuple[ArrayLike, ArrayLike]:
        """The bounds of a node's first output, from those of its inputs."""

        def operand(position: int) -> Bounds:
            return self.of(node.graph, node.input(position))

        op = node.op
        data = operand(0)
        positions = range(len(node.inputs))
        if op in _FIXED:
            return _FIXED[op]
        if op in _INCREASING:
            lows, highs = zip(*map(operand, positions), strict=True)
            return reduce(_INCREASING[op], lows), reduce(_INCREASING[op], highs)
        if op in REARRANGING - {"Identity", "Transpose"} or op in ("ReduceMax", "ReduceMean", "ReduceMin"):
            return _hull(data)
        if op in POOLS | GLOBAL_POOLS:
            return _pooled(node, data)
        match op:
            case "Identity" | "Dropout" if not node.input(2):
                return data
            case "Cast" if node.attribute("to") in FLOATS:
                return data
            case "Relu":
                return np.maximum(data.low, 0), np.maximum(data.high, 0)
            case "Clip" if bounds := clip_bounds(self._constants, node):
                return data.low.clip(*bounds), data.high.clip(*bounds)
            case "Sqrt":
                return np.sqrt(np.maximum(data.low, 0)), np.sqrt(data.high)
            case "Sub":
                return data.low - operand(1).high, data.high - operand(1).low
            case "Mul" if node.input(0) == node.input(1):
                return 0, inf
            case "Pow" if (_scalar(self._constants, node, 1, 1) or 1) % 2 == 0:
                return 0, inf
            case "Mul":
                return _product(data, operand(1))
            case "Div" if (operand(1).low > 0).all():
                return _product(data, Bounds(1 / operand(1).high, 1 / operand(1).low))
            case "Concat" | "Where":
                values = positions[1:] if op == "Where" else positions  # a Where's first input is its condition
                return _hull(*map(operand, values))
            case "Resize" | "Upsample" if node.attribute("mode") != "cubic":
                fills = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
                return _UNBOUNDED if fills else _hull(data)
            case "Transpose":
                order = node.attribute("perm")
                return _transposed(data, order) if order else _hull(data)
            case "Pad":
                return self._padded(node, data)
            case "Conv" if np.isfinite(data).all():
                return _convolved(node, data, self._stored(node, 1), self._stored(node, 2) if node.input(2) else 0)
        return _UNBOUNDED

    def _stored(self, node: Node, position: int) -> Array:
        tensor = self._constants.get(node.graph, node.input(position))
        if not isinstance(tensor, Tensor):
            raise ValueError
        return tensor.wide()

    def _padded(self, node: Node, data: Bounds) -> Bounds:
        value = self._stored(node, 2) if node.input(2) else node.attribute("value", 0)
        amounts = np.reshape(self._stored(node, 1) if node.input(1) else node.attribute("pads"), (2, -1))
        from_last_axis = zip(data.low.shape[::-1], amounts.T[::-1], strict=False)
        if node.input(3) or any(size > 1 and pads.any() for size, pads in from_last_axis):
            data = _hull(data)
        return Bounds(np.minimum(data.low, value), np.maximum(data.high, value))


def _scalar(constants: Constants, node: Node, position: int, default: float) -> float | None:
    """The value of an optional scalar input: `default` if it is absent, and None if it is not a constant scalar."""
    if not node.input(position):
        return default
    tensor = constants.get(node.graph, node.input(position))
    return float(tensor.array().reshape(())) if isinstance(tensor, Tensor) and tensor.size == 1 else None


def _hull(*bounds: Bounds) -> Bounds:
    """The smallest single interval that contains all these bounds."""
    return Bounds(np.min([operand.low.min() for operand in bounds]), np.max([operand.high.max() for operand in bounds]))


def _transposed(data: Bounds, order: list[int]) -> Bounds:
    return Bounds(*(bound.reshape((1,) * (len(order) - bound.ndim) + bound.shape).transpose(order) for bound in data))


def _product(first: Bounds, second: Bounds) -> Bounds:
    # An infinite bound is never reached, so its product with a bound of 0 is 0.
    corners = np.array([np.where((a == 0) | (b == 0), 0, a * b) for a in first for b in second])
    return Bounds(corners.min(0), corners.max(0))


def _per_channel(data: Bounds, rank: int) -> Bounds:
    """The bounds as they are if they vary only by channel, or else one interval for the whole tensor."""
    return data if data.low.ndim == rank and data.low.size == data.low.shape[1] else _hull(data)


def _pooled(node: Node, data: Bounds) -> Bounds:
    kernel, pads = node.attribute("kernel_shape"), node.attribute("pads", ())
    low, high = _per_channel(data, len(kernel) + 2) if kernel else _hull(data)
    # A window that holds only padding gives whatever the runtime chooses.
    if kernel and (max(pads, default=0) >= min(kernel) or max(node.attribute("dilations") or [1]) > 1):
        return _UNBOUNDED
    return Bounds(np.minimum(low, 0), np.maximum(high, 0)) if node.attribute("count_include_pad") else Bounds(low, high)


def _convolved(node: Node, data: Bounds, weights: Array, bias: Array | float) -> Bounds:
    """The bounds of a Conv's output channels, from the centre and radius of each input channel's interval.

    The new centre is `bias + W @ centre`, and the new radius `|W| @ radius`. Padding extends the input's intervals to
    include 0.
    """
    groups = node.attribute("group", 1)
    data = _per_channel(data, weights.ndim)
    low, high = (np.broadcast_to(bound.ravel(), groups * weights.shape[1]).astype(np.float64) for bound in data)
    if any(node.attribute("pads", ())) or node.attribute("auto_pad", "NOTSET").startswith("SAME"):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    centre = np.einsum("goik,gi->go", grouped, (high + low).reshape(groups, -1) / 2).ravel() + bias
    radius = np.einsum("goik,gi->go", np.abs(grouped), (high - low).reshape(groups, -1) / 2).ravel()
    shape = (1, -1, *[1] * (weights.ndim - 2))
    return Bounds((centre - radius).reshape(shape), (centre + radius).reshape(shape))
