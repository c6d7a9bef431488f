"""Searches for the input lengths at which an inner tensor has the size that reaches a difference.

An input's *length* is the size given to its dynamic axes, such as a sequence's length or an image's width and height.
The models run as a whole, so a counterexample is a real input, and a size that the original refuses needs no test.
"""

from collections.abc import Callable, Sequence

from bnfold.verification.probes.differences import Difference, Need
from bnfold.verification.probes.reach import Reach

# The most input lengths to try, since each one runs both models again.
_MOST_LENGTHS = 64
# Many networks accept only sizes that are a multiple of their total stride, which is usually this.
_USUAL_STRIDE = 32


class OutOfReachError(Exception):
    """An input of the required length can't be made or run within bnfold's limits."""


class LengthSearch:
    """Runs the models on inputs of various lengths, until each difference that depends on a size is reached."""

    def __init__(self, reaches: Sequence[Reach], run: Callable[[int], bool], usual: int) -> None:
        """`run(length)` checks the models on an input of that length, and returns whether the original ran.

        `usual` is the length of the primary inputs, from which the search starts.
        """
        self._reaches = reaches
        self._run = run
        self._usual = usual
        # For each input length that was tried, the sizes of each difference's tensor. None if the original failed.
        self._seen: dict[int, dict[Difference, list[int]] | None] = {}

    def reach_all(self) -> None:
        """Try to reach every difference. Add those that can't be reached to their change's `Reach.out_of_reach`."""
        for reach in self._reaches:
            for difference in reach.of_sizes:
                try:
                    self._reach(difference)
                except OutOfReachError:
                    reach.out_of_reach.append(difference)

    def _reach(self, difference: Difference) -> None:
        """Try the sizes that a difference needs, on each axis of its tensor that varies with the input's length."""
        lengths = [self._usual, self._usual // 2 or 2]
        if self._sizes_at(difference, lengths[1]) is None:
            lengths[1] = 2 * self._usual
        first, second = (self._sizes_at(difference, length) for length in lengths)
        if first is None:
            raise OutOfReachError
        if second is None:
            return  # the original runs at only one size, so there is no other to test
        # An axis whose size doesn't follow the input has already been tested at its only size.
        for axis in (axis for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b):

            def size_at(length: int, axis: int = axis) -> int | None:
                sizes = self._sizes_at(difference, length)
                return sizes[axis] if sizes else None

            for goal in difference.values.tolist():
                if difference.need is Need.REMAINDERS:
                    _try_each_remainder(size_at, self._usual, goal)
                else:
                    _grow_to(size_at, self._usual, goal)

    def _sizes_at(self, difference: Difference, length: int) -> list[int] | None:
        """The sizes of a difference's tensor for an input of this length, or None if the original fails on it."""
        if length not in self._seen:
            if len(self._seen) == _MOST_LENGTHS:
                raise OutOfReachError
            for reach in self._reaches:
                reach.lengths.clear()
            ran = self._run(length)
            self._seen[length] = (
                {key: sizes for reach in self._reaches for key, sizes in reach.lengths.items()} if ran else None
            )
        seen = self._seen[length]
        if seen is not None and difference not in seen:
            raise OutOfReachError
        return None if seen is None else seen[difference]


def _grow_to(size_at: Callable[[int], int | None], length: int, goal: int) -> None:
    """Lengthen the input until the tensor's size reaches the goal or stops growing, or the original refuses it."""
    size = size_at(length) or 1
    shortest_refused = None
    while size < goal and shortest_refused != length + 1:
        # Assume that the size is proportional to the length. Once a length has been refused, bisect below it.
        guess = max(length + 1, _divide_rounding_up(length * goal, size))
        if shortest_refused and guess >= shortest_refused:
            guess = (length + shortest_refused) // 2
        if size_at(guess) is None and not shortest_refused:
            next_multiple = _divide_rounding_up(guess, _USUAL_STRIDE) * _USUAL_STRIDE
            if size_at(next_multiple):
                guess = next_multiple
        if (found := size_at(guess)) is None:
            shortest_refused = guess
        elif found == size and guess >= length + length // size + 1 and not shortest_refused:
            return  # the size has stopped growing
        else:
            length, size = guess, max(found, 1)


def _try_each_remainder(size_at: Callable[[int], int | None], start: int, stride: int) -> None:
    """Lengthen the input in small steps, until the tensor's size has had every remainder modulo `stride`.

    Gives up once the size should have grown by more than one stride.
    """
    first = size_at(start) or 1
    step = max(1, start // first // 2)
    longest = start + (stride + 1) * _divide_rounding_up(start, first)
    remainders = {first % stride}
    for length in range(start + step, longest + 1, step):
        if len(remainders) < stride and (size := size_at(length)) is not None:
            remainders.add(size % stride)


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
