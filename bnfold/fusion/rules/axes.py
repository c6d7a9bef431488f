"""Adapts an affine transform to an operator that removes axes, inserts axes, or combines values along axes."""

from collections.abc import Iterable

from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.graph.analysis.shapes import MAX_RANK
from bnfold.graph.index import Node


def constant_along(node: Node, affine: Affine, axes: Iterable[int]) -> Affine:
    """Return the transform, but refuse if it varies along any of the axes that the node mixes."""
    if {axis % affine.rank for axis in axes}.intersection(affine.varying_axes):
        raise CannotFold("axis", f"{node} mixes values along the axis on which the scale varies", node)
    return affine


def without_axes(node: Node, affine: Affine, axes: list[int]) -> Affine:
    """Drop axes from a transform, as a Squeeze does. Refuses if the transform varies along one of them."""
    dropped = {axis % affine.rank for axis in axes}
    constant_along(node, affine, dropped)
    return affine.reshaped([size for axis, size in enumerate(affine.shape) if axis not in dropped])


def with_axes(node: Node, affine: Affine, axes: list[int]) -> Affine:
    """Insert axes of size 1 into a transform, as an Unsqueeze does."""
    rank = affine.rank + len(axes)
    sizes = iter(affine.shape)
    added = {axis % rank for axis in axes}
    if len(added) != len(axes) or rank > MAX_RANK:
        raise CannotFold("axis", f"{node} names an axis twice, or too many axes", node)
    return affine.reshaped([1 if axis in added else next(sizes) for axis in range(rank)])


def wrong_length(node: Node) -> CannotFold:
    return CannotFold("axis", f"its channel count doesn't match the output of {node}", node)
