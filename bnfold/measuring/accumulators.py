"""Accumulates the error between two models' values of a tensor, batch by batch, for its SNR and cosine similarity."""

from collections.abc import Iterable, Iterator
from itertools import product
from math import inf, log10, prod, sqrt
from typing import Any
from zlib import crc32

import numpy as np

from bnfold.graph.dtypes import Array
from bnfold.graph.tensors import BLOCK_VALUES
from bnfold.measuring.pairing.distance import as_array
from bnfold.measuring.result import WORST_DB, Problem

# A block with less signal than this has values below 4e-9. Their squared errors could underflow in float32.
_SMALLEST_FLOAT32_SUM = 1e-12


def decibels(signal: float, noise: float) -> float:
    """The signal-to-noise ratio (SNR) in dB: infinite if there is no noise, and never below WORST_DB."""
    if noise <= 0:
        return inf
    return max(10 * (log10(signal) - log10(noise)), WORST_DB) if signal > 0 and noise < inf else WORST_DB


def blocks_of(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Yield indices that cut an [outer, channels, inner] array into small blocks, each with all of the channels."""
    outer, channels, inner = shape
    width = min(inner, max(1, BLOCK_VALUES // channels))
    height = max(1, BLOCK_VALUES // (channels * width))
    for row, column in product(range(0, outer, height), range(0, inner, width)):
        yield np.s_[row : row + height, :, column : column + width]


class ErrorAccumulator:
    """Running sums of one tensor's error, over the whole tensor or, with `axis`, for each index of that axis.

    With error = actual - expected, `signal` sums expected^2, `noise` sums error^2, and `cross` sums expected * error.
    `nonzero` counts the expected values that are not zero. Elements whose expected value is not finite are skipped.
    Summing `in_float32` is faster, and accurate to 0.001 dB.
    """

    def __init__(self, axis: int | None = None, size: int = 1, in_float32: bool = False) -> None:
        self.axis = axis
        self.size = size
        self._in_float32 = in_float32
        self.problem: Problem | None = None
        self.has_evidence = False
        self.signal, self.noise, self.cross, self.nonzero = self._sums = np.zeros((4, size))

    def add(self, expected: Array, actual: Array) -> "ErrorAccumulator":
        if expected.shape != actual.shape:
            self.problem = self.problem or "another shape"
            self.has_evidence = True
            self.noise[:] = inf
        elif expected.size:
            shape = (-1, 1, 1) if self.axis is None else (-1, self.size, prod(expected.shape[self.axis + 1 :]))
            expected, actual = expected.reshape(shape), actual.reshape(shape)
            with np.errstate(all="ignore"):  # NumPy's error state is per thread
                for index in blocks_of(expected.shape):
                    self._add_block(expected[index], actual[index])
        return self

    def _add_block(self, expected: Array, actual: Array) -> None:
        if self._in_float32 and expected.dtype == actual.dtype == np.float32:
            sums = _sums_of(expected, actual)
            if np.isfinite(sums).all() and sums[0].sum() > _SMALLEST_FLOAT32_SUM:
                self._sums[:3] += sums
                self.has_evidence = True
                return
        first, second = expected.astype(np.float64), actual.astype(np.float64)
        finite = np.isfinite(first)
        if (np.isnan(second) & ~np.isnan(first)).any():
            self.problem = "NaN"
            self.noise[:] = inf
        elif not np.isfinite(second[finite]).all() and self.problem != "NaN":
            self.problem = "infinity"
        first[~finite] = second[~finite] = 0
        self._sums[:3] += np.nan_to_num(_sums_of(first, second), nan=inf, posinf=inf, neginf=inf)
        self.nonzero += np.count_nonzero(first, (0, 2))
        self.has_evidence |= bool(self.problem or finite.any())

    def snr_db(self) -> float:
        """The SNR without subtracting a mean, as used for inner tensors: 10 log10(sum(expected^2) / sum(error^2))."""
        return decibels(float(self.signal.sum()), float(self.noise.sum()))

    @property
    def cosine(self) -> float:
        signal, noise, cross = map(float, self._sums[:3].sum(1))
        norms = sqrt(signal) * sqrt(max(0, signal + 2 * cross + noise))
        if noise in (0, inf) or not 0 < norms < inf:
            return float(noise == 0)
        return max(-1.0, min(1.0, (signal + cross) / norms))


def rescaled_snr_db(accumulators: Iterable[ErrorAccumulator]) -> float | None:
    """The SNR of a tensor whose channels were rescaled by equalization, after fitting a positive factor to each.

    There is one accumulator for each axis that may hold the channels, and the highest SNR is returned. Fitting a factor
    to a channel's n nonzero values hides part of their error, so the noise is multiplied by n / (n - 1). Returns None
    if most of the signal is in channels that have only one nonzero value.
    """
    by_axis: dict[int | None, Array] = {}
    for sums in accumulators:
        if sums.noise.sum() == inf:
            return WORST_DB
        signal, noise, cross, count = (
            row[sums.nonzero > 1] for row in (sums.signal, sums.noise, sums.cross, sums.nonzero)
        )
        fits = signal + cross > 0
        unexplained = (signal * noise - cross**2).clip(0) / np.where(fits, signal + 2 * cross + noise, 1)
        noise = np.where(fits, unexplained * count / (count - 1), signal)
        by_axis[sums.axis] = np.array([signal.sum(), noise.sum(), sums.signal.sum()]) + by_axis.get(sums.axis, 0)
    if not by_axis or any(signal < whole / 2 for signal, _, whole in by_axis.values()):
        return None
    return max(decibels(signal, noise) for signal, noise, _ in by_axis.values())


def numbers_in(value: Any) -> Array | None:
    """Convert a runtime value to a numeric array, replacing strings by hashes. Returns None if it was not computed."""
    values = as_array(value)
    if values is None or values.dtype.kind not in "OSU":
        return values
    labels = [crc32(str(text).encode(errors="replace")) + 1 for text in values.flat]
    return np.array(labels, np.int64).reshape(values.shape)


def _sums_of(expected: Array, actual: Array) -> Array:
    """For each channel, the sums of expected^2, error^2 and expected * error."""
    # np.dot would start BLAS threads, which compete with onnxruntime's.
    errors = actual - expected
    return np.array(
        [np.einsum("oci,oci->c", *pair) for pair in ((expected, expected), (errors, errors), (expected, errors))]
    )
