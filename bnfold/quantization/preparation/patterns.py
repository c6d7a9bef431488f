"""Helpers for passes that match a few nodes and replace them with an equivalent form."""

from collections.abc import Callable, Sequence
from math import isclose

import numpy as np

from bnfold.fusion.rewriting.plan import Fold, FoldPlan, Rewrite
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.operators import SCALING
from bnfold.graph.dtypes import FLOAT, Array
from bnfold.graph.index import Node
from bnfold.graph.proto import NodeProto
from bnfold.graph.tensors import InMemory, Tensor


def scaled_by_number(view: View, node: Node) -> tuple[str, float] | None:
    """The tensor that a Mul or a Div multiplies by a number, and that number."""
    found = with_scalar(view, node) if node.op in SCALING else None
    if found and node.op == "Div":
        return (found[0], 1 / found[1]) if found[0] == node.input(0) and found[1] else None
    return found


def equals(stored: float, exact: float) -> bool:
    """Whether a stored number equals an exact one, to float32 precision."""
    return isclose(stored, exact, rel_tol=np.finfo(np.float32).eps)


def with_scalar(view: View, node: Node) -> tuple[str, float] | None:
    """The tensor and the number, if those are a node's two inputs in either order."""
    if len(node.inputs) != 2:
        return None
    for data, other in (node.inputs, node.inputs[::-1]):
        if (value := scalar(view, node, other, data)) is not None:
            return data, value
    return None


def scalar(view: View, node: Node, name: str, data: str) -> float | None:
    """The value of a one-element float32 constant, or None. It must not raise the rank of `data` by broadcasting."""
    tensor = view.constants.get(node.graph, name)
    if not isinstance(tensor, Tensor) or tensor.size != 1 or tensor.elem_type != FLOAT:
        return None
    if tensor.shape and len(tensor.shape) > len(view.shapes.any_shape(node.graph, data) or ()):
        return None
    return float(tensor.array().item())


def sole_producer(node: Node, name: str) -> Node | None:
    """The producer of a tensor that only one node reads."""
    return node.graph.producers.get(name) if node.graph.sole_consumer(name) else None


def store(node: Node, values: Array, suffix: str) -> str:
    """Adds a float32 constant to the graph that contains `node`, and returns its name."""
    return node.graph.add_constant(InMemory(values, FLOAT), node.output, suffix)


def replace_node(node: Node, op_type: str, inputs: Sequence[str]) -> None:
    node.graph.remove(node)
    node.graph.insert_after(node, NodeProto(op_type=op_type, name=node.proto.name, input=inputs, output=[node.output]))


def rewiring(view: View, rewire: Callable[[], None]) -> Rewrite:
    """Wrap a function that edits the graph as a `Rewrite`, with no folded normalizations to report."""

    def with_nothing_folded() -> list[Fold]:
        rewire()
        return []

    return Rewrite(FoldPlan(view), with_nothing_folded)
