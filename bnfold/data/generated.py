"""Seeded inputs for a model, in sizes and ranges that it is likely to accept."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, Flag, auto
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from bnfold.data.batch import Batch
from bnfold.data.labels import Labels
from bnfold.data.matching import ModelInput, sample_axes, usual_image_size
from bnfold.data.reader import Reader
from bnfold.errors import InputError
from bnfold.graph.analysis.consumers import Consumers
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.dtypes import BITS, FLOATS, READABLE, Array, numpy_type
from bnfold.graph.proto import ModelProto, TensorProto, ValueInfoProto, text
from bnfold.graph.signature import Shape, declared, describe, fed_inputs, fits
from bnfold.options import RunOptions
from bnfold.wording import listed

if TYPE_CHECKING:  # `fuse` checks the data without loading onnxruntime
    from bnfold.data.batching import BatchSizer

MAX_GENERATED_BYTES = 1 << 29
# Tried in turn until the model runs: the side of an image, and the length of a sequence.
_SIZES = ((128, 64), (224, 16), (256, 512), (32, 1), (512, 16000), (640, 128))


# The steps that a decoder's caches hold, and the new steps that it gets. A causal mask shows only on several.
_PAST, _NEW_STEPS = 3, 5
# For the inputs of `of_length`, unless the first ones with twice their sides are larger.
_MOST_BYTES_OF_A_LENGTH = 1 << 24
_BATCH = re.compile(r"b|n|bs|.*batch.*", re.IGNORECASE)
_TIME = re.compile(r"t|l|s|.*(time|seq|steps|frames|len).*", re.IGNORECASE)

Shapes = dict[str, tuple[int, ...]]
_Result = TypeVar("_Result")


class Integers(Enum):
    """The lowest and highest value to give an integer input whose meaning is unknown."""

    ONES = 1, 1
    MASK = 0, 1
    # Small values are more often a valid axis or index, and large ones make a Loop repeat.
    SMALL = 2, 3
    LARGE = 16, 31


class Aspect(Flag):
    """How one size differs from another."""

    BATCH = auto()
    SIDES = auto()
    PARITY = auto()


class SizeChoice(NamedTuple):
    shapes: Shapes
    differs_in: Aspect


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
                + ", ".join(f"`{own_name}` {describe(value)}" for own_name, value in inputs.items())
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
    def __init__(self, flow: Dataflow, options: RunOptions, sizer: "BatchSizer | None" = None) -> None:
        self._options, self._consumers = options, Consumers(flow)
        self._values, self._usual_size = fed_inputs(flow.model.proto), usual_image_size(flow.model.proto)
        self._shapes, self._symbols = requested_sizes(flow.model.proto, options.shape)
        self._inputs = list(map(self._wanted, self._values))
        self.reader = Reader(options.inputs, self._inputs, options, sizer) if options.inputs else None

    @property
    def assumed(self) -> tuple[str, ...]:
        """The assumptions made to fit the user's data to the model."""
        return tuple(self.reader.assumed) if self.reader else ()

    @property
    def labels(self) -> Labels | None:
        return self.reader.labels if self.reader else None

    @property
    def why_no_labels(self) -> str:
        return self.reader.why_no_labels if self.reader else "random inputs have no labels; give data with --inputs"

    def candidates(self) -> list[Shapes]:
        """Shapes for every input, likeliest first."""
        if self._options.inputs:
            return [{}]
        found = [*self._with_a_past(), *(self._shapes_for(1, side, length) for side, length in _SIZES)]
        if (total := self._bytes(found[0])) > MAX_GENERATED_BYTES:
            raise NoInputsError(f"the inputs would take {total / 2**30:.3g} GiB, which is too large to generate")
        return [shapes for at, shapes in enumerate(found) if shapes not in found[:at] and self._can_generate(shapes)]

    def at_first_size_that_runs(self, run: Callable[[Shapes], _Result], failure: type[Exception]) -> _Result:
        """Try `run` on each candidate until it doesn't raise `failure`."""
        *likelier, last = self.candidates()
        for shapes in likelier:
            with suppress(failure):
                return run(shapes)
        return run(last)

    def samples(self, shapes: Shapes) -> Iterator[Batch]:
        """The user's data, or else as many sets of random inputs as --runs says."""
        if self.reader:
            yield from self.reader.batches()
            return
        runs = self._options.runs
        for run in range(runs):
            yield replace(
                self.random_sample(shapes, run),
                place=f"run {run + 1} of {runs}" if runs > 1 else "",
                share_done=run / runs,
            )

    def random_sample(self, shapes: Shapes, run: int = 0) -> Batch:
        flags = dict.fromkeys(self._flags(shapes), run % 2 == 0)
        return self._sample(shapes, run, Integers.ONES, flags)

    def other_sizes(self, first: Shapes) -> list[SizeChoice]:
        """Sizes that differ from `first`, the most different first. A model may run on only some of them."""
        if self._options.inputs:
            return []
        if first in self._with_a_past():
            return [
                SizeChoice(shapes, Aspect.BATCH | Aspect.SIDES) for shapes in self._with_a_past(batch=2, past=_PAST + 3)
            ]
        side, length = next(size for size in _SIZES if self._shapes_for(1, *size) == first)
        # Of the form 2^k + 1, a length stays odd through k strides of 2. One side grows, and one shrinks.
        odd = {"side": side // 2 + 1, "length": 2 * length + 1, "wider_by": side * 3 // 2}
        odd_and_small = {"side": side // 2 + 1, "length": length // 2 + 1 | 1, "wider_by": 0}
        even = {"side": side, "length": 2 * length, "wider_by": side // 2}
        choices = [
            (self._shapes_for(batch, **extents), aspects | Aspect.BATCH if batch > 1 else aspects)
            for extents, aspects in (
                (odd, Aspect.SIDES | Aspect.PARITY),
                (odd_and_small, Aspect.SIDES | Aspect.PARITY),
                (even, Aspect.SIDES),
            )
            for batch in (2, 1)
        ]
        sizes: list[SizeChoice] = []
        for shapes, aspects in (*choices, (self._shapes_for(2, side, length), Aspect.BATCH)):
            if shapes not in (first, *(size.shapes for size in sizes)) and self._can_generate(shapes):
                sizes.append(SizeChoice(shapes, aspects))
        return sizes

    def of_length(self, first: Shapes, length: int) -> Shapes | None:
        """With the dynamic axes of this length: a decoder's past, or those after the first axis, or else the first.

        None if that is too large to generate.
        """
        shapes = self._with_length(first, length)
        limit = max(4 * self._bytes(first) if first else 0, _MOST_BYTES_OF_A_LENGTH)
        return shapes if self._bytes(shapes) <= limit else None

    def length_of(self, first: Shapes) -> int | None:
        """The shortest of the axes that `of_length` sets. None if there are none."""
        short, long = (self._with_length(first, length) for length in _SIZES[0])
        sizes = (zip(first[name], short[name], long[name], strict=False) for name in short if name in first)
        return min((size for axes in sizes for size, a, b in axes if a != b), default=None)

    def _with_length(self, first: Shapes, length: int) -> Shapes:
        if first in self._with_a_past():
            return self._with_a_past(past=length)[self._with_a_past().index(first)]
        if self._shapes_for(1, *_SIZES[0]) == self._shapes_for(1, *_SIZES[1]):
            return self._shapes_for(length, *_SIZES[0])
        return self._shapes_for(1, length, length)

    def other_values(self, shapes: Shapes) -> Iterator[Batch]:
        """Samples with the values that `random_sample` leaves out: false flags, and integers other than 1."""
        if self._options.inputs:
            return
        flags, run = self._flags(shapes), self._options.runs
        if flags:
            yield self._sample(shapes, run, Integers.ONES, dict.fromkeys(flags, False))
        if len(flags) > 1:
            for alone in flags:
                yield self._sample(shapes, run, Integers.ONES, {name: name != alone for name in flags})
        plain = [value for value in self._values if self._is_plain_integer(value)]
        if plain:
            yield self._sample(shapes, run, Integers.MASK, dict.fromkeys(flags, True))
        if not all(map(_is_mask, plain)):
            for integers in (Integers.SMALL, Integers.LARGE):
                yield self._sample(shapes, run, integers, dict.fromkeys(flags, True))

    def _wanted(self, value: ValueInfoProto) -> ModelInput:
        (elem_type, stated), expected = declared(value), self._consumers.shape(value.name)
        known = (None,) * (expected.rank or 0) if stated is None else stated
        likely = tuple(
            size if isinstance(size, int) else self._symbols.get(size or "") or expected.size(axis, len(known))
            for axis, size in enumerate(known)
        )
        likely_shape = self._shapes.get(value.name) or likely or None
        batch_axis = self._batch_axis(value.name, known)
        return ModelInput(value.name, describe(value), elem_type, stated, likely_shape, batch_axis, self._usual_size)

    def _batch_axis(self, name: str, shape: Shape) -> int:
        named = [axis for axis, size in enumerate(shape[:2]) if isinstance(size, str) and _BATCH.fullmatch(size)]
        is_time = bool(shape) and isinstance(shape[0], str) and _TIME.fullmatch(shape[0]) and len(shape) > 2
        # [B, N, 3] is a batch of point clouds, and [1, N, 3] may be one.
        if named[:1] == [0] or (named and (is_time or "batch" in str(shape[1]).lower())):
            return named[0]
        return int(
            len(shape) > 1 and bool((is_time and not isinstance(shape[1], int)) or self._consumers.has_time_first(name))
        )

    def _sample(self, shapes: Shapes, run: int, integers: Integers, flags: dict[str, bool]) -> Batch:
        rng = np.random.default_rng([self._options.seed, run])
        feeds = {
            value.name: self._random_value(value, shapes[value.name], rng, integers, flags.get(value.name))
            for value in self._values
        }
        unset = [f"`{name}`" for name, value in flags.items() if not value]
        kind = "random values" if integers is Integers.ONES else "integers from {} to {}".format(*integers.value)
        count, axes = sample_axes(feeds, self._inputs)
        return Batch(feeds, kind + (f", with {listed(unset)} false," if unset else ""), count=count, axes=axes)

    def _shapes_for(self, batch: int, side: int, length: int, wider_by: int = 0) -> Shapes:
        symbols = dict(self._symbols)

        def shape_of(value: ValueInfoProto) -> tuple[int, ...]:
            stated, expected = _element(value)[1], self._consumers.shape(value.name)
            stated = (None,) * (expected.rank or 2) if stated is None else stated
            rank, sizes = len(stated), []
            for axis, size in enumerate(stated):
                required = expected.size(axis, rank)
                extent = length if rank < 4 else side + wider_by * (axis % 2) if rank == 4 else side // 4 | side % 2
                guess = extent if axis else batch
                if isinstance(size, str) and required is None:
                    size = symbols.setdefault(size, guess)
                elif isinstance(size, str) and required:
                    symbols.setdefault(size, required)
                sizes.append(size if isinstance(size, int) else required or guess)
            return tuple(sizes)

        return {value.name: self._shapes.get(value.name) or shape_of(value) for value in self._values}

    def _with_a_past(self, batch: int = 1, past: int = _PAST) -> list[Shapes]:
        """For a decoder: its caches hold some steps, and its mask covers those and the new ones, or only the new."""
        caches = {
            value.name: axis % len(stated)
            for value in self._values
            if (stated := _element(value)[1]) and len(stated) > 2 and value.name not in self._shapes
            if (axis := self._consumers.axis_that_grows(value.name)) and not isinstance(stated[axis], int)
            if stated[axis] not in self._symbols
        }
        found: list[Shapes] = []
        for steps in (_NEW_STEPS, 1) if caches else ():
            shapes = self._shapes_for(batch, steps, steps)
            for name, axis in caches.items():
                shapes[name] = (*shapes[name][:axis], past, *shapes[name][axis + 1 :])
            masks = [value for value in self._values if _is_mask(value) and value.name not in self._shapes]
            free = [mask.name for mask in masks if not isinstance((_element(mask)[1] or (0,))[-1], int)]
            found += [shapes | {name: (*shapes[name][:-1], shapes[name][-1] + past) for name in free}, shapes]
        return found

    def _bytes(self, shapes: Shapes) -> int:
        return sum(prod(shapes[value.name]) * BITS.get(_element(value)[0], 64) // 8 for value in self._values)

    def _can_generate(self, shapes: Shapes) -> bool:
        return self._bytes(shapes) <= MAX_GENERATED_BYTES

    def _flags(self, shapes: Shapes) -> list[str]:
        booleans = (value.name for value in self._values if _element(value)[0] == TensorProto.BOOL)
        return [name for name in booleans if prod(shapes[name]) == 1]

    def _is_plain_integer(self, value: ValueInfoProto) -> bool:
        """Whether the input's range is unknown: it is neither a pixel nor an index into a stored table."""
        elem_type = _element(value)[0]
        is_wide = elem_type in READABLE and elem_type not in FLOATS and BITS[elem_type] > 16
        return is_wide and not self._consumers.index_limit(value.name)

    def _random_value(
        self,
        value: ValueInfoProto,
        shape: tuple[int, ...],
        rng: np.random.Generator,
        integers: Integers,
        flag: bool | None,
    ) -> Any:
        elem_type = _element(value)[0]
        values: Array
        if elem_type == TensorProto.STRING:
            values = np.full(shape, "a", object)
        elif elem_type not in READABLE:
            raise NoInputsError(
                f"no random value can be generated for the input `{value.name}`, which is {describe(value)}"
            )
        elif elem_type in FLOATS:
            values = rng.standard_normal(shape, np.float32)
        elif elem_type == TensorProto.BOOL:
            # A mask is mostly set, since an empty one often gives NaN.
            values = rng.random(shape) < 0.9 if flag is None else np.full(shape, flag)
            if flag is None and values.all():
                values.flat[-1] = False
        elif self._is_plain_integer(value):
            values = _plain_integers(
                shape, Integers.MASK if _is_mask(value) and integers is not Integers.ONES else integers, rng
            )
        elif limit := self._consumers.index_limit(value.name):
            values = rng.integers(0, min(limit, np.iinfo(numpy_type(elem_type)).max), shape)
        else:
            values = rng.integers(0, 256, shape)
        array = values if values.dtype == object else np.asarray(values).astype(numpy_type(elem_type), copy=False)
        return [array] if value.type.HasField("sequence_type") else array


def _is_mask(value: ValueInfoProto) -> bool:
    """A rewrite may rely on a mask holding only 0 and 1."""
    return "mask" in text(value.name).lower()


def _plain_integers(shape: tuple[int, ...], integers: Integers, rng: np.random.Generator) -> Array:
    if integers in (Integers.SMALL, Integers.LARGE):
        low, high = integers.value
        return np.asarray(rng.integers(low, high + 1, shape))
    values = np.ones(shape, np.int64)
    if integers is Integers.MASK:
        # Like a padded sequence's mask, each row ends in zeros. A single value is zero.
        rows = np.atleast_1d(values)
        rows[..., rows.shape[-1] * 3 // 4 :] = 0
    return values


def _element(value: ValueInfoProto) -> tuple[int, Shape | None]:
    """The type and shape of a tensor, or of the tensor in a sequence or an optional."""
    kind = value.type.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return declared(ValueInfoProto(type=getattr(value.type, kind).elem_type))
    return declared(value)
