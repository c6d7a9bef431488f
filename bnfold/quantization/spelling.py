"""Gives activations their standard operators, since a quantizer rounds every step of any other spelling."""

from math import inf, isclose

import numpy as np

from bnfold.analysis.constants import Constants
from bnfold.analysis.operators import SCALING
from bnfold.analysis.ranges import clip_bounds
from bnfold.model.dtypes import FLOAT
from bnfold.model.graph import Graph, Index, Node
from bnfold.model.proto import NodeProto, set_attribute
from bnfold.model.stored import Model
from bnfold.model.tensors import InMemory, Tensor

# From this opset on, Clip takes its bounds as inputs.
OPSET = 11


def respell_activations(model: Model) -> int:
    """Change the model in place. Returns how many activations were respelled."""
    index = Index(model, freeze_initializers=True)
    index.inline_every_call()
    graph, count = index.root, 0
    speller = _Speller(graph, Constants(index))
    # From the end, so that a pattern is met at its last node.
    for node in sorted(graph.nodes, reverse=True):
        if not node.removed and (speller.as_hard_swish(node) or speller.as_clip(node)):
            graph.sweep()
            count += 1
    index.commit()
    return count


class _Speller:
    def __init__(self, graph: Graph, constants: Constants) -> None:
        self._graph, self._constants = graph, constants

    def as_clip(self, node: Node) -> bool:
        """Max(x, 0) is a Relu, and Min(Max(x, a), b) is a Clip."""
        if node.op in ("Clip", "Relu") or not (found := self._clamp(node)):
            return False
        data, low, high = found
        if (low, high) == (0, inf):
            self._replace(node, "Relu", [data])
        else:
            self._replace(node, "Clip", [data, self._bound(node, low, "min"), self._bound(node, high, "max")])
        return True

    def as_hard_swish(self, node: Node) -> bool:
        """x * Clip(x + 3, 0, 6) / 6 is x * HardSigmoid(x), wherever the division stands."""
        product = self._sixth_of(node) or node
        for data, gate in (product.inputs, product.inputs[::-1]) if product.op == "Mul" else ():
            clip = self._inner(gate)
            if clip and product is node:
                clip = self._sixth_of(clip)
            clamp = self._clamp(clip) if clip else None
            shift = self._inner(clamp[0]) if clamp and clamp[1:] == (0, 6) else None
            if shift and shift.op == "Add" and self._with_scalar(shift) == (data, 3):
                name = self._graph.index.derived(node.output, "gate")
                sigmoid = NodeProto(op_type="HardSigmoid", name=shift.proto.name, input=[data], output=[name])
                set_attribute(sigmoid, "alpha", 1 / 6)
                self._graph.insert_after(shift, sigmoid)
                self._replace(node, "Mul", [data, name])
                return True
        return False

    def _clamp(self, node: Node) -> tuple[str, float, float] | None:
        """The input and the bounds of a node that limits its input, together with such a node in front of it."""
        if not (outer := self._one_clamp(node)):
            return None
        before = self._inner(outer[0])
        if inner := before and self._one_clamp(before):
            low, high = max(inner[1], outer[1]), min(inner[2], outer[2])
            if low <= high:
                return inner[0], low, high
        return outer

    def _one_clamp(self, node: Node) -> tuple[str, float, float] | None:
        if node.op == "Relu":
            return node.input(0), 0, inf
        if node.op == "Clip" and (bounds := clip_bounds(self._constants, node)):
            return node.input(0), *bounds
        if node.op in ("Max", "Min") and (found := self._with_scalar(node)):
            return (*found, inf) if node.op == "Max" else (found[0], -inf, found[1])
        test = self._inner(node.input(0)) if node.op == "Where" else None
        if test and test.op in ("Greater", "GreaterOrEqual") and test.input(0) == node.input(1):
            low = self._scalar(test.input(1), node.input(1))
            if low is not None and low == self._scalar(node.input(2), node.input(1)):
                return node.input(1), low, inf
        return None

    def _sixth_of(self, node: Node) -> Node | None:
        found = self._with_scalar(node) if node.op in SCALING else None
        if found and (node.op == "Mul" or found[0] == node.input(0)):
            return self._inner(found[0]) if isclose(found[1], 6 if node.op == "Div" else 1 / 6, rel_tol=1e-7) else None
        return None

    def _with_scalar(self, node: Node) -> tuple[str, float] | None:
        for data, other in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
            if (value := self._scalar(other, data)) is not None:
                return data, value
        return None

    def _scalar(self, name: str, data: str) -> float | None:
        """A float32 number that adds no axis to `data`."""
        tensor = self._constants.get(self._graph, name)
        if not isinstance(tensor, Tensor) or tensor.size != 1 or tensor.elem_type != FLOAT:
            return None
        if tensor.shape and len(tensor.shape) > len(self._constants.shapes.any_shape(self._graph, data) or ()):
            return None
        return float(tensor.array().item())

    def _inner(self, name: str) -> Node | None:
        """The producer of a tensor that only one node reads."""
        return self._graph.producers.get(name) if self._graph.sole_consumer(name) else None

    def _bound(self, node: Node, value: float, word: str) -> str:
        tensor = InMemory(np.array(value, np.float32), FLOAT)
        return self._graph.add_constant(tensor, node.output, word) if abs(value) < inf else ""

    def _replace(self, node: Node, op_type: str, inputs: list[str]) -> None:
        proto = NodeProto(op_type=op_type, name=node.proto.name, input=inputs, output=[node.output])
        self._graph.remove(node)
        self._graph.insert_after(node, proto)
