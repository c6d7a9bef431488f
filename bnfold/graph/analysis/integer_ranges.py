"""Extends the range analysis to integer tensors. It needs shape inference, so it is slower."""

from collections.abc import Mapping
from math import inf

import numpy as np
from numpy.typing import ArrayLike

from bnfold.graph.analysis.constants import Constants
from bnfold.graph.analysis.operators import COMPARISONS, READS_SHAPE_ONLY
from bnfold.graph.analysis.ranges import Bounds, ValueRanges
from bnfold.graph.dtypes import NATIVE
from bnfold.graph.index import Graph, Index, Node
from bnfold.graph.tensors import Tensor

# We assume that no axis is longer than this, so that an index plus a small offset fits in an int32.
_ANY_INDEX = 0, 2**30
_GIVES_BOOLEANS = COMPARISONS | {"And", "IsInf", "IsNaN", "Not", "Or", "Xor"}


class IntegerRanges(ValueRanges):
    """Range analysis that also bounds integer tensors, such as indices and sizes."""

    def __init__(self, index: Index, constants: Constants, inputs: Mapping[str, tuple[int, int]]) -> None:
        """Analyse a model. `inputs` maps an input's name to its lowest and highest value, where those are known."""
        self._inputs = inputs
        super().__init__(index, constants)

    def of(self, graph: Graph, name: str) -> Bounds:
        scope = graph.scope(name)
        tensor = self._constants.get(graph, name)
        node = scope.producers.get(name)
        limits = self._limits(graph, name)
        if limits is None:
            return super().of(graph, name)
        if isinstance(tensor, Tensor) and tensor.size:
            limits = int(tensor.array().min()), int(tensor.array().max())
        elif node and node.op == "TopK" and name != node.output:
            limits = self._positions(node, default_axis=-1)
        elif node:
            low, high = super().of(graph, name)
            # Integers wrap around on overflow, so the bounds hold only if they fit in the type.
            if limits[0] <= low.min() and high.max() <= limits[1]:
                return Bounds(np.trunc(low), np.trunc(high))
        elif scope.owner is None:
            limits = self._inputs.get(name, limits)
        elif scope.owner.op == "Loop" and name == scope.proto.input[0].name:
            trips = self.of(scope.owner.graph, scope.owner.input(0)).high.max()
            limits = 0, int(np.clip(trips - 1, *_ANY_INDEX))
        return Bounds(*(np.array(limit, np.float64) for limit in limits))

    def _of_result(self, node: Node) -> tuple[ArrayLike, ArrayLike]:
        data = self.of(node.graph, node.input(0))
        if node.op in READS_SHAPE_ONLY | {"NonMaxSuppression", "NonZero"}:
            return _ANY_INDEX
        if node.op in _GIVES_BOOLEANS:
            return 0, 1
        match node.op:
            case "ArgMax" | "ArgMin":
                return self._positions(node, default_axis=0)
            case "Cast" if self._limits(node.graph, node.output):
                return data
            case "Floor" | "Ceil" | "Round":
                return np.floor(data.low), np.ceil(data.high)
            case "CumSum" | "ReduceSum" if data.low.min() >= 0:
                return 0, data.high.max() * _ANY_INDEX[1]
            case "Mod" if (divisor := self.of(node.graph, node.input(1))).low.min() > 0:
                largest = divisor.high.max() - bool(self._limits(node.graph, node.output))
                return -largest if node.attribute("fmod") and data.low.min() < 0 else 0, largest
            case "Abs" if np.isfinite(data).all():
                return 0, np.abs(data).max()
            case "Pow" if self._limits(node.graph, node.output):
                return -inf, inf
        return super()._of_result(node)

    def _positions(self, node: Node, default_axis: int) -> tuple[int, int]:
        """The range of the indices that an ArgMax, ArgMin or TopK gives."""
        size = self._constants.shapes.dim(node.graph, node.input(0), node.attribute("axis", default_axis))
        return (0, size - 1) if size else _ANY_INDEX

    def _limits(self, graph: Graph, name: str) -> tuple[int, int] | None:
        """The lowest and highest value of a tensor's integer type, or None if it has another or an unknown type."""
        dtype = NATIVE.get(self._constants.shapes.elem_type(graph, name))
        return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype and dtype.kind in "iu" else None
