"""Predicts the noise that int8 adds, as a function of the scales s, and minimizes it.

Each quantized tensor, of weights or of activations, adds one term:

    step^2 / 12 * sum over groups of (sum over o of sensitivity[o] / s[o]^2) * (sum over i of energy[i] * s[i]^2)

o and i run over a layer's output and input channels. `sensitivity` is how much a channel's noise affects the model's
outputs, and `energy` is an input's mean square, with extra weight on its mean.

`step` is the quantization scale. For weights it is max(|W[o, i]| * s[o] / s[i]) / 127. For an activation it is the
width of its range, including zero, over 255, and the sum over i is 1. The total is convex in log s.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnfold.fusion.equalization.matrices import Entries
from bnfold.fusion.equalization.network import UNTRACKED, ChannelNetwork, LinearStep
from bnfold.fusion.equalization.statistics import Statistics
from bnfold.graph.dtypes import Array

WEIGHT_STEPS, _ACTIVATION_STEPS = 127, 255
# Extra weight for an input's mean: the error that it causes is the same at every pixel, so pooling doesn't reduce it.
_MEAN_WEIGHT = 4
# A maximum has a gradient for only one entry, so it is approximated by a p-norm of this order.
_ORDER = 16
_MOMENTUM, _LARGEST_MOVE = 0.7, 0.1
_TINY = 1e-150
_SPARE_BINS = 8


class ScaleLimits(NamedTuple):
    """The lower and upper limit of each scale's logarithm."""

    low: Array
    high: Array


class NoiseTerm(NamedTuple):
    """The noise from quantizing one tensor, held as the parts of the formula at the top of this module.

    `outputs` and `inputs` hold channel numbers. All fields except `maxima` have the shape [groups, channels per group].
    """

    maxima: list[Entries]
    outputs: Array
    sensitivity: Array
    inputs: Array
    energy: Array


def weight_term(layer: LinearStep, entries: Entries, statistics: Statistics, sensitivity: Array) -> NoiseTerm:
    """The noise from quantizing a layer's weights with one scale."""
    groups, _, _, taps = layer.matrix.shape
    inputs = layer.inputs.reshape(groups, -1)
    outputs = layer.outputs.reshape(groups, -1)
    energy = statistics.variance[inputs] + (1 + _MEAN_WEIGHT) * statistics.mean[inputs] ** 2
    maximum = Entries(layer.outputs[entries.outputs], layer.inputs[entries.inputs], entries.magnitudes / WEIGHT_STEPS)
    return NoiseTerm([maximum], outputs, sensitivity[outputs], inputs, energy * taps * layer.matrix.density)


def activation_term(channels: Array, statistics: Statistics, sensitivity: Array) -> NoiseTerm:
    """The noise from quantizing an activation tensor with one scale."""
    values = statistics.values[channels]
    nothing = np.full(len(channels), UNTRACKED)
    reaches = [np.maximum(side, 0, dtype=np.float64) for side in (values.max(1), -values.min(1))]
    maxima = [Entries(channels, nothing, reach / _ACTIVATION_STEPS) for reach in reaches]
    return NoiseTerm(maxima, channels[None], sensitivity[channels][None], nothing[None, :1], np.ones((1, 1)))


@dataclass
class _Runs:
    """The lengths of arrays that are stored end to end, so that one NumPy call can work on all of them."""

    lengths: Array

    def __post_init__(self) -> None:
        self._starts = np.cumsum(self.lengths) - self.lengths

    def reduce(self, function: np.ufunc, values: Array) -> Array:
        return np.asarray(function.reduceat(values, self._starts))

    def spread(self, values: Array) -> Array:
        return np.repeat(values, self.lengths)


class _ScaleIndices:
    """An index array that says which scale belongs to each element of a long array, for gathers and scatter-adds."""

    def __init__(self, numbers: Array, count: int) -> None:
        self._numbers, self._count = numbers, count
        # Adding to the same bin repeatedly is slow. Most values have the pinned scale 0, so they go to spare bins.
        self._bins = np.where(numbers == 0, count + np.arange(len(numbers)) % _SPARE_BINS, numbers)

    def gather(self, by_scale: Array) -> Array:
        return by_scale.take(self._numbers, mode="wrap")  # the mode that checks no index

    def sums(self, values: Array) -> Array:
        """For each scale, sum the elements of `values` that belong to it. Scale 0, which is fixed at 1, gets 0."""
        totals = np.zeros(self._count + _SPARE_BINS)
        np.add.at(totals, self._bins, values)
        return totals[: self._count]


class NoiseModel:
    """The total predicted noise of some terms, as a function of the logarithms of the scales."""

    def __init__(self, network: ChannelNetwork, terms: Sequence[NoiseTerm]) -> None:
        def scales(parts: Iterator[Array]) -> _ScaleIndices:
            return _ScaleIndices(network.scale_of[np.concatenate(list(parts), axis=None)], self._count)

        def row_lengths(arrays: Iterator[Array]) -> _Runs:
            return _Runs(np.concatenate([np.full(len(rows), rows.shape[1]) for rows in arrays]))

        maxima = [_without_zeros(maximum) for term in terms for maximum in term.maxima]
        self._count = network.scale_count
        self._rows = scales(maximum.outputs for maximum in maxima)
        self._columns = scales(maximum.inputs for maximum in maxima)
        self._log_magnitudes = np.log(np.concatenate([maximum.magnitudes for maximum in maxima]) + _TINY)
        self._entries_of_maxima = _Runs(np.array([len(maximum.magnitudes) for maximum in maxima]))
        self._maxima_of_terms = _Runs(np.array([len(term.maxima) for term in terms]))
        self._groups_of_terms = _Runs(np.array([len(term.outputs) for term in terms]))
        self._outputs, self._inputs = scales(term.outputs for term in terms), scales(term.inputs for term in terms)
        self._outputs_of_groups = row_lengths(term.outputs for term in terms)
        self._inputs_of_groups = row_lengths(term.inputs for term in terms)
        self._sensitivity = np.concatenate([term.sensitivity for term in terms], axis=None)
        self._energy = np.concatenate([term.energy for term in terms], axis=None)

    def at(self, logs: Array) -> tuple[Array, Array, Array]:
        """Return each term's noise, and the gradient as two non-negative parts, `up` and `down`.

        For each free scale, d noise / d log s = 2 * (down - up).
        """
        entries = self._entries_of_maxima
        squares = np.exp(2 * logs)
        # In place, since there are many entries and this runs hundreds of times.
        sizes = self._rows.gather(logs)
        sizes += self._log_magnitudes
        sizes -= self._columns.gather(logs)
        largest = entries.reduce(np.maximum, sizes)
        sizes -= entries.spread(largest)
        sizes *= _ORDER
        powers = np.exp(sizes.clip(-20 * _ORDER, 0, out=sizes), out=sizes)
        sums = entries.reduce(np.add, powers)
        maxima = np.exp(largest) * sums ** (1 / _ORDER)
        steps = self._maxima_of_terms.reduce(np.add, maxima)

        sensitivities = self._sensitivity / self._outputs.gather(squares)
        energies = self._energy * self._inputs.gather(squares)
        sensitivity = self._outputs_of_groups.reduce(np.add, sensitivities)
        energy = self._inputs_of_groups.reduce(np.add, energies)
        variances = self._groups_of_terms.spread(steps**2 / 12)
        noise = self._groups_of_terms.reduce(np.add, variances * sensitivity * energy)

        powers *= entries.spread(self._maxima_of_terms.spread(noise / steps) * maxima / sums)
        sensitivities *= self._outputs_of_groups.spread(variances * energy)
        energies *= self._inputs_of_groups.spread(variances * sensitivity)
        up = self._outputs.sums(sensitivities) + self._columns.sums(powers)
        down = self._inputs.sums(energies) + self._rows.sums(powers)
        return noise, up, down

    def minimize(self, logs: Array, limits: ScaleLimits, steps: int) -> Array:
        """Minimize the noise within the limits, starting from `logs`, and return the new log scales.

        Each iteration adds log(up / down) / (2 * p) to log s, with momentum. `up` and `down` come from `at`, and p is
        the order of the norm that approximates a maximum. This is stable, because no gradient grows faster than s^p.
        """
        logs = logs.clip(*limits)
        velocity = np.zeros(self._count)
        for _ in range(steps):
            _, up, down = self.at(logs)
            move = np.nan_to_num(np.log(up + _TINY) - np.log(down + _TINY)) / (2 * _ORDER)
            velocity = _MOMENTUM * velocity + move.clip(-_LARGEST_MOVE, _LARGEST_MOVE)
            logs = (logs + velocity).clip(*limits)
        return logs


def _without_zeros(maximum: Entries) -> Entries:
    """Drop the entries of magnitude zero, which are common on the negative side of a Relu's range.

    The first entry is always kept, so that the result is never empty.
    """
    kept = (maximum.magnitudes > 0) | (np.arange(len(maximum.magnitudes)) == 0)
    return Entries(*(field[kept] for field in maximum))
