"""Pass-through rules for operators that combine several inputs: Concat, sums, and products with a constant."""

from typing import Literal

import numpy as np

from bnfold.fusion.rewriting.affine import Affine, Transforms
from bnfold.fusion.rewriting.chain_values import constant_operand, operand_values
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules.axes import wrong_length
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node

# Which operand of a sum gets the shift, when none is a constant. "even" shares it equally.
ShiftOperand = Literal["first", "last", "even"]


def concat_backward(view: View, node: Node, affine: Affine, _: ShiftOperand) -> Transforms:
    """Split a transform among a Concat's inputs."""
    axis = node.attribute("axis", 1) % affine.rank
    if affine.shape[axis] == 1:
        return [affine] * len(node.inputs)
    sizes = [view.dim(node, name, axis) for name in node.inputs]
    if sum(sizes) != affine.shape[axis]:
        raise wrong_length(node)
    return [*affine.split(axis, sizes)]


def concat_forward(view: View, node: Node, pending: Transforms) -> Affine:
    """Join the transforms of a Concat's inputs, using the identity for an input that has none."""
    first = next(transform for transform in pending if transform)
    axis = node.attribute("axis", 1) % first.rank
    parts = [transform or first.identity() for transform in pending]
    if all(part.shape[axis] == 1 and part.same_as(first) for part in parts):
        return first
    if any(set(part.varying_axes) - {axis} for part in parts):
        raise CannotFold("axis", f"{node} joins it to other tensors along an axis other than the channels", node)
    return Affine.joined(parts, axis, [view.dim(node, name, axis) for name in node.inputs])


def sum_backward(view: View, node: Node, affine: Affine, shift_operand: ShiftOperand) -> Transforms:
    """Move a transform to the operands of a sum: all of them get the scale, and `shift_operand` gets the shift."""
    count = len(node.inputs)
    constant = constant_operand(view, node)
    shifted = constant if constant is not None else {"first": 0, "last": count - 1, "even": None}[shift_operand]
    parts: Transforms = []
    for position, name in enumerate(node.inputs):
        share = 1 / count if shifted is None else float(position == shifted)
        part = affine.with_shift_times(-share if node.op == "Sub" and position else share)
        if position != constant and (affine.is_identity or not part.is_identity):
            part = _for_operand(view, node, name, part)
        parts.append(part)
    return parts


def sum_forward(view: View, node: Node, pending: Transforms) -> Affine:
    """Move transforms from the operands of an Add, Sub or Sum to its result."""
    position = constant_operand(view, node)
    if position is None:
        return _common_scale(node, pending)
    affine = next(transform for transform in pending if transform)
    constant = operand_values(view, node, position)
    _require_per_channel(node, affine, constant.shape)
    if node.op == "Sub":
        affine, constant = (affine, -constant) if position else (affine.with_shift_times(-1), constant)
    mean, std, gamma, beta = affine.terms
    return Affine.of(mean, mean=mean + constant, std=std, gamma=gamma, beta=beta + constant)


def product_backward(view: View, node: Node, affine: Affine, _: ShiftOperand) -> Transforms:
    """Move a transform from the result of a product with a constant to its data, or into the constant."""
    position, factor = _factor(view, node)
    parts: Transforms = [None, None]
    if affine.shifts:
        _require_per_channel(node, affine, factor.shape)
        parts[1 - position] = affine.with_shift_times(1 / factor)
    else:
        # A scalar constant is left alone, since runtimes recognize the patterns that they fuse by it.
        constant_takes_it = node.op == "Mul" and factor.size > 1 and affine.fits(factor.shape)
        parts[position if constant_takes_it else 1 - position] = affine
    return parts


def product_forward(view: View, node: Node, pending: Transforms) -> Affine:
    """Move a transform from the data of a product with a constant to its result."""
    affine = next(transform for transform in pending if transform)
    _, factor = _factor(view, node)
    _require_per_channel(node, affine, factor.shape)
    if not factor.all():
        raise CannotFold("ill-conditioned", f"{node} multiplies a channel by zero", node)
    return Affine(affine.terms * factor)


def _common_scale(node: Node, pending: Transforms) -> Affine:
    """Combine the transforms on a sum's operands into one on its result. Refuses unless all have the same scale."""
    first, *others = parts = [transform for transform in pending if transform]
    same_scale = all(np.array_equal(first.std, part.std) and np.array_equal(first.gamma, part.gamma) for part in others)
    if len(parts) < len(node.inputs) or not same_scale:
        raise CannotFold("no-layer", f"{node} combines it with another tensor", node)
    sign = -1 if node.op == "Sub" else 1
    mean = first.mean + sign * sum(part.mean for part in others)
    beta = first.beta + sign * sum(part.beta for part in others)
    return Affine.of(first.mean, mean=mean, std=first.std, gamma=first.gamma, beta=beta)


def _factor(view: View, node: Node) -> tuple[int, Array]:
    """The position of a Mul's or Div's constant, and the factor that the node multiplies its data by."""
    position = constant_operand(view, node)
    if position is None or (node.op == "Div" and position == 0):
        raise CannotFold("nonlinear", f"{node} is not a product with a constant", node)
    constant = operand_values(view, node, position)
    return position, constant if node.op == "Mul" else 1 / constant


def _require_per_channel(node: Node, affine: Affine, shape: tuple[int, ...]) -> None:
    sizes = zip(shape, affine.shape, strict=False)
    if len(shape) != affine.rank or any(size not in (1, channels) for size, channels in sizes):
        raise CannotFold("axis", f"the constant of {node} varies along an axis other than the channels", node)


def _for_operand(view: View, node: Node, name: str, affine: Affine) -> Affine:
    """Reshape the transform to the rank of the operand `name`. Refuses if that is broadcast over the channels."""
    rank = view.rank(node, name)
    if any(axis < affine.rank - rank for axis in affine.varying_axes):
        raise CannotFold("axis", f"{node} broadcasts `{name}` over the channels", node)
    return affine.with_rank(rank)
