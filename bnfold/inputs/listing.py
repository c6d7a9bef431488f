"""Finds what --inputs names: the files, or the folders that each hold one set of inputs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bnfold.errors import InputError

FORMATS = "a .npy, .npz or .pb file, an image, or a folder of them"
IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_ARRAY_SUFFIXES = (".npy", ".npz")
_NUMBERED_TENSOR = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)


class Listing(NamedTuple):
    sources: list[Path]
    are_images: bool
    # How many other files lie beside them.
    skipped: int = 0


def list_sources(path: Path, input_names: Sequence[str]) -> Listing:
    try:
        path.stat()
        if not path.is_dir():
            return Listing([path], path.suffix.lower() in IMAGE_SUFFIXES)
        images, arrays, count = list[Path](), list[Path](), 0
        for sources, others in _walk(path, input_names):
            count += others + len(sources)
            for each in sources:
                (images if each.suffix.lower() in IMAGE_SUFFIXES and each.is_file() else arrays).append(each)
    except FileNotFoundError:
        raise InputError(f"--inputs {path} does not exist; name {FORMATS}") from None
    except OSError as error:
        raise InputError(f"cannot read --inputs {error.filename}: {error.strerror}; check its permissions") from None
    if not images and not arrays:
        raise InputError(f"the --inputs folder {path} holds no data; name {FORMATS}")
    # A folder of images may hold an array of labels, and a folder of arrays a preview image.
    chosen = images if len(images) > len(arrays) and len(input_names) == 1 else arrays or images
    return Listing(chosen, chosen is images, count - len(chosen))


def numbered_tensors(entries: Sequence[Path]) -> dict[int, Path]:
    """The files of an ONNX test data set, by the position of their input."""
    return {int(match[1]): each for each in entries if (match := _NUMBERED_TENSOR.fullmatch(each.name))}


def arrays_by_name(entries: Sequence[Path], input_names: Sequence[str]) -> dict[str, Path]:
    """For a model of several inputs, a .npy file named after each. Empty unless all are there."""
    found = {each.stem: each for each in entries if each.suffix.lower() == ".npy"}
    return {name: found[name] for name in input_names} if input_names[1:] and found.keys() >= {*input_names} else {}


def _walk(folder: Path, input_names: Sequence[str]) -> Iterator[tuple[list[Path], int]]:
    """The sources in each folder, and how many other files. Subfolders count only where a folder has no data itself."""
    entries = entries_of(folder)
    if datasets := [each for each in entries if each.name.lower().startswith("test_data_set_") and each.is_dir()]:
        yield datasets, 0
    elif numbered_tensors(entries) or arrays_by_name(entries, input_names):
        yield [folder], 0
    else:
        files = [each for each in entries if each.is_file() or not each.exists()]
        sources = [each for each in files if each.suffix.lower() in (*IMAGE_SUFFIXES, *_ARRAY_SUFFIXES)]
        yield sources, len(files) - len(sources)
        if not sources:
            for each in entries:
                if each.is_dir() and not each.is_symlink():
                    yield from _walk(each, input_names)


def entries_of(folder: Path) -> list[Path]:
    """In natural order, with 2 before 10, and without hidden files, such as the `._photo.jpg` of macOS."""

    def order(path: Path) -> list[str | int]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", path.name))]

    return sorted((each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))), key=order)
