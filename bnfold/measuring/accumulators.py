"""Sums of two models' values of a tensor, which grow a batch at a time. They give the noise and the cosine."""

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

# A block with less signal has values below 4e-9, and the squares of their errors come near float32's underflow.
_SMALLEST_FLOAT32_SUM = 1e-12


def decibels(signal: float, noise: float) -> float:
    if noise <= 0:
        return inf
    return max(10 * (log10(signal) - log10(noise)), WORST_DB) if signal > 0 and noise < inf else WORST_DB


def blocks_of(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Indices that cut an array of [outer, channels, inner] into small blocks, each of which has all channels."""
    outer, channels, inner = shape
    width = min(inner, max(1, BLOCK_VALUES // channels))
    height = max(1, BLOCK_VALUES // (channels * width))
    for row, column in product(range(0, outer, height), range(0, inner, width)):
        yield np.s_[row : row + height, :, column : column + width]


class ErrorAccumulator:
    """For one tensor in two models: sums over the whole tensor or, with `axis`, for each index of that axis.

    With error = actual - expected, `signal` sums expected^2, `noise` error^2, and `cross` expected * error. `nonzero`
    counts expected values. Places where the expected value is not finite are left out.
    """

    def __init__(self, axis: int | None = None, size: int = 1, in_float32: bool = False) -> None:
        """`in_float32` is quicker, and good to a thousandth of a decibel."""
        self.axis, self.size, self._in_float32 = axis, size, in_float32
        self.problem: Problem | None = None
        self.has_evidence = False
        self.signal, self.noise, self.cross, self.nonzero = self._sums = np.zeros((4, size))

    def add(self, expected: Array, actual: Array) -> "ErrorAccumulator":
        if expected.shape != actual.shape:
            self.problem, self.has_evidence, self.noise[:] = self.problem or "another shape", True, inf
        elif expected.size:
            shape = (-1, 1, 1) if self.axis is None else (-1, self.size, prod(expected.shape[self.axis + 1 :]))
            expected, actual = expected.reshape(shape), actual.reshape(shape)
            with np.errstate(all="ignore"):  # each thread has its own setting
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
            self.problem, self.noise[:] = "NaN", inf
        elif not np.isfinite(second[finite]).all() and self.problem != "NaN":
            self.problem = "infinity"
        first[~finite] = second[~finite] = 0
        self._sums[:3] += np.nan_to_num(_sums_of(first, second), nan=inf, posinf=inf, neginf=inf)
        self.nonzero += np.count_nonzero(first, (0, 2))
        self.has_evidence |= bool(self.problem or finite.any())

    def snr_db(self) -> float:
        """About zero, as inner tensors are measured: 10 log10(sum(expected^2) / sum((actual - expected)^2))"""
        return decibels(float(self.signal.sum()), float(self.noise.sum()))

    @property
    def cosine(self) -> float:
        signal, noise, cross = map(float, self._sums[:3].sum(1))
        norms = sqrt(signal) * sqrt(max(0, signal + 2 * cross + noise))
        if noise in (0, inf) or not 0 < norms < inf:
            return float(noise == 0)
        return max(-1.0, min(1.0, (signal + cross) / norms))


def rescaled_snr_db(accumulators: Iterable[ErrorAccumulator]) -> float | None:
    """For a tensor that equalization rescaled: each channel first gets the positive factor that fits it best.

    There is an accumulator for each axis that the channels may lie on. The factor absorbs the error of one of a
    channel's n values, so its noise counts n / (n - 1) times. None if most of the signal is in channels of one value.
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
    """A string counts as a label: a number that only equal strings share. None for a value that was not computed."""
    values = as_array(value)
    if values is None or values.dtype.kind not in "OSU":
        return values
    labels = [crc32(str(text).encode(errors="replace")) + 1 for text in values.flat]
    return np.array(labels, np.int64).reshape(values.shape)


def _sums_of(expected: Array, actual: Array) -> Array:
    # np.dot would start BLAS threads, which take the processor from onnxruntime's.
    errors = actual - expected
    return np.array(
        [np.einsum("oci,oci->c", *pair) for pair in ((expected, expected), (errors, errors), (expected, errors))]
    )
