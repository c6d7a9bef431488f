"""Finds the samples that are copies or near copies of earlier ones, as neighbouring frames of a video are.

Each sample is reduced to a short sketch that keeps distances: its values get random signs, and are summed in buckets.
"""

from functools import cache
from zlib import crc32

import numpy as np

from bnfold.data.batch import Batch
from bnfold.errors import InputError
from bnfold.graph.dtypes import Array

_FEWEST_DISTINCT = 8
# For each input. The sketches' distances are then within about 6% of the samples' own.
_BUCKETS = 128
# Two samples are near copies if their distance is under this share of that of two unrelated samples as far from the
# median, or from zero.
# That is a correlation of over 0.9. Plain vectors of one class may lie as close, so they need 0.99.
_NEAR, _NEAR_FOR_VECTORS = 0.3, 0.1
# Unrelated samples of d values come within a share r by chance about r^d of the time. So samples of few values must
# be nearer, until chance makes only this share of them near copies.
_BY_CHANCE = 0.01
# If all pictures show one scene, they lie around the median. So pictures are also near copies if they differ by less
# than this share of what their own pixels do.
_NEAR_IN_A_PICTURE = 0.05
# A sample is compared with this many of the latest distinct ones, a block at a time, so that the time stays linear.
_MOST_COMPARED, _BLOCK = 2048, 256


class Sketches:
    def __init__(self) -> None:
        self._sketches, self._contrasts, self._hashes = list[Array](), list[Array](), list[int]()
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
        """The indices of the samples that are no copy of an earlier one."""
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
    """Tokens and strings are only equal or not, so each gets a number that looks random."""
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
    flat = rows.reshape(len(rows), -1)
    # A power of two, so that few sizes are cached.
    signed = np.pad(
        flat * _signs(1 << flat.shape[1].bit_length())[: flat.shape[1]], [(0, 0), (0, -flat.shape[1] % _BUCKETS)]
    )
    return np.asarray(signed.reshape(len(rows), -1, _BUCKETS).sum(1))


def _contrast(rows: Array) -> Array:
    """For each picture, the sum of its pixels' squared deviations, along the last or the last but one axis."""
    if rows.ndim < 3 or not rows.size:
        return np.zeros(len(rows))
    variances = [rows.var(axis).reshape(len(rows), -1).mean(1) for axis in (-2, -1)]
    return np.asarray(np.min(variances, 0) * rows[0].size, np.float64)


def _far_from_earlier(sketches: Array, contrasts: Array, most_share: float) -> list[int]:
    sketches = sketches[:, sketches.std(0) > 0]
    # Large values are scaled down, so that they don't hide the others. Scaling small ones up would magnify their noise.
    deviations = sketches.std(0)
    scaled = sketches / np.maximum(deviations, np.median(deviations) if deviations.size else 0)
    variances = scaled.var(0)
    dimensions = variances.sum() ** 2 / np.square(variances).sum() if variances.size else 1
    share = min(most_share, (_BY_CHANCE / len(scaled)) ** (1 / dimensions))
    centred = scaled - np.median(scaled, 0)
    limits = share**2 * np.minimum(np.square(centred).sum(1), np.square(scaled).sum(1))

    def are_near(rows: Array, columns: Array) -> Array:
        near = _are_within(centred, limits, rows, columns)
        return (
            near | _are_within(sketches, _NEAR_IN_A_PICTURE**2 * contrasts, rows, columns) if contrasts.any() else near
        )

    kept: list[int] = []
    for start in range(0, len(scaled), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(scaled)))
        block = block[~are_near(block, np.array(kept[-_MOST_COMPARED:], int)).any(1)]
        near, is_copy = are_near(block, block), np.zeros(len(block), bool)
        for at, index in enumerate(block.tolist()):
            if not is_copy[at]:
                kept.append(index)
                is_copy |= near[at]
    return kept


def _are_within(points: Array, limits: Array, rows: Array, columns: Array) -> Array:
    """For each pair of a row and a column, whether their points' squared distance is under the sum of their limits."""
    first, second = (np.square(points[side]).sum(1) - limits[side] for side in (rows, columns))
    return np.asarray(first[:, None] + second < 2 * points[rows] @ points[columns].T)
