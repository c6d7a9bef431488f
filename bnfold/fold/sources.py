"""Nodes that are an affine map: BatchNormalization, and arithmetic with a constant."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bnfold.errors import InputError
from bnfold.fold.affine import Affine
from bnfold.fold.refusal import Refusal
from bnfold.fold.view import View, unknown_shape
from bnfold.kernels._arguments import deviation
from bnfold.model.dtypes import FLOATS, Array
from bnfold.model.graph import Graph, Node

BATCH_NORM = "BatchNormalization"
ARITHMETIC = ("Add", "Sub", "Mul", "Div")
FIRST_OPSET = 7


@dataclass(frozen=True)
class Source:
    """Nodes in a row that together are one map."""

    nodes: list[Node]
    # Which input of the first node is the data.
    position: int
    affine: Affine
    # Plain arithmetic goes to a layer only by the direct road: on other roads it is part of some larger pattern.
    is_plain: bool = False

    @property
    def graph(self) -> Graph:
        return self.nodes[0].graph

    @property
    def data(self) -> str:
        return self.nodes[0].inputs[self.position]

    @property
    def result(self) -> str:
        return self.nodes[-1].output


def epsilon_of(node: Node) -> float:
    return float(node.attribute("epsilon", np.float32(1e-5)))


def stored_map(view: View, node: Node) -> Affine:
    """A BatchNormalization's map, in the shape of its parameters."""
    # A survivor is tried several times a round. Changed parameters have fresh names, so the key can't go stale.
    names, known = tuple(node.inputs[1:]), view.stored_maps.get(node)
    if known is None or known[0] != names:
        known = view.stored_maps[node] = names, _read_map(view, node)
    return known[1]


def _read_map(view: View, node: Node) -> Affine:
    if view.index.opset < FIRST_OPSET:
        raise Refusal("old-opset", f"opset {view.index.opset} is too old; convert the model to {FIRST_OPSET} or later")
    if node.attribute("training_mode") or any(node.outputs[1:]):
        raise Refusal("training", f"{node} is in training mode, and normalizes with each batch's own statistics")
    if len(node.inputs) != 5 or not all(node.inputs) or not node.output:
        raise InputError(f"{node} lacks an input or its output; the model is damaged, so export it again")
    parameters = [view.constant(node, position) for position in range(1, 5)]
    shapes = [each.shape for each in parameters]
    data = view.shapes.quick(node.graph, node.inputs[0]).shape
    channels = data[1] if data and len(data) > 1 else None
    per_channel = node.attribute("spatial", 1)
    if len(set(shapes)) > 1 or not shapes[0] or channels not in (None, shapes[0][0]) or (per_channel and shapes[0][1:]):
        raise InputError(
            f"{node} has parameters of shapes {', '.join(str(list(shape)) for shape in shapes)} for "
            f"{channels or 'its'} channels; the model is damaged, so export it again"
        )
    if any(each.elem_type not in FLOATS for each in parameters) or not parameters[0].size:
        raise Refusal("invalid-parameters", f"the parameters of {node} hold no floating-point values")
    terms = np.array([parameters[position].wide() for position in (2, 3, 0, 1)])
    if not np.isfinite(terms).all():
        raise Refusal("invalid-parameters", f"a parameter of {node} is NaN or infinite")
    if terms[1].min() < 0:
        raise Refusal("invalid-parameters", f"a variance of {node} is negative")
    epsilon = epsilon_of(node)
    if not epsilon >= 0 or not (epsilon or terms[1].all()):
        raise Refusal("invalid-parameters", f"the epsilon of {node}, {epsilon:g}, leaves no deviation to divide by")
    terms[1] = deviation(terms[1], epsilon)
    return Affine(terms)


def from_channel_axis(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The shape in which parameters that start at axis 1 broadcast against a tensor."""
    return shape if rank == 1 else (1, *shape, *[1] * (rank - 1 - len(shape)))


def batch_norm(view: View, node: Node) -> Source:
    affine = stored_map(view, node)
    known = view.shapes.quick(node.graph, node.output).shape
    rank = len(known) if known else view.shapes.rank(node.graph, node.inputs[0])
    if not rank or rank < affine.rank + (rank > 1):
        producer = node.graph.producers.get(node.inputs[0])
        if producer and "::" in producer.op:
            raise Refusal("no-layer", f"{producer} is not a standard operator, and the shape of its result is unknown")
        raise unknown_shape(node.inputs[0])
    return Source([node], 0, affine.reshaped(from_channel_axis(affine.shape, rank)))


def constant_operand(view: View, node: Node) -> int | None:
    """The position of a binary node's one constant input."""
    if len(node.inputs) != 2:
        return None
    left, right = view.is_constant(node, 0), view.is_constant(node, 1)
    return None if left == right else int(right)


def operand_values(view: View, node: Node, position: int) -> Array:
    """A constant operand that is small enough to be per channel, with the rank of the node's other input."""
    tensor = view.parameter(node, position)
    rank = view.rank(node, node.inputs[1 - position])
    if len(tensor.shape) > rank or tensor.size > 1 << 20:
        raise Refusal("axis", f"the constant of {node} is not per channel")
    values = tensor.wide().reshape((1,) * (rank - len(tensor.shape)) + tensor.shape)
    if not np.isfinite(values).all():
        raise Refusal("invalid-parameters", f"the constant of {node} is NaN or infinite")
    return values


def arithmetic(view: View, node: Node) -> Source:
    position = constant_operand(view, node)
    if position is None or (node.op == "Div" and position == 0):
        raise Refusal("nonlinear", f"{node} is not affine")
    constant = operand_values(view, node, position)
    if node.op == "Mul":
        affine = Affine.of(constant, gamma=constant)
    elif node.op == "Div":
        affine = Affine.of(constant, std=constant)
    elif node.op == "Add":
        affine = Affine.of(constant, beta=constant)
    else:
        affine = Affine.of(constant, mean=constant) if position else Affine.of(constant, gamma=-1, beta=constant)
    return Source([node], 1 - position, affine, is_plain=True)


SOURCES: dict[str, Callable[[View, Node], Source]] = {BATCH_NORM: batch_norm, **dict.fromkeys(ARITHMETIC, arithmetic)}
