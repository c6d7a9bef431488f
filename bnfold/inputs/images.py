"""Reads an image as one sample of a model's input."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from bnfold.errors import InputError
from bnfold.inputs.matching import ModelInput, Note
from bnfold.model.dtypes import FLOATS, Array
from bnfold.model.proto import TensorProto, text
from bnfold.options import ImageOptions, Resize

# More than the 108 million of a phone's largest photographs.
MAX_PIXELS = 1 << 27
# Pillow knows others, and hands some of those to outside programs.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: ("L", "grey"), 3: ("RGB", "RGB"), 4: ("RGBA", "RGBA")}
_RESIZED = {"stretch": "resized", "crop": "cropped", "letterbox": "letterboxed"}
_LETTERBOX_GREY = "rgb(114, 114, 114)"
# value = (pixel / 255 - mean) / deviation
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
    """A size is None if the model takes any."""

    channels: int
    height: int | None
    width: int | None
    # Where the channels lie, counted from the end. None for a grey image that has no such axis.
    axis: int | None


def read_image(path: Path, wanted: ModelInput, options: ImageOptions, note: Note) -> Array:
    layout = _layout(wanted)
    mode, colours = _MODES[layout.channels]
    image = _decoded(path, mode)
    image = _resized(image, (layout.width or image.width, layout.height or image.height), options.resize)
    values, scaling = _scaled(np.atleast_3d(np.asarray(image)), wanted, options)
    if options.bgr and layout.channels > 1:
        values, colours = values[..., [2, 1, 0, 3][: layout.channels]], colours.replace("RGB", "BGR")
    size = "at their own size"
    if layout.width and layout.height:
        size = f"{_RESIZED[options.resize]} to {image.width} x {image.height}"
    order = {None: "", -3: ", channels first", -1: ", channels last"}[layout.axis]
    note(f"images are {colours}, {size}{order}, with pixels {scaling}")
    sample = values[..., 0] if layout.axis is None else np.moveaxis(values, -1, layout.axis)
    return sample[None] if sample.ndim < len(wanted.likely_shape or ()) else sample


def _resized(image: Image.Image, size: tuple[int, int], resize: Resize) -> Image.Image:
    if resize == "crop":
        return ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    if resize == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR)
    # ImageOps.pad would round a thin picture's shorter side to nothing.
    zoom = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(1, round(side * zoom)) for side in image.size)
    canvas = Image.new(image.mode, size, _LETTERBOX_GREY)
    canvas.paste(
        image.resize((width, height), Image.Resampling.BILINEAR), ((size[0] - width) // 2, (size[1] - height) // 2)
    )
    return canvas


def _layout(wanted: ModelInput) -> ImageLayout:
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
    hint = (
        f"give its sizes with --shape {text(wanted.name)}=1,3,224,224"
        if None in (sizes[1:] or [None])
        else "give arrays"
    )
    raise InputError(f"the input {wanted} is not known to be an image of 1, 3 or 4 channels; {hint}")


def _decoded(path: Path, mode: str) -> Image.Image:
    too_large = InputError(f"the image {path} has over {MAX_PIXELS:,} pixels, which is the limit; shrink it")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # converting would cut it off at 255
                image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
            if image.mode in ("I", "F"):
                raise InputError(f"the image {path} has 32-bit pixels, whose range is unknown; save it as an array")
            return image.convert(mode)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError) as error:
        cause = "it is damaged, or is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"cannot read the image {path}: {cause}; save it again, or remove it") from None


def _scaled(values: Array, wanted: ModelInput, options: ImageOptions) -> tuple[Array, str]:
    """The values, with the channels last, and their range in words."""
    pixels = options.pixels
    if wanted.elem_type not in FLOATS:
        if options.mean or options.std:
            raise InputError(f"the input {wanted} takes integers, so --mean and --std can't apply; leave them out")
        if pixels not in ("raw", "unit") or wanted.elem_type == TensorProto.INT8:
            raise InputError(
                f"the input {wanted} can't hold pixels of --pixels {pixels}; leave that out, or give arrays"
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
            words += f", {verb} {','.join(f'{each:g}' for each in given)}"
    return values, words
