"""Matches a user's arrays to a model's inputs: by name, by shape and by type. What is ambiguous is refused."""

from collections.abc import Callable, Sequence

import numpy as np

from bnfold.data.files import Saved
from bnfold.data.model_inputs import ModelInput
from bnfold.errors import InputError
from bnfold.graph.dtypes import FLOATS, NATIVE, READABLE, Array, DType, elem_type_of, numpy_type
from bnfold.graph.proto import TensorProto, text
from bnfold.graph.signature import Shape, fits
from bnfold.wording import counted, listed

# A function that records an assumption, as a line for the report.
Note = Callable[[str], None]


def by_name(source: str, saved: Saved, inputs: Sequence[ModelInput], note: Note) -> dict[str, Array]:
    """Assigns a source's arrays to the inputs: by name, and then the unnamed ones in order.

    Raises InputError if an input gets no array. It also does if a leftover unnamed array would fit the input, since
    that probably holds samples that would be ignored.
    """
    lacking = [wanted for wanted in inputs if wanted.name not in saved.named]
    spare = saved.unnamed[len(lacking) :]
    if len(saved.unnamed) < len(lacking) or any(_arranged(array, lacking[-1].shape) for array in spare):
        found = [f"`{text(name)}`" for name in (*saved.named, *saved.others)]
        if saved.unnamed:
            found.append(counted(len(saved.unnamed), "unnamed array"))
        hint = "stack the samples in one array" if spare else "save them under those names, in a .npz file"
        takes = ", ".join(map(str, inputs))
        raise InputError(f"{source} holds {listed(found) or 'no input'}, but the model takes {takes}; {hint}")
    unused = [f"`{text(name)}`" for name in saved.others]
    if spare:
        unused.append(counted(len(spare), "unnamed array"))
    if unused:
        note(f"no input takes {listed(unused)}")
    if lacking[1:]:
        note("arrays without a name are in the order of the inputs")
    return saved.named | {wanted.name: array for wanted, array in zip(lacking, saved.unnamed, strict=False)}


def in_batches(source: str, array: Array, wanted: ModelInput, note: Note) -> list[Array]:
    """Splits an array into views whose shape the input takes. The last one may have too few samples."""
    found = _arranged(array, wanted.shape)
    shape = wanted.likely_shape
    said = f"{source}: `{text(wanted.name)}` is {array.dtype.name}{list(wanted.swapped(array).shape)}"
    if shape and len(shape) > 2 and array.ndim >= len(shape) - 1 and not _arranged(array, shape):
        channels = 1 - len(shape)
        for start, end, has, takes in ((-1, channels, "last", "first"), (channels, -1, "first", "last")):
            if _arranged(np.moveaxis(array, start, end), shape):
                raise InputError(
                    f"{said}, with its channels {has}, but the model takes them {takes}, as {wanted.description}; "
                    f"transpose it with np.moveaxis(x, {start}, {end})"
                )
    if not found:
        raise InputError(f"{said}, but the model takes {wanted.description}; convert it")
    batches, assumption = found
    if assumption:
        note(f"`{text(wanted.name)}` {assumption}")
    return batches


def _arranged(array: Array, shape: Shape | None) -> tuple[list[Array], str | None] | None:
    """Returns batches of this shape made from the array, and any assumption needed. None if the array doesn't fit."""
    if shape is None or fits(shape, array.shape):
        return [array], None
    if not array.size:
        return None
    if len(shape) > 1 and fits(shape[1:], array.shape):
        return [array[None]], "is one sample, without its batch axis"
    if array.ndim and fits(shape, array.shape[1:]):
        return [array[at, ...] for at in range(len(array))], "has one batch for each index of its first axis"
    step = shape[0] if shape and isinstance(shape[0], int) else None
    if step and len(shape) > 1 and array.ndim and fits(shape[1:], array.shape[1:]):
        batches = [array[start : start + step] for start in range(0, len(array), step)]
        return batches, f"has its samples along the first axis, and the model takes {step} at a time"
    if len(shape) == 4 and array.ndim in (2, 3):
        for axis in (1 - len(shape), -1):
            if shape[axis] == 1 and (found := _arranged(np.expand_dims(array, axis), shape)):
                return found[0], "is grey, and has no axis for its one channel"
    return None


def in_type(source: str, array: Array, wanted: ModelInput, note: Note) -> Array:
    """Casts an array to the input's element type. A float may be rounded, but any other cast must keep every value."""
    dtype = _dtype(wanted.elem_type)
    said = f"{source}: `{text(wanted.name)}` is {array.dtype.name}"
    is_text = array.dtype.kind in "OSU"
    if is_text and wanted.elem_type == TensorProto.STRING:
        return (np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array).astype(object)
    # np.save writes a type that NumPy lacks, such as bfloat16, as plain bytes.
    is_raw = array.dtype.type is np.void
    if is_raw and dtype and wanted.elem_type not in NATIVE and array.dtype.itemsize == dtype.itemsize:
        return np.array(array.view(dtype), order="C")
    is_time = array.dtype.kind in "mM"
    if dtype is None or is_text or is_raw or is_time or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise InputError(f"{said}, but the model takes {wanted.description}; convert it")
    with np.errstate(all="ignore"):
        # Only NumPy's built-in types can be cast to every other, so narrow floats go through float32.
        plain = array if array.dtype.kind in "biuc" or array.dtype.itemsize > 2 else array.astype(np.float32)
        cast = np.array(plain, dtype, order="C")
        if elem_type_of(array) == wanted.elem_type:
            return cast
        if wanted.elem_type in FLOATS and (array.dtype.kind == "f" or elem_type_of(array) in FLOATS):
            is_kept = np.isfinite(cast) == np.isfinite(plain)
        else:
            is_kept = (cast.astype(plain.dtype) == plain) & ((cast < 0) == (plain < 0))
    if not is_kept.all():
        value = plain[~is_kept].flat[0]
        raise InputError(f"{said} and holds {value}, which doesn't fit the model's {wanted.description}; convert it")
    note(f"`{text(wanted.name)}` was cast from {array.dtype.name} to {dtype.name}")
    return cast


def _dtype(elem_type: int) -> DType | None:
    """Returns the NumPy type of an ONNX element type, or None if it is not numeric."""
    if elem_type in READABLE:
        return numpy_type(elem_type)
    from onnx import helper

    is_number = elem_type != TensorProto.STRING and elem_type in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(elem_type) if is_number else None
