"""Finds what --inputs names: the files, or the folders that each hold one set of inputs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bnfold.errors import InputError

FORMATS = "a .npy, .npz or .pb file, an image, or a folder of them"
IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# Pictures that would otherwise be skipped in silence, or taken for damaged arrays.
_UNREADABLE = (".avif", ".cr2", ".dng", ".heic", ".heif", ".jxl", ".nef")
_LABELS = re.compile(r"(.*[\W_])?(labels?|targets?|classes)", re.IGNORECASE)
_ARRAY_SUFFIXES = (".npy", ".npz")
_NUMBERED_TENSOR = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)


class Listing(NamedTuple):
    sources: list[Path]
    are_images: bool
    # The other files that lie beside them, or in folders beside them.
    skipped: Sequence[Path] = ()


def list_sources(path: Path, input_names: Sequence[str]) -> Listing:
    try:
        path.stat()
        found, others = _walk(path, input_names) if path.is_dir() else ([path], [])
    except FileNotFoundError:
        raise InputError(f"--inputs {path} does not exist; name {FORMATS}") from None
    except OSError as error:
        raise InputError(f"cannot read --inputs {error.filename}: {error.strerror}; check its permissions") from None
    if not found:
        raise InputError(f"the --inputs folder {path} holds no data; name {FORMATS}")
    images = {
        each: None for each in found if each.suffix.lower() in (*IMAGE_SUFFIXES, *_UNREADABLE) and not each.is_dir()
    }
    arrays = [each for each in found if each not in images]
    # A folder of images may hold an array of labels, and a folder of arrays a preview image.
    if not (images and (not arrays or (len(images) > len(arrays) and len(input_names) == 1))):
        return Listing(arrays, False, [*others, *images])
    if unreadable := next((each for each in images if each.suffix.lower() in _UNREADABLE), None):
        raise unreadable_image(unreadable, unreadable.suffix[1:].upper())
    return Listing(list(images), True, [*others, *arrays])


def unreadable_image(path: Path, form: str) -> InputError:
    return InputError(f"{path} is a picture in the {form} format, which bnfold can't read; convert it to JPEG or PNG")


def numbered_tensors(entries: Sequence[Path]) -> dict[int, Path]:
    """The files of an ONNX test data set, by the position of their input."""
    return {int(match[1]): each for each in entries if (match := _NUMBERED_TENSOR.fullmatch(each.name))}


def arrays_by_name(entries: Sequence[Path], input_names: Sequence[str]) -> dict[str, Path]:
    """For a model of several inputs, a .npy file named after each. Empty unless all are there."""
    found = {each.stem: each for each in entries if each.suffix.lower() == ".npy"}
    return {name: found[name] for name in input_names} if input_names[1:] and found.keys() >= {*input_names} else {}


def _walk(folder: Path, input_names: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The sources, and the other files. Of a folder's own data and its subfolders', the larger amount counts."""
    entries = entries_of(folder)
    if datasets := [each for each in entries if each.name.lower().startswith("test_data_set_") and each.is_dir()]:
        return datasets, []
    if numbered_tensors(entries) or arrays_by_name(entries, input_names):
        return [folder], []
    files = [each for each in entries if each.is_file() or not each.exists()]
    own = [each for each in files if each.suffix.lower() in (*IMAGE_SUFFIXES, *_UNREADABLE, *_ARRAY_SUFFIXES)]
    own = own or [each for each in files if each.suffix.lower() == ".pb" and not each.name.lower().startswith("output")]
    below, others = list[Path](), list[Path]()
    for each in entries:
        if each.is_dir() and not each.is_symlink():
            sources, rest = _walk(each, input_names)
            below += sources
            others += rest
    data = [each for each in own if each.suffix.lower() not in _ARRAY_SUFFIXES or not _LABELS.fullmatch(each.stem)]
    own = data if data or below else own
    chosen = below if len(below) > len(own) else own
    taken = set(chosen)
    return chosen, [each for each in (*files, *below, *others) if each not in taken]


def entries_of(folder: Path) -> list[Path]:
    """In natural order, with 2 before 10, and without hidden files, such as the `._photo.jpg` of macOS."""

    def order(path: Path) -> list[str | int]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", path.name))]

    return sorted((each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))), key=order)
