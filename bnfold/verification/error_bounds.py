"""How far apart two values may be: a few times as far as rounding alone moves them.

A channel passes if, in root mean squares,

    difference^2 <= (RELATIVE * its own size)^2 + (MARGIN * its response to rounding)^2 + floor^2

The first term settles nearly every float32 change. Only the rest need the response, which costs runs of both models
with every constant and input shaken by one rounding error. docs/verification.md has the measurements.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bnfold.model.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, Array
from bnfold.pairing.distance import Distance, as_array, distance, same_form, squares_moved

# One rounding error. A 16-bit constant is rounded once, by half an epsilon at most. Sums are computed in the two
# wider types, and the long ones gather several.
ROUNDING = {FLOAT16: 2.0**-11, BFLOAT16: 2.0**-8, FLOAT: 2.0**-20, DOUBLE: 2.0**-49}
MARGIN = 3
RELATIVE = {FLOAT: 5e-6, DOUBLE: 1e-14}
# Between float16's subnormal numbers, however small they are.
FLOAT16_STEP = 2.0**-24

# Two values further apart than this agree on nothing, even if rounding explains it.
MAX_NOISE = 0.05

# A response is estimated from random draws. After so many draws: the share of its allowance under which a channel is
# cleared, and the multiple of it over which a smooth region has failed. Few draws can only decide a clear case.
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
# If most channels lie this far over their allowance, no further draw will save them.
_HOPELESS = 30


class Allowance:
    """The difference of two values in each channel, against what is known so far of their response to rounding."""

    def __init__(
        self,
        expected: Any,
        actual: Any,
        found: Distance,
        working_type: int,
        floor: float,
        is_smooth: Callable[[], bool],
    ) -> None:
        self.found, self._values, self._is_smooth = found, (expected, actual), is_smooth
        self._draws, self._responses = 0, np.zeros(1)
        # Whether rounding alone changes the original's shape, or where it gives NaN.
        self.is_unstable = False
        self._cleared = np.zeros(1, bool)
        self._fixed = np.zeros(1)
        if found.channels and found.magnitudes is not None:
            limits = FLOATS[working_type]
            # Far below any signal, the numbers are subnormal at some step, and have no precision left.
            floor = max(floor, limits.smallest_normal / limits.epsilon**2)
            self._fixed = RELATIVE[working_type] ** 2 * found.magnitudes + floor**2 * found.channels.sizes
        self._clear()

    @property
    def holds(self) -> bool:
        return bool(self._cleared.all())

    @property
    def ratios(self) -> Array:
        """Each channel's difference over its allowance."""
        if self.found.differences is None:
            return np.array([np.inf if self.found.error else 0])
        allowed = self._fixed + MARGIN**2 * self._responses / max(1, self._draws)
        return np.sqrt(np.where(self.found.differences == 0, 0, self.found.differences / allowed))

    @property
    def excess(self) -> Array:
        """The ratios, with those of the channels that were cleared along the way held to 1."""
        return np.where(self._cleared, np.minimum(self.ratios, 1), self.ratios)

    def needs_a_draw(self) -> bool:
        if self.holds or self.is_unstable:
            return False
        excess, is_smooth = self.excess, self._is_smooth()
        if is_smooth and self._draws > 1 and np.median(excess) > _HOPELESS:
            return False
        failed_above = _DECISIONS.get(self._draws, (0, np.inf))[1]
        # Over a jump, the response is zero until one draw happens to cross it.
        return self._draws < _MAX_DRAWS and not (is_smooth and failed_above < np.inf and excess.max() > failed_above)

    def add_draw(self, shaken: tuple[Any, Any]) -> None:
        """Take in what each of the two models gives when it is shaken."""
        self._draws += 1
        if self.found.error == np.inf:
            self.is_unstable = (
                isinstance(shaken[0], np.ndarray) and distance(self._values[0], shaken[0]).error == np.inf
            )
            return
        expected, actual = map(as_array, self._values)
        for before, value, plain in zip((expected, actual), shaken, self._values, strict=True):
            if same_form(value, plain) and (after := as_array(value)) is not None:
                assert before is not None and expected is not None and actual is not None and self.found.channels
                self._responses = self._responses + squares_moved(before, after, expected, actual, self.found.channels)
        self._clear()

    def _clear(self) -> None:
        cleared_below = 1 if self._draws == _MAX_DRAWS else _DECISIONS.get(self._draws, (0, 0))[0]
        self._cleared = self._cleared | (self.ratios <= cleared_below)
