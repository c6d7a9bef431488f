"""Small samples of tensors, by which two models' tensors are matched without holding them all in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from bnfold.graph.dtypes import FLOAT, FLOAT16, FLOATS, HUGE, Array
from bnfold.measuring.pairing.pairs import Layout

# Two unrelated channels of n values have a cosine of about n^-0.5, so with fewer places they may look alike.
_FEWEST_PLACES = 8
# After a Relu, half or more of the values are zero, so each channel gets more. Few channels share _VALUES.
_PLACES, _VALUES = 4 * _FEWEST_PLACES, 512
# The cosines between two sketches of this many channels take 512 MiB.
_MOST_CHANNELS = 1 << 13
# Squared relative distances that differ by less are equal: a hundred float32 roundings stay about this small.
_TIED = (100 * FLOATS[FLOAT].epsilon) ** 2
# Relative distances. Unrelated tensors after a Relu lie about 1.2 apart; the same tensor with a fault, within a quarter
# of that. Reordering or rescaling channels can fit much, so there only a small fault is told from a wrong pair.
_FARTHEST, SMALL_FAULT = 0.3, 0.02
# Factors that differ by less are equal, in a float16 model too.
_ALIKE = FLOATS[FLOAT16].epsilon


@dataclass(frozen=True, eq=False)
class Sketch:
    """`rows` has a row for each index of `axis`, with the values at some fixed places along the other axes."""

    name: str
    shape: tuple[int, ...]
    axis: int
    rows: Array

    @property
    def other_axes(self) -> tuple[int, ...]:
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]

    @property
    def directions_sum(self) -> Array:
        return np.asarray(_unit(self.rows[:, :_PLACES]).sum(0))


@dataclass(frozen=True)
class Match:
    """`order` gives the second tensor's channel for each of the first's, if they lie in another order.

    A "partial" match shows that the two agree, but one can't be computed from the other: channels were pruned, say.
    """

    first: Sketch
    second: Sketch
    error: float
    kind: Literal["equal", "rescaled", "partial"] = "equal"
    order: tuple[int, ...] | None = None

    @property
    def layout(self) -> Layout | None:
        """None if the two have their values in the same places."""
        is_moved = self.order or self.first.axis != self.second.axis
        return Layout(len(self.first.shape), self.first.axis, self.second.axis, self.order) if is_moved else None


def sketches_of(name: str, values: Array) -> Iterator[Sketch]:
    """One for each axis that the channels may lie on. A tensor whose values are all equal has none."""
    for axis in dict.fromkeys((1 % values.ndim, values.ndim - 1)) if values.ndim and values.size > 1 else ():
        channels, moved = values.shape[axis], np.moveaxis(values, axis, 0)
        places = _places(values.size // channels)[: max(_PLACES, _VALUES // channels)]
        index: tuple[Any, ...] = np.unravel_index(places, moved.shape[1:]) if values.ndim > 1 else (None,)
        rows = moved[:, *index]
        rows = np.where(np.abs(rows) < HUGE, rows, 0)[:_MOST_CHANNELS].astype(np.float64)  # a mask would hide the rest
        if np.ptp(rows):
            yield Sketch(name, values.shape, axis, rows)


@lru_cache
def _places(count: int) -> Array:
    """The first places are the same for any number of channels."""
    return np.random.default_rng(0).choice(count, min(count, _VALUES), replace=False)


def equal_matches(first: Iterable[Sketch], second: Iterable[Sketch]) -> Iterator[Match]:
    """Tensors of one shape, whichever of the two axes their channels lie on. Each sketch gives its nearest ones."""
    for olds, news in _groups(first, second, lambda sketch: (sketch.shape[sketch.axis], sketch.other_axes)):
        old, new = (np.array([sketch.rows.reshape(-1) for sketch in side]) for side in (olds, news))
        for row, column in _nearest(old, new):
            error = float(np.linalg.norm(old[row] - new[column]) / np.linalg.norm(old[row]))
            if error < _FARTHEST:
                yield Match(olds[row], news[column], error)


def channel_matches(first: Iterable[Sketch], second: Iterable[Sketch]) -> Iterator[Match]:
    """Tensors whose channels agree in another order, at other scales, or with some that are zero left out."""
    for olds, news in _groups(first, second, lambda sketch: sketch.other_axes):
        if olds[0].rows.shape[1] >= _FEWEST_PLACES:
            # The sum over the channels doesn't depend on their order, nor on their scale, nor on those that are zero.
            old, new = (np.array([sketch.directions_sum for sketch in side]) for side in (olds, news))
            found = (_by_channel(olds[row], news[column]) for row, column in _nearest(old, new))
            yield from (match for match in found if match and match.error < _FARTHEST)


def _groups(
    first: Iterable[Sketch], second: Iterable[Sketch], key: Callable[[Sketch], object]
) -> Iterator[tuple[Sequence[Sketch], Sequence[Sketch]]]:
    groups: dict[object, tuple[list[Sketch], list[Sketch]]] = defaultdict(lambda: ([], []))
    for side, sketches in enumerate((first, second)):
        for sketch in sketches:
            groups[key(sketch)][side].append(sketch)
    return (group for group in groups.values() if all(group))


def _nearest(first: Array, second: Array) -> Iterator[tuple[int, int]]:
    """For each row of the second, the nearest rows of the first: one, or several that are equally near."""
    squares = np.square(first).sum(1)
    squares[squares == 0] = np.inf
    for start in range(0, len(second), _VALUES):
        block = second[start : start + _VALUES]
        # |a - b|^2 / |a|^2
        distances = 1 + (np.square(block).sum(1)[:, None] - 2 * block @ first.T) / squares
        for column, row in enumerate(distances, start):
            yield from ((int(at), column) for at in np.flatnonzero(row <= row.min() + _TIED)[-_FEWEST_PLACES:])


def _by_channel(first: Sketch, second: Sketch) -> Match | None:
    old, new = (sketch.rows[:, :_PLACES] for sketch in (first, second))
    old_norms, new_norms = (np.linalg.norm(rows, axis=1) for rows in (old, new))
    live = np.flatnonzero(new_norms)
    if len(live) < 2:
        return None
    cosines = _unit(new[live]) @ _unit(old).T
    is_in_place = len(old) == len(new) and np.median(cosines[np.arange(len(live)), live]) > 1 - _FARTHEST**2 / 2
    partners = live
    if not is_in_place:
        # Among channels that point the same way, the one of the same size is the partner.
        ratios = np.abs(np.log(new_norms[live, None] / np.where(old_norms > 0, old_norms, np.inf).clip(max=HUGE)))
        partners = (cosines - _ALIKE * ratios.clip(max=1)).argmax(1)
    factors = new_norms[live] / np.where(old_norms[partners] > 0, old_norms[partners], np.inf)
    # One factor for all channels, or a factor in one or two, is as likely a fault as a choice.
    is_rescaled = np.count_nonzero(np.abs(factors / np.median(factors) - 1) > _ALIKE) > 2
    scaled = old[partners] * (factors[:, None] if is_rescaled else 1)
    error = float(np.linalg.norm(_unit(scaled) - _unit(new[live])) / len(live) ** 0.5)
    error = error if is_rescaled else float(np.linalg.norm(scaled - new[live]) / np.linalg.norm(new))
    if is_in_place:
        return Match(first, second, error, "rescaled") if is_rescaled and first.axis == second.axis else None
    # After a fault, the factors of channels that were only reordered are not quite 1.
    is_complete = len(old) == len(new) == first.shape[first.axis] and np.median(np.abs(factors - 1)) < SMALL_FAULT
    order = _completed(partners, live, len(old)) if is_complete else None
    return Match(first, second, error, "equal" if order else "partial", order)


def _unit(rows: Array) -> Array:
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(norms > 0, norms, 1))


def _completed(partners: Array, live: Array, count: int) -> tuple[int, ...] | None:
    """None unless the values leave only one order possible: a wrong guess would look like a fault."""
    if len(set(partners.tolist())) < len(live) or len(live) < count - 1:
        return None
    order = np.full(count, np.setdiff1d(np.arange(count), live).sum())
    order[partners] = live
    return tuple(order.tolist())
