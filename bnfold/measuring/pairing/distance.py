"""Measures how far apart two values are, as a whole and channel by channel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.dtypes import FLOATS, Array, elem_type_of, is_float, working_type
from bnfold.graph.tensors import BLOCK_VALUES

# A longer axis is not split into channels, since each array of its sums would take more than 8 MiB.
_MAX_CHANNELS = 1 << 20
# Values are clipped to this, so that the sum of a hundred million of their squares still fits in float64.
_LARGEST = 1e150

BlockIndex = tuple[slice, ...]


class ChannelSlices:
    """Numbers a tensor's channels consecutively, when any of several axes may be the channel axis.

    For the shape [1, 3, 8] and the axes 1 and 2, channels 0 to 2 are the slices along axis 1, and 3 to 10 are those
    along axis 2. With no axis, the whole tensor is one channel.
    """

    def __init__(self, shape: tuple[int, ...], axes: Sequence[int]) -> None:
        self._shape = shape
        # For each axis, the number of its first channel.
        self._starts: dict[int, int] = {}
        count = 0
        for axis in dict.fromkeys(axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)):
            if 1 < shape[axis] <= _MAX_CHANNELS:
                self._starts[axis] = count
                count += shape[axis]
        self.count = count or 1
        self.axis_count = len(self._starts) or 1

    @property
    def sizes(self) -> Array:
        """How many values each channel has."""
        sizes = np.full(self.count, float(prod(self._shape)))
        for axis in self._starts:
            sizes[self.along(axis)] /= self._shape[axis]
        return sizes

    def along(self, axis: int) -> slice:
        """The range of channel indices that belongs to an axis."""
        axis %= len(self._shape)
        start = self._starts.get(axis)
        return slice(0, 0) if start is None else slice(start, start + self._shape[axis])

    def locate(self, channel: int) -> tuple[int, int] | None:
        """A channel's axis, and its index on that axis."""
        for axis, start in reversed(self._starts.items()):
            if start <= channel:
                return axis, channel - start
        return None

    def add_squares(self, totals: Array, block: Array, index: BlockIndex) -> None:
        """Add the squares of one block of the tensor to each channel's total. `index` says where the block lies."""
        squares = np.square(block, dtype=np.float64)
        if not self._starts:
            totals += squares.sum()
        for axis, start in self._starts.items():
            # einsum is several times as fast as `sum` over short axes.
            totals[start : start + self._shape[axis]][index[axis]] += np.einsum(squares, range(block.ndim), [axis])


class ChannelSums(NamedTuple):
    """For each channel, the sums of squares of the differences and of the expected values.

    Both leave out equal values, so that a mask of -1e9 in both models doesn't hide the errors beside it.
    """

    channels: ChannelSlices
    differences: Array
    magnitudes: Array


@dataclass
class Distance:
    """How far one value is from the expected one.

    For floats, `error` is the largest difference divided by the largest expected magnitude. For other types, it is the
    share of values that differ. If the two can't be subtracted it is infinite, and `note` says why.
    """

    error: float
    # Whether any finite values were compared.
    has_evidence: bool
    note: str | None = None
    sums: ChannelSums | None = None


def abs_max(value: Array) -> float:
    """The largest absolute value. It is NaN or infinite if any value is."""
    wide = value.astype(working_type(elem_type_of(value)), copy=False)
    return float(np.maximum(wide.max(initial=0), -wide.min(initial=0)))


def is_finite(value: Any) -> bool:
    """Whether a value is free of NaN and infinity. Anything other than a float tensor counts as finite."""
    return not is_float(value) or bool(np.isfinite(abs_max(value)))


def as_array(value: Any) -> Array | None:
    """Convert a tensor, a sequence or a map to one array with at least one axis. None for anything else."""
    if isinstance(value, dict):
        value = np.array([value[key] for key in sorted(value)])
    if isinstance(value, list):
        parts = [part for element in value if (part := as_array(element)) is not None] or [np.empty(0)]
        value = np.stack(parts) if len({part.shape for part in parts}) == 1 else np.concatenate(parts, None)
    return np.atleast_1d(value) if isinstance(value, np.ndarray) else None


def same_form(first: Any, second: Any) -> bool:
    """Whether two values have the same type and shape."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return (first.dtype, first.shape) == (second.dtype, second.shape)
    return _form_of(first) == _form_of(second)


def _form_of(value: Any) -> str:
    """A value's type and shape, in words."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype.name}{list(value.shape)}"
    if isinstance(value, list):
        return f"a sequence of {', '.join(map(_form_of, value)) or 'nothing'}"
    return f"a map of {', '.join(map(str, sorted(value)))}" if isinstance(value, dict) else "absent"


def distance(expected: Any, actual: Any, axes: Sequence[int] = (), *, finite_only: bool = False) -> Distance:
    """Measure how far `actual` is from `expected`, as a whole and in each channel along `axes`.

    With `finite_only`, the elements where either value is NaN or infinite are left out.
    """
    if not same_form(expected, actual):
        note = f"the second model gives {_form_of(actual)[:80]}, and the original {_form_of(expected)[:80]}"
        return Distance(np.inf, True, note)
    first, second = as_array(expected), as_array(actual)
    if first is None or second is None or not first.size:
        return Distance(0, False)
    channels = ChannelSlices(first.shape, axes if is_float(first) else ())
    differences, magnitudes = np.zeros((2, channels.count))
    largest_gap = scale = 0.0
    has_evidence = False
    for index in _blocks(first.shape):
        gaps, values, any_finite = _gaps(first[index], second[index], finite_only)
        largest_gap, scale = max(largest_gap, abs_max(gaps)), max(scale, abs_max(values))
        has_evidence |= any_finite
        channels.add_squares(differences, gaps, index)
        channels.add_squares(magnitudes, values * (gaps != 0), index)
    if is_float(first):
        error = largest_gap / max(scale, FLOATS[elem_type_of(first)].smallest_normal)
    else:
        error = float(differences[0] / first.size)
    nan_note = "only one of the models gives NaN there" if largest_gap == np.inf else None
    return Distance(error, has_evidence or error > 0, nan_note, ChannelSums(channels, differences, magnitudes))


def squares_moved(before: Array, after: Array, expected: Array, actual: Array, channels: ChannelSlices) -> Array:
    """How far a perturbation moved one model's result: each channel's sum of squares of `after - before`.

    Only the elements where the two models' unperturbed results, `expected` and `actual`, differ are counted.
    """
    totals = np.zeros(channels.count)
    for index in _blocks(before.shape):
        gaps = _gaps(before[index], after[index], finite_only=True)[0]
        channels.add_squares(totals, gaps * (expected[index] != actual[index]), index)
    return totals


def _gaps(expected: Array, actual: Array, finite_only: bool) -> tuple[Array, Array, bool]:
    """Subtract two blocks. Returns the differences, the expected values, and whether any element is finite in both.

    Neither array holds a NaN: where only one of the blocks has one, the difference is infinite.
    """
    if not is_float(expected):
        gaps = ((expected != actual) & (expected == expected)).astype(np.float32)
        return gaps, np.zeros_like(gaps), True
    elem_type = elem_type_of(expected)
    expected, actual = (values.astype(working_type(elem_type), copy=False) for values in (expected, actual))
    gaps = actual - expected
    if expected.dtype == np.float32 and np.isfinite(gaps).all():
        return gaps, expected, True
    # A value on the edge of overflow may round to infinity in one model alone.
    largest = min(FLOATS[elem_type].largest, _LARGEST)
    first, second = (values.astype(np.float64).clip(-largest, largest) for values in (expected, actual))
    gaps = second - first
    gaps[np.isnan(gaps)] = np.inf
    is_expected_finite = np.isfinite(expected)
    are_both_finite = is_expected_finite & np.isfinite(actual)
    ignored = ~are_both_finite if finite_only else np.isnan(expected) & np.isnan(actual)
    gaps[ignored] = 0
    return gaps, np.where(is_expected_finite, first, 0), bool(are_both_finite.any())


def _blocks(shape: tuple[int, ...]) -> Iterator[BlockIndex]:
    """Split a shape into blocks of at most BLOCK_VALUES elements, so that temporary arrays stay small."""
    split, inner = len(shape) - 1, 1
    while split > 0 and inner * shape[split] <= BLOCK_VALUES:
        split, inner = split - 1, inner * shape[split]
    rows = max(1, BLOCK_VALUES // inner)
    whole = (slice(None),) * (len(shape) - split - 1)
    for outer in product(*map(range, shape[:split])):
        for start in range(0, shape[split], rows):
            yield (*(slice(at, at + 1) for at in outer), slice(start, start + rows), *whole)
