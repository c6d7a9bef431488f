"""A batch of samples, and the ways to slice, pad and join batches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bnfold.graph.dtypes import Array

_TOKEN_MASKS = ("attention_mask", "input_mask")


@dataclass(frozen=True)
class Batch:
    """The input values for one run of a model, and which samples they hold on which axes."""

    feeds: dict[str, Any]
    # What messages call it, such as "the data of cat.jpg".
    kind: str
    # The batch's position in the data, for progress messages, such as "file 3 of 200".
    place: str = ""
    share_done: float = 0
    # The number of real samples, and of the repeated ones after them that pad the batch to a fixed size.
    count: int = 1
    repeats: int = 0
    # The sample axis of each input that has one. Any other input is shared by all the samples.
    axes: Mapping[str, int] = field(default_factory=dict)
    # The index of each sample in the user's data.
    numbers: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """The batch size that the model sees, including repeated samples."""
        return self.count + self.repeats

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: np.shape(value) for name, value in self.feeds.items()}

    @property
    def sample_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input, with 1 on its sample axis."""
        return {
            name: tuple(1 if axis == self.axes.get(name) else size for axis, size in enumerate(shape))
            for name, shape in self.shapes.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in self.feeds.values())

    @property
    def token_masks(self) -> list[str]:
        """The inputs that mark padding tokens with 0, as Hugging Face's `attention_mask` does."""
        return [name for name in self.axes if str(name).endswith(_TOKEN_MASKS) and np.ndim(self.feeds[name]) == 2]

    def real_tokens(self, mask: str) -> Array | None:
        """Converts the input named `mask` to [samples, tokens] booleans, false at padding. None if it pads nothing."""
        values = self.rows(mask)
        return np.asarray(values != 0) if values.any() and values.min() == 0 else None

    def rows(self, name: str) -> Array:
        """Returns one input with the samples along its first axis, and without the repeated ones."""
        values = np.asarray(self.feeds[name])
        if name not in self.axes:
            return np.broadcast_to(values, (self.count, *values.shape))
        return np.moveaxis(values, self.axes[name], 0)[: self.count]

    def take(self, rows: Iterable[int]) -> "Batch":
        """Returns a batch of the samples at these positions."""
        rows = list(rows)
        feeds = self.feeds | {name: self.feeds[name].take(rows, axis) for name, axis in self.axes.items()}
        numbers = tuple(self.numbers[row % self.count] for row in rows) if self.numbers else ()
        return replace(self, feeds=feeds, count=len(rows), repeats=0, numbers=numbers)

    def filled_to(self, size: int) -> "Batch":
        """Returns the batch padded to `size`, by repeating its samples."""
        return replace(self, feeds=self.take(np.arange(size) % self.count).feeds, repeats=size - self.count)

    def can_join(self, other: "Batch") -> bool:
        """Whether the samples of both batches can be fed together."""
        if not self.axes or self.axes != other.axes or self.sample_shapes != other.sample_shapes:
            return False
        return all(np.array_equal(self.feeds[name], other.feeds[name]) for name in self.feeds.keys() - self.axes.keys())


def joined(batches: Sequence[Batch]) -> Batch:
    """Concatenates batches along their sample axes. None of them may be padded with repeated samples."""
    first, last = batches[0], batches[-1]
    if len(batches) == 1:
        return first
    feeds = {name: np.concatenate([batch.feeds[name] for batch in batches], axis) for name, axis in first.axes.items()}
    count = sum(batch.count for batch in batches)
    numbers = tuple(number for batch in batches for number in batch.numbers)
    kind = f"{first.kind} and the {count - first.count} after it"
    return replace(last, feeds=first.feeds | feeds, kind=kind, count=count, numbers=numbers)
