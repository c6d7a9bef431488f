"""Checks the user's data against the model's training data, whose statistics a BatchNormalization has stored.

Wrongly prepared data gives an int8 model the wrong ranges, and then a good figure on that same data.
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

# Rightly prepared data was at most 2.1 times off on seven trained networks, and --pixels unit in place of a
# standardization at least 2.7 times.
_MOST_OFF = 2.5
# From this many values of a channel, its deviation is that far off by chance less than once in 100 times.
_FEWEST_VALUES = 8
# Of a channel in one batch. More would only take time.
_MOST_VALUES = 2048
# In the units of `_Fit.distance`. On those networks, the right scaling was always the nearest.
_NOTABLY_NEARER = log(1.5)
_SAY_HOW = "say how it was trained to get them, with --pixels raw|unit|signed|imagenet or with --mean and --std"


class _Moments:
    """The mean and the deviation of each index of the second axis, over batch after batch."""

    def __init__(self) -> None:
        self.count, self._sums = 0, np.zeros((2, 1))

    def add(self, values: Array) -> None:
        channels = np.moveaxis(values, 1, 0).reshape(values.shape[1], -1)
        # An odd step meets every column of a picture whose width is even.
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
    # The median over the channels of the measured deviation over the stored one.
    ratio: float
    # The median of how far the channels' means lie from the stored ones, in stored deviations.
    shift: float

    @property
    def is_good(self) -> bool:
        return 1 / _MOST_OFF < self.ratio < _MOST_OFF

    @property
    def distance(self) -> float:
        return abs(log(self.ratio)) + self.shift if self.is_good else inf


class InputCheck:
    def __init__(self, runner: StagedRunner, reader: Reader, run: RunOptions) -> None:
        self._runner, self._reader, self._images = runner, reader, run.images
        self._floats = float_inputs(runner.flow.model.proto)
        self._first = next(self._trained_normalizations(), None)

    def require_stated_scaling(self) -> None:
        if self._reader.are_scaled_pictures and not self._images.states_scaling:
            unknown = "the model has no BatchNormalization left whose statistics would show it"
            cause = "quantize doesn't guess how the model expects the pixels of pictures"
            raise InputError(f"{cause}; {_SAY_HOW}; {self._best_scaling() if self._first else unknown}")
        if self._reader.are_scaled_pictures and not self._images.pixels and max(self._images.mean, default=0) > 1:
            cause = "--mean is over 1, but it applies to pixels from 0 to 1"
            raise InputError(f"{cause}; add --pixels raw if it is meant for pixels from 0 to 255")

    def require_fitting_data(self) -> None:
        fit = self._fit_as_given
        if self._first is None or fit is None or fit.is_good:
            return
        measured = f"at {self._first[0]}, its deviation is {fit.ratio:.3g} times the training data's"
        cause = f"--inputs doesn't fit the model: {measured}; {self._cause_and_cure(self._first[0])}"
        raise InputError(f"{cause}; if the data is right as it is, add --no-input-check")

    def warnings(self) -> Iterator[str]:
        """Of doubts that don't suffice to refuse the data."""
        fit = self._fit_as_given if self._reader.are_scaled_pictures else None
        if fit and fit.distance > _NOTABLY_NEARER and fit.distance > _NOTABLY_NEARER + self._nearest_scaling[0]:
            cause = f"{self._nearest_scaling[1]} fits the model's statistics better than the scaling that was given"
            yield f"{cause}; check how it was trained, since these figures hold only for pixels scaled as in training"
        for name in () if self._first or self._reader.are_scaled_pictures else self._floats:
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
        """Each with its stored mean and deviation. A mean of 0 and a variance of 1 are where training starts."""
        flow = self._runner.flow
        steps = [step for step in flow.steps if step.op == BATCH_NORM and len(step.proto.input) == 5]
        facts = ModelFacts(flow.model)
        for step in steps if self._floats else ():
            stored = [facts.constant(flow, name) for name in step.proto.input[3:]]
            if stored[0] and stored[1] and not self._floats.keys().isdisjoint(self._region_inputs(step)):
                mean, variance = (tensor.array().astype(np.float64) for tensor in (stored[0], stored[1]))
                if mean.ndim == 1 and (variance > 0).any() and (mean.any() or np.ptp(variance)):
                    yield step, mean, np.sqrt(variance.clip(0))

    def _region_inputs(self, step: Step) -> list[str]:
        return self._runner.flow.region(step.outputs[:1], ()).leaves

    def _fit(self, batches: Iterable[Batch]) -> _Fit | None:
        """None if it can't be measured."""
        if self._first is None:
            return None
        (step, mean, deviation), runner, moments = self._first, self._runner, _Moments()
        name, before = step.proto.input[0], runner.flow.region(step.outputs[:1], ()).steps[:-1]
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
        ratio, shift = (np.median(own[live] / deviation[live]) for own in (moments.deviation, abs(moments.mean - mean)))
        return _Fit(float(ratio), float(shift))

    def _best_scaling(self) -> str:
        distance, flags = self._nearest_scaling
        return f"{flags} fits its statistics best" if distance < inf else "no choice of --pixels fits its statistics"

    @cached_property
    def _nearest_scaling(self) -> tuple[float, str]:
        """Its distance, and its flags."""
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
        """Where ImageNet's mean and deviation don't apply, training usually takes those of its own pictures."""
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
        """An input's lowest and highest value in the first batch, and whether it seems to hold a picture's bytes."""
        values = next(self._reader.some_batches(self._images)).feeds[name].astype(np.float32)
        low, high = (float(np.nan_to_num(end(values))) for end in (np.min, np.max))
        return low, high, values.ndim > 2 and low >= 0 and 127 < high <= 255 and bool((values == np.rint(values)).all())
