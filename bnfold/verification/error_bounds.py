"""Sets the two limits on how far apart the models' values may be.

The *error bound* applies to each channel separately, and is a few times the effect of rounding on that channel. The
*tolerance* applies to a whole tensor, and is either fixed for each data type or given by --tolerance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, SIXTEEN_BIT
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.distance import Distance, as_array, distance, same_form, squares_moved

# The relative size of one rounding error in each type. A 16-bit constant is rounded once, by at most half an epsilon.
# The wider types also hold sums, whose errors add in quadrature, so 256 terms give 16 half epsilons.
ROUNDING = {
    elem_type: limits.epsilon / 2 * (1 if elem_type in SIXTEEN_BIT else 16) for elem_type, limits in FLOATS.items()
}
# How many standard deviations of the effect of rounding a difference may have.
MARGIN = 3
# The relative error that every channel is allowed. It is five times the largest that was measured for a correct fold:
# see docs/verification.md.
RELATIVE = {FLOAT: 5e-6, DOUBLE: 1e-14}
# The spacing of float16's subnormal numbers.
FLOAT16_STEP = FLOATS[FLOAT16].smallest_normal * FLOATS[FLOAT16].epsilon
# Two results that differ by more than this are no evidence of agreement, even if rounding explains the difference. The
# limit is just above the tolerance of bfloat16, the least precise type.
MAX_NOISE = 0.05

# The effect of rounding is estimated from perturbed runs, with a relative error of about 1 / sqrt(2 * draws). So after
# only a few draws, only a clear case is decided.
_MAX_DRAWS = 64
# After this many draws, a channel passes if its difference is below this share of its bound.
_PASSES_BELOW = {0: 1, 1: 0.5, 2: 0.5, 4: 1, 8: 1, 16: 1, 32: 1, _MAX_DRAWS: 1}
# After this many draws, a continuous region fails if a channel's difference is above this multiple of its bound.
_FAILS_ABOVE = {16: 3, 32: 2}
# A continuous region fails at once if most channels are this far above their bound. Two draws underestimate the bound
# by so much in only one channel of a thousand.
_CLEAR_FAILURE = 10 * MARGIN

# The default tolerance, by the least precise type on the way to a tensor. It is five epsilons for a 16-bit type. The
# wider types need more, because of long sums.
_DEFAULT_TOLERANCES = {DOUBLE: 1e-10, FLOAT: 1e-4, FLOAT16: 5e-3, BFLOAT16: 4e-2, None: 0.0}
# Outputs and deep regions get this many times the tolerance, since that is how errors grow over a hundred layers.
_DEEP_FACTOR = 10


class ErrorBound:
    """Decides, channel by channel, whether rounding explains the difference between two values.

    The bound starts as a small share of each channel's magnitude. While a channel exceeds it, `add_draw` widens the
    bound by how far perturbed runs move that channel. `holds` is true once every channel has passed.
    """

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
        """Set the initial bound, before rounding is simulated. `found` is the distance between the two values.

        The bound allows at least the absolute error `floor` and the relative error `relative`.
        """
        self.found = found
        self._values = expected, actual
        self._is_smooth = is_smooth
        self._draws = 0
        # For each channel, the sum of squares of how far the perturbed runs moved it.
        self._squares_moved = np.zeros(1)
        # Whether rounding alone changes the original's shape, or where it gives NaN.
        self.is_unstable = False
        self._has_passed = np.zeros(1, bool)
        self._fixed_allowance = np.zeros(1)
        if found.sums:
            limits = FLOATS[working_type]
            # Values this small are subnormal at some step, and have no precision left.
            floor = max(floor, limits.smallest_normal / limits.epsilon**2)
            relative = max(RELATIVE[working_type], relative)
            self._fixed_allowance = relative**2 * found.sums.magnitudes + floor**2 * found.sums.channels.sizes
        self._judge()

    def needs_a_draw(self) -> bool:
        """Whether another perturbed run could still change the outcome."""
        if self.holds or self.is_unstable:
            return False
        excess = self.excess
        is_smooth = self._is_smooth()
        if is_smooth and self._draws > 1 and np.median(excess) > _CLEAR_FAILURE:
            return False
        # A discontinuous region can't fail early, since its result doesn't move until a draw crosses the discontinuity.
        has_failed = is_smooth and excess.max() > _FAILS_ABOVE.get(self._draws, np.inf)
        return self._draws < _MAX_DRAWS and not has_failed

    def add_draw(self, perturbed: tuple[Any, Any]) -> None:
        """Widen the bound with the results of one perturbed run of each model."""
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
                self._squares_moved = self._squares_moved + squares_moved(
                    before, after, expected, actual, self.found.sums.channels
                )
        self._judge()

    def _judge(self) -> None:
        """Update `excess`, which is each channel's difference divided by its bound, and `holds`."""
        if self.found.sums is None:
            ratios = np.array([np.inf if self.found.error else 0])
        else:
            allowed = (
                self._fixed_allowance + MARGIN**2 * self._squares_moved / self._draws
                if self._draws
                else self._fixed_allowance
            )
            differences = self.found.sums.differences
            ratios = np.sqrt(np.where(differences == 0, 0, differences / allowed))
        self._has_passed = self._has_passed | (ratios <= _PASSES_BELOW.get(self._draws, 0))
        self.holds = bool(self._has_passed.all())
        # Each channel's difference divided by its bound. It is capped at 1 for a channel that has already passed.
        self.excess = np.where(self._has_passed, np.minimum(ratios, 1), ratios)


class Tolerance(NamedTuple):
    """The largest relative error that a tensor may have as a whole."""

    limit: float
    # Whether it comes from --tolerance.
    is_chosen: bool

    @classmethod
    def at(cls, diff: Diff, tensor: str, chosen: float | None, deep: bool) -> "Tolerance":
        """The tolerance at a tensor: `chosen` (from --tolerance), or else the default for its type.

        `deep` multiplies it by ten. That is for outputs and for regions with many layers, where errors accumulate.
        """
        limit = _DEFAULT_TOLERANCES[diff.narrowest_type(tensor)] if chosen is None else chosen
        return cls(limit * (_DEEP_FACTOR if deep else 1), chosen is not None)

    def verdict(self, error: float, is_primary: bool) -> bool | None:
        """Whether an error passes under --tolerance, or None if the error bound must decide.

        The result is None without --tolerance. An error above the tolerance fails on a primary input, and gives None on
        any other.
        """
        if self.is_chosen and (is_primary or error <= self.limit):
            return error <= self.limit
        return None


def working_type_at(diff: Diff, tensor: str) -> int:
    """The type whose arithmetic limits a tensor's precision."""
    return DOUBLE if diff.narrowest_type(tensor) == DOUBLE else FLOAT
