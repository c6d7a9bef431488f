"""Reads the affine transform that a chain of nodes computes."""

from collections.abc import Iterable, Iterator

import numpy as np

from bnfold.errors import InputError
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chains import Chain
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View, unknown_shape
from bnfold.graph.analysis.operators import BATCH_NORM, SCALER
from bnfold.graph.dtypes import FLOAT, FLOATS, Array, type_name
from bnfold.graph.index import Node
from bnfold.kernels._arguments import deviation

# An arithmetic operator and its constant, which has the data's rank. "Rsub" stands for `constant - data`.
_Step = tuple[str, Array]
# A smaller factor is a disabled channel, not the inverse of a standard deviation.
_SMALLEST_INVERTED = 1e-12


def transform_of(view: View, chain: Chain) -> Affine:
    """The affine transform that a chain computes. Raises CannotFold if its constants are not usable."""
    view.require_known_opsets()
    *earlier, last = chain.nodes
    if last.op == SCALER:
        return _composed(_scaler_steps(view, last))
    if last.op != BATCH_NORM:
        return _composed(_arithmetic_steps(view, chain.nodes, chain.data))
    norm = batch_norm_transform(view, last)
    return _composed(_arithmetic_steps(view, earlier, chain.data)).then(norm) if earlier else norm


def epsilon_of(node: Node) -> float:
    return float(node.attribute("epsilon", np.float32(1e-5)))


def stored_transform(view: View, node: Node) -> Affine:
    """A BatchNormalization's transform, in the shape of its parameters."""
    # Cached, since a node that stays is tried several times in each round. Edited parameters get new names, so the
    # input names show whether an entry is still valid.
    names = tuple(node.inputs[1:])
    known = view.stored_transforms.get(node)
    if known is None or known[0] != names:
        known = view.stored_transforms[node] = names, _read_transform(view, node)
    return known[1]


def _read_transform(view: View, node: Node) -> Affine:
    """Read and validate a BatchNormalization's parameters."""
    view.require_known_opsets()
    if node.attribute("training_mode") or any(node.outputs[1:]):
        raise CannotFold(
            "training", f"{node} is in training mode, and normalizes with each batch's own statistics", node
        )
    if len(node.inputs) != 5 or not all(node.inputs) or not node.output:
        raise InputError(f"{node} lacks an input or its output; the model is damaged, so export it again")
    parameters = [view.constant(node, position) for position in range(1, 5)]
    shapes = [parameter.shape for parameter in parameters]
    data = view.shapes.quick(node.graph, node.inputs[0]).shape
    channels = data[1] if data and len(data) > 1 else None
    per_channel = node.attribute("spatial", 1)
    have_one_shape = len(set(shapes)) == 1 and len(shapes[0]) > 0
    if not have_one_shape or channels not in (None, shapes[0][0]) or (per_channel and len(shapes[0]) > 1):
        raise InputError(
            f"{node} has parameters of shapes {', '.join(str(list(shape)) for shape in shapes)} for "
            f"{channels or 'its'} channels; the model is damaged, so export it again"
        )
    if any(parameter.elem_type not in FLOATS for parameter in parameters) or not parameters[0].size:
        raise CannotFold("invalid-parameters", f"the parameters of {node} hold no floating-point values", node)
    terms = np.array([parameters[position].wide() for position in (2, 3, 0, 1)])  # mean, variance, scale, bias
    if not np.isfinite(terms).all():
        raise CannotFold("invalid-parameters", f"a parameter of {node} is NaN or infinite", node)
    if terms[1].min() < 0:
        raise CannotFold("invalid-parameters", f"a variance of {node} is negative", node)
    epsilon = epsilon_of(node)
    if not epsilon >= 0 or not (epsilon or terms[1].all()):
        raise CannotFold(
            "invalid-parameters", f"the variance of {node} plus its epsilon, {epsilon:g}, is not positive", node
        )
    terms[1] = deviation(terms[1], epsilon)
    return Affine(terms)


def from_channel_axis(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The shape that lines up per-channel parameters with axis 1 of a tensor of this rank, such as [1, C, 1, 1]."""
    return shape if rank == 1 else (1, *shape, *[1] * (rank - 1 - len(shape)))


def batch_norm_transform(view: View, node: Node) -> Affine:
    """A BatchNormalization's transform, shaped to broadcast against its input."""
    affine = stored_transform(view, node)
    known = view.shapes.quick(node.graph, node.output).shape
    rank = len(known) if known else view.shapes.rank(node.graph, node.inputs[0])
    if not rank or rank < affine.rank + (rank > 1):
        producer = node.graph.producers.get(node.inputs[0])
        if producer and "::" in producer.op:
            raise CannotFold(
                "no-layer", f"{producer} is not a standard operator, and the shape of its result is unknown", producer
            )
        raise unknown_shape(node.inputs[0])
    return affine.reshaped(from_channel_axis(affine.shape, rank))


def constant_operand(view: View, node: Node) -> int | None:
    """The position of a binary node's constant input, or None unless exactly one input is constant."""
    if len(node.inputs) != 2:
        return None
    left, right = view.is_constant(node, 0), view.is_constant(node, 1)
    return None if left == right else int(right)


def operand_values(view: View, node: Node, position: int) -> Array:
    """The values of a binary node's constant operand, reshaped to the rank of its other input."""
    tensor = view.parameter(node, position)
    rank = view.rank(node, node.inputs[1 - position])
    if len(tensor.shape) > rank or tensor.size > 1 << 20:
        raise CannotFold("axis", f"the constant of {node} is not per channel", node)
    values = tensor.wide().reshape((1,) * (rank - len(tensor.shape)) + tensor.shape)
    if not np.isfinite(values).all():
        raise CannotFold("invalid-parameters", f"the constant of {node} is NaN or infinite", node)
    return values


def _arithmetic_steps(view: View, nodes: list[Node], data: str) -> Iterator[_Step]:
    for node in nodes:
        position = 1 - node.inputs.index(data)
        yield "Rsub" if node.op == "Sub" and position == 0 else node.op, operand_values(view, node, position)
        data = node.output


def _scaler_steps(view: View, node: Node) -> list[_Step]:
    """The Sub and the Mul that an ai.onnx.ml Scaler stands for."""
    elem_type = view.shapes.elem_type(node.graph, node.input(0))
    rank = view.rank(node, node.input(0))
    if elem_type != FLOAT:
        raise CannotFold("nonlinear", f"{node} also converts {type_name(elem_type)} to float32", node)
    offset, scale = (np.array(node.attribute(name, []), np.float32) for name in ("offset", "scale"))
    if not 0 < offset.size == scale.size or not np.isfinite([offset, scale]).all():
        raise CannotFold(
            "invalid-parameters", f"the offset and scale of {node} differ in length, or are not finite", node
        )
    if scale.size > 1 and rank not in (1, 2):
        raise CannotFold("axis", f"{node} is defined for a table of features, and its input has rank {rank}", node)
    shape = [*[1] * (rank - 1), -1][:rank]
    return [("Sub", offset.reshape(shape)), ("Mul", scale.reshape(shape))]


def _composed(steps: Iterable[_Step]) -> Affine:
    """Compose a sequence of Add, Sub, Mul and Div steps into (x - mean) / std * gamma + beta.

    A shift before any multiplication becomes `mean`, and the next factor becomes `std`. Keeping these apart from gamma
    and beta lets `numerics` detect a large mean, which the original subtracts accurately but a folded layer would not.
    """
    steps = list(steps)
    operands = [operand for _, operand in steps]
    like = np.zeros(np.broadcast_shapes(*(operand.shape for operand in operands)), np.result_type(*operands))
    mean, std, gamma, beta = Affine.of(like.astype(np.float64)).terms
    for operator, constant in steps:
        only_centred = (gamma == 1).all() and not beta.any()
        if operator in ("Add", "Sub"):
            shift = constant if operator == "Add" else -constant
            if only_centred and not mean.any():
                mean = -shift * std
            else:
                beta = beta + shift
        elif operator == "Rsub":
            gamma, beta = -gamma, constant - beta
        elif operator == "Div":
            std, beta = std * constant, beta / constant
        elif only_centred and mean.any() and (std == 1).all() and np.abs(constant).min() > _SMALLEST_INVERTED:
            std = std / constant
        else:
            gamma, beta = gamma * constant, beta * constant
    return Affine.of(like, mean=mean, std=std, gamma=gamma, beta=beta)
