"""Reads the user's data as batches that a model takes, one file at a time."""

import copy
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.data.batch import Batch
from bnfold.data.files import read_arrays, release_pages
from bnfold.data.grouping import images_together, in_fixed_size
from bnfold.data.labels import Labels
from bnfold.data.listing import list_sources
from bnfold.data.matching import by_name, in_batches, in_type
from bnfold.data.model_inputs import ModelInput, sample_axes
from bnfold.data.splitting import Feeds, Splitter
from bnfold.errors import InputError
from bnfold.graph.dtypes import FLOATS
from bnfold.options import ImageOptions, RunOptions, flags_given
from bnfold.wording import counted, listed

if TYPE_CHECKING:  # `fuse` checks the data without loading onnxruntime
    from bnfold.data.batching import BatchSizer
    from bnfold.data.images import ImageCache

# The total strides to try. A network halves an image at most seven times.
_STRIDES = [1 << halvings for halvings in range(8)]

# How many files `some_batches` reads. That is enough to measure the data's standard deviation within a tenth.
_SOME_FILES = 64


class Reader:
    """Reads the files of --inputs as batches, and records what it had to assume about them."""

    def __init__(self, path: Path, inputs: list[ModelInput], options: RunOptions, sizer: "BatchSizer | None") -> None:
        self._options = options
        self._names = [wanted.name for wanted in inputs]
        inputs = [wanted.batch_first() for wanted in inputs]
        self._listing = listing = list_sources(path, self._names, lambda source: _samples_in(source, inputs[0]))
        # The assumptions made so far, as an ordered set of lines for the report.
        self.assumed: dict[str, None] = {}
        self._splitter = Splitter(inputs, sizer, listing.are_images, self.assumed)
        # How many samples each source held, of those that were read.
        self._counts: dict[Path, int] = {}
        self._sources_to_check = listing.sources
        self._room_for_pictures = 0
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
        """Yields all samples in batches, or only those at the positions `numbers`.

        `numbers` can be used only after all the data has been read once.
        """
        batches = self._as_saved(None if numbers is None else set(numbers))
        if self._listing.are_images:
            batches = images_together(self._splitter, batches)
        return in_fixed_size(self._splitter, batches)

    def some_batches(self, images: ImageOptions) -> Iterator[Batch]:
        """Yields batches from an evenly spread subset of the files, with these image options.

        Records no assumptions.
        """
        sources = self._sources_to_check
        some = copy.copy(self)
        some._listing = self._listing._replace(sources=sources[:: -(-len(sources) // _SOME_FILES)])
        some._options = replace(self._options, images=images)
        some.assumed = {}
        some._counts = {}
        some._splitter = replace(self._splitter, assumed=some.assumed)
        return some.batches()

    def keep_pictures(self, most_bytes: int) -> None:
        """Starts to cache the most recently used decoded images, up to this total size."""
        self._room_for_pictures = most_bytes
        vars(self).pop("_pictures", None)

    def prefer_pictures(self, numbers: Iterable[int]) -> None:
        """Restricts `some_batches` to these samples, if the data is images. That avoids decoding any others for it."""
        if self._listing.are_images:
            self._sources_to_check = [self._listing.sources[number] for number in numbers]

    @cached_property
    def _pictures(self) -> "ImageCache":
        from bnfold.data.images import ImageCache

        return ImageCache(self._room_for_pictures)

    def fixed_size(self, batch: Batch) -> int | None:
        """Returns the model's fixed batch size, or None if its batch is dynamic."""
        return self._splitter.fixed_size(batch)

    @property
    def are_scaled_pictures(self) -> bool:
        """Whether the data is images for a float input, so that --pixels, --mean and --std apply."""
        return self._listing.are_images and self._splitter.inputs[0].elem_type in FLOATS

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

    def _as_saved(self, numbers: Set[int] | None) -> Iterator[Batch]:
        """Yields the batches of every source that holds one of the samples `numbers`. None means all samples."""
        start = 0
        for position, path in enumerate(self._listing.sources):
            if numbers is None or not numbers.isdisjoint(range(start, start + self._counts[path])):
                yield from self._saved_in(position, start, numbers)
            start += self._counts[path]

    def _saved_in(self, position: int, start: int, numbers: Set[int] | None) -> Iterator[Batch]:
        """Yields the batches of the source at `position`, whose first sample has the number `start`."""
        sources = self._listing.sources
        in_memory = self._options.inputs_are_from_memory
        path = sources[position]
        source = f"item {position + 1} of inputs" if in_memory else str(path)
        arrays = self._read(source, path)
        if arrays and not any(array.size for array in arrays.values()):
            shape = list(next(iter(arrays.values())).shape)
            raise InputError(f"{source} holds an empty array, of the shape {shape}; save some samples in it")
        parts = self._splitter.split(source, arrays)
        if not self._counts and self._splitter.detect_fixed_batch(source, parts[0]):
            parts = self._splitter.split(source, arrays)
        counts = [self._splitter.untyped_batch(feeds).count for feeds in parts]
        self._counts[path] = sum(counts)
        for done, (feeds, count) in enumerate(zip(parts, counts, strict=True), 1):
            held = range(start, start + count)
            start += count
            rows = [row for row, number in enumerate(held) if numbers is None or number in numbers]
            if not rows:
                continue
            kind = f"the data of {source if in_memory else path.name}"
            places = []
            if len(sources) > 1:
                places.append(f"{'item' if in_memory else 'file'} {position + 1} of {len(sources)}")
            if len(parts) > 1:
                places.append(f"batch {done} of {len(parts)}")
                kind += f", batch {done}"
            batch = self._splitter.typed_batch(source, feeds)
            release_pages(arrays.values())
            if time_first := listed(f"`{name}`" for name in sorted(batch.axes) if batch.axes[name]):
                self._note(f"the samples of {time_first} lie along the second axis")
            share_done = (position + done / len(parts)) / len(sources)
            batch = replace(batch, kind=kind, place=", ".join(places), share_done=share_done, numbers=tuple(held))
            yield batch if len(rows) == count else batch.take(rows)

    def _read(self, source: str, path: Path) -> Feeds:
        """Reads one source as an array for each input, with the batch axis first. `source` names it in messages."""
        if not self._listing.are_images:
            arrays = by_name(source, read_arrays(path, self._names), self._splitter.inputs, self._note)
            if path == self._listing.sources[0]:
                self._splitter.inputs = [
                    self._splitter.with_detected_batch_axis(source, wanted, arrays) for wanted in self._splitter.inputs
                ]
            return {wanted.name: wanted.swapped(arrays[wanted.name]) for wanted in self._splitter.inputs}
        from bnfold.data.images import read_image

        wanted = self._splitter.inputs[0]
        picture = read_image(path, wanted, self._options.images, self._stride, self._note, self._pictures)
        return {wanted.name: in_type(source, picture, wanted, lambda _: None)}

    @cached_property
    def _stride(self) -> int:
        """The number that an image's sides must be a multiple of, found by running the model on blank images.

        A network that downsamples and then upsamples, as a U-Net does, may fail on other sizes.
        """
        from bnfold.data.images import blank_image

        sizer, wanted = self._splitter.sizer, self._splitter.inputs[0]
        if not sizer:
            return 1
        for stride in _STRIDES:
            # The sides are odd multiples, so that no larger stride divides them, and at least the largest stride.
            multiple = -(-_STRIDES[-1] // stride) | 1
            blank = blank_image(wanted, multiple * stride, (multiple + 2) * stride)
            if blank is None or sizer.runs({wanted.name: blank}):
                return stride
        return 1

    def _note(self, line: str) -> None:
        self.assumed[line] = None


def _samples_in(path: Path, wanted: ModelInput) -> int:
    """Counts the samples in a source, for a model of one input. Returns 0 if the model doesn't take them."""
    with suppress(InputError):
        source = str(path)
        array = wanted.swapped(by_name(source, read_arrays(path, [wanted.name]), [wanted], lambda _: None)[wanted.name])
        batches = in_batches(source, array, wanted, lambda _: None)
        return sum(sample_axes({wanted.name: wanted.swapped(batch)}, [wanted])[0] for batch in batches)
    return 0
