"""Reads the user's data as batches that a model takes, one file at a time."""

import copy
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bnfold.data.batch import Batch, joined
from bnfold.data.files import read_arrays, release_pages
from bnfold.data.labels import Labels
from bnfold.data.listing import list_sources
from bnfold.data.matching import by_name, in_batches, in_type
from bnfold.data.model_inputs import ModelInput, sample_axes
from bnfold.errors import InputError
from bnfold.graph.dtypes import FLOATS, Array
from bnfold.options import ImageOptions, RunOptions, flags_given
from bnfold.wording import counted, listed

if TYPE_CHECKING:  # `fuse` checks the data without loading onnxruntime
    from bnfold.data.batching import BatchSizer
    from bnfold.data.images import ImageCache

# The size of a batch when nothing is known of the tensors that the model makes from it.
_BATCH_BYTES = 1 << 23

# A network halves a picture at most seven times. It is tried on sides of at least the largest such stride.
_STRIDES = [1 << halvings for halvings in range(8)]

# Enough to measure the deviation of the data within a tenth.
_SOME_FILES = 64

# The batch sizes with which models are usually exported.
_EXPORTED_SIZES = (1, 2, 4, 8, 16, 32)

Feeds = dict[str, Array]


class Reader:
    def __init__(self, path: Path, inputs: list[ModelInput], options: RunOptions, sizer: "BatchSizer | None") -> None:
        # Until they make a Batch, all arrays have their samples along the first axis.
        self._inputs, self._options, self._sizer = [wanted.batch_first() for wanted in inputs], options, sizer
        self._names = [wanted.name for wanted in inputs]
        self._listing = listing = list_sources(path, self._names, self._samples_in)
        # What was assumed so far, each line once.
        self.assumed: dict[str, None] = {}
        # How many samples each source held, of those that were read.
        self._counts: dict[Path, int] = {}
        self._sources_to_check, self._room_for_pictures = listing.sources, 0
        if listing.are_images and len(inputs) != 1:
            raise InputError(f"{path} holds images, but the model takes {len(inputs)} inputs; save them in a .npz file")
        if options.shape and not listing.are_images:
            raise InputError("arrays in --inputs fix the shapes, so --shape can't apply; give one of the two")
        if listing.are_images:
            from bnfold.data.images import require_known_depth

            require_known_depth(listing.sources)
        elif flags := listed(flags_given(options.images)):
            cause = f"--inputs gives arrays, which are fed as they are, so {flags} would have no effect"
            raise InputError(
                f"{cause}; prepare the arrays as the model expects them and leave that out, or give pictures"
            )
        if names := listed(f"`{file.relative_to(path)}`" for file in listing.skipped):
            self._note(f"skipped {counted(len(listing.skipped), 'other file')} in the folder: {names}")

    def batches(self, numbers: Iterable[int] | None = None) -> Iterator[Batch]:
        """All samples or, once those have been read, only the ones at these positions."""
        batches = self._as_saved(None if numbers is None else set(numbers))
        return self._in_fixed_size(self._pictures_together(batches) if self._listing.are_images else batches)

    def some_batches(self, images: ImageOptions) -> Iterator[Batch]:
        """From a limited number of files, spread evenly. What is assumed for them is not noted."""
        some, sources = copy.copy(self), self._sources_to_check
        some._listing = self._listing._replace(sources=sources[:: -(-len(sources) // _SOME_FILES)])
        some._options, some.assumed, some._counts = replace(self._options, images=images), {}, {}
        return some.batches()

    def keep_pictures(self, most_bytes: int) -> None:
        """From now on, keep the latest decoded pictures in memory, up to this size."""
        self._room_for_pictures = most_bytes
        vars(self).pop("_pictures", None)

    def prefer_pictures(self, numbers: Iterable[int]) -> None:
        """Make `some_batches` choose among these samples, if they are pictures, so that no others are decoded."""
        if self._listing.are_images:
            self._sources_to_check = [self._listing.sources[number] for number in numbers]

    @cached_property
    def _pictures(self) -> "ImageCache":
        from bnfold.data.images import ImageCache

        return ImageCache(self._room_for_pictures)

    def fixed_size(self, batch: Batch) -> int | None:
        """The only number of samples that the model takes. None if it takes any."""
        return max((wanted.fixed_batch or 0 for wanted in self._inputs if wanted.name in batch.axes), default=0) or None

    @property
    def are_scaled_pictures(self) -> bool:
        """Whether --pixels, --mean and --std apply."""
        return self._listing.are_images and self._inputs[0].elem_type in FLOATS

    @cached_property
    def labels(self) -> Labels | None:
        labels = Labels(self._listing, self._names, self._counts)
        if labels.origin is None:
            return None
        self._note(f"the labels are {labels.origin}")
        return labels

    @property
    def why_no_labels(self) -> str:
        return Labels(self._listing, self._names, self._counts).why_none

    def _as_declared(self, feeds: Feeds) -> Feeds:
        return {
            wanted.name: np.require(wanted.swapped(feeds[wanted.name]), requirements="C") for wanted in self._inputs
        }

    def _samples_in(self, path: Path) -> int:
        with suppress(InputError):
            (wanted,), source = self._inputs, str(path)
            array = wanted.swapped(
                by_name(source, read_arrays(path, self._names), [wanted], lambda _: None)[wanted.name]
            )
            batches = in_batches(source, array, wanted, lambda _: None)
            return sum(sample_axes({wanted.name: wanted.swapped(batch)}, [wanted])[0] for batch in batches)
        return 0

    def _in_fixed_size(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The samples of batches that are too short for the model wait for the next ones."""
        waiting: list[Batch] = []
        for batch in batches:
            size = self.fixed_size(batch) or 0
            if waiting and not waiting[0].can_join(batch):
                yield self._filled(joined(waiting))
                waiting = []
            if batch.count >= size and not waiting:
                yield batch
                continue
            waiting += (batch.take([row]) for row in range(batch.count))
            if len(waiting) >= size:
                yield joined(waiting[:size])
                del waiting[:size]
        if waiting:
            yield self._filled(joined(waiting))

    def _filled(self, batch: Batch) -> Batch:
        size = self.fixed_size(batch) or batch.count
        self._note(f"the model takes {size} samples at a time, so a shorter batch is filled with repeats")
        return batch.filled_to(size)

    def _pictures_together(self, pictures: Iterable[Batch]) -> Iterator[Batch]:
        group: list[Batch] = []
        for picture in pictures:
            if group and not self._has_room(group, picture):
                yield joined(group)
                group = []
            group.append(picture)
        if group:
            yield joined(group)

    def _has_room(self, group: list[Batch], picture: Batch) -> bool:
        if not (self._sizer and self._inputs[0].shape and picture.can_join(group[0])) or self.fixed_size(picture):
            return False
        most = self._sizer.samples_at_once(picture.feeds, joined([group[0], picture]).feeds)
        return self._sizer.is_independent and len(group) < (most or 0)

    def _as_saved(self, numbers: Set[int] | None) -> Iterator[Batch]:
        start = 0
        for position, path in enumerate(self._listing.sources):
            if numbers is None or not numbers.isdisjoint(range(start, start + self._counts[path])):
                yield from self._saved_in(position, start, numbers)
            start += self._counts[path]

    def _saved_in(self, position: int, start: int, numbers: Set[int] | None) -> Iterator[Batch]:
        """The batches of one source, whose first sample has the number `start`."""
        sources, in_memory = self._listing.sources, self._options.inputs_are_from_memory
        path = sources[position]
        source = f"item {position + 1} of inputs" if in_memory else str(path)
        arrays = self._read(source, path)
        if arrays and not any(array.size for array in arrays.values()):
            shape = list(next(iter(arrays.values())).shape)
            raise InputError(f"{source} holds an empty array, of the shape {shape}; save some samples in it")
        parts = self._batches(source, arrays)
        if not self._counts and self._fix_built_in_size(source, parts[0]):
            parts = self._batches(source, arrays)
        counts = [self._batch_of(feeds).count for feeds in parts]
        self._counts[path] = sum(counts)
        for done, (feeds, count) in enumerate(zip(parts, counts, strict=True), 1):
            held, start = range(start, start + count), start + count
            rows = [row for row, number in enumerate(held) if numbers is None or number in numbers]
            if not rows:
                continue
            places, kind = [], f"the data of {source if in_memory else path.name}"
            if len(sources) > 1:
                places.append(f"{'item' if in_memory else 'file'} {position + 1} of {len(sources)}")
            if len(parts) > 1:
                places.append(f"batch {done} of {len(parts)}")
                kind += f", batch {done}"
            batch = self._typed_batch(source, feeds)
            release_pages(arrays.values())
            if time_first := listed(f"`{name}`" for name in sorted(batch.axes) if batch.axes[name]):
                self._note(f"the samples of {time_first} lie along the second axis")
            share_done = (position + done / len(parts)) / len(sources)
            batch = replace(batch, kind=kind, place=", ".join(places), share_done=share_done, numbers=tuple(held))
            yield batch if len(rows) == count else batch.take(rows)

    def _batch_of(self, feeds: Feeds) -> Batch:
        """With views of the arrays, in the model's layout."""
        feeds = {wanted.name: wanted.swapped(feeds[wanted.name]) for wanted in self._inputs}
        if self._listing.are_images and feeds[self._names[0]].shape[:1] != (1,):
            return Batch(feeds, "")
        count, axes = sample_axes(feeds, self._inputs)
        return Batch(feeds, "", count=count, axes=axes)

    def _typed_batch(self, source: str, feeds: Feeds) -> Batch:
        typed = self._typed(source, feeds)
        return replace(self._batch_of(typed), feeds=self._as_declared(typed))

    def _fix_built_in_size(self, source: str, feeds: Feeds) -> bool:
        """Give the inputs a fixed batch size if the model declares a dynamic one, and yet runs on one size only."""
        sizer, batch = self._sizer, self._batch_of(feeds)
        if not sizer or sizer.is_independent or batch.count == 1 or self.fixed_size(batch):
            return False
        if sizer.runs((batch := self._typed_batch(source, feeds)).feeds):
            return False
        size = next((size for size in _EXPORTED_SIZES if sizer.runs(batch.take([0] * size).feeds)), None)
        if size is None:
            return False
        self._note(f"the model declares a dynamic batch, but runs only with a batch of {size}")
        self._inputs = [
            replace(wanted, shape=(size, *wanted.shape[1:])) if wanted.shape and wanted.name in batch.axes else wanted
            for wanted in self._inputs
        ]
        return True

    def _typed(self, source: str, feeds: Feeds) -> Feeds:
        return {
            wanted.name: in_type(source, feeds[wanted.name], wanted, self._note_of_arrays) for wanted in self._inputs
        }

    def _read(self, source: str, path: Path) -> Feeds:
        if not self._listing.are_images:
            arrays = by_name(source, read_arrays(path, self._names), self._inputs, self._note)
            if path == self._listing.sources[0]:
                self._inputs = [self._with_its_batch_axis(source, wanted, arrays) for wanted in self._inputs]
            return {wanted.name: wanted.swapped(arrays[wanted.name]) for wanted in self._inputs}
        from bnfold.data.images import read_image

        wanted = self._inputs[0]
        picture = read_image(path, wanted, self._options.images, self._stride, self._note, self._pictures)
        return {wanted.name: in_type(source, picture, wanted, lambda _: None)}

    def _with_its_batch_axis(self, source: str, wanted: ModelInput, arrays: Feeds) -> ModelInput:
        """Where nothing says so, a sequence has time first if its rows affect each other, and its columns don't."""
        array, shape = arrays[wanted.name], wanted.shape or ()
        if (
            not self._sizer
            or wanted.batch_axis
            or len(arrays) > 1
            or not array.ndim == len(shape) == 3
            or not array.size
        ):
            return wanted
        if isinstance(shape[0], int) or len(array) < 2 or (shape[1] not in (1, None) and not isinstance(shape[1], str)):
            return wanted
        corner = in_type(source, array[:2], wanted, lambda _: None)
        if self._sizer.keeps_apart({wanted.name: corner}, 0) is not False:
            return wanted
        is_time_first = array.shape[1] == 1 or self._sizer.keeps_apart({wanted.name: corner[:, :2].copy()}, 1)
        return replace(wanted, batch_axis=1).batch_first() if is_time_first else wanted

    @cached_property
    def _stride(self) -> int:
        """What a picture's sides must be multiples of: a network that halves and doubles them may run on no others."""
        from bnfold.data.images import blank_image

        sizer, wanted = self._sizer, self._inputs[0]
        for stride in _STRIDES if sizer else ():
            # Odd multiples, which no larger stride divides.
            multiple = -(-_STRIDES[-1] // stride) | 1
            blank = blank_image(wanted, multiple * stride, (multiple + 2) * stride)
            if blank is None or (sizer and sizer.runs({wanted.name: blank})):
                return stride
        return 1

    def _batches(self, source: str, arrays: Feeds) -> list[Feeds]:
        parts = {
            wanted.name: in_batches(source, arrays[wanted.name], wanted, self._note_of_arrays)
            for wanted in self._inputs
        }
        self._require_as_many(source, parts)
        parts |= self._split_dynamic_batches(source, parts)
        counts = {len(batches) for batches in parts.values()} - {1}
        if len(counts) > 1:
            raise _unlike_numbers(source, {name: len(batches) for name, batches in parts.items()}, "batches")
        for name, batches in parts.items():
            if counts and len(batches) == 1:
                self._note(f"`{name}` has one value, which serves for every batch")
        numbers = range(max(counts, default=1))
        return [{name: batches[at % len(batches)] for name, batches in parts.items()} for at in numbers]

    def _split_dynamic_batches(self, source: str, parts: dict[str, list[Array]]) -> dict[str, list[Array]]:
        """An input with a dynamic batch is split where the others are, or else by its size."""
        dynamic = (wanted.name for wanted in self._inputs if wanted.shape and not wanted.fixed_batch)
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
        if whole and not (self._sizer and self._sizer.is_independent):
            axis = "second" if self._inputs[0].batch_axis else "first"
            self._note(f"the samples lie along the {axis} axis, and are fed {step} at a time")
        starts = range(0, rows, step)
        return {name: [array[at : at + step] for at in starts] for name, array in whole.items() if len(array) == rows}

    def _require_as_many(self, source: str, parts: dict[str, list[Array]]) -> None:
        """Two inputs may have first axes of their own, such as queries and documents. The model then runs on them."""
        axes = {wanted.name: wanted.shape[0] for wanted in self._inputs if wanted.shape and not wanted.fixed_batch}
        rows = {name: sum(map(len, parts[name])) for name in axes}
        if len(set(rows.values())) > 1:
            is_shared = any(axes[a] == axes[b] is not None and rows[a] != rows[b] for a, b in combinations(axes, 2))
            first = self._as_declared(self._typed(source, {name: batches[0] for name, batches in parts.items()}))
            if is_shared or (self._sizer and not self._sizer.runs(first)):
                raise _unlike_numbers(source, rows, "samples")

    def _samples_at_once(self, source: str, arrays: Feeds, batched: list[str]) -> int:
        one, two = (self._typed(source, arrays | {name: arrays[name][start:2] for name in batched}) for start in (1, 0))
        measured = self._sizer.samples_at_once(self._as_declared(one), self._as_declared(two)) if self._sizer else None
        return measured or max(1, _BATCH_BYTES // max(1, sum(one[name].nbytes for name in batched)))

    def _note(self, line: str) -> None:
        self.assumed[line] = None

    def _note_of_arrays(self, line: str) -> None:
        """Users don't choose an image's type or shape, so converting those is not worth a note."""
        if not self._listing.are_images:
            self._note(line)


def _unlike_numbers(source: str, counts: dict[str, int], noun: str) -> InputError:
    found = listed(f"{count} for `{name}`" for name, count in counts.items())
    cause = f"{source} holds different numbers of samples for different inputs ({noun}: {found})"
    return InputError(f"{cause}; save as many of each")
