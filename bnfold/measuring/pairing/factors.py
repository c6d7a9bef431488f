"""The per-channel factors by which an equalized tensor differs from the original's."""

from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.dtypes import Array, broadcasts, is_float
from bnfold.runtime.engine import Missing


class Factors(NamedTuple):
    """The factor of each channel of an equalized tensor. Both arrays broadcast against the tensor.

    `damping` is 1 for a channel whose factor is well determined, and far below 1 for one whose factor is uncertain.
    Synthetic test inputs are zero in an uncertain channel. The inputs for fitting later factors are multiplied by the
    damping instead, so that the channels downstream get the same factor and are found to be uncertain too.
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
