"""Pass-through rules for operators that select or regroup channels.

These are Split, Slice, Gather, DepthToSpace and SpaceToDepth. Each rule works out the indices that map the channels on
one side of the node to those on the other, and moves the transform by those indices.
"""

from collections.abc import Iterator

import numpy as np

from bnfold.fusion.rewriting.affine import Affine, Transforms
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules.axes import constant_along, wrong_length
from bnfold.fusion.rules.joins import ShiftOperand
from bnfold.graph.analysis.constants import slice_indices
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node


def split_backward(view: View, node: Node, wanted: Transforms, _: ShiftOperand) -> Transforms:
    """Join the transforms on a Split's outputs into one on its input."""
    first = next(transform for transform in wanted if transform)
    axis = node.attribute("axis", 0) % first.rank
    others = [None] * (len(node.inputs) - 1)
    read = [affine for affine, name in zip(wanted, node.outputs, strict=True) if affine or node.graph.is_read(name)]
    if first.shape[axis] == 1 and all(part and part.shape == first.shape and part.same_as(first) for part in read):
        if len(read) < len(wanted):
            raise CannotFold("shared", f"{node} has other results, which would change too", node)
        return [first, *others]
    parts = [transform or first.identity() for transform in wanted]
    sizes = _split_sizes(view, node, axis)
    if any(set(part.varying_axes) - {axis} for part in parts):
        raise CannotFold(
            "shared", f"{node} splits along an axis other than the channels, so all of its outputs would change", node
        )
    if any(part.shape[axis] not in (1, size) for part, size in zip(parts, sizes, strict=True)):
        raise wrong_length(node)
    return [Affine.joined(parts, axis, sizes), *others]


def split_forward(view: View, node: Node, affine: Affine) -> Transforms:
    """Divide a transform among a Split's outputs."""
    axis = node.attribute("axis", 0) % affine.rank
    if affine.shape[axis] == 1:
        return [affine] * len(node.outputs)
    return [*affine.split(axis, _split_sizes(view, node, axis, affine.shape[axis]))]


def slice_(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    for axis, indices, length in _sliced_axes(view, node, affine, forward):
        affine = _picked(affine, axis, indices) if forward else _scattered(node, affine, axis, indices, length)
    return affine


def gather(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    """Move a transform across a Gather, whose output has the axes of the indices in place of one axis of the data."""
    index_rank = view.rank(node, node.input(1))
    data_rank = affine.rank if forward else affine.rank + 1 - index_rank
    if data_rank < 1 or data_rank - 1 + index_rank < 1:
        raise CannotFold("axis", f"{node} gives a single value", node)
    axis = node.attribute("axis", 0) % data_rank
    end = axis + (1 if forward else index_rank)
    before, after = affine.shape[:axis], affine.shape[end:]
    if set(affine.shape[axis:end]) <= {1}:
        return affine.reshaped([*before, *[1] * (index_rank if forward else 1), *after])
    indices = view.sizes(node, 1)
    length = affine.shape[axis] if forward else view.dim(node, node.input(0), axis)
    if indices is None or not indices.size or not -length <= indices.min() <= indices.max() < length:
        raise CannotFold("axis", f"{node} picks channels by indices that are not known in advance", node)
    if forward:
        return _picked(affine, axis, indices % length)
    whole = (*before, *indices.shape, *after)
    if not affine.fits(whole):
        raise wrong_length(node)
    return _scattered(
        node, affine.broadcast(whole).reshaped([*before, -1, *after]), axis, indices.ravel() % length, length
    )


def depth_and_space(view: View, node: Node, affine: Affine, forward: bool) -> Affine:
    """Move a transform across a DepthToSpace or SpaceToDepth.

    Each channel of the high-resolution tensor corresponds to blocksize^2 channels of the low-resolution one.
    """
    block = node.attribute("blocksize", 0) ** 2
    if affine.rank != 4 or block < 1:
        raise CannotFold("axis", f"{node} does not fit the rank of its input", node)
    channels = constant_along(node, affine, (2, 3)).shape[1]
    towards_depth = forward == (node.op == "SpaceToDepth")
    if channels == 1:
        return affine
    if not towards_depth and channels % block:
        raise CannotFold("axis", f"its channel count doesn't match that of {node}", node)
    few = channels if towards_depth else channels // block
    deep = np.arange(few * block)
    origins = deep // block if node.attribute("mode", "DCR") == "CRD" else deep % few
    return _picked(affine, 1, origins) if towards_depth else _scattered(node, affine, 1, origins, few)


def _split_sizes(view: View, node: Node, axis: int, length: int | None = None) -> list[int]:
    """The sizes of a Split's outputs along `axis`. `length` is the input's size there, if it is known."""
    given = view.sizes(node, 1) if node.input(1) else node.attribute("split")
    count = len(node.outputs)
    if node.input(1) and given is None:
        raise CannotFold("unknown-shape", f"the sizes of the parts of {node} are not known in advance", node)
    if given is None:
        length = length or view.dim(node, node.input(0), axis)
        part = -(-length // count)  # the last one may be shorter
        given = [*[part] * (count - 1), length - part * (count - 1)]
    sizes = [int(size) for size in np.ravel(given)]
    if len(sizes) != count or min(sizes) < 1 or length not in (None, sum(sizes)):
        raise CannotFold("axis", f"the parts of {node} are empty, or don't add up to its input", node)
    return sizes


def _sliced_axes(view: View, node: Node, affine: Affine, forward: bool) -> Iterator[tuple[int, Array, int]]:
    """Yield (axis, kept indices, input length) for each sliced axis along which the transform varies."""
    has_inputs = len(node.inputs) > 1
    count = view.dim(node, node.input(1), 0) if has_inputs and not node.input(3) else len(node.attribute("starts", ()))
    axes = [axis % affine.rank for axis in view.listed(node, "axes", 3) or range(count)]
    for at, axis in enumerate(axes):
        if axis not in affine.varying_axes:
            continue
        bounds = (
            [view.sizes(node, position) for position in (1, 2)]
            if has_inputs
            else [node.attribute(n) for n in ("starts", "ends")]
        )
        steps = view.listed(node, "steps", 4) or [1] * len(axes)
        if any(bound is None or np.shape(bound) != (len(axes),) for bound in (*bounds, steps)):
            raise CannotFold("unknown-shape", f"the bounds of {node} on the channels are not known in advance", node)
        length = affine.shape[axis] if forward else view.dim(node, node.input(0), axis)
        start, end = (int(np.ravel(bound)[at]) for bound in bounds if bound is not None)
        kept = slice_indices(start, end, steps[at], length)
        if not kept:
            raise CannotFold("axis", f"{node} keeps no channel, or runtimes disagree on which", node)
        yield axis, np.array(kept), length


def _picked(affine: Affine, axis: int, indices: Array) -> Affine:
    return Affine(affine.terms.take(indices, axis + 1))


def _scattered(node: Node, affine: Affine, axis: int, indices: Array, length: int) -> Affine:
    """Scatter a transform to `indices` among `length` channels, with the identity on the other channels."""
    if affine.shape[axis] != len(indices):
        raise wrong_length(node)
    whole = Affine.of(np.zeros((*affine.shape[:axis], length, *affine.shape[axis + 1 :]), affine.terms.dtype))
    whole.terms[(slice(None),) * (axis + 1) + (indices,)] = affine.terms
    if not _picked(whole, axis, indices).same_as(affine):
        raise CannotFold("axis", f"{node} mixes channels that have different scales or shifts", node)
    return whole
