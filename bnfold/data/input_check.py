"""Checks that the user's data is scaled as the training data was, by the statistics in a BatchNormalization.

Wrongly scaled data gives an int8 model the wrong ranges. Measuring on that same data would not reveal it.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, log
from typing import get_args

import numpy as np

from bnfold.data.batch import Batch
from bnfold.data.reader import Reader
from bnfold.errors import InputError
from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.facts import ModelFacts
from bnfold.graph.analysis.operators import BATCH_NORM
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import text
from bnfold.graph.signature import float_inputs
from bnfold.options import ImageOptions, Pixels, RunOptions, command_words, flags_given
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.runners import StagedRunner
from bnfold.wording import command_line

# The factor by which the data's standard deviation may differ from the stored one. On seven trained networks, correct
# data differed by at most 2.1, and --pixels unit in place of a standardization by at least 2.7.
_MOST_OFF = 2.5
# With this many values in a channel, chance alone exceeds that factor less than once in 100 times.
_FEWEST_VALUES = 8
# How many values of a channel are taken from one batch. More would only take time.
_MOST_VALUES = 2048
# By how much another scaling's `_Fit.distance` must be lower to earn a warning. On those seven networks, the correct
# scaling always had the lowest.
_NOTABLY_NEARER = log(1.5)
_SAY_HOW = "give the scaling used in training, with --pixels raw|unit|signed|imagenet or with --mean and --std"


class _Moments:
    """Accumulates the mean and the standard deviation of each channel (axis 1) over several batches."""

    def __init__(self) -> None:
        self.count = 0
        # For each channel, the sum of the values and the sum of their squares.
        self._sums = np.zeros((2, 1))

    def add(self, values: Array) -> None:
        channels = np.moveaxis(values, 1, 0).reshape(values.shape[1], -1)
        # The step is odd, so that the subsample reaches every column of an image whose width is even.
        channels = channels[:, :: channels.shape[1] // _MOST_VALUES | 1].astype(np.float64)
        channels = channels[:, np.isfinite(channels).all(0)]
        self.count += channels.shape[1]
        self._sums = self._sums + np.array([channels.sum(1), np.square(channels).sum(1)])

    @property
    def mean(self) -> Array:
        return np.asarray(self._sums[0] / self.count)

    @property
    def deviation(self) -> Array:
        return np.asarray(np.sqrt((self._sums[1] / self.count - np.square(self.mean)).clip(0)))


@dataclass(frozen=True)
class _Fit:
    """How well the statistics measured on the data match those that a BatchNormalization has stored."""

    # The measured standard deviation divided by the stored one, as the median over the channels.
    ratio: float
    # The distance of the measured mean from the stored one, in stored deviations, as the median over the channels.
    shift: float

    @property
    def is_good(self) -> bool:
        return 1 / _MOST_OFF < self.ratio < _MOST_OFF

    @property
    def distance(self) -> float:
        """The mismatch as one number, for ranking pixel scalings: 0 for a perfect match, infinite unless `is_good`."""
        return abs(log(self.ratio)) + self.shift if self.is_good else inf


class InputCheck:
    """Compares the data with the statistics of the model's first trained BatchNormalization."""

    def __init__(self, runner: StagedRunner, reader: Reader, run: RunOptions) -> None:
        self._runner = runner
        self._reader = reader
        self._images = run.images
        self._floats = float_inputs(runner.flow.model.proto)
        self._first = next(self._trained_normalizations(), None)

    def require_stated_scaling(self) -> None:
        """Raises InputError if the data is images and their pixel scaling is not given, or --mean doesn't suit it."""
        if self._reader.are_scaled_pictures and not self._images.states_scaling:
            unknown = "the model has no BatchNormalization left whose statistics could suggest one"
            cause = "quantize doesn't guess how the model expects the pixels of pictures"
            raise InputError(f"{cause}; {_SAY_HOW}; {self._best_scaling() if self._first else unknown}")
        if self._reader.are_scaled_pictures and not self._images.pixels and max(self._images.mean, default=0) > 1:
            cause = "--mean is over 1, but it applies to pixels from 0 to 1"
            raise InputError(f"{cause}; add --pixels raw if it is meant for pixels from 0 to 255")

    def require_fitting_data(self) -> None:
        """Raises InputError if the data's standard deviation is far from the training data's."""
        fit = self._fit_as_given
        if self._first is None or fit is None or fit.is_good:
            return
        measured = f"at {self._first[0]}, its deviation is {fit.ratio:.3g} times the training data's"
        cause = f"--inputs doesn't fit the model: {measured}; {self._cause_and_cure(self._first[0])}"
        raise InputError(f"{cause}; if the data is right as it is, add --no-input-check")

    def warnings(self) -> Iterator[str]:
        """Yields the doubts about the data that are too weak to refuse it."""
        fit = self._fit_as_given if self._reader.are_scaled_pictures else None
        # The first comparison avoids trying the other scalings when none could be notably nearer.
        if fit and fit.distance > _NOTABLY_NEARER and fit.distance > _NOTABLY_NEARER + self._nearest_scaling[0]:
            cause = f"{self._nearest_scaling[1]} fits the model's statistics better than the scaling that was given"
            yield f"{cause}; check how it was trained, since these figures hold only for pixels scaled as in training"
        if self._first or self._reader.are_scaled_pictures:
            return
        for name in self._floats:
            low, high, are_bytes = self._extent(name)
            if are_bytes:
                cause = f"`{text(name)}` holds whole numbers from {low:g} to {high:g}"
                unknown = "no BatchNormalization is left to show whether the model expects unscaled bytes"
                yield f"{cause}, and {unknown}; if it doesn't, these figures mean nothing, so scale them as in training"

    def _cause_and_cure(self, normalization: Step) -> str:
        if self._reader.are_scaled_pictures:
            return f"the model probably expects other pixel values, so {_SAY_HOW}; {self._best_scaling()}"
        name = next(name for name in self._region_inputs(normalization) if name in self._floats)
        low, high, are_bytes = self._extent(name)
        likely = "are probably unscaled bytes" if are_bytes else "probably have another scale"
        values = f"the values of `{text(name)}` run from {low:.3g} to {high:.3g}"
        return f"{values} and {likely}, so prepare them as in training"

    def _trained_normalizations(self) -> Iterator[tuple[Step, Array, Array]]:
        """Yields each trained BatchNormalization that depends on a float input, with its mean and standard deviation.

        One whose mean is 0 and whose variance is constant still has its initial values, and counts as untrained.
        """
        flow = self._runner.flow
        steps = [step for step in flow.steps if step.op == BATCH_NORM and len(step.proto.input) == 5]
        facts = ModelFacts(flow.model)
        if not self._floats:
            return
        for step in steps:
            stored = [facts.constant(flow, name) for name in step.proto.input[3:]]
            if stored[0] and stored[1] and not self._floats.keys().isdisjoint(self._region_inputs(step)):
                mean, variance = (tensor.array().astype(np.float64) for tensor in (stored[0], stored[1]))
                if mean.ndim == 1 and (variance > 0).any() and (mean.any() or np.ptp(variance)):
                    yield step, mean, np.sqrt(variance.clip(0))

    def _region_inputs(self, step: Step) -> list[str]:
        """Returns the tensors, such as graph inputs, that a node's result is ultimately computed from."""
        return self._runner.flow.region(step.outputs[:1], ()).leaves

    def _fit(self, batches: Iterable[Batch]) -> _Fit | None:
        """Measures the input of the BatchNormalization on these batches. Returns None if that is not possible."""
        if self._first is None:
            return None
        step, mean, deviation = self._first
        runner = self._runner
        name = step.proto.input[0]
        before = runner.flow.region(step.outputs[:1], ()).steps[:-1]
        moments = _Moments()
        for batch in batches:
            found = runner.typed(batch.feeds)
            if name not in found:
                with memory_limit(runner.flow.model.file_bytes, batch.nbytes):
                    found = runner.engine.evaluate(runner.flow, before, [name], found, runner.precision)
            if not isinstance(values := found[name], np.ndarray) or values.shape[1:2] != mean.shape:
                return None
            moments.add(values[: len(values) * batch.count // batch.size])
        if moments.count < _FEWEST_VALUES:
            return None
        live = deviation > 0
        ratio = np.median(moments.deviation[live] / deviation[live])
        shift = np.median(abs(moments.mean - mean)[live] / deviation[live])
        return _Fit(float(ratio), float(shift))

    def _best_scaling(self) -> str:
        """Names the scaling that fits best, for an error message."""
        distance, flags = self._nearest_scaling
        return f"{flags} fits its statistics best" if distance < inf else "no choice of --pixels fits its statistics"

    @cached_property
    def _nearest_scaling(self) -> tuple[float, str]:
        """Tries the common pixel scalings, and returns the best one's `_Fit.distance` and command-line flags."""
        found = [(inf, "")]
        for scaling in self._usual_scalings():
            images = replace(scaling, resize=self._images.resize, bgr=self._images.bgr)
            if fit := self._fit(self._reader.some_batches(images)):
                found.append((fit.distance, command_line(command_words(flags_given(scaling)))))
        return min(found)

    @cached_property
    def _fit_as_given(self) -> _Fit | None:
        return self._fit(self._reader.some_batches(self._images))

    def _usual_scalings(self) -> Iterator[ImageOptions]:
        """Yields the scalings that models are commonly trained with.

        Where ImageNet's doesn't apply, as to grey images, it yields the mean and deviation of the images themselves.
        """
        yield from (ImageOptions(pixels=pixels) for pixels in get_args(Pixels) if pixels != "imagenet")
        with suppress(InputError):
            next(self._reader.some_batches(imagenet := ImageOptions(pixels="imagenet")))
            yield imagenet
            return
        moments = _Moments()
        for batch in self._reader.some_batches(ImageOptions(self._images.resize, "unit")):
            for name in batch.feeds:
                moments.add(batch.rows(name).reshape(-1, 1))
        if deviation := round(moments.deviation.item(), 2):
            yield ImageOptions(mean=(round(moments.mean.item(), 2),), std=(deviation,))

    def _extent(self, name: str) -> tuple[float, float, bool]:
        """Returns an input's lowest and highest value in the first batch, and whether it seems to hold raw pixels."""
        values = next(self._reader.some_batches(self._images)).feeds[name].astype(np.float32)
        low, high = (float(np.nan_to_num(end(values))) for end in (np.min, np.max))
        return low, high, values.ndim > 2 and low >= 0 and 127 < high <= 255 and bool((values == np.rint(values)).all())
