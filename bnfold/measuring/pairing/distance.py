"""How far apart two values are: as a whole, and channel by channel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.dtypes import FLOATS, Array, elem_type_of, is_float, working_type
from bnfold.graph.tensors import BLOCK_VALUES

# The sums for a longer axis would take more than 8 MiB each. Such an axis counts positions, and not channels.
_MAX_CHANNELS = 1 << 20
# A hundred million squares of this stay below float64's largest value.
_LARGEST = 1e150

BlockIndex = tuple[slice, ...]


class ChannelSlices:
    """Numbers the slices of a tensor along some axes as channels. With no axis, the tensor is one channel."""

    def __init__(self, shape: tuple[int, ...], axes: Sequence[int]) -> None:
        self._shape, self._starts, self.count = shape, {}, 0
        for axis in dict.fromkeys(axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)):
            if 1 < shape[axis] <= _MAX_CHANNELS:
                self._starts[axis], self.count = self.count, self.count + shape[axis]
        self.count, self.axis_count = self.count or 1, len(self._starts) or 1

    @property
    def sizes(self) -> Array:
        """How many values each channel has."""
        sizes = np.full(self.count, float(prod(self._shape)))
        for axis in self._starts:
            sizes[self.along(axis)] /= self._shape[axis]
        return sizes

    def along(self, axis: int) -> slice:
        """The numbers of the channels that lie along an axis."""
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
    """`error` is the largest difference divided by the largest expected magnitude. For types other than float, it is
    the share of values that differ. If the two can't be subtracted it is infinite, and `note` says why."""

    error: float
    # Whether any finite values were compared.
    has_evidence: bool
    note: str | None = None
    sums: ChannelSums | None = None


def abs_max(value: Array) -> float:
    """The largest magnitude; NaN or infinite if any value is."""
    wide = value.astype(working_type(elem_type_of(value)), copy=False)
    return float(np.maximum(wide.max(initial=0), -wide.min(initial=0)))


def is_finite(value: Any) -> bool:
    """True of anything but a float tensor with a NaN or an infinity in it."""
    return not is_float(value) or bool(np.isfinite(abs_max(value)))


def as_array(value: Any) -> Array | None:
    """A tensor, a sequence of them or a map, as one array of one axis or more."""
    if isinstance(value, dict):
        value = np.array([value[key] for key in sorted(value)])
    if isinstance(value, list):
        parts = [part for element in value if (part := as_array(element)) is not None] or [np.empty(0)]
        value = np.stack(parts) if len({part.shape for part in parts}) == 1 else np.concatenate(parts, None)
    return np.atleast_1d(value) if isinstance(value, np.ndarray) else None


def same_form(first: Any, second: Any) -> bool:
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
    """With `finite_only`, a place where either value is NaN or infinite is left out."""
    if not same_form(expected, actual):
        return Distance(np.inf, True, f"it is {_form_of(actual)[:80]}, not {_form_of(expected)[:80]}")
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
    note = "only one of the models gives NaN there" if largest_gap == np.inf else None
    return Distance(error, has_evidence or error > 0, note, ChannelSums(channels, differences, magnitudes))


def squares_moved(before: Array, after: Array, expected: Array, actual: Array, channels: ChannelSlices) -> Array:
    """Each channel's sum of squares of `after - before`, in the places where `expected` and `actual` differ."""
    totals = np.zeros(channels.count)
    for index in _blocks(before.shape):
        gaps = _gaps(before[index], after[index], finite_only=True)[0]
        channels.add_squares(totals, gaps * (expected[index] != actual[index]), index)
    return totals


def _gaps(expected: Array, actual: Array, finite_only: bool) -> tuple[Array, Array, bool]:
    """The differences and the expected values, without NaN, and whether any of them were finite."""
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
    gaps, finite = second - first, np.isfinite(expected)
    gaps[np.isnan(gaps)] = np.inf
    gaps[~(finite & np.isfinite(actual)) if finite_only else np.isnan(expected) & np.isnan(actual)] = 0
    return gaps, np.where(finite, first, 0), bool((finite & np.isfinite(actual)).any())


def _blocks(shape: tuple[int, ...]) -> Iterator[BlockIndex]:
    split, inner = len(shape) - 1, 1
    while split > 0 and inner * shape[split] <= BLOCK_VALUES:
        split, inner = split - 1, inner * shape[split]
    rows, whole = max(1, BLOCK_VALUES // inner), (slice(None),) * (len(shape) - split - 1)
    for outer in product(*map(range, shape[:split])):
        for start in range(0, shape[split], rows):
            yield (*(slice(at, at + 1) for at in outer), slice(start, start + rows), *whole)
