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

# Up to this size, decoded pictures stay in memory. That holds 660 of 224 x 224 pixels, and so all that calibrate.
_PICTURE_BYTES = 1 << 27


class Dataset:
    """An item is one sample, or a batch that the model takes only as a whole. Copies of a sample are left out."""

    def __init__(self, reader: Reader, runner: StagedRunner, keeps_near_copies: bool) -> None:
        """Reads the data once. Raises DoesNotRunError if the model doesn't run on it."""
        self.reader, self._runner = reader, runner
        reader.keep_pictures(_PICTURE_BYTES)
        # For each input, the shapes of its samples, as batches of one.
        self.shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        self.first = self._fullest = next(given := reader.batches())
        runner.outputs(self.first.feeds)
        sketches, batches, total_bytes = Sketches(), list[tuple[int, ...]](), 0
        for batch in chain([self.first], given):
            _require_finite(batch)
            sketches.add(batch)
            batches.append(batch.numbers)
            total_bytes += batch.nbytes
            self._fullest = batch if self._fullest.size == 1 else self._fullest
            for name, shape in batch.sample_shapes.items():
                self.shapes[name].add(shape)
        distinct = set(sketches.distinct(keeps_near_copies).tolist())
        self.given, self.distinct, self.sample_bytes = len(sketches), len(distinct), total_bytes // len(sketches)
        # For each item, the numbers of its samples.
        self._items = [numbers for numbers in batches if not distinct.isdisjoint(numbers)]
        if self._can_split_batches:
            self._items = [(number,) for number in sorted(distinct)]

    def __len__(self) -> int:
        return len(self._items)

    def numbers(self, indices: Iterable[int]) -> list[int]:
        """The positions in the user's data of these items' samples."""
        return [number for index in indices for number in self._items[index]]

    def batches(self, indices: Iterable[int], most_samples: int | None = None) -> Iterator[Batch]:
        """These items, in the data's order. `most_samples` limits a batch, if the model takes any size."""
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
        batch, runner = self._fullest, self._runner
        if batch.size == 1:
            return True
        if self.reader.fixed_size(batch):
            # Other samples will fill the batch, so each one's results must not depend on those.
            axes, outputs = TensorAxes(runner, batch, ()), runner.outputs(batch.feeds)
            arrays = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray) and value.size}
            return all(axes.sample_axis(name, value, batch) is not None for name, value in arrays.items())
        try:
            runner.outputs(batch.take([0]).feeds)
        except DoesNotRunError:
            return False
        return True


def _require_finite(batch: Batch) -> None:
    for name, values in batch.feeds.items():
        # Minus infinity is a usual value of a mask.
        if is_float(values) and not values.max(initial=0) < np.inf:
            raise InputError(f"the input `{text(name)}` has NaN or infinity in {batch.kind}; leave those samples out")
