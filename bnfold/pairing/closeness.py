"""Sums that grow a batch at a time, and the figures that they give: signal to noise, cosine and agreement."""

from math import inf, log10, sqrt
from string import ascii_letters
from typing import Any

import numpy as np

from bnfold.model.dtypes import Array
from bnfold.pairing.distance import as_array

# Replaces minus infinity, which JSON lacks: the result has a new NaN, or another shape.
WORST_DB = -999.0
# Values are widened a block at a time, so that no temporary is as large as a tensor.
_BLOCK = 1 << 16


def decibels(signal: float, noise: float) -> float:
    if noise <= 0:
        return inf
    return max(10 * (log10(signal) - log10(noise)), WORST_DB) if signal > 0 and noise < inf else WORST_DB


class Closeness:
    """Of one tensor in two models. Places where the original's value is not finite are left out."""

    def __init__(self) -> None:
        self.has_evidence = False
        self._signal = self._noise = self._product = self._other = 0.0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self.has_evidence, self._noise = True, inf
            return
        expected, actual = expected.reshape(-1), actual.reshape(-1)
        for start in range(0, expected.size, _BLOCK):
            first, second = (each[start : start + _BLOCK].astype(np.float64) for each in (expected, actual))
            if not (finite := np.isfinite(first)).all():
                first, second = first[finite], second[finite]
            gaps = second - first
            self.has_evidence |= bool(first.size)
            self._noise += float(np.nan_to_num(np.square(gaps).sum(), nan=inf, posinf=inf))
            self._signal += float(np.square(first).sum())
            self._product += float((first * second).sum())
            self._other += float(np.square(second).sum())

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


class RescaledCloseness(Closeness):
    """Of a tensor that equalization rescaled: each channel first gets the positive factor that fits it best.

    noise = sum(expected^2) - sum(expected * actual)^2 / sum(actual^2)
    """

    def __init__(self) -> None:
        super().__init__()
        # Those three sums for each channel, by the axis that the channels may lie on, and its size.
        self._sums: dict[tuple[int, int], Array] = {}

    def add(self, expected: Array, actual: Array) -> None:
        super().add(expected, actual)
        if expected.shape != actual.shape:
            return
        finite = np.isfinite(expected)
        first, second = (np.where(finite, each, 0).astype(np.float64) for each in (expected, actual))
        axes = ascii_letters[: first.ndim]
        for axis in {1 % first.ndim, first.ndim - 1}:
            pairs = (first, first), (first, second), (second, second)
            sums = np.array([np.einsum(f"{axes},{axes}->{axes[axis]}", *pair) for pair in pairs])
            self._sums[axis, first.shape[axis]] = sums + self._sums.get((axis, first.shape[axis]), 0)

    @property
    def snr_db(self) -> float:
        if self._noise == inf:
            return WORST_DB
        noise: dict[int, float] = {}
        for (axis, _), (signal, product, other) in self._sums.items():
            explained = np.square(product.clip(0)) / np.where(other > 0, other, 1)
            noise[axis] = noise.get(axis, 0) + float((signal - explained).clip(0).sum())
        return decibels(self._signal, min(noise.values()))


class Agreement:
    """How often two models choose the same class. It has no meaning unless every batch holds scores or labels."""

    def __init__(self) -> None:
        self._same = self._total = 0
        self._has_meaning = True

    def add(self, expected: Array, actual: Array) -> None:
        first, second = _choices(expected), _choices(actual)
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


def _choices(values: Array) -> Array | None:
    """Labels, or the top class of scores: a row for each sample, whatever axes of size 1 it has besides."""
    if values.dtype in (np.int32, np.int64):
        return values
    rows = values[None] if values.ndim == 1 else values
    if not rows.size or sum(size > 1 for size in rows.shape[1:]) != 1:
        return None
    scores = rows.reshape(len(rows), -1).astype(np.float64)
    return np.where(np.isnan(scores).any(1), -1, scores.argmax(1))
