"""Operators that let an affine map pass.

Backward, a rule is given the map wanted on a node's output, and says which maps on its inputs bring it about.
Forward, it is given the maps that its inputs now lack, and says which map its output then lacks.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import numpy as np

from bnfold.fold import gates, reshaping
from bnfold.fold.affine import Affine
from bnfold.fold.refusal import Refusal
from bnfold.fold.sources import constant_operand, operand_values
from bnfold.fold.view import View
from bnfold.model.dtypes import FLOATS, Array, type_name
from bnfold.model.graph import Node
from bnfold.model.shapes import MAX_RANK

# Which term of a sum takes the shift.
Split = Literal["first", "last", "even"]
Demands = Iterable[tuple[int, Affine]]
Passage = Callable[[View, Node, Affine, bool], Affine]

SUMS = ("Add", "Sub", "Sum")
RECTIFIERS = ("Relu", "LeakyRelu", "PRelu")

BACKWARD: dict[str, Callable[[View, Node, Affine, Split], Demands]] = {}
FORWARD: dict[str, Callable[[View, Node, dict[int, Affine]], Affine]] = {}


def carrier(*operators: str) -> Callable[[Passage], Passage]:
    """Register a rule for both directions of operators whose data is their first input."""

    def register(rule: Passage) -> Passage:
        def forward(view: View, node: Node, maps: dict[int, Affine]) -> Affine:
            if set(maps) != {0}:
                raise Refusal("no-layer", f"{node} reads it as a parameter")
            return rule(view, node, maps[0], True)

        for operator in operators:
            BACKWARD[operator] = lambda view, node, affine, _: [(0, rule(view, node, affine, False))]
            FORWARD[operator] = forward
        return rule

    return register


def pads(node: Node, kernel: Iterable[int]) -> bool:
    if node.attribute("auto_pad", "NOTSET").startswith("SAME"):
        return any(size > 1 for size in kernel)
    return any(node.attribute("pads", ()))


@carrier("Identity")
def _identity(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    return affine


@carrier("Dropout")
def _dropout(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    if (training := view.optional(node, 2)) is not None and training.any():
        raise Refusal("training", f"{node} is in training mode")
    return affine


@carrier("Cast", "CastLike")
def _cast(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    before, after = (view.shapes.elem_type(node.graph, name) for name in (node.input(0), node.output))
    if before not in FLOATS or after not in FLOATS:
        raise Refusal("nonlinear", f"{node} converts {type_name(before)} to {type_name(after)}")
    if forward:
        gates.check_cancellation(affine, after)
    elif FLOATS[before].largest < FLOATS[after].largest:
        gates.check_range(affine.terms[3], affine.terms[2], before)
    return affine


@carrier(*RECTIFIERS)
def _rectifier(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    if affine.shifts:
        raise Refusal("nonlinear", f"a shift can't cross {node}")
    if (affine.scale < 0).any():
        raise Refusal("negative-scale", f"a negative scale can't cross {node}")
    return affine


@carrier("Transpose")
def _transpose(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    order = node.attribute("perm") or range(affine.rank)[::-1]
    if sorted(order) != list(range(affine.rank)):
        raise Refusal("axis", f"{node} does not fit the rank of its input")
    return Affine(affine.terms.transpose(0, *np.add(order if forward else np.argsort(order), 1)))


@carrier("Reshape", "Flatten")
def _reshape(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    near, far = (node.input(0), node.output) if forward else (node.output, node.input(0))
    if not affine.varying_axes:
        return affine.with_rank(view.rank(node, far))
    return reshaping.follow(node, affine, view.shape(node, near), view.shape(node, far))


@carrier("Squeeze", "Unsqueeze")
def _squeeze(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    axes = view.listed(node, "axes", 1)
    if not axes:
        return _reshape(view, node, affine, forward)
    return _with_axes(node, affine, axes) if forward == (node.op == "Unsqueeze") else _without_axes(node, affine, axes)


@carrier("MaxPool", "GlobalMaxPool")
def _max_pool(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    if any(node.outputs[1:]):
        raise Refusal("shared", f"{node} also returns indices, which rounding could change")
    _require_order_kept(node, affine)
    return _constant_along(node, affine, range(2, affine.rank))


@carrier("AveragePool", "GlobalAveragePool")
def _average_pool(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    if node.attribute("count_include_pad") and affine.shifts:
        if pads(node, node.attribute("kernel_shape", ())):
            raise Refusal("padding", f"{node} counts its zero padding in the average")
        if node.attribute("ceil_mode") and _overhangs(view, node):
            raise Refusal("padding", f"the last window of {node} may overhang, and runtimes average that differently")
    return _constant_along(node, affine, range(2, affine.rank))


@carrier("ReduceMean", "ReduceMax", "ReduceMin")
def _reduce(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    axes = view.listed(node, "axes", 1)
    if not axes:
        raise Refusal("axis", f"{node} reduces over every axis")
    if node.op != "ReduceMean":
        _require_order_kept(node, affine)
    if node.attribute("keepdims", 1):
        return _constant_along(node, affine, axes)
    return _without_axes(node, affine, axes) if forward else _with_axes(node, affine, axes)


@carrier("Pad")
def _pad(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    amounts = view.listed(node, "pads", 1) or []
    axes = view.listed(node, "axes", 3) or range(affine.rank)
    padded = [axis for position, axis in enumerate(axes) if any(amounts[position :: len(axes)])]
    if padded and node.attribute("mode", "constant") == "constant":
        value = view.optional(node, 2)
        if np.any(node.attribute("value", 0) if value is None else value):
            raise Refusal("padding", f"{node} pads with a constant")
        if affine.shifts:
            raise Refusal("padding", f"{node} pads with zeros")
    return _constant_along(node, affine, padded)


@carrier("Resize", "Upsample")
def _resize(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    # Each result is a weighted mean of inputs, so a map passes along every axis that isn't resampled.
    coordinates = node.attribute("coordinate_transformation_mode")
    if coordinates == "tf_crop_and_resize":
        raise Refusal("padding", f"{node} fills what lies outside its crop with a constant")
    rounds_down = node.attribute("mode", "nearest") == "nearest" and "ceil" not in node.attribute("nearest_mode", "")
    if coordinates == "tf_half_pixel_for_nn" and not rounds_down:
        raise Refusal("axis", f"{node} samples half a step off along every axis, the channels too")
    axes = [axis % affine.rank for axis in node.attribute("axes", range(affine.rank))]
    if node.input(3):
        stretches = node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
        resized = [
            axis
            for axis in affine.varying_axes
            if axis in axes
            and not (stretches and view.dim(node, node.input(0), axis) == view.dim(node, node.output, axis))
        ]
    else:
        scales = view.listed(node, "scales", 2 if len(node.inputs) > 2 else 1) or []
        resized = [axis for position, axis in enumerate(axes) if scales[position : position + 1] != [1]]
    return _constant_along(node, affine, resized)


def _concat_backward(view: View, node: Node, affine: Affine, _: Split) -> Iterator[tuple[int, Affine]]:
    axis = node.attribute("axis", 1) % affine.rank
    if affine.shape[axis] == 1:
        yield from ((position, affine) for position in range(len(node.inputs)))
        return
    sizes, start = [view.dim(node, name, axis) for name in node.inputs], 0
    if sum(sizes) != affine.shape[axis]:
        raise Refusal("axis", f"the map's length is not that of the result of {node}")
    for position, size in enumerate(sizes):
        yield position, Affine(affine.terms[(slice(None),) * (axis + 1) + (slice(start, start + size),)])
        start += size


def _concat_forward(view: View, node: Node, maps: dict[int, Affine]) -> Affine:
    first = next(iter(maps.values()))
    axis = node.attribute("axis", 1) % first.rank
    unchanged = Affine.of(np.zeros((1,) * first.rank, first.terms.dtype))
    parts = [maps.get(position, unchanged) for position in range(len(node.inputs))]
    if all(part.shape[axis] == 1 and part.same_as(first) for part in parts):
        return first
    if any(set(part.varying_axes) - {axis} for part in parts):
        raise Refusal("axis", f"{node} joins it to other tensors along another axis than the channels")
    shapes = [[view.dim(node, name, axis) if each == axis else 1 for each in range(first.rank)] for name in node.inputs]
    return Affine(
        np.concatenate([part.broadcast(shape).terms for part, shape in zip(parts, shapes, strict=True)], axis + 1)
    )


def _sum_backward(view: View, node: Node, affine: Affine, split: Split) -> Iterator[tuple[int, Affine]]:
    """Every term takes the scale. A constant term takes the shift, or else the term that `split` says."""
    count, constant = len(node.inputs), constant_operand(view, node)
    taker = constant if constant is not None else {"first": 0, "last": count - 1, "even": None}[split]
    for position, name in enumerate(node.inputs):
        share = 1 / count if taker is None else float(position == taker)
        part = affine.with_shift_times(-share if node.op == "Sub" and position else share)
        if position != constant and (affine.is_identity or not part.is_identity):
            part = _for_operand(view, node, name, part)
        yield position, part


def _sum_forward(view: View, node: Node, maps: dict[int, Affine]) -> Affine:
    position = constant_operand(view, node)
    if position is None:
        return _common_scale(node, maps)
    affine, constant = maps[1 - position], operand_values(view, node, position)
    _require_per_channel(node, affine, constant.shape)
    if node.op == "Sub":
        affine, constant = (affine, -constant) if position else (affine.with_shift_times(-1), constant)
    mean, std, gamma, beta = affine.terms
    return Affine.of(mean, mean=mean + constant, std=std, gamma=gamma, beta=beta + constant)


def _common_scale(node: Node, maps: dict[int, Affine]) -> Affine:
    """A sum lacks a map only if all its terms lack the same scale."""
    first, *others = parts = [maps[position] for position in sorted(maps)]
    if len(parts) < len(node.inputs) or not all(np.array_equal(first.terms[1:3], part.terms[1:3]) for part in others):
        raise Refusal("no-layer", f"{node} combines it with another tensor")
    terms = first.terms.copy()
    for part in others:
        terms[[0, 3]] += part.terms[[0, 3]] * (-1 if node.op == "Sub" else 1)
    return Affine(terms)


def _factor(view: View, node: Node) -> tuple[int, Array]:
    position = constant_operand(view, node)
    if position is None or (node.op == "Div" and position == 0):
        raise Refusal("nonlinear", f"{node} is not a product with a constant")
    constant = operand_values(view, node, position)
    return position, constant if node.op == "Mul" else 1 / constant


def _product_backward(view: View, node: Node, affine: Affine, _: Split) -> Demands:
    position, factor = _factor(view, node)
    # A scalar stays as it is, since runtimes recognise patterns by it.
    if node.op == "Mul" and factor.size > 1 and affine.fits(factor.shape) and not affine.shifts:
        return [(position, affine)]
    if not affine.shifts:
        return [(1 - position, affine)]
    _require_per_channel(node, affine, factor.shape)
    return [(1 - position, affine.with_shift_times(1 / factor))]


def _product_forward(view: View, node: Node, maps: dict[int, Affine]) -> Affine:
    position, factor = _factor(view, node)
    _require_per_channel(node, maps[1 - position], factor.shape)
    if not factor.all():
        raise Refusal("ill-conditioned", f"{node} multiplies a channel by zero")
    return Affine(maps[1 - position].terms * factor)


BACKWARD |= {"Concat": _concat_backward, "Mul": _product_backward, "Div": _product_backward}
BACKWARD |= dict.fromkeys(SUMS, _sum_backward)
FORWARD |= {"Concat": _concat_forward, "Mul": _product_forward, "Div": _product_forward}
FORWARD |= dict.fromkeys(SUMS, _sum_forward)


def _require_order_kept(node: Node, affine: Affine) -> None:
    if (affine.scale < 0).any():
        raise Refusal("negative-scale", f"a negative scale would swap the largest and smallest values in {node}")


def _require_per_channel(node: Node, affine: Affine, shape: tuple[int, ...]) -> None:
    if len(shape) != affine.rank or any(size not in (1, own) for size, own in zip(shape, affine.shape, strict=True)):
        raise Refusal("axis", f"the constant of {node} varies along another axis than the channels")


def _constant_along(node: Node, affine: Affine, axes: Iterable[int]) -> Affine:
    if {axis % affine.rank for axis in axes}.intersection(affine.varying_axes):
        raise Refusal("axis", f"{node} mixes values along the axis on which the scale varies")
    return affine


def _without_axes(node: Node, affine: Affine, axes: list[int]) -> Affine:
    dropped = {axis % affine.rank for axis in axes}
    _constant_along(node, affine, dropped)
    return affine.reshaped([size for axis, size in enumerate(affine.shape) if axis not in dropped])


def _with_axes(node: Node, affine: Affine, axes: list[int]) -> Affine:
    rank, sizes = affine.rank + len(axes), iter(affine.shape)
    added = {axis % rank for axis in axes}
    if len(added) != len(axes) or rank > MAX_RANK:
        raise Refusal("axis", f"{node} names an axis twice, or too many axes")
    return affine.reshaped([1 if axis in added else next(sizes) for axis in range(rank)])


def _for_operand(view: View, node: Node, name: str, affine: Affine) -> Affine:
    rank = view.rank(node, name)
    if any(axis < affine.rank - rank for axis in affine.varying_axes):
        raise Refusal("axis", f"{node} broadcasts `{name}` over the channels")
    return affine.with_rank(rank)


def _overhangs(view: View, node: Node) -> bool:
    kernel = node.attribute("kernel_shape", ())
    strides, dilations = (node.attribute(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=False), 2):
        length = None if stride == 1 else view.shapes.dim(node.graph, node.input(0), axis)
        if stride != 1 and (length is None or (length - (size - 1) * dilation - 1) % stride):
            return True
    return False
