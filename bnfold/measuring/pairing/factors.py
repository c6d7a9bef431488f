"""The per-channel factors by which an equalized tensor differs from the original's."""

from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.dtypes import Array, broadcasts, is_float
from bnfold.runtime.engine import Missing


class Factors(NamedTuple):
    """The factor of each channel of an equalized tensor. Both arrays broadcast against the tensor.

    The factors are fitted to the two models' values, which is unreliable in a channel that is nearly zero or constant.
    `damping` is far below 1 for such a channel, and 1 for the others.

    When a region is tested on synthetic inputs, those channels are set to zero. When later factors are fitted, they are
    multiplied by `damping` instead, so that the channels computed from them are marked as unreliable too.
    """

    values: Array
    damping: Array

    @property
    def has_channels_first(self) -> bool:
        return self.values.ndim > 2 and self.values.shape[1] > 1

    def applied(self, value: Any, inverse: bool = False) -> Any:
        """Scale a value of the original to the second model's scale, or back if `inverse` is set."""
        if not is_float(value):
            return value
        if not broadcasts(self.values, value):
            return Missing(
                "the per-channel factors of an equalized tensor were fitted to another shape", is_models_fault=False
            )
        return np.asarray((np.divide if inverse else np.multiply)(value, self.values.astype(value.dtype)))
