"""Accumulates the signal and noise of one measured tensor, and of each of its parts, batch by batch."""

from collections import Counter
from dataclasses import dataclass
from math import inf, log10, sqrt

import numpy as np

from bnfold.graph.dtypes import Array, is_float
from bnfold.graph.proto import text
from bnfold.measuring.accumulators import ErrorAccumulator, decibels
from bnfold.measuring.classes import holds_class_numbers
from bnfold.measuring.ends import Source
from bnfold.measuring.parts import Cuts, Part, choose_parts
from bnfold.measuring.reference import Reference
from bnfold.measuring.signal import ROWS, comparable, signal_of, variance_of
from bnfold.wording import part_name

# A 95% confidence interval extends this many standard errors to each side.
Z_95 = 1.96
# The noise is stored in one extra row, after the rows of `channel_sums`.
_NOISE = ROWS


@dataclass(frozen=True)
class Level:
    """The summed signal and noise of a tensor, or of one part of it. `values` is the number of elements summed."""

    source: Source
    part: Part | None
    signal: float
    noise: float
    values: int
    # The relative standard error of noise / signal.
    error: float = 0
    # The share of the noise that comes from the noisiest eighth of the samples.
    concentration: float = 0

    @property
    def name(self) -> str:
        tensor = text(self.source.name)
        return part_name(tensor, *self.part) if self.part else f"`{tensor}`"

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def uncertainty_db(self) -> float:
        """How much lower the SNR may be, in dB, at 95% confidence."""
        return 10 * log10(1 + Z_95 * self.error)


def squared_error(expected: Array, actual: Array) -> float:
    """The sum of squared differences. Class numbers count as one-hot rows, so each changed class adds 2."""
    if holds_class_numbers(expected) and expected.shape == actual.shape:
        return 2.0 * np.count_nonzero(expected != actual)
    return float(ErrorAccumulator(in_float32=True).add(expected, actual).noise[0])


class TensorErrors:
    """Accumulates one tensor's signal and noise per channel.

    Batches are assigned to `groups` in turn, and the variation between the groups gives the standard errors.
    """

    def __init__(self, source: Source, groups: int = 1) -> None:
        self.source = source
        self.whole = ErrorAccumulator()
        self.is_empty = True
        self._groups = groups
        self._batches = 0
        self._values = 0
        # An array [group, row of sums, channel] for each axis that may hold the channels, and for None (no axis).
        self._sums: dict[int | None, Array] = {}
        self._cuts: Cuts | None = None
        # For class numbers: how often the original gives each class, and the squared error.
        self._classes = Counter[int]()
        self._changed = 0.0

    def add(self, reference: Reference, expected: Array, actual: Array) -> None:
        """Add one batch of the original's (`expected`) and the second model's (`actual`) values.

        If the second model selected extra rows, such as detections, `expected` must have rows of zeros in their place.
        """
        if not (expected.size or actual.size):
            return
        real = reference.real_places(self.source.name, expected)
        expected, actual = comparable(expected, actual, real, self.source.shared_axis)
        self.is_empty = False
        self._values += expected.size
        self.whole.add(expected, actual)
        if expected.shape != actual.shape:
            return
        if holds_class_numbers(expected):
            numbers, counts = np.unique(expected, return_counts=True)
            self._classes.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
            self._changed += squared_error(expected, actual)
        else:
            self._add_channels(reference, expected, actual)

    def _add_channels(self, reference: Reference, expected: Array, actual: Array) -> None:
        if not self._sums:
            self._cuts = reference.setup.cuts(self.source.name, reference.batch) if is_float(expected) else None
            sizes = {axis: expected.shape[axis] for axis in self._channel_axes(reference, expected.ndim)} | {None: 1}
            self._sums = {axis: np.zeros((self._groups, ROWS + 1, size)) for axis, size in sizes.items()}
        shape = reference.values[self.source.name].shape
        group = self._batches % self._groups
        self._batches += 1
        for axis, sums in list(self._sums.items()):
            size = sums.shape[2]
            if axis is None or shape[axis : axis + 1] == expected.shape[axis : axis + 1] == (size,):
                sums[group, :ROWS] += reference.sums(self.source, axis)
                sums[group, _NOISE] += ErrorAccumulator(axis, size).add(expected, actual).noise
            else:
                del self._sums[axis]  # an axis whose size varies can't hold the channels

    def _channel_axes(self, reference: Reference, rank: int) -> set[int]:
        """The axes that may hold the channels: the first, the last, and any that a Concat joins along.

        The axes of samples and of selected rows are skipped.
        """
        name = self.source.name
        rows, samples = reference.row_axes.get(name), reference.sample_axis(name)
        axes = [axis for axis in range(rank) if axis != samples and not (rows and axis == rows.axis)]
        # If no sample axis was found, the first axis may hold all samples' rows, so the second is a candidate too.
        return {*axes[: 2 if samples is None else 1], *axes[-1:], *(self._cuts or {}).keys() & axes}

    @property
    def has_cuts(self) -> bool:
        return bool(self._cuts)

    def levels(self) -> tuple[Level, list[Level]]:
        """The signal and noise of the whole tensor, and of each of its parts, worst first."""
        if self.whole.problem or not self._sums:
            return Level(self.source, None, *self._without_channels(), self._values), []
        totals = {axis: sums.sum(0) for axis, sums in self._sums.items()}
        parts = choose_parts({axis: sums for axis, sums in totals.items() if axis}, self._cuts)
        if parts:
            axis: int | None = parts[0].axis
        else:
            # Take the axis whose channel means leave the least variance.
            axis = min(totals, key=lambda axis: variance_of(totals[axis]) if axis is not None else inf)
        levels = [self._level(self._sums[axis][..., part.start : part.stop], part) for part in parts]
        return self._level(self._sums[axis], None), sorted(levels, key=lambda level: level.snr_db)

    def _without_channels(self) -> tuple[float, float]:
        """The signal and noise of a tensor that is empty, has a `problem`, or holds class numbers."""
        count = self._classes.total()
        signal = count - sum(times**2 for times in self._classes.values()) / max(1, count)
        return signal or count, inf if self.whole.problem else self._changed

    def _level(self, by_group: Array, part: Part | None) -> Level:
        """Combine the groups' sums into a `Level`. The standard error comes from a jackknife over the groups."""
        total = by_group.sum(0)
        by_group = by_group[: self._batches]  # with few batches, the later groups are empty
        groups = len(by_group)
        signal = signal_of(total)
        noises = by_group[:, _NOISE].sum(1)
        noise = float(noises.sum())
        error = concentration = 0.0
        if groups > 1 and signal and 0 < noise < inf:
            ratios = [(noise - sums[_NOISE].sum()) / (signal_of(total - sums) or signal) for sums in by_group]
            error = sqrt((groups - 1) * np.var(ratios)) * signal / noise
            concentration = float(np.sort(noises)[-max(1, groups // 8) :].sum()) / noise
        values = self._values * total.shape[1] // (self._sums[part.axis].shape[2] if part else total.shape[1])
        return Level(self.source, part, signal, noise, values, error, concentration)
