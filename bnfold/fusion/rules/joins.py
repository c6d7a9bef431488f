"""Pass-through operators that join several inputs into one result: Concat, sums, and products with a constant."""

from typing import Literal

import numpy as np

from bnfold.fusion.rewriting.affine import Affine, Transforms
from bnfold.fusion.rewriting.chain_values import constant_operand, operand_values
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules.axes import wrong_length
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node

# Which term of a sum takes the shift, unless a constant does.
ShiftOperand = Literal["first", "last", "even"]


def concat_backward(view: View, node: Node, affine: Affine, _: ShiftOperand) -> Transforms:
    axis = node.attribute("axis", 1) % affine.rank
    if affine.shape[axis] == 1:
        return [affine] * len(node.inputs)
    sizes = [view.dim(node, name, axis) for name in node.inputs]
    if sum(sizes) != affine.shape[axis]:
        raise wrong_length(node)
    return [*affine.split(axis, sizes)]


def concat_forward(view: View, node: Node, pending: Transforms) -> Affine:
    first = next(transform for transform in pending if transform)
    axis = node.attribute("axis", 1) % first.rank
    parts = [transform or first.identity() for transform in pending]
    if all(part.shape[axis] == 1 and part.same_as(first) for part in parts):
        return first
    if any(set(part.varying_axes) - {axis} for part in parts):
        raise CannotFold("axis", f"{node} joins it to other tensors along another axis than the channels", node)
    return Affine.joined(parts, axis, [view.dim(node, name, axis) for name in node.inputs])


def sum_backward(view: View, node: Node, affine: Affine, shift_operand: ShiftOperand) -> Transforms:
    """Every term takes the scale, and one of them the shift."""
    count, constant = len(node.inputs), constant_operand(view, node)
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
    position = constant_operand(view, node)
    if position is None:
        return _common_scale(node, pending)
    affine, constant = next(transform for transform in pending if transform), operand_values(view, node, position)
    _require_per_channel(node, affine, constant.shape)
    if node.op == "Sub":
        affine, constant = (affine, -constant) if position else (affine.with_shift_times(-1), constant)
    mean, std, gamma, beta = affine.terms
    return Affine.of(mean, mean=mean + constant, std=std, gamma=gamma, beta=beta + constant)


def product_backward(view: View, node: Node, affine: Affine, _: ShiftOperand) -> Transforms:
    position, factor = _factor(view, node)
    parts: Transforms = [None, None]
    if affine.shifts:
        _require_per_channel(node, affine, factor.shape)
        parts[1 - position] = affine.with_shift_times(1 / factor)
    else:
        # A scalar stays as it is, since runtimes recognise patterns by it.
        constant_takes_it = node.op == "Mul" and factor.size > 1 and affine.fits(factor.shape)
        parts[position if constant_takes_it else 1 - position] = affine
    return parts


def product_forward(view: View, node: Node, pending: Transforms) -> Affine:
    affine, (_, factor) = next(transform for transform in pending if transform), _factor(view, node)
    _require_per_channel(node, affine, factor.shape)
    if not factor.all():
        raise CannotFold("ill-conditioned", f"{node} multiplies a channel by zero", node)
    return Affine(affine.terms * factor)


def _common_scale(node: Node, pending: Transforms) -> Affine:
    """A transform passes a sum forward only if every operand has the same scale."""
    first, *others = parts = [transform for transform in pending if transform]
    same_scale = all(np.array_equal(first.std, part.std) and np.array_equal(first.gamma, part.gamma) for part in others)
    if len(parts) < len(node.inputs) or not same_scale:
        raise CannotFold("no-layer", f"{node} combines it with another tensor", node)
    sign = -1 if node.op == "Sub" else 1
    mean, beta = first.mean + sign * sum(part.mean for part in others), first.beta + sign * sum(p.beta for p in others)
    return Affine.of(first.mean, mean=mean, std=first.std, gamma=first.gamma, beta=beta)


def _factor(view: View, node: Node) -> tuple[int, Array]:
    position = constant_operand(view, node)
    if position is None or (node.op == "Div" and position == 0):
        raise CannotFold("nonlinear", f"{node} is not a product with a constant", node)
    constant = operand_values(view, node, position)
    return position, constant if node.op == "Mul" else 1 / constant


def _require_per_channel(node: Node, affine: Affine, shape: tuple[int, ...]) -> None:
    if len(shape) != affine.rank or any(size not in (1, own) for size, own in zip(shape, affine.shape, strict=True)):
        raise CannotFold("axis", f"the constant of {node} varies along another axis than the channels", node)


def _for_operand(view: View, node: Node, name: str, affine: Affine) -> Affine:
    rank = view.rank(node, name)
    if any(axis < affine.rank - rank for axis in affine.varying_axes):
        raise CannotFold("axis", f"{node} broadcasts `{name}` over the channels", node)
    return affine.with_rank(rank)
