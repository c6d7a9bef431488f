"""The error bound: how far apart two values may be, which is a few times as far as rounding alone moves them.

A channel passes if, in root mean squares,

    difference^2 <= (RELATIVE * its own size)^2 + (MARGIN * its response to rounding)^2 + floor^2

The first term settles nearly every float32 change. The others need the response, which is measured by running both
models with every constant and input perturbed by one rounding error. docs/verification.md has the measurements.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bnfold.model.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, Array
from bnfold.pairing.distance import Distance, as_array, distance, same_form, squares_moved

# One rounding error. A 16-bit constant is rounded once, by at most half an epsilon. The wider types are also used for
# sums, where several errors add up.
ROUNDING = {FLOAT16: 2.0**-11, BFLOAT16: 2.0**-8, FLOAT: 2.0**-20, DOUBLE: 2.0**-49}
MARGIN = 3
RELATIVE = {FLOAT: 5e-6, DOUBLE: 1e-14}
# The spacing of float16's subnormal numbers.
FLOAT16_STEP = 2.0**-24

# A larger relative difference is no evidence of agreement, even if rounding explains it.
MAX_NOISE = 0.05

# By the number of draws so far: the share of its bound under which a channel passes, and the multiple of it over which
# a continuous region fails. A few draws can decide only a clear case.
_DECISIONS = {
    0: (1, np.inf),
    1: (0.5, np.inf),
    2: (0.5, np.inf),
    4: (1, np.inf),
    8: (1, np.inf),
    16: (1, 3),
    32: (1, 2),
}
_MAX_DRAWS = 64
# If most channels exceed their bound this many times, more draws won't change the result.
_CLEAR_FAILURE = 30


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
        if found.channels and found.magnitudes is not None:
            limits = FLOATS[working_type]
            # Values this small are subnormal at some step, and have no precision left.
            floor = max(floor, limits.smallest_normal / limits.epsilon**2)
            self._fixed = (
                max(RELATIVE[working_type], relative) ** 2 * found.magnitudes + floor**2 * found.channels.sizes
            )
        self._clear()

    @property
    def holds(self) -> bool:
        return bool(self._cleared.all())

    @property
    def ratios(self) -> Array:
        """Each channel's difference over its error bound."""
        if self.found.differences is None:
            return np.array([np.inf if self.found.error else 0])
        allowed = self._fixed + MARGIN**2 * self._responses / max(1, self._draws)
        return np.sqrt(np.where(self.found.differences == 0, 0, self.found.differences / allowed))

    @property
    def excess(self) -> Array:
        """The ratios, capped at 1 for the channels that have already passed."""
        return np.where(self._cleared, np.minimum(self.ratios, 1), self.ratios)

    def needs_a_draw(self) -> bool:
        if self.holds or self.is_unstable:
            return False
        excess, is_smooth = self.excess, self._is_smooth()
        if is_smooth and self._draws > 1 and np.median(excess) > _CLEAR_FAILURE:
            return False
        failed_above = _DECISIONS.get(self._draws, (0, np.inf))[1]
        # At a discontinuity, the response is zero until a draw happens to cross it.
        return self._draws < _MAX_DRAWS and not (is_smooth and failed_above < np.inf and excess.max() > failed_above)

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
                assert before is not None and expected is not None and actual is not None and self.found.channels
                self._responses = self._responses + squares_moved(before, after, expected, actual, self.found.channels)
        self._clear()

    def _clear(self) -> None:
        cleared_below = 1 if self._draws == _MAX_DRAWS else _DECISIONS.get(self._draws, (0, 0))[0]
        self._cleared = self._cleared | (self.ratios <= cleared_below)
