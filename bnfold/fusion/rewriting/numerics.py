"""Refuses folds that are exact in algebra but would lose accuracy in floating point."""

import numpy as np

from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.graph.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, Array, type_name
from bnfold.graph.index import Node

# After a forward fold, rounding errors grow by about mean / std. These limits keep them under 1e-4 of a result in
# float32, and at a few rounding errors in 16-bit types.
_MAX_OFFSET = {DOUBLE: 1e4, FLOAT: 100, FLOAT16: 4, BFLOAT16: 4}
# A value this many standard deviations from its mean must not overflow.
_DEVIATIONS = 64


def check_overflow(magnitudes: Array, elem_type: int, node: Node) -> None:
    if not np.abs(magnitudes).max(initial=0) <= FLOATS[elem_type].largest:
        raise CannotFold("overflow", f"the constants of {node} would overflow {type_name(elem_type)}", node)


def check_underflow(before: Array, after: Array, gamma: Array, elem_type: int, node: Node) -> None:
    """Refuse to make a channel's weights subnormal, unless the channel is negligible.

    `before` and `after` hold each channel's largest absolute weight.
    """
    limit = FLOATS[elem_type].smallest_normal / 4
    if after.min() < limit:
        weight = np.abs(gamma) / np.abs(gamma).max()
        if ((after < before) & (after < limit * weight) & (weight > FLOATS[elem_type].epsilon)).any():
            raise CannotFold("underflow", f"the weights of {node} would be too small for {type_name(elem_type)}", node)


def check_cancellation(affine: Affine, elem_type: int) -> None:
    """Refuse if computing with the transform's unnormalized input would lose precision or overflow in this type.

    This runs both `check_offset` and `check_range`.
    """
    if elem_type not in FLOATS:
        raise CannotFold("unknown-shape", "the type of its input is not known to be floating-point")
    check_offset(affine, elem_type)
    check_range(affine.mean, affine.std, elem_type)


def check_offset(affine: Affine, elem_type: int) -> None:
    """Refuse a transform whose mean is so large, relative to its standard deviation, that precision would be lost."""
    if would_cancel(affine, elem_type):
        offset = _largest_offset(affine, elem_type)
        raise CannotFold(
            "cancellation",
            f"a mean is {offset:.3g} standard deviations from zero, "
            f"so folding would lose precision in {type_name(elem_type)}",
        )


def would_cancel(affine: Affine, elem_type: int) -> bool:
    return not _largest_offset(affine, elem_type) <= _MAX_OFFSET[elem_type]


def _largest_offset(affine: Affine, elem_type: int) -> float:
    """The largest |mean| / std of any channel whose gamma is not zero."""
    mean, std, gamma, _ = np.abs(affine.terms.astype(np.float64))
    # A deviation too small for the type is as bad as a mean too large for it.
    offset = (mean + FLOATS[elem_type].smallest_normal ** 0.5) / std
    return float(np.where(gamma == 0, 0, offset).max())


def check_invertible(affine: Affine, elem_type: int) -> None:
    """Refuse a transform whose inverse can't be folded accurately in this type."""
    try:
        check_cancellation(affine.inverse(), elem_type)
    except CannotFold as obstacle:
        if obstacle.code != "cancellation":
            raise
        raise CannotFold(
            "ill-conditioned", "a scale is so small, compared with its shift, that undoing it would lose precision"
        ) from None


def check_range(centre: Array, spread: Array, elem_type: int) -> None:
    """Refuse if values with this mean (`centre`) and standard deviation (`spread`) might overflow the type."""
    if not (np.abs(centre) + _DEVIATIONS * np.abs(spread)).max() <= FLOATS[elem_type].largest:
        raise CannotFold("overflow", f"the values between the layers might then overflow {type_name(elem_type)}")
