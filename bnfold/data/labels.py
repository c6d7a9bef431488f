"""Finds each sample's label: in the file that holds the sample, in a separate file, or in its folder's name."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bnfold.data.class_order import are_numbered, class_numbers, find_class_list, how_to_list, in_order
from bnfold.data.files import explained_damage, member, open_numpy, unnamed_keys
from bnfold.data.label_table import NUMBER, Entry, read_tables
from bnfold.data.listing import ARRAY_SUFFIXES, IMAGE_SUFFIXES, Listing, entries_of, is_labels, name_without
from bnfold.data.text_rows import TEXT_SUFFIXES, composed
from bnfold.errors import InputError
from bnfold.graph.dtypes import Array
from bnfold.wording import counted, listed, quoted

_WHERE_LABELS_GO = (
    "put the samples in a folder for each class, or add to their folder a labels.csv with a file name and a class in "
    "each row, or a labels.npy, or add an array `labels` to their .npz file"
)
_SPLIT = re.compile(
    r"(train(ing)?|val(id|idation)?|test(ing)?|dev|eval|calib(ration)?)[\W_]?([0-9]*|set|data|images)", re.IGNORECASE
)
_LIKE_LABELS = re.compile(r"label|class|target|annot|truth|^y[\W_]|\.(csv|tsv|json|xlsx)$", re.IGNORECASE)


class _Origin(NamedTuple):
    """Where the labels are stored: a description for the report, and a function that reads them.

    `read` takes the model's number of classes, and returns a label for each sample.
    """

    words: str
    read: Callable[[int | None], list[Any]]


class Labels:
    """The labels of the user's data. Several ways to store labels are tried in turn, and the first match is used."""

    def __init__(self, listing: Listing, input_names: Sequence[str], counts: Mapping[Path, int]) -> None:
        """Looks for the labels, but reads them only when they are needed.

        `counts` gives each source's number of samples. The caller may fill it in later, before it asks for labels.
        """
        self._listing = listing
        self._sources = listing.sources
        self._input_names = input_names
        self._counts = counts
        self._texts = [
            file for file in listing.skipped if file.suffix.lower() in TEXT_SUFFIXES and is_labels(file.stem)
        ]
        self._folders = _top_folders(listing.sources)
        self._origin = self._saved_within() or self._y_files() or self._tables() or self._classes() or self._arrays()
        self._labels: dict[int | None, list[Any]] = {}

    @property
    def origin(self) -> str | None:
        """Where the labels came from, to follow "the labels are" in the report. None if there are no labels."""
        return self._origin.words if self._origin else None

    @property
    def why_none(self) -> str:
        """The message for data without labels. It names any file that may have been meant as labels, and what to do."""
        if splits := self._splits:
            names = listed(f"`{folder.name}`" for folder in splits)
            best = next((folder for folder in splits if not folder.name.lower().startswith("train")), splits[0])
            return f"--inputs has no labels, since {names} are splits and not classes; name one, such as {best}"
        unread = [file for file in self._listing.skipped if file.suffix.lower() not in IMAGE_SUFFIXES]
        unread = [file for file in (*unread, *self._beside) if _LIKE_LABELS.search(file.name)] or unread
        if not unread:
            return f"--inputs has no labels; {_WHERE_LABELS_GO}"
        if self._texts:
            cause = f"no row of {listed(map(str, self._texts))} has a class and the name of a file such as"
            return f"--inputs has no labels, since {cause} `{self._sources[0].name}`; {_WHERE_LABELS_GO}"
        if not self._listing.skipped:
            return f"--inputs has no labels, and {listed(map(str, unread))} is not part of it; {_WHERE_LABELS_GO}"
        return f"--inputs has no labels, and bnfold reads none from {listed(map(str, unread))}; {_WHERE_LABELS_GO}"

    def of(self, numbers: Sequence[int], classes: int | None) -> list[Any]:
        """Returns the labels of the samples at these positions.

        `classes` is the model's number of classes, if known.
        """
        assert self._origin
        if classes not in self._labels:
            self._labels[classes] = self._origin.read(classes)
        return [self._labels[classes][number] for number in numbers]

    def _saved_within(self) -> _Origin | None:
        """Finds labels that are stored with the samples, in the same .npz file or folder."""
        if self._listing.are_images or self._within(self._sources[0]) is None:
            return None

        def read(_: int | None) -> list[Any]:
            return [
                label for path in self._sources for label in _one_for_each(path, self._within(path), self._counts[path])
            ]

        return _Origin("saved with the samples", read)

    def _y_files(self) -> _Origin | None:
        """Finds labels in a y_NAME.npy for each x_NAME.npy."""
        by_name = {name_without("y", file): file for file in (*self._listing.skipped, *self._beside)}
        found = {source: by_name.get(name) for source in self._sources if (name := name_without("x", source))}
        files = [file for file in found.values() if file]
        if not files:
            return None
        if lacking := next((source for source in self._sources if not found.get(source)), None):
            cause = f"{lacking} has no file of labels like {files[0].name}"
            raise InputError(f"{cause}; add one, or give --inputs only a file that has labels")
        return _Origin(_those_of(files), lambda _: self._from_arrays(files))

    def _tables(self) -> _Origin | None:
        """Finds labels in tables such as labels.csv, as class numbers or as class names."""
        # A class list is not a table: its line `0 cat` must not be read as the label of 0.png.
        tables = [file for file in self._texts if not self._lists_the_folders(file)]
        if not (entries := read_tables(tables, self._sources)):
            return None
        used = list(dict.fromkeys(entry.table for entry in entries.values()))
        texts = {source: entry.text for source, entry in entries.items()}
        names = set(texts.values())
        if all(map(NUMBER.fullmatch, names)):
            values = {name: float(name) for name in names}
            numbers = {name: int(value) for name, value in values.items() if value.is_integer()}
            labels = numbers if len(numbers) == len(values) else values
            return _Origin(_those_of(used), lambda _: self._repeated(texts, labels))
        if class_list := find_class_list([file for file in self._texts if file not in used], names):
            words = f"{_those_of(used)}, in the order of `{class_list.path.name}`"
            return _Origin(words, lambda _: self._repeated(texts, class_list.numbers))
        _require_no_numbers(list(entries.values()))

        def read(classes: int | None) -> list[Any]:
            if classes and not are_numbered(names):
                _require_every_class(list(entries.values()), classes)
            return self._repeated(texts, class_numbers(names, classes, used[0].parent))

        return _Origin(f"{_those_of(used)}, in the order {listed(quoted(in_order(names)))}", read)

    def _classes(self) -> _Origin | None:
        """Finds labels in the folder names, where there is a folder for each class."""
        folders = set(self._folders.values())
        # A folder that holds an array of labels is not a class. An array beside the folders only lists class names.
        holds_labels = any(file.parent.absolute() in folders for file in _label_files(self._listing.skipped))
        if not folders or self._splits or holds_labels:
            return None
        texts = {source: composed(folder.name) for source, folder in self._folders.items()}
        if class_list := find_class_list(self._texts, set(texts.values())):
            words = f"the folders, in the order of `{class_list.path.name}`"
            return _Origin(words, lambda _: self._repeated(texts, class_list.numbers))
        top = next(iter(folders)).parent
        names = [composed(entry.name) for entry in entries_of(top) if entry in folders or _is_empty_folder(entry)]
        words = f"the folders, in the order {listed(quoted(in_order(names)))}"
        return _Origin(words, lambda classes: self._repeated(texts, class_numbers(names, classes, top)))

    def _arrays(self) -> _Origin | None:
        """Finds labels in separate arrays, such as labels.npy."""
        files = _label_files(self._listing.skipped)
        return _Origin(_those_of(files), lambda _: self._from_arrays(files)) if files else None

    def _lists_the_folders(self, file: Path) -> bool:
        with suppress(InputError):  # it may still be a table
            return bool(find_class_list([file], {composed(folder.name) for folder in self._folders.values()}))
        return False

    @cached_property
    def _splits(self) -> list[Path]:
        """The folders that are data splits, such as train/ and val/.

        Empty if only one folder has such a name, since it may then be a class, as `train` is among vehicles.
        """
        found = [folder for folder in dict.fromkeys(self._folders.values()) if _SPLIT.fullmatch(folder.name)]
        return found if found[1:] else []

    @cached_property
    def _beside(self) -> list[Path]:
        """The other files in the source's folder, if the data is a single source.

        If --inputs names a file and not its folder, the labels may be among them.
        """
        with suppress(OSError):
            if len(self._sources) == 1:
                return [file for file in entries_of(self._sources[0].parent) if file != self._sources[0]]
        return []

    def _repeated(self, texts: Mapping[Path, str], labels: Mapping[str, Any]) -> list[Any]:
        """Gives each source's label to all of its samples."""
        return [labels[texts[source]] for source in self._sources for _ in range(self._counts[source])]

    def _from_arrays(self, files: Sequence[Path]) -> list[Any]:
        """Reads labels from array files. With one file per source, they are paired up; otherwise they are joined."""
        arrays = [self._array_in(file, ()) for file in files]
        if len(arrays) == len(self._sources):
            counts = [self._counts[source] for source in self._sources]
            return [label for found in zip(files, arrays, counts, strict=True) for label in _one_for_each(*found)]
        labels = [label for array in arrays if array is not None for label in np.atleast_1d(array)]
        holder = f"{files[0]}, with the others," if len(arrays) > 1 else str(files[0])
        _require_as_many(holder, labels, sum(self._counts.values()))
        return labels

    def _within(self, source: Path) -> Array | None:
        """Returns the labels that are stored inside a source, if it has any."""
        if source.is_dir():
            files = [file for file in _label_files(entries_of(source)) if file.stem not in self._input_names]
            return self._array_in(files[0], ()) if files else None
        return self._array_in(source, self._input_names) if source.suffix.lower() == ".npz" else None

    @staticmethod
    def _array_in(path: Path, input_names: Sequence[str]) -> Array | None:
        """Returns the labels in a .npy or .npz file, or None.

        In a .npz file, they are the array with a name such as `labels`, or else `y`, or else an unnamed array that no
        input takes.
        """
        with explained_damage(path):
            loaded = open_numpy(path)
            if isinstance(loaded, np.ndarray):
                return loaded
            with loaded:
                others = [name for name in loaded.files if name not in input_names]
                inputs_without_a_name = len(input_names) - (len(loaded.files) - len(others))
                # An array called `classes` comes last, since it may hold the class names.
                keys = sorted(filter(is_labels, others), key=lambda name: name.lower().endswith("classes"))
                if "y" in others and others[inputs_without_a_name:]:
                    keys.append("y")
                keys += unnamed_keys(others)[inputs_without_a_name:]
                return member(path, loaded, keys[0]) if keys else None


def _label_files(files: Sequence[Path]) -> list[Path]:
    found = [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES and is_labels(file.stem)]
    return [file for file in found if not file.stem.lower().endswith("classes")] or found


def _one_for_each(path: Path, array: Array | None, samples: int) -> list[Any]:
    """Splits an array into one label for each sample. For a single sample, the whole array may be its label."""
    if array is None:
        labels = []
    elif samples == 1 and array.shape[:1] != (1,):
        labels = [array[()]]
    else:
        labels = [*np.atleast_1d(array)]
    _require_as_many(str(path), labels, samples)
    return labels


def _require_as_many(holder: str, labels: Sequence[Any], samples: int) -> None:
    if len(labels) != samples:
        cause = f"{holder} holds {counted(len(labels), 'label')} for {counted(samples, 'sample')}"
        raise InputError(f"{cause}; save one for each sample, in the samples' order")


def _top_folders(sources: Sequence[Path]) -> dict[Path, Path]:
    """Maps each source to the subfolder of the sources' common parent that it lies in, such as `data/cats`.

    Returns an empty dict if any source lies directly in the common parent.
    """
    top = Path(os.path.commonpath([source.absolute().parent for source in sources]))
    below = {source: source.absolute().relative_to(top).parts for source in sources}
    return {source: top / parts[0] for source, parts in below.items()} if min(map(len, below.values())) > 1 else {}


def _those_of(files: Sequence[Path]) -> str:
    return f"those of {listed(quoted(file.name for file in files))}"


def _require_no_numbers(entries: Sequence[Entry]) -> None:
    """Refuses a column of both class names and numbers, such as one with `N/A` in it."""
    numbers = [entry for entry in entries if NUMBER.fullmatch(entry.text)]
    if numbers:
        odd = min([entry for entry in entries if not NUMBER.fullmatch(entry.text)], numbers, key=len)[0]
        cause = f"{odd.place} has the class `{odd.text}`, so the table mixes class numbers and names"
        raise InputError(f"{cause}; correct that line, or {how_to_list(odd.table.parent)}")


def _require_every_class(entries: Sequence[Entry], classes: int) -> None:
    """Refuses a table with fewer or more class names than the model has classes, since sorting would misnumber them."""
    sizes, table = Counter(entry.text for entry in entries), entries[0].table
    cause = f"{table} has {counted(len(sizes), 'class name')}, and the model has {classes} classes"
    if len(sizes) < classes:
        raise InputError(f"{cause}; {how_to_list(table.parent)}, or write class numbers")
    if len(sizes) > classes:
        rarest = min(entries, key=lambda entry: sizes[entry.text])
        raise InputError(f"{cause}; check their spelling, first that of `{rarest.text}` on line {rarest.line}")


def _is_empty_folder(path: Path) -> bool:
    """Whether a path is an empty folder. That is a class without samples, which still takes up a class index."""
    return path.is_dir() and not entries_of(path)
