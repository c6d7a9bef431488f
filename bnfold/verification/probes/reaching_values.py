"""Works out the values that reach a difference, in a given tensor's type, and which of them are still untested."""

from math import floor, isfinite

import numpy as np

from bnfold.graph.dtypes import FLOAT16, FLOATS, Array, is_float
from bnfold.verification.probes.differences import Difference, Need

# The relative distance from a breakpoint to the values beside it. It survives rounding, even to float16.
_BESIDE = FLOATS[FLOAT16].epsilon


def values_to_try(difference: Difference, like: Array) -> Array:
    """The values to feed to a tensor with the type of `like`. A threshold or key also gets its neighbours."""
    if difference.need is Need.ROWS:
        return _rows(difference, like)
    if difference.need is Need.INTEGERS and like.dtype.kind not in "iu":
        return like.ravel()[:0]
    return _in_type(difference.values, like, with_neighbours=difference.need not in (Need.INDICES, Need.INTEGERS))


def values_needed(difference: Difference, like: Array) -> Array:
    """The values that the difference's tensor must take before the difference counts as reached."""
    if difference.need is Need.SIDES:
        values = values_to_try(difference, like)
        return np.asarray(values[_intervals(difference, values) % 2 == 0])
    return _rows(difference, like) if difference.need is Need.ROWS else _in_type(difference.values, like, False)


def not_among(difference: Difference, needed: Array, seen: Array) -> Array:
    """The `needed` values that the `seen` ones don't cover. For a threshold, any value on the same side does."""
    if difference.need is Need.ROWS:
        rows = {row.tobytes() for row in seen.reshape(-1, seen.shape[-1])}
        is_seen = np.array([row.tobytes() in rows for row in needed], bool)
    elif difference.need is Need.SIDES:
        is_seen = np.isin(_intervals(difference, needed), _intervals(difference, seen[seen == seen]))
    elif needed.dtype == object:
        strings = set(seen.ravel().tolist())
        is_seen = np.array([string in strings for string in needed], bool)
    else:
        is_seen = np.isin(needed, seen) | ((needed != needed) & (seen != seen).any())
    return np.asarray(needed[~is_seen])


def _rows(difference: Difference, like: Array) -> Array:
    """The feature rows that reach a difference in a tree ensemble, as an array with the type and width of `like`.

    A feature for which a row gives no value is 0.
    """
    rows = np.zeros((len(difference.rows), like.shape[-1]))
    for row, columns in zip(rows, difference.rows, strict=True):
        row[list(columns)] = list(columns.values())
    return rows.astype(like.dtype)


def _in_type(values: Array, like: Array, with_neighbours: bool) -> Array:
    """Convert numbers or strings to the type of `like`, and drop those that it can't hold.

    `with_neighbours` adds values just beside and between the numbers, or one string that is none of the given ones.
    """
    if like.dtype == bool:
        return np.array([False, True])
    if like.dtype == object:
        strings = sorted({value for value in values.tolist() if isinstance(value, str)})
        return np.array([*strings, max(strings, default="") + "?"] if with_neighbours else strings, object)
    numbers = [value for value in values.tolist() if not isinstance(value, str)]
    if not is_float(like):
        limits = np.iinfo(like.dtype)
        offsets = (-1, 0, 1) if with_neighbours else (0,)
        whole = {floor(number) + offset for number in numbers if isfinite(number) for offset in offsets}
        return np.array(sorted(number for number in whole if limits.min <= number <= limits.max), like.dtype)
    ends = np.unique(np.array(numbers, np.float64))
    beside = _BESIDE * np.maximum(np.abs(ends), _BESIDE)
    # The last two terms are for a float tensor that holds only whole numbers.
    around = np.concatenate([ends - beside, ends + beside, (ends[1:] + ends[:-1]) / 2, ends // 1 - 1, ends // 1 + 1])
    return np.unique(np.concatenate([ends, around[np.isfinite(around) & with_neighbours]]).astype(like.dtype))


def _intervals(difference: Difference, values: Array) -> Array:
    """Number each value by its place among the difference's sorted breakpoints.

    It gets 0 below the first breakpoint, 1 on it, 2 between the first and the second, and so on.
    """
    ends = np.unique(difference.values.astype(values.dtype if is_float(values) else np.float64))
    return np.asarray(np.searchsorted(ends, values, "left") + np.searchsorted(ends, values, "right"))
