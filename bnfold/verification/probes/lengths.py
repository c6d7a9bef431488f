"""Searches for the input lengths at which an inner tensor has the size that reaches a difference.

The models run as a whole, so a counterexample is a real input, and a size that the original refuses needs no test.
"""

from collections.abc import Callable, Sequence

from bnfold.verification.probes.differences import Difference, Need
from bnfold.verification.probes.reach import Reach

# A limit on time: each length runs both models again.
_MOST_LENGTHS = 64
# Many networks take only multiples of their total stride.
_USUAL_STRIDE = 32


class OutOfReachError(Exception):
    """An input of the length can't be made or run within bnfold's limits."""


class LengthSearch:
    def __init__(self, reaches: Sequence[Reach], run: Callable[[int], bool], usual: int) -> None:
        """`run` checks the models on an input of a length, and says whether the original ran. `usual` is one length."""
        self._reaches, self._run, self._usual = reaches, run, usual
        # By the input's length, the lengths of each difference's tensor. None if the original did not run.
        self._seen: dict[int, dict[Difference, list[int]] | None] = {}

    def reach_all(self) -> None:
        for reach in self._reaches:
            for difference in reach.of_sizes:
                try:
                    self._reach(difference)
                except OutOfReachError:
                    reach.out_of_reach.append(difference)

    def _reach(self, difference: Difference) -> None:
        lengths = [self._usual, self._usual // 2 or 2]
        if self._at(difference, lengths[1]) is None:
            lengths[1] = 2 * self._usual
        first, second = (self._at(difference, length) for length in lengths)
        if first is None:
            raise OutOfReachError
        if second is None:
            return  # the original runs at one size
        # An axis that keeps its size has been tested at it.
        for axis in (axis for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b):

            def size_at(length: int, axis: int = axis) -> int | None:
                sizes = self._at(difference, length)
                return sizes[axis] if sizes else None

            for goal in difference.values.tolist():
                if difference.need is Need.REMAINDERS:
                    _try_each_remainder(size_at, self._usual, goal)
                else:
                    _grow_to(size_at, self._usual, goal)

    def _at(self, difference: Difference, length: int) -> list[int] | None:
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
    """Lengthen the input until the size is the goal or more, or stops growing, or the original refuses a longer one."""
    size, refused = size_at(length) or 1, None
    while size < goal and refused != length + 1:
        guess = max(length + 1, -(-length * goal // size))
        guess = (length + refused) // 2 if refused and guess >= refused else guess
        if size_at(guess) is None and not refused and size_at(rounded := guess + -guess % _USUAL_STRIDE):
            guess = rounded
        if (found := size_at(guess)) is None:
            refused = guess
        elif found == size and guess >= length + length // size + 1 and not refused:
            return
        else:
            length, size = guess, max(found, 1)


def _try_each_remainder(size_at: Callable[[int], int | None], start: int, stride: int) -> None:
    """Lengthen the input, in steps too small to skip a size, until the size has grown by one stride."""
    first = size_at(start) or 1
    step, remainders = max(1, start // first // 2), {first % stride}
    for length in range(start + step, start + (stride + 1) * -(-start // first) + 1, step):
        if len(remainders) < stride and (size := size_at(length)) is not None:
            remainders.add(size % stride)
