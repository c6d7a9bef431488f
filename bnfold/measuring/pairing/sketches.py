"""Matches the tensors of two models by sketches: small samples of their values, which all fit in memory at once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from bnfold.graph.dtypes import FLOAT, FLOAT16, FLOATS, HUGE, Array
from bnfold.measuring.pairing.pairs import Layout

# Two unrelated channels of n values have a cosine of about n^-0.5, so with fewer sampled positions they may look alike.
_FEWEST_POSITIONS = 8
# The positions that are sampled in each channel. After a Relu, half or more of the values are zero, so this is more
# than the minimum.
_POSITIONS = 4 * _FEWEST_POSITIONS
# A tensor with few channels gets more positions, to make up this many values in all.
_VALUES = 512
# The cosines between two sketches of this many channels take 512 MiB.
_MOST_CHANNELS = 1 << 13
# Squared relative distances count as tied if they differ by less than this, which is a hundred float32 rounding errors.
_TIED = (100 * FLOATS[FLOAT].epsilon) ** 2
# The largest relative distance of a match. Unrelated tensors after a Relu lie about 1.2 apart, and two versions of one
# tensor lie within a quarter of that, even with a fault.
_FARTHEST = 0.3
# A stricter limit for reordered or rescaled channels, since those freedoms can make unrelated tensors look close.
SMALL_FAULT = 0.02
# Factors that differ by less than this count as equal, even in a float16 model.
_ALIKE = FLOATS[FLOAT16].epsilon


@dataclass(frozen=True, eq=False)
class Sketch:
    """A sample of one tensor's values, with `axis` taken as the channel axis.

    `rows` has one row for each channel, which holds its values at some fixed positions along the other axes.
    """

    name: str
    shape: tuple[int, ...]
    axis: int
    rows: Array

    @property
    def other_axes(self) -> tuple[int, ...]:
        """The shape without the channel axis."""
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]

    @property
    def directions_sum(self) -> Array:
        """The sum of the channels, each scaled to unit length. Reordering or rescaling channels leaves it unchanged."""
        return np.asarray(_unit_rows(self.rows[:, :_POSITIONS]).sum(0))


@dataclass(frozen=True)
class Match:
    """A proposed pair: a sketch from each model, and the relative error between them.

    `order` gives the second tensor's channel for each of the first's, if the channels are reordered. A "partial" match
    shows that the two tensors agree, although one can't be computed from the other, as when channels were pruned.
    """

    first: Sketch
    second: Sketch
    error: float
    kind: Literal["equal", "rescaled", "partial"] = "equal"
    order: tuple[int, ...] | None = None

    @property
    def layout(self) -> Layout | None:
        """How the second tensor is transposed or reordered. None if both have the same layout."""
        is_moved = self.order or self.first.axis != self.second.axis
        return Layout(len(self.first.shape), self.first.axis, self.second.axis, self.order) if is_moved else None


def sketches_of(name: str, values: Array) -> Iterator[Sketch]:
    """Sketch a tensor once for each likely channel axis: axis 1 and the last.

    A sketch whose values are all the same is left out.
    """
    if values.size <= 1:
        return
    for axis in dict.fromkeys((1 % values.ndim, values.ndim - 1)):
        channels = values.shape[axis]
        moved = np.moveaxis(values, axis, 0)
        positions = _sampled_positions(values.size // channels)[: max(_POSITIONS, _VALUES // channels)]
        index: tuple[Any, ...] = np.unravel_index(positions, moved.shape[1:]) if values.ndim > 1 else (None,)
        rows = moved[:, *index]
        # A mask value such as -1e9 would outweigh all other values, so it is zeroed.
        rows = np.where(np.abs(rows) < HUGE, rows, 0)[:_MOST_CHANNELS].astype(np.float64)
        if np.ptp(rows):
            yield Sketch(name, values.shape, axis, rows)


@lru_cache
def _sampled_positions(count: int) -> Array:
    """Random positions among `count`. They are seeded, so that tensors of the same extent are sampled alike."""
    return np.random.default_rng(0).choice(count, min(count, _VALUES), replace=False)


def equal_matches(first: Iterable[Sketch], second: Iterable[Sketch]) -> Iterator[Match]:
    """Match each sketch in `second` to the one in `first` with the nearest values.

    Their tensors must have the same shape, except that the channel axis may be in another position.
    """
    for olds, news in _groups(first, second, lambda sketch: (sketch.shape[sketch.axis], sketch.other_axes)):
        old, new = (np.array([sketch.rows.reshape(-1) for sketch in side]) for side in (olds, news))
        for row, column in _nearest(old, new):
            error = float(np.linalg.norm(old[row] - new[column]) / np.linalg.norm(old[row]))
            if error < _FARTHEST:
                yield Match(olds[row], news[column], error)


def channel_matches(first: Iterable[Sketch], second: Iterable[Sketch]) -> Iterator[Match]:
    """Match tensors whose channels agree but are reordered or rescaled, or whose all-zero channels were removed."""
    for olds, news in _groups(first, second, lambda sketch: sketch.other_axes):
        if olds[0].rows.shape[1] >= _FEWEST_POSITIONS:
            # The sum over the channels doesn't depend on their order, nor on their scale, nor on those that are zero.
            old, new = (np.array([sketch.directions_sum for sketch in side]) for side in (olds, news))
            found = (_by_channel(olds[row], news[column]) for row, column in _nearest(old, new))
            yield from (match for match in found if match and match.error < _FARTHEST)


def _groups(
    first: Iterable[Sketch], second: Iterable[Sketch], key: Callable[[Sketch], object]
) -> Iterator[tuple[Sequence[Sketch], Sequence[Sketch]]]:
    """Group both models' sketches by a key, and keep the groups that have some from each model."""
    groups: dict[object, tuple[list[Sketch], list[Sketch]]] = defaultdict(lambda: ([], []))
    for side, sketches in enumerate((first, second)):
        for sketch in sketches:
            groups[key(sketch)][side].append(sketch)
    return (group for group in groups.values() if all(group))


def _nearest(first: Array, second: Array) -> Iterator[tuple[int, int]]:
    """Yield (i, j) for each row j of `second` and the nearest row i of `first`, or several if they are tied."""
    squares = np.square(first).sum(1)
    squares[squares == 0] = np.inf
    for start in range(0, len(second), _VALUES):
        block = second[start : start + _VALUES]
        # |a - b|^2 / |a|^2
        distances = 1 + (np.square(block).sum(1)[:, None] - 2 * block @ first.T) / squares
        for column, row in enumerate(distances, start):
            yield from ((int(at), column) for at in np.flatnonzero(row <= row.min() + _TIED)[-_FEWEST_POSITIONS:])


def _by_channel(first: Sketch, second: Sketch) -> Match | None:
    """Match two sketches channel by channel, allowing for another order or a factor for each channel."""
    old, new = (sketch.rows[:, :_POSITIONS] for sketch in (first, second))
    old_norms, new_norms = (np.linalg.norm(rows, axis=1) for rows in (old, new))
    live = np.flatnonzero(new_norms)
    if len(live) < 2:
        return None
    cosines = _unit_rows(new[live]) @ _unit_rows(old).T
    has_same_order = len(old) == len(new) and np.median(cosines[np.arange(len(live)), live]) > 1 - _FARTHEST**2 / 2
    partners = live
    if not has_same_order:
        # Among channels that point in the same direction, the partner is the one with the nearest norm.
        ratios = np.abs(np.log(new_norms[live, None] / np.where(old_norms > 0, old_norms, np.inf).clip(max=HUGE)))
        partners = (cosines - _ALIKE * ratios.clip(max=1)).argmax(1)
    factors = new_norms[live] / np.where(old_norms[partners] > 0, old_norms[partners], np.inf)
    # A factor that all channels share, or that only one or two have, may well be a fault, so it is not rescaling.
    is_rescaled = np.count_nonzero(np.abs(factors / np.median(factors) - 1) > _ALIKE) > 2
    scaled = old[partners] * (factors[:, None] if is_rescaled else 1)
    if is_rescaled:
        error = float(np.linalg.norm(_unit_rows(scaled) - _unit_rows(new[live])) / len(live) ** 0.5)
    else:
        error = float(np.linalg.norm(scaled - new[live]) / np.linalg.norm(new))
    if has_same_order:
        return Match(first, second, error, "rescaled") if is_rescaled and first.axis == second.axis else None
    # After a fault, the factors of channels that were only reordered are not quite 1.
    is_complete = len(old) == len(new) == first.shape[first.axis] and np.median(np.abs(factors - 1)) < SMALL_FAULT
    order = _channel_order(partners, live, len(old)) if is_complete else None
    return Match(first, second, error, "equal" if order else "partial", order)


def _unit_rows(rows: Array) -> Array:
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(norms > 0, norms, 1))


def _channel_order(partners: Array, live: Array, count: int) -> tuple[int, ...] | None:
    """The second tensor's channel for each of the first's, given the partners of its nonzero (`live`) channels.

    None unless the values leave only one order possible, since a wrong guess would look like a fault.
    """
    if len(set(partners.tolist())) < len(live) or len(live) < count - 1:
        return None
    order = np.full(count, np.setdiff1d(np.arange(count), live).sum())
    order[partners] = live
    return tuple(order.tolist())
