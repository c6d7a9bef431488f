"""The user's data as batches that a model takes, read one source at a time."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bnfold.errors import InputError
from bnfold.inputs.files import read_arrays, release_pages
from bnfold.inputs.labels import Labels
from bnfold.inputs.listing import list_sources
from bnfold.inputs.matching import ModelInput, by_name, in_batches, in_type
from bnfold.model.dtypes import FLOATS, Array
from bnfold.options.declaring import flags_given
from bnfold.options.running import ImageOptions, RunOptions
from bnfold.wording import counted, listed

# The size of a batch when nothing is known of the tensors that the model makes from it.
_BATCH_BYTES = 1 << 23

# A network halves a picture at most seven times. It is tried on sides of at least the largest such stride.
_STRIDES = [1 << halvings for halvings in range(8)]

# Enough to measure the deviation of the data within a tenth.
_SOME_FILES = 64

_TOKEN_MASKS = ("attention_mask", "input_mask")

Feeds = dict[str, Array]


@dataclass(frozen=True)
class Sample:
    """Values for all of a model's inputs. `kind` describes them in messages."""

    feeds: dict[str, Any]
    kind: str
    # How far through the inputs it lies, such as "file 3 of 200".
    place: str = ""
    share_done: float = 0
    # If repeats fill up a fixed batch: how many samples are real, and the batch size.
    filled: tuple[int, int] | None = None
    # How many real samples it holds.
    count: int = 1
    # The inputs whose samples lie along their second axis.
    time_first: frozenset[str] = frozenset()
    # The place of each real sample in the user's data.
    numbers: tuple[int, ...] = ()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: np.shape(value) for name, value in self.feeds.items()}

    @property
    def nbytes(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in self.feeds.values())

    def without_repeats(self, result: Array) -> Array:
        """A tensor that a model computed from these feeds, less the samples that only filled up the batch."""
        for axis in (1, 0) if self.time_first else (0,):
            if self.filled and result.shape[axis : axis + 1] == self.filled[1:]:
                return result.take(range(self.filled[0]), axis)
        return result

    def real_part(self, result: Array) -> Array:
        """The same, with zeros for the tokens that only pad a sentence."""
        result = self.without_repeats(result)
        if (real := self.real_tokens) is not None and result.shape[:2] == real.shape and result.ndim > 2:
            return np.where(real.reshape(*real.shape, *[1] * (result.ndim - 2)), result, result.dtype.type(0))
        return result

    @property
    def real_tokens(self) -> Array | None:
        """Where an attention mask is set. None if it pads nothing."""
        for name, mask in self.feeds.items():
            if (
                str(name).endswith(_TOKEN_MASKS)
                and np.ndim(mask) == 2
                and mask.any()
                and not mask.all()
                and mask.min() == 0
            ):
                return np.asarray(self.without_repeats(mask) != 0)
        return None


class Sizer(Protocol):
    """Tells how large a batch may be. `runtime.batching` has the implementation."""

    is_independent: bool

    def samples_at_once(self, one: Feeds, two: Feeds) -> int | None: ...

    def runs(self, feeds: Feeds) -> bool: ...

    def keeps_apart(self, two: Feeds, axis: int) -> bool | None: ...


class Data:
    def __init__(self, path: Path, inputs: list[ModelInput], options: RunOptions, sizer: Sizer | None) -> None:
        # Within this class, every array has its samples along the first axis.
        self._inputs, self._options, self._sizer = [wanted.batch_first() for wanted in inputs], options, sizer
        self._names = [wanted.name for wanted in inputs]
        self._listing = listing = list_sources(path, self._names, self._samples_in)
        # What was assumed so far, each line once.
        self.assumed: dict[str, None] = {}
        # How many samples each source held, of those that were read.
        self._counts: dict[Path, int] = {}
        if listing.are_images and len(inputs) != 1:
            raise InputError(f"{path} holds images, but the model takes {len(inputs)} inputs; save them in a .npz file")
        if options.shape and not listing.are_images:
            raise InputError("arrays in --inputs fix the shapes, so --shape can't apply; give one of the two")
        if listing.are_images:
            from bnfold.inputs.images import require_known_depth

            require_known_depth(listing.sources)
        else:
            for flag in flags_given(options.images):
                self._note(f"{flag} applies only to images, so the arrays are used unchanged")
        if names := listed(f"`{file.relative_to(path)}`" for file in listing.skipped):
            self._note(f"skipped {counted(len(listing.skipped), 'other file')} in the folder: {names}")

    def samples(self) -> Iterator[Sample]:
        count = 0
        for sample in self._full_batches():
            numbers, count = tuple(range(count, count + sample.count)), count + sample.count
            if time_first := frozenset(wanted.name for wanted in self._inputs if wanted.batch_axis):
                self._note(
                    f"the samples of {listed(f'`{name}`' for name in sorted(time_first))} lie along the second axis"
                )
            yield replace(sample, feeds=self._as_declared(sample.feeds), time_first=time_first, numbers=numbers)

    def some_samples(self, images: ImageOptions) -> Iterator[Sample]:
        """From a limited number of files, spread evenly. What is assumed for them is not noted."""
        some, sources = copy.copy(self), self._listing.sources
        some._listing = self._listing._replace(sources=sources[:: -(-len(sources) // _SOME_FILES)])
        some._options, some.assumed, some._counts = replace(self._options, images=images), {}, {}
        return some.samples()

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
            return sum(batch_size({wanted.name: batch}) for batch in in_batches(source, array, wanted, lambda _: None))
        return 0

    def _full_batches(self) -> Iterator[Sample]:
        """Batches that are too short for the model wait for the next ones, which may fill them."""
        waiting: Sample | None = None
        for sample in self._batched_pictures() if self._listing.are_images else self._as_saved():
            if waiting and (joined := self._joined(waiting, sample)):
                sample = joined
            elif waiting:
                yield self._filled(waiting)
            waiting = sample if self._shortfall(sample) else None
            if not waiting:
                yield sample
        if waiting:
            yield self._filled(waiting)

    def _batched_pictures(self) -> Iterator[Sample]:
        group: list[Sample] = []
        for sample in self._as_saved():
            if group and not self._has_room(group, sample):
                yield _concatenated(group)
                group = []
            group.append(sample)
        yield _concatenated(group)

    def _has_room(self, group: list[Sample], picture: Sample) -> bool:
        wanted = self._inputs[0]
        if not self._sizer or not wanted.shape or wanted.fixed_batch or picture.shapes != group[0].shapes:
            return False
        two = _concatenated([group[0], picture]).feeds
        most = self._sizer.samples_at_once(picture.feeds, two)
        return self._sizer.is_independent and len(group) < (most or 0)

    def _as_saved(self) -> Iterator[Sample]:
        sources, in_memory = self._listing.sources, self._options.inputs_are_from_memory
        for number, path in enumerate(sources, 1):
            source = f"item {number} of inputs" if in_memory else str(path)
            arrays = self._read(source, path)
            if arrays and not any(array.size for array in arrays.values()):
                shape = list(next(iter(arrays.values())).shape)
                raise InputError(f"{source} holds an empty array, of the shape {shape}; save some samples in it")
            batches = self._batches(source, arrays)
            held = [1 if self._listing.are_images else batch_size(feeds) for feeds in batches]
            self._counts[path] = sum(held)
            for count, feeds in enumerate(batches, 1):
                places, kind = [], f"the data of {source if in_memory else path.name}"
                if len(sources) > 1:
                    places.append(f"{'item' if in_memory else 'file'} {number} of {len(sources)}")
                if len(batches) > 1:
                    places.append(f"batch {count} of {len(batches)}")
                    kind += f", batch {count}"
                typed, share_done = self._typed(source, feeds), (number - 1 + count / len(batches)) / len(sources)
                release_pages(arrays.values())
                yield Sample(typed, kind, ", ".join(places), share_done, count=held[count - 1])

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
        from bnfold.inputs.images import read_image

        return {self._names[0]: read_image(path, self._inputs[0], self._options.images, self._stride, self._note)}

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
        from bnfold.inputs.images import blank_image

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

    def _shortfall(self, sample: Sample) -> tuple[int, int] | None:
        """How many samples there are, and how many the model takes, if that is more."""
        fixed = ((len(sample.feeds[wanted.name]), wanted.fixed_batch) for wanted in self._inputs if wanted.fixed_batch)
        return next(((rows, size) for rows, size in fixed if rows < size), None)

    def _joined(self, first: Sample, second: Sample) -> Sample | None:
        short = self._shortfall(first), self._shortfall(second)
        if not (short[0] and short[1]) or short[0][0] + short[1][0] > short[0][1]:
            return None
        pairs = {name: (first.feeds[name], second.feeds[name]) for name in self._names}
        if any(a.shape != (short[0][0], *b.shape[1:]) or b.shape[:1] != short[1][:1] for a, b in pairs.values()):
            return None
        feeds = {name: np.concatenate(pair) for name, pair in pairs.items()}
        return replace(second, feeds=feeds, kind=first.kind, count=first.count + second.count)

    def _filled(self, sample: Sample) -> Sample:
        rows, size = self._shortfall(sample) or (0, 0)
        self._note(f"the model takes {size} samples at a time, so a shorter batch is filled with repeats")
        short = [wanted.name for wanted in self._inputs if wanted.fixed_batch != rows and wanted.shape]
        feeds = {name: sample.feeds[name][np.arange(size) % rows] for name in short if len(sample.feeds[name]) == rows}
        return replace(sample, feeds=sample.feeds | feeds, filled=(rows, size))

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


def batch_size(feeds: dict[str, Any]) -> int:
    """The length of the first axis, if there are other axes too."""
    return next((len(value) for value in feeds.values() if getattr(value, "ndim", 0) > 1), 1)


def _concatenated(group: list[Sample]) -> Sample:
    first, last = group[0], group[-1]
    if first is last:
        return first
    feeds = {name: np.concatenate([sample.feeds[name] for sample in group]) for name in first.feeds}
    return replace(last, feeds=feeds, kind=f"{first.kind} and the {len(group) - 1} after it", count=len(group))
