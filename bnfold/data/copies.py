"""Finds the samples that are copies or near copies of earlier ones, as neighbouring frames of a video are.

Each sample is reduced to a count sketch, a short vector that roughly preserves distances: its values get random signs,
and are summed in buckets.
"""

from functools import cache
from zlib import crc32

import numpy as np

from bnfold.data.batch import Batch
from bnfold.errors import InputError
from bnfold.graph.dtypes import Array

_FEWEST_DISTINCT = 8
# The length of each input's sketch. Distances between sketches are then within about 6% of the true ones.
_BUCKETS = 128
# Two samples are near copies if their distance is under this fraction of the distance expected between unrelated
# samples of the same magnitude, measured from the median or from zero. 0.3 is a correlation of over 0.9. Feature
# vectors of one class may be that close, so they need 0.1, which is a correlation of 0.99.
_NEAR, _NEAR_FOR_VECTORS = 0.3, 0.1
# Unrelated samples of d dimensions come within a fraction r of that distance with a probability of about r^d. So for
# few dimensions the fraction is lowered, until only this share of the samples are near copies by chance.
_BY_CHANCE = 0.01
# If all images show one scene, they all lie close to the median, and the test above misses them. So two images are also
# near copies if their distance is under this fraction of the spread of their own pixels.
_NEAR_IN_A_PICTURE = 0.05
# A sample is compared only with this many of the latest distinct samples, so that the time stays linear. The
# comparisons are made in blocks of the second size.
_MOST_COMPARED, _BLOCK = 2048, 256


class Sketches:
    """Collects a sketch and a hash of every sample, from which it tells which samples are distinct."""

    def __init__(self) -> None:
        self._sketches: list[Array] = []
        self._contrasts: list[Array] = []
        self._hashes: list[int] = []
        self._near = _NEAR_FOR_VECTORS

    def __len__(self) -> int:
        return len(self._hashes)

    def add(self, batch: Batch) -> None:
        inputs = [_as_numbers(batch.rows(name)) for name in batch.feeds]
        if any(rows.ndim > 2 for rows in inputs):
            self._near = _NEAR
        self._sketches.append(np.hstack([np.zeros((batch.count, 0), np.float32), *map(_sketch, inputs)]))
        self._contrasts.append(_contrast(inputs[0]) if len(inputs) == 1 else np.zeros(batch.count))
        self._hashes += (hash(tuple(rows[at].tobytes() for rows in inputs)) for at in range(batch.count))

    def distinct(self, keeps_near_copies: bool) -> Array:
        """Returns the indices of the samples that are not copies of earlier ones."""
        firsts = np.sort(np.unique(self._hashes, return_index=True)[1])
        if keeps_near_copies or len(firsts) < 2:
            return firsts
        sketches = np.concatenate(self._sketches, dtype=np.float64)[firsts]
        return np.asarray(firsts[_far_from_earlier(sketches, np.concatenate(self._contrasts)[firsts], self._near)])


def require_enough_samples(distinct: int, samples: int) -> None:
    """Raises InputError if too few of the samples are distinct to judge a goal."""
    if distinct >= _FEWEST_DISTINCT:
        return
    found = f"--inputs gives only {'one sample' if samples == 1 else f'{samples} samples'}"
    cure = "give different samples, at best 64 or more"
    if distinct < samples:
        found = f"the {samples} samples of --inputs are copies or near copies of only {distinct}, as video frames are"
        cure += "; if small differences are all that your data has, add --no-input-check"
    raise InputError(f"{found}, and judging a goal needs {_FEWEST_DISTINCT} distinct samples; {cure}")


def _as_numbers(rows: Array) -> Array:
    """Converts an input to finite float32 values that can be sketched.

    The distance between two token ids or strings means nothing, so each is mapped to a pseudo-random number.
    """
    if rows.dtype.kind in "OSU":
        rows = np.array([crc32(str(value).encode(errors="replace")) for value in rows.flat]).reshape(rows.shape)
    if rows.dtype in (np.int32, np.int64):
        return np.asarray(np.sin(np.square(rows % 1_000_003.0)), np.float32)
    values = rows.real.astype(np.float32, copy=False)
    return values if np.isfinite(values.sum()) else np.nan_to_num(values, posinf=0, neginf=0).clip(-1e30, 1e30)


@cache
def _signs(count: int) -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


def _sketch(rows: Array) -> Array:
    """Returns the count sketch of each sample."""
    flat = rows.reshape(len(rows), -1)
    width = flat.shape[1]
    # The length is rounded up to a power of two, so that few sign vectors are cached.
    signs = _signs(1 << width.bit_length())[:width]
    signed = np.pad(flat * signs, [(0, 0), (0, -width % _BUCKETS)])
    return np.asarray(signed.reshape(len(rows), -1, _BUCKETS).sum(1))


def _contrast(rows: Array) -> Array:
    """Returns each image's contrast: its variance times its number of values.

    The variance is taken along each of the last two axes in turn, and the lower result counts.
    """
    if rows.ndim < 3 or not rows.size:
        return np.zeros(len(rows))
    variances = [rows.var(axis).reshape(len(rows), -1).mean(1) for axis in (-2, -1)]
    return np.asarray(np.min(variances, 0) * rows[0].size, np.float64)


def _far_from_earlier(sketches: Array, contrasts: Array, most_share: float) -> list[int]:
    """Returns the positions of the sketches that are not near any earlier one that was kept."""
    sketches = sketches[:, sketches.std(0) > 0]
    # Buckets that vary widely are scaled down, so that they don't hide the others. Those that vary little are not
    # scaled up, which would magnify their noise.
    deviations = sketches.std(0)
    scaled = sketches / np.maximum(deviations, np.median(deviations) if deviations.size else 0)
    variances = scaled.var(0)
    effective_dimensions = variances.sum() ** 2 / np.square(variances).sum() if variances.size else 1
    share = min(most_share, (_BY_CHANCE / len(scaled)) ** (1 / effective_dimensions))
    centred = scaled - np.median(scaled, 0)
    limits = share**2 * np.minimum(np.square(centred).sum(1), np.square(scaled).sum(1))

    def are_near(rows: Array, columns: Array) -> Array:
        near = _are_within(centred, limits, rows, columns)
        if contrasts.any():
            near |= _are_within(sketches, _NEAR_IN_A_PICTURE**2 * contrasts, rows, columns)
        return near

    kept: list[int] = []
    for start in range(0, len(scaled), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(scaled)))
        block = block[~are_near(block, np.array(kept[-_MOST_COMPARED:], int)).any(1)]
        near = are_near(block, block)
        is_copy = np.zeros(len(block), bool)
        for at, index in enumerate(block.tolist()):
            if not is_copy[at]:
                kept.append(index)
                is_copy |= near[at]
    return kept


def _are_within(points: Array, limits: Array, rows: Array, columns: Array) -> Array:
    """Returns a mask that says which of the points at `rows` are near which of the points at `columns`.

    Points i and j are near if their squared distance is under `limits[i] + limits[j]`.
    """
    first, second = (np.square(points[side]).sum(1) - limits[side] for side in (rows, columns))
    return np.asarray(first[:, None] + second < 2 * points[rows] @ points[columns].T)
