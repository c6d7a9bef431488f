"""The user's data as a list of distinct samples, any of which can be read by its index."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain

import numpy as np

from bnfold.data.axes import TensorAxes
from bnfold.data.batch import Batch
from bnfold.data.copies import Sketches
from bnfold.data.reader import Reader
from bnfold.errors import InputError
from bnfold.graph.dtypes import is_float
from bnfold.graph.proto import text
from bnfold.runtime.runners import StagedRunner
from bnfold.runtime.sessions import DoesNotRunError

# Decoded images stay in memory up to this size. It holds 660 images of 224 x 224, enough for all calibration samples.
_PICTURE_BYTES = 1 << 27


class Dataset:
    """An indexed view of the user's data, without duplicates.

    An item is one sample or, if the model's batches can't be split, one whole batch.
    """

    def __init__(self, reader: Reader, runner: StagedRunner, keeps_near_copies: bool) -> None:
        """Reads the data once. Raises DoesNotRunError if the model doesn't run on it."""
        self.reader = reader
        self._runner = runner
        reader.keep_pictures(_PICTURE_BYTES)
        # All the shapes that each input's samples have, with 1 on the sample axis.
        self.shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        given = reader.batches()
        self.first = next(given)
        # The first batch of more than one sample, if there is any.
        self._fullest = self.first
        runner.outputs(self.first.feeds)
        sketches = Sketches()
        batches: list[tuple[int, ...]] = []
        total_bytes = 0
        for batch in chain([self.first], given):
            _require_finite(batch)
            sketches.add(batch)
            batches.append(batch.numbers)
            total_bytes += batch.nbytes
            self._fullest = batch if self._fullest.size == 1 else self._fullest
            for name, shape in batch.sample_shapes.items():
                self.shapes[name].add(shape)
        distinct = set(sketches.distinct(keeps_near_copies).tolist())
        # How many samples the data has, with and without the copies.
        self.given, self.distinct = len(sketches), len(distinct)
        self.sample_bytes = total_bytes // len(sketches)
        # For each item, the positions of its samples in the user's data.
        self._items = [numbers for numbers in batches if not distinct.isdisjoint(numbers)]
        if self._can_split_batches:
            self._items = [(number,) for number in sorted(distinct)]

    def __len__(self) -> int:
        return len(self._items)

    def numbers(self, indices: Iterable[int]) -> list[int]:
        """Converts item indices to sample numbers, which count all samples in the user's data, including duplicates."""
        return [number for index in indices for number in self._items[index]]

    def batches(self, indices: Iterable[int], most_samples: int | None = None) -> Iterator[Batch]:
        """Yields these items in batches, in the data's order. `most_samples` limits the size of a dynamic batch."""
        for batch in self.reader.batches(self.numbers(indices)):
            if most_samples and batch.count > most_samples and self._can_split_batches and self.has_dynamic_batch:
                yield from map(batch.take, np.array_split(range(batch.count), -(-batch.count // most_samples)))
            else:
                yield batch

    @property
    def has_dynamic_batch(self) -> bool:
        return bool(self.first.axes) and self.reader.fixed_size(self.first) is None

    @cached_property
    def _can_split_batches(self) -> bool:
        """Whether a sample can be run without the others of its batch, and keep its results."""
        batch, runner = self._fullest, self._runner
        if batch.size == 1:
            return True
        if self.reader.fixed_size(batch):
            # Other samples will pad the batch, so every output must keep the samples apart, along a sample axis.
            axes = TensorAxes(runner, batch, ())
            outputs = runner.outputs(batch.feeds)
            arrays = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray) and value.size}
            return all(axes.sample_axis(name, value, batch) is not None for name, value in arrays.items())
        try:
            runner.outputs(batch.take([0]).feeds)
        except DoesNotRunError:
            return False
        return True


def _require_finite(batch: Batch) -> None:
    for name, values in batch.feeds.items():
        # Minus infinity is allowed, since additive attention masks hold it.
        if is_float(values) and not values.max(initial=0) < np.inf:
            raise InputError(f"the input `{text(name)}` has NaN or infinity in {batch.kind}; leave those samples out")
