"""Bounds on each channel of a tensor that hold for every input of the model, by interval arithmetic.

Equalization counts on them to cross a Clip. Verification must then keep its made-up values within them too.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bnfold.analysis.constants import Constants
from bnfold.model.dtypes import FLOATS, Array
from bnfold.model.graph import Graph, Node
from bnfold.model.tensors import Tensor


class Bounds(NamedTuple):
    """Both have one shape, which broadcasts against the tensor."""

    low: Array
    high: Array


_UNBOUNDED = Bounds(np.array(-np.inf), np.array(np.inf))


class _UnknownError(Exception):
    pass


@np.errstate(all="ignore")
def channel_bounds(graph: Graph, constants: Constants) -> dict[str, Bounds]:
    """For the tensors of which something is known. Weights are read only behind a Clip."""
    found: dict[str, Bounds] = {}
    for node in sorted(node for node in graph.nodes if not node.removed):
        with suppress(_UnknownError, ValueError, IndexError):  # the last two from shapes that don't fit together
            low, high = np.broadcast_arrays(*_bounds_of(node, found, constants))
            if not (np.isnan(low).any() or np.isnan(high).any()):
                found[node.output] = Bounds(low, high)
    return found


def _bounds_of(node: Node, found: dict[str, Bounds], constants: Constants) -> Bounds:
    def stored(position: int, default: float | None = None) -> Array:
        tensor = constants.get(node.graph, node.input(position)) if node.input(position) else None
        if isinstance(tensor, Tensor):
            return tensor.wide()
        if tensor is None and default is not None:
            return np.array(default)
        raise _UnknownError

    def operand(position: int) -> Bounds:
        tensor = constants.get(node.graph, node.input(position))
        if isinstance(tensor, Tensor) and tensor.elem_type in FLOATS and tensor.size == max(tensor.shape, default=1):
            return Bounds(tensor.wide(), tensor.wide())
        return found.get(node.input(position), _UNBOUNDED)

    data = found.get(node.input(0), _UNBOUNDED)
    if node.op == "Relu":
        return _clipped(data, 0, np.inf)
    if node.op == "Clip":
        return _clipped(data, stored(1, node.attribute("min", -np.inf)), stored(2, node.attribute("max", np.inf)))
    if node.op == "Conv" and np.isfinite(data).all():
        return _convolved(node, data, stored(1), stored(2, 0))
    if node.op in ("Add", "Min") and len(node.inputs) == 2 and not found.keys().isdisjoint(node.inputs):
        function = np.add if node.op == "Add" else np.minimum
        return Bounds(*map(function, operand(0), operand(1)))
    if data is _UNBOUNDED:
        raise _UnknownError
    if node.op in ("Identity", "MaxPool") and not any(node.attribute("pads", ())):
        return _along_channels(data) if node.op == "MaxPool" else data
    if node.op == "Transpose" and (order := node.attribute("perm")):
        return Bounds(*(each.reshape((1,) * (len(order) - each.ndim) + each.shape).transpose(order) for each in data))
    if node.op == "Pad" and not node.input(3):
        amounts = np.reshape(stored(1) if node.input(1) else node.attribute("pads"), (2, -1))
        value = stored(2, node.attribute("value", 0))
        if not any(size > 1 and pads.any() for size, pads in zip(data.low.shape[::-1], amounts.T[::-1], strict=False)):
            return Bounds(np.minimum(data.low, value), np.maximum(data.high, value))
    raise _UnknownError


def _clipped(data: Bounds, floor: Array | float, ceiling: Array | float) -> Bounds:
    return Bounds(*(np.minimum(np.maximum(each, floor), ceiling) for each in data))


def _along_channels(data: Bounds) -> Bounds:
    if data.low.size > 1 and (data.low.ndim < 3 or data.low.size != data.low.shape[1]):
        raise _UnknownError
    return data


def _convolved(node: Node, data: Bounds, weights: Array, bias: Array) -> Bounds:
    """centre = bias + W @ centre,  radius = |W| @ radius. Padding adds zeros to the input's values."""
    if data.low.size > 1 and (data.low.ndim != weights.ndim or data.low.size != data.low.shape[1]):
        raise _UnknownError
    groups = node.attribute("group", 1)
    low, high = (np.broadcast_to(each.ravel(), groups * weights.shape[1]).astype(np.float64) for each in data)
    if any(node.attribute("pads", ())) or node.attribute("auto_pad", "NOTSET").startswith("SAME"):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    centre = np.einsum("goik,gi->go", grouped, (high + low).reshape(groups, -1) / 2).ravel() + bias
    radius = np.einsum("goik,gi->go", np.abs(grouped), (high - low).reshape(groups, -1) / 2).ravel()
    shape = (1, -1, *[1] * (weights.ndim - 2))
    return Bounds((centre - radius).reshape(shape), (centre + radius).reshape(shape))
