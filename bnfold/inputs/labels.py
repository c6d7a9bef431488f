"""Finds the label of each of the user's samples: in their own files, in files beside them, or by their folders."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bnfold.errors import InputError
from bnfold.inputs.files import explained_damage, member, open_numpy, unnamed_keys
from bnfold.inputs.listing import ARRAY_SUFFIXES, Listing, entries_of, is_labels
from bnfold.model.dtypes import Array
from bnfold.wording import counted, listed

WHERE_LABELS_GO = (
    "put the samples in a folder for each class, or add an array `labels` to their .npz file, or a labels.npy to their "
    "folder"
)
_LEADING_NUMBER = re.compile(r"([0-9]+)(?![0-9a-z])", re.IGNORECASE)


class Labels:
    def __init__(self, listing: Listing, input_names: Sequence[str], counts: Mapping[Path, int]) -> None:
        """`counts` has the number of samples in each source, once the data has been read through."""
        self._sources, self._input_names, self._counts = listing.sources, input_names, counts
        self._are_within = not listing.are_images and self._within(listing.sources[0]) is not None
        self._folders = {} if self._are_within else _class_folders(listing.sources)
        self._files = _label_files(listing.skipped)
        # Beside the classes' folders, such a file holds their names, or has an order of its own.
        if any(file.parent.absolute() in self._folders.values() for file in self._files):
            self._folders = {}

    @property
    def origin(self) -> str | None:
        """In words. None if there are no labels."""
        if self._folders:
            names = [f"`{folder.name}`" for folder in _class_numbers(set(self._folders.values()), None)]
            return f"the folders, in the order {listed(names)}"
        if self._are_within:
            return "saved with the samples"
        return f"those of {listed(f'`{file.name}`' for file in self._files)}" if self._files else None

    def of(self, numbers: Sequence[int], classes: int | None) -> list[Any]:
        """`numbers` are those of `Sample`. `classes` is how many the model has, if that is known."""
        labels = self._by_folder(classes) if self._folders else self._from_arrays
        return [labels[number] for number in numbers]

    def _by_folder(self, classes: int | None) -> list[int]:
        numbers = _class_numbers(set(self._folders.values()), classes)
        return [numbers[self._folders[source]] for source in self._sources for _ in range(self._counts[source])]

    @cached_property
    def _from_arrays(self) -> list[Any]:
        if self._are_within:
            return [
                label for path in self._sources for label in _one_for_each(path, self._within(path), self._counts[path])
            ]
        arrays = [self._array_in(file, ()) for file in self._files]
        if len(arrays) == len(self._sources):
            counts = [self._counts[source] for source in self._sources]
            return [label for found in zip(self._files, arrays, counts, strict=True) for label in _one_for_each(*found)]
        labels = [label for array in arrays if array is not None for label in np.atleast_1d(array)]
        _require_as_many(
            f"{self._files[0]}{', with the others,' * len(arrays[1:2])}", labels, sum(self._counts.values())
        )
        return labels

    def _within(self, source: Path) -> Array | None:
        if source.is_dir():
            files = [file for file in _label_files(entries_of(source)) if file.stem not in self._input_names]
            return self._array_in(files[0], ()) if files else None
        return self._array_in(source, self._input_names) if source.suffix.lower() == ".npz" else None

    @staticmethod
    def _array_in(path: Path, input_names: Sequence[str]) -> Array | None:
        """The one that is named as labels are, or else `y`, or else an unnamed one that no input takes."""
        with explained_damage(path):
            loaded = open_numpy(path)
            if isinstance(loaded, np.ndarray):
                return loaded
            with loaded:
                others = [name for name in loaded.files if name not in input_names]
                lacking = len(input_names) - (len(loaded.files) - len(others))
                # `classes` may well hold the classes' names.
                named = sorted(filter(is_labels, others), key=lambda name: name.lower().endswith("classes"))
                keys = [*named, *({"y"} & {*others} if others[lacking:] else ()), *unnamed_keys(others)[lacking:]]
                return member(path, loaded, keys[0]) if keys else None


def _label_files(files: Sequence[Path]) -> list[Path]:
    found = [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES and is_labels(file.stem)]
    return [file for file in found if not file.stem.lower().endswith("classes")] or found


def _one_for_each(path: Path, array: Array | None, samples: int) -> list[Any]:
    labels = (
        [] if array is None else [array[()]] if samples == 1 and array.shape[:1] != (1,) else [*np.atleast_1d(array)]
    )
    _require_as_many(str(path), labels, samples)
    return labels


def _require_as_many(holder: str, labels: Sequence[Any], samples: int) -> None:
    if len(labels) != samples:
        cause = f"{holder} holds {counted(len(labels), 'label')} for {counted(samples, 'sample')}"
        raise InputError(f"{cause}; save one for each sample, in the samples' order")


def _class_folders(sources: Sequence[Path]) -> dict[Path, Path]:
    """For each source, where its path parts from the others'. Empty unless each lies in such a folder."""
    top = Path(os.path.commonpath([source.absolute().parent for source in sources]))
    below = {source: source.absolute().relative_to(top).parts for source in sources}
    return {source: top / parts[0] for source, parts in below.items()} if min(map(len, below.values())) > 1 else {}


def _class_numbers(folders: set[Path], classes: int | None) -> dict[Path, int]:
    """By their leading numbers if all have one. Otherwise in sorted order, as torchvision and Keras number them."""
    beside = entries_of(next(iter(folders)).parent)
    ordered = sorted(
        (entry for entry in beside if entry in folders or _is_empty_folder(entry)), key=lambda entry: entry.name
    )
    numbers = {folder: int(match[1]) for folder in ordered if (match := _LEADING_NUMBER.match(folder.name))}
    if len(set(numbers.values())) == len(ordered):
        ordered.sort(key=numbers.__getitem__)
        # If all classes are there, the numbers may start at 1.
        if len(ordered) != classes:
            return {folder: numbers[folder] for folder in ordered}
    return {folder: number for number, folder in enumerate(ordered)}


def _is_empty_folder(path: Path) -> bool:
    """A class that has no samples still takes its place in the order."""
    return path.is_dir() and not entries_of(path)
