"""Chooses the shapes of generated inputs, where the model leaves sizes dynamic."""

from collections.abc import Mapping, Sequence
from enum import Flag, auto
from math import prod
from numbers import Integral
from typing import NamedTuple

from bnfold.data.model_inputs import NoInputsError, declared_element, is_mask
from bnfold.errors import InputError
from bnfold.graph.analysis.consumers import Consumers
from bnfold.graph.dtypes import BITS
from bnfold.graph.proto import ModelProto, ValueInfoProto
from bnfold.graph.signature import declared, describe, fed_inputs, fits

MAX_GENERATED_BYTES = 1 << 29
# Tried in turn until the model runs: the side of an image, and the length of a sequence.
_SIZES = ((128, 64), (224, 16), (256, 512), (32, 1), (512, 16000), (640, 128))


# The length of a decoder's key-value cache, and the number of new tokens. A causal mask matters only for several.
_PAST, _NEW_STEPS = 3, 5
# The limit on the inputs of `of_length`. It is raised to four times the size of the first inputs, if that is more.
_MOST_BYTES_OF_A_LENGTH = 1 << 24

Shapes = dict[str, tuple[int, ...]]


class Aspect(Flag):
    """What may differ between two sets of input shapes: the batch size, the other sizes, or their parity."""

    BATCH = auto()
    # The image's sides, or the sequence's length.
    SIDES = auto()
    # Whether those are odd or even.
    PARITY = auto()


class SizeChoice(NamedTuple):
    """Shapes for all inputs, and how they differ from the first shapes that were tested."""

    shapes: Shapes
    differs_in: Aspect


def requested_sizes(model: ModelProto, requests: Mapping[str, int | Sequence[int]]) -> tuple[Shapes, dict[str, int]]:
    """Checks --shape against the model. Returns the shapes of inputs, and the sizes of symbolic dimensions."""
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
                + ", ".join(f"`{other}` {describe(value)}" for other, value in inputs.items())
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


class InputShapes:
    """The shapes to try for a model's inputs. Every choice keeps the sizes that --shape gives."""

    def __init__(
        self, values: Sequence[ValueInfoProto], consumers: Consumers, shapes: Shapes, symbols: dict[str, int]
    ) -> None:
        self._values = values
        self._consumers = consumers
        self._shapes, self._symbols = shapes, symbols

    def candidates(self) -> list[Shapes]:
        """Returns the shapes to try, likeliest first. Raises NoInputsError if even the first is too large."""
        found = [*self._decoder_shapes(), *(self._shapes_for(1, side, length) for side, length in _SIZES)]
        if (total := self._bytes(found[0])) > MAX_GENERATED_BYTES:
            raise NoInputsError(f"the inputs would take {total / 2**30:.3g} GiB, which is too large to generate")
        return [shapes for at, shapes in enumerate(found) if shapes not in found[:at] and self._can_generate(shapes)]

    def other_sizes(self, first: Shapes) -> list[SizeChoice]:
        """Returns shapes that differ from `first`, the most different first. A model may run on only some of them."""
        if first in self._decoder_shapes():
            return [
                SizeChoice(shapes, Aspect.BATCH | Aspect.SIDES)
                for shapes in self._decoder_shapes(batch=2, past=_PAST + 3)
            ]
        side, length = next(size for size in _SIZES if self._shapes_for(1, *size) == first)
        # A length of the form 2^k + 1 stays odd through k strides of 2. One side of an image grows, and one shrinks.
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
        """Returns the shapes `first` with another sequence length or image size. None if the inputs would be too large.

        In a decoder, `length` is the length of the key-value cache. In other models it goes to the dynamic axes after
        axis 0, or to axis 0 if there are no such axes.
        """
        shapes = self._with_length(first, length)
        limit = max(4 * self._bytes(first) if first else 0, _MOST_BYTES_OF_A_LENGTH)
        return shapes if self._bytes(shapes) <= limit else None

    def length_of(self, first: Shapes) -> int | None:
        """Returns the length, in `first`, of the shortest axis that `of_length` sets. None if it sets no axis."""
        short, long = (self._with_length(first, length) for length in _SIZES[0])
        sizes = (zip(first[name], short[name], long[name], strict=False) for name in short if name in first)
        return min((size for axes in sizes for size, a, b in axes if a != b), default=None)

    def _with_length(self, first: Shapes, length: int) -> Shapes:
        if first in self._decoder_shapes():
            return self._decoder_shapes(past=length)[self._decoder_shapes().index(first)]
        if self._shapes_for(1, *_SIZES[0]) == self._shapes_for(1, *_SIZES[1]):
            return self._shapes_for(length, *_SIZES[0])
        return self._shapes_for(1, length, length)

    def _shapes_for(self, batch: int, side: int, length: int, wider_by: int = 0) -> Shapes:
        """Fills in the dynamic axes: `batch` for the first, and `side` in an image or `length` in a sequence.

        `wider_by` is added to an image's axes 1 and 3, so that it is not square in either NHWC or NCHW. Axes with the
        same symbolic name get the same size. If the next layer requires a certain size, that size is used instead.
        """
        symbols = dict(self._symbols)

        def shape_of(value: ValueInfoProto) -> tuple[int, ...]:
            stated = declared_element(value)[1]
            expected = self._consumers.shape(value.name)
            stated = (None,) * (expected.rank or 2) if stated is None else stated
            rank = len(stated)
            sizes = []
            for axis, size in enumerate(stated):
                required = expected.size(axis, rank)
                if axis == 0:
                    guess = batch
                elif rank < 4:
                    guess = length
                elif rank == 4:
                    guess = side + wider_by * (axis % 2)
                else:  # a volume gets smaller sides, which stay odd if `side` is
                    guess = side // 4 | side % 2
                if isinstance(size, str) and required is None:
                    size = symbols.setdefault(size, guess)
                elif isinstance(size, str) and required:
                    symbols.setdefault(size, required)
                sizes.append(size if isinstance(size, int) else required or guess)
            return tuple(sizes)

        return {value.name: self._shapes.get(value.name) or shape_of(value) for value in self._values}

    def _decoder_shapes(self, batch: int = 1, past: int = _PAST) -> list[Shapes]:
        """Returns the shapes to try for a decoder whose key-value caches hold `past` tokens. Empty for other models.

        Some decoders take a mask for the past and the new tokens, and some for the new ones only, so both are tried.
        """
        caches = {
            value.name: axis % len(stated)
            for value in self._values
            if (stated := declared_element(value)[1]) and len(stated) > 2 and value.name not in self._shapes
            if (axis := self._consumers.axis_that_grows(value.name)) and not isinstance(stated[axis], int)
            if stated[axis] not in self._symbols
        }
        if not caches:
            return []
        found: list[Shapes] = []
        for steps in (_NEW_STEPS, 1):
            shapes = self._shapes_for(batch, steps, steps)
            for name, axis in caches.items():
                shapes[name] = (*shapes[name][:axis], past, *shapes[name][axis + 1 :])
            masks = [value for value in self._values if is_mask(value) and value.name not in self._shapes]
            free = [mask.name for mask in masks if not isinstance((declared_element(mask)[1] or (0,))[-1], int)]
            found += [shapes | {name: (*shapes[name][:-1], shapes[name][-1] + past) for name in free}, shapes]
        return found

    def _bytes(self, shapes: Shapes) -> int:
        return sum(prod(shapes[value.name]) * BITS.get(declared_element(value)[0], 64) // 8 for value in self._values)

    def _can_generate(self, shapes: Shapes) -> bool:
        return self._bytes(shapes) <= MAX_GENERATED_BYTES
