"""How far apart two values may be: the error bound, which is a few times their rounding, and the tolerance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, SIXTEEN_BIT
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.distance import Distance, as_array, distance, same_form, squares_moved

# One rounding error. A 16-bit constant is rounded once, by at most half an epsilon. The wider types are also used for
# sums, whose errors add in squares: 256 terms give 16 half epsilons.
ROUNDING = {
    elem_type: limits.epsilon / 2 * (1 if elem_type in SIXTEEN_BIT else 16) for elem_type, limits in FLOATS.items()
}
# Standard deviations.
MARGIN = 3
# Five times the largest error that correct folds were measured to have: see "What it can see" in docs/verification.md.
RELATIVE = {FLOAT: 5e-6, DOUBLE: 1e-14}
# The spacing of float16's subnormal numbers.
FLOAT16_STEP = FLOATS[FLOAT16].smallest_normal * FLOATS[FLOAT16].epsilon
# A larger relative difference is no evidence of agreement, even if rounding explains it. It is just above the tolerance
# of bfloat16, the coarsest type.
MAX_NOISE = 0.05

# The response is estimated from a few draws, to about 1 / sqrt(2 * draws) of itself, so early on only a clear case is
# decided.
_MAX_DRAWS = 64
# By the number of draws: the share of its bound under which a channel passes,
_PASSES_BELOW = {0: 1, 1: 0.5, 2: 0.5, 4: 1, 8: 1, 16: 1, 32: 1, _MAX_DRAWS: 1}
# and the multiple of it over which a continuous region fails.
_FAILS_ABOVE = {16: 3, 32: 2}
# Two draws give a response this many times too low in one channel of a thousand, so never in most channels.
_CLEAR_FAILURE = 10 * MARGIN

# By the narrowest type on the way to a tensor. Five epsilons of a 16-bit type; in the wider ones, long sums need more.
_DEFAULTS = {DOUBLE: 1e-10, FLOAT: 1e-4, FLOAT16: 5e-3, BFLOAT16: 4e-2, None: 0.0}
# Errors add in squares, so a hundred layers make them this many times as large. Outputs and deep regions get that.
_DEEP_FACTOR = 10


class ErrorBound:
    """The difference of two values in each channel, against what is known so far of their response to rounding."""

    def __init__(
        self,
        expected: Any,
        actual: Any,
        found: Distance,
        working_type: int,
        floor: float,
        is_smooth: Callable[[], bool],
        relative: float = 0,
    ) -> None:
        """`relative` is a share of a channel's size that rounding is known to explain."""
        self.found, self._values, self._is_smooth = found, (expected, actual), is_smooth
        self._draws, self._responses = 0, np.zeros(1)
        # Whether rounding alone changes the original's shape, or where it gives NaN.
        self.is_unstable = False
        self._cleared = np.zeros(1, bool)
        self._fixed = np.zeros(1)
        if found.sums:
            limits = FLOATS[working_type]
            # Values this small are subnormal at some step, and have no precision left.
            floor = max(floor, limits.smallest_normal / limits.epsilon**2)
            relative = max(RELATIVE[working_type], relative)
            self._fixed = relative**2 * found.sums.magnitudes + floor**2 * found.sums.channels.sizes
        self._judge()

    def needs_a_draw(self) -> bool:
        if self.holds or self.is_unstable:
            return False
        excess, is_smooth = self.excess, self._is_smooth()
        if is_smooth and self._draws > 1 and np.median(excess) > _CLEAR_FAILURE:
            return False
        # At a discontinuity, the response is zero until a draw happens to cross it.
        has_failed = is_smooth and excess.max() > _FAILS_ABOVE.get(self._draws, np.inf)
        return self._draws < _MAX_DRAWS and not has_failed

    def add_draw(self, perturbed: tuple[Any, Any]) -> None:
        """Add the results of one perturbed run of each model."""
        self._draws += 1
        if self.found.error == np.inf:
            self.is_unstable = (
                isinstance(perturbed[0], np.ndarray) and distance(self._values[0], perturbed[0]).error == np.inf
            )
            return
        expected, actual = map(as_array, self._values)
        for before, value, plain in zip((expected, actual), perturbed, self._values, strict=True):
            if same_form(value, plain) and (after := as_array(value)) is not None:
                assert before is not None and expected is not None and actual is not None and self.found.sums
                self._responses = self._responses + squares_moved(
                    before, after, expected, actual, self.found.sums.channels
                )
        self._judge()

    def _judge(self) -> None:
        # Each channel's difference over its error bound.
        if self.found.sums is None:
            ratios = np.array([np.inf if self.found.error else 0])
        else:
            allowed = self._fixed + MARGIN**2 * self._responses / self._draws if self._draws else self._fixed
            differences = self.found.sums.differences
            ratios = np.sqrt(np.where(differences == 0, 0, differences / allowed))
        self._cleared = self._cleared | (ratios <= _PASSES_BELOW.get(self._draws, 0))
        self.holds = bool(self._cleared.all())
        # The ratios, capped at 1 for the channels that have already passed.
        self.excess = np.where(self._cleared, np.minimum(ratios, 1), ratios)


class Tolerance(NamedTuple):
    limit: float
    # Whether it comes from --tolerance.
    is_chosen: bool

    @classmethod
    def at(cls, diff: Diff, tensor: str, chosen: float | None, deep: bool) -> "Tolerance":
        limit = _DEFAULTS[diff.narrowest_type(tensor)] if chosen is None else chosen
        return cls(limit * (_DEEP_FACTOR if deep else 1), chosen is not None)

    def verdict(self, error: float, is_primary: bool) -> bool | None:
        """Whether an error passes. None if that depends on how much of it rounding explains.

        --tolerance applies to the user's inputs. Other inputs fail only if rounding doesn't explain them either.
        """
        if self.is_chosen and (is_primary or error <= self.limit):
            return error <= self.limit
        return None


def working_type_at(diff: Diff, tensor: str) -> int:
    """The type whose arithmetic limits a tensor's precision."""
    return DOUBLE if diff.narrowest_type(tensor) == DOUBLE else FLOAT
