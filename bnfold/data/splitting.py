"""Splits the arrays of one file into batches of a size, a layout and a type that the model takes."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from bnfold.data.batch import Batch
from bnfold.data.matching import in_batches, in_type
from bnfold.data.model_inputs import ModelInput, sample_axes
from bnfold.errors import InputError
from bnfold.graph.dtypes import Array
from bnfold.wording import listed

if TYPE_CHECKING:  # `fuse` checks the data without loading onnxruntime
    from bnfold.data.batching import BatchSizer

# The bytes of input in a batch, when the size of the model's inner tensors is unknown.
_BATCH_BYTES = 1 << 23

# The batch sizes with which models are usually exported.
_EXPORTED_SIZES = (1, 2, 4, 8, 16, 32)

Feeds = dict[str, Array]


@dataclass
class Splitter:
    """Splits arrays into batches.

    It works on arrays with the samples on axis 0. They get the model's layout only when a Batch is made of them.
    """

    # Updated when a run shows a fixed batch size or a batch axis that the model doesn't declare.
    inputs: list[ModelInput]
    sizer: "BatchSizer | None"
    are_images: bool
    assumed: dict[str, None]

    def note(self, line: str) -> None:
        """Records an assumption for the report."""
        self.assumed[line] = None

    def split(self, source: str, arrays: Feeds) -> list[Feeds]:
        """Splits the arrays of one source into the feeds of each batch. `source` names it in messages."""
        parts = {
            wanted.name: in_batches(source, arrays[wanted.name], wanted, self._note_of_arrays) for wanted in self.inputs
        }
        self._require_as_many(source, parts)
        parts |= self._split_dynamic_batches(source, parts)
        counts = {len(batches) for batches in parts.values()} - {1}
        if len(counts) > 1:
            raise _unlike_numbers(source, {name: len(batches) for name, batches in parts.items()}, "batches")
        for name, batches in parts.items():
            if counts and len(batches) == 1:
                self.note(f"`{name}` has one value, which is used for every batch")
        numbers = range(max(counts, default=1))
        return [{name: batches[at % len(batches)] for name, batches in parts.items()} for at in numbers]

    def fixed_size(self, batch: Batch) -> int | None:
        """Returns the model's fixed batch size, or None if its batch is dynamic."""
        return max((wanted.fixed_batch or 0 for wanted in self.inputs if wanted.name in batch.axes), default=0) or None

    def untyped_batch(self, feeds: Feeds) -> Batch:
        """Makes a Batch of views in the model's layout.

        It casts and copies nothing, so it is cheap to count samples.
        """
        feeds = {wanted.name: wanted.swapped(feeds[wanted.name]) for wanted in self.inputs}
        if self.are_images and feeds[self.inputs[0].name].shape[:1] != (1,):
            return Batch(feeds, "")  # one image, for an input that has no batch axis
        count, axes = sample_axes(feeds, self.inputs)
        return Batch(feeds, "", count=count, axes=axes)

    def typed_batch(self, source: str, feeds: Feeds) -> Batch:
        """Makes a Batch that can be fed: contiguous, in the model's layout and in its element types."""
        typed = self._typed(source, feeds)
        return replace(self.untyped_batch(typed), feeds=self._as_declared(typed))

    def detect_fixed_batch(self, source: str, feeds: Feeds) -> bool:
        """Returns whether the model runs at only one batch size, although it declares a dynamic one.

        If so, that size is recorded in `inputs`.
        """
        sizer, batch = self.sizer, self.untyped_batch(feeds)
        if not sizer or sizer.is_independent or batch.count == 1 or self.fixed_size(batch):
            return False
        if sizer.runs((batch := self.typed_batch(source, feeds)).feeds):
            return False
        size = next((size for size in _EXPORTED_SIZES if sizer.runs(batch.take([0] * size).feeds)), None)
        if size is None:
            return False
        self.note(f"the model declares a dynamic batch, but runs only with a batch of {size}")
        self.inputs = [
            replace(wanted, shape=(size, *wanted.shape[1:])) if wanted.shape and wanted.name in batch.axes else wanted
            for wanted in self.inputs
        ]
        return True

    def with_detected_batch_axis(self, source: str, wanted: ModelInput, arrays: Feeds) -> ModelInput:
        """Returns `wanted` with its batch on axis 1 if test runs show that it is time-major, and otherwise unchanged.

        A 3-D input is time-major if the slices along its first axis affect each other, and those along its second
        don't.
        """
        array, shape = arrays[wanted.name], wanted.shape or ()
        if not self.sizer or wanted.batch_axis or len(arrays) > 1:
            return wanted
        if not array.ndim == len(shape) == 3 or not array.size or len(array) < 2:
            return wanted
        first_may_be_time = not isinstance(shape[0], int)
        second_may_be_batch = shape[1] == 1 or not isinstance(shape[1], int)
        if not (first_may_be_time and second_may_be_batch):
            return wanted
        corner = in_type(source, array[:2], wanted, lambda _: None)
        if self.sizer.keeps_apart({wanted.name: corner}, 0) is not False:
            return wanted
        is_time_first = array.shape[1] == 1 or self.sizer.keeps_apart({wanted.name: corner[:, :2].copy()}, 1)
        return replace(wanted, batch_axis=1).batch_first() if is_time_first else wanted

    def _as_declared(self, feeds: Feeds) -> Feeds:
        """Puts the batch axes back where the model has them, in contiguous arrays."""
        return {wanted.name: np.require(wanted.swapped(feeds[wanted.name]), requirements="C") for wanted in self.inputs}

    def _typed(self, source: str, feeds: Feeds) -> Feeds:
        return {
            wanted.name: in_type(source, feeds[wanted.name], wanted, self._note_of_arrays) for wanted in self.inputs
        }

    def _split_dynamic_batches(self, source: str, parts: dict[str, list[Array]]) -> dict[str, list[Array]]:
        """Splits the inputs that have a dynamic batch size.

        If another input is already split, they get its batch size. Otherwise `_samples_at_once` chooses one.
        """
        dynamic = (wanted.name for wanted in self.inputs if wanted.shape and not wanted.fixed_batch)
        whole = {name: parts[name][0] for name in dynamic if len(parts[name]) == 1}
        lengths = {len(array) for array in whole.values()}
        if already_split := [batches for batches in parts.values() if len(batches) > 1 and batches[0].ndim]:
            rows, step = sum(map(len, already_split[0])), len(already_split[0][0])
        elif len(lengths) == 1 and max(lengths) > 1 and all(array.ndim > 1 for array in whole.values()):
            arrays = {name: batches[0] for name, batches in parts.items()}
            rows, step = max(lengths), self._samples_at_once(source, arrays, list(whole))
        else:
            return {}
        if step >= rows:
            return {}
        if whole and not (self.sizer and self.sizer.is_independent):
            axis = "second" if self.inputs[0].batch_axis else "first"
            self.note(f"the samples lie along the {axis} axis, and are fed {step} at a time")
        starts = range(0, rows, step)
        return {name: [array[at : at + step] for at in starts] for name, array in whole.items() if len(array) == rows}

    def _require_as_many(self, source: str, parts: dict[str, list[Array]]) -> None:
        """Raises InputError if the inputs have different numbers of samples, unless the model allows that.

        The first axes of two inputs may be unrelated, as those of queries and documents are. They are accepted if the
        axes have different names and the model runs on them.
        """
        axes = {wanted.name: wanted.shape[0] for wanted in self.inputs if wanted.shape and not wanted.fixed_batch}
        rows = {name: sum(map(len, parts[name])) for name in axes}
        if len(set(rows.values())) > 1:
            is_shared = any(axes[a] == axes[b] is not None and rows[a] != rows[b] for a, b in combinations(axes, 2))
            first = self._as_declared(self._typed(source, {name: batches[0] for name, batches in parts.items()}))
            if is_shared or (self.sizer and not self.sizer.runs(first)):
                raise _unlike_numbers(source, rows, "samples")

    def _samples_at_once(self, source: str, arrays: Feeds, batched: list[str]) -> int:
        """Chooses a batch size from a run on two samples if possible, and otherwise from the inputs' bytes."""
        one, two = (self._typed(source, arrays | {name: arrays[name][start:2] for name in batched}) for start in (1, 0))
        measured = self.sizer.samples_at_once(self._as_declared(one), self._as_declared(two)) if self.sizer else None
        return measured or max(1, _BATCH_BYTES // max(1, sum(one[name].nbytes for name in batched)))

    def _note_of_arrays(self, line: str) -> None:
        """Records an assumption, except for images: the user doesn't choose their type or shape."""
        if not self.are_images:
            self.note(line)


def _unlike_numbers(source: str, counts: dict[str, int], noun: str) -> InputError:
    found = listed(f"{count} for `{name}`" for name, count in counts.items())
    cause = f"{source} holds different numbers of samples for different inputs ({noun}: {found})"
    return InputError(f"{cause}; save as many of each")
