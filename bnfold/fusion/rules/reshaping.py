"""Moves an affine transform across a reshape, by tracking the positions of elements."""

from collections import Counter
from math import prod

import numpy as np

from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.graph.index import Node
from bnfold.graph.signature import Shape

_MAX_PATTERN = 1 << 22


def follow(node: Node, affine: Affine, near: Shape, far: Shape) -> Affine:
    """Re-express a transform on a tensor of shape `near` for the same elements reshaped to `far`."""
    unknown = CannotFold(
        "unknown-shape", f"the shapes around {node} are not known well enough to follow the channels", node
    )
    near, far = _completed(near, far), _completed(far, near)
    varying = affine.varying_axes
    if len(near) != affine.rank or any(near[axis] != affine.shape[axis] for axis in varying):
        raise unknown
    # Find where both shapes can be cut, past the last axis that varies. What lies after the cut shares one value.
    near_cut, far_cut = next(
        (near_cut, far_cut)
        for near_cut in range(varying[-1] + 1, len(near) + 1)
        for far_cut in range(len(far) + 1)
        if _equal(near[near_cut:], far[far_cut:]) or _equal(near[:near_cut], far[:far_cut])
    )
    # Before the cut the values repeat, with this period.
    pattern = _sizes(near[varying[0] : near_cut])
    if pattern is None:
        raise unknown
    for start in reversed(range(far_cut)):
        covering = _sizes(far[start:far_cut])
        if covering is None:
            raise unknown
        if prod(covering) > _MAX_PATTERN:
            break
        if prod(covering) % prod(pattern) == 0:
            period = affine.reshaped(affine.shape[varying[0] : near_cut]).broadcast(pattern).terms.reshape(4, -1)
            repeated = Affine(np.tile(period, prod(covering) // prod(pattern)))
            return repeated.reshaped([*[1] * start, *covering, *[1] * (len(far) - far_cut)]).compressed()
    raise CannotFold("axis", f"{node} spreads the channels over other axes", node)


def _sizes(shape: Shape) -> list[int] | None:
    sizes = [size for size in shape if isinstance(size, int)]
    return sizes if len(sizes) == len(shape) else None


def _product(shape: Shape) -> tuple[int, Counter[str | None]]:
    """A shape's number of elements, as the product of its known sizes and a count of its symbolic ones."""
    numbers = [size for size in shape if isinstance(size, int)]
    return prod(numbers), Counter(size for size in shape if not isinstance(size, int))


def _equal(first: Shape, second: Shape) -> bool:
    """Whether two shapes are known to have the same number of elements."""
    return None not in first and _product(first) == _product(second)


def _completed(shape: Shape, other: Shape) -> Shape:
    """Fill in one unknown dimension, such as a Reshape's -1, given that both shapes hold equally many elements."""
    (number, symbols), (other_number, other_symbols) = _product(shape), _product(other)
    extra = symbols - other_symbols
    if None in other or other_symbols - symbols or extra.total() != 1 or other_number % number:
        return shape
    axis = shape.index(next(iter(extra)))
    return (*shape[:axis], other_number // number, *shape[axis + 1 :])
