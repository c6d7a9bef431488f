"""Seeded inputs for a model, in sizes and ranges that it is likely to accept."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from bnfold.errors import InputError
from bnfold.inputs.files import read_datasets
from bnfold.inputs.hints import Hints
from bnfold.model.dtypes import BITS, FLOATS, READABLE, Array, numpy_type
from bnfold.model.inference import Shape, declared
from bnfold.model.proto import ModelProto, TensorProto, ValueInfoProto
from bnfold.model.signature import describe, fed_inputs, fits
from bnfold.runtime.flow import Flow
from bnfold.settings import Settings

MAX_GENERATED_BYTES = 1 << 29
# Tried in turn until the model runs: the side of an image, and the length of a sequence.
_SIZES = ((128, 64), (224, 16), (256, 512), (32, 1), (512, 16000), (640, 128))

Shapes = dict[str, tuple[int, ...]]


class NoInputsError(Exception):
    """No usable input can be made up."""


def requested_sizes(model: ModelProto, requests: Mapping[str, int | Sequence[int]]) -> tuple[Shapes, dict[str, int]]:
    """What --shape asks for, checked: the shapes of inputs, and the sizes of symbolic dimensions."""
    inputs = {value.name: value for value in fed_inputs(model)}
    known = {size for value in inputs.values() for size in declared(value)[1] or () if isinstance(size, str)}
    shapes, symbols = {}, {}
    for name, request in requests.items():
        sizes = tuple(request) if isinstance(request, Sequence) else (request,)
        if not all(isinstance(size, Integral) and size > 0 for size in sizes):
            raise InputError(
                f"--shape {name} has a size that is not a positive integer; write it as {name}=1,3,224,224"
            )
        if name in known and len(sizes) == 1:
            symbols[name] = int(sizes[0])
        elif name not in inputs:
            raise InputError(
                f"--shape {name} fits no input or dimension of the model; its inputs are "
                + ", ".join(f"`{each}` {describe(value)}" for each, value in inputs.items())
            )
        else:
            shapes[name] = tuple(map(int, sizes))
    for name, sizes in shapes.items():
        stated = declared(inputs[name])[1]
        if not fits(stated, sizes):
            raise InputError(f"--shape {name} is {list(sizes)}, but that input is {describe(inputs[name])}; match it")
        symbols = {
            symbol: size for symbol, size in zip(stated or (), sizes, strict=False) if isinstance(symbol, str)
        } | symbols
    return shapes, symbols


class Inputs:
    def __init__(self, flow: Flow, settings: Settings) -> None:
        self._settings, self._hints = settings, Hints(flow)
        self._values = fed_inputs(flow.model.proto)
        self._shapes, self._symbols = requested_sizes(flow.model.proto, settings.shape)

    def candidates(self) -> list[Shapes]:
        """Shapes for every input, likeliest first."""
        found: list[Shapes] = []
        for side, length in () if self._settings.inputs else _SIZES:
            symbols = dict(self._symbols)
            shapes = {value.name: self._shape(value, side, length, symbols) for value in self._values}
            total = sum(prod(shapes[value.name]) * BITS.get(_element(value)[0], 64) // 8 for value in self._values)
            if total > MAX_GENERATED_BYTES and not found:
                raise NoInputsError(f"the inputs would take {total / 2**30:.3g} GiB, which is too large to generate")
            if total <= MAX_GENERATED_BYTES and shapes not in found:
                found.append(shapes)
        return found or [{}]

    def feeds(self, shapes: Shapes) -> Iterator[dict[str, Any]]:
        if self._settings.inputs:
            yield from read_datasets(self._settings.inputs, self._values)
            return
        for run in range(self._settings.runs):
            rng = np.random.default_rng([self._settings.seed, run])
            yield {value.name: self._made_up(value, shapes[value.name], rng, run) for value in self._values}

    def _shape(self, value: ValueInfoProto, side: int, length: int, symbols: dict[str, int]) -> tuple[int, ...]:
        if value.name in self._shapes:
            return self._shapes[value.name]
        stated = _element(value)[1]
        hint = self._hints.shape(value.name)
        stated = (None,) * (hint.rank or 2) if stated is None else stated
        rank, sizes = len(stated), []
        for axis, size in enumerate(stated):
            required = hint.size(axis, rank)
            guess = 1 if axis == 0 else length if rank < 4 else side if rank == 4 else side // 4
            if isinstance(size, str) and required is None:
                size = symbols.setdefault(size, guess)
            elif isinstance(size, str) and required:
                symbols.setdefault(size, required)
            sizes.append(size if isinstance(size, int) else required or guess)
        return tuple(sizes)

    def _made_up(self, value: ValueInfoProto, shape: tuple[int, ...], rng: np.random.Generator, run: int) -> Any:
        elem_type = _element(value)[0]
        values: Array
        if elem_type == TensorProto.STRING:
            values = np.full(shape, "a", object)
        elif elem_type not in READABLE:
            raise NoInputsError(f"no value can be made up for the input `{value.name}`, which is {describe(value)}")
        elif elem_type in FLOATS:
            values = rng.standard_normal(shape, np.float32)
        elif elem_type == TensorProto.BOOL:
            # A flag alternates between runs. A mask is mostly set, since an empty one often gives NaN.
            values = np.full(shape, run % 2 == 0) if prod(shape) == 1 else rng.random(shape) < 0.9
        elif limit := self._hints.index_limit(value.name):
            values = rng.integers(0, min(limit, np.iinfo(numpy_type(elem_type)).max), shape)
        elif BITS[elem_type] <= 16:
            values = rng.integers(0, 256, shape)
        else:
            values = np.ones(shape)  # valid as a mask, a length, a count and nearly any index
        array = values if values.dtype == object else np.asarray(values).astype(numpy_type(elem_type), copy=False)
        return [array] if value.type.HasField("sequence_type") else array


def _element(value: ValueInfoProto) -> tuple[int, Shape | None]:
    """The type and shape of a tensor, or of the tensor in a sequence or an optional."""
    kind = value.type.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return declared(ValueInfoProto(type=getattr(value.type, kind).elem_type))
    return declared(value)
