"""Generates seeded random values for a model's inputs, in ranges that it is likely to accept."""

from collections.abc import Iterator, Sequence
from enum import Enum
from math import prod
from typing import Any

import numpy as np

from bnfold.data.batch import Batch
from bnfold.data.input_shapes import Shapes
from bnfold.data.model_inputs import ModelInput, NoInputsError, declared_element, is_mask, sample_axes
from bnfold.graph.analysis.consumers import Consumers
from bnfold.graph.dtypes import BITS, FLOATS, READABLE, Array, numpy_type
from bnfold.graph.proto import TensorProto, ValueInfoProto
from bnfold.graph.signature import describe
from bnfold.wording import listed


class Integers(Enum):
    """The lowest and highest value to give an integer input whose meaning is unknown."""

    ONES = 1, 1
    MASK = 0, 1
    # Small values are more often a valid axis or index, and large ones make a Loop repeat.
    SMALL = 2, 3
    LARGE = 16, 31


class RandomValues:
    """Makes batches of random values in given shapes. The same seed and run number give the same values."""

    def __init__(
        self, values: Sequence[ValueInfoProto], inputs: Sequence[ModelInput], consumers: Consumers, seed: int
    ) -> None:
        self._values, self._inputs = values, inputs
        self._consumers = consumers
        self._seed = seed

    def usual(self, shapes: Shapes, run: int) -> Batch:
        """Returns the batch that a model most likely accepts.

        Boolean inputs of one element ("flags") are true if `run` is even, and integers of unknown meaning are 1.
        """
        flags = dict.fromkeys(self._flags(shapes), run % 2 == 0)
        return self._sample(shapes, run, Integers.ONES, flags)

    def unusual(self, shapes: Shapes, run: int) -> Iterator[Batch]:
        """Yields batches with the values that `usual` leaves out: false flags, and integers other than 1."""
        flags = self._flags(shapes)
        if flags:
            yield self._sample(shapes, run, Integers.ONES, dict.fromkeys(flags, False))
        if len(flags) > 1:
            for alone in flags:
                yield self._sample(shapes, run, Integers.ONES, {name: name != alone for name in flags})
        plain = [value for value in self._values if self._is_plain_integer(value)]
        if plain:
            yield self._sample(shapes, run, Integers.MASK, dict.fromkeys(flags, True))
        if not all(map(is_mask, plain)):
            for integers in (Integers.SMALL, Integers.LARGE):
                yield self._sample(shapes, run, integers, dict.fromkeys(flags, True))

    def _sample(self, shapes: Shapes, run: int, integers: Integers, flags: dict[str, bool]) -> Batch:
        rng = np.random.default_rng([self._seed, run])
        feeds = {
            value.name: self._random_value(value, shapes[value.name], rng, integers, flags.get(value.name))
            for value in self._values
        }
        unset = [f"`{name}`" for name, value in flags.items() if not value]
        kind = "random values" if integers is Integers.ONES else "integers from {} to {}".format(*integers.value)
        count, axes = sample_axes(feeds, self._inputs)
        return Batch(feeds, kind + (f", with {listed(unset)} false," if unset else ""), count=count, axes=axes)

    def _flags(self, shapes: Shapes) -> list[str]:
        """Returns the flags, which are the boolean inputs of one element."""
        booleans = (value.name for value in self._values if declared_element(value)[0] == TensorProto.BOOL)
        return [name for name in booleans if prod(shapes[name]) == 1]

    def _is_plain_integer(self, value: ValueInfoProto) -> bool:
        """Whether an input is an integer of unknown range.

        Types of 16 bits or fewer are taken for pixels, and an index into a stored table has that table's range.
        """
        elem_type = declared_element(value)[0]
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
        """Generates one input: normal floats, a mostly true mask, valid indices, pixels, or else the `integers`."""
        elem_type = declared_element(value)[0]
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
            # A boolean mask is mostly true, since an all-false one often gives NaN.
            values = rng.random(shape) < 0.9 if flag is None else np.full(shape, flag)
            if flag is None and values.all():
                values.flat[-1] = False
        elif self._is_plain_integer(value):
            values = _plain_integers(
                shape, Integers.MASK if is_mask(value) and integers is not Integers.ONES else integers, rng
            )
        elif limit := self._consumers.index_limit(value.name):
            values = rng.integers(0, min(limit, np.iinfo(numpy_type(elem_type)).max), shape)
        else:
            values = rng.integers(0, 256, shape)
        array = values if values.dtype == object else np.asarray(values).astype(numpy_type(elem_type), copy=False)
        return [array] if value.type.HasField("sequence_type") else array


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
