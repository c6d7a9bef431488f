"""Finds what --inputs names: the files, or the folders that each hold one set of inputs."""

import os
import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from bnfold.errors import InputError
from bnfold.wording import counted, listed

FORMATS = "a .npy, .npz or .pb file, an image, or a folder of them"
IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# Image formats that bnfold can't read. They get an error, so as not to be skipped silently or read as damaged arrays.
_UNREADABLE = (".avif", ".cr2", ".dng", ".heic", ".heif", ".jxl", ".nef")
_LABELS = re.compile(r"(.*[\W_])?(labels?|targets?|classes)", re.IGNORECASE)
ARRAY_SUFFIXES = (".npy", ".npz")
_NUMBERED_TENSOR = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_MASKS = "masks?|labels?|annotations?|gt|ground_?truths?|depths?|seg|segmentations?|trimaps?"
_MASK_FOLDER = re.compile(rf"(.*[\W_])?({_MASKS})([\W_].*|class|object)?", re.IGNORECASE)
_MASK_SUFFIX = re.compile(rf"[\W_]({_MASKS})$", re.IGNORECASE)
_PICTURE_FOLDER = re.compile(
    r"(jpeg|(train|val|test)[\W_])?(images?|imgs?|photos|inputs?|rgb|frames)\d*", re.IGNORECASE
)


class _Found(NamedTuple):
    """What a folder and its subfolders hold: the images, the files or folders of input arrays, and all files."""

    images: list[Path]
    arrays: list[Path]
    files: list[Path]


class Listing(NamedTuple):
    """The sources of the user's data. A source is a file, or a folder that holds one set of inputs."""

    sources: list[Path]
    are_images: bool
    # The files in the --inputs folder that are not used as data.
    skipped: Sequence[Path] = ()


def list_sources(path: Path, input_names: Sequence[str], samples_in: Callable[[Path], int]) -> Listing:
    """Lists the data under a path, and decides whether it is images or arrays.

    `samples_in` counts the samples in a source of arrays, and returns 0 if the model doesn't take them.
    """
    try:
        path.stat()
        if not path.is_dir():
            return Listing([path], _is_image(path))
        images, arrays, files = _walk(path, input_names, {os.path.realpath(path)})
    except FileNotFoundError:
        raise InputError(f"--inputs {path} does not exist; name {FORMATS}") from None
    except OSError as error:
        raise InputError(f"cannot read --inputs {error.filename}: {error.strerror}; check its permissions") from None
    if not (images or arrays):
        unread = listed(f"`{file.relative_to(path)}`" for file in files)
        cause = f"holds no data that bnfold reads, only {unread}" if unread else "holds no data"
        raise InputError(f"the --inputs folder {path} {cause}; name {FORMATS}")
    # A folder of images may also hold an array of labels, and a folder of arrays may also hold plots.
    if images and arrays and len(input_names) == 1:
        samples = next((total for total in accumulate(map(samples_in, arrays)) if total >= len(images)), None)
        if samples is None and (fitting := next(filter(samples_in, arrays), None)):
            cause = f"holds {counted(len(images), 'image')}, and also arrays that the model takes, such as {fitting}"
            raise InputError(f"the --inputs folder {path} {cause}; move either the images or the arrays away")
        arrays = arrays if samples else []
    sources = arrays or images
    if unreadable := next((source for source in sources if source.suffix.lower() in _UNREADABLE), None):
        raise unreadable_image(unreadable, unreadable.suffix[1:].upper())
    taken = set(sources)
    return Listing(sources, not arrays, [file for file in files if file not in taken])


def unreadable_image(path: Path, form: str) -> InputError:
    return InputError(f"{path} is a picture in the {form} format, which bnfold can't read; convert it to JPEG or PNG")


def numbered_tensors(entries: Sequence[Path]) -> dict[int, Path]:
    """Returns the input_N.pb files of an ONNX test data set, keyed by N."""
    return {int(match[1]): entry for entry in entries if (match := _NUMBERED_TENSOR.fullmatch(entry.name))}


def arrays_by_name(entries: Sequence[Path], input_names: Sequence[str]) -> dict[str, Path]:
    """Returns the NAME.npy file of each input, if the model has several inputs and each has one. Otherwise empty."""
    found = {entry.stem: entry for entry in entries if entry.suffix.lower() == ".npy"}
    return {name: found[name] for name in input_names} if input_names[1:] and found.keys() >= {*input_names} else {}


def is_labels(name: str) -> bool:
    """Whether a file's or an array's name suggests labels, as `labels` and `val_targets` do."""
    return bool(_LABELS.fullmatch(name))


def name_without(letter: str, path: Path) -> Path | None:
    """Replaces `letter` in a file's name by `*`, to pair files: x_test.npy and y_test.npy both give `*_test`.

    Returns None unless the file holds arrays, and its name has `letter` as a word of its own.
    """
    name, found = re.subn(rf"(?<![a-z0-9]){letter}(?![a-z0-9])", "*", path.stem.lower(), count=1)
    return path.with_name(name) if found and path.suffix.lower() in ARRAY_SUFFIXES else None


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in (*IMAGE_SUFFIXES, *_UNREADABLE)


def _walk(folder: Path, input_names: Sequence[str], seen: set[str]) -> _Found:
    """Finds the images and the arrays in a folder and its subfolders. `seen` makes sure that a link is followed once.

    If there are images both directly in the folder and in its subfolders, only the larger of those two sets is kept.
    The same goes for arrays.
    """
    entries = entries_of(folder)
    if datasets := [entry for entry in entries if entry.name.lower().startswith("test_data_set_") and entry.is_dir()]:
        return _Found([], datasets, [])
    if numbered_tensors(entries) or arrays_by_name(entries, input_names):
        return _Found([], [folder], [])
    files = [entry for entry in entries if entry.is_file() or not entry.exists()]
    if broken := next((file for file in files if not (file.exists() or file.suffix)), None):
        raise InputError(f"{broken}, in --inputs, is a link to a folder that does not exist; fix or remove it")
    below: dict[Path, _Found] = {}
    for entry in entries:
        if not entry.is_dir():
            continue
        real = os.path.realpath(entry)
        if real not in seen and not folder.resolve().is_relative_to(real):  # a link may lead back up
            seen.add(real)
            below[entry] = _walk(entry, input_names, seen)
    images = _without_masks([file for file in files if _is_image(file)])
    deeper_images = _pictures_among({entry: found.images for entry, found in below.items() if found.images})
    deeper_arrays = [source for found in below.values() for source in found.arrays]
    arrays = [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES]
    arrays = arrays or [
        file for file in files if file.suffix.lower() == ".pb" and not file.name.lower().startswith("output")
    ]
    data = _without_y_files([file for file in arrays if not is_labels(file.stem)])
    # A file with a name such as targets.npy is taken for data only if there is nothing else.
    arrays = data if data or images or deeper_images or deeper_arrays else arrays
    files += (file for found in below.values() for file in found.files)
    return _Found(max(images, deeper_images, key=len), max(arrays, deeper_arrays, key=len), files)


def _without_y_files(arrays: list[Path]) -> list[Path]:
    """Drops label files such as `y_test.npy`, if there is a file such as `x_test.npy`."""
    x_files = {file for file in arrays if name_without("x", file)}
    return [file for file in arrays if not x_files or file in x_files or not name_without("y", file)]


def _without_masks(images: list[Path]) -> list[Path]:
    """Drops masks such as `cat_mask.png`, if there is a `cat.jpg`."""
    stems = {image.stem for image in images}
    return [image for image in images if (stem := _MASK_SUFFIX.sub("", image.stem)) == image.stem or stem not in stems]


def _pictures_among(folders: dict[Path, list[Path]]) -> list[Path]:
    """Returns the images in sibling folders, without the folders that hold masks or depth maps of the others."""
    masks = [folder for folder in folders if _MASK_FOLDER.fullmatch(folder.name)]
    pictures = [folder for folder in folders if _PICTURE_FOLDER.fullmatch(folder.name) and folder not in masks]
    stems = {folder: {_MASK_SUFFIX.sub("", image.stem) for image in images} for folder, images in folders.items()}
    if pictures:
        names = set[str]().union(*(stems[folder] for folder in pictures))
        masks += [folder for folder in folders if folder not in pictures and stems[folder] <= names]
    elif masks and (others := [folder for folder in folders if folder not in masks]):
        if stems[masks[0]] <= set[str]().union(*(stems[folder] for folder in others)):
            cause = f"{masks[0]} may hold the masks of the pictures in {others[0]}, or be a class"
            raise InputError(f"{cause}; give --inputs the folder of the pictures, or rename the class")
        masks = []
    return [image for folder, images in folders.items() if not (pictures and folder in masks) for image in images]


def entries_of(folder: Path) -> list[Path]:
    """Lists a folder in natural order, with 2 before 10. Hidden files, such as macOS's `._photo.jpg`, are left out."""

    def order(path: Path) -> list[str | int]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", path.name))]

    return sorted((entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX"))), key=order)
