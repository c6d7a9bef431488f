"""Pass-through rules for operators with one data input and one data output.

A rule is given the transform on one side, and returns the transform on the other. `forward` tells the direction.
"""

from collections.abc import Iterable

import numpy as np

from bnfold.fusion.rewriting import numerics
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules import reshaping
from bnfold.fusion.rules.axes import constant_along, with_axes, without_axes
from bnfold.graph.dtypes import FLOATS, type_name
from bnfold.graph.index import Node


def pads(node: Node, kernel: Iterable[int]) -> bool:
    """Whether a Conv or a pool with this kernel size pads its input."""
    if node.attribute("auto_pad", "NOTSET").startswith("SAME"):
        return any(size > 1 for size in kernel)
    return any(node.attribute("pads", ()))


def identity(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    return affine


def dropout(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    if (training := view.optional(node, 2)) is not None and training.any():
        raise CannotFold("training", f"{node} is in training mode", node)
    return affine


def cast(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    """Move a transform across a Cast between float types.

    Refuses if the values that then pass through the Cast would overflow, or lose too much precision.
    """
    before, after = (view.shapes.elem_type(node.graph, name) for name in (node.input(0), node.output))
    if before not in FLOATS or after not in FLOATS:
        raise CannotFold("nonlinear", f"{node} converts {type_name(before)} to {type_name(after)}", node)
    if forward:
        numerics.check_cancellation(affine, after)
    elif FLOATS[before].largest < FLOATS[after].largest:
        numerics.check_range(affine.beta, affine.gamma, before)
    return affine


def rectifier(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    """Move a positive scale across a Relu, LeakyRelu or PRelu, for which f(s * x) = s * f(x)."""
    if affine.shifts:
        raise CannotFold("nonlinear", f"a shift can't cross {node}", node)
    if (affine.scale < 0).any():
        raise CannotFold("negative-scale", f"a negative scale can't cross {node}", node)
    return affine


def transpose(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    order = node.attribute("perm") or range(affine.rank)[::-1]
    if sorted(order) != list(range(affine.rank)):
        raise CannotFold("axis", f"{node} does not fit the rank of its input", node)
    return Affine(affine.terms.transpose(0, *np.add(order if forward else np.argsort(order), 1)))


def reshape(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    near, far = (node.input(0), node.output) if forward else (node.output, node.input(0))
    if not affine.varying_axes:
        return affine.with_rank(view.rank(node, far))
    return reshaping.follow(node, affine, view.shape(node, near), view.shape(node, far))


def squeeze(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    axes = view.listed(node, "axes", 1)
    if not axes:
        return reshape(view, node, affine, forward)
    return with_axes(node, affine, axes) if forward == (node.op == "Unsqueeze") else without_axes(node, affine, axes)


def max_pool(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    """Move a transform across a max pool. The scale must not be negative, which would turn the max into a min."""
    if any(node.outputs[1:]):
        raise CannotFold("shared", f"{node} also returns indices, which rounding could change", node)
    _require_order_kept(node, affine)
    _require_no_empty_window(view, node)
    return constant_along(node, affine, range(2, affine.rank))


def average_pool(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    """Move a transform across an average pool. A shift can't cross if padding enters the average."""
    if affine.shifts:
        _require_no_empty_window(view, node)
    if node.attribute("count_include_pad") and affine.shifts:
        if pads(node, node.attribute("kernel_shape", ())):
            raise CannotFold("padding", f"{node} counts its zero padding in the average", node)
        if node.attribute("ceil_mode") and _overhangs(view, node):
            raise CannotFold(
                "padding", f"the last window of {node} may overhang, and runtimes average that differently", node
            )
    return constant_along(node, affine, range(2, affine.rank))


def reduce(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    """Move a transform across a ReduceMean, ReduceMax or ReduceMin, if it is constant along the reduced axes."""
    axes = view.listed(node, "axes", 1)
    if not axes:
        raise CannotFold("axis", f"{node} reduces over every axis", node)
    if node.op != "ReduceMean":
        _require_order_kept(node, affine)
    if node.attribute("keepdims", 1):
        return constant_along(node, affine, axes)
    return without_axes(node, affine, axes) if forward else with_axes(node, affine, axes)


def pad(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    """Move a transform across a Pad. A scale can cross zero padding, but a shift can't.

    Nothing can cross padding with a nonzero constant.
    """
    amounts = view.listed(node, "pads", 1) or []
    axes = view.listed(node, "axes", 3) or range(affine.rank)
    padded = [axis for position, axis in enumerate(axes) if any(amounts[position :: len(axes)])]
    if padded and node.attribute("mode", "constant") == "constant":
        value = view.optional(node, 2)
        if np.any(node.attribute("value", 0) if value is None else value):
            raise CannotFold("padding", f"{node} pads with a constant", node)
        if affine.shifts:
            raise CannotFold("padding", f"{node} pads with zeros", node)
    return constant_along(node, affine, padded)


def resize(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    # Each output is a weighted mean of inputs, so a transform can cross if it is constant along the resampled axes.
    coordinates = node.attribute("coordinate_transformation_mode")
    if coordinates == "tf_crop_and_resize":
        raise CannotFold("padding", f"{node} fills what lies outside its crop with a constant", node)
    rounds_down = node.attribute("mode", "nearest") == "nearest" and "ceil" not in node.attribute("nearest_mode", "")
    if coordinates == "tf_half_pixel_for_nn" and not rounds_down:
        raise CannotFold("axis", f"{node} samples half a step off along every axis, the channels too", node)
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
    return constant_along(node, affine, resized)


def _require_order_kept(node: Node, affine: Affine) -> None:
    if (affine.scale < 0).any():
        raise CannotFold(
            "negative-scale", f"a negative scale would swap the largest and smallest values in {node}", node
        )


def _require_no_empty_window(view: View, node: Node) -> None:
    """Refuse a pool in which a window may hold only padding, since no transform of the input affects that output."""
    kernel = node.attribute("kernel_shape", ())
    amounts = node.attribute("pads", ())
    dilations = node.attribute("dilations") or [1] * len(kernel)
    if not pads(node, kernel):
        return
    for axis, (size, dilation) in enumerate(zip(kernel, dilations, strict=False)):
        lies_outside = max(amounts[axis :: len(kernel)], default=0) > (size - 1) * dilation
        steps_over = dilation > 1 and (view.shapes.dim(node.graph, node.input(0), axis + 2) or 0) < dilation
        if lies_outside or steps_over:
            raise CannotFold("padding", f"a window of {node} may hold nothing but padding", node)


def _overhangs(view: View, node: Node) -> bool:
    """Whether, with `ceil_mode`, a pool's last window may extend past the end of its input."""
    kernel = node.attribute("kernel_shape", ())
    strides, dilations = (node.attribute(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=False), 2):
        length = None if stride == 1 else view.shapes.dim(node.graph, node.input(0), axis)
        if stride != 1 and (length is None or (length - (size - 1) * dilation - 1) % stride):
            return True
    return False
