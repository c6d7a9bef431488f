"""Measures a tensor's signal power: its variation about each channel's mean. Offsets and mask values don't count.

    signal = sum((x - mean of x's channel)^2)        noise = sum((other - x)^2)

`channel_sums` gives sums that add up over batches, and `signal_of` the signal that they hold.
"""

from math import prod

import numpy as np

from bnfold.graph.dtypes import Array, is_float
from bnfold.measuring.accumulators import blocks_of

# The rows of `channel_sums`: the count, sum and sum of squares of ordinary values; the same for values that may be
# masks; the count of nonzero values; and a row that is nonzero if some value lies outside 0 to 1.
COUNT, TOTAL, SQUARES, _MASK_COUNT, _MASK_TOTAL, _MASK_SQUARES, NONZERO, OUTSIDE_UNIT = range(ROWS := 8)
# Magnitudes that differ by this factor, with none in between, are taken for different quantities.
GAP = 16
# A mask is about -1,000 or lower (the score that it is added to may raise it a little), or huge with either sign.
_HIGHEST_MASK, _HUGE = -900.0, 1e8
# Converters to float16 clamp a huge negative mask to this value or lower.
_CONVERTED_MASK = -1e4
# The relative rounding error allowed in a huge mask to which a score was added.
_ROUNDING = 1e-6
# A variance below this fraction of the sum of squares is only float64 rounding error.
_NO_VARIANCE = 1e-13


def comparable(expected: Array, actual: Array, real: Array | None, shared_axis: int | None) -> tuple[Array, Array]:
    """Prepare both models' values for comparison: zero the padding, and mask values such as -1e9 that both have.

    `real` is False at padding. If `shared_axis` is set, the mean along it is subtracted, since an ArgMax ignores it.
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
    """Subtract the mean along `axis`, if one is given. Mask values don't count towards the mean."""
    if axis is None or not values.size:
        return values
    wide = values.astype(np.float64)
    is_score = (wide > _HIGHEST_MASK) & (wide < _HUGE)
    # If a whole row looks like masks, it holds scores with a large offset.
    is_score |= ~is_score.any(axis, keepdims=True) & np.isfinite(wide)
    return np.asarray(wide - wide.sum(axis, keepdims=True, where=is_score) / is_score.sum(axis, keepdims=True).clip(1))


def channel_sums(values: Array, axis: int | None, real: Array | None) -> Array:
    """Compute the count, sum, sum of squares and other totals of the finite values at each index of `axis`.

    The result has a column per channel and a row per total: see COUNT and the constants beside it. With no axis, the
    whole tensor counts as one channel. Padding, where `real` is False, is left out.
    """
    size = 1 if axis is None else values.shape[axis]
    shape = (-1, 1, 1) if axis is None else (prod(values.shape[:axis]), size, -1)
    sums = np.zeros((ROWS, size))
    if not values.size:
        return sums
    table = values.reshape(shape)
    counted = np.broadcast_to(True if real is None else real, values.shape).reshape(shape)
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
    """Each channel's count, sum and sum of squares, leaving out mask values such as the -1e9 of an attention mask.

    A channel's extreme values count as masks only if they are far larger than its other values.
    """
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
    """Compute the signal from `channel_sums`: the sum of squared deviations from each channel's mean.

    If channels have too few values or never vary, one mean is used for the whole tensor. If that fails too, no mean is
    subtracted.
    """
    whole = sums.sum(1, keepdims=True)
    for channels in (sums, whole):
        if has_means(channels) and (signal := float(deviations(channels).sum())):
            return signal
    return float(without_masks(whole)[SQUARES].sum())


def has_means(sums: Array) -> bool:
    """Whether the channels have enough values to estimate their means: at least two each, on average."""
    counts = sums[COUNT] + sums[_MASK_COUNT]
    return bool(counts.sum() >= 2 * np.count_nonzero(counts) > 0)


def variance_of(sums: Array) -> float:
    """The signal per value, corrected for the number of means that were estimated (Bessel's correction)."""
    counts = without_masks(sums)[COUNT]
    return signal_of(sums) / max(1.0, counts.sum() - (np.count_nonzero(counts) if has_means(sums) else 1))
