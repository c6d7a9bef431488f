"""Reads an image as one sample of a model's input."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from bnfold.data.listing import unreadable_image
from bnfold.data.matching import Note
from bnfold.data.model_inputs import ModelInput
from bnfold.errors import InputError
from bnfold.graph.dtypes import FLOATS, Array, numpy_type
from bnfold.graph.proto import TensorProto, text
from bnfold.options import ImageOptions, Resize
from bnfold.wording import command_line

# More than the 108 million of a phone's largest photographs.
MAX_PIXELS = 1 << 27
# The formats that are allowed. Pillow knows more, but runs external programs for some of those.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
# Formats that Pillow can't read, by the bytes 4 to 11 of the file.
_FORMS_BY_BRAND = {b"ftypheic": "HEIC", b"ftypheix": "HEIC", b"ftypmif1": "HEIF", b"ftypavif": "AVIF"}
# The transposition that makes an image upright, for each value of EXIF's orientation tag.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# For an image with more pixels than the first number, a note suggests a --shape whose sides are the second.
_MANY_PIXELS, _USUAL_SIDE = 4_000_000, 640
_MODES = {1: ("L", "grey"), 3: ("RGB", "RGB"), 4: ("RGBA", "RGBA")}
_RESIZED = {"stretch": "resized", "crop": "cropped", "letterbox": "letterboxed"}
_LETTERBOX_GREY = "rgb(114, 114, 114)"
# For each choice of --pixels: a mean, a deviation and a description, where value = (pixel / 255 - mean) / deviation.
_RANGES: dict[str, tuple[list[float], list[float], str]] = {
    "raw": ([0], [1 / 255], "from 0 to 255"),
    "unit": ([0], [1], "from 0 to 1"),
    "signed": ([0.5], [0.5], "from -1 to 1"),
    "imagenet": (
        [0.485, 0.456, 0.406],
        [0.229, 0.224, 0.225],
        "normalized with ImageNet's mean and standard deviation",
    ),
}


class ImageLayout(NamedTuple):
    """The channels and the size of the images that an input takes. A side is None if it is dynamic."""

    channels: int
    height: int | None
    width: int | None
    # The channel axis, counted from the end. None for a grey image that has no such axis.
    axis: int | None


class ImageCache:
    """A least-recently-used cache of decoded and resized images, limited by their total bytes."""

    def __init__(self, most_bytes: int) -> None:
        self._images: dict[Path, Image.Image] = {}
        self._room = most_bytes

    def get(self, path: Path) -> Image.Image | None:
        if path in self._images:
            self._images[path] = self._images.pop(path)
        return self._images.get(path)

    def add(self, path: Path, image: Image.Image) -> None:
        self._images[path] = image
        self._room -= _bytes_of(image)
        while self._room < 0:
            self._room += _bytes_of(self._images.pop(next(iter(self._images))))


def _bytes_of(image: Image.Image) -> int:
    """Returns an image's size in memory. Pillow stores a colour pixel in four bytes."""
    return image.width * image.height * (1 if image.mode == "L" else 4)


def read_image(
    path: Path, wanted: ModelInput, options: ImageOptions, stride: int, note: Note, cache: ImageCache
) -> Array:
    """Decodes, resizes and scales an image to suit an input, and notes how it did so.

    If the input's height or width is dynamic, that side is rounded to the nearest multiple of `stride`.
    """
    layout = _layout(wanted)
    mode, colours = _MODES[layout.channels]
    if (image := cache.get(path)) is None:
        image = _decoded(path, mode, note)
        width, height = (max(1, round(side / stride)) * stride for side in image.size)
        image = _resized(image, (layout.width or width, layout.height or height), options.resize)
        cache.add(path, image)
    if not (layout.width and layout.height) and image.width * image.height > _MANY_PIXELS:
        sizes = ",".join(map(str, _shape(wanted, layout, _USUAL_SIDE, _USUAL_SIDE)))
        flag = command_line([f"{text(wanted.name)}={sizes}"])
        note(
            f"some pictures have over {_MANY_PIXELS:,} pixels, which takes much memory; shrink them with --shape {flag}"
        )
    values, scaling = _scaled(np.atleast_3d(np.asarray(image)), wanted, options)
    if options.bgr and layout.channels > 1:
        values, colours = values[..., [2, 1, 0, 3][: layout.channels]], colours.replace("RGB", "BGR")
    size = "at their own size"
    if stride > 1:
        size = f"{_RESIZED[options.resize]} to the nearest multiples of {stride} pixels, which the model needs"
    if layout.width and layout.height:
        size = f"{_RESIZED[options.resize]} to {image.width} x {image.height}"
        size += " (the model's imgsz)" if layout != _declared_layout(wanted) else ""
    order = {None: "", -3: ", channels first", -1: ", channels last"}[layout.axis]
    note(f"images are {colours}, {size}{order}, with pixels {scaling}")
    sample = values[..., 0] if layout.axis is None else np.moveaxis(values, -1, layout.axis)
    return sample[None] if sample.ndim < len(wanted.likely_shape or ()) else sample


def require_known_depth(paths: Sequence[Path]) -> None:
    """Raises InputError for 16-bit images whose values are all so low that their bit depth is in doubt.

    Cameras store 10, 12 or 14 bits in a 16-bit file without saying so. Read as 16 bits, they would be nearly black.
    """
    peak = 0
    for path in paths:
        with _explained(path), open(path, "rb") as opened, _opened(path, opened) as file:
            if not (file.mode.startswith("I;16") or ";16" in str(file.tile)) or file.format in ("BMP", "PPM"):
                return
            # Pillow keeps only the upper 8 bits of colours.
            values = np.asarray(file) if file.mode.startswith("I") else 257 * np.asarray(file.convert("RGB"), int)
        if (peak := max(peak, int(values.max()))) >= 1 << 14:
            return
    if peak:
        cause = f"{paths[0]} and any other pictures have 16 bits, but no value over {peak}, so their range is unknown"
        raise InputError(f"{cause}; scale them to 65535 or to 8 bits, or save the model's inputs as arrays")


def blank_image(wanted: ModelInput, height: int, width: int) -> Array | None:
    """Returns a batch of black images, to test whether the model runs at this size.

    Returns None if there is no size to choose, because the model or --shape fixes both sides.
    """
    layout = _layout(wanted)
    if layout.height and layout.width:
        return None
    return np.zeros(_shape(wanted, layout, height, width), numpy_type(wanted.elem_type))


def _shape(wanted: ModelInput, layout: ImageLayout, height: int, width: int) -> tuple[int, ...]:
    """Returns the input's shape for images of this height and width. Sides that the layout fixes keep their size."""
    sides = [layout.height or height, layout.width or width]
    sample = {None: sides, -3: [layout.channels, *sides], -1: [*sides, layout.channels]}[layout.axis]
    return (wanted.fixed_batch or 1, *sample) if len(sample) < len(wanted.likely_shape or ()) else tuple(sample)


def _resized(image: Image.Image, size: tuple[int, int], resize: Resize) -> Image.Image:
    if resize == "crop":
        return ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    if resize == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR)
    # ImageOps.pad would round a very thin image's shorter side to 0 pixels.
    zoom = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(1, round(side * zoom)) for side in image.size)
    canvas = Image.new(image.mode, size, _LETTERBOX_GREY)
    canvas.paste(
        image.resize((width, height), Image.Resampling.BILINEAR), ((size[0] - width) // 2, (size[1] - height) // 2)
    )
    return canvas


def _layout(wanted: ModelInput) -> ImageLayout:
    """Returns the input's layout.

    If both sides are dynamic, the size comes from the model's metadata, if it has one.
    """
    layout = _declared_layout(wanted)
    if wanted.usual_size and not (layout.height or layout.width):
        return layout._replace(height=wanted.usual_size[0], width=wanted.usual_size[1])
    return layout


def _declared_layout(wanted: ModelInput) -> ImageLayout:
    """Infers the layout from the input's shape. Raises InputError if that is not the shape of an image."""
    sizes = [size if isinstance(size, int) else None for size in wanted.likely_shape or ()]
    if len(sizes) in (3, 4):
        first, middle, last = sizes[-3:]
        # If both axes could be the channels, take the smaller one.
        if first and first in _MODES and not (last and last in _MODES and last < first):
            return ImageLayout(first, middle, last, -3)
        if last and last in _MODES:
            return ImageLayout(last, first, middle, -1)
        if first is None and len(sizes) == 3:
            return ImageLayout(1, middle, last, None)
    has_unknown_sizes = len(sizes) < 2 or None in sizes[1:]
    hint = f"give its sizes with --shape {text(wanted.name)}=1,3,224,224" if has_unknown_sizes else "give arrays"
    raise InputError(f"the input {wanted} is not known to be an image of 1, 3 or 4 channels; {hint}")


def _decoded(path: Path, mode: str, note: Note) -> Image.Image:
    """Decodes a file to an upright image of 8 bits, in the Pillow mode `mode`."""
    # The file is opened here. Given a path, Pillow memory-maps a grey TIFF, and gets its width wrong if it is rotated.
    with _explained(path), open(path, "rb") as opened, _opened(path, opened) as file:
        image = _upright(file, note)
        # `convert` would clip 16-bit values at 255, so they are scaled first. Pillow opens a 16-bit PGM in mode "I".
        if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        if image.mode in ("I", "F"):
            raise InputError(f"the image {path} has 32-bit pixels, whose range is unknown; save it as an array")
        return image.convert(mode)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turns Pillow's errors into an InputError that names the image, and silences its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Image.DecompressionBombError:
        raise InputError(f"the image {path} has over {MAX_PIXELS:,} pixels, which is the limit; shrink it") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError) as error:
        cause = "it is damaged, or is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"cannot read the image {path}: {cause}; save it again, or remove it") from None


def _opened(path: Path, file: BinaryIO) -> ImageFile.ImageFile:
    # A phone may share a HEIC photo under the suffix .jpg, so the file's first bytes decide.
    if form := _FORMS_BY_BRAND.get(file.read(12)[4:]):
        raise unreadable_image(path, form)
    image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _upright(file: Image.Image, note: Note) -> Image.Image:
    """Rotates or flips an image as its EXIF orientation says."""
    file.load()  # this turns a TIFF upright
    try:
        orientation = file.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged tags can raise any exception
        note("some pictures have damaged EXIF data, and are used as they are stored")
        return file
    # ImageOps.exif_transpose would write the other tags again, and fail on a damaged one.
    return file.transpose(_TURNS[orientation]) if isinstance(orientation, int) and orientation in _TURNS else file


def _scaled(values: Array, wanted: ModelInput, options: ImageOptions) -> tuple[Array, str]:
    """Applies --pixels, --mean and --std to channels-last pixels. Returns the values, and a description of that."""
    pixels = options.pixels or "unit"
    if wanted.elem_type not in FLOATS:
        if options.mean or options.std:
            raise InputError(f"the input {wanted} takes integers, so --mean and --std can't apply; leave them out")
        if pixels not in ("raw", "unit") or wanted.elem_type == TensorProto.INT8:
            raise InputError(
                f"the input {wanted} can't hold the values of --pixels {pixels}; drop that flag, or give arrays"
            )
        return values, "from 0 to 255, since the model takes integers"
    mean, deviation, words = _RANGES[pixels]
    if len(mean) not in (1, values.shape[-1]):
        raise InputError(f"--pixels imagenet needs 3 channels, but the input is {wanted}; choose unit or signed")
    values = values.astype(np.float64) if pixels == "raw" else (values / 255 - mean) / deviation
    words += f" (--pixels {pixels})"
    colours = values[..., :3]
    for flag, given, apply, verb in (
        ("--mean", options.mean, np.subtract, "minus"),
        ("--std", options.std, np.divide, "divided by"),
    ):
        if len(set(given)) > colours.shape[-1]:
            raise InputError(f"{flag} has a value for each colour, but the input {wanted} is grey; give one number")
        if given:
            apply(colours, given[: colours.shape[-1]], out=colours)
            words += f", {verb} {','.join(f'{number:g}' for number in given)}"
    return values, words
