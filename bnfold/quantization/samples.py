"""Splits the user's data into the samples that calibrate and choose, and those that are held out to judge."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bnfold.inputs.data import Sample, Sizer
from bnfold.inputs.generated import Inputs
from bnfold.model.dtypes import Array
from bnfold.model.proto import ModelProto
from bnfold.model.signature import declared, fed_inputs

# One sample of each group of this many is held out.
GROUP = 4
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# A batch calibrates in up to this many pieces, so that the average of the extremes is one over samples.
_PIECES = 32
# How many pieces, and how many bytes of them, stay in memory to choose on.
_MOST_KEPT, _KEPT_BYTES = 32, 1 << 26


class Split:
    """Reads the data again each time, so that memory doesn't grow with it. Each `turn` holds out other samples."""

    def __init__(self, inputs: Inputs, model: ModelProto, sizer: Sizer, turn: int) -> None:
        self._inputs, self._sizer, self._turn = inputs, sizer, turn
        self._runs_on_a_row: bool | None = None
        shapes = {value.name: declared(value)[1] for value in fed_inputs(model)}
        self._fixed = [name for name, shape in shapes.items() if shape and isinstance(shape[0], int)]

    def held_out(self) -> Iterator[Sample]:
        return self._selected(held_out=True)

    def calibration(self) -> Iterator[Sample]:
        for sample in self._selected(held_out=False):
            pieces = min(sample.count, _PIECES) if self._batched(sample) else 1
            for rows in np.array_split(np.arange(sample.count), pieces):
                yield self._rows(sample, rows)

    def for_choosing(self) -> dict[int, Sample]:
        """Some of the calibration's pieces by their numbers, spread evenly over the data."""
        kept, stride = dict[int, Sample](), 1
        for number, piece in enumerate(self.calibration()):
            if number % stride == 0:
                kept[number] = piece
            if len(kept) > _MOST_KEPT or (len(kept) > 1 and sum(each.nbytes for each in kept.values()) > _KEPT_BYTES):
                stride *= 2
                kept = {at: each for at, each in kept.items() if at % stride == 0}
        return kept

    def _selected(self, held_out: bool) -> Iterator[Sample]:
        start = 0
        for sample in self._inputs.samples({}):
            numbers = start + np.arange(sample.count if self._batched(sample) else 1)
            start += len(numbers)
            # The place within a group varies, since data often repeats its kinds with a period.
            places = (numbers // GROUP * _GOLDEN_RATIO % 1 * GROUP).astype(int) + 1 + self._turn
            rows = np.flatnonzero((numbers % GROUP == places % GROUP) == held_out)
            if len(rows):
                yield self._rows(sample, rows) if len(numbers) > 1 else sample

    def _batched(self, sample: Sample) -> list[str]:
        """The inputs that hold a row for each sample. None, if the model takes no other number of rows."""
        found = [name for name, shape in sample.shapes.items() if shape[:1] == (sample.count,)]
        if sample.filled or sample.count == 1 or set(found).intersection(self._fixed):
            return []
        if self._runs_on_a_row is None:  # a model may declare a dynamic batch, and still have one size built in
            self._runs_on_a_row = self._sizer.runs(sample.feeds | {name: sample.feeds[name][:1] for name in found})
        return found if self._runs_on_a_row else []

    def _rows(self, sample: Sample, rows: Array) -> Sample:
        if len(rows) == sample.count:
            return sample
        feeds = sample.feeds | {name: sample.feeds[name][rows] for name in self._batched(sample)}
        return replace(sample, feeds=feeds, count=len(rows))
