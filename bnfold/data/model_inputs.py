"""Describes a model's inputs: their types, their likely shapes, and the axis that holds the samples."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnfold.graph.analysis.consumers import Consumers
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import ModelProto, ValueInfoProto, text
from bnfold.graph.signature import Shape, declared, describe, fed_inputs

_BATCH = re.compile(r"b|n|bs|.*batch.*", re.IGNORECASE)
_TIME = re.compile(r"t|l|s|.*(time|seq|steps|frames|len).*", re.IGNORECASE)


class NoInputsError(Exception):
    """No usable random input can be generated for a model."""


@dataclass(frozen=True)
class ModelInput:
    """One of a model's inputs: what it declares, and what else is known of its shape."""

    name: str
    description: str
    elem_type: int
    shape: Shape | None
    # `shape`, filled in with the sizes that --shape gives and those that the layers after it need.
    likely_shape: Shape | None
    # 0, or 1 for a time-major sequence.
    batch_axis: int = 0
    # The height and width that the model's metadata gives.
    usual_size: tuple[int, int] | None = None

    def __str__(self) -> str:
        return f"`{text(self.name)}` {self.description}"

    def batch_first(self) -> "ModelInput":
        """Returns the input with the batch axis first in its shapes. `batch_axis` still says where the model has it."""
        shapes = [
            shape and (shape[1], shape[0], *shape[2:]) for shape in (self.shape, self.likely_shape) if self.batch_axis
        ]
        return replace(self, shape=shapes[0], likely_shape=shapes[1]) if shapes else self

    def swapped(self, array: Array) -> Array:
        """Converts an array from time-major to batch-first or back, if this input is time-major.

        An extra first axis that stacks whole batches stays in place. An array without a batch axis is unchanged.
        """
        stacked = array.ndim - len(self.likely_shape or ())
        return array.swapaxes(stacked, stacked + 1) if self.batch_axis and stacked >= 0 else array

    @property
    def fixed_batch(self) -> int | None:
        return self.shape[0] if self.shape and isinstance(self.shape[0], int) else None


def model_inputs(
    model: ModelProto, consumers: Consumers, shapes: Mapping[str, tuple[int, ...]], symbols: Mapping[str, int]
) -> list[ModelInput]:
    """Describes each input that must be fed. `shapes` and `symbols` are the sizes that --shape gives."""
    image_size = usual_image_size(model)

    def described(value: ValueInfoProto) -> ModelInput:
        elem_type, stated = declared(value)
        expected = consumers.shape(value.name)
        known = (None,) * (expected.rank or 0) if stated is None else stated
        likely = tuple(
            size if isinstance(size, int) else symbols.get(size or "") or expected.size(axis, len(known))
            for axis, size in enumerate(known)
        )
        likely_shape = shapes.get(value.name) or likely or None
        batch_axis = _batch_axis(value.name, known, consumers)
        return ModelInput(value.name, describe(value), elem_type, stated, likely_shape, batch_axis, image_size)

    return list(map(described, fed_inputs(model)))


def _batch_axis(name: str, shape: Shape, consumers: Consumers) -> int:
    """Guesses the batch axis, 0 or 1, from the names of the dimensions and from the nodes that read the input."""
    named = [axis for axis, size in enumerate(shape[:2]) if isinstance(size, str) and _BATCH.fullmatch(size)]
    is_time = bool(shape) and isinstance(shape[0], str) and _TIME.fullmatch(shape[0]) and len(shape) > 2
    # A second axis called N need not be the batch: in [B, N, 3] and [1, N, 3], it counts a point cloud's points.
    if named[:1] == [0] or (named and (is_time or "batch" in str(shape[1]).lower())):
        return named[0]
    if len(shape) < 2:
        return 0
    is_time_major = (is_time and not isinstance(shape[1], int)) or consumers.has_time_first(name)
    return 1 if is_time_major else 0


def sample_axes(feeds: Mapping[str, Any], inputs: Sequence[ModelInput]) -> tuple[int, dict[str, int]]:
    """Returns the number of samples in a batch, and the sample axis of each input that has a row for every sample."""
    arrays = {wanted: feeds[wanted.name] for wanted in inputs if isinstance(feeds[wanted.name], np.ndarray)}
    lengths = {
        wanted: array.shape[wanted.batch_axis] for wanted, array in arrays.items() if array.ndim > wanted.batch_axis
    }
    # A 1-D array is one sample, such as a waveform, so only an input of higher rank gives the count.
    count = next((length for wanted, length in lengths.items() if arrays[wanted].ndim > 1), 1) or 1
    return count, {wanted.name: wanted.batch_axis for wanted, length in lengths.items() if length == count}


def usual_image_size(model: ModelProto) -> tuple[int, int] | None:
    """The height and width that Ultralytics records as `imgsz`, as in "[640, 640]" or "640"."""
    recorded = next((text(entry.value) for entry in model.metadata_props if entry.key == "imgsz"), "")
    match = re.fullmatch(r"[\[(]?([1-9][0-9]{0,3})(?:, ?([1-9][0-9]{0,3}))?[\])]?", recorded.strip())
    return (int(match[1]), int(match[2] or match[1])) if match else None


def is_mask(value: ValueInfoProto) -> bool:
    """Whether an input has "mask" in its name.

    Its random values are then only 0 and 1, since a correctly optimized model may differ on other values.
    """
    return "mask" in text(value.name).lower()


def declared_element(value: ValueInfoProto) -> tuple[int, Shape | None]:
    """The type and shape of a tensor, or of the tensor in a sequence or an optional."""
    kind = value.type.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return declared(ValueInfoProto(type=getattr(value.type, kind).elem_type))
    return declared(value)
