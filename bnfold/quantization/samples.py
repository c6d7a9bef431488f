"""Splits the user's data into the samples that calibrate, those that choose, and those that are held out to judge."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from bnfold.errors import InputError
from bnfold.inputs.data import Sample, Sizer
from bnfold.inputs.generated import Inputs
from bnfold.model.dtypes import Array
from bnfold.model.proto import ModelProto, text
from bnfold.model.signature import declared, fed_inputs
from bnfold.pairing.distance import is_float

Role = Literal["calibrate", "choose", "judge"]

_GOLDEN_RATIO = (5**0.5 - 1) / 2
# The samples are fed in about this many pieces, which show how much samples differ.
_PIECES = 64
# How many bytes of inputs stay in memory for the steps that run them again and again.
_KEPT_BYTES = 1 << 26


class Split:
    """Reads the data again each time, so that memory doesn't grow with it."""

    def __init__(self, inputs: Inputs, model: ModelProto, sizer: Sizer, roles: list[Role]) -> None:
        """Each run of as many samples as there are `roles` has those roles."""
        self._inputs, self._sizer, self._roles = inputs, sizer, np.array(roles)
        self._runs_on_a_row: bool | None = None
        self._declared = {value.name: declared(value)[1] for value in fed_inputs(model)}
        self.counts = dict.fromkeys(roles, 0)
        first, all_alike = None, True
        for role, sample in self._parts():
            self.counts[role] += sample.count
            for name, values in sample.feeds.items():
                if (
                    is_float(values)
                    and not np.isfinite(values).all()
                    and (np.isnan(values).any() or np.isposinf(values).any())
                ):
                    raise InputError(
                        f"the input `{text(name)}` has NaN or infinity in {sample.kind}; leave those samples out"
                    )
            first = first or self._rows(sample, np.arange(1))
            all_alike = all_alike and all(_repeats(first.feeds[name], values) for name, values in sample.feeds.items())
        if not self.counts["judge"]:
            cause = "--inputs gives only one sample, or one batch of a fixed size, so none is left to judge on"
            raise InputError(f"{cause}; give several, and at best 64 or more")
        if all_alike:
            raise InputError(
                "the samples of --inputs are all alike, so they show no ranges; give 64 or more different ones"
            )

    def batches(self, *roles: Role) -> Iterator[Sample]:
        return (sample for role, sample in self._parts() if role in roles)

    def pieces(self, *roles: Role) -> Iterator[Sample]:
        size = max(1, sum(self.counts.get(role, 0) for role in roles) // _PIECES)
        for sample in self.batches(*roles):
            pieces = -(-sample.count // size) if self._batched(sample) else 1
            yield from (self._rows(sample, rows) for rows in np.array_split(np.arange(sample.count), pieces))

    def kept(self, *roles: Role) -> list[Sample]:
        """As many pieces as may stay in memory, spread evenly over the data."""
        kept, stride, size = dict[int, Sample](), 1, 0
        for number, piece in enumerate(self.pieces(*roles)):
            if number % stride == 0:
                kept[number], size = piece, size + piece.nbytes
            if len(kept) > 8 * _PIECES or (len(kept) > 2 and size > _KEPT_BYTES):
                stride *= 2
                kept = {at: sample for at, sample in kept.items() if at % stride == 0}
                size = sum(sample.nbytes for sample in kept.values())
        return list(kept.values())

    def _parts(self) -> Iterator[tuple[Role, Sample]]:
        start, group = 0, len(self._roles)
        for sample in self._inputs.samples({}):
            numbers = start + np.arange(sample.count if self._batched(sample) else 1)
            start += len(numbers)
            # The roles turn from group to group, since data often repeats its kinds with a period.
            roles = self._roles[(numbers - (numbers // group * _GOLDEN_RATIO % 1 * group).astype(int)) % group]
            for role in dict.fromkeys(roles.tolist()):
                yield role, self._rows(sample, np.flatnonzero(roles == role))

    def _batched(self, sample: Sample) -> dict[str, int]:
        """The axis of each input that has a row for each sample. None, if the model takes no other number of rows."""
        axes = {name: int(name in sample.time_first) for name in sample.feeds}
        axes = {name: axis for name, axis in axes.items() if sample.shapes[name][axis : axis + 1] == (sample.count,)}
        if (
            sample.filled
            or sample.count == 1
            or any(isinstance((self._declared[name] or (None, None))[axis], int) for name, axis in axes.items())
        ):
            return {}
        if self._runs_on_a_row is None:  # a model may declare a dynamic batch, and still have one size built in
            self._runs_on_a_row = self._sizer.runs(
                sample.feeds | {name: sample.feeds[name].take([0], axis) for name, axis in axes.items()}
            )
        return axes if self._runs_on_a_row else {}

    def _rows(self, sample: Sample, rows: Array) -> Sample:
        if len(rows) == sample.count or not (axes := self._batched(sample)):
            return sample
        feeds = sample.feeds | {name: sample.feeds[name].take(rows, axis) for name, axis in axes.items()}
        return replace(sample, feeds=feeds, count=len(rows), numbers=tuple(sample.numbers[row] for row in rows))


def _repeats(first: Array, values: Array) -> bool:
    is_alike = first.ndim == values.ndim and all(
        own in (1, size) for own, size in zip(first.shape, values.shape, strict=True)
    )
    return is_alike and bool((values == first).all())
