"""Splits the user's data into the samples that calibrate, those that choose, and those that are held out to judge."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from bnfold.errors import InputError
from bnfold.inputs.data import Sample, Sizer
from bnfold.inputs.generated import Inputs
from bnfold.inputs.matching import usual_image_size
from bnfold.model.dtypes import Array
from bnfold.model.proto import ModelProto, text
from bnfold.model.signature import declared, fed_inputs
from bnfold.pairing.distance import is_float
from bnfold.wording import listed

Role = Literal["calibrate", "choose", "judge"]

# Its multiples, modulo 1, spread evenly, and in step with no order that the samples may have.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# More samples than these hardly change the ranges and the weights, or the search's choice, and they take time.
_MOST_TO_CALIBRATE, _MOST_TO_CHOOSE = 256, 2048
# The samples are fed in about this many pieces, which show how much samples differ.
_PIECES = 64
# How many bytes of inputs stay in memory for the steps that run them again and again.
_KEPT_BYTES = 1 << 26


def counts_by_role(samples: int, chooses: bool) -> dict[Role, int]:
    """A quarter judges, and another chooses if there is anything to choose. Of many samples, those get the rest too."""
    quarter = max(1, samples // 4)
    choose = quarter if chooses and samples > 3 else 0
    calibrate = min(samples - quarter - choose, _MOST_TO_CALIBRATE)
    choose = min((samples - calibrate) // 2, _MOST_TO_CHOOSE) if choose else 0
    return {"calibrate": calibrate, "choose": choose, "judge": samples - calibrate - choose}


def samples_to_give(judged: int, chooses: bool) -> int:
    return bisect_left(range(4 * judged + 1), judged, 1, key=lambda given: counts_by_role(given, chooses)["judge"])


class Split:
    """Reads the data again each time, so that memory doesn't grow with it."""

    def __init__(self, inputs: Inputs, model: ModelProto, sizer: Sizer, chooses: bool) -> None:
        self.inputs, self._sizer = inputs, sizer
        self._runs_on_a_row: bool | None = None
        self._declared = {value.name: declared(value)[1] for value in fed_inputs(model)}
        self._usual_size = usual_image_size(model)
        # For each input with dynamic sizes, the shapes of its samples, with 1 for the size of the batch.
        self._shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        # A unit has one role. It is a sample, or a batch that the model takes only as a whole.
        units = list[int]()
        for sample in _checked(inputs.samples({})):
            units += [1] * sample.count if self._batched(sample) else [sample.count]
            for name, shape in sample.shapes.items():
                axis, stated = int(name in sample.time_first), self._declared[name] or ()
                if not all(isinstance(size, int) for size in (*stated[:axis], *stated[axis + 1 :])):
                    self._shapes[name].add((*shape[:axis], 1, *shape[axis + 1 :]))
        if len(units) < 2:
            cause = "--inputs gives only one sample, or one batch of a fixed size, so none is left to judge on"
            raise InputError(f"{cause}; give several, and at best 64 or more")
        self._roles = _roles_of(len(units), counts_by_role(sum(units), chooses))
        self.counts = Counter[Role]()
        for role, count in zip(self._roles.tolist(), units, strict=True):
            self.counts[role] += count

    def size_notes(self) -> Iterator[str]:
        """Ranges, such as that of a box's corners, hold only up to the sizes that were seen."""
        names = defaultdict(list)
        for name in self._shapes:
            names[self._sizes_in_words(name)].append(f"`{text(name)}`")
        for sizes, own in names.items():
            yield f"{listed(own)}: calibrated at the size {sizes}; other sizes may lose more"

    def size_warnings(self) -> Iterator[str]:
        for name, shapes in self._shapes.items():
            sides = {shape[start : start + 2] for shape in shapes for start in (1, 2) if len(shape) == 4}
            if self._usual_size and sides and self._usual_size not in sides:
                cause = f"`{text(name)}` was calibrated at {self._sizes_in_words(name)}"
                cure = "calibrate at the size that you deploy, since a larger input's values are cut off"
                yield f"the model's metadata has imgsz {list(self._usual_size)}, but {cause}; {cure}"

    def _sizes_in_words(self, name: str) -> str:
        spans = [(min(sizes), max(sizes)) for sizes in zip(*self._shapes[name], strict=True)]
        return f"[{', '.join(f'{low} to {high}' if low < high else str(low) for low, high in spans)}]"

    def batches(self, *roles: Role) -> Iterator[Sample]:
        return (sample for role, sample in self._parts() if role in roles)

    def pieces(self, *roles: Role) -> Iterator[Sample]:
        size = max(1, sum(self.counts[role] for role in roles) // _PIECES)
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
        start = 0
        for sample in self.inputs.samples({}):
            roles = self._roles[start : start + (sample.count if self._batched(sample) else 1)]
            start += len(roles)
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


def _roles_of(units: int, counts: dict[Role, int]) -> Array:
    """Multiples of the golden ratio spread each role evenly, also over data whose kinds repeat with some period."""
    share = units / sum(counts.values())
    choose, judge = int(counts["choose"] * share + 1e-9), max(1, round(counts["judge"] * share))
    judge = min(judge, units - choose - 1)
    ranks = (np.arange(units) * _GOLDEN_RATIO % 1).argsort().argsort()
    return np.repeat(list(counts), [units - choose - judge, choose, judge])[ranks]


def _checked(samples: Iterable[Sample]) -> Iterator[Sample]:
    first, count, all_alike = dict[str, Array](), 0, True
    for sample in samples:
        for name, values in sample.feeds.items():
            # Minus infinity is a usual value of a mask.
            if is_float(values) and (np.isnan(values).any() or np.isposinf(values).any()):
                cause = f"the input `{text(name)}` has NaN or infinity in {sample.kind}"
                raise InputError(f"{cause}; leave those samples out")
            axis = int(name in sample.time_first)
            is_batch = values.shape[axis : axis + 1] == (sample.filled or (0, sample.count))[1:]
            rows = np.moveaxis(values, axis, 0) if is_batch else values[None]
            expected = first.setdefault(name, rows[0].copy())
            all_alike = all_alike and rows.shape[1:] == expected.shape and bool((rows == expected).all())
        count += sample.count
        yield sample
    if all_alike and count > 1:
        raise InputError(
            "the samples of --inputs are all alike, so they show no ranges; give 64 or more different ones"
        )
