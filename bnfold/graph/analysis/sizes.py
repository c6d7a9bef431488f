"""Evaluates the integer tensors that a graph computes from shapes, where they depend on no dynamic dimension."""

import numpy as np

from bnfold.graph.analysis.constants import Constants, evaluate
from bnfold.graph.analysis.operators import RESHAPING
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Graph
from bnfold.graph.tensors import Tensor

# The values of these come from the first input, or from all inputs of a Concat.
_MOVING = RESHAPING | {"Concat", "Gather", "Slice"}
_ELEMENTWISE = ("Add", "Cast", "Div", "Max", "Min", "Mul", "Neg", "Sub")
_MAX_DEPTH, _MAX_VALUES = 24, 1 << 12

# A partly known tensor: its values, and a mask of those that are known. An unknown value is held as 1, which is safe in
# any arithmetic.
_Partly = tuple[Array, Array]


def known_sizes(constants: Constants, graph: Graph, name: str) -> Array | None:
    """The values of an integer tensor that is computed from shapes and constants, or None if any is unknown."""
    memory: dict[str, _Partly | None] = {}

    def partly(name: str, depth: int) -> _Partly | None:
        if name not in memory:
            memory[name] = computed(name, depth)
        return memory[name]

    def computed(name: str, depth: int) -> _Partly | None:
        if isinstance(constant := constants.get(graph, name), Tensor):
            return constant.array(), np.ones(constant.shape, bool)
        node = graph.scope(name).producers.get(name)
        if node and node.op == "Shape" and (shape := constants.shapes.shape(node.graph, node.input(0))) is not None:
            dims = shape[node.attribute("start", 0) : node.attribute("end")]
            numbers = np.array([size if isinstance(size, int) else 1 for size in dims], np.int64)
            return numbers, np.array([isinstance(size, int) for size in dims], bool)
        if node is None or node.op not in (*_MOVING, *_ELEMENTWISE) or depth == _MAX_DEPTH or not all(node.inputs):
            return None
        inputs = [found for read in node.inputs if (found := partly(read, depth + 1))]
        if len(inputs) < len(node.inputs) or sum(values.size for values, _ in inputs) > _MAX_VALUES:
            return None
        values, known = zip(*inputs, strict=True)
        if node.op in _ELEMENTWISE:
            return evaluate(node, values), np.logical_and.reduce(np.broadcast_arrays(*known))
        if node.op != "Concat" and not all(mask.all() for mask in known[1:]):
            return None
        return evaluate(node, values), evaluate(node, known if node.op == "Concat" else (known[0], *values[1:]))

    try:
        found = partly(name, 0)
    except (ValueError, TypeError, IndexError, KeyError):  # a malformed node: the runtime will say so
        return None
    return found[0] if found and found[1].all() and found[0].dtype.kind == "i" else None
