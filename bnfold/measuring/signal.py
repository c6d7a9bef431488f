"""Measures the signal of a tensor: what varies about each channel's mean. An offset or a mask value is no signal.

    signal = sum((x - mean of x's channel)^2)        noise = sum((other - x)^2)

`channel_sums` gives sums that add up over batches, and `signal_of` the signal that they hold.
"""

from math import prod

import numpy as np

from bnfold.graph.dtypes import Array, is_float
from bnfold.measuring.accumulators import blocks_of

# The rows of `channel_sums`. The first three, and then the same for the values that may be masks.
COUNT, TOTAL, SQUARES, _MASK_COUNT, _MASK_TOTAL, _MASK_SQUARES, NONZERO, OUTSIDE_UNIT = range(ROWS := 8)
# Values this many times apart, with none in between, are different quantities.
GAP = 16
# Masks are written as -1,000 or less, which the masked value may raise a little, or as a huge number of either sign.
_HIGHEST_MASK, _HUGE = -900.0, 1e8
# A converter to float16 cuts a huge mask down to this, or less.
_CONVERTED_MASK = -1e4
# A huge value that another was added to is rounded by up to this share.
_ROUNDING = 1e-6
# float64 sums of equal values leave a variance of up to this share of their squares.
_NO_VARIANCE = 1e-13


def comparable(expected: Array, actual: Array, real: Array | None, shared_axis: int | None) -> tuple[Array, Array]:
    """Both models' values, with zeros in place of padding and of the huge masks that both have.

    `real` is False at padding. Along `shared_axis`, each row's mean is subtracted: an ArgMax ignores it.
    """
    if expected.shape != actual.shape or not expected.size:
        return expected, actual
    left_out = None if real is None else ~real
    if is_float(expected) and not -_HUGE < float(expected.min()) <= float(expected.max()) < _HUGE:
        old, new = expected.astype(np.float64), actual.astype(np.float64)
        is_converted = (old < 0) & (new <= _CONVERTED_MASK) & (new.astype(np.float16) == new)
        is_mask = (np.abs(old) >= _HUGE) & (is_converted | (np.abs(new - old) <= _ROUNDING * np.abs(old)))
        left_out = is_mask if left_out is None else left_out | is_mask
    expected, actual = (without_row_means(values, shared_axis) for values in (expected, actual))
    if left_out is None:
        return expected, actual
    return np.where(left_out, expected.dtype.type(0), expected), np.where(left_out, actual.dtype.type(0), actual)


def without_row_means(values: Array, axis: int | None) -> Array:
    if axis is None or not values.size:
        return values
    wide = values.astype(np.float64)
    is_score = (wide > _HIGHEST_MASK) & (wide < _HUGE)
    # A row that lies wholly among the masks' values has an offset.
    is_score |= ~is_score.any(axis, keepdims=True) & np.isfinite(wide)
    return np.asarray(wide - wide.sum(axis, keepdims=True, where=is_score) / is_score.sum(axis, keepdims=True).clip(1))


def channel_sums(values: Array, axis: int | None, real: Array | None) -> Array:
    """Sums of the finite values that are no padding, for each index of the axis. With no axis, there is one column."""
    size = 1 if axis is None else values.shape[axis]
    shape = (-1, 1, 1) if axis is None else (prod(values.shape[:axis]), size, -1)
    sums = np.zeros((ROWS, size))
    if not values.size:
        return sums
    table, counted = values.reshape(shape), np.broadcast_to(True if real is None else real, values.shape).reshape(shape)
    for index in blocks_of(table.shape):
        block = table[index].astype(np.float64)
        is_counted = counted[index] & np.isfinite(block)
        block[~is_counted] = 0
        sums[NONZERO] += np.count_nonzero(block, (0, 2))
        sums[OUTSIDE_UNIT] += ((block < 0) | (block > 1)).any((0, 2))
        if (may_be_mask := (block <= _HIGHEST_MASK) | (block >= _HUGE)).any():
            sums[_MASK_COUNT : _MASK_SQUARES + 1] += _moments(block * may_be_mask, may_be_mask)
            block[may_be_mask] = 0
        sums[: SQUARES + 1] += _moments(block, is_counted & ~may_be_mask)
    return sums


def _moments(block: Array, is_counted: Array) -> Array:
    return np.array([np.count_nonzero(is_counted, (0, 2)), block.sum((0, 2)), np.einsum("oci,oci->c", block, block)])


def without_masks(sums: Array) -> Array:
    """Each channel's count, total and squares. Its extreme values are masks if they lie far beyond its other values."""
    plain, extreme = sums[: SQUARES + 1], sums[_MASK_COUNT : _MASK_SQUARES + 1]
    plain_power, extreme_power = (side[SQUARES] / side[COUNT].clip(1) for side in (plain, extreme))
    are_masks = (plain[COUNT] > 0) & (extreme_power > GAP**2 * plain_power)
    return np.asarray(plain + np.where(are_masks, 0, extreme))


def deviations(sums: Array) -> Array:
    """For each channel, the sum of the squared deviations from its mean."""
    count, total, squares = without_masks(sums)
    found = squares - np.square(total) / count.clip(1)
    return np.where(found > _NO_VARIANCE * squares, found, 0)


def signal_of(sums: Array) -> float:
    """About each channel's mean. If channels have under two values or nothing varies, about one mean, or else zero."""
    whole = sums.sum(1, keepdims=True)
    for channels in (sums, whole):
        if has_means(channels) and (signal := float(deviations(channels).sum())):
            return signal
    return float(without_masks(whole)[SQUARES].sum())


def has_means(sums: Array) -> bool:
    counts = sums[COUNT] + sums[_MASK_COUNT]
    return bool(counts.sum() >= 2 * np.count_nonzero(counts) > 0)


def variance_of(sums: Array) -> float:
    """The signal for each value, without the part that more means would take from any values by chance."""
    counts = without_masks(sums)[COUNT]
    return signal_of(sums) / max(1.0, counts.sum() - (np.count_nonzero(counts) if has_means(sums) else 1))
