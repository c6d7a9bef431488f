"""The noise that int8 is predicted to add, as a function of the scales, and the scales that make it least.

Each quantized tensor, of weights or of activations, is one term:

    step^2 / 12 * sum over groups of (sum over o of harm[o] / s[o]^2) * (sum over i of energy[i] * s[i]^2)

Its step is the sum of one or two peaks, each the largest of magnitude * s[o] / s[i] over some entries. Weights have one
peak and 127 steps. An activation has a peak on each side of zero, 255 steps, and no i. All this is convex in log s.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnfold.equalization.matrices import Entries
from bnfold.equalization.network import FOREIGN, Layer, Network
from bnfold.equalization.statistics import Statistics
from bnfold.model.dtypes import Array

WEIGHT_STEPS, _ACTIVATION_STEPS = 127, 255
# A weight's error times the mean of its input is the same at every pixel, so no later average weakens it.
COHERENT = 4
# A maximum has no slope for all entries but one, so a norm of this order stands in for it.
_ORDER = 16
_MOMENTUM, _LARGEST_MOVE = 0.7, 0.1
_TINY = 1e-150


class Limits(NamedTuple):
    """The interval of each log scale."""

    low: Array
    high: Array


class Term(NamedTuple):
    """`harm` and `energy` have a row for each group, and so have the channels `outputs` and `inputs`."""

    peaks: list[Entries]
    outputs: Array
    harm: Array
    inputs: Array
    energy: Array


def weight_term(layer: Layer, entries: Entries, statistics: Statistics, harm: Array) -> Term:
    groups, _, _, taps = layer.matrix.shape
    inputs, outputs = layer.inputs.reshape(groups, -1), layer.outputs.reshape(groups, -1)
    energy = statistics.variance[inputs] + (1 + COHERENT) * statistics.mean[inputs] ** 2
    peak = Entries(layer.outputs[entries.outputs], layer.inputs[entries.inputs], entries.magnitudes / WEIGHT_STEPS)
    return Term([peak], outputs, harm[outputs], inputs, energy * taps * layer.matrix.density)


def activation_term(channels: Array, statistics: Statistics, harm: Array) -> Term:
    values, nothing = statistics.values[channels], np.full(len(channels), FOREIGN)
    reaches = [np.maximum(each, 0, dtype=np.float64) for each in (values.max(1), -values.min(1))]
    peaks = [Entries(channels, nothing, reach / _ACTIVATION_STEPS) for reach in reaches]
    return Term(peaks, channels[None], harm[channels][None], nothing[None, :1], np.ones((1, 1)))


@dataclass
class _Runs:
    """Arrays of unequal length, end to end, so that one call works on all of them."""

    lengths: Array

    def __post_init__(self) -> None:
        self._starts = np.cumsum(self.lengths) - self.lengths

    def reduce(self, function: np.ufunc, values: Array) -> Array:
        return np.asarray(function.reduceat(values, self._starts))

    def spread(self, values: Array) -> Array:
        return np.repeat(values, self.lengths)


class Noise:
    """The sum of some terms. Its argument is the log of each scale."""

    def __init__(self, network: Network, terms: Sequence[Term]) -> None:
        def scales(parts: Iterator[Array]) -> Array:
            return np.asarray(network.scale_of[np.concatenate(list(parts), axis=None)])

        def row_lengths(arrays: Iterator[Array]) -> _Runs:
            return _Runs(np.concatenate([np.full(len(each), each.shape[1]) for each in arrays]))

        peaks = [_without_zeros(peak) for term in terms for peak in term.peaks]
        self._count = network.scale_count
        self._rows, self._columns = scales(peak.outputs for peak in peaks), scales(peak.inputs for peak in peaks)
        self._log_magnitudes = np.log(np.concatenate([peak.magnitudes for peak in peaks]) + _TINY)
        self._entries_of_peaks = _Runs(np.array([len(peak.magnitudes) for peak in peaks]))
        self._peaks_of_terms = _Runs(np.array([len(term.peaks) for term in terms]))
        self._groups_of_terms = _Runs(np.array([len(term.outputs) for term in terms]))
        self._outputs, self._inputs = scales(term.outputs for term in terms), scales(term.inputs for term in terms)
        self._outputs_of_groups = row_lengths(term.outputs for term in terms)
        self._inputs_of_groups = row_lengths(term.inputs for term in terms)
        self._harm = np.concatenate([term.harm for term in terms], axis=None)
        self._energy = np.concatenate([term.energy for term in terms], axis=None)

    def at(self, logs: Array) -> tuple[Array, Array, Array]:
        """Each term's noise; and for each scale, a >= 0 and b >= 0 with  d noise / d log s = 2 * (b - a)."""
        entries, squares = self._entries_of_peaks, np.exp(2 * logs)
        sizes = self._log_magnitudes + logs[self._rows] - logs[self._columns]
        largest = entries.reduce(np.maximum, sizes)
        powers = np.exp(_ORDER * np.maximum(sizes - entries.spread(largest), -20))
        sums = entries.reduce(np.add, powers)
        peaks = np.exp(largest) * sums ** (1 / _ORDER)
        steps = self._peaks_of_terms.reduce(np.add, peaks)

        harms, energies = self._harm / squares[self._outputs], self._energy * squares[self._inputs]
        harm, energy = self._outputs_of_groups.reduce(np.add, harms), self._inputs_of_groups.reduce(np.add, energies)
        variances = self._groups_of_terms.spread(steps**2 / 12)
        noise = self._groups_of_terms.reduce(np.add, variances * harm * energy)

        by_entry = powers * entries.spread(self._peaks_of_terms.spread(noise / steps) * peaks / sums)
        by_output = harms * self._outputs_of_groups.spread(variances * energy)
        by_input = energies * self._inputs_of_groups.spread(variances * harm)
        up = np.bincount(self._outputs, by_output, self._count) + np.bincount(self._columns, by_entry, self._count)
        down = np.bincount(self._inputs, by_input, self._count) + np.bincount(self._rows, by_entry, self._count)
        return noise, up, down

    def minimize(self, logs: Array, limits: Limits, steps: int) -> Array:
        """log s += log(a / b) / (2 * order), with momentum. No pull grows faster than s^order, so this is stable."""
        logs, velocity = logs.clip(*limits), np.zeros(self._count)
        for _ in range(steps):
            _, up, down = self.at(logs)
            move = np.nan_to_num(np.log(up + _TINY) - np.log(down + _TINY)) / (2 * _ORDER)
            velocity = _MOMENTUM * velocity + move.clip(-_LARGEST_MOVE, _LARGEST_MOVE)
            logs = (logs + velocity).clip(*limits)
        return logs


def _without_zeros(peak: Entries) -> Entries:
    """Most entries of a Relu's lower peak are zero. One always stays, so that no run is empty."""
    kept = (peak.magnitudes > 0) | (np.arange(len(peak.magnitudes)) == 0)
    return Entries(*(each[kept] for each in peak))
