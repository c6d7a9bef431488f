"""Sums that grow a batch at a time, and the figures that they give: signal to noise, cosine and agreement."""

from collections.abc import Container
from math import inf, isfinite, log10, sqrt
from string import ascii_letters
from typing import Any

import numpy as np

from bnfold.model.dtypes import Array
from bnfold.pairing.distance import as_array
from bnfold.results import WORST_DB, Problem

# Values are widened a block at a time, so that no temporary is as large as a tensor.
_BLOCK = 1 << 16
# Below this, float32 loses the squares of small errors.
_SMALLEST_FLOAT32_SUM = 1e-12


def decibels(signal: float, noise: float) -> float:
    if noise <= 0:
        return inf
    return max(10 * (log10(signal) - log10(noise)), WORST_DB) if signal > 0 and noise < inf else WORST_DB


class Closeness:
    """Of one tensor in two models. Places where the original's value is not finite are left out."""

    def __init__(self) -> None:
        self.problem: Problem | None = None
        self._count = 0
        self._signal = self._noise = self._product = self._other = 0.0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self.problem, self._noise = self.problem or "another shape", inf
            return
        expected, actual = expected.reshape(-1), actual.reshape(-1)
        for start in range(0, expected.size, _BLOCK):
            self._add_block(expected[start : start + _BLOCK], actual[start : start + _BLOCK])

    def _add_block(self, expected: Array, actual: Array) -> None:
        first, second = expected.astype(np.float64), actual.astype(np.float64)
        if not (finite := np.isfinite(first)).all():
            first, second = first[finite], second[finite]
        gaps = second - first
        noise = _dot(gaps, gaps)
        if not isfinite(noise) and not np.isfinite(second).all() and self.problem != "NaN":
            self.problem = "NaN" if np.isnan(second).any() else "infinity"
        self._count += first.size
        self._noise += noise if isfinite(noise) else inf
        self._signal += _dot(first, first)
        self._product += _dot(first, second)
        self._other += _dot(second, second)

    @property
    def has_evidence(self) -> bool:
        return bool(self._count or self.problem)

    @property
    def snr_db(self) -> float:
        """10 log10(sum(expected^2) / sum((actual - expected)^2))"""
        return decibels(self._signal, self._noise)

    @property
    def cosine(self) -> float:
        norms = sqrt(self._signal) * sqrt(self._other)
        if self._noise in (0, inf) or not 0 < norms < inf:
            return float(self._noise == 0)
        return max(-1.0, min(1.0, self._product / norms))


class InnerCloseness(Closeness):
    """Of an inner tensor. There are many of those, so the sums are in float32 wherever that holds them."""

    def _add_block(self, expected: Array, actual: Array) -> None:
        if expected.dtype == actual.dtype == np.float32:
            gaps = actual - expected
            signal, noise = _dot(expected, expected), _dot(gaps, gaps)
            if signal > _SMALLEST_FLOAT32_SUM and isfinite(signal + noise):
                self._count, self._signal, self._noise = (
                    self._count + gaps.size,
                    self._signal + signal,
                    self._noise + noise,
                )
                return
        super()._add_block(expected, actual)


class RescaledCloseness(InnerCloseness):
    """Of a tensor that equalization rescaled: each channel first gets the positive factor that fits it best.

    noise = (sum(expected^2) - sum(expected * actual)^2 / sum(actual^2)) * n / (n - 1)

    The factor absorbs the error of one of the channel's n values. So a channel with only one value is no evidence.
    """

    def __init__(self) -> None:
        super().__init__()
        # Those three sums and n for each channel, by the axis that the channels may lie on, and its size.
        self._sums: dict[tuple[int, int], Array] = {}

    def add(self, expected: Array, actual: Array) -> None:
        super().add(expected, actual)
        if expected.shape != actual.shape:
            return
        finite = np.isfinite(expected)
        first, second = (np.where(finite, each, 0).astype(np.float64) for each in (expected, actual))
        axes = ascii_letters[: first.ndim]
        candidates = {1 % first.ndim, first.ndim - 1}
        for axis in {each for each in candidates if first.shape[each] > 1} or candidates:
            pairs = (first, first), (first, second), (second, second)
            sums = [np.einsum(f"{axes},{axes}->{axes[axis]}", *pair) for pair in pairs]
            counts = np.count_nonzero(first, tuple(each for each in range(first.ndim) if each != axis))
            key = axis, first.shape[axis]
            self._sums[key] = np.array([*sums, counts]) + self._sums.get(key, 0)

    @property
    def has_evidence(self) -> bool:
        enough = all(signal >= self._signal / 2 for signal, _ in self._by_axis())
        return bool(self.problem) or (super().has_evidence and enough)

    @property
    def snr_db(self) -> float:
        return WORST_DB if self._noise == inf else max(decibels(*sums) for sums in self._by_axis())

    def _by_axis(self) -> list[tuple[float, float]]:
        """The signal and the noise of the channels that have several values."""
        found: dict[int, Array] = {}
        for (axis, _), sums in self._sums.items():
            signal, product, other, count = sums[:, sums[3] > 1]
            explained = np.square(product.clip(0)) / np.where(other > 0, other, 1)
            noise = (signal - explained).clip(0) * np.where(explained > 0, count / (count - 1), 1)
            found[axis] = np.array([signal.sum(), noise.sum()]) + found.get(axis, 0)
        return [(float(signal), float(noise)) for signal, noise in found.values()]


class Agreement:
    """How often two models choose the same class. It has no meaning unless every batch holds scores or labels."""

    def __init__(self) -> None:
        self._same = self._total = 0
        self._has_meaning = True

    def add(self, expected: Array, actual: Array, batch_sizes: Container[int]) -> None:
        """`batch_sizes` are the lengths of the inputs' first axes."""
        first, second = _choices(expected, batch_sizes), _choices(actual, batch_sizes)
        if first is None:
            self._has_meaning = False
            return
        self._total += first.size
        if second is not None and expected.shape == actual.shape:
            self._same += int((first == second).sum())

    @property
    def share(self) -> float | None:
        return self._same / self._total if self._has_meaning and self._total else None


def numbers_in(value: Any) -> Array | None:
    """None for strings, and for a value that could not be computed."""
    values = as_array(value)
    return None if values is None or values.dtype.kind in "OSU" else values


def _dot(first: Array, second: Array) -> float:
    # np.dot would start BLAS threads, which take the processor from onnxruntime's.
    return float(np.einsum("i,i->", first, second))


def _choices(values: Array, batch_sizes: Container[int]) -> Array | None:
    """Labels, or the top class of scores: a row for each sample, whatever axes of size 1 it has besides."""
    if values.dtype in (np.int32, np.int64):
        return values
    rows = values[None] if values.ndim == 1 else values
    if not rows.size or sum(size > 1 for size in rows.shape[1:]) != 1:
        return None
    scores = rows.reshape(len(rows), -1).astype(np.float64)
    if len(scores) == 1 and scores.size in batch_sizes:
        return None  # one score for each sample
    return np.where(np.isnan(scores).any(1), -1, scores.argmax(1))
